"""What the variants of every kernel share: operand copies, transposition and split-K."""

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import ceil_div, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.direct import reduce_splits
from oxide.kernels.gemm.layouts import Order, aligned_operand, transposed
from oxide.kernels.matmul.problem import Gemm, GemmVariant

MIN_K_SLICE = 512
_K_ALIGNMENT = 16
"""Split-K slices are multiples of this many elements, which keeps them aligned."""


def tensor_core_operands(
    plan: Plan, gemm: Gemm, unaligned: str = ""
) -> tuple[rt.ArrayView, rt.ArrayView, tuple[Order, Order]]:
    """Those of "a" and "b" that may be `unaligned` are not copied for that reason alone."""
    left, right = (np.dtype(ox.f16) if gemm.fp8_as_f16 else x.dtype for x in (gemm.a, gemm.b))
    # The hardware transposes only 16-bit elements, and f64 is loaded element by element. Any other
    # operand must be K-major.
    any_order = left.itemsize in (2, 8)
    a, a_order = aligned_operand(plan, gemm.a, left, None if any_order else "C", "a" in unaligned)
    b, b_order = aligned_operand(plan, gemm.b, right, None if any_order else "F", "b" in unaligned)
    return a, b, (a_order, b_order)


def run_transposed(variant: GemmVariant, plan: Plan, gemm: Gemm) -> None:
    """Compute `c.T = b.T @ a.T`, which exchanges M and N."""
    a, b, c, op = gemm[:4]
    swapped_op = None if op is None else lambda value, row, col, at: op(value, col, row, at)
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
    reduce_splits(plan, partials, c, op)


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
