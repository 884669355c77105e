"""f32 on the tensor cores: each number is split into three bf16s, and six products are added.

Rounding `x` to bf16 three times over gives `x = high + middle + low` exactly. The *leading* product
is `high * high`, and the *corrections* are the five others that can reach an f32's last bit. The
tensor cores truncate as they add, so the two kinds have their own accumulators: a K tile's leading
products have only 16 bits, and the corrections' last bits are far below the result's.

Where that could be less accurate than FMAs, a warp uses FMAs for the K tile instead. This module
has the split and that decision, which no kernel's layout affects.
"""

from collections.abc import Sequence
from typing import NamedTuple

import oxide.lang as ox

HIGH, MIDDLE, LOW = PIECES = range(3)

Numbers = tuple[ox.f32, ...]
"""A thread's part of a line, which is a row of A or a column of B."""
Pairs = tuple[ox.bf16x2, ...]

_BIAS, _EXPONENT_SHIFT = 127, 24
_MIN_EXPONENT = -103
"""From here up, a number's last bit is a normal bf16, and no useful bit of a product underflows."""
_MAX_PRODUCT = 2.0**110
"""Up to here, no sum that stays in the tensor cores can overflow."""
_DOMINANCE = 2.0**-5
"""A number dominates its line if all the others add up to less than this part of it."""


def rounded(numbers: Numbers) -> Pairs:
    """The next piece of each."""
    return tuple(map(ox.bf16x2, numbers[::2], numbers[1::2]))


def remainders(numbers: Numbers, piece: Pairs) -> Numbers:
    halves = (half for pair in piece for half in pair.to_f32())
    return tuple(x - half for x, half in zip(numbers, halves, strict=True))


class Extent(NamedTuple):
    """Bounds on the magnitudes of some numbers, as words that integer `min` and `max` combine."""

    least: ox.u32
    """Twice the bits of the least that is not zero, minus 1, so that a zero is the greatest."""
    most: ox.u32
    """The bits of the greatest, rounded. It may overlook a NaN, which the tensor cores pass on."""

    @staticmethod
    def of(numbers: Numbers, high: Pairs) -> "Extent":
        most = high[0]
        for pair in ox.unroll(high[1:]):
            most = _larger(most, pair)
        most = _larger(most, ox.bf16x2(bits=most.bits << 16))
        least = min(x.view(ox.u32) * ox.u32(2) - ox.u32(1) for x in numbers)
        return Extent(least, most.bits & ox.u32(0x7FFF_0000))

    @staticmethod
    def empty() -> "Extent":
        return Extent(~ox.u32(0), ox.u32(0))

    @staticmethod
    def unsuitable() -> "Extent":
        return Extent(ox.u32(0), ox.u32(0))

    @property
    def greatest(self) -> ox.f32:
        return self.most.view(ox.f32)

    def join(self, other: "Extent") -> "Extent":
        return Extent(min(self.least, other.least), max(self.most, other.most))

    def suits(self, other: "Extent") -> bool:
        """Whether the tensor cores can multiply any of these numbers by any of the others."""
        a, b = (ox.i32(each.least >> _EXPONENT_SHIFT) for each in (self, other))
        is_large_enough = min(a, b, a + b - _BIAS) >= _BIAS + _MIN_EXPONENT
        return bool(is_large_enough & (self.greatest * other.greatest < _MAX_PRODUCT))

    def may_dominate(self, earlier: ox.f32) -> bool:
        """A quick test for `dominates`. `earlier` adds up `greatest` over the line's earlier K."""
        return bool(self.greatest * _DOMINANCE > earlier)


def magnitude_sum(numbers: Sequence[ox.f32], earlier: ox.f32) -> ox.f32:
    return sum((abs(x) for x in numbers), earlier)


def dominates(numbers: Sequence[ox.f32], line_sum: ox.f32) -> bool:
    """Whether one of them makes up almost all of the `magnitude_sum` of its line so far.

    It may then be the only term of a result, which an FMA rounds correctly. So do the six products
    only if the number is a bf16.
    """
    largest = max(abs(x).view(ox.u32) for x in numbers)
    return bool((largest.view(ox.f32) * (1 + _DOMINANCE) > line_sum) & (largest % 2**16 != 0))


def _larger(a: ox.bf16x2, b: ox.bf16x2) -> ox.bf16x2:
    """The larger magnitude in each half, with any sign."""

    def masked(a: ox.u32, b: ox.u32) -> ox.u32:
        return abs(ox.bf16x2(bits=a)).max(abs(ox.bf16x2(bits=b))).bits

    if ox.target.arch == "sm_80":
        return ox.bf16x2(bits=masked(a.bits, b.bits))
    text = "max.xorsign.abs.bf16x2 $0, $1, $2;"
    return ox.bf16x2(bits=ox.ptx(text, a.bits, b.bits, returns=ox.u32, pure=True, model=masked))
