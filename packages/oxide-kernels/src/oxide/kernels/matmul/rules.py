"""The shape and the dtypes of a product, by NumPy's rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.gemm.epilogues import EpilogueOp
from oxide.kernels.gemm.user_epilogues import as_op

_PRECISIONS = ("highest", "tf32")


class Arithmetic(NamedTuple):
    """How a product of two arrays is computed, whichever kernel does it."""

    result: DType
    op: EpilogueOp
    accumulator: DType
    tf32: bool
    fp8_as_f16: bool


def arithmetic(
    device: rt.DeviceInfo,
    a: rt.ArrayView,
    b: rt.ArrayView,
    out: DType | None,
    out_dtype: Any,
    precision: str,
    epilogue: Callable[..., Any] | None,
) -> Arithmetic:
    """From a call's arguments, which this checks."""
    require_precision(precision)
    op, is_fused = as_op(epilogue), epilogue is not None
    dtype = result_dtype(a.dtype, b.dtype, out_dtype, out, is_fused)
    tf32 = precision == "tf32" and a.dtype == b.dtype == ox.f32
    accumulator = accumulator_dtype(a.dtype, b.dtype, a.shape[-1], dtype, is_fused, tf32)
    # wgmma accumulates fp8 with only about bf16's precision.
    keeps_fp8 = dtype in dtypes.BF16_AND_FP8 and device.has("wgmma")
    fp8_as_f16 = a.dtype in dtypes.FP8 and b.dtype in dtypes.FP8 and not keeps_fp8
    if op is not None and a.dtype == b.dtype == dtype == np.bool_:
        op = _on_bools(op)
    return Arithmetic(dtype, op, accumulator, tf32, fp8_as_f16)


def require_precision(precision: str) -> None:
    if precision not in _PRECISIONS:
        raise ValueError(f"`precision` is one of {_PRECISIONS}, not {precision!r}")


def result_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError("matmul takes no scalars: each operand needs at least one axis")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"cannot multiply shapes {a} and {b}: the inner lengths differ")
    return (*rt.symbolic.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _natural_dtype(a: DType, b: DType) -> DType:
    """NumPy's, except that products of the 8-bit types for tensor cores get room to grow."""
    common: DType = a if a in dtypes.FP8 and b in dtypes.FP8 else dtypes.common_dtype(a, b)
    return np.dtype(ox.bf16 if common in dtypes.FP8 else ox.i32 if common == ox.i8 else common)


def accumulator_dtype(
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


def result_dtype(a: DType, b: DType, asked: Any, out: DType | None, has_epilogue: bool) -> DType:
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


def _on_bools(op: Callable[..., Any]) -> EpilogueOp:
    """The kernels count the true products, but a logical product is a bool."""
    return lambda value, row, col, batch: op(np.bool_(value), row, col, batch)
