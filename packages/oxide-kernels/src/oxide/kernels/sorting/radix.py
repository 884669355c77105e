"""A least-significant-digit radix sort in one launch, after Onesweep.

A team of persistent CTAs sorts a row. One read counts all its digits, and then each digit that
varies takes one pass, which reads and writes every item once. In a pass, a CTA ranks a tile's items
by that digit, reorders them in shared memory, and writes each digit's run to where the look-back
says. The passes alternate between the result and a spare buffer, and end in the result.

Ranking by ballots is stable by construction, but takes most of a pass's instructions. One shared
atomic for each item is stable only if a warp's lanes are served in order, which PTX does not
promise. So that ranking is verified on the reordered tile, and a CTA that finds a misplaced item
does the tile again, and the rest of the row, by ballots.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.indexing import ceil_div, count_subarrays, subarray
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.sorting.keys import DIGIT_BITS, Elements, Item
from oxide.kernels.sorting.look_back import LookBack

RADIX = 2**DIGIT_BITS

LOADS, STORES = 8, 4
"""The items that a thread has in flight."""

_CROWDED = 8
"""With so many lanes on one digit, a warp's atomics would take longer than its ballots."""


class RadixConfig(NamedTuple):
    capacity: int
    """The most items in a tile."""
    window: int
    """Of the look-back."""
    tries_atomics: bool
    offset: type
    """An unsigned type that holds a position in a row."""


class TeamState(NamedTuple):
    """What CTAs share in global memory. Each array has a first axis for the teams."""

    arrivals: ox.Mut
    totals: ox.Mut
    """`(2, digits, RADIX)` counts: this row's, and the next one's."""
    statuses: ox.Mut
    """`(ROUNDS * members, RADIX)`."""


class Team:
    """Consecutive CTAs that sort a row together. Making one clears the state of all."""

    def __init__(self, state: TeamState) -> None:
        for array in ox.unroll([array.reshape(-1) for array in state]):
            for at in ox.grid.stride(len(array)):
                array[at] = 0
        ox.grid.sync()
        self.count = len(state.arrivals)
        self.members = ox.grid_dim.x // self.count
        self.number, self.member = divmod(ox.block_idx.x, self.members)
        self.arrivals, self.totals, self.statuses = (array[self.number, ...] for array in state)
        self.syncs, self.turn = ox.i64(0), ox.u32(1)

    def sync(self) -> None:
        ox.block.sync()
        self.syncs += 1
        if ox.block.rank == 0 and self.members > 1:
            ox.atomic.add(self.arrivals, (), 1, order="release")
            while ox.atomic.load(self.arrivals, (), order="acquire") < self.syncs * self.members:
                pass
        ox.block.sync()


class Reader(NamedTuple):
    """Where a pass finds a row's items: in `source` until `is_moved`, and then in `buffers`."""

    codec: Elements
    source: ox.Array | None
    buffers: tuple[ox.Array, ...]
    """One for each number of an item."""
    is_moved: bool

    def stripes(self, first: int, count: int) -> tuple[Item, ...]:
        """The items at `first`, and at steps of a warp's width from there."""
        steps = range(0, count * ox.warp.size, ox.warp.size)

        def load(array: ox.Array) -> list[Number]:
            assert 0 <= first < len(array) - steps[-1]
            return [array[first + step] for step in steps]

        if self.source is None or self.is_moved:
            return tuple(zip(*map(load, self.buffers), strict=True))
        pairs = zip(load(self.source), steps, strict=True)
        return tuple(self.codec.encode(element, first + step) for element, step in pairs)

    def visit(self, first: int, end: int, action: Callable[[Sequence[Item], bool], None]) -> None:
        """A warp's `action(items, are_valid)` on each stripe from `first` to `end`, in order."""
        step, lane = LOADS * ox.warp.size, ox.warp.rank
        rest = end - max(end - first, 0) % step
        for at in range(first, rest, step):
            action(self.stripes(at + lane, LOADS), True)
        for at in range(rest, end, ox.warp.size):
            action(self.stripes(min(at + lane, end - 1), 1), at + lane < end)

    def prefetch(self, first: int, count: int) -> None:
        if not ox.target.has("tma") or ox.block.rank:  # Without TMA, it goes by cache lines.
            return
        if self.source is None or self.is_moved:
            for array in ox.unroll(self.buffers):
                ox.prefetch(array, first, count)
        elif self.source.strides[0] == self.source.itemsize:
            ox.prefetch(self.source, first, count)


