"""In kernels: the exponent of an f32 or an f64, by its bits and with no arithmetic in f64."""

from typing import Any, NamedTuple

import numpy as np

import oxide.lang as ox


class _Encoding(NamedTuple):
    bits: Any
    """The signed integer type of the same size."""
    mantissa: int
    bias: int

    @property
    def exponent_mask(self) -> int:
        return 2 * self.bias + 1


_ENCODINGS = {ox.f32: _Encoding(ox.i32, 23, 127), ox.f64: _Encoding(ox.i64, 52, 1023)}
_BOOST = 64
"""Any subnormal number times `2**_BOOST` is normal."""


def exponent_of(number: Any) -> Any:
    """The i32 `floor(log2(abs(number)))`, or one beyond the normal range for any other number."""
    code = _ENCODINGS[type(number)]
    return (ox.i32(number.view(code.bits) >> code.mantissa) & code.exponent_mask) - code.bias


def two_to_the(exponent: Any, real: Any) -> Any:
    """`2**exponent` for an i32, but no less and no more than the normal powers of `real`."""
    code = _ENCODINGS[real]
    field = np.clip(exponent + code.bias, 1, 2 * code.bias)
    return (code.bits(field) << code.mantissa).view(real)


def split(number: Any) -> tuple[Any, Any]:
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


def joined(mantissa: Any, exponent: Any) -> Any:
    """The inverse of `split`, for any i64 `exponent`. Only the second multiplication rounds."""
    real = type(mantissa)
    most = 2 * (_ENCODINGS[real].bias - 1)
    whole = ox.i32(np.clip(exponent, -most, most))
    half = whole >> 1
    return mantissa * two_to_the(half, real) * two_to_the(whole - half, real)
