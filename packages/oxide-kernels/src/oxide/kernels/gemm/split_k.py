"""Split-K: several CTAs each sum a slice of K, and their partial sums are added in a fixed order.

The partial sums meet in a cluster's shared memory (`ClusterSplitKScheduler`), or in a workspace
that a second kernel reduces (`LastWaveSplitKScheduler`, and `reduce_partials` for any kernel).
`matmul/heuristics.py` decides when to split, by the estimates of `matmul/cost_model.py`.
"""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div, unravel
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import WARP_M, EpilogueOp, apply_op, op_at, store_interior
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.schedulers import (
    MmaAccumulator,
    PersistentScheduler,
    WorkTile,
    cluster_positions,
    count_tiles,
)

_THREADS, _VECTOR = 256, 4


class ClusterSplitKScheduler(PersistentScheduler):
    """A cluster has one tile, whose partial sums it reduce-scatters through shared memory.

    Each CTA stores a slice of the columns. The others send it their partial sums for that slice by
    bulk copies, since single stores to distributed shared memory are serialised. Both ends of a
    copy are in pipeline stages, so the first of the `exchange`'s two stages has no data: it only
    tells the other CTAs that this one has finished with its stages.
    """

    def __init__(self, dtype: DType, operands: Operands, k_tiles: int) -> None:
        config = operands.config
        super().__init__(operands, max(ceil_div(k_tiles, config.split_k), 1))
        row, col, self.split = config.cluster_position()
        self.dtype, self.slices = dtype, config.n // config.stored_n
        self.ranks = tuple(config.rank_at(row, col, split) for split in range(config.split_k))
        self.consumers = ox.NamedBarrier(config.consumers * ox.warpgroup.size)
        self.exchange = ox.Pipeline(2, config.consumers, ox.warpgroup, multicast=self.ranks)
        self.is_leader = ox.block.rank == ox.warpgroup.size

    def tiles(self) -> Iterator[WorkTile]:
        position = ox.block_idx.x // ox.cluster.blocks
        yield self.work_at(position, self.split * self.k_tiles, self.k_tiles)

    def consumer_tiles(self) -> Iterator[WorkTile]:
        if self.is_leader:
            with self.exchange.produce(0):
                pass
        yield from self.tiles()
        if self.is_leader:
            self.exchange.drain()

    def stored_part(
        self, acc: MmaAccumulator, origin: tuple[int, int], stages: tuple[ox.Tiles, ...]
    ) -> tuple[MmaAccumulator, int]:
        config, cols = self.config, acc.shape[1] // self.slices
        if isinstance(acc, ox.Accumulator):
            self.mine: MmaAccumulator = ox.Accumulator(cols, acc.dtype)
        else:
            self.mine = ox.WarpAccumulator((acc.shape[0], cols), acc.dtype)
        size, others = config.m * config.stored_n, config.split_k - 1
        slots = [
            memory[at : at + size]
            for memory in [each.view(self.dtype) for each in stages]
            for at in range(0, len(memory) - size + 1, size)
        ]
        self.incoming, self.outgoing = slots[:others], slots[others:][: min(self.slices, others)]
        assert len(self.outgoing) == min(self.slices, others), "the stages cannot hold the sums"
        return self.mine, self.split % self.slices * cols

    def fixup(self, acc: MmaAccumulator, work: WorkTile, consumer: int) -> bool:
        split, threads = self.split, self.config.consumers * ox.warpgroup.size
        count, width = len(self.incoming[0]) // threads, VECTOR_BYTES // self.dtype.itemsize
        values, sums = np.empty(self.slices * count, self.dtype), np.empty(count, self.dtype)
        for number, (_, _, value) in enumerate(acc):  # From the first columns to the last.
            values[number] = value

        def vectors(slot: ox.Mut) -> ox.Mut:
            """This thread's, which lie beside those of its neighbours."""
            thread = consumer * ox.warpgroup.size + ox.warpgroup.rank
            return slot.reshape(-1, threads, width)[:, thread]

        self.consumers.sync()
        with self.exchange.consume(sync=False):
            pass
        for owner in ox.unroll(range(self.slices)):
            part = values[owner * count : (owner + 1) * count]
            if owner in (0, split):
                for i in _registers(count):
                    sums[i] = part[i]
            if owner != split:
                mine = vectors(_slot_for(self.outgoing, owner, split))
                for i in _registers(count // width):
                    ox.store_vector(mine[i], 0, [part[i * width + j] for j in range(width)])
        ox.fence_async()
        self.consumers.sync()
        if self.is_leader:
            self._send()
        with self.exchange.consume(sync=False):
            pass
        if split >= self.slices:
            return False
        for slot in ox.unroll(self.incoming):
            for i in _registers(count // width):
                for j, value in enumerate(ox.load_vector(vectors(slot)[i], 0, width)):
                    sums[i * width + j] += value
        number = -1

        def next_sum(*_: object) -> Any:
            nonlocal number
            number += 1
            return sums[number]

        self.mine.update(next_sum)
        return True

    def _send(self) -> None:
        split, slot_bytes = self.split, len(self.incoming[0]) * self.dtype.itemsize
        expected = len(self.incoming) * slot_bytes * (split < self.slices)
        self.exchange.drain()
        with self.exchange.produce(expected) as (_, barrier):
            for owner in ox.unroll(range(self.slices)):
                if owner != split:
                    there = _slot_for(self.incoming, split, owner)
                    here = _slot_for(self.outgoing, owner, split)
                    ox.tma.send_run(there, here, barrier, self.ranks[owner])


def _slot_for(slots: list[ox.Mut], other: int, holder: int) -> ox.Mut:
    """Split `holder` has a slot for each other split, in their order."""
    found = slots[0]
    for number in ox.unroll(range(1, len(slots))):
        found = slots[number] if number == other - (other > holder) else found
    return found


def _registers(count: int) -> Iterable[int]:
    """Unrolled on a GPU, which cannot index registers. A loop compiles faster for the CPU."""
    return ox.unroll(range(count)) if ox.target.is_gpu else range(count)


class LastWaveSplitKScheduler(PersistentScheduler):
    """Splits K only for the tiles of a last wave that would otherwise leave SMs idle.

    Their partial sums go to `workspace`, which is indexed by split, cluster tile and element, with
    the elements in `order`. `reduce_last_wave` must follow.
    """

    def __init__(self, workspace: ox.Mut, order: Order, operands: Operands, k_tiles: int) -> None:
        super().__init__(operands, k_tiles)
        self.workspace, self.order = workspace, order

    def tiles(self) -> Iterator[WorkTile]:
        splits, last_wave = self.workspace.shape[:2]
        unsplit = count_tiles(self.c, self.config.cluster_tile) - last_wave
        for index in cluster_positions(unsplit + splits * last_wave):
            position, k_first, k_tiles = index, 0, self.k_tiles
            if index >= unsplit:
                split, tile = divmod(index - unsplit, max(last_wave, 1))
                k_tiles = max(ceil_div(k_tiles, max(splits, 1)), 1)
                position, k_first = unsplit + tile, split * k_tiles
            yield self.work_at(position, k_first, k_tiles, index - unsplit)

    def stored_part(
        self, acc: MmaAccumulator, origin: tuple[int, int], stages: tuple[ox.Tiles, ...]
    ) -> tuple[MmaAccumulator, int]:
        below, right = self.config.cluster_offset()
        self.origin = origin[0] + below, origin[1] + right
        return acc, 0

    def fixup(self, acc: MmaAccumulator, work: WorkTile, consumer: int) -> bool:
        if work.slot < 0:
            return True
        shape, (row, col) = self.config.cluster_tile, self.origin
        (rows, cols), tile = acc.shape, self.workspace.reshape(-1, math.prod(shape))[work.slot]
        down, across = (shape[0] // rows, rows), (shape[1] // cols, cols)
        if self.order == "F":
            partial = tile.reshape(*across, *down)[col // cols, :, row // rows].T
        else:
            partial = tile.reshape(*down, *across)[row // rows, :, col // cols]
        # Nothing reads the sums of a warp whose rows lie below C.
        first = work.m + row % self.config.m
        if isinstance(acc, ox.Accumulator):
            first += ox.warpgroup.rank // ox.warp.size * WARP_M
        if first < self.c.shape[-2]:
            store_interior(partial, None, acc, 0, 0)
        return False


def last_wave_workspace(
    plan: Plan, c: rt.ArrayView, config: GemmConfig, splits: int, dtype: DType
) -> rt.ArrayView:
    wave = config.resident_clusters(plan.device.sm_count)
    last_wave = (count_tiles(c, config.cluster_tile) - 1) % wave + 1
    return plan.workspace((splits, last_wave, math.prod(config.cluster_tile)), dtype)


def reduce_last_wave(
    plan: Plan,
    workspace: rt.ArrayView,
    c: rt.ArrayView,
    op: EpilogueOp,
    config: GemmConfig,
    order: Order,
) -> None:
    splits, tiles, size = workspace.shape
    in_flight = 4 if splits <= 4 else 12
    # Lanes share a vector if a single thread would have to wait for its loads more than twice.
    lanes = 8 if splits > 2 * in_flight else 1
    launch = reduce_tiles.configure((ceil_div(size * lanes, _THREADS * _VECTOR), tiles))
    plan.launch(launch, workspace, c, op, config, order, in_flight, lanes)


@hand_tuned(block=_THREADS)
def reduce_tiles(
    workspace: ox.Array,
    c: ox.Mut,
    op: EpilogueOp,
    config: ox.Const[GemmConfig],
    order: ox.Const[Order],
    in_flight: ox.Const[int],
    lanes: ox.Const[int],
) -> None:
    """Each group of `lanes` threads adds the splits of one vector, applies `op` and stores it."""
    tile, (vector, lane) = ox.block_idx.y, divmod(ox.block_idx.x * _THREADS + ox.block.rank, lanes)
    position = count_tiles(c, config.cluster_tile) - workspace.shape[1] + tile
    batch, m, n = LastWaveSplitKScheduler.locate(position, c, config)
    matrix, (first_line, first_at) = c[(*batch, ...)], oriented(order, m, n)
    lines = matrix.T if order == "F" else matrix
    line, at = divmod(vector, oriented(order, *config.cluster_tile)[1] // _VECTOR)
    line, at = first_line + line, (first_at // _VECTOR + at) * _VECTOR
    ox.grid.wait_for_previous()
    is_inside = 0 <= line < lines.shape[0] and 0 <= at < lines.shape[1]
    if not is_inside or vector * _VECTOR > workspace.shape[2] - _VECTOR:
        return
    sums = _sum_rows(workspace[lane::lanes, tile], vector * _VECTOR, in_flight)
    if lanes > 1:
        sums = tuple(ox.warp.tile(lanes).reduce(operator.add, each) for each in sums)
        if lane:
            return

    def result(i: int) -> Any:
        return apply_op(c, op_at(op, c, batch), sums[i], *oriented(order, line, at + i))

    if at <= lines.shape[1] - _VECTOR:
        ox.store_vector(lines[line], at, [result(i) for i in range(_VECTOR)])
        return
    for i in ox.unroll(range(_VECTOR - 1)):
        if at + i < lines.shape[1]:
            lines[line, at + i] = result(i)


def _sum_rows(rows: ox.Array, start: int, in_flight: int) -> tuple[Any, ...]:
    """The vectors at `start` of all the rows, added from first to last."""
    sums = zeros = (rows.dtype.type(0),) * _VECTOR
    for first in range(0, len(rows), in_flight):
        vectors = [
            ox.load_vector(rows[first + i], start, _VECTOR) if first + i < len(rows) else zeros
            for i in range(in_flight)
        ]
        sums = tuple(sum((vector[i] for vector in vectors), sums[i]) for i in range(_VECTOR))
    return sums


@hand_tuned(block=128)
def reduce_partials(partials: ox.Array, c: ox.Mut, op: EpilogueOp) -> None:
    """`partials` has one row for each split, which holds all the elements of `c` in C order."""
    in_flight = 16
    ox.grid.wait_for_previous()
    if (position := ox.index()) < min(c.size, partials.shape[1]):
        at, splits = unravel(position, c.shape), partials[:, position]
        total = partials.dtype.type(0)
        for first in range(0, len(splits), in_flight):
            total = sum(ox.load_vector(splits, first, in_flight, fill=0), total)
        c[at] = apply_op(c, op_at(op, c, at[:-2]), total, *at[-2:])
