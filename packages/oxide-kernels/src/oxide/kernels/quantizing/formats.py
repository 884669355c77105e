"""The kinds of code, and in kernels the ways between a run of numbers and its stored form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import FP8, DType, as_dtype

INT4 = np.dtype(ml_dtypes.int4)

_MANTISSA, _BIAS = 23, 127
_EXPONENT = ox.u32(0xFF << _MANTISSA)
_ROUNDER = ox.f32(1.5 * 2**_MANTISSA)
"""Added to a small number, this leaves the nearest integer in the low bits."""


@dataclass(frozen=True)
class Format:
    """It is a constant to the kernels."""

    storage: DType
    largest: float

    @property
    def per_byte(self) -> int:
        return 1

    def encode(self, quotients: Sequence[Any]) -> tuple[Any, ...]:
        """The nearest codes, ties to even, to f32s that round to no more than `largest`."""
        raise NotImplementedError

    def decode(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(ox.f32(code) for code in stored)


@dataclass(frozen=True)
class Bytes(Format):
    def encode(self, quotients: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(ox.u8(_rounded(quotient)).view(ox.i8) for quotient in quotients)


@dataclass(frozen=True)
class Nibbles(Format):
    """In two's complement, with the earlier of two in the low half of their byte."""

    @property
    def per_byte(self) -> int:
        return 2

    def encode(self, quotients: Sequence[Any]) -> tuple[Any, ...]:
        codes = [_rounded(quotient) for quotient in quotients]
        return tuple(
            ox.u8(codes[k] & 0xF | codes[k + 1] << 4) for k in ox.unroll(range(0, len(codes), 2))
        )

    def decode(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            ox.f32((ox.u32(byte) << shift).view(ox.i32) >> 28)
            for byte in stored
            for shift in (28, 24)
        )


@dataclass(frozen=True)
class Floats(Format):
    """A cast also minds overflow and NaN, so it is longer for e5m2, and for both before sm_89."""

    mantissa: int
    least_exponent: int

    def encode(self, quotients: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self._code(quotient).view(self.storage.type) for quotient in quotients)

    def _code(self, quotient: Any) -> Any:
        dropped = _MANTISSA - self.mantissa
        bits = quotient.view(ox.u32)
        power = max(bits & _EXPONENT, ox.f32(2.0**self.least_exponent).view(ox.u32))
        # The sum's last place is the code's, so its low bits count the code's steps from zero.
        # They start at `rebias`, which makes the sum's exponent into the code's as they are added.
        rebias = -(_BIAS + dropped + self.least_exponent << self.mantissa) % 256
        anchor = 2.0**dropped + rebias * 2.0**-self.mantissa
        total = ox.fma(power.view(ox.f32), ox.f32(anchor), abs(quotient)).view(ox.u32)
        return ox.u8(total + (total >> dropped) | bits >> 24 & 0x80)


def _rounded(quotient: Any) -> Any:
    return (quotient + _ROUNDER).view(ox.u32)


def _floats(dtype: DType) -> Floats:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Floats(dtype, float(info.max), info.nmant, info.minexp)


FORMATS: dict[DType, Format] = {
    np.dtype(ox.i8): Bytes(np.dtype(ox.i8), 127.0),
    **{dtype: _floats(dtype) for dtype in FP8},
    INT4: Nibbles(np.dtype(ox.u8), 7.0),
}


def code_dtype(asked: Any) -> DType:
    """The key of `FORMATS` that a user's `dtype` names."""
    try:
        dtype: DType | None = as_dtype(asked)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in FORMATS:
        given = repr(asked) if dtype is None else dtype
        raise TypeError(f"`dtype` must be one of {', '.join(map(str, FORMATS))}, not {given}")
    return dtype
