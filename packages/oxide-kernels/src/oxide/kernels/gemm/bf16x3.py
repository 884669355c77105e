"""f32 on the tensor cores: each number is split into three bf16s, and six products are added.

Rounding `x` to bf16 three times over gives `x = high + middle + low` exactly. The *leading* product
is `high * high`, and the *corrections* are the five others that can reach an f32's last bit. The
tensor cores truncate as they add, so the two kinds have their own accumulators: a K tile's leading
products have only 16 bits, and the corrections' last bits are far below the result's.

Where that could be less accurate than FMAs, a warp multiplies the K tile in f64 instead. This
module has the split, that decision and that product.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import oxide.lang as ox
from oxide.kernels.gemm.epilogues import WARP_M
from oxide.kernels.gemm.layouts import oriented
from oxide.kernels.gemm.schedulers import MmaAccumulator

HIGH, MIDDLE, LOW = PIECES = range(3)

Numbers = tuple[ox.f32, ...]
"""A thread's part of a line, which is a row of A or a column of B."""
Pairs = tuple[ox.bf16x2, ...]

_SUBTILE, _PANEL = 8, 32
"""The columns of one MMA, and of one line of a tile."""
_PROMOTION_PERIOD = 64
_BIAS, _EXPONENT_SHIFT = 127, 24
_MIN_EXPONENT = -103
"""From here up, a number's last bit is a normal bf16, and no useful bit of a product underflows."""
_MAX_PRODUCT = 2.0**110
"""Up to here, no sum that stays in the tensor cores can overflow."""
_MAX_BINADES = 48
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
            most = most.max_magnitude(pair)
        most = most.max_magnitude(ox.bf16x2(bits=most.bits << 16))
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

    @property
    def is_wide(self) -> bool:
        """Whether a line's numbers span so many binades that a result has only a few real terms.

        FMAs then round seldom, and the truncation of the leading products would show.
        """
        return bool((self.most - (self.least >> 1)).view(ox.i32) > _MAX_BINADES << 23)

    def may_dominate(self, size: ox.f32) -> bool:
        """A quick test for `dominates`. `size` adds up `greatest` over the line's K so far."""
        return bool(self.greatest * (1 + _DOMINANCE) > size)

    def line_sum(self, numbers: Sequence[ox.f32], size: ox.f32) -> ox.f32:
        """A lower bound on the sum of the line's magnitudes, up to and including these numbers."""
        return sum((abs(x) for x in numbers), size - self.greatest)


class FragmentLines:
    """Follows the lines of a thread's fragments along K. A quad of lanes shares each."""

    def __init__(self, count: int) -> None:
        self.sizes = np.zeros(count, ox.f32)

    def restart(self) -> None:
        self.sizes[:] = 0

    def extent(self, lines: Sequence[Numbers], high: Sequence[Pairs]) -> Extent:
        """Of the lines' next K tile. The whole warp calls this."""
        extents, sizes = tuple(map(Extent.of, lines, high)), []
        for i, each in ox.unroll(enumerate(extents)):
            self.sizes[i] += each.greatest
            sizes.append(self.sizes[i])
        extent = functools.reduce(Extent.join, extents)
        suspects = (x.is_wide | x.may_dominate(n) for x, n in zip(extents, sizes, strict=True))
        if ox.warp.any(functools.reduce(operator.or_, suspects)):
            for numbers, each, size in ox.unroll(zip(lines, extents, sizes, strict=True)):
                line_sum = each.line_sum(numbers, size)
                for distance in ox.unroll((1, 2)):
                    line_sum += ox.warp.shuffle_xor(line_sum, distance)
                if each.is_wide | dominates(numbers, line_sum):
                    extent = Extent.unsuitable()
        return extent


def dominates(numbers: Sequence[ox.f32], line_sum: ox.f32) -> bool:
    """Whether one of them makes up almost all of the `Extent.line_sum` of its line.

    It may then be the only term of a result, which an FMA rounds correctly. So do the six products
    only if the number is a bf16.
    """
    largest = max(abs(x).view(ox.u32) for x in numbers)
    return bool((largest.view(ox.f32) * (1 + _DOMINANCE) > line_sum) & (largest % 2**16 != 0))


