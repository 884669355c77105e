"""The shape and the dtype of a product, by NumPy's rules."""

import functools
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels import dtypes
from oxide.kernels.dtypes import DType
from oxide.kernels.work import Shape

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
