"""Chooses the sm90 kernel's epilogue, from the result's dtype and layout."""

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.gemm import epilogues
from oxide.kernels.gemm.bulk_store_epilogue import BulkStoreEpilogue
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import SUBTILE_N, Epilogue, EpilogueOp
from oxide.kernels.gemm.layouts import aligned_order, nearest_order

StorePath = tuple[type[Epilogue], tuple[object, ...]]
"""An epilogue, and its arguments."""

_MIN_TMA_STORE_N = 16


def store_path(
    config: GemmConfig, c: rt.ArrayView, op: EpilogueOp, accumulator: DType
) -> StorePath:
    """The fastest that can store this result."""
    if op is None and accumulator == ox.f32 and config.stored_n >= _MIN_TMA_STORE_N:
        for epilogue in epilogues.TmaStoreEpilogue, epilogues.ColumnMajorTmaStoreEpilogue:
            if epilogue.can_store(c):
                return epilogue, ()
        if BulkStoreEpilogue.can_store(c):
            return BulkStoreEpilogue, ()
    return by_threads(config, c, op, accumulator, aligned_order(c) == nearest_order(c))


def by_threads(
    config: GemmConfig, c: rt.ArrayView, op: EpilogueOp, accumulator: DType, is_aligned: bool
) -> StorePath:
    """One that takes any op and dtype, and clips to the scheduler's `matrix`."""
    if config.stored_n < SUBTILE_N or accumulator == ox.f64:
        return epilogues.DirectEpilogue, (op,)
    staged = {
        ("C", True): epilogues.StagedEpilogue,
        ("F", True): epilogues.ColumnMajorStagedEpilogue,
        ("C", False): epilogues.UnalignedStagedEpilogue,
        ("F", False): epilogues.UnalignedColumnMajorStagedEpilogue,
    }
    return staged[nearest_order(c), is_aligned], (op,)