class Writer(NamedTuple):
    codec: Elements
    buffers: tuple[ox.Mut, ...]
    is_last: bool
    """The first buffer is the result, and gets the items' final form."""

    def write(self, places: Sequence[int], items: Sequence[Item]) -> None:
        first, *others = self.buffers
        # One branch for all, so that no load waits for the check of an earlier store.
        assert functools.reduce(operator.and_, [at < len(x) for at in places for x in self.buffers])
        for place, item in ox.unroll(zip(places, items, strict=True)):
            first[place] = self.codec.decode(item) if self.is_last else item[0]
            if not self.is_last:
                for array, number in ox.unroll(zip(others, item[1:], strict=True)):
                    array[place] = number


class Sorter:
    """A CTA's shared memory, and the steps of the sort. Each warp has `span` items of a tile."""

    def __init__(
        self, codec: Elements, like: Sequence[ox.Mut], span: ox.u16, config: RadixConfig
    ) -> None:
        self.codec, self.config, warps = codec, config, ox.block.size // ox.warp.size
        self.span, self.size = int(span), int(span) * warps
        self.tile = [ox.shared(config.capacity, array.dtype) for array in like]
        self.counters = ox.shared((warps, RADIX), ox.u32)
        """For each warp: its counts, and then where its next item of each digit goes."""
        self.offsets = ox.shared(RADIX, config.offset)
        """From a place in the reordered tile to one in the row."""
        self.tries_atomics = config.tries_atomics and codec.is_verifiable
        self.is_exact = not self.tries_atomics

    def count_digits(self, team: Team, reader: Reader, length: int, totals: ox.Mut) -> int:
        """Fill `totals`, and give a bit for each digit that is not the same in all items."""
        digits, (sample,) = self.codec.digits, reader.stripes(0, 1)
        counts, step = self.counters[:digits].reshape(-1), team.members * self.size
        for at in ox.block.stride(len(counts)):
            counts[at] = 0
        ox.block.sync()

        def count(items: Sequence[Item], are_valid: bool) -> None:
            if are_valid:
                for item, n in ox.unroll(itertools.product(items, range(digits))):
                    _increment(self.counters[n], self._digit(item, n * DIGIT_BITS))

        for start in range(team.member * self.size, length, max(step, 1)):
            reader.prefetch(start + step, self.size)
            reader.visit(*self._share(start, length), count)
        ox.block.sync()

        for at in ox.block.stride(len(counts)):
            if counts[at]:
                ox.atomic.add(totals, divmod(at, RADIX), counts[at])
        team.sync()
        found = [totals[n, self._digit(sample, n * DIGIT_BITS)] for n in range(digits)]
        return sum(int(total != length) << n for n, total in enumerate(found))

    def run_pass(
        self, team: Team, reader: Reader, writer: Writer, totals: ox.Mut, shift: ox.u32
    ) -> None:
        """Sort stably by the digit at `shift`. The first `RADIX` threads have a digit each."""
        digit, length, offset = ox.block.rank % RADIX, len(writer.buffers[0]), self.config.offset
        base = ox.block.exclusive_scan(operator.add, offset(totals[digit]), offset(0))
        look_back = LookBack(team.statuses[:, digit], team.member, self.config.window)
        start, step, turn = team.member * self.size, team.members * self.size, team.turn
        through, is_repeat, is_chained = offset(0), False, team.members > 1
        while start < length:
            share, is_due = self._share(start, length), (ox.block.rank < RADIX) & (not is_repeat)
            counts = self._count(reader, share, shift)
            count = sum(counts, ox.u32(0))
            if is_due & is_chained:
                look_back.publish(turn, count, start == 0)
            place = self._place(counts, count)
            self._reorder(reader, share, shift)
            reader.prefetch(start + step, self.size)
            if is_due:
                if is_chained & (start > 0):
                    through += look_back.since(turn, ox.u32(through))
                    look_back.publish(turn, ox.u32(through) + count, True)
                self.offsets[digit] = base + through - place
                through += count
            ox.block.sync()

            is_right = self._store(writer, shift, min(length - start, self.size))
            is_repeat = self.tries_atomics and not (self.is_exact or ox.block.all(is_right))
            if is_repeat:
                self.is_exact = True
            else:
                start, turn = start + step, turn + 1
        team.turn += ox.u32(ox.i64(ceil_div(length, step)))
        team.sync()

    def _digit(self, item: Item, shift: ox.u32 | int) -> ox.u32:
        bits = self.codec.bits(item)
        return ox.u32(bits >> (shift & 8 * bits.itemsize - 1) & RADIX - 1)

    def _share(self, start: int, length: int) -> tuple[int, int]:
        """Where this warp's part of the tile at `start` begins and ends."""
        first = start + ox.warp.index_in_block() * self.span
        return first, min(first + self.span, length)

    def _count(self, reader: Reader, share: tuple[int, int], shift: ox.u32) -> tuple[ox.u32, ...]:
        """Each warp's count of this thread's digit."""
        mine = self.counters[ox.warp.index_in_block()]
        for at in ox.unroll(range(0, RADIX, 4 * ox.warp.size)):
            ox.store_vector(mine, at + 4 * ox.warp.rank, [ox.u32(0)] * 4)
        ox.warp.sync()

        def count(items: Sequence[Item], are_valid: bool) -> None:
            if are_valid:
                for item in ox.unroll(items):
                    _increment(mine, self._digit(item, shift))

        reader.visit(*share, count)
        ox.block.sync()
        warps = range(len(self.counters))
        if ox.block.rank < RADIX:
            return tuple(self.counters[warp, ox.block.rank] for warp in warps)
        return tuple(ox.u32(0) for _ in warps)

    def _place(self, counts: Sequence[ox.u32], count: ox.u32) -> ox.u32:
        """Turn the counts into places in the tile, and give that of this thread's digit."""
        place: ox.u32 = ox.block.exclusive_scan(operator.add, count, ox.u32(0))
        if ox.block.rank < RADIX:
            for warp, first in ox.unroll(enumerate(itertools.accumulate([place, *counts[:-1]]))):
                self.counters[warp, ox.block.rank] = first
        ox.block.sync()
        return place

    def _reorder(self, reader: Reader, share: tuple[int, int], shift: ox.u32) -> None:
        """The items are read again, from a cache: in registers, they would limit the tile."""
        mine = self.counters[ox.warp.index_in_block()]

        def reorder(items: Sequence[Item], are_valid: bool) -> None:
            digits = [self._digit(item, shift) for item in items]
            if self.tries_atomics and len(items) > 1 and not (self.is_exact or _crowd(digits[0])):
                places = tuple(_take_in_any_order(mine, digit) for digit in digits)
            else:
                places = _take_in_order(mine, digits, are_valid)
            if are_valid:
                for item, place in ox.unroll(zip(items, places, strict=True)):
                    for array, number in ox.unroll(zip(self.tile, item, strict=True)):
                        array[int(min(place, ox.u32(len(array) - 1)))] = number

        reader.visit(*share, reorder)

    def _store(self, writer: Writer, shift: ox.u32, count: int) -> bool:
        """Write the reordered tile, and say whether this thread's items follow their neighbours."""

        def store(first: int, stripes: int) -> bool:
            ats = [first + n * ox.block.size for n in range(stripes)]
            items = [tuple(array[at] for array in self.tile) for at in ats]
            offsets = [self.offsets[self._digit(item, shift)] for item in items]
            is_right = True
            for at, item in ox.unroll(zip(ats, items, strict=True) if self.tries_atomics else ()):
                earlier = tuple(array[max(at - 1, 0)] for array in self.tile)
                is_right &= self.codec.follows(earlier, item, shift)
            places = [int(at + self.config.offset(n)) for at, n in zip(offsets, ats, strict=True)]
            writer.write(places, items)
            return is_right

        count, step = min(count, self.config.capacity), STORES * ox.block.size
        is_right, whole = True, count // step * step
        for first in range(ox.block.rank, whole, step):
            is_right &= store(first, STORES)
        for first in range(whole + ox.block.rank, count, ox.block.size):
            is_right &= store(first, 1)
        return is_right


