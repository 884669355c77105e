"""Floats as a mantissa and an exponent, in kernels: `frexp`, `ldexp`, and the product monoid.

The functions take an f32 or an f64 and work on its bits, with no arithmetic in f64 for an f32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.monoid import Element, Fragment, Monoid, Partial
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype


class _Encoding(NamedTuple):
    bits: Callable[[Number], Number]
    """The signed integer type of the same size."""
    mantissa: int
    bias: int

    @property
    def exponent_mask(self) -> int:
        return 2 * self.bias + 1


_ENCODINGS: dict[type, _Encoding] = {
    ox.f32: _Encoding(ox.i32, 23, 127),
    ox.f64: _Encoding(ox.i64, 52, 1023),
}
_BOOST = 64
"""Any subnormal number times `2**_BOOST` is normal."""


def exponent_of(number: Number) -> Number:
    """The i32 `floor(log2(abs(number)))`, or one beyond the normal range for any other number."""
    code = _ENCODINGS[type(number)]
    return (ox.i32(number.view(code.bits) >> code.mantissa) & code.exponent_mask) - code.bias


def two_to_the(exponent: Number, real: type) -> Number:
    """`2**exponent` for an i32, clamped to the normal powers of two of the type `real`."""
    code = _ENCODINGS[real]
    field = np.clip(exponent + code.bias, 1, 2 * code.bias)
    return (code.bits(field) << code.mantissa).view(real)


def _frexp(number: Number) -> tuple[Number, Number]:
    """A mantissa whose magnitude is in [1, 2), and an i32 exponent.

    A zero, an infinity or a NaN is its own mantissa, with some exponent.
    """
    real = type(number)
    code = _ENCODINGS[real]
    is_subnormal = abs(number) < 2.0 ** (1 - code.bias)
    normal = number * 2.0**_BOOST if is_subnormal else number
    fraction = normal.view(code.bits) & ~(code.exponent_mask << code.mantissa)
    mantissa = (fraction | code.bias << code.mantissa).view(real)
    is_regular = (number != 0) & (abs(number) < np.inf)
    exponent = exponent_of(normal) - (ox.i32(_BOOST) if is_subnormal else ox.i32(0))
    return mantissa if is_regular else number, exponent


def _ldexp(mantissa: Number, exponent: Number) -> Number:
    """The inverse of `_frexp`, for any i64 `exponent`. Only the second multiplication rounds."""
    real = type(mantissa)
    most = 2 * (_ENCODINGS[real].bias - 1)
    whole = ox.i32(np.clip(exponent, -most, most))
    half = whole >> 1
    return mantissa * two_to_the(half, real) * two_to_the(whole - half, real)


@dataclass(frozen=True)
class FloatProduct(Monoid):
    """A product of floats that is right in any order of multiplying.

    Plain multiplication is not. A partial product can overflow or underflow although the whole
    does not, and a tree over numbers near 1 rounds every pair the same way, so its errors add up.
    Here a partial is `(high + low) * 2**exponent`: a double-word mantissa, and an i64. `high` alone
    holds the sign, and a zero, an infinity or a NaN.
    """

    identity: Partial
    term: DType
    """Each factor is cast to this first."""
    operand: Callable[[Element], Number] | None
    """Gives an element's factor, if that is not the element itself."""

    is_commutative = True

    @staticmethod
    def of(term: DType, operand: Callable[[Element], Number] | None = None) -> "FloatProduct":
        real = accumulator_dtype(term).type
        return FloatProduct((real(1), real(0), ox.i64(0)), term, operand)

    def _factor(self, element: Element) -> tuple[Number, Number]:
        number = element[0] if self.operand is None else self.operand(element)
        return _frexp(type(self.identity[0])(self.term.type(number)))

    def lift(self, element: Element) -> Partial:
        mantissa, exponent = self._factor(element)
        return mantissa, type(mantissa)(0), ox.i64(exponent)

    def fold(self, fragment: Fragment) -> Partial:
        """A fragment has too few mantissas to overflow, so only `combine` has to renormalise."""
        (first, _), *rest = fragment.elements()
        high, exponent = self._factor(first)
        low = type(high)(0)
        for element, valid in ox.unroll(rest):
            if valid:
                mantissa, more = self._factor(element)
                rounded = high * mantissa
                low = ox.fma(low, mantissa, ox.fma(high, mantissa, -rounded))
                high, exponent = rounded, exponent + more
        return high, low, ox.i64(exponent)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        (a, a_low, a_exponent), (b, b_low, b_exponent) = earlier, later
        real, cross = type(a), ox.fma(a, b_low, a_low * b)
        # Beside an infinity this is not finite, and a 0.0 would take the sign from a -0.0.
        cross = cross if (cross != 0) & (abs(cross) < math.inf) else real(-0.0)
        high = ox.fma(a, b, cross)
        low = ox.fma(a, b, -high) + cross
        shift = exponent_of(high)
        scale = two_to_the(-shift, real)
        return high * scale, low * scale, a_exponent + b_exponent + ox.i64(shift)

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        return (_ldexp(partial[0], partial[2]),)
