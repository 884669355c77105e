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
from oxide.kernels.gemm.epilogues import EpilogueOp, apply_op, op_at, store_interior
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

    Each CTA leaves in its drained pipeline stages the slices of columns that the others store. It
    then adds their partial sums to its own slice, and runs the epilogue on that.
    """

    def __init__(self, dtype: DType, operands: Operands, k_tiles: int) -> None:
        config = operands.config
        super().__init__(operands, max(ceil_div(k_tiles, config.split_k), 1))
        self.dtype, self.split = dtype, config.cluster_position()[2]
        self.slices = config.n // config.stored_n
        self.drained = ox.NamedBarrier(config.consumers * ox.warpgroup.size)
        self.written = ox.MBarriers(config.consumers, config.split_k - 1)

    def tiles(self) -> Iterator[WorkTile]:
        position = ox.block_idx.x // ox.cluster.blocks
        yield self.work_at(position, self.split * self.k_tiles, self.k_tiles)

    def stored_part(self, acc: MmaAccumulator, *stages: ox.Tiles) -> tuple[MmaAccumulator, int]:
        rows, cols = acc.shape[0], acc.shape[1] // self.slices
        if isinstance(acc, ox.Accumulator):
            self.mine: MmaAccumulator = ox.Accumulator(cols, acc.dtype)
        else:
            self.mine = ox.WarpAccumulator((rows, cols), acc.dtype)
        self.memories = [each.view(self.dtype) for each in stages]
        return self.mine, self.split % self.slices * cols

    def fixup(self, acc: MmaAccumulator, work: WorkTile, consumer: int) -> bool:
        config, (row, col, split) = self.config, self.config.cluster_position()
        threads, rank = config.consumers * ox.warpgroup.size, ox.warpgroup.rank
        count, width = config.m * config.stored_n // threads, VECTOR_BYTES // self.dtype.itemsize
        # Each thread has its own vectors, which lie beside those of its neighbours.
        size, thread = count * threads, consumer * ox.warpgroup.size + rank
        slots = [
            memory[at : at + size].reshape(-1, threads, width)[:, thread]
            for memory in self.memories
            for at in range(0, len(memory) - size + 1, size)
        ]
        values = np.empty(self.slices * count, self.dtype)
        sums = np.empty(count, self.dtype)
        for number, (_, _, value) in enumerate(acc):  # From the first columns to the last.
            values[number] = value

        self.drained.sync()
        slot = slots[0]
        for number in ox.unroll(range(self.slices)):
            part = values[number * count : (number + 1) * count]
            if number == split:
                slot = slots[number]
            if number in (0, split):
                for i in _registers(count):
                    sums[i] = part[i]
            if number != split:
                for i in _registers(count // width):
                    vector = [part[i * width + j] for j in range(width)]
                    ox.store_vector(slots[number][i], 0, vector)
        ox.warpgroup.sync()
        if rank < self.slices and rank != split:
            self.written[consumer].arrive(block=config.rank_at(row, col, rank))
        if split >= self.slices:
            return False

        self.written[consumer].wait(0)
        for other in ox.unroll(range(1, config.split_k)):
            theirs = ox.cluster.remote(slot, config.rank_at(row, col, split + other))
            for i in _registers(count // width):
                for j, value in enumerate(ox.load_vector(theirs[i], 0, width)):
                    sums[i * width + j] += value
        self.number = -1

        def next_sum(*_: object) -> Any:
            self.number += 1
            return sums[self.number]

        self.mine.update(next_sum)
        return True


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

    def fixup(self, acc: MmaAccumulator, work: WorkTile, consumer: int) -> bool:
        if work.slot < 0:
            return True
        config = self.config
        tile = self.workspace.reshape(-1, math.prod(config.cluster_tile))[work.slot]
        (row, col, _), rows = config.cluster_position(), acc.shape[0]
        down, across = (config.multicast * config.consumers, rows), (config.multicast_a, config.n)
        consumer += row * config.consumers
        if self.order == "F":
            partial = tile.reshape(*across, *down)[col, :, consumer].T
        else:
            partial = tile.reshape(*down, *across)[consumer, :, col]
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
