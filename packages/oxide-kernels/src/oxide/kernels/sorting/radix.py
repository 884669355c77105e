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
from collections.abc import Sequence
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number, load_vector
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div, count_subarrays, subarray
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.sorting.keys import DIGIT_BITS, Elements, Item
from oxide.kernels.sorting.look_back import LookBack

RADIX = 2**DIGIT_BITS

_COUNTING_LOADS = 4
_CROWDED = 8
"""With so many lanes on one digit, a warp's atomics would take longer than its ballots."""


class RadixConfig(NamedTuple):
    items: int
    """For each thread."""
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
        self.syncs, self.turn = 0, 1

    def sync(self) -> None:
        ox.block.sync()
        self.syncs += 1
        if ox.block.rank == 0 and self.members > 1:
            ox.atomic.add(self.arrivals, (), 1, order="release")
            while ox.atomic.load(self.arrivals, (), order="acquire") < self.syncs * self.members:
                pass
        ox.block.sync()


class Row:
    """A row's items: in `source` if there is one, or else in `result`, and then in either buffer.

    An item's first number is in `result` or `spare`, and any other in one half of its `extra`.
    """

    def __init__(
        self,
        codec: Elements,
        source: ox.Array | None,
        result: ox.Mut,
        spare: ox.Mut,
        extras: Sequence[ox.Mut],
    ) -> None:
        self.codec, self.source, self.length = codec, source, len(result)
        self.result, self.spare, self.extras = result, spare, extras

    def buffers(self, is_result: bool) -> list[ox.Mut]:
        first = self.result if is_result else self.spare
        return [
            array[: self.length] for array in (first, *(x[int(is_result)] for x in self.extras))
        ]

    def original(self, start: int, count: int) -> list[Item]:
        """Consecutive items before any pass."""
        if self.source is None:
            return [(number,) for number in load_vector(self.result, start, count)]
        elements = load_vector(self.source, start, count)
        return [self.codec.encode(element, start + k) for k, element in enumerate(elements)]