def is_promotion_due(k_tile: int) -> bool:
    """Whether the corrections should join the totals now, before their truncation could show."""
    return k_tile % _PROMOTION_PERIOD == _PROMOTION_PERIOD - 1


class Totals:
    """Sums that are rounded to nearest, in the order of the accumulator of the `corrections`."""

    def __init__(self, corrections: ox.Accumulator) -> None:
        self.corrections = corrections
        self.values = np.empty(corrections.cols * WARP_M // ox.warp.size, ox.f32)

    def restart(self) -> None:
        for i in ox.unroll(range(len(self.values))):
            self.values[i] = 0
        self.drop_corrections()

    def add(self, partial: ox.Accumulator, part: int = 0) -> None:
        """If `partial` is narrower, `part` says which band of columns it is."""
        first = part * partial.cols * WARP_M // ox.warp.size
        for i, (_, _, value) in enumerate(partial, first):
            self.values[i] += value

    def take_corrections(self) -> None:
        self.add(self.corrections)
        self.drop_corrections()

    def drop_corrections(self) -> None:
        self.corrections.update(lambda value, row, col: -0.0)  # It changes no sum, not even a -0.

    def finish(self) -> None:
        """Leave the result in the accumulator of the corrections."""
        _add_values(self.corrections, self.values)

    def add_in_f64(self, a: ox.Tile, b: ox.Tile) -> None:
        """Add this warp's rows of `a @ b`, with exact products and one rounding.

        Hopper's tensor cores multiply f64 as fast as its other units do f32, with fewer loads.
        """
        # Were it not for this, the addresses would be hoisted, and take registers in the mainloop.
        zero = int(ox.warp.shuffle_xor(ox.u32(0), 1) % 2)
        values, k, first_row = self.values, a.shape[1], ox.warpgroup.rank // ox.warp.size * WARP_M
        left = ox.Fragment.left(Elements(a, ox.f64, zero), (first_row, 0), (WARP_M, k))
        count = WARP_M * _PANEL // ox.warp.size
        for panel in range(len(values) // count):
            right = Elements(columns(b, panel, _PANEL), ox.f64, zero)
            sums: list[ox.f32] = []
            for first in ox.unroll(range(0, _PANEL, _SUBTILE)):
                exact = ox.WarpAccumulator((WARP_M, _SUBTILE), ox.f64)
                _add_values(exact, values[len(sums) :])
                exact.multiply(left, ox.Fragment.right(right, (0, first), (k, _SUBTILE)))
                sums += [ox.f32(value) for *_, value in exact]
            # Registers cannot be indexed at run time, so the panels take turns to be first.
            later = [values[i] for i in range(count, len(values))]
            for i, value in ox.unroll(enumerate(later + sums)):
                values[i] = value


def _add_values(acc: MmaAccumulator, values: NDArray[ox.f32]) -> None:
    """Add to each of this thread's elements the next of `values`."""
    i = -1

    def added(value: np.floating, row: int, col: int) -> np.floating:
        nonlocal i
        i += 1
        total: np.floating = value + acc.dtype.type(values[i])
        return total

    acc.update(added)


def columns(tile: ox.Tile, number: int, count: int) -> ox.Tile:
    """A band of columns. The swizzle of an index within a small one is cheap to compute."""
    return tile.T.band(number, count).T


@dataclass(frozen=True)
class Elements:
    """A source of fragments in `dtype`, which takes fewer registers for addresses than the tile."""

    tile: ox.Tile
    dtype: type[np.floating]
    zero: int = 0

    def __getitem__(self, key: tuple[int, int]) -> np.floating:
        line, along = oriented(self.tile.order, *key)
        lines = self.tile if self.tile.order == "C" else self.tile.T
        return self.dtype(
            lines.band(line // _SUBTILE, _SUBTILE)[line % _SUBTILE ^ self.zero, along]
        )
