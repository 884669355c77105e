"""Stream compaction in one pass, and the sample that predicts the length of its result."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective import tile_status
from oxide.kernels.collective.chained_scan import (
    LAG,
    MAX_TILES,
    SCAN_WARPS,
    THREADS,
    Pipeline,
    TileShape,
    chained_scan,
)
from oxide.kernels.collective.monoid import Partial, Total
from oxide.kernels.collective.ordering import precedes
from oxide.kernels.collective.tiles import Number, Vector, load_vector
from oxide.kernels.dispatch.indexing import FastUnravel
from oxide.kernels.dispatch.plan import hand_tuned

SAMPLE_THREADS = 1024
MAX_FLAGS = 32
"""The elements that a thread may have in a tile: one for each bit of a word."""
FLAG_STAGES = LAG + 1


class Criterion:
    """Which elements are kept, and what is written for each. By default that is the element."""

    def keeps(self, x: ox.Array, start: int, vector: Vector, k: int) -> bool:
        """Whether to keep `vector[k]`. The vector lies at position `start` of `x`, in C order."""
        raise NotImplementedError

    def results(self, element: Number, position: int) -> Sequence[Number]:
        """A number for each output, of which there may be fewer."""
        return (element,)


@dataclass(frozen=True)
class Passing(Criterion):
    predicate: Callable[[Number], object]

    def keeps(self, x: ox.Array, start: int, vector: Vector, k: int) -> bool:
        return bool(self.predicate(vector[k]))


@dataclass(frozen=True)
class Nonzero(Criterion):
    """Gives an index along each axis."""

    positions: FastUnravel

    def keeps(self, x: ox.Array, start: int, vector: Vector, k: int) -> bool:
        return bool(vector[k])

    def results(self, element: Number, position: int) -> Sequence[Number]:
        return self.positions.indices(position)


@dataclass(frozen=True)
class RunHeads(Criterion):
    """The first of each run of ties in a sorted array, and its position."""

    def keeps(self, x: ox.Array, start: int, vector: Vector, k: int) -> bool:
        if k:
            return precedes(vector[k - 1], vector[k])
        return start == 0 or precedes(x[start - 1], vector[0])

    def results(self, element: Number, position: int) -> Sequence[Number]:
        return element, position


@hand_tuned(block=SAMPLE_THREADS)
def sample(criterion: Criterion, x: ox.Array, hits: ox.Mut[ox.i32]) -> None:
    """Each CTA counts the kept among its samples, of which each thread takes one.

    They are stratified: one lies in each of as many equal parts of `x`, at a hashed offset, so
    that neither sorted nor periodic data misleads.
    """
    stratum, strata = ox.u64(ox.index()), ox.u64(len(hits) * SAMPLE_THREADS)
    mixed = (stratum + ox.u64(1)) * ox.u64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> ox.u64(32)) * ox.u64(0xD6E8FEB86659FD93)
    size = ox.u64(x.size)
    position = int((stratum * size + ox.mulhi(mixed, size)) // strata)
    is_kept = criterion.keeps(x, position, load_vector(x, position, 1), 0)
    total = ox.block.reduce(operator.add, ox.i32(is_kept))
    if ox.block.rank == 0:
        hits[ox.block_idx.x] = total


class _Compactor:
    """A scanning warp's work on its part of each tile, which is consecutive elements.

    `count` tests each element once, and keeps the answers as bits. `write` lists the offsets of
    the kept ones in shared memory, so that consecutive lanes then write consecutive results.
    """

    def __init__(self, criterion: Criterion, pipeline: Pipeline, stores: int) -> None:
        self.criterion, self.pipeline, self.stores = criterion, pipeline, stores
        self.flags = ox.shared((FLAG_STAGES, SCAN_WARPS * ox.warp.size), ox.u32)
        self.offsets = ox.shared((SCAN_WARPS, pipeline.length // SCAN_WARPS), ox.u16)
        self.written = ox.i64(0)
        """The results before this warp's latest part."""

    def count(self, step: int) -> Partial:
        flags = self._test_whole(step) if self.pipeline.is_whole(step) else self._test_last(step)
        self.flags[step % FLAG_STAGES, ox.block.rank] = flags
        return (ox.warp.reduce(operator.add, ox.u32(ox.popcount(flags))),)

    def _test_whole(self, step: int) -> ox.u32:
        pipeline, width = self.pipeline, self.pipeline.shape.width
        (x,), (tile,), flags = pipeline.inputs, pipeline.stage(step), ox.u32(0)
        vectors = [load_vector(tile, at, width) for at in pipeline.offsets()]
        for n, at in ox.unroll(enumerate(pipeline.offsets())):
            for k in ox.unroll(range(width)):
                is_kept = self.criterion.keeps(x, pipeline.start(step) + at, vectors[n], k)
                flags |= ox.u32(is_kept) << n * width + k
        return flags

    def _test_last(self, step: int) -> ox.u32:
        """A user's predicate must not see the short tile's padding, on which it might raise."""
        pipeline, width = self.pipeline, self.pipeline.shape.width
        (x,), (tile,), flags = pipeline.inputs, pipeline.stage(step), ox.u32(0)
        for bit in range(pipeline.shape.loads * width):
            at = pipeline.offsets()[0] + bit // width * ox.warp.size * width + bit % width
            if (position := pipeline.start(step) + at) >= pipeline.size:
                break
            flags |= ox.u32(self.criterion.keeps(x, position, [tile[at]], 0)) << ox.u32(bit)
        return flags

    def write(self, step: int, prefix: ox.u32, outputs: Sequence[ox.Mut]) -> ox.i64:
        """Write what fits of this part's results, and give the number up to its end.

        `prefix` is the number before it, modulo 2**32, and grows by far less in one step.
        """
        self.written += ox.i64(prefix - ox.u32(self.written))
        offsets = self.offsets[ox.warp.index_in_block()]
        count = self._list(self.flags[step % FLAG_STAGES, ox.block.rank], offsets)
        ox.warp.sync()
        first = min(int(ox.u64(self.written) & ox.u64(2**62 - 1)), len(outputs[0]))
        runs = [out[first : first + int(count)] for out in outputs]
        if len(runs[0]):
            self._store(step, offsets, runs)
        return self.written + ox.i64(count)

    def _list(self, flags: ox.u32, offsets: ox.Mut) -> ox.u32:
        """Put the kept elements' offsets in order, and give their number."""
        loads, width = self.pipeline.shape.loads, self.pipeline.shape.width
        # Each stripe's count has a field of one word, so that one scan serves them all.
        bits = (ox.warp.size * width).bit_length()
        word = ox.u32 if loads * bits <= MAX_FLAGS else ox.u64
        ones, field = ox.u32((1 << width) - 1), ox.u32((1 << bits) - 1)
        counts = [word(ox.popcount(flags & ones << n * width)) << n * bits for n in range(loads)]
        own = functools.reduce(operator.or_, counts)
        through = ox.warp.scan(operator.add, own)
        totals, earlier = ox.warp.broadcast(through, ox.warp.size - 1), through - own
        count, last = ox.u32(0), ox.u32(len(offsets) - width)
        for n, at in ox.unroll(enumerate(self.pipeline.offsets())):
            # The bound always holds, and spares a check for each element.
            slot = min(count + (ox.u32(earlier >> n * bits) & field), last)
            for k in ox.unroll(range(width)):
                if flags & ox.u32(1 << n * width + k):
                    offsets[slot] = ox.u16(at + k)
                    slot += ox.u32(1)
            count += ox.u32(totals >> n * bits) & field
        return count

    def _store(self, step: int, offsets: ox.Mut, runs: Sequence[ox.Mut]) -> None:
        (tile,), start = self.pipeline.stage(step), self.pipeline.start(step)
        count = min(len(runs[0]), len(offsets))
        # Each store of the warp starts at a multiple of 32 results, so it writes whole sectors.
        skew = int(self.written & ox.warp.size - 1)
        for first in range(0, count + skew, self.stores * ox.warp.size):
            lane = ox.u32(first + ox.warp.rank) - ox.u32(skew)
            slots = [lane + ox.u32(n * ox.warp.size) for n in range(self.stores)]
            # Every lane loads something, so that no branch comes between the loads.
            last = min(ox.u32(count) - ox.u32(1), ox.u32(len(offsets) - 1))
            found = [min(int(offsets[min(slot, last)]), len(tile) - 1) for slot in slots]
            results = [self.criterion.results(tile[at], start + at) for at in found]
            ox.warp.sync()  # Or the compiler moves each load into its store's branch.
            for slot, numbers in ox.unroll(zip(slots, results, strict=True)):
                for run, number in ox.unroll(zip(runs, numbers, strict=False)):
                    if slot < ox.u32(len(run)):
                        run[slot] = number


@hand_tuned(block=THREADS, min_blocks=1)
def compact(
    criterion: Criterion,
    x: ox.Array,
    outputs: Sequence[ox.Mut],
    count: ox.Mut[ox.i64],
    statuses: ox.Mut[ox.i64],
    shape: ox.Const[TileShape],
    polls: ox.Const[int],
    stores: ox.Const[int],
) -> None:
    """Writes the results of the kept elements in order, as far as they fit, and counts them all.

    It is a `chained_scan` of the counts. `statuses` has a row of one word for each tile, and each
    lane has `stores` results in flight.
    """
    assert 0 < len(statuses) < MAX_TILES
    tile_status.clear(statuses)
    pipeline = Pipeline([x], len(statuses), shape, False)
    compactor = _Compactor(criterion, pipeline, stores)

    def write(step: int, prefix: Partial) -> None:
        total = compactor.write(step, prefix[0], outputs)
        is_last_thread = ox.block.rank == SCAN_WARPS * ox.warp.size - 1
        if is_last_thread and pipeline.tile(step) == len(statuses) - 1:
            count[()] = total

    counts = Total(operator.add, np.dtype(ox.u32), (ox.u32(0),))
    chained_scan(counts, pipeline, statuses, polls, compactor.count, write)