def _increment(counters: ox.Mut, digit: ox.u32) -> ox.u32:
    return ox.atomic.add(counters, int(digit), 1, scope="block")  # type: ignore[no-any-return]


def _take_in_any_order(counters: ox.Mut, digit: ox.u32) -> ox.u32:
    ox.warp.sync()
    return _increment(counters, digit)


def _crowd(digit: ox.u32) -> bool:
    return ox.warp.ballot(digit == ox.warp.broadcast(digit, 0)).bit_count() >= _CROWDED


def _take_in_order(
    counters: ox.Mut, digits: Sequence[ox.u32], is_valid: bool
) -> tuple[ox.u32, ...]:
    """As `_increment` of each digit in each valid lane, in the order of the lanes.

    The lanes with one digit find each other by a ballot for each bit that varies in the warp.
    """
    sample, lane = ox.warp.broadcast(digits[0], 0), ox.warp.rank
    differences = functools.reduce(operator.or_, [digit ^ sample for digit in digits])
    varying = ox.warp.reduce(operator.or_, differences)
    peers = (ox.u32(ox.warp.ballot(is_valid)),) * len(digits)
    while varying:
        bit, varying = varying & -varying, varying & varying - 1
        votes = [ox.u32(ox.warp.ballot(digit & bit)) for digit in digits]
        sides = [v if digit & bit else ~v for v, digit in zip(votes, digits, strict=True)]
        peers = tuple(map(operator.and_, peers, sides))

    def take(digit: ox.u32, lanes: ox.u32) -> ox.u32:
        leader = int(lanes | 1).bit_length() - 1  # Only an invalid lane may have no peer.
        rank, first = ox.u32(int(lanes & ox.u32((1 << lane) - 1)).bit_count()), ox.u32(0)
        if lane == leader:
            first = ox.atomic.add(counters, int(digit), rank + 1, scope="block")
        return ox.warp.shuffle(first, leader) + rank

    return tuple(map(take, digits, peers))


