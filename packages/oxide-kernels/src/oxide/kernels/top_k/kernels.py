"""The kernels of `topk`. Rows lie along the last axis, and the best element has the least key.

Threads hold a row in a blocked arrangement: each has a *run* of consecutive elements. So the order
of the threads is that of the indices, which breaks ties.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.merge_sort import MergeSort
from oxide.kernels.collective.monoid import Fragment, Monoid, Partial
from oxide.kernels.collective.ordering import is_float, radix_key
from oxide.kernels.collective.radix_select import Team, radix_select
from oxide.kernels.collective.tiles import Number, Vector
from oxide.kernels.dispatch.indexing import FastUnravel
from oxide.kernels.dispatch.plan import hand_tuned

RUN = 16
"""The elements that a thread holds: a power of two, up to 32."""
THREADS = 256
"""In a CTA of `select_by_rounds` or of `gather`."""

_COUNT_BITS = 16
"""Enough for the elements that a CTA holds, so that one scan adds two counts."""


@dataclass(frozen=True)
class Best(Monoid):
    """The number that `topk` puts first. The identity is the one that it puts last."""

    identity: Partial

    is_commutative = True
    largest = True

    def padding(self, array: ox.Array) -> Number:
        return array.dtype.type(self.identity[0])

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return ((np.maximum if self.largest else np.fmin)(earlier[0], later[0]),)

    def fold(self, fragment: Fragment) -> Partial:
        """Looking for NaNs apart from the comparisons takes about half the instructions."""
        kind = type(self.identity[0])
        numbers = [kind(element[0]) for element, _ in fragment.elements()]
        if not is_float(numbers[0]):
            return ((max if self.largest else min)(numbers),)
        is_nan = functools.reduce(
            operator.or_ if self.largest else operator.and_, [n != n for n in numbers]
        )
        best = max(numbers) if self.largest else min(kind(np.inf), *numbers)
        return (kind(np.nan) if is_nan else best,)


class Least(Best):
    largest = False


class Chunks(NamedTuple):
    """Those chunks of `2**bits` elements, in ascending order, to which each row is narrowed.

    The elements after a row's last whole chunk follow them.
    """

    chosen: ox.Array
    bits: int

    def position(self, at: tuple[int, ...], length: int, candidate: int) -> int:
        """Where the `candidate`th of those elements lies in the row `at`, which has `length`."""
        bits, count = self.bits & 31, self.chosen.shape[-1]
        number = candidate >> bits
        chunk = int(self.chosen[(*at, number)]) if number < count else length >> bits
        return (chunk << bits) + candidate - (min(number, count) << bits)


def _keys(row: ox.Array, start: int, count: int, worst: Number, largest: bool) -> Vector:
    """Beyond the row's end they are that of `worst`, which loses any tie by its index."""
    numbers = (worst,) * count
    if start < len(row):
        numbers = ox.load_vector(row, start, count, fill=worst)
    return tuple(radix_key(number, largest) for number in numbers)


def _mask(flags: list[bool]) -> ox.u32:
    """The first flag is the highest bit, so `ox.clz` finds the first that is set."""
    mask = ox.u32(0)
    for n, flag in ox.unroll(enumerate(flags)):
        if flag:
            mask |= _bit(n)
    return mask


def _bit(n: int) -> ox.u32:
    return ox.u32(1 << 31) >> ox.u32(n & 31)


@hand_tuned(block=THREADS)
def select_by_rounds(
    x: ox.Array,
    values: ox.Mut,
    indices: ox.Mut,
    rows: FastUnravel,
    worst: Number,
    largest: ox.Const[bool],
    lanes: ox.Const[int],
    run: ox.Const[int],
) -> None:
    """For short rows and a small `k`: `lanes` threads hold a row, and take its best `k` times.

    Each thread offers the least of its keys that are `left`. After `lanes` rounds every thread has
    kept one winner, and they store those together.
    """
    ox.grid.wait_for_previous()
    group, k = ox.warp.tile(lanes), values.shape[-1]
    number = (ox.block_idx.x * THREADS + ox.block.rank) // lanes
    # Threads beyond the last row repeat it, so that every warp's shuffles have all their lanes.
    at = rows.indices(min(number, rows.size - 1))
    row, start = x[(*at, ...)], ox.u32(group.rank * run)
    keys = _keys(row, int(start), run, worst, largest)
    left, head, nowhere = _mask([True] * run), min(keys), ~ox.u32(0)
    for first in range(0, k, lanes):
        kept = ox.u32(0)
        for turn in range(min(lanes, k - first)):
            tied = _mask([key == head for key in keys]) & left
            best = group.reduce(min, head)
            offer = start + ox.u32(ox.clz(tied)) if (head == best) & (left != 0) else nowhere
            winner = group.reduce(min, offer)
            kept = winner if group.rank == turn else kept
            if offer == winner:
                left, tied = left ^ _bit(ox.clz(tied)), tied ^ _bit(ox.clz(tied))
            # Keys below the floor have been taken. They wrap round, and so lose to all others.
            floor = head if tied else head + 1
            head = floor + min(key - floor for key in keys) if left else ~type(head)(0)
        if number < rows.size and (slot := first + group.rank) < k:
            indices[(*at, slot)], values[(*at, slot)] = kept, row[kept]