class Sorter:
    """A CTA's shared memory, and the steps of the sort."""

    def __init__(self, codec: Elements, like: Sequence[ox.Mut], config: RadixConfig) -> None:
        self.codec, self.config = codec, config
        self.size = ox.block.size * config.items
        self.tile = [ox.shared(self.size, array.dtype) for array in like]
        self.counters = ox.shared((ox.block.size // ox.warp.size, RADIX), ox.u32)
        """For each warp: its counts, and then where its next item of each digit goes."""
        self.offsets = ox.shared(RADIX, config.offset)
        """From a place in the reordered tile to one in the row."""
        self.is_exact = not (config.tries_atomics and codec.is_verifiable)

    def count_digits(self, team: Team, row: Row, totals: ox.Mut) -> int:
        """Fill `totals`, and give a bit for each digit that is not the same in all items."""
        digits, first = self.codec.digits, row.original(0, 1)[0]
        counts = self.counters[:digits].reshape(-1)
        for at in ox.block.stride(len(counts)):
            counts[at] = 0
        ox.block.sync()

        def count(items: Sequence[Item]) -> None:
            for item, n in ox.unroll(itertools.product(items, range(digits))):
                ox.atomic.add(self.counters[n], self._digit(item, n * DIGIT_BITS), 1, scope="block")

        width = VECTOR_BYTES // (row.result if row.source is None else row.source).itemsize
        step = ox.block.size * width
        chunk = step * max(1, min(_COUNTING_LOADS, self.config.items // width))
        whole = row.length // chunk * chunk
        for start in range(team.member * chunk, whole, team.members * chunk):
            starts = [start + at + ox.block.rank * width for at in range(0, chunk, step)]
            count([item for at in starts for item in row.original(at, width)])
        rank = (team.members - 1 - team.member) * ox.block.size + ox.block.rank
        for at in range(whole + rank, row.length, team.members * ox.block.size):
            count(row.original(at, 1))
        ox.block.sync()

        for at in ox.block.stride(len(counts)):
            if counts[at]:
                ox.atomic.add(totals, divmod(at, RADIX), counts[at])
        team.sync()
        found = [totals[n, self._digit(first, n * DIGIT_BITS)] for n in range(digits)]
        return sum(int(total != row.length) << n for n, total in enumerate(found))

    def run_pass(
        self, team: Team, row: Row, totals: ox.Mut, shift: ox.u32, is_first: bool, left: int
    ) -> None:
        """Sort stably by the digit at `shift`. After this pass, so many are `left`."""
        digit, has_digit = ox.block.rank % RADIX, ox.block.rank < RADIX
        base = ox.block.exclusive_scan(operator.add, totals[digit], ox.i64(0))
        look_back = LookBack(team.statuses[:, digit], team.member, self.config.window)
        sources, targets = row.buffers(left % 2 == 1), row.buffers(left % 2 == 0)
        start, step, turn = team.member * self.size, team.members * self.size, team.turn
        through, is_repeat = 0, False
        while start < row.length:
            valid = min(row.length - start, self.size)
            items = self._load(row, sources, start, is_first)
            if ox.block.rank == 0:
                self._prefetch(row, sources, start + step, is_first)
            digits = tuple(self._digit(item, shift) for item in items)
            if valid < self.size:  # The padding comes last, where it is not stored.
                pairs = zip(digits, self._positions(), strict=True)
                digits = tuple(digit if at < valid else RADIX - 1 for digit, at in pairs)

            counts = self._count(digits)
            count = sum(counts, ox.u32(0))
            is_due, is_chained = has_digit & (not is_repeat), team.members > 1
            if is_due & is_chained:
                look_back.publish(turn, count, start == 0)
            place = self._place(counts, count)
            is_exact = self.is_exact | (valid < self.size)
            self._reorder(items, digits, is_exact)
            if is_due:
                if is_chained & (start > 0):
                    through = look_back.before(turn, through)
                    look_back.publish(turn, ox.u32(ox.i64(through)) + count, True)
                self.offsets[digit] = self.config.offset(base + through - ox.i64(place))
                through += int(count)
            ox.block.sync()

            is_right = self._store(targets, shift, valid, left == 0)
            is_repeat = not is_exact and not ox.block.all(is_right)
            if is_repeat:
                self.is_exact = True
            else:
                start, turn = start + step, turn + 1
        team.turn += ceil_div(row.length, step)
        team.sync()

    def _digit(self, item: Item, shift: ox.u32 | int) -> int:
        bits = self.codec.bits(item)
        return int(ox.u32(bits >> (shift & 8 * bits.itemsize - 1)) & RADIX - 1)

    def _positions(self) -> list[int]:
        """Where this thread's items are in a tile: a warp has consecutive stripes."""
        first = ox.warp.index_in_block() * self.config.items * ox.warp.size + ox.warp.rank
        return [first + k * ox.warp.size for k in range(self.config.items)]

    def _load(self, row: Row, sources: Sequence[ox.Mut], start: int, is_first: bool) -> list[Item]:
        def striped(array: ox.Array) -> list[Number]:
            tile = array[start:]
            if len(tile) >= self.size:
                return [tile[at] for at in self._positions()]
            last = ox.u32(len(tile) - 1)
            return [tile[int(min(ox.u32(at), last))] for at in self._positions()]

        if row.source is not None and is_first:
            pairs = zip(striped(row.source), self._positions(), strict=True)
            return [self.codec.encode(element, start + at) for element, at in pairs]
        return list(zip(*map(striped, sources), strict=True))

    def _prefetch(self, row: Row, sources: Sequence[ox.Mut], start: int, is_first: bool) -> None:
        if not ox.target.has("tma"):  # It would take an instruction for each cache line.
            return
        if row.source is None or not is_first:
            for array in ox.unroll(sources):
                ox.prefetch(array, start, self.size)
        elif row.source.strides[0] == row.source.itemsize:
            ox.prefetch(row.source, start, self.size)

    def _count(self, digits: Sequence[int]) -> list[ox.u32]:
        """Each warp's count of the digit that is this thread's rank."""
        mine = self.counters[ox.warp.index_in_block()]
        ox.warp.sync()
        for at in ox.unroll(range(0, RADIX, 4 * ox.warp.size)):
            ox.store_vector(mine, at + 4 * ox.warp.rank, [ox.u32(0)] * 4)
        ox.warp.sync()
        for digit in ox.unroll(digits):
            ox.atomic.add(mine, digit, 1, scope="block")
        ox.block.sync()
        warps = range(len(self.counters))
        if ox.block.rank < RADIX:
            return [self.counters[warp, ox.block.rank] for warp in warps]
        return [ox.u32(0) for _ in warps]

    def _place(self, counts: Sequence[ox.u32], count: ox.u32) -> ox.u32:
        """Turn the counts into places in the tile, and give that of this thread's digit."""
        place: ox.u32 = ox.block.exclusive_scan(operator.add, count, ox.u32(0))
        if ox.block.rank < RADIX:
            for warp, first in ox.unroll(enumerate(itertools.accumulate([place, *counts[:-1]]))):
                self.counters[warp, ox.block.rank] = first
        ox.block.sync()
        return place

    def _reorder(self, items: Sequence[Item], digits: Sequence[int], is_exact: bool) -> None:
        mine, lane = self.counters[ox.warp.index_in_block()], ox.warp.rank

        def put(item: Item, at: ox.u32) -> None:
            for array, number in ox.unroll(zip(self.tile, item, strict=True)):
                array[int(min(at, ox.u32(self.size - 1)))] = number

        if self.config.tries_atomics and self.codec.is_verifiable:
            alike = ox.warp.ballot(digits[0] == ox.warp.broadcast(digits[0], 0))
            if not is_exact and alike.bit_count() < _CROWDED:
                for item, digit in ox.unroll(zip(items, digits, strict=True)):
                    put(item, ox.atomic.add(mine, digit, 1, scope="block"))
                return
        for item, digit in ox.unroll(zip(items, digits, strict=True)):
            peers, first = _peers(digit), ox.u32(0)
            leader = int(peers).bit_length() - 1 & ox.warp.size - 1
            rank = ox.u32(int(peers & ox.u32((1 << lane) - 1)).bit_count())
            if lane == leader:
                first = ox.atomic.add(mine, digit, rank + 1, scope="block")
            put(item, ox.warp.shuffle(first, leader) + rank)

    def _store(self, targets: Sequence[ox.Mut], shift: ox.u32, valid: int, is_last: bool) -> bool:
        """Write the reordered tile, and say whether this thread's items follow their neighbours."""

        def store(at: int) -> bool:
            item = tuple(array[at] for array in self.tile)
            place = int(self.offsets[self._digit(item, shift)] + self.config.offset(at))
            targets[0][place] = self.codec.decode(item) if is_last else item[0]
            if not is_last:
                for array, number in ox.unroll(zip(targets[1:], item[1:], strict=True)):
                    array[place] = number
            if not (self.config.tries_atomics and self.codec.is_verifiable):
                return True
            earlier = tuple(array[max(at - 1, 0)] for array in self.tile)
            return self.codec.follows(earlier, item, shift)

        is_right = True
        if valid < self.size:
            for at in ox.block.stride(valid):
                store(at)
        else:
            for first in ox.unroll(range(0, self.size, ox.block.size)):
                is_right &= store(first + ox.block.rank)
        return is_right


def _peers(digit: int) -> ox.u32:
    """The lanes that have the same digit. `match_any` takes a step for each distinct one."""
    peers = ~ox.u32(0)
    for bit in ox.unroll(range(DIGIT_BITS)):
        is_set = bool(digit >> bit & 1)
        votes = ox.u32(ox.warp.ballot(is_set))
        peers &= votes if is_set else ~votes
    return peers


def radix_sort(
    codec: Elements,
    x: ox.Array | None,
    out: ox.Mut,
    spare: ox.Mut,
    extras: tuple[ox.Mut, ...],
    state: TeamState,
    config: ox.Const[RadixConfig],
) -> None:
    """Sort `x` along its last axis into `out`, or with no `x`, the items in `out`.

    `spare` has a row for each team, and each of `extras` has two.
    """
    team, sorter, axes = Team(state), Sorter(codec, (out, *extras), config), out.ndim - 1
    for count, number in enumerate(range(team.number, count_subarrays(out, axes), team.count)):
        source = None if x is None else subarray(x, number, axes)
        buffers = spare[team.number], [extra[team.number] for extra in extras]
        row, totals = Row(codec, source, subarray(out, number, axes), *buffers), team.totals
        passes = sorter.count_digits(team, row, totals[count % 2])
        if team.member == 0:
            for at in ox.block.stride(codec.digits * RADIX):
                totals[(1 - count % 2, *divmod(at, RADIX))] = 0
        # A pass on a constant digit only moves the items: at least once, and back to `out`.
        passes = passes or 1
        if x is None and passes.bit_count() % 2:
            passes |= passes + 1
        left = total = passes.bit_count()
        while left:
            n, passes, left = (passes & -passes).bit_length() - 1, passes & passes - 1, left - 1
            counts = totals[count % 2, min(n, codec.digits - 1)]
            shift = ox.u32(min(n, codec.digits - 1) * DIGIT_BITS)
            sorter.run_pass(team, row, counts, shift, left == total - 1, left)


@functools.cache
def radix_kernel(threads: int, ctas_per_sm: int) -> ox.Kernel:
    return hand_tuned(block=threads, min_blocks=ctas_per_sm)(radix_sort)
