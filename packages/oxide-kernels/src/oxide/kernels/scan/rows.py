"""The kernels that scan along memory: one long sequence, or many rows."""

import functools
from collections.abc import Sequence

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective import tile_status
from oxide.kernels.collective.block import SharedPartials, warp_scan
from oxide.kernels.collective.chained_scan import (
    MAX_TILES,
    THREADS,
    Pipeline,
    TileShape,
    chained_scan,
)
from oxide.kernels.collective.monoid import Element, Monoid, Partial, Segmented
from oxide.kernels.collective.tiles import load_vector, store_vector
from oxide.kernels.dispatch.indexing import ceil_div, count_subarrays, subarray
from oxide.kernels.dispatch.plan import hand_tuned

CLUSTER_CTAS, CLUSTER_CTA_THREADS = 8, 512
"""In `cluster_per_row_scan`."""

_FAR = 2**20
"""Beyond any tile, so that longer distances need not be told apart and the rest fit 32 bits."""
_ROW_LOADS = 4
"""The loads that a thread of `warp_per_row_scan` has in flight."""


def segmented_if(monoid: Monoid, row_length: int | None) -> Monoid:
    return monoid if row_length is None else Segmented(monoid)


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


@hand_tuned(block=THREADS, min_blocks=1)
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

    It is a `chained_scan`, and `workspace` has a zeroed status for each tile.
    """
    inner, monoid = monoid, segmented_if(monoid, row_length)
    words = tile_status.count_words(monoid)
    statuses = workspace.reshape(len(workspace) // words, words)
    assert 0 < len(statuses) < MAX_TILES
    pipeline = Pipeline(inputs, len(statuses), shape, reverse)
    heads_to_reduce, heads_to_scan = [
        None if row_length is None else RowHeads(pipeline, row_length, exclusive) for _ in range(2)
    ]

    def reduce(step: int) -> Partial:
        return _warp_aggregate(monoid, _read(pipeline, step, inner, heads_to_reduce))

    def scan(step: int, prefix: Partial) -> None:
        for n, vector in ox.unroll(enumerate(_read(pipeline, step, inner, heads_to_scan))):
            scanned, prefix = warp_scan(monoid, vector, prefix, exclusive)
            at = pipeline.start(step) + pipeline.offsets()[n]
            _store(results, at, monoid, scanned[::-1] if reverse else scanned)

    chained_scan(monoid, pipeline, statuses, polls, reduce, scan)


def _read(
    pipeline: Pipeline, step: int, monoid: Monoid, heads: RowHeads | None
) -> list[list[Partial]]:
    """This thread's vectors as partials, in the order of the scan."""
    loaded = [_load(pipeline.stage(step), at, pipeline.shape.width) for at in pipeline.offsets()]
    if (monoid.accepts_padding and not pipeline.reverse) or pipeline.is_whole(step):
        lifted = tuple(tuple(map(monoid.lift, elements)) for elements in loaded)
    else:
        left = pipeline.size - pipeline.start(step)
        pairs = zip(loaded, pipeline.offsets(), strict=True)
        lifted = tuple(_lift(monoid, elements, left - at) for elements, at in pairs)
    vectors = [list(vector[::-1] if pipeline.reverse else vector) for vector in lifted]
    return vectors if heads is None else heads.flag(monoid, vectors)


def _warp_aggregate(monoid: Monoid, vectors: Sequence[Sequence[Partial]]) -> Partial:
    """The total of every lane's first vector, then of every lane's second, and so on."""
    totals = [monoid.normalise(functools.reduce(monoid.extend, vector)) for vector in vectors]
    if monoid.is_commutative:
        return monoid.all_reduce(totals, ox.warp.reduce)

    def combine_each(earlier: Sequence[Partial], later: Sequence[Partial]) -> tuple[Partial, ...]:
        return tuple(map(monoid.combine, earlier, later))

    # The stripes are reduced side by side, so that their shuffles overlap.
    return monoid.all_reduce(ox.warp.reduce(combine_each, tuple(totals)))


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


@hand_tuned(block=CLUSTER_CTA_THREADS, cluster=CLUSTER_CTAS, min_blocks=1)
def cluster_per_row_scan(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    results: Sequence[ox.Mut],
    exclusive: ox.Const[bool],
    width: ox.Const[int],
    loads: ox.Const[int],
) -> None:
    """Scans the last axis. Each cluster holds a whole row in its registers, and needs no workspace.

    Each warp has up to `loads` consecutive stripes. The warps' totals go through shared memory, and
    then the CTAs' totals through distributed shared memory.
    """
    warps, warp, lane = ox.block.size // ox.warp.size, ox.warp.index_in_block(), ox.warp.rank
    of_warps, of_ctas = SharedPartials(warps, monoid), SharedPartials(CLUSTER_CTAS, monoid)
    ox.grid.wait_for_previous()
    row, leading, stripe = ox.block_idx.x // CLUSTER_CTAS, inputs[0].ndim - 1, ox.warp.size * width
    sources = tuple(subarray(x, row, leading) for x in inputs)
    targets = tuple(subarray(out, row, leading) for out in results)
    length, cta = len(sources[0]), ox.cluster.block_rank
    stripes = min(ceil_div(length, CLUSTER_CTAS * warps * stripe), loads)
    first = (cta * warps + warp) * stripes * stripe + lane * width
    # The stripes that this warp does not have repeat its last, so that no load needs a branch.
    starts = [first + max(min(n, stripes - 1), 0) * stripe for n in range(loads)]
    loaded = [_load(sources, start, width) for start in starts]
    ox.cluster.arrive()
    counts = [length - start if n < stripes else 0 for n, start in enumerate(starts)]
    vectors = [_lift(monoid, *each) for each in zip(loaded, counts, strict=True)]

    def total(shared: SharedPartials, count: int) -> Partial:
        return monoid.all_reduce(
            [shared[lane] if lane < count else monoid.identity], ox.warp.reduce
        )

    aggregate = _warp_aggregate(monoid, vectors)
    if lane == 0:
        of_warps[warp] = aggregate
    ox.block.sync()
    ox.cluster.wait()  # Every CTA has started.
    earlier_warps = total(of_warps, warp)
    if warp == warps - 1 and lane < CLUSTER_CTAS:
        for array, field in ox.unroll(
            zip(of_ctas.arrays, monoid.combine(earlier_warps, aggregate), strict=True)
        ):
            ox.cluster.remote(array, lane)[cta] = field
    ox.cluster.sync()
    prefix = monoid.combine(total(of_ctas, cta), earlier_warps)
    for n, vector in ox.unroll(enumerate(vectors)):
        if n < stripes:
            scanned, prefix = warp_scan(monoid, vector, prefix, exclusive)
            _store(targets, starts[n], monoid, scanned)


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
