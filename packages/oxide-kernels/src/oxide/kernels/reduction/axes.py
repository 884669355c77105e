"""NumPy's rules for the `axis` and `keepdims` of a reduction."""

import math
import operator
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from oxide.kernels.work import Shape

Axis = int | tuple[int, ...] | None


class Axes(NamedTuple):
    reduced: Shape
    result_shape: Shape
    length: int
    """The elements that go into each one of the result."""


def plain_axis(axis: Any) -> Axis:
    """`axis` in `int`s, since a recorded call could not tell `1.0` or `True` from `1`."""
    if axis is None or type(axis) is int:
        return axis
    return tuple(map(_integer, axis)) if isinstance(axis, tuple) else _integer(axis)


def _integer(axis: Any) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"an axis must be an integer, not {type(axis).__name__}")
    return operator.index(axis)


def axes_of(shape: Shape, axis: Axis, keepdims: bool) -> Axes:
    if axis is None or (not shape and axis in (0, -1)):
        axis = tuple(range(len(shape)))
    reduced = normalize_axis_tuple(axis, len(shape))
    lengths = [
        1 if n in reduced else shape[n] for n in range(len(shape)) if keepdims or n not in reduced
    ]
    return Axes(reduced, tuple(lengths), math.prod(shape[n] for n in reduced))
