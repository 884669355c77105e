"""`matmul`: NumPy's rules for shapes and dtypes, reduced to one batched GEMM."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import unconjugated
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.gemm.epilogues import EpilogueOp
from oxide.kernels.gemm.user_epilogues import as_op
from oxide.kernels.matmul.heuristics import rank_variants
from oxide.kernels.matmul.problem import Gemm, GemmVariant, Problem

_PRECISIONS = ("highest", "tf32")


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "highest",
    epilogue: Callable[..., Any] | None = None,
    variant: str | None = None,
) -> Any:
    """The matrix product, with NumPy's rules for vectors and batches.

    Floats narrower than f32 accumulate in f32 and round once; fp8 gives bf16, and i8 gives i32.
    A sum of integers wraps only if it does not fit the result's dtype.
    The result is `out`, or a new array of `out_dtype` that is of the same kind as `a`.

    Args:
        precision: With "tf32", the tensor cores may cut f32 operands to 10 bits of mantissa.
        epilogue: Runs in the kernel, as `epilogue(value, row, col)` on each sum before it is
            rounded, and gives the element. It may read arrays that it captures.
        variant: One of `variants(matmul, ...)`, in place of the default.

    Raises:
        ValueError: The shapes do not match, `out` cannot be written, or an option is unknown.
        TypeError: A dtype is not a number's, or a cast would drop a fraction or an imaginary part.
    """
    custom = () if epilogue is None else (epilogue,)
    (a, conjugates_a), (b, conjugates_b) = unconjugated(a), unconjugated(b)
    arrays, options = {"a": a, "b": b}, (out_dtype, precision, (conjugates_a, conjugates_b))
    return call(
        plan_matmul, arrays, out, variant, *options, custom=custom, require=dtypes.require_number
    )


def plan_matmul(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None = None,
    out_dtype: Any = None,
    precision: str = "highest",
    conjugates: tuple[bool, bool] = (False, False),
    epilogue: Callable[..., Any] | None = None,
) -> Candidates:
    """The planner of `matmul`, which other families also call for a plain product."""
    if precision not in _PRECISIONS:
        raise ValueError(f"`precision` is one of {_PRECISIONS}, not {precision!r}")
    op = as_op(epilogue)
    (a, b), is_fused = inputs, epilogue is not None
    shape = _result_shape(a.shape, b.shape)
    dtype = _result_dtype(a.dtype, b.dtype, out_dtype, out, is_fused)
    tf32, may_fold = precision == "tf32" and a.dtype == b.dtype == ox.f32, not is_fused
    accumulator = _accumulator_dtype(a.dtype, b.dtype, a.shape[-1], dtype, is_fused, tf32)
    # wgmma accumulates fp8 with only about bf16's precision.
    keeps_fp8 = dtype in dtypes.BF16_AND_FP8 and device.has("wgmma")
    fp8_as_f16 = a.dtype in dtypes.FP8 and b.dtype in dtypes.FP8 and not keeps_fp8
    if op is not None and a.dtype == b.dtype == dtype == np.bool_:
        op = _on_bools(op)

    # The result's strides are not yet known, so this assumes C order.
    left, right, like_c = _as_matrices(a, b, rt.placeholder(shape, dtype), may_fold)
    ndim = like_c.ndim

    def compute(
        variant: GemmVariant, plan: Plan, a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView
    ) -> None:
        a, b = (_conjugate(plan, x) if on else x for x, on in zip((a, b), conjugates, strict=True))
        matrices = _as_matrices(a, b, c, may_fold)
        if matrices[2].ndim == ndim:
            variant(plan, Gemm(*matrices, op, accumulator, fp8_as_f16))
            return
        # The variant was chosen for one tall matrix, which `c` cannot be viewed as.
        dense = plan.workspace(c.shape, c.dtype)
        variant(plan, Gemm(*_as_matrices(a, b, dense, may_fold), op, accumulator, fp8_as_f16))
        plan.copy(dense, c)

    batch = math.prod(like_c.shape[:-2])
    ranked = rank_variants(Problem.of(device, left, right, batch, accumulator, tf32, fp8_as_f16))
    variants = {name: partial(compute, variant) for name, variant in ranked.items()}
    return Candidates([(shape, dtype)], variants)


def _conjugate(plan: Plan, x: rt.ArrayView) -> rt.ArrayView:
    copy = plan.workspace_like(x)
    plan.map(lambda z: (z.conjugate(),), [x], [copy])
    return copy


def _on_bools(op: Callable[..., Any]) -> EpilogueOp:
    """The kernels count the true products, but a logical product is a bool."""
    return lambda value, row, col, batch: op(np.bool_(value), row, col, batch)


def _as_matrices(
    a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView, may_fold: bool
) -> tuple[rt.ArrayView, rt.ArrayView, rt.ArrayView]:
    """Views with the same, fewest, batch axes. A broadcast operand has a length of 1 there."""
    if a.ndim == b.ndim == 2:
        return a, b, c
    if b.ndim == 1:
        b, c = b[:, None], c[..., None]
    if a.ndim == 1:
        a, c = a[None], c[..., None, :]
    a, b = (x[(None,) * (c.ndim - x.ndim)] for x in (a, b))
    needed = tuple(0 if length == 1 else slice(None) for length in c.shape[:-2])
    a, b, c = a[needed], b[needed], c[needed]
    a, b = (x[tuple(slice(None if stride else 1) for stride in x.strides[:-2])] for x in (a, b))
    # With one `b`, the batch folds into M. An epilogue would then get the wrong `row`.
    shares_b = b.ndim > 2 and math.prod(b.shape[:-2]) == 1
    if may_fold and c.size and a.size and a.shape[:-2] == c.shape[:-2] and shares_b:
        with contextlib.suppress(ValueError):
            return a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:]), c.reshape(-1, c.shape[-1])
    return a, b, c


def _result_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError("matmul takes no scalars: each operand needs at least one axis")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"cannot multiply shapes {a} and {b}: the inner lengths differ")
    return (*rt.symbolic.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _natural_dtype(a: DType, b: DType) -> DType:
    """NumPy's, except that products of the 8-bit types for tensor cores get room to grow."""
    common: DType = a if a in dtypes.FP8 and b in dtypes.FP8 else dtypes.common_dtype(a, b)
    return np.dtype(ox.bf16 if common in dtypes.FP8 else ox.i32 if common == ox.i8 else common)


