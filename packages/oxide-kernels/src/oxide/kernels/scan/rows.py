"""The kernels that scan along memory: one long sequence, or many rows.

`single_pass_scan` is a chained scan: each tile's aggregate is published in global memory, and later
tiles take their prefix from those, so the input is read once. It differs from decoupled look-back,
where a CTA walks back over its predecessors until it finds one whose inclusive prefix is ready.
How far it walks depends on timing, and so does the rounding of a float sum. Here no prefix is ever
published. The grid is persistent and takes the tiles in waves, and every CTA combines all the
aggregates of each wave in one fixed order. So every run gives the same bits. To hide the wait for
the aggregates, a tile stays in shared memory for `LAG` steps between being reduced and scanned.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective import tile_status
from oxide.kernels.collective.block import SharedPartials, warp_scan
from oxide.kernels.collective.monoid import Element, Monoid, Partial
from oxide.kernels.collective.tiles import Number, load_vector, store_vector
from oxide.kernels.dispatch.indexing import ceil_div, count_subarrays, subarray
from oxide.kernels.dispatch.plan import hand_tuned

SCAN_WARPS = 16
"""The warps of `single_pass_scan` that reduce and scan: at most 31."""
STAGES = 6
"""The tiles that a CTA has in shared memory."""
LAG = 3
"""The steps between reducing a tile and scanning it: from 1 to `STAGES - 2`."""

_PREFETCH_STEPS = 2
"""How far ahead tiles are prefetched to L2 where there is no bulk copy."""
_PUBLISHED = 1
_FAR = 2**20
"""Beyond any tile, so that longer distances need not be told apart and the rest fit 32 bits."""
_ROW_LOADS = 4
"""The loads that a thread of `warp_per_row_scan` has in flight."""


class TileShape(NamedTuple):
    """A warp's part of a tile is `loads` stripes, and each lane has `width` elements of each."""

    loads: int
    width: int
    by_tma: bool

    @property
    def length(self) -> int:
        return SCAN_WARPS * self.loads * ox.warp.size * self.width


@dataclass(frozen=True)
class Segmented(Monoid):
    """Another monoid's partials with a head flag, which discards all that came before."""

    inner: Monoid

    @property
    def identity(self) -> Partial:
        return (*self.inner.identity, np.False_)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        fields = later[:-1] if later[-1] else self.inner.combine(earlier[:-1], later[:-1])
        return (*fields, earlier[-1] | later[-1])

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        return self.inner.finish(partial[:-1])


def segmented_if(monoid: Monoid, row_length: int | None) -> Monoid:
    return monoid if row_length is None else Segmented(monoid)


