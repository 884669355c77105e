"""Reductions and scans of a monoid's partials over a warp, a CTA or a cluster, in a fixed order.

Unlike the language's groups, these may have a run-time size, so one kernel serves every shape.
`warp_reduce` and `block_reduce` give the result to the group's first thread. `all_reduce` gives it
to every thread, but needs a commutative monoid of one float type.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import oxide.lang as ox
from oxide.kernels.collective.monoid import AllReduce, Monoid, Operator, Partial
from oxide.kernels.collective.tiles import Number

WARP_LEVELS = 5
"""The levels of a binary tree over threads that lie within a warp."""


class SharedPartials:
    """An array of partials in shared memory, stored as one array for each field."""

    def __init__(self, shape: int | tuple[int, ...], monoid: Monoid) -> None:
        self.arrays = [ox.shared(shape, type(field)) for field in monoid.identity]

    def __getitem__(self, at: int | tuple[int, ...]) -> Partial:
        return tuple(array[at] for array in self.arrays)

    def __setitem__(self, at: int | tuple[int, ...], partial: Partial) -> None:
        for array, field in ox.unroll(zip(self.arrays, partial, strict=True)):
            array[at] = field


def warp_reduce(monoid: Monoid, partial: Partial, rank: int, levels: int) -> Partial:
    """A shuffle tree over `2**levels` adjacent threads, or over each warp if they are more."""
    for level in ox.unroll(range(WARP_LEVELS)):
        if level < levels:
            later = ox.warp.shuffle_down(partial, 1 << level)
            if rank % (2 << level) == 0:
                partial = monoid.combine(partial, later)
    return partial


def block_reduce(
    monoid: Monoid,
    partials: Sequence[Partial],
    rank: int,
    size: int,
    stride: int = 1,
    first_level: int = 0,
) -> tuple[Partial, ...]:
    """A tree in shared memory over groups of `size` threads that are `stride` apart.

    Each thread has one partial for each of several independent reductions. The levels below
    `first_level` have been done already. Every thread of the CTA calls this.
    """
    partials, each, threads = tuple(partials), range(len(partials)), ox.block.size
    shared = SharedPartials((len(partials), threads), monoid)
    for level in range(first_level, threads.bit_length()):
        distance = 1 << level
        if distance >= size:
            break
        place = rank & (2 * distance - 1)
        if place == distance:
            for n in ox.unroll(each):
                shared[n, ox.block.rank] = partials[n]
        ox.block.sync()
        sender = ox.block.rank + distance * stride
        if place == 0 and rank + distance < size and sender < threads:
            later = [shared[n, sender] for n in each]
            partials = tuple(monoid.combine(partials[n], later[n]) for n in each)
    return partials


def warp_scan(
    monoid: Monoid, partials: Sequence[Partial], prefix: Partial, exclusive: bool
) -> tuple[list[Partial], Partial]:
    """Scan the lanes' consecutive `partials`, lane after lane, starting from `prefix`.

    Each lane has at most `CHAIN` lifted elements. Gives this lane's results, which are ready for
    `finish`, and the prefix for whatever follows the warp's last.
    """
    running = list(itertools.accumulate(partials, monoid.extend))
    through = ox.warp.scan(monoid.combine, monoid.normalise(running[-1]))
    earlier = ox.warp.shuffle_up(through, 1)
    before = monoid.combine(prefix, earlier) if ox.warp.rank > 0 else prefix
    results = [monoid.extend(before, partial) for partial in running]
    prefix = monoid.combine(prefix, ox.warp.broadcast(through, ox.warp.size - 1))
    return [before, *results[:-1]] if exclusive else results, prefix


@dataclass(frozen=True)
class RowGroup:
    """Adjacent threads that share a row: part of a warp, some warps, or all of a cluster."""

    levels: ox.u8
    """One CTA has `2**levels` of the group's threads."""

    @property
    def _ctas(self) -> int:
        return ox.cluster.blocks

    @property
    def _shift(self) -> int:
        if self._ctas > 1:
            return (ox.block.size - 1).bit_length()
        return int(self.levels & 15)  # A bound that the compiler can see keeps the indices narrow.

    @property
    def size(self) -> int:
        return self._ctas << self._shift

    @property
    def row(self) -> int:
        """Which group of the grid this is."""
        if self._ctas > 1:
            return ox.block_idx.x // self._ctas
        return (ox.block_idx.x * ox.block.size + ox.block.rank) >> self._shift

    @property
    def rank(self) -> int:
        return ox.cluster.rank if self._ctas > 1 else ox.block.rank & (self.size - 1)

    def divide(self, number: int) -> int:
        """`number // size`, as a shift."""
        return number >> self._shift + (self._ctas - 1).bit_length()

    def arrive(self) -> None:
        """Call this before `all_reduce`, which may write only to CTAs known to have started."""
        if self._ctas > 1:
            ox.cluster.arrive()

    def in_cta(self) -> "CtaRowGroup":
        return CtaRowGroup(self.levels)

    def all_reduce(self, monoid: Monoid, partial: Partial) -> Partial:
        """The total for the whole row. Every thread of the cluster calls this."""
        partial = monoid.all_reduce([partial], _butterfly(self._shift, ox.warp.size))
        if self._shift > WARP_LEVELS or self._ctas > 1:
            partial = self._across_warps(monoid, partial)
        return partial

    def _across_warps(self, monoid: Monoid, partial: Partial) -> Partial:
        """Each warp writes its partial to every CTA's shared memory, then reduces its row's."""
        ctas, lane, fields = self._ctas, ox.warp.rank, len(partial)
        warps = ctas * ox.block.size // ox.warp.size
        shared = ox.shared((warps, fields), type(partial[0]))
        if ctas == 1:
            warp, levels = ox.warp.index_in_block(), self._shift - WARP_LEVELS
            if lane == 0:
                ox.store_vector(shared[warp], 0, partial)
            ox.block.sync()
            sources = [(warp ^ (lane & (self.size - 1) >> WARP_LEVELS)) % warps]
        else:
            ox.cluster.wait()
            if lane < ctas:
                remote = ox.cluster.remote(shared, lane)
                ox.store_vector(remote[self.rank // ox.warp.size], 0, partial)
            ox.cluster.sync()
            levels = (warps - 1).bit_length()
            sources = [(first + lane) % warps for first in range(0, warps, ox.warp.size)]
        partials = [ox.load_vector(shared[source], 0, fields) for source in sources]
        return monoid.all_reduce(partials, _butterfly(levels, min(warps, ox.warp.size)))


def _butterfly(levels: int, most: int) -> AllReduce:
    """Over `2**levels` lanes, at most the constant `most`. All lanes get the same bits."""

    def all_reduce(op: Operator, number: Number) -> Number:
        for level in ox.unroll(range((most - 1).bit_length())):
            other = ox.warp.shuffle_xor(number, 1 << level)
            number = op(number, other) if level < levels else number
        return number

    return all_reduce


@dataclass(frozen=True)
class CtaRowGroup(RowGroup):
    """Those threads of a `RowGroup` that are in this CTA, for code that rarely runs."""

    @property
    def _ctas(self) -> int:
        return 1

    def any(self, condition: bool) -> bool:
        """Whether this thread must join an `all_reduce`, given whether its row needs one.

        The warps of other rows may go on, since a barrier does not wait for those that return.
        """
        return ox.warp.any(condition)

    def all_reduce(self, monoid: Monoid, partial: Partial) -> Partial:
        """One rolled loop, which is slower than `RowGroup`'s but takes little code to compile."""
        warps, warp = ox.block.size // ox.warp.size, ox.warp.index_in_block()
        shared = SharedPartials(warps, monoid)
        for level in range(self._shift):
            if level < WARP_LEVELS:
                other = ox.warp.shuffle_xor(partial, 1 << level)
            else:
                if ox.warp.rank == 0:
                    shared[warp] = partial
                ox.block.sync()
                other = shared[(warp ^ 1 << level - WARP_LEVELS) % warps]
                ox.block.sync()
            partial = monoid.combine(partial, other)
        return partial


@dataclass(frozen=True)
class ColumnGroup:
    """Threads of one CTA that share a row which runs across memory, as a matrix's column does.

    Adjacent threads have adjacent rows, so accesses coalesce. The methods are `CtaRowGroup`'s.
    """

    levels: ox.u8
    """The group has `2**levels` threads."""

    @property
    def size(self) -> int:
        return 1 << int(self.levels & 15)

    @property
    def _rows_per_cta(self) -> int:
        return ox.block.size >> int(self.levels & 15)

    @property
    def _row_in_cta(self) -> int:
        return ox.block.rank & (self._rows_per_cta - 1)

    @property
    def row(self) -> int:
        return ox.block_idx.x * self._rows_per_cta + self._row_in_cta

    @property
    def rank(self) -> int:
        return ox.block.rank * self.size // ox.block.size

    def arrive(self) -> None:
        """There is no other CTA to tell."""

    def in_cta(self) -> "ColumnGroup":
        return _LoopedColumnGroup(self.levels)

    def any(self, condition: bool) -> bool:
        return ox.block.any(condition)

    def all_reduce(self, monoid: Monoid, partial: Partial) -> Partial:
        """Each thread reads all its group's partials from shared memory, in order."""
        fields = len(partial)
        shared = ox.shared((ox.block.size, fields), type(partial[0]))
        ox.store_vector(shared[ox.block.rank], 0, partial)
        ox.block.sync()
        total = ox.load_vector(shared[self._row_in_cta], 0, fields)
        for rank in range(1, self.size):
            source = (rank * self._rows_per_cta + self._row_in_cta) % ox.block.size
            total = monoid.combine(total, ox.load_vector(shared[source], 0, fields))
        return total


@dataclass(frozen=True)
class _LoopedColumnGroup(ColumnGroup):
    """Its `all_reduce` may be in a loop, and so frees its shared memory for the next iteration."""

    def all_reduce(self, monoid: Monoid, partial: Partial) -> Partial:
        total = ColumnGroup.all_reduce(self, monoid, partial)
        ox.block.sync()
        return total


Group = RowGroup | ColumnGroup
