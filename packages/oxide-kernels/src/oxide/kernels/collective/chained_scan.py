"""The chained scan: one pass over a long sequence, on which scans and stream compaction are built.

Each tile's aggregate is published in global memory, and later tiles take their prefix from those,
so the input is read once. It differs from decoupled look-back, where a CTA walks back over its
predecessors until it finds one whose inclusive prefix is ready. How far it walks depends on timing,
and so does the rounding of a float sum. Here no prefix is ever published. The grid is persistent
and takes the tiles in waves, and every CTA combines all the aggregates of each wave in one fixed
order. So every run gives the same bits. To hide the wait for the aggregates, a tile stays in shared
memory for `LAG` steps between being reduced and scanned.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective import tile_status
from oxide.kernels.collective.block import SharedPartials
from oxide.kernels.collective.monoid import Monoid, Partial
from oxide.kernels.collective.tiles import load_vector, store_vector
from oxide.kernels.dispatch.indexing import ceil_div

SCAN_WARPS = 16
"""The warps that reduce and scan: at most 31."""
STAGES = 6
"""The tiles that a CTA has in shared memory."""
LAG = 3
"""The steps between reducing a tile and scanning it: from 1 to `STAGES - 2`."""
THREADS = (SCAN_WARPS + 1) * ox.warp.size
MAX_TILES = 2**28
"""A kernel asserts that it has fewer, so that no position can overflow."""

_PREFETCH_STEPS = 2
"""How far ahead tiles are prefetched to L2 where there is no bulk copy."""
_PUBLISHED = 1


class TileShape(NamedTuple):
    """A warp's part of a tile is `loads` stripes, and each lane has `width` elements of each."""

    loads: int
    width: int
    by_tma: bool

    @property
    def length(self) -> int:
        return SCAN_WARPS * self.loads * ox.warp.size * self.width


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
            for x, buffer in ox.unroll(zip(self.inputs, self.stage(step), strict=True)):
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

    def stage(self, step: int) -> list[ox.Mut]:
        """Each input's tile in shared memory."""
        return [buffer[step % STAGES] for buffer in self.buffers]


def chained_scan(
    monoid: Monoid,
    pipeline: Pipeline,
    statuses: ox.Mut,
    polls: int,
    reduce: Callable[[int], Partial],
    scan: Callable[[int, Partial], None],
) -> None:
    """The loop of a persistent CTA of `THREADS`. Each step has one barrier, and two roles.

    | | Before the barrier | After it |
    |---|---|---|
    | `SCAN_WARPS` warps | Wait for tile `n`, and reduce their parts | Scan and store `n - LAG` |
    | The producer warp | Collects the prefix of `n - LAG` | Publishes `n`, refills a free stage |

    The pipeline has `STAGES` stages, each with an mbarrier that TMA completes. The CTA's barrier
    shows that a stage is free again. Without TMA, the scanning warps fill the stages themselves.

    Args:
        statuses: A zeroed one for each tile.
        polls: The statuses that each lane of the producer polls. There are up to `32 * polls` CTAs.
        reduce: Takes a step, and gives the total of this warp's part of that tile.
        scan: Takes a step, and the total of all that comes before this warp's part.
    """
    ox.grid.require_resident()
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
            aggregate = reduce(reducing)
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
            scan(scanning, prefix)
        elif not scans:
            if reducing < steps:
                aggregate = total_of_warps(reducing, SCAN_WARPS)
                if lane == 0:
                    tile_status.publish(statuses[pipeline.tile(reducing)], aggregate, _PUBLISHED)
            # The barrier shows that the scanning warps have finished with the tile before this.
            if lane == 0 and scanning > 0:
                pipeline.produce(scanning - 1 + STAGES)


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
