"""In kernels: a block's scale, and its elements divided by that.

Every step is rounded as IEEE 754 says, in kernels with `fma=False`, so all devices agree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.quantizing.formats import Format
from oxide.kernels.reduction.batches import Element
from oxide.kernels.reduction.monoids import Monoid, State

_NORMAL = np.finfo(ox.f32).smallest_normal
_SMALL, _LARGE, _BOOST = ox.f32(2.0**-60), ox.f32(2.0**100), ox.f32(2.0**80)
"""Below a small scale, a remainder could underflow and the reciprocal overflow."""


def magnitude(number: Any) -> Any:
    """A `u32` that is ordered as `abs(number)` is, with NaN above infinity."""
    return ox.f32(number).view(ox.u32) << 1


def scale_of(greatest: Any, format: Format) -> Any:
    """The scale for a block whose greatest `magnitude` is given."""
    size, largest = (greatest >> 1).view(ox.f32), ox.f32(format.largest)
    scale = size / largest
    if _NORMAL <= scale <= _LARGE:
        return scale
    if not math.isfinite(size):
        return ox.f32(math.nan)
    # A subnormal scale has few bits, and to round it down would put codes out of range.
    if scale < _NORMAL and ox.fma(scale * _BOOST, largest, -size * _BOOST) < 0:
        return (scale.view(ox.u32) + 1).view(ox.f32)
    if math.isinf(scale * largest):
        return (scale.view(ox.u32) - 1).view(ox.f32)
    return scale


def quotients(elements: Sequence[Any], scale: Any) -> tuple[Any, ...]:
    """Each element over `scale`, rounded to f32. They are all 0 if that is 0 or NaN."""
    numbers = tuple(ox.f32(element) for element in elements)
    if not scale >= _SMALL:
        is_usable = scale > 0
        numbers = tuple(number * _BOOST if is_usable else ox.f32(0) for number in numbers)
        scale = scale * _BOOST if is_usable else ox.f32(1)
    reciprocal = 1 / scale
    return tuple(_divided(number, scale, reciprocal) for number in numbers)


def _divided(number: Any, scale: Any, reciprocal: Any) -> Any:
    """One correction gives the quotient that a division would, in a third of the instructions."""
    estimate = number * reciprocal
    # Subtracting the excess keeps the sign of a zero, which adding the remainder would not.
    return ox.fma(-ox.fma(estimate, scale, -number), reciprocal, estimate)


@dataclass(frozen=True)
class Scale(Monoid):
    """Reduces a block to its scale."""

    format: ox.Const[Format]

    def lift(self, element: Element) -> State:
        return (magnitude(element[0]),)

    def combine(self, earlier: State, later: State) -> State:
        return (max(earlier[0], later[0]),)

    def finish(self, state: State) -> tuple[Any, ...]:
        return (scale_of(state[0], self.format),)
