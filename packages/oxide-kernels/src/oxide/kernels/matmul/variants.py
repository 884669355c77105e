"""The variants of `matmul`. Each prepares the operands for one kernel, and launches it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import ceil_div, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import epilogues, simt, sm80, sm90, split_k
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import SUBTILE_N, Epilogue, EpilogueOp
from oxide.kernels.gemm.layouts import Order, aligned_operand, nearest_order, transposed
from oxide.kernels.gemm.loaders import CpAsyncLoader, StridedLoader, TmaLoader
from oxide.kernels.gemm.schedulers import (
    PersistentScheduler,
    SchedulerFactory,
    SwizzledScheduler,
    count_tiles,
    persistent_grid,
)
from oxide.kernels.matmul import gemv

MIN_K_SLICE = 512
_K_ALIGNMENT = 16
"""Split-K slices are multiples of this many elements, which keeps them aligned."""


class Gemm(NamedTuple):
    """`c = op(a @ b)`. The three have the same number of axes, which is at least two."""

    a: rt.ArrayView
    b: rt.ArrayView
    c: rt.ArrayView
    op: EpilogueOp
    accumulator: dtypes.DType
    fp8_as_f16: bool
    """The tensor cores are to take fp8 operands as f16."""


GemmVariant = Callable[[Plan, Gemm], None]


def run_sm90(config: GemmConfig, splits: int, plan: Plan, gemm: Gemm) -> None:
    """With `splits` over 1, the tiles of the last wave are split so many ways along K."""
    (a, b, orders), c = _tensor_core_operands(plan, gemm), gemm.c
    epilogue, epilogue_args = _sm90_epilogue(config, gemm)
    tiles, workspace = count_tiles(c, config.cluster_tile), None
    grid = persistent_grid(tiles * splits, config, plan.device.sm_count)
    scheduler: SchedulerFactory = PersistentScheduler
    if config.split_k > 1:
        scheduler = partial(split_k.ClusterSplitKScheduler, gemm.accumulator)
        grid = tiles * config.split_k
    elif splits > 1:
        if not epilogue.only_applies_op:
            raise ValueError(f"split-K through a workspace would bypass {epilogue.__name__}")
        workspace = split_k.last_wave_workspace(plan, c, config, splits, gemm.accumulator)
        scheduler = partial(split_k.LastWaveSplitKScheduler, workspace, epilogue.order)
    components = partial(TmaLoader, orders), scheduler, epilogue, epilogue_args
    launch = sm90.kernel_for(config).configure(grid)
    plan.launch(launch, a, b, c, config, *components, residuals_of(gemm.op, c))
    if workspace is not None:
        split_k.reduce_last_wave(plan, workspace, c, gemm.op, config, epilogue.order)


def _sm90_epilogue(config: GemmConfig, gemm: Gemm) -> tuple[type[Epilogue], tuple[object, ...]]:
    """The fastest epilogue that can store this result, and its arguments."""
    if config.n < SUBTILE_N or gemm.accumulator == ox.f64:
        return epilogues.DirectEpilogue, (gemm.op,)
    is_plain = gemm.op is None and gemm.accumulator == ox.f32 and config.n % SUBTILE_N == 0
    if is_plain and epilogues.TmaStoreEpilogue.can_store(gemm.c):
        return epilogues.TmaStoreEpilogue, ()
    if nearest_order(gemm.c) == "F":
        return epilogues.ColumnMajorStagedEpilogue, (gemm.op,)
    return epilogues.StagedEpilogue, (gemm.op,)


def residuals_of(op: EpilogueOp, c: rt.ArrayView) -> tuple[object, ...]:
    """The row-major M x N arrays that `op` captures, which it probably reads at `[row, col]`.

    They are only prefetched, so a wrong guess costs only time.
    """
    try:
        _, captured = ox.fingerprint((op,))
    except TypeError:  # The launch says what is wrong.
        return ()
    return tuple(
        array
        for array, view in zip(captured, map(rt.view, captured), strict=True)
        if view.shape == c.shape[-2:] and view.strides[-1] == view.dtype.itemsize
    )


def run_sm80(config: GemmConfig, warps: int, plan: Plan, gemm: Gemm) -> None:
    a, b, orders = _tensor_core_operands(plan, gemm)
    launch = sm80.kernel_for(warps).configure(count_tiles(gemm.c, config.cluster_tile))
    components = partial(CpAsyncLoader, orders), SwizzledScheduler, epilogues.DirectEpilogue
    plan.launch(launch, a, b, gemm.c, config, sm80.WarpMma, *components, (gemm.op,))


def _tensor_core_operands(
    plan: Plan, gemm: Gemm
) -> tuple[rt.ArrayView, rt.ArrayView, tuple[Order, Order]]:
    left, right = (np.dtype(ox.f16) if gemm.fp8_as_f16 else x.dtype for x in (gemm.a, gemm.b))
    # The hardware transposes only 16-bit elements, and f64 is loaded element by element. Any other
    # operand must be K-major.
    any_order = left.itemsize in (2, 8)
    a, a_order = aligned_operand(plan, gemm.a, left, None if any_order else "C")
    b, b_order = aligned_operand(plan, gemm.b, right, None if any_order else "F")
    return a, b, (a_order, b_order)


def run_simt(config: GemmConfig, plan: Plan, gemm: Gemm) -> None:
    a, b, c, op, accumulator, _ = gemm
    loader = partial(StridedLoader, (nearest_order(a), nearest_order(b)), accumulator)
    launch = simt.gemm_simt.configure(count_tiles(c, config.cluster_tile))
    components = loader, SwizzledScheduler, epilogues.PredicatedEpilogue
    plan.launch(launch, a, b, c, config, *components, (op,))


def run_gemv(plan: Plan, gemm: Gemm) -> None:
    a, b, c, op, accumulator, _ = gemm
    kernel = gemv.gemv_k_major if nearest_order(b) == "F" else gemv.gemv_n_major
    launch = kernel.configure(count_tiles(c, (gemv.MAX_M, gemv.tile_n(b))))
    plan.launch(launch, a, b, c, op, 1 if c.shape[-2] == 1 else gemv.MAX_M, accumulator)


def run_transposed(variant: GemmVariant, plan: Plan, gemm: Gemm) -> None:
    """Compute `c.T = b.T @ a.T`, which exchanges M and N."""
    a, b, c, op = gemm[:4]
    swapped_op = None if op is None else lambda value, row, col: op(value, col, row)
    variant(plan, Gemm(transposed(b), transposed(a), transposed(c), swapped_op, *gemm[4:]))


def run_split_k(max_splits: int, variant: GemmVariant, plan: Plan, gemm: Gemm) -> None:
    """Split-K for any kernel: the slices of K become a batch, whose results are then added."""
    a, b, c, op = gemm[:4]
    if (max_splits := min(max_splits, a.shape[-1] // MIN_K_SLICE)) < 2:
        variant(plan, gemm)
        return
    length = k_slice_length(a.shape[-1], max_splits)
    splits, rest = divmod(a.shape[-1], length)
    partials = plan.workspace((splits + bool(rest), *c.shape), gemm.accumulator)

    def slices(x: rt.ArrayView) -> rt.ArrayView:
        cut = x[..., : splits * length].reshape(*x.shape[:-1], splits, length)
        return cut.transpose(x.ndim - 1, *range(x.ndim - 1), x.ndim)

    whole = slices(a), transposed(slices(transposed(b))), partials[:splits]
    variant(plan, Gemm(*whole, None, *gemm[4:]))
    if rest:
        variant(plan, Gemm(a[..., -rest:], b[..., -rest:, :], partials[splits], None, *gemm[4:]))
    plan.launch(split_k.reduce_partials.over(c.size), partials.reshape(len(partials), -1), c, op)


def k_slice_length(k: int, max_splits: int) -> int:
    """The remainder of K takes a launch of its own after the others, so it should be short."""
    if rt.symbolic.is_symbolic(k):  # The search would make a case of almost every K.
        return round_up(ceil_div(k, max_splits), _K_ALIGNMENT)
    lengths = (
        (k // splits // _K_ALIGNMENT + up) * _K_ALIGNMENT
        for splits in range(max_splits // 2 + 1, max_splits + 1)
        for up in (0, 1)
    )
    return min((n for n in lengths if k // n <= max_splits), key=lambda n: n + k % n)
