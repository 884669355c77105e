"""`quantize` and `dequantize`: their arguments, and the rules for shapes and dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType, is_float, named_dtype, require_out
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import operand
from oxide.kernels.dispatch.plan import Candidates
from oxide.kernels.quantizing import heuristics, record
from oxide.kernels.quantizing.formats import code_dtype, format_of
from oxide.kernels.quantizing.record import Quantized, TransposedQuantized

__all__ = ["Quantized", "TransposedQuantized", "dequantize", "format_of", "quantize"]

_F32 = np.dtype(ox.f32)


def quantize(
    x: Any, dtype: Any, *, block: int | None = None, variant: str | None = None
) -> Quantized:
    """Symmetric (absmax) quantisation of the floats `x` to i8, f8e4m3, f8e5m2 or "int4".

    Each `block` elements along the last axis share an f32 scale. With no `block`, the whole tensor
    shares one. The scale is the block's absolute maximum over the largest code, and each code is
    the nearest to `x / scale` in f32, ties to even. A block of zeros has scale 0, and one with a
    NaN or an infinity has scale NaN. The codes of both are 0.

    Raises:
        TypeError: `x` does not hold floats, `dtype` is none of those, or `block` is not an integer.
        ValueError: `block` is not positive, or `x` has no axis for it.
    """
    dtype, block = code_dtype(dtype), record.block_length(block)
    scales, values = call(_plan_quantize, {"x": x}, None, variant, dtype, block)
    shape = x.shape if hasattr(x, "shape") else operand(x, "x").shape
    return record.unchecked(values, scales, dtype, tuple(shape), block)


def dequantize(
    q: Quantized, *, dtype: Any = None, out: Any = None, variant: str | None = None
) -> Any:
    """Each code times its scale, in f32, and then converted to `dtype` or to that of `out`.

    Raises:
        TypeError: `q` is not a `Quantized`, the result would not hold floats, or `out` is not of
            the `dtype` that is given.
        ValueError: `out` has another shape than `q`.
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"`q` must be a Quantized, not {type(q).__name__}")
    dtype = None if dtype is None else named_dtype(dtype, "dtype")
    arrays = {"values": q.values, "scales": q.scales}
    return call(_plan_dequantize, arrays, out, variant, q.dtype, q.shape, q.block, dtype)


def _plan_quantize(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: None,
    dtype: DType,
    block: int | None,
) -> Candidates:
    (x,), format = inputs, format_of(dtype)
    _require_floats(x.dtype, "x")
    outputs = [
        (record.scales_shape(x.shape, block), _F32),
        (record.values_shape(x.shape, dtype), format.storage),
    ]
    return Candidates(outputs, heuristics.quantize_variants(format, block, x.shape))


def _plan_dequantize(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    codes: DType,
    shape: Shape,
    block: int | None,
    asked: DType | None,
) -> Candidates:
    if out is not None:
        _require_floats(out, "out")
    dtype = asked if asked is not None else _F32 if out is None else out
    _require_floats(dtype, "dtype")
    require_out(out, dtype, "`dtype`")
    return Candidates([(shape, dtype)], heuristics.dequantize_variants(format_of(codes), block))


def _require_floats(dtype: DType, name: str) -> None:
    if not is_float(dtype):
        raise TypeError(f"`{name}` must be of floats, such as float32 or bfloat16, not {dtype}")
