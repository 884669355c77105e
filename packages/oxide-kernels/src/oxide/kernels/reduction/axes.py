"""NumPy's rules for the `axis` and `keepdims` of a reduction."""

import math
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import integer_axis, one_axis

Axis = int | tuple[int, ...] | None


class Axes(NamedTuple):
    reduced: Shape
    result_shape: Shape
    length: int
    """The elements that go into each one of the result."""


def plain_axis(axis: Any) -> Axis:
    return tuple(map(integer_axis, axis)) if isinstance(axis, tuple) else one_axis(axis)


def axes_of(shape: Shape, axis: Axis, keepdims: bool) -> Axes:
    if axis is None or (not shape and axis in (0, -1)):
        axis = tuple(range(len(shape)))
    reduced = normalize_axis_tuple(axis, len(shape))
    lengths = [
        1 if n in reduced else shape[n] for n in range(len(shape)) if keepdims or n not in reduced
    ]
    return Axes(reduced, tuple(lengths), math.prod(shape[n] for n in reduced))