def _accumulator_dtype(
    a: DType, b: DType, k: int, result: DType, has_epilogue: bool, tf32: bool
) -> DType:
    """The narrowest accumulator that loses nothing which `result` or an epilogue could keep.

    Floats that suit the tensor cores are the exception: they accumulate in f32 for any result.
    """
    natural, result = _natural_dtype(a, b), dtypes.part_dtype(result)
    usual = dtypes.accumulator_dtype(natural)
    if natural.kind == "c":
        return np.dtype(ox.c128) if result == ox.f64 else natural
    if dtypes.is_float(natural):
        return result if natural == ox.f32 and result == ox.f64 and not tf32 else usual
    # Wrapping keeps a sum's low bits right. With operands of 32 bits or more, an epilogue gets
    # NumPy's wrapped sum, since it may be a hash.
    keeps_low_bits = result.kind in "iu" and result.itemsize <= usual.itemsize
    if keeps_low_bits and not (has_epilogue and max(a.itemsize, b.itemsize) < 4):
        return usual
    largest = k * _largest(a) * _largest(b)
    widest = np.dtype(ox.u64 if natural.kind == "u" and natural.itemsize >= 4 else ox.i64)
    if largest <= np.iinfo(usual).max:
        return usual
    if largest > np.iinfo(widest).max and dtypes.is_float(result) and not has_epilogue:
        return np.dtype(ox.f64)
    return widest


def _largest(dtype: DType) -> int:
    """The greatest magnitude of an integer or a bool."""
    return 1 if dtype.kind == "b" else max(-np.iinfo(dtype).min, np.iinfo(dtype).max)


def _result_dtype(a: DType, b: DType, asked: Any, out: DType | None, has_epilogue: bool) -> DType:
    """An epilogue may give any kind of number, so then any cast is allowed."""
    natural = _natural_dtype(a, b)
    dtype = natural if out is None else out
    if asked is not None:
        dtype = dtypes.named_dtype(asked, "out_dtype", dtypes.require_number)
        if out is not None and out != dtype:
            raise TypeError(f"`out` is of {out}, but `out_dtype` is {dtype}")
    is_safe = has_epilogue or dtype == natural or dtype.kind == "c"
    is_safe = is_safe or (dtypes.is_float(dtype) and natural.kind != "c")
    if not is_safe and (natural.kind not in "biu" or not np.can_cast(natural, dtype, "same_kind")):
        raise TypeError(f"cannot cast the product from {natural} to {dtype}")
    return dtype
