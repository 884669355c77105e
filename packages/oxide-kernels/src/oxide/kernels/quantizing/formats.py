"""The arithmetic of quantisation: scales, division by them, and the encoding of each code format.

Every step is rounded as IEEE 754 says, in kernels with `fma=False`, so all devices give the same
bits. The tricks below replace slow instructions (division, conversion) with exact equivalents.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.monoid import Element, Monoid, Partial
from oxide.kernels.collective.tiles import Number, Vector
from oxide.kernels.dispatch.dtypes import FP8, DType, DTypeSet, as_dtype

_MANTISSA_BITS, _BIAS = 23, 127
_EXPONENT_MASK = ox.u32(0xFF << _MANTISSA_BITS)
_ROUNDING_MAGIC = ox.f32(1.5 * 2**_MANTISSA_BITS)
"""Adding this to a small f32 leaves the nearest integer in the low bits of the sum."""

_MIN_NORMAL = np.finfo(ox.f32).smallest_normal
_LARGE_SCALE = ox.f32(2.0**100)
"""Above this, the scale may be infinite, or the largest code times the scale may be."""
_SMALL_SCALE, _PRESCALE = ox.f32(2.0**-60), ox.f32(2.0**80)
"""Below a small scale, a division's remainder could underflow and the reciprocal overflow, so the
elements and the scale are first multiplied by `_PRESCALE`."""


@dataclass(frozen=True)
class Format:
    """A kind of code, and how it is stored. Kernels take it as a compile-time constant."""

    storage: DType
    max_code: float

    @property
    def codes_per_byte(self) -> int:
        return 1

    def encode(self, quotients: Vector) -> Vector:
        """The nearest codes, ties to even, as stored. No quotient may round above `max_code`."""
        raise NotImplementedError

    def decode(self, stored: Vector) -> Vector:
        """Stored codes as f32s."""
        return tuple(ox.f32(code) for code in stored)


@dataclass(frozen=True)
class Int8(Format):
    def encode(self, quotients: Vector) -> Vector:
        return tuple(ox.u8(_round_to_bits(quotient)).view(ox.i8) for quotient in quotients)


@dataclass(frozen=True)
class Int4(Format):
    """Two's complement, two to a byte, with the earlier in the low nibble."""

    @property
    def codes_per_byte(self) -> int:
        return 2

    def encode(self, quotients: Vector) -> Vector:
        codes = [_round_to_bits(quotient) for quotient in quotients]
        return tuple(
            ox.u8(codes[k] & 0xF | codes[k + 1] << 4) for k in ox.unroll(range(0, len(codes), 2))
        )

    def decode(self, stored: Vector) -> Vector:
        return tuple(
            ox.f32((ox.u32(byte) << shift).view(ox.i32) >> 28)
            for byte in stored
            for shift in (28, 24)
        )


@dataclass(frozen=True)
class Float8(Format):
    """Encodes with one FMA and integer operations.

    A plain cast must also handle overflow and NaN, which cannot occur here. That makes it longer
    for e5m2, and for both formats before sm_89, which has no conversion instruction.
    """

    mantissa_bits: int
    min_exponent: int

    @staticmethod
    def of(dtype: DType) -> "Float8":
        import ml_dtypes

        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        return Float8(dtype, float(info.max), info.nmant, info.minexp)

    def encode(self, quotients: Vector) -> Vector:
        return tuple(self._code(quotient).view(self.storage.type) for quotient in quotients)

    def _code(self, quotient: Number) -> Number:
        dropped = _MANTISSA_BITS - self.mantissa_bits
        bits = quotient.view(ox.u32)
        power = max(bits & _EXPONENT_MASK, ox.f32(2.0**self.min_exponent).view(ox.u32))
        # Adding `power * 2**dropped` makes the sum's ulp that of the code, so the addition rounds,
        # and the sum's low bits hold the code's significand. `rebias` is added to those bits, so
        # that adding the sum's shifted exponent field gives the code's exponent.
        rebias = -(_BIAS + dropped + self.min_exponent << self.mantissa_bits) % 256
        magic = 2.0**dropped + rebias * 2.0**-self.mantissa_bits
        total = ox.fma(power.view(ox.f32), ox.f32(magic), abs(quotient)).view(ox.u32)
        return ox.u8(total + (total >> dropped) | bits >> 24 & 0x80)


def _round_to_bits(quotient: Number) -> Number:
    return (quotient + _ROUNDING_MAGIC).view(ox.u32)


_CODES = DTypeSet("int8", *FP8, "int4")


@functools.cache
def format_of(dtype: DType) -> Format:
    """The format of a dtype that `code_dtype` has given."""
    if dtype in FP8:
        return Float8.of(dtype)
    return Int8(dtype, 127.0) if dtype == ox.i8 else Int4(np.dtype(ox.u8), 7.0)


def code_dtype(asked: Any) -> DType:
    """The dtype of the codes that a user's `dtype` names."""
    try:
        dtype: DType | None = as_dtype(asked)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in _CODES:
        given = repr(asked) if dtype is None else dtype
        raise TypeError(f"`dtype` must be one of {', '.join(_CODES)}, not {given}")
    return dtype


def abs_bits(number: Number) -> Number:
    """A `u32` that is ordered as `abs(number)` is, with NaN above infinity."""
    return ox.f32(number).view(ox.u32) << 1


def scale_of(absmax_bits: Number, format: Format) -> Number:
    """The scale of a block, given the maximum of its elements' `abs_bits`."""
    absmax, max_code = (absmax_bits >> 1).view(ox.f32), ox.f32(format.max_code)
    scale = absmax / max_code
    if _MIN_NORMAL <= scale <= _LARGE_SCALE:
        return scale
    if not math.isfinite(absmax):
        return ox.f32(math.nan)
    # A subnormal scale has few bits, and rounding it down would put codes out of range.
    if scale < _MIN_NORMAL and ox.fma(scale * _PRESCALE, max_code, -absmax * _PRESCALE) < 0:
        return (scale.view(ox.u32) + 1).view(ox.f32)
    if math.isinf(scale * max_code):
        return (scale.view(ox.u32) - 1).view(ox.f32)
    return scale


def divide_by_scale(elements: Vector, scale: Number) -> Vector:
    """Each element over `scale`, correctly rounded to f32. All are 0 if the scale is 0 or NaN."""
    numbers = tuple(ox.f32(element) for element in elements)
    if not scale >= _SMALL_SCALE:
        is_usable = scale > 0
        numbers = tuple(number * _PRESCALE if is_usable else ox.f32(0) for number in numbers)
        scale = scale * _PRESCALE if is_usable else ox.f32(1)
    reciprocal = 1 / scale
    return tuple(_divide(number, scale, reciprocal) for number in numbers)


def _divide(number: Number, scale: Number, reciprocal: Number) -> Number:
    """One Newton step gives the same quotient as a division, in a third of the instructions."""
    estimate = number * reciprocal
    # Subtracting the excess keeps the sign of a zero, which adding the remainder would not.
    return ox.fma(-ox.fma(estimate, scale, -number), reciprocal, estimate)


@dataclass(frozen=True)
class AbsmaxScale(Monoid):
    """Reduces a block to its absmax, and gives the block's scale."""

    identity: Partial
    format: ox.Const[Format]

    is_commutative = True

    def lift(self, element: Element) -> Partial:
        return (abs_bits(element[0]),)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return (max(earlier[0], later[0]),)

    def finish(self, partial: Partial) -> tuple[Any, ...]:
        return (scale_of(partial[0], self.format),)
