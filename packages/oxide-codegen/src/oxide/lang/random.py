"""Random numbers that are the same bits on every device, and on the host."""

import math
from typing import Any

import numpy as np

from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.numbers.algorithms import horner
from oxide.lang.dtypes import Integer, f32, f64, i32, i64, u32, u64
from oxide.lang.maths import fma, mulhi

__all__ = ["Philox"]

# From Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROUNDS = 10
_MULTIPLIERS = u32(0xD251_1F53), u32(0xCD9E_8D57)
_KEY_STEPS = u64(0x9E37_79B9), u64(0xBB67_AE85)

_WORDS = 4
_PRECISIONS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}

_Block = tuple[u32, u32, u32, u32]


class Philox:
    """Philox4x32-10: a sequence of 32-bit words for each `seed` and `stream`, from word `offset`.

    Word `n` is number `n % 4` of the block whose key is `seed` and whose counter is
    `n // 4 + (stream << 64)`. Each draw takes the next word, so skipping any number costs nothing.
    Raises `TypeError` unless all three are integers, and `OverflowError` for an `int` that does
    not fit a `u64`.
    """

    def __init__(self, seed: Integer, stream: Integer, offset: Integer = 0) -> None:
        self._seed, self._stream, start = _unsigned(seed), _unsigned(stream), _unsigned(offset)
        self._next_block, self._used = start // _WORDS, int(start % _WORDS)
        self._words: _Block = (u32(0), u32(0), u32(0), u32(0))
        if self._used:
            self._refill()

    def bits(self) -> u32:
        """The next word."""
        used = self._used
        if not used:
            self._refill()
        self._used = (used + 1) % _WORDS
        a, b, c, d = self._words
        return (d if used & 1 else c) if used & 2 else (b if used & 1 else a)

    def uniform(self, dtype: Any = f32) -> Any:
        """A number in [0, 1), from the high bits of the next word; an f64 takes two, high first.

        Raises `TypeError` unless `dtype` is bf16, f16, f32 or f64.
        """
        dtype = np.dtype(dtype)
        if dtype.name not in _PRECISIONS:
            raise TypeError("a uniform number is a bf16, an f16, an f32 or an f64")
        # No step rounds, so it makes no difference if one is fused with what follows.
        precision = _PRECISIONS[dtype.name]
        if precision > 32:
            return f64(self._two_words() >> 64 - precision) * 2.0**-precision
        return dtype.type(f32(self.bits() >> 32 - precision) * 2.0**-precision)

    def normal(self, dtype: Any = f32) -> Any:
        """A number of mean 0 and variance 1: the quantile of the next word, within 6.34 of 0.

        An f64 takes two words, high first, and is within 9.16 of 0. Raises `TypeError` unless
        `dtype` is f32 or f64.
        """
        if np.dtype(dtype) == f64:
            return wide_normal_quantile(self._two_words())
        if np.dtype(dtype) != f32:
            raise TypeError("a normal number is an f32 or an f64")
        return normal_quantile(self.bits())

    def _two_words(self) -> u64:
        return u64(self.bits()) << 32 | u64(self.bits())

    def _refill(self) -> None:
        self._words = _block(self._next_block, self._stream, self._seed)
        self._next_block += 1


def _unsigned(number: Any) -> u64:
    if not isinstance(number, int | np.integer):
        raise TypeError("a seed, a stream and an offset are integers")
    return u64(number)


def _halves(number: u64) -> tuple[u32, u32]:
    return u32(number), u32(number >> 32)


def _product(a: u32, b: u32) -> tuple[u32, u32]:
    return mulhi(a, b), u32(u64(a) * b)


