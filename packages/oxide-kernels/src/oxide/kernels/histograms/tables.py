"""A CTA's private counters in shared memory, which it flushes to the totals by atomics.

Shared atomics on 64 bits are compare-and-swap loops. So a count is one 32-bit word, which is
flushed before it can overflow, and a sum is two, whose carry is from the low word's old value.
"""

from collections.abc import Callable

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number

LANES = 32
BYTE_VALUES = 256
_GOLDEN = 0x9E3779B1


def direct_cells(words: int) -> int:
    """The cells that fit in so many words, with their padding and the spare one."""
    return words * (LANES - 1) // LANES - 1


def direct_words(cells: int) -> int:
    """The inverse of `direct_cells`."""
    return (cells + 2) * LANES // (LANES - 1)


def _floor_power_of_2(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)


class Table:
    """The counters for a window of `totals`, in dynamic shared memory.

    A *direct* table has every cell, in as many copies as fit, up to one for each lane and bank.
    With fewer, a word of padding after every 31 spreads cells whose stride is a power of two.

    Any other is a direct-mapped *cache*. The first cell to reach an entry keeps it until the flush,
    and the others go to global memory, where only atomics on one address would be slow. The hash
    changes at each flush and with the CTA, so two frequent cells seldom meet.
    """

    def __init__(self, totals: ox.Mut, is_weighted: bool, is_direct: bool) -> None:
        self.totals, self.is_weighted, self.is_direct = totals, is_weighted, is_direct
        self.words, planes = ox.dynamic_shared(ox.u32), 2 if is_weighted else 1
        assert 0 < len(self.words) <= 2**16
        plane = len(self.words) // planes
        copies = _floor_power_of_2(min(plane // direct_words(len(totals)), LANES))
        if not is_direct:
            plane = len(self.words) // (planes + 1)
        self.plane, self.tags = ox.u32(plane), ox.u32(plane * planes)
        self.copies, self.copy = ox.u32(copies), ox.u32(ox.warp.rank & (copies - 1))
        self.multiplier = ox.u32(_GOLDEN) * ox.u32(2 * ox.block_idx.x + 1)

    def clear(self) -> None:
        for vector in ox.block.stride(len(self.words) // 4):
            ox.store_vector(self.words, 4 * vector, (ox.u32(0),) * 4)
        self.multiplier *= ox.u32(_GOLDEN)

    def add_directly(self, cell: ox.u32, term: Number) -> None:
        """The cell after the last is spare, so that dropping an element takes no branch."""
        self._add(self._first_copy(cell) + self.copy, term)

    def add_through_cache(self, cell: ox.u32, term: Number) -> None:
        entry, tag = ox.mulhi(cell * self.multiplier, self.plane), cell + 1
        place = self._within(self.tags + entry)
        found = ox.atomic.load(self.words, place, scope="block")
        if not found:
            found = ox.atomic.compare_exchange(self.words, place, 0, tag, scope="block")
        if (found == 0) | (found == tag):
            self._add(entry, term)
        else:
            ox.atomic.add(self.totals, cell, term)

    def flush(self) -> None:
        if self.is_direct:
            copies = self.copies
            for cell in ox.block.stride(len(self.totals)):
                first, total = self._first_copy(ox.u32(cell)), ox.i64(0)
                for k in range(copies):
                    total += self._value(first + ((self.copy + ox.u32(k)) & (copies - 1)))
                if total:
                    ox.atomic.add(self.totals, cell, total)
        else:
            for entry in ox.block.stride(int(self.plane)):
                if tag := self.words[self.tags + ox.u32(entry)]:
                    ox.atomic.add(self.totals, tag - 1, self._value(ox.u32(entry)))

    def _add(self, entry: ox.u32, term: Number) -> None:
        # With the constant 1 and no use of the old value, lanes that share a word take one step.
        low = ox.u32(term)
        old = ox.atomic.add(self.words, self._within(entry), low, scope="block")
        if self.is_weighted and (high := ox.u32(ox.i64(term) >> 32) + ox.u32(old + low < low)):
            ox.atomic.add(self.words, self._within(self.plane + entry), high, scope="block")

    def _first_copy(self, cell: ox.u32) -> ox.u32:
        padding: ox.u32 = ox.mulhi(cell, ox.u32(2**32 // (LANES - 1)))
        return (cell + padding) * self.copies

    def _value(self, entry: ox.u32) -> ox.i64:
        low = ox.i64(self.words[self._within(entry)])
        high = self.words[self._within(self.plane + entry)] if self.is_weighted else ox.u32(0)
        return ox.i64(high) << 32 | low

    def _within(self, place: ox.u32) -> int:
        """It changes no value, but costs less than the bounds check that it removes."""
        return int(min(place, ox.u32(len(self.words) - 1)))


class ByteTable:
    """Counts of the 256 bit patterns, with a copy for each lane. The flush finds their bins."""

    def __init__(self, totals: ox.Mut, kind: type, slot_of: Callable[[Number], Number]) -> None:
        self.totals, self.kind, self.slot_of = totals, kind, slot_of
        self.words = ox.shared(BYTE_VALUES * LANES, ox.u32)
        self.merged = ox.shared(BYTE_VALUES, ox.u32)

    def clear(self) -> None:
        for vector in ox.block.stride(len(self.words) // 4):
            ox.store_vector(self.words, 4 * vector, (ox.u32(0),) * 4)
        for pattern in ox.block.stride(BYTE_VALUES):
            self.merged[pattern] = 0

    def count(self, x: Number) -> None:
        pattern = ox.u8(x) if self.kind is np.bool_ else x.view(ox.u8)
        ox.atomic.add(self.words, int(pattern) * LANES + ox.warp.rank, 1, scope="block")

    def flush(self) -> None:
        pattern, lane = ox.block.rank, ox.warp.rank
        if pattern < BYTE_VALUES:
            count = ox.u32(0)
            for k in range(LANES):
                count += self.words[pattern * LANES + (lane + k) % LANES]
            x = ox.u8(pattern) if self.kind is np.bool_ else ox.u8(pattern).view(self.kind)
            slot = ox.u64(self.slot_of(x)) if count else ox.u64(2**64 - 1)
            # Global atomics on one address are serial, so a warp sends one for each of its bins.
            leader = max(ox.warp.match_any(slot).bit_length() - 1, 0)
            ox.atomic.add(self.merged, pattern - lane + leader, count, scope="block")
            ox.warp.sync()
            if lane == leader and slot < len(self.totals):
                ox.atomic.add(self.totals, slot, self.merged[pattern])
