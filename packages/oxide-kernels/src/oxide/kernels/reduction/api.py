"""NumPy's reductions, `reduce` and `segmented_reduce`: their arguments, dtypes and monoids.

Each gives `out`, or a new array of the same kind as `x`, with the same bits on every run.
"""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.exponents import float_product
from oxide.kernels.collective.heuristics import reduction_variants
from oxide.kernels.collective.monoid import Monoid, Total
from oxide.kernels.collective.tiles import Number
from oxide.kernels.collective.user_operators import (
    Structure,
    arrays_of,
    like_identity,
    require_functions,
    user_monoid,
)
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype, is_float, total_dtype
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import integer_axis, one_axis
from oxide.kernels.dispatch.plan import Candidates
from oxide.kernels.reduction.heuristics import segmented_variants
from oxide.kernels.reduction.monoids import ArgExtreme, Mean, Variance, WideMean

Axis = int | tuple[int, ...] | None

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
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _sum, dtype)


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
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _product, dtype)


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
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _mean, dtype)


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
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _variance, dtype, ddof)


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
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _extreme, False)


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
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _extreme, True)


def any(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """Whether some element over `axis` is not zero. Raises as `sum` does."""
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _truth, False)


def all(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """Whether no element over `axis` is zero. Raises as `sum` does."""
    return call(_plan, {"x": x}, out, variant, _plain_axis(axis), keepdims, _truth, True)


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


def reduce(
    op: Callable[[Any, Any], Any],
    x: Any,
    identity: Any,
    *,
    axis: Axis = None,
    transform: Callable[[Any], Any] | None = None,
    variant: str | None = None,
) -> Any:
    """Combine `transform` of each element over `axis`, by an associative `op(earlier, later)`.

    `x` is an array, or a tuple of arrays of one shape, whose elements arrive as one tuple. The
    result has the structure of `identity`, with an array for each of its numbers.

    Raises:
        AxisError: An axis is out of range.
        ValueError: An axis is repeated, or the arrays differ in shape or there are none.
        TypeError: `op` or `transform` is not a function, or `identity` does not suit the elements.
        CompileError: `op` or `transform` cannot run in a kernel.
    """
    require_functions(op, transform)
    arrays, element = arrays_of(x)
    options = element, _plain_axis(axis)
    results = call(_plan_custom, arrays, None, variant, *options, custom=(op, transform, identity))
    return like_identity(identity, results)


def segmented_reduce(
    op: Callable[[Any, Any], Any],
    x: Any,
    offsets: Any,
    identity: Any,
    *,
    transform: Callable[[Any], Any] | None = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """`reduce` of each segment `x[offsets[i]:offsets[i + 1]]`. An empty one gives `identity`.

    `x` has one axis, or is a tuple of such arrays. Only the device reads `offsets`, which need not
    start at 0 or end at `len(x)`. `out` may stand for the result if `identity` is one number.

    Raises:
        ValueError: An array does not have one axis, `offsets` is empty, or `out` does not suit;
            or, as a kernel's fault, the offsets decrease or do not lie from 0 to `len(x)`.
        TypeError: The offsets are not integers, or as for `reduce`.
        CompileError: `op` or `transform` cannot run in a kernel.
    """
    require_functions(op, transform)
    arrays, element = arrays_of(x)
    arrays["offsets"], custom = offsets, (op, transform, identity)
    results = call(_plan_segments, arrays, out, variant, element, custom=custom)
    return results if out is not None else like_identity(identity, results)


class _Axes(NamedTuple):
    reduced: Shape
    result_shape: Shape
    length: int
    """The number of elements that go into each element of the result."""


def _plain_axis(axis: Any) -> Axis:
    return tuple(map(integer_axis, axis)) if isinstance(axis, tuple) else one_axis(axis)


def _axes_of(shape: Shape, axis: Axis, keepdims: bool) -> _Axes:
    if axis is None or (not shape and axis in (0, -1)):
        axis = tuple(range(len(shape)))
    reduced = normalize_axis_tuple(axis, len(shape))
    lengths = [
        1 if n in reduced else shape[n] for n in range(len(shape)) if keepdims or n not in reduced
    ]
    return _Axes(reduced, tuple(lengths), math.prod(shape[n] for n in reduced))


def _one_axis(axis: Any) -> Axis:
    if isinstance(axis, tuple):
        raise TypeError("`argmin` and `argmax` take one axis or none, not a tuple")
    return _plain_axis(axis)


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    axis: Axis,
    keepdims: bool,
    choose: Callable[..., _Choice],
    *options: Any,
) -> Candidates:
    if choose in (_mean, _variance) and isinstance(axis, int):
        axis = (axis,)  # Unlike the others, NumPy's two refuse axis 0 or -1 of a 0-d array.
    axes = _axes_of(inputs[0].shape, axis, keepdims)
    monoid, dtype = choose(inputs[0].dtype, out, axes, *options)
    return Candidates(
        [(axes.result_shape, dtype)], reduction_variants(monoid, inputs, axes.reduced)
    )


def _plan_custom(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: None,
    element: Structure,
    axis: Axis,
    *custom: Any,
) -> Candidates:
    monoid, dtypes = user_monoid(None, custom, element, inputs)
    axes = _axes_of(inputs[0].shape, axis, keepdims=False)
    outputs = [(axes.result_shape, dtype) for dtype in dtypes]
    return Candidates(outputs, reduction_variants(monoid, inputs, axes.reduced))


def _plan_segments(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    element: Structure,
    *custom: Any,
) -> Candidates:
    *arrays, offsets = inputs
    if offsets.dtype.kind not in "iu":
        raise TypeError(f"`offsets` must hold integers, not {offsets.dtype}")
    if offsets.ndim != 1 or not offsets.size:
        raise ValueError(
            "`offsets` needs the start of each segment and the end of the last,"
            f" but has shape {offsets.shape}"
        )
    if arrays[0].ndim != 1:
        raise ValueError(f"`x` must have one axis, but has shape {arrays[0].shape}")
    monoid, dtypes = user_monoid(device, custom, element, arrays, out)
    outputs = [((offsets.size - 1,), dtype) for dtype in (dtypes if out is None else [out])]
    return Candidates(outputs, segmented_variants(monoid, len(arrays)))


def _sum(source: DType, out: DType | None, axes: _Axes, asked: Any) -> _Choice:
    dtype = total_dtype(source, asked, out)
    return Total(operator.add, dtype, (accumulator_dtype(dtype).type(0),)), dtype


def _product(source: DType, out: DType | None, axes: _Axes, asked: Any) -> _Choice:
    dtype = total_dtype(source, asked, out)
    if is_float(dtype):
        return float_product(None, dtype), dtype
    return Total(operator.mul, dtype, (accumulator_dtype(dtype).type(1),)), dtype


def _average_dtype(source: DType, out: DType | None, asked: Any) -> DType:
    return total_dtype(source, ox.f64 if asked is None and not is_float(source) else asked, out)


def _mean(source: DType, out: DType | None, axes: _Axes, asked: Any) -> _Choice:
    dtype = _average_dtype(source, out, asked)
    number = accumulator_dtype(dtype).type
    count = rt.symbolic.cast(number if is_float(dtype) else ox.f64, axes.length)
    if is_float(dtype) and source.name in ("bfloat16", "float32", "float64"):
        return WideMean((number(0),) * 2, dtype, count), dtype
    return Mean(operator.add, dtype, (number(0),), count), dtype


def _variance(source: DType, out: DType | None, axes: _Axes, asked: Any, ddof: float) -> _Choice:
    dtype = _average_dtype(source, out, asked)
    if not is_float(dtype):
        raise TypeError(f"the `dtype` of a variance must be a float, not {dtype}")
    real = accumulator_dtype(dtype).type
    divisor = rt.symbolic.cast(real, builtins.max(axes.length - ddof, 0))
    return Variance((real(0),) * 4, divisor), dtype


def _truth(source: DType, out: DType | None, axes: _Axes, every: bool) -> _Choice:
    dtype = np.dtype(bool)
    return Total(operator.and_ if every else operator.or_, dtype, (ox.i32(every),)), dtype


def _extreme(source: DType, out: DType | None, axes: _Axes, greatest: bool) -> _Choice:
    op = np.maximum if greatest else np.minimum
    return Total(op, source, (_worst(source, axes, greatest),)), source


def _position(source: DType, out: DType | None, axes: _Axes, greatest: bool) -> _Choice:
    if out is not None and (is_float(out) or not np.can_cast(out, ox.i64)):
        raise TypeError(f"`out` must hold integers that fit an i64, not {out}")
    if out is not None and axes.length - 1 > (1 if out.kind == "b" else np.iinfo(out).max):
        raise TypeError(f"`out` is of {out}, which cannot hold the index {axes.length - 1}")
    identity = _worst(source, axes, greatest), ox.i64(np.iinfo(ox.i64).max)
    return ArgExtreme(identity, operator.le if greatest else operator.ge), np.dtype(ox.i64)


def _worst(source: DType, axes: _Axes, greatest: bool) -> Number:
    """The value of `source` that beats no other, as an accumulator holds it."""
    if not axes.length:
        raise ValueError(f"a zero-size axis has no {'greatest' if greatest else 'least'} element")
    dtype = np.dtype(ox.i32) if source.kind == "b" else accumulator_dtype(source)
    if source.kind in "iu":
        return dtype.type(np.iinfo(source).min if greatest else np.iinfo(source).max)
    if source.kind == "b":
        return dtype.type(not greatest)
    largest = _LARGEST_E4M3 if source.name == "float8_e4m3fn" else np.inf
    return dtype.type(-largest if greatest else largest)
