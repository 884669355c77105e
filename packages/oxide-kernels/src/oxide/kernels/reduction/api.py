"""NumPy's reductions: the dtypes and the monoid of each.

Each gives `out`, or a new array of the same kind as `x`, with the same bits on every run.
"""

import builtins
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.heuristics import job
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype, is_float, total_dtype
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.plan import Candidates
from oxide.kernels.reduction.axes import Axes, Axis, axes_of, plain_axis
from oxide.kernels.reduction.monoids import (
    Extreme,
    Mean,
    Monoid,
    Product,
    Total,
    Variance,
    WideMean,
)

_Choice = tuple[Monoid, DType]
"""What to compute, and the dtype of the result."""

_LARGEST_E4M3 = 448.0
"""That dtype has no infinity."""


def sum(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The sum over `axis`, as `numpy.sum` gives it, with the same bits on every run.

    Floats narrower than f32 accumulate in f32 and round once. The result is `out`, or a new array
    of the same kind as `x`.

    Raises:
        AxisError: An axis is out of range.
        ValueError: An axis is repeated, or `out` has the wrong shape or cannot be written.
        TypeError: An axis is not an integer, or a dtype is not real.
    """
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _sum, dtype)


def prod(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The product over `axis`, with the dtypes of `numpy.prod`. Raises as `sum` does.

    A product of floats overflows or underflows only if the whole of it does.
    """
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _product, dtype)


def mean(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The mean over `axis`: f64 for integers, and NaN for no elements. Raises as `sum` does."""
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _mean, dtype)


def var(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The sum of squared deviations from the mean over `axis`, divided by their number less `ddof`.

    It reads `x` once, and is as accurate far from zero as near it. Raises as `sum` does, and
    `TypeError` for a `dtype` that is not a float.
    """
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _variance, dtype, ddof)


def min(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The least element over `axis`, or NaN if there is one.

    Raises as `sum` does, and `ValueError` if there are no elements to choose from.
    """
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _extreme, False)


def max(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The greatest element over `axis`, or NaN if there is one.

    Raises as `sum` does, and `ValueError` if there are no elements to choose from.
    """
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _extreme, True)


def any(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """Whether some element over `axis` is not zero. Raises as `sum` does."""
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _truth, False)


def all(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """Whether no element over `axis` is zero. Raises as `sum` does."""
    return call(_plan, {"x": x}, out, variant, plain_axis(axis), keepdims, _truth, True)


def argmin(
    x: Any,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The i64 index of the first NaN or least element along `axis`, or in C order with none.

    Raises as `min` does, and `TypeError` for a tuple of axes or an `out` that is not of integers.
    """
    return call(_plan, {"x": x}, out, variant, _one_axis(axis), keepdims, _position, False)


def argmax(
    x: Any,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The i64 index of the first NaN or greatest element along `axis`, or in C order with none.

    Raises as `max` does, and `TypeError` for a tuple of axes or an `out` that is not of integers.
    """
    return call(_plan, {"x": x}, out, variant, _one_axis(axis), keepdims, _position, True)


def _one_axis(axis: Any) -> Axis:
    if isinstance(axis, tuple):
        raise TypeError("`argmin` and `argmax` take one axis or none, not a tuple")
    return plain_axis(axis)


def _plan(
    device: rt.DeviceInfo,
    inputs: list[rt.ArrayView],
    out: DType | None,
    axis: Axis,
    keepdims: bool,
    choose: Callable[..., _Choice],
    *options: Any,
) -> Candidates:
    if choose in (_mean, _variance) and isinstance(axis, int):
        axis = (axis,)  # Only the others let axis 0 or -1 name a number that has no axes.
    axes = axes_of(inputs[0].shape, axis, keepdims)
    monoid, dtype = choose(inputs[0].dtype, out, axes, *options)
    return job(monoid, inputs, axes, [dtype])


def _sum(source: DType, out: DType | None, axes: Axes, asked: Any) -> _Choice:
    dtype = total_dtype(source, asked, out)
    return Total((accumulator_dtype(dtype).type(0),), operator.add, dtype), dtype


def _product(source: DType, out: DType | None, axes: Axes, asked: Any) -> _Choice:
    dtype = total_dtype(source, asked, out)
    if is_float(dtype):
        return Product.of(dtype), dtype
    return Total((accumulator_dtype(dtype).type(1),), operator.mul, dtype), dtype


def _average_dtype(source: DType, out: DType | None, asked: Any) -> DType:
    return total_dtype(source, ox.f64 if asked is None and not is_float(source) else asked, out)


def _mean(source: DType, out: DType | None, axes: Axes, asked: Any) -> _Choice:
    dtype = _average_dtype(source, out, asked)
    number = accumulator_dtype(dtype).type
    count = number(axes.length) if is_float(dtype) else ox.f64(axes.length)
    if is_float(dtype) and source in (ox.bf16, ox.f32, ox.f64):
        return WideMean((number(0),) * 2, dtype, count), dtype
    return Mean((number(0),), operator.add, dtype, count), dtype


def _variance(source: DType, out: DType | None, axes: Axes, asked: Any, ddof: float) -> _Choice:
    dtype = _average_dtype(source, out, asked)
    if not is_float(dtype):
        raise TypeError(f"the `dtype` of a variance must be a float, not {dtype}")
    real = accumulator_dtype(dtype).type
    return Variance((real(0),) * 4, real(builtins.max(axes.length - ddof, 0))), dtype


def _truth(source: DType, out: DType | None, axes: Axes, every: bool) -> _Choice:
    dtype = np.dtype(bool)
    return Total((ox.i32(every),), operator.and_ if every else operator.or_, dtype), dtype


def _extreme(source: DType, out: DType | None, axes: Axes, greatest: bool) -> _Choice:
    op = np.maximum if greatest else np.minimum
    return Total((_worst(source, axes, greatest),), op, source), source


def _position(source: DType, out: DType | None, axes: Axes, greatest: bool) -> _Choice:
    if out is not None and (is_float(out) or not np.can_cast(out, ox.i64)):
        raise TypeError(f"`out` must hold integers that fit an i64, not {out}")
    if out is not None and axes.length - 1 > (1 if out.kind == "b" else np.iinfo(out).max):
        raise TypeError(f"`out` is of {out}, which cannot hold the index {axes.length - 1}")
    identity = _worst(source, axes, greatest), ox.i64(np.iinfo(ox.i64).max)
    return Extreme(identity, operator.le if greatest else operator.ge), np.dtype(ox.i64)


def _worst(source: DType, axes: Axes, greatest: bool) -> Any:
    """The value of `source` that beats no other, as an accumulator holds it."""
    if not axes.length:
        raise ValueError(f"a zero-size axis has no {'greatest' if greatest else 'least'} element")
    dtype = np.dtype(ox.i32) if source.kind == "b" else accumulator_dtype(source)
    if source.kind in "iu":
        return dtype.type(np.iinfo(source).min if greatest else np.iinfo(source).max)
    if source.kind == "b":
        return dtype.type(not greatest)
    largest = _LARGEST_E4M3 if source == ox.f8e4m3 else np.inf
    return dtype.type(-largest if greatest else largest)
