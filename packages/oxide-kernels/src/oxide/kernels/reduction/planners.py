"""The reductions' planners: each result's shape and dtype, and the monoid that gives it."""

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
from oxide.kernels.collective.monoid import Monoid, Total, identity_of_extreme
from oxide.kernels.collective.tiles import Number
from oxide.kernels.collective.user_operators import (
    Structure,
    user_monoid,
)
from oxide.kernels.dispatch.dtypes import (
    DType,
    accumulator_dtype,
    is_float,
    is_inexact,
    part_dtype,
    require_imaginary_part,
    total_dtype,
)
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.plan import Candidates
from oxide.kernels.reduction.heuristics import segmented_variants
from oxide.kernels.reduction.monoids import ArgExtreme, ComplexParts, Mean, Variance, WideMean

Axis = int | tuple[int, ...] | None

_Choice = tuple[Monoid, DType]
"""What to compute, and the dtype of the result."""


class _Axes(NamedTuple):
    reduced: Shape
    result_shape: Shape
    length: int
    """The number of elements that go into each element of the result."""


def _axes_of(shape: Shape, axis: Axis, keepdims: bool) -> _Axes:
    if axis is None or (not shape and axis in (0, -1)):
        axis = tuple(range(len(shape)))
    reduced = normalize_axis_tuple(axis, len(shape))
    lengths = [
        1 if n in reduced else shape[n] for n in range(len(shape)) if keepdims or n not in reduced
    ]
    return _Axes(reduced, tuple(lengths), math.prod(shape[n] for n in reduced))


def plan_builtin(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    axis: Axis,
    keepdims: bool,
    choose: Callable[..., _Choice],
    *options: Any,
) -> Candidates:
    if choose in (choose_mean, choose_variance) and isinstance(axis, int):
        axis = (axis,)  # Unlike the others, NumPy's two refuse axis 0 or -1 of a 0-d array.
    axes = _axes_of(inputs[0].shape, axis, keepdims)
    monoid, dtype = choose(inputs[0].dtype, out, axes, *options)
    require_imaginary_part(dtype, out, "out")
    return Candidates(
        [(axes.result_shape, dtype)], reduction_variants(monoid, inputs, axes.reduced)
    )


def plan_custom(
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


def plan_segments(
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


def choose_sum(source: DType, out: DType | None, axes: _Axes, asked: Any) -> _Choice:
    dtype = total_dtype(source, asked, out)
    return Total(operator.add, dtype, (accumulator_dtype(dtype).type(0),)), dtype


def choose_product(source: DType, out: DType | None, axes: _Axes, asked: Any) -> _Choice:
    dtype = total_dtype(source, asked, out)
    if is_inexact(dtype):
        return float_product(None, dtype), dtype
    return Total(operator.mul, dtype, (accumulator_dtype(dtype).type(1),)), dtype


def _average_dtype(source: DType, out: DType | None, asked: Any) -> DType:
    is_exact = asked is None and not is_inexact(source)
    return total_dtype(source, ox.f64 if is_exact else asked, out)


def choose_mean(source: DType, out: DType | None, axes: _Axes, asked: Any) -> _Choice:
    dtype = _average_dtype(source, out, asked)
    if dtype.kind == "c":
        mean, _ = choose_mean(part_dtype(source), None, axes, part_dtype(dtype))
        return ComplexParts(mean.identity * 2, mean, dtype.type), dtype
    number = accumulator_dtype(dtype).type
    count = rt.symbolic.cast(number if is_float(dtype) else ox.f64, axes.length)
    if is_float(dtype) and source.name in ("bfloat16", "float32", "float64"):
        return WideMean((number(0),) * 2, dtype, count), dtype
    return Mean(operator.add, dtype, (number(0),), count), dtype


def choose_variance(
    source: DType, out: DType | None, axes: _Axes, asked: Any, ddof: float
) -> _Choice:
    dtype = _average_dtype(source, out, asked)
    if not is_inexact(dtype):
        raise TypeError(f"the `dtype` of a variance must be a float, not {dtype}")
    real = accumulator_dtype(part_dtype(dtype)).type
    variance = Variance((real(0),) * 4, rt.symbolic.cast(real, max(axes.length - ddof, 0)))
    monoid = ComplexParts(variance.identity * 2, variance, operator.add)
    return monoid if source.kind == "c" else variance, part_dtype(dtype) if asked is None else dtype


def choose_truth(source: DType, out: DType | None, axes: _Axes, every: bool) -> _Choice:
    dtype = np.dtype(bool)
    return Total(operator.and_ if every else operator.or_, dtype, (ox.i32(every),)), dtype


def choose_extreme(source: DType, out: DType | None, axes: _Axes, greatest: bool) -> _Choice:
    op = np.maximum if greatest else np.minimum
    return Total(op, source, (_worst(source, axes, greatest),)), source


def choose_position(source: DType, out: DType | None, axes: _Axes, greatest: bool) -> _Choice:
    if out is not None and (is_inexact(out) or not np.can_cast(out, ox.i64)):
        raise TypeError(f"`out` must hold integers that fit an i64, not {out}")
    if out is not None and axes.length - 1 > (1 if out.kind == "b" else np.iinfo(out).max):
        raise TypeError(f"`out` is of {out}, which cannot hold the index {axes.length - 1}")
    identity = _worst(source, axes, greatest), ox.i64(np.iinfo(ox.i64).max)
    return ArgExtreme(identity, np.less_equal if greatest else np.greater_equal), np.dtype(ox.i64)


def _worst(source: DType, axes: _Axes, greatest: bool) -> Number:
    """The value of `source` that beats no other, as an accumulator holds it."""
    if not axes.length:
        raise ValueError(f"a zero-size axis has no {'greatest' if greatest else 'least'} element")
    dtype: DType = np.dtype(ox.i32) if source.kind == "b" else accumulator_dtype(source)
    worst = identity_of_extreme(part_dtype(source), greatest)
    return dtype.type(complex(worst, worst) if source.kind == "c" else worst)
