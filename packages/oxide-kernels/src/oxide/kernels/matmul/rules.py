"""The shape and the dtype of a product, by NumPy's rules."""

import functools
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import Shape

_WIDENED: dict[DType, DType] = {np.dtype(ox.i8): np.dtype(ox.i32)} | dict.fromkeys(
    dtypes.FP8, np.dtype(ox.bf16)
)


@functools.lru_cache(maxsize=1024)
def result_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError("matmul takes no scalars: each operand needs at least one axis")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"cannot multiply shapes {a} and {b}: the inner lengths differ")
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def natural_dtype(a: DType, b: DType) -> DType:
    """NumPy's, except that products of the 8-bit types for tensor cores get room to grow."""
    common: DType = a if a in dtypes.FP8 and b in dtypes.FP8 else dtypes.common_dtype(a, b)
    return _WIDENED.get(common, common)


def accumulator_dtype(
    a: DType, b: DType, depth: int, result: DType, has_epilogue: bool, tf32: bool
) -> DType:
    """The narrowest type for the sums that loses nothing which `result` or an epilogue could keep.

    Floats that suit the tensor cores are the exception: their sums are f32 for any result.
    """
    natural = natural_dtype(a, b)
    usual = dtypes.accumulator_dtype(natural)
    if dtypes.is_float(natural):
        return result if natural == ox.f32 and result == ox.f64 and not tf32 else usual
    # The low bits of a sum need no others, and an epilogue on 32 bits or more may be a hash.
    keeps_low_bits = result.kind in "iu" and result.itemsize <= usual.itemsize
    if keeps_low_bits and not (has_epilogue and max(a.itemsize, b.itemsize) < 4):
        return usual
    largest = depth * _largest(a) * _largest(b)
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
    natural = natural_dtype(a, b)
    dtype = natural if out is None else out
    if asked is not None:
        dtype = dtypes.named_dtype(asked, "out_dtype")
        if out is not None and out != dtype:
            raise TypeError(f"`out` is of {out}, but `out_dtype` is {dtype}")
    is_safe = has_epilogue or dtype == natural or dtypes.is_float(dtype)
    if not is_safe and (dtypes.is_float(natural) or not np.can_cast(natural, dtype, "same_kind")):
        raise TypeError(f"cannot cast the product from {natural} to {dtype}")
    return dtype
