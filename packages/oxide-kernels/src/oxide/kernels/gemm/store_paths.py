"""Chooses the sm90 kernel's epilogue, from the result's dtype and layout."""

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.gemm import epilogues, staged_epilogue
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import SUBTILE_N, Epilogue, EpilogueOp
from oxide.kernels.gemm.f64_epilogue import WarpStagedEpilogue
from oxide.kernels.gemm.layouts import aligned_order, line_alignment, nearest_order
from oxide.kernels.gemm.schedulers import PersistentScheduler
from oxide.kernels.gemm.sector_epilogue import SECTOR_BYTES, SectorEpilogue, SweepScheduler

StorePath = tuple[type[Epilogue], tuple[object, ...]]
"""An epilogue, and its arguments."""

_MIN_STAGED_N = 16
"""A narrower tile is stored straight from registers."""
SHORT_K_BYTES, _MAX_SWEPT_BYTES = 512, 2**25


def store_path(
    config: GemmConfig, b: rt.ArrayView, c: rt.ArrayView, op: EpilogueOp, accumulator: DType
) -> StorePath:
    """The fastest that can store this result."""
    is_aligned = aligned_order(c) == nearest_order(c)
    is_f64_rows = accumulator == ox.f64 and config.split_k == 1 and nearest_order(c) == "C"
    if is_f64_rows and (not is_aligned or line_alignment(c) < SECTOR_BYTES):
        return WarpStagedEpilogue, (op,)
    if op is None and accumulator != ox.f64 and config.stored_n >= _MIN_STAGED_N:
        # Split-K keeps its partial sums in the stages, of which a wider buffer would leave too few.
        has_room = config.split_k == 1 or config.stored_n >= SUBTILE_N
        splits_sectors = not is_aligned or (suits_sweep(b) and line_alignment(c) < SECTOR_BYTES)
        if has_room and splits_sectors and SectorEpilogue.can_store(c):
            return SectorEpilogue, ()
        for epilogue in epilogues.TmaStoreEpilogue, epilogues.ColumnMajorTmaStoreEpilogue:
            if accumulator == ox.f32 and epilogue.can_store(c):
                return epilogue, ()
    return by_threads(config, c, op, accumulator, is_aligned)


def suits_sweep(b: rt.ArrayView) -> bool:
    """Whether the stores decide the time, and B stays in L2 from one row of tiles to the next."""
    k_bytes = b.shape[-2] * b.dtype.itemsize
    return bool(k_bytes <= SHORT_K_BYTES and k_bytes * b.shape[-1] <= _MAX_SWEPT_BYTES)


def persistent_scheduler(epilogue: type[Epilogue], b: rt.ArrayView) -> type[PersistentScheduler]:
    return SweepScheduler if epilogue is SectorEpilogue and suits_sweep(b) else PersistentScheduler


def by_threads(
    config: GemmConfig, c: rt.ArrayView, op: EpilogueOp, accumulator: DType, is_aligned: bool
) -> StorePath:
    """One that takes any op and dtype, and clips to the scheduler's `matrix`."""
    if config.stored_n < SUBTILE_N or accumulator == ox.f64:
        return epilogues.DirectEpilogue, (op,)
    staged = {
        ("C", True): staged_epilogue.StagedEpilogue,
        ("F", True): staged_epilogue.ColumnMajorStagedEpilogue,
        ("C", False): staged_epilogue.UnalignedStagedEpilogue,
        ("F", False): staged_epilogue.UnalignedColumnMajorStagedEpilogue,
    }
    return staged[nearest_order(c), is_aligned], (op,)
