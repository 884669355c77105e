"""Floats as a mantissa and an exponent, in kernels: `frexp`, `ldexp`, and the product monoids.

The functions take an f32 or an f64 and work on its bits, with no arithmetic in f64 for an f32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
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
_FAST_F64 = ("sm_80", "sm_90a", "sm_100", "sm_100a")
"""The chips whose f64 runs at half the speed of f32. On the others it is a 32nd or a 64th."""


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


def float_product(
    device: rt.DeviceInfo | None, term: DType, operand: Callable[[Element], Number] | None = None
) -> Monoid:
    """The product of each element, or of `operand` of it, once that is cast to `term`.

    Plain multiplication is not right in every order. A partial product can overflow or underflow
    although the whole does not, and a tree over numbers near 1 rounds every pair the same way, so
    its errors add up. So a partial has a mantissa of twice the precision, and an i64 exponent.

    A scan gives its `device`, since it gains from f64 where that is fast. A reduction does not.
    """
    if term.kind == "c":
        return ComplexProduct((ox.c128(1), ox.i64(0)), term, operand)
    real = accumulator_dtype(term).type
    if real is ox.f32 and device is not None and device.arch in _FAST_F64:
        return WideProduct((ox.f64(1), ox.i64(0)), term, operand)
    return DoubleWordProduct((real(1), real(0), ox.i64(0)), term, operand)


@dataclass(frozen=True)
class _Product(Monoid):
    identity: Partial
    term: DType
    operand: Callable[[Element], Number] | None

    is_commutative = True

    def _factor(self, element: Element) -> Number:
        number = element[0] if self.operand is None else self.operand(element)
        return type(self.identity[0])(self.term.type(number))


@dataclass(frozen=True)
class WideProduct(_Product):
    """For factors of up to 32 bits. A partial is an f64 times two to the power of an i64.

    An f64 has the range for six such factors, so its exponent is moved out only now and then.
    """

    def lift(self, element: Element) -> Partial:
        return self._factor(element), ox.i64(0)

    def extend(self, earlier: Partial, later: Partial) -> Partial:
        return earlier[0] * later[0], earlier[1] + later[1]

    def normalise(self, partial: Partial) -> Partial:
        """A zero, an infinity or a NaN stays what it is, whatever its exponent becomes."""
        shift = exponent_of(partial[0])
        return partial[0] * two_to_the(-shift, ox.f64), partial[1] + ox.i64(shift)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self.normalise(self.extend(earlier, later))

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        """Where the exponent is clamped, the product is far outside the range of f32 either way."""
        exponent = ox.i32(np.clip(partial[1], -1022, 1022))
        return (ox.f32(partial[0] * two_to_the(exponent, ox.f64)),)


@dataclass(frozen=True)
class DoubleWordProduct(_Product):
    """A partial is `(high + low) * 2**exponent`, with no float wider than the factors' own.

    `high` alone holds the sign, and a zero, an infinity or a NaN.
    """

    def lift(self, element: Element) -> Partial:
        mantissa, exponent = _frexp(self._factor(element))
        return mantissa, type(mantissa)(0), ox.i64(exponent)

    def fold(self, fragment: Fragment) -> Partial:
        """A fragment has too few mantissas to overflow, so only `combine` has to renormalise."""
        (first, _), *rest = fragment.elements()
        high, exponent = _frexp(self._factor(first))
        low = type(high)(0)
        for element, valid in ox.unroll(rest):
            if valid:
                mantissa, more = _frexp(self._factor(element))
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


@dataclass(frozen=True)
class ComplexProduct(_Product):
    """A partial is a c128 times two to the power of an i64, which both of its parts share.

    As in `WideProduct`, a few factors of c64 need no exponent of their own.
    """

    def lift(self, element: Element) -> Partial:
        partial = self._factor(element), ox.i64(0)
        return partial if self.term == ox.c64 else self.normalise(partial)

    def extend(self, earlier: Partial, later: Partial) -> Partial:
        return earlier[0] * later[0], earlier[1] + later[1]

    def normalise(self, partial: Partial) -> Partial:
        z, most = partial[0], _ENCODINGS[ox.f64].bias - 1
        shift = np.clip(max(exponent_of(z.real), exponent_of(z.imag)), -most, most)
        scale = two_to_the(-shift, ox.f64)
        return ox.c128(z.real * scale, z.imag * scale), partial[1] + ox.i64(shift)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self.normalise(self.extend(earlier, later))

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        z, exponent = partial
        return (self.term.type(_ldexp(z.real, exponent), _ldexp(z.imag, exponent)),)
