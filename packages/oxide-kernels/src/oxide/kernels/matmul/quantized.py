"""`matmul` with quantised operands: its arguments, reduced to one product `x @ w.T` of matrices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import FastDivmod, Shape, count_subarrays
from oxide.kernels.dispatch.operands import reshaped
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.gemm.epilogues import EpilogueOp
from oxide.kernels.gemm.user_epilogues import as_op
from oxide.kernels.matmul import rules
from oxide.kernels.matmul.quantized_heuristics import rank_variants
from oxide.kernels.matmul.quantized_variants import Factor, Product, ProductVariant
from oxide.kernels.quantizing.api import Quantized, TransposedQuantized


class _Coding(NamedTuple):
    """What a `Quantized` says that its arrays do not."""

    dtype: DType
    block: int | None
    k: int

    def factor(self, values: rt.ArrayView, scales: rt.ArrayView) -> Factor:
        is_whole_row = self.block is None or self.block >= self.k
        return Factor(values, scales, self.dtype, None if is_whole_row else self.block)


def matmul_quantized(
    a: Any,
    b: Any,
    out: Any,
    variant: str | None,
    out_dtype: Any,
    precision: str,
    custom: tuple[Any, ...],
) -> Any:
    """`matmul`, once it has found that an operand is not a plain array."""
    if isinstance(b, Quantized):
        raise TypeError(
            "a Quantized has its blocks along its last axis, which must be the one that is summed"
            " over: quantise the weights in the shape (n, k), and write `matmul(x, q.T)`"
        )
    if not isinstance(b, TransposedQuantized) or isinstance(a, TransposedQuantized):
        raise TypeError(
            "a quantised product is `matmul(x, q.T)`, where `x` is an array or a Quantized that is"
            " not transposed. For `q @ y`, write `matmul(y.T, q.T).T`; else `dequantize` first"
        )
    w, arrays, coding = b.T, {"a": a}, None
    if isinstance(a, Quantized):
        arrays = {"a.values": a.values, "a.scales": a.scales}
        coding = _Coding(a.dtype, a.block, a.shape[-1] if a.shape else 0)
    arrays["b.values"], arrays["b.scales"] = w.values, w.scales
    options = coding, _Coding(w.dtype, w.block, w.shape[1]), out_dtype, precision
    return call(_plan, arrays, out, variant, *options, custom=custom)


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    x_coding: _Coding | None,
    w_coding: _Coding,
    out_dtype: Any,
    precision: str,
    epilogue: Callable[..., Any] | None = None,
) -> Candidates:
    rules.require_precision(precision)
    op = as_op(epilogue)

    def factors(views: Sequence[rt.ArrayView]) -> tuple[Factor, Factor]:
        x = Factor(views[0]) if x_coding is None else x_coding.factor(*views[:2])
        return x, w_coding.factor(*views[-2:])

    (x, w), k = factors(inputs), w_coding.k
    x_shape = x.values.shape
    if x_coding is not None and x_shape:
        x_shape = *x_shape[:-1], x_coding.k
    shape = rules.result_shape(x_shape, (k, w.values.shape[0]))
    natural = _natural_dtype(x)
    dtype = rules.result_dtype(natural, natural, out_dtype, out, op is not None)
    accumulator = rules.accumulator_dtype(natural, natural, k, dtype, op is not None, False)

    def compute(variant: ProductVariant, plan: Plan, *views: rt.ArrayView) -> None:
        (x, w), c = factors(views[:-1]), views[-1]
        m, fused = count_subarrays(c, -1), _on_rows(op, c.shape)
        scales = x.scales if x.scales is None or not x.scales.ndim else _matrix(plan, x.scales)
        x = x._replace(values=_matrix(plan, x.values), scales=scales)
        if (matrix := reshaped(c, m, c.shape[-1])) is not None:
            variant(plan, Product(x, w, k, matrix, fused, accumulator))
            return
        dense = plan.workspace(c.shape, c.dtype)
        variant(plan, Product(x, w, k, dense.reshape(m, c.shape[-1]), fused, accumulator))
        plan.copy(dense, c)

    ranked = rank_variants(device, x, w, k, dtype, accumulator)
    return Candidates(
        [(shape, dtype)], {name: partial(compute, each) for name, each in ranked.items()}
    )


def _natural_dtype(x: Factor) -> DType:
    """The weights stand for numbers of no particular dtype, so `x` decides."""
    dtype: DType = x.values.dtype
    if x.scales is not None or dtype in dtypes.FP8:
        dtype = np.dtype(ox.bf16)
    return dtype if dtype in dtypes.COMPUTED else dtypes.common_dtype(dtype, np.dtype(ox.f32))


def _matrix(plan: Plan, x: rt.ArrayView) -> rt.ArrayView:
    """`x`, or if need be a copy, with all its leading axes as one."""
    shape = count_subarrays(x, -1), x.shape[-1]
    if (matrix := reshaped(x, *shape)) is not None:
        return matrix
    dense = plan.workspace(x.shape, x.dtype)
    plan.copy(x, dense)
    return dense.reshape(shape)


def _on_rows(op: EpilogueOp, shape: Shape) -> EpilogueOp:
    """`op` for the one matrix into which a batch of this shape is folded."""
    if op is None or len(shape) < 3:
        return op
    rows = FastDivmod.of(shape[-2])

    def unfolded(value: Any, row: int, col: int, _: int) -> Any:
        batch, row = rows.divmod(row)
        return op(value, row, col, batch)

    return unfolded
