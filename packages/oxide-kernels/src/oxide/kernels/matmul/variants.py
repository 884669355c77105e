"""What the variants of every kernel share: operand copies, transposition and split-K."""

from collections.abc import Callable

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.direct import reduce_splits
from oxide.kernels.gemm.layouts import Order, aligned_operand, transposed
from oxide.kernels.gemm.sliced_k import sliced_k
from oxide.kernels.matmul.problem import Gemm, GemmVariant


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


def run_split_k(splits: int, variant: Callable[..., None], plan: Plan, gemm: Gemm) -> None:
    """For a variant that takes a `Schedule`: it sums each slice of K, and those are then added."""
    a, b, c = gemm[:3]
    partials = plan.workspace((splits, *c.shape), gemm.accumulator)
    variant(plan, gemm._replace(a=a[None], b=b[None], c=partials, op=None), sliced_k)
    reduce_splits(plan, partials, c, gemm.op)
