"""The kernels of `segmented_reduce`, whose work is balanced by merge path.

The *path* is the elements and the segments' ends, merged in order. Each warp takes an equal *share*
of it, however long or short the segments are, and writes the results of those that it has whole.
The segments that cross from one share to another are joined in a fixed tree: within a CTA, and then
by a second launch. With no atomics, every run gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.block import WARP_LEVELS, SharedPartials, warp_reduce, warp_scan
from oxide.kernels.collective.monoid import Monoid, Partial, Segmented
from oxide.kernels.collective.tiles import (
    SECTOR_BYTES,
    Number,
    assume_same_shape,
    bounded,
    load_vector,
)
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.dispatch.plan import hand_tuned

WARPS = 8
"""In a CTA: a power of two."""
THREADS = WARPS * ox.warp.size
RESIDENT_CTAS = 4
"""On one SM, which limits the registers."""

_PROBE_BITS = WARP_LEVELS - 1
"""Each step of a search finds this many bits of its answer, with half of a warp."""
_NO_SEGMENT = -1


class TileShape(NamedTuple):
    """A warp's tile, in which each lane has `depth` consecutive elements: a power of two."""

    depth: int
    has_vectors: bool
    offset_loads: int
    """The offsets that a lane has in flight."""
    tiles_ahead: int
    offsets_ahead: int
    """How far ahead each is prefetched to L2, or 0."""

    @property
    def length(self) -> int:
        return self.depth * ox.warp.size

    @property
    def batch(self) -> int:
        """The offsets that a warp reads at once."""
        return self.offset_loads * ox.warp.size

    @property
    def most_segments(self) -> int:
        """In one step. Only empty segments can fill this."""
        return (self.length // self.batch + 1) * self.batch


@dataclass(frozen=True)
class Stretch(Monoid):
    """Stands for a stretch of the path, by what it has of the segments that may cross its edges.

    A partial is `(segment, *head, *tail)`: the first segment to end in the stretch, if any does,
    and `inner`'s partials for the elements before that end and after the last. `combine` writes the
    result of a segment that it completes, so each pair must be combined by only one thread.
    """

    inner: Monoid
    results: Sequence[ox.Mut] = ()

    @property
    def identity(self) -> Partial:
        return (ox.i64(_NO_SEGMENT), *self.inner.identity, *self.inner.identity)

    def split(self, partial: Partial) -> tuple[int, Partial, Partial]:
        middle = 1 + len(self.inner.identity)
        return partial[0], partial[1:middle], partial[middle:]

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        (segment, head, tail), (its_segment, its_head, its_tail) = map(self.split, (earlier, later))
        joined = self.inner.combine(tail, its_tail if its_segment == _NO_SEGMENT else its_head)
        if its_segment == _NO_SEGMENT:
            its_tail = joined
        elif segment == _NO_SEGMENT:
            segment, head = its_segment, joined
        else:
            self.write(its_segment, joined)
        return (segment, *head, *its_tail)

    def write(self, segment: int, total: Partial) -> None:
        for out, number in ox.unroll(zip(self.results, self.inner.finish(total), strict=True)):
            out[segment] = out.dtype.type(number)


class Share(NamedTuple):
    """The segments that end in a warp's part of the path, and the elements that lie in it."""

    first_segment: int
    end_segment: int
    start: int
    stop: int


def _find_share(offsets: ox.Array, length: int, weight: int) -> Share:
    """Each half of the warp searches for one end, on a path where a segment's end takes `weight`.

    The probes do not depend on the warp, so even offsets that are out of order give shares that
    have every segment once, and about the usual number of elements, all within `length`.
    """
    segments, warps = len(offsets) - 1, ox.grid_dim.x * WARPS
    first, last = (_clamped(ox.i64(offsets[at]), 0, length) for at in (0, segments))
    half, rank = divmod(ox.warp.rank, 1 << _PROBE_BITS)
    edge = ox.warp.index() + half
    path: Number = ox.u64(max(last - first, 0)) + ox.u64(segments) * ox.u64(weight)
    each = (path + ox.u64(warps - 1)) // ox.u64(warps)
    diagonal, ended = ox.i64(ox.u64(first) + each * ox.u64(edge)), ox.u64(0)

    def position(ended: Number) -> Number:
        return diagonal - ox.i64(ended) * weight

    for level in reversed(range(ceil_div(segments.bit_length(), _PROBE_BITS))):
        shift = ox.u64(level * _PROBE_BITS & 63)
        probe = ended + (ox.u64(rank) << shift)
        is_before = rank > 0 and probe <= segments and ox.i64(offsets[probe]) <= position(probe)
        votes = ox.u16(ox.u32(ox.warp.ballot(bool(is_before))) >> ox.u32(half << _PROBE_BITS))
        ended += ox.u64(votes.bit_count()) << shift
    ended = ox.u64(0 if edge == 0 else segments) if edge == 0 or edge == warps else ended
    # An edge that falls within a segment's end goes back to that segment's last element.
    following = ox.i64(offsets[min(ended + ox.u64(1), ox.u64(segments))])
    at = _clamped(_clamped(following, position(ended) - weight, position(ended)), first, last)
    (begun, start), (done, stop) = (
        ox.warp.broadcast((ended, at), lane) for lane in (0, 1 << _PROBE_BITS)
    )
    return Share(*(bounded(n) for n in (begun, done, start, max(start, stop))))


def _clamped(position: Number, low: Number, high: Number) -> Number:
    return min(max(position, low), high)


class Tile:
    """A warp's current tile in shared memory. Every lane calls each method.

    Attributes:
        partials: For each element, the total of its segment's elements up to it, within its lane.
        is_last: For each element, whether it is the last of its segment.
        ends: For each segment of a step, where in the tile it ends: 0 if it has no element there,
            and negated unless it starts within the lane that has its last element.
    """

    def __init__(self, monoid: Monoid, shape: TileShape) -> None:
        self.monoid, self.shape, self.warp = monoid, shape, ox.warp.index_in_block()
        # With an odd stride, the lanes' elements start in different banks.
        self.partials = SharedPartials((WARPS, (shape.depth | 1) * ox.warp.size), monoid)
        self.is_last = ox.shared((WARPS, shape.length), ox.u8)[self.warp]
        self.ends = ox.shared((WARPS, shape.most_segments), ox.i16)[self.warp]
        self.mine = ox.warp.rank * shape.depth
        self.clear()

    def clear(self) -> None:
        ox.store_vector(self.is_last, self.mine, (ox.u8(0),) * self.shape.depth)
        ox.warp.sync()

    def mark(self, offsets: ox.Array, segments: int, start: int, stop: int) -> tuple[int, bool]:
        """Note which of the first `segments` end by `stop`.

        Gives how many, or -1 for offsets that decrease, and whether any has an element here.
        """
        shape, count, lane, has_marked = self.shape, ox.u32(0), ox.u32(ox.warp.rank), False
        if segments <= 0:
            return 0, False
        # A share lies between two of the offsets, so its positions fit their type.
        start, stop = (offsets.dtype.type(ox.i64(at)) for at in (start, stop))
        most = min(segments, shape.most_segments)
        last, lows, highs = ox.u32(most - 1), offsets, offsets[1:]
        assert (last < len(lows)) & (last < len(highs))
        for first in range(0, most, shape.batch):
            places = [lane + ox.u32(first + n) for n in range(0, shape.batch, ox.warp.size)]
            pairs = [(lows[at], highs[at]) for at in [min(at, last) for at in places]]
            if shape.offsets_ahead:
                ox.prefetch(offsets, first + shape.offsets_ahead + int(lane) * shape.offset_loads)
            if ox.warp.any(any(low > high for low, high in pairs)):
                return -1, False
            for at, (low, high) in ox.unroll(zip(places, pairs, strict=True)):
                has_ended = bool(at <= last) & bool(high <= stop)
                begin, end = (ox.u32(n) - ox.u32(start) for n in (max(low, start), high))
                code = ox.u32(0)
                if has_ended & bool(high > max(low, start)):
                    self.is_last[(end - 1) % shape.length], has_marked = 1, True
                    code = end if begin > (end - 1) // shape.depth * shape.depth else -end
                self.ends[at] = ox.i16(code)
                count += ox.u32(ox.warp.ballot(has_ended).bit_count())
            if count != first + shape.batch:
                break
        ox.warp.sync()
        return min(int(count), shape.most_segments), ox.warp.any(has_marked)

    def load(self, inputs: Sequence[ox.Array], start: int, share: Share) -> tuple[Partial, ...]:
        """This lane's elements as partials, with the identity for those outside the share."""
        monoid, depth, length = self.monoid, self.shape.depth, self.shape.length
        if self.shape.has_vectors and share.start <= start <= share.stop - length:
            vectors = [load_vector(x, (start + self.mine) & -depth, depth) for x in inputs]
            return tuple(map(monoid.lift, zip(*vectors, strict=True)))
        # Single elements coalesce only if they are striped, so shared memory transposes them.
        low, high = max(share.start - start, 0), min(share.stop - start, length)
        if low >= high:
            return (monoid.identity,) * depth
        views = [x[start + low : start + high] for x in inputs]
        last, lane = ox.u32(ox.i64(high - low - 1)), ox.u32(ox.warp.rank)
        assert all(last < len(x) for x in views)
        # Those before the share wrap round, and so lie beyond `last` too.
        places = [lane - ox.u32(ox.i64(low)) + n for n in range(0, length, ox.warp.size)]
        loaded = [tuple(x[min(at, last)] for x in views) for at in places]
        for n, (at, element) in ox.unroll(enumerate(zip(places, loaded, strict=True))):
            partial = monoid.lift(element)
            place = self._padded(ox.warp.rank) + self._padded(n * ox.warp.size)
            self.partials[self.warp, place] = partial if at <= last else monoid.identity
        ox.warp.sync()
        return tuple(self.partials[self.warp, self._padded(self.mine) + k] for k in range(depth))

    def prefetch(self, inputs: Sequence[ox.Array], start: int) -> None:
        for x in ox.unroll(inputs):
            for k in ox.unroll(range(0, self.shape.depth, SECTOR_BYTES // x.itemsize)):
                ox.prefetch(x, start + self.mine + k)

    def scan(self, partials: Sequence[Partial], carry: Partial) -> tuple[Partial, Partial]:
        """Fill in `partials`. Gives the open segment's total before this lane and after all."""
        monoid, total, has_end = self.monoid, self.monoid.identity, ox.u8(0)
        flags = ox.load_vector(self.is_last, self.mine, self.shape.depth)
        for k, partial in ox.unroll(enumerate(partials)):
            total = monoid.combine(total, partial)
            self.partials[self.warp, self._padded(self.mine) + k] = total
            total = monoid.identity if flags[k] else total
            has_end |= flags[k]
        flagged, prefix = (*total, np.bool_(has_end)), (*carry, np.False_)
        (before,), after = warp_scan(Segmented(monoid), [flagged], prefix, exclusive=True)
        ox.warp.sync()
        return before[:-1], after[:-1]

    def gather(
        self, stretch: Stretch, first: int, count: int, before: Partial, head: Partial, spared: int
    ) -> Partial:
        """Write the totals of `count` segments from `first`, given what `scan` gave to each lane.

        Gives that of segment `spared` in the first lane, if it is among them, and otherwise `head`.
        """
        monoid, shape = self.monoid, self.shape
        for base in range(0, count, ox.warp.size):
            at = base + ox.warp.rank
            end = ox.i32(self.ends[at])
            last = int((abs(end) - 1) & (shape.length - 1))
            earlier = ox.warp.shuffle(before, last // shape.depth)
            total = self.partials[self.warp, self._padded(last)] if end else monoid.identity
            total = monoid.combine(earlier, total) if end < 0 else total
            if at == 0 and first == spared:
                head = total
            elif at < count:
                stretch.write(first + at, total)
        ox.warp.sync()
        return head

    def _padded(self, at: int) -> int:
        return at + at // self.shape.depth if self.shape.depth > 1 else at


@hand_tuned(block=THREADS, min_blocks=RESIDENT_CTAS)
def reduce_segments(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    offsets: ox.Array,
    results: Sequence[ox.Mut],
    stretches: Sequence[ox.Mut],
    weight: ox.Const[int],
    shape: ox.Const[TileShape],
) -> None:
    """Each warp walks along its share one tile at a time, and waits for no other until the end.

    In a step, it marks the elements at which segments end, runs a segmented scan over the tile, and
    gathers the segments' totals from that, so that their stores coalesce. A tile in which no
    segment ends is only reduced. One with very many empty segments takes several steps.

    Each CTA leaves its partial of `Stretch` in `stretches`, which is empty if there is one CTA.
    """
    assume_same_shape(inputs)
    ox.grid.wait_for_previous()
    stretch, tile, lane = Stretch(monoid, results), Tile(monoid, shape), ox.warp.rank
    share = _find_share(offsets, len(inputs[0]), weight)
    segment, start = share.first_segment, share.start & -shape.depth
    head, carry, has_ends = monoid.identity, monoid.identity, False
    # Tiles and steps share a loop. Addresses would be hoisted out of an inner one, and spill.
    while True:
        stop, ahead = (
            min(start + shape.length, share.stop),
            start + shape.tiles_ahead * shape.length,
        )
        if shape.tiles_ahead and ahead < share.stop:
            tile.prefetch(inputs, ahead)
        count, has_marked = tile.mark(offsets[segment:], share.end_segment - segment, start, stop)
        if count < 0:
            break
        if (
            not has_marked
        ):  # If the share's first segment is among these, `Stretch` writes it again.
            for base in range(0, count, ox.warp.size):
                if base + lane < count:
                    stretch.write(segment + base + lane, monoid.identity)
        is_done, has_ends, after = count < shape.most_segments, has_ends or has_marked, carry
        if has_marked or is_done:
            partials = tile.load(inputs, start, share)
            if has_ends:
                before, after = tile.scan(partials, carry)
                marked = count if has_marked else 0
                head = tile.gather(stretch, segment, marked, before, head, share.first_segment)
            else:
                after = monoid.combine(carry, monoid.all_reduce(partials, ox.warp.reduce))
        segment = bounded(segment + count)
        if is_done:
            if has_ends:
                tile.clear()
            carry, start, has_ends = after, bounded(start + shape.length), False
            if stop == share.stop:
                break

    first_end = ox.i64(share.first_segment if segment > share.first_segment else _NO_SEGMENT)
    _join_warps(stretch, (first_end, *head, *carry), stretches)
    # Only now, so that no other warp or launch is left to read what this one has not written.
    _check(offsets, len(inputs[0]), range(segment + lane, share.end_segment, ox.warp.size))


@hand_tuned(block=THREADS)
def join_stretches(
    monoid: Monoid, stretches: Sequence[ox.Array], results: Sequence[ox.Mut]
) -> None:
    """One CTA completes the segments that cross from one CTA of `reduce_segments` to another."""
    assume_same_shape(stretches)
    ox.grid.wait_for_previous()
    stretch, count = Stretch(monoid, results), len(stretches[0])
    each, partial = ceil_div(count, THREADS), stretch.identity
    for at in range(ox.block.rank * each, min((ox.block.rank + 1) * each, count)):
        partial = stretch.combine(partial, tuple(field[at] for field in stretches))
    _join_warps(stretch, warp_reduce(stretch, partial, ox.warp.rank, WARP_LEVELS), ())


def _join_warps(stretch: Stretch, partial: Partial, stretches: Sequence[ox.Mut]) -> None:
    """Combine the first lanes' partials, and store that, or finish if there are no `stretches`."""
    shared = SharedPartials(WARPS, stretch)
    if ox.warp.rank == 0:
        shared[ox.warp.index_in_block()] = partial
    ox.block.sync()
    if ox.block.rank == 0:
        partial = shared[0]
        for warp in range(1, WARPS):
            partial = stretch.combine(partial, shared[warp])
        segment, head, _ = stretch.split(partial)
        if stretches:
            for field, number in ox.unroll(zip(stretches, partial, strict=True)):
                field[ox.block_idx.x] = number
        elif segment != _NO_SEGMENT:
            stretch.write(segment, head)


def _check(offsets: ox.Array, length: int, unfinished: range) -> None:
    """A warp leaves segments `unfinished` only if the offsets are bad, here or in another share."""
    for segment in unfinished:
        _check_segment(offsets, length, segment)
    if ox.grid.rank < 2:
        _check_segment(offsets, length, ox.grid.rank * (len(offsets) - 2))


def _check_segment(offsets: ox.Array, length: int, segment: int) -> None:
    low, high = offsets[segment], offsets[segment + 1]
    if not 0 <= low <= high <= length:
        raise ValueError(
            f"`offsets` must not decrease, and must lie from 0 to the {length} elements of `x`,"
            f" but segment {segment} is from {low} to {high}"
        )
