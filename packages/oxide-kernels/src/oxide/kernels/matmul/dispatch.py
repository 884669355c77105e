"""`matmul`: NumPy's rules for shapes and dtypes, and the choice of a kernel."""

import functools
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels import dtypes
from oxide.kernels.copying import copy
from oxide.kernels.indexing import divide_up
from oxide.kernels.matmul import hopper, tiled
from oxide.kernels.operands import Shape, device_of, operand, output, produce, scratch

_TMA_ALIGN = 16
_TMA_MAX_LENGTH = 2**31 - 2**10
"""Coordinates have 32 bits, and the last tile reaches past the edge."""


def matmul(a: Any, b: Any, *, out: Any = None, out_dtype: Any = None) -> Any:
    """The matrix product, with NumPy's rules for vectors and batches.

    Floats narrower than f32 accumulate in f32 and round once; fp8 gives bf16, and i8 gives i32.
    The result is `out`, or a new array of `out_dtype` that is of the same kind as `a`.

    Raises:
        ValueError: The shapes do not match, or `out` cannot be written.
        TypeError: A dtype is not real, or a float would be cast to an integer.
    """
    left, right = operand(a, "a"), operand(b, "b")
    shape = _result_shape(left.shape, right.shape)
    natural = _natural_dtype(left.dtype, right.dtype)
    target = None if out is None else output(out)
    dtype = natural if target is None else target.dtype
    if out_dtype is not None:
        dtypes.require_real(np.dtype(out_dtype), "out_dtype")
        if target is not None and dtype != out_dtype:
            raise TypeError(f"`out` is of {dtype}, but `out_dtype` is {np.dtype(out_dtype)}")
        dtype = np.dtype(out_dtype)
    is_safe = dtype == natural or dtypes.is_float(dtype)
    if not is_safe and (dtypes.is_float(natural) or not np.can_cast(natural, dtype, "same_kind")):
        raise TypeError(f"cannot cast the product from {natural} to {dtype}")
    result = produce(
        functools.partial(_multiply, left, right, natural), (left, right), shape, dtype, target
    )
    return result if out is None else out


def _result_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError("matmul takes no scalars: each operand needs at least one axis")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"cannot multiply shapes {a} and {b}: the inner lengths differ")
    batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(a) > 2 or len(b) > 2 else ()
    return (*batch, *a[-2:-1], *b[1:][-1:])


@functools.cache
def _natural_dtype(a: dtypes.DType, b: dtypes.DType) -> dtypes.DType:
    if a in dtypes.FP8 and b in dtypes.FP8:
        return np.dtype(ox.bf16)
    common = dtypes.common_dtype(a, b)
    return (
        np.dtype(ox.i32)
        if common == ox.i8
        else np.dtype(ox.bf16)
        if common in dtypes.FP8
        else common
    )


def _multiply(a: rt.ArrayView, b: rt.ArrayView, natural: dtypes.DType, c: rt.ArrayView) -> None:
    if b.ndim == 1:
        b, c = b[:, None], c[..., None]
    if a.ndim == 1:
        a, c = a[None], c[..., None, :]
    if not c.size:
        return
    device = device_of(a, b, c)
    if (
        c.ndim == 2
        and a.dtype == b.dtype
        and a.dtype in dtypes.HALVES
        and device.has("wgmma")
        and a.size
        and max(*a.shape, b.shape[1]) < _TMA_MAX_LENGTH
    ):
        _on_tensor_cores(a, b, c, device)
        return
    a, b = (x.broadcast_to(c.shape[:-2] + x.shape[-2:]) for x in (a, b))
    accumulator = dtypes.accumulator_dtype(natural)
    exact = accumulator if dtypes.is_float(natural) else natural
    tiled.tiled_matmul.configure(tiled.tile_count(c.shape))(a, b, c, accumulator, exact)


def _on_tensor_cores(a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView, device: rt.Device) -> None:
    (a, order_a), (b, order_b) = _for_tma(a), _for_tma(b)
    by_tma = c.dtype in dtypes.HALVES and _tma_order(c) == "C"
    blocks = min(hopper.tile_count(*c.shape), device.sm_count)
    hopper.hopper_matmul.configure(blocks)(a, b, c, order_a + order_b, by_tma)


def _tma_order(matrix: rt.ArrayView) -> str | None:
    """ "C" or "F" if TMA can reach the matrix in that order."""
    _, _, axis, aligned = matrix.spec
    if axis is None or not aligned:
        return None
    shape, strides = matrix.shape, matrix.strides
    if shape[1 - axis] > 1 and strides[1 - axis] < shape[axis] * matrix.dtype.itemsize:
        return None
    return "FC"[axis]


def _for_tma(matrix: rt.ArrayView) -> tuple[rt.ArrayView, str]:
    """The matrix and its order. If need be it is copied, which costs little beside the product."""
    order = _tma_order(matrix)
    if order is not None:
        return matrix, order
    is_transposed = matrix.spec.unit_axis == 0
    lines = matrix.T if is_transposed else matrix
    count, width = lines.shape
    unit = _TMA_ALIGN // matrix.dtype.itemsize
    padded = scratch(matrix, (count, divide_up(width, unit) * unit + unit), matrix.dtype)
    # The library behind the scratch array may align it to less than TMA needs.
    skip = -padded.address % _TMA_ALIGN // matrix.dtype.itemsize
    packed = padded[:, skip : skip + width]
    copy(lines, packed)
    packed = packed.T if is_transposed else packed
    return packed, "FC"[packed.spec.unit_axis == 1]
