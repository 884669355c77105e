"""Polynomial approximations, with one degree for each float type."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from oxide.codegen.frontend.numbers.algorithms import horner

Real = TypeVar("Real", np.float32, np.float64)
MultiplyAdd = Callable[[Real, Real, float], Real]


def multiply_add(a: Real, b: Real, c: float) -> Real:
    return a * b + c


class Fit(NamedTuple):
    """A function on an interval, as a polynomial in the distance from `centre`."""

    centre: float
    f32: tuple[float, ...]
    f64: tuple[float, ...]

    def at(self, x: Real, step: MultiplyAdd[Real] = multiply_add) -> Real:
        coefficients = self.f32 if type(x) is np.float32 else self.f64
        return type(x)(horner(coefficients, x - self.centre, step))