def radix_sort(
    codec: Elements,
    x: ox.Array | None,
    out: ox.Mut,
    spare: ox.Mut,
    extras: tuple[ox.Mut, ...],
    state: TeamState,
    span: ox.u16,
    config: ox.Const[RadixConfig],
) -> None:
    """Sort `x` along its last axis into `out`, or with no `x`, the items in `out`.

    Between passes, an item's first number is in `out` or in the team's row of `spare`. Any other is
    in one of the team's two rows of `extras`.
    """
    team, sorter, axes = Team(state), Sorter(codec, (out, *extras), span, config), out.ndim - 1
    length, parity = out.shape[-1], 0
    for row in range(team.number, count_subarrays(out, axes), team.count):
        source = None if x is None else subarray(x, row, axes)[:length]

        def buffers(is_result: bool, row: int = row) -> tuple[ox.Mut, ...]:
            first = subarray(out, row, axes) if is_result else spare[team.number]
            return first[:length], *(each[team.number, int(is_result), :length] for each in extras)

        totals, parity = team.totals[parity], 1 - parity
        reader = Reader(codec, source, buffers(True), False)
        varying = sorter.count_digits(team, reader, length, totals)
        if team.member == 0:
            for at in ox.block.stride(codec.digits * RADIX):
                team.totals[(parity, *divmod(at, RADIX))] = 0
        # A pass on a constant digit only moves the items: at least once, and back to `out`.
        passes, is_moved = ox.u32(varying or 1), False
        if x is None and passes.bit_count() % 2:
            passes |= passes + 1
        for _ in range(passes.bit_count()):
            n = min(int(passes & -passes).bit_length() - 1, codec.digits - 1)
            passes &= passes - 1
            to_result = passes.bit_count() % 2 == 0
            reader = Reader(codec, source, buffers(not to_result), is_moved)
            writer = Writer(codec, buffers(to_result), not passes)
            sorter.run_pass(team, reader, writer, totals[n], ox.u32(n * DIGIT_BITS))
            is_moved = True


@functools.cache
def radix_kernel(threads: int, ctas_per_sm: int) -> ox.Kernel:
    return hand_tuned(block=threads, min_blocks=ctas_per_sm)(radix_sort)
