"""Polynomial approximations, with one degree for each float type."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from oxide.codegen.frontend.markers import unroll

Real = TypeVar("Real", np.float32, np.float64)
MultiplyAdd = Callable[[Real, Real, float], Real]


def multiply_add(a: Real, b: Real, c: float) -> Real:
    return a * b + c


def horner(coefficients: Sequence[float], x: Real, step: MultiplyAdd[Real]) -> Real:
    """The polynomial with these coefficients, from the highest power."""
    total = type(x)(coefficients[0])
    for coefficient in unroll(coefficients[1:]):
        total = step(total, x, coefficient)
    return total


class Fit(NamedTuple):
    """A function on an interval, as a polynomial in the distance from `centre`."""

    centre: float
    f32: tuple[float, ...]
    f64: tuple[float, ...]

    def at(self, x: Real, step: MultiplyAdd[Real] = multiply_add) -> Real:
        return horner(self.f32 if type(x) is np.float32 else self.f64, x - self.centre, step)