class Pipeline:
    """A CTA's tiles on their way through the `STAGES` buffers of shared memory.

    Step `n` has the CTA's `n`th tile. In reverse, tiles and vectors count from the far end.
    """

    def __init__(
        self, inputs: Sequence[ox.Array], tiles: int, shape: TileShape, reverse: bool
    ) -> None:
        self.inputs, self.tiles, self.shape, self.reverse = inputs, tiles, shape, reverse
        self.size, self.length = inputs[0].size, shape.length
        self.buffers = [ox.shared((STAGES, self.length), x.dtype) for x in inputs]
        self.full = ox.MBarriers(STAGES) if shape.by_tma else None

    def tile(self, step: int) -> int:
        return step * ox.grid_dim.x + ox.block_idx.x

    def start(self, step: int) -> int:
        """Where the tile lies in the arrays. Even in reverse, the short tile is at their end."""
        return (self.tiles - 1 - self.tile(step) if self.reverse else self.tile(step)) * self.length

    def is_whole(self, step: int) -> bool:
        return 0 <= self.start(step) <= self.size - self.length

    def positions(self) -> list[int]:
        """Where this thread's vectors come in a tile, in the order of the scan."""
        loads, width = self.shape.loads, self.shape.width
        first = (ox.warp.index_in_block() * loads * ox.warp.size + ox.warp.rank) * width
        return [first + n * ox.warp.size * width for n in range(loads)]

    def offsets(self) -> list[int]:
        """Where they lie in the tile's memory."""
        last = self.length - self.shape.width
        return [last - at if self.reverse else at for at in self.positions()]

    def produce(self, step: int) -> None:
        """Start the bulk copies into a free stage, if TMA can do so. One thread calls this."""
        if self.full is None:
            return
        start, barrier = self.start(step), self.full[step % STAGES]
        if self.is_whole(step):
            barrier.arrive(expect_bytes=self.length * sum(x.itemsize for x in self.inputs))
            for x, buffer in ox.unroll(zip(self.inputs, self._stage(step), strict=True)):
                ox.tma.load_run(buffer, x[start : start + self.length], barrier)
        elif self.reverse and self.tile(step) == 0:
            barrier.arrive()  # The short tile comes first, and later ones count on its phase.

    def acquire(self, step: int) -> None:
        """Wait for the bulk copies, or where there are none, copy this thread's own vectors."""
        stage, width = step % STAGES, self.shape.width
        if self.full is not None and (self.reverse or self.is_whole(step)):
            self.full[stage].wait(step // STAGES)
            if self.is_whole(step):
                return
        for x, buffer in ox.unroll(zip(self.inputs, self.buffers, strict=True)):
            loaded = [load_vector(x, self.start(step) + at, width, True) for at in self.offsets()]
            for at, vector in ox.unroll(zip(self.offsets(), loaded, strict=True)):
                if self.full is None and x.ndim == 1:
                    ox.prefetch(x, self.start(step + _PREFETCH_STEPS) + at)
                store_vector(buffer[stage], at, vector)
        if self.full is not None:  # In reverse, bulk copies follow into this stage.
            ox.fence_async()

    def read(self, step: int, monoid: Monoid, heads: "RowHeads | None") -> list[list[Partial]]:
        """This thread's vectors as partials, in the order of the scan."""
        loaded = [_load(self._stage(step), at, self.shape.width) for at in self.offsets()]
        if (monoid.accepts_padding and not self.reverse) or self.is_whole(step):
            lifted = tuple(tuple(map(monoid.lift, elements)) for elements in loaded)
        else:
            left = self.size - self.start(step)
            pairs = zip(loaded, self.offsets(), strict=True)
            lifted = tuple(_lift(monoid, elements, left - at) for elements, at in pairs)
        vectors = [list(vector[::-1] if self.reverse else vector) for vector in lifted]
        return vectors if heads is None else heads.flag(monoid, vectors)

    def _stage(self, step: int) -> list[ox.Mut]:
        return [buffer[step % STAGES] for buffer in self.buffers]


class RowHeads:
    """Finds where rows of `length` start in each of a CTA's tiles in turn, with no division.

    A row is at least as long as a vector. An inclusive scan flags a row's first element. An
    exclusive one flags the last and replaces it by the identity, since it is in no result.
    """

    def __init__(self, pipeline: Pipeline, length: int, exclusive: bool) -> None:
        self.length, self.exclusive, tile = ox.i64(length), exclusive, pipeline.length
        padding = pipeline.tiles * tile - pipeline.size if pipeline.reverse else 0
        # From the next tile's start to its first flag. An i64, unlike an int, has no check.
        self.distance = ox.i64((padding - int(exclusive) - pipeline.tile(0) * tile) % length)
        self.drift = ox.i64(ox.grid_dim.x * tile % length)
        self.period = ox.i32(min(length, _FAR))
        self.phases = [ox.i32(at) % self.period for at in pipeline.positions()]

    def flag(self, monoid: Monoid, vectors: list[list[Partial]]) -> list[list[Partial]]:
        """This thread's vectors of the CTA's next tile, as partials of `Segmented(monoid)`."""
        flagged = []
        for vector, phase in ox.unroll(zip(vectors, self.phases, strict=True)):
            head = ox.i32(min(self.distance, ox.i64(_FAR))) - phase
            head += self.period if head < 0 else ox.i32(0)
            flagged.append([self._flagged(monoid, p, k == head) for k, p in enumerate(vector)])
        self.distance -= self.drift
        self.distance += self.length if self.distance < 0 else ox.i64(0)
        return flagged

    def _flagged(self, monoid: Monoid, partial: Partial, is_head: bool) -> Partial:
        return (*(monoid.identity if self.exclusive and is_head else partial), np.bool_(is_head))


@hand_tuned(block=(SCAN_WARPS + 1) * ox.warp.size, min_blocks=1)
def single_pass_scan(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    results: Sequence[ox.Mut],
    row_length: int | None,
    workspace: ox.Mut[ox.i64],
    exclusive: ox.Const[bool],
    reverse: ox.Const[bool],
    shape: ox.Const[TileShape],
    polls: ox.Const[int],
) -> None:
    """Scans in C order, as a segmented scan that restarts every `row_length` elements.

    One CTA stays on each SM. Each step of its loop has one barrier, and two roles:

    | | Before the barrier | After it |
    |---|---|---|
    | `SCAN_WARPS` warps | Wait for tile `n`, and reduce their parts | Scan and store `n - LAG` |
    | The producer warp | Collects the prefix of `n - LAG` | Publishes `n`, refills a free stage |

    The pipeline has `STAGES` stages, each with an mbarrier that TMA completes. The CTA's barrier
    shows that a stage is free again. Without TMA, the scanning warps fill the stages themselves.

    `workspace` has a zeroed status for each tile. Each lane of the producer warp polls `polls` of
    them, so there are at most `32 * polls` CTAs.
    """
    ox.grid.require_resident()
    inner, monoid = monoid, segmented_if(monoid, row_length)
    words = tile_status.count_words(monoid)
    statuses = workspace.reshape(len(workspace) // words, words)
    assert 0 < len(statuses) < 2**28  # So that no position can overflow.
    pipeline = Pipeline(inputs, len(statuses), shape, reverse)
    heads_to_reduce, heads_to_scan = [
        None if row_length is None else RowHeads(pipeline, row_length, exclusive) for _ in range(2)
    ]
    warp_aggregates = SharedPartials((STAGES, SCAN_WARPS), monoid)
    tile_prefixes = SharedPartials(2, monoid)
    warp, lane = ox.warp.index_in_block(), ox.warp.rank
    scans, steps = warp < SCAN_WARPS, ceil_div(len(statuses) - ox.block_idx.x, ox.grid_dim.x)

    def total_of_warps(step: int, count: int) -> Partial:
        aggregate = warp_aggregates[step % STAGES, lane] if lane < count else monoid.identity
        return monoid.all_reduce([aggregate], ox.warp.reduce)

    if not scans and lane == 0:
        for step in range(STAGES):
            pipeline.produce(step)
    earlier_waves = monoid.identity
    for reducing in range(steps + LAG):
        scanning = reducing - LAG
        if scans and reducing < steps:
            pipeline.acquire(reducing)
            aggregate = _warp_aggregate(monoid, pipeline.read(reducing, inner, heads_to_reduce))
            if lane == 0:
                warp_aggregates[reducing % STAGES, warp] = aggregate
        elif not scans and scanning >= 0:
            before, whole = _wave_aggregates(monoid, statuses, scanning, polls)
            if lane == 0:
                tile_prefixes[scanning % 2] = monoid.combine(earlier_waves, before)
            earlier_waves = monoid.combine(earlier_waves, whole)
        ox.block.sync()
        if scans and scanning >= 0:
            prefix = monoid.combine(tile_prefixes[scanning % 2], total_of_warps(scanning, warp))
            for n, vector in ox.unroll(enumerate(pipeline.read(scanning, inner, heads_to_scan))):
                scanned, prefix = warp_scan(monoid, vector, prefix, exclusive)
                at = pipeline.start(scanning) + pipeline.offsets()[n]
                _store(results, at, monoid, scanned[::-1] if reverse else scanned)
        elif not scans:
            if reducing < steps:
                aggregate = total_of_warps(reducing, SCAN_WARPS)
                if lane == 0:
                    tile_status.publish(statuses[pipeline.tile(reducing)], aggregate, _PUBLISHED)
            # The barrier shows that the scanning warps have finished with the tile before this.
            if lane == 0 and scanning > 0:
                pipeline.produce(scanning - 1 + STAGES)


def _warp_aggregate(monoid: Monoid, vectors: Sequence[Sequence[Partial]]) -> Partial:
    """The total of every lane's first vector, then of every lane's second, and so on."""
    totals = [monoid.normalise(functools.reduce(monoid.extend, vector)) for vector in vectors]
    if monoid.is_commutative:
        return monoid.all_reduce(totals, ox.warp.reduce)

    def combine_each(earlier: Sequence[Partial], later: Sequence[Partial]) -> tuple[Partial, ...]:
        return tuple(map(monoid.combine, earlier, later))

    # The stripes are reduced side by side, so that their shuffles overlap.
    return monoid.all_reduce(ox.warp.reduce(combine_each, tuple(totals)))


def _wave_aggregates(
    monoid: Monoid, statuses: ox.Mut, wave: int, polls: int
) -> tuple[Partial, Partial]:
    """The total of a wave's tiles before this CTA's, and that of all. One warp calls this."""
    lane, first = ox.warp.rank, wave * ox.grid_dim.x
    # The loads coalesce only if the order is free. Otherwise each lane takes consecutive CTAs.
    ctas = [
        lane + ox.warp.size * k if monoid.is_commutative else lane * polls + k for k in range(polls)
    ]
    last = min(first + ox.grid_dim.x, len(statuses)) - 1
    polled = [statuses[min(first + cta, last)] for cta in ctas]
    found = tile_status.wait_for(polled, monoid, _PUBLISHED, vote=ox.warp.all)
    aggregates = list(zip(ctas, found, strict=True))
    before = [each if cta < ox.block_idx.x else monoid.identity for cta, each in aggregates]
    whole = [each if first + cta <= last else monoid.identity for cta, each in aggregates]
    return monoid.all_reduce(before, ox.warp.reduce), monoid.all_reduce(whole, ox.warp.reduce)


@hand_tuned(block=256)
def warp_per_row_scan(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    results: Sequence[ox.Mut],
    exclusive: ox.Const[bool],
    width: ox.Const[int],
) -> None:
    """Scans the last axis. Each warp walks one row, and waits for no other warp.

    It loads a few stripes at once, in each of which a lane has a vector of `width`, and scans them
    one after another by shuffles, with the prefix in registers.
    """
    row, leading, stripe = ox.warp.index(), inputs[0].ndim - 1, ox.warp.size * width
    if row >= count_subarrays(inputs[0], leading):
        return
    sources = tuple(subarray(x, row, leading) for x in inputs)
    targets = tuple(subarray(out, row, leading) for out in results)
    length, prefix = len(sources[0]), monoid.identity
    for first in range(0, length, _ROW_LOADS * stripe):
        starts = [first + n * stripe + ox.warp.rank * width for n in range(_ROW_LOADS)]
        loaded = [_load(sources, start, width) for start in starts]
        for n, start in ox.unroll(enumerate(starts)):
            if first + n * stripe < length:
                vector = _lift(monoid, loaded[n], length - start)
                scanned, prefix = warp_scan(monoid, vector, prefix, exclusive)
                _store(targets, start, monoid, scanned)


def _load(arrays: Sequence[ox.Array], start: int, width: int) -> list[Element]:
    return list(zip(*[load_vector(x, start, width, masked=True) for x in arrays], strict=True))


def _lift(monoid: Monoid, elements: Sequence[Element], count: int) -> tuple[Partial, ...]:
    """The partials of the first `count` elements, and the identity in place of the rest."""
    return tuple(monoid.lift(e) if k < count else monoid.identity for k, e in enumerate(elements))


def _store(
    results: Sequence[ox.Mut], start: int, monoid: Monoid, partials: Sequence[Partial]
) -> None:
    finished = [*map(monoid.finish, partials)]
    for field, out in ox.unroll(enumerate(results)):
        store_vector(out, start, [numbers[field] for numbers in finished], masked=True)