def _block(low: u64, high: u64, key: u64) -> _Block:
    """The four words for a counter. Sums and products have 64 bits, or NumPy would warn."""
    (a, b), (c, d), (key0, key1) = _halves(low), _halves(high), _halves(key)
    for _ in unroll(range(_ROUNDS)):
        (high0, low0), (high1, low1) = _product(a, _MULTIPLIERS[0]), _product(c, _MULTIPLIERS[1])
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = u32(key0 + _KEY_STEPS[0]), u32(key1 + _KEY_STEPS[1])
    return a, b, c, d


# fmt: off
# log2(m) - (m - 1) - 17.5, for m in [1, 2].
_LOGARITHM = (-0.02569132, 0.2751515, -1.2669308, 3.2865584, -5.342027, 5.1129885, -19.540047)
# Of 15.5 - w, for w in [0, 31]. Two shorter ones would save no more than their branch costs.
_RATIO = (
    8.166548e-20, 7.5870634e-19, -7.6493236e-17, -9.585155e-16, 2.1094876e-14, 3.3457628e-13,
    -9.617122e-13, -1.2480076e-11, 3.4244718e-10, 1.5341477e-09, -7.6370135e-08, -2.427612e-06,
    -6.96933e-05, -0.0023443385, -0.15036161, 4.400758,
)
# fmt: on

_SIGN, _ONE = u32(1 << 31), f32(1).view(u32)


def normal_quantile(word: u32) -> f32:
    """The normal quantile of `p = (word + 0.5) / 2**32`, to the same bits everywhere.

    With `v = 2p - 1` and `w = -log2(1 - v * v)`, the quantile is `v` times a smooth function of
    `w`. The polynomials are minimax fits, with the highest power first.

    Each step is an `fma`, a conversion or a bit operation, so no library, option or assembler can
    change the result. Changing a step or a coefficient changes every user's numbers.
    """
    # As a signed number, a word is its distance from the nearer end, which the tails need exactly.
    # The scale makes this 2**-94 * (1 - |v|), so that the top two bits of its exponent are clear.
    distance = abs(fma(f32(i32(word)), 2.0**-125, 2.0**-126))
    v = fma(distance, -(2.0**94), 1.0)
    bits = fma(distance, v, distance).view(u32)
    # Read as an integer, a float is its exponent plus `m - 1`, where `m` is its significand.
    z = fma(f32(bits), 2.0**-23, horner(_LOGARITHM, (bits | _ONE).view(f32), fma))
    size = fma(v, horner(_RATIO, z, fma), 0.0)
    return (size.view(u32) | ~word & _SIGN).view(f32)  # type: ignore[no-any-return]


_ATANH = tuple(2 / n for n in range(21, 0, -2))
"""The series of `2 * atanh(s) / s`, in `s * s`."""
_ROOT_HALF = f64(math.sqrt(0.5)).view(i64)


def wide_normal_quantile(word: u64) -> f64:
    """The normal quantile of `p = (word + 0.5) / 2**64`, to the same bits everywhere.

    It has the form of `normal_quantile`. Its steps include quotients and square roots, which for
    f64s are correctly rounded under every option.
    """
    from oxide.codegen.frontend.library.special.error_functions import erfinv_ratio

    is_upper = word >> 63 != 0
    distance = fma(f64(~word if is_upper else word), 2.0**-63, 2.0**-64)
    # From the word, since `1 - distance` would have lost the low bits of a small `v`.
    v = fma(f64((word if is_upper else ~word) << 1), 2.0**-64, 2.0**-64)
    ratio = erfinv_ratio(-_logarithm(fma(distance, v, distance)), fma)
    return f64(fma(v * ratio, math.sqrt(2) if is_upper else -math.sqrt(2), 0.0))


def _logarithm(x: f64) -> Any:
    """`log(x)` for a normal `x`, as `2**e * m` with `m` within a factor of `sqrt(2)` of 1."""
    e = x.view(i64) - _ROOT_HALF >> 52
    m = (x.view(i64) - (e << 52)).view(f64)
    s = (m - 1) / (m + 1)
    return fma(f64(e), math.log(2), s * horner(_ATANH, s * s, fma))