class _Run(NamedTuple):
    start: int
    """Among the row's candidates: its elements, or those of its `Chunks`."""
    keys: Vector
    exists: bool


def select_by_radix(
    x: ox.Array,
    chunks: Chunks | None,
    values: ox.Mut | None,
    indices: ox.Mut,
    rows: FastUnravel,
    worst: Number,
    tiles: int | None,
    teams: Team | None,
    largest: ox.Const[bool],
    sorted_items: ox.Const[int],
) -> None:
    """Finds each row's threshold, and compacts the elements that pass it in the order of the row.

    A row has one CTA, or with `teams` those along y. Each has consecutive `tiles` of a run for each
    thread, and reads them in every pass. With `None` it has one, which stays in registers.

    With `sorted_items` for each thread, a CTA that has a whole row writes its results best first.
    It may do so over the row's `chunks`.
    """
    ox.grid.wait_for_previous()
    at, k = rows.indices(ox.block_idx.x), indices.shape[-1]
    row, threads = x[(*at, ...)], ox.block.size

    def locate(candidate: int) -> int:
        return candidate if chunks is None else chunks.position(at, len(row), candidate)

    def load(tile: int) -> _Run:
        start = (tile * threads + ox.block.rank) * RUN
        position = locate(start)
        return _Run(start, _keys(row, position, RUN, worst, largest), position < len(row))

    held = load(0) if tiles is None else None

    def runs() -> Iterator[_Run]:
        if tiles is None:
            assert held is not None
            yield held
        else:
            for tile in range(ox.block_idx.y * tiles, (ox.block_idx.y + 1) * tiles):
                yield load(tile)

    def write(slot: int, position: int) -> None:
        indices[(*at, slot)] = position
        if values is not None:
            values[(*at, slot)] = row[position]

    team = None if teams is None else Team(*(array[ox.block_idx.x] for array in teams))
    low, high, ties, below_before, ties_before = radix_select(
        lambda: (run.keys for run in runs() if run.exists), x.itemsize, k, team
    )
    staged = ox.shared(threads * sorted_items, ox.u32) if sorted_items else None
    for start, keys, _ in runs():
        below = _mask([key < low for key in keys])
        passing = _mask([key <= high for key in keys])
        counts = ox.u32(ox.popcount(below)) | ox.u32(ox.popcount(passing ^ below)) << _COUNT_BITS
        through = ox.block.scan(operator.add, counts)
        earlier = through - counts
        room = max(ties - ties_before - int(earlier >> _COUNT_BITS), 0)
        slot = below_before + int(ox.u16(earlier)) + ties - room
        spare = ox.u32(min(room, RUN))
        while passing := passing if spare else passing & below:
            n = ox.clz(passing)
            if staged is None:
                write(slot, locate(start + n))
            else:
                staged[slot] = ox.u32(start) + ox.u32(n)
            slot, passing = slot + 1, passing ^ _bit(n)
            spare -= ox.u32(not below & _bit(n))
        if tiles is not None:
            tied, slot = divmod(int(ox.block.broadcast(through, threads - 1)), 1 << _COUNT_BITS)
            below_before, ties_before = below_before + slot, ties_before + tied

    if staged is not None:
        ox.block.sync()
        slots = [ox.block.rank * sorted_items + n for n in range(sorted_items)]
        last = ~type(low)(0), ox.u32(0)
        items = [
            (radix_key(row[locate(int(staged[slot]))], largest), staged[slot]) if slot < k else last
            for slot in slots
        ]
        ranked = MergeSort(last, sorted_items, False).sort(items, ox.block.rank, k, k)
        positions = [locate(int(ranked[n][1])) if slots[n] < k else 0 for n in range(sorted_items)]
        ox.block.sync()
        for slot, position in ox.unroll(zip(slots, positions, strict=True)):
            if slot < k:
                write(slot, position)


@hand_tuned(block=THREADS)
def gather(
    x: ox.Array,
    positions: ox.Array | None,
    order: ox.Array,
    values: ox.Mut,
    indices: ox.Mut,
    results: FastUnravel,
) -> None:
    """Writes the elements of each row at `positions[order]`. `order` may be `indices`."""
    ox.grid.wait_for_previous()
    if (number := ox.index()) < results.size:
        at = results.indices(number)
        position = order[at] if positions is None else positions[(*at[:-1], order[at])]
        indices[at], values[at] = position, x[(*at[:-1], position)]
