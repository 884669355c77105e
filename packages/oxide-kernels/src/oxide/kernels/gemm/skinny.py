"""The GEMM for products that are bound by memory: tall and skinny, small, or in batches.

It takes any alignment with no copy, since its tiles move as `ox.UnalignedTiles` and are read one
element at a time. A tile's lengths and orders are run-time values, so they fit the product
exactly, and one compiled kernel serves many shapes.

A *line* is a row or a column, whichever is contiguous. The kernel gets each array with its lines
along the second last axis, and with at least one batch axis before that.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import FastUnravel32
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.epilogues import EpilogueOp, apply_op, op_at
from oxide.kernels.gemm.layouts import Order, oriented, wrapped
from oxide.kernels.gemm.micro_tiles import (
    Matrices,
    MicroTile,
    Task,
    ThreadProduct,
    WarpProduct,
    Words,
)

THREADS = 128
"""The consumers, which are the first of a CTA's threads."""


class Staging(NamedTuple):
    """Where the tiles of A, B or C lie in shared memory."""

    order: Order
    offset: ox.u32
    shape: Words
    strides: Words


class Tiling(NamedTuple):
    """How a product is divided among CTAs, and a tile among a CTA's workers."""

    tile: Words
    """Its matrices, M, N and K."""
    k_tiles: ox.u32
    """In each split of K."""
    tiles: FastUnravel32
    """A tile's number as its split, its outer batch axes, and its place along C's last three."""
    tasks: FastUnravel32
    """A task's number as a `Task`."""
    k_slices: ox.u32
    """With more than one of those, or more than one K tile, no worker has a second task."""

    @property
    def counts(self) -> Task:
        return Task(self.k_slices, *(each.value for each in self.tasks.inner))


class _Staged:
    """The tiles of one array."""

    def __init__(self, array: ox.Array, staging: Staging, count: int, threads: range) -> None:
        self.order, offset, shape, strides = staging
        memory = ox.dynamic_shared(ox.u8)
        self.tiles = ox.UnalignedTiles(
            memory, offset, ox.u32(count), array, shape, strides, threads
        )
        self.last = [wrapped(length) - 1 for length in array.shape[:-2]]

    def corner(self, batch: Words, row: ox.u32, col: ox.u32) -> Words:
        line, along = oriented(self.order, row, col)
        return *map(min, batch, self.last), line, along

    def view(self, number: ox.u32, batch: Words, row: ox.u32, col: ox.u32) -> Matrices:
        return Matrices(self.tiles.view(number, self.corner(batch, row, col)), self.order)


class _Work(NamedTuple):
    """A tile of C: its split, its first matrix, its origin, and where that split starts in K."""

    split: ox.u32
    batch: Words
    m: ox.u32
    n: ox.u32
    k: ox.u32


def _work_tiles(tiling: Tiling, order: Order) -> Iterator[_Work]:
    """A grid-stride loop, which goes along the lines of C first."""
    position = ox.u32(ox.block_idx.x)
    while position < tiling.tiles.size:
        split, *outer, group, line, along = tiling.tiles.indices(position)
        numbers = group, *oriented(order, line, along), split * tiling.k_tiles
        first, m, n, k = map(operator.mul, numbers, tiling.tile)
        yield _Work(split, (*outer, first), m, n, k)
        position += ox.u32(ox.grid_dim.x)


class _Handover:
    """A pipeline of one stage, for a chip with no mbarriers and no asynchronous copies."""

    def __init__(self) -> None:
        self.full, self.free = ox.NamedBarrier(ox.block.size), ox.NamedBarrier(ox.block.size)

    @contextlib.contextmanager
    def produce(self) -> Iterator[tuple[int, None]]:
        self.free.sync()
        yield 0, None
        self.full.arrive()

    @contextlib.contextmanager
    def consume(self, sync: bool) -> Iterator[int]:
        self.free.arrive()
        self.full.sync()
        yield 0


def gemm_skinny(
    a: ox.Array,
    b: ox.Array,
    splits: ox.Mut,
    op: EpilogueOp,
    micro: ox.Const[MicroTile],
    tiling: Tiling,
    staging: tuple[Staging, Staging, Staging],
) -> None:
    """Persistent CTAs compute `splits`, which holds C alone, or the partial sums of each split.

    Warp roles:

    - The first `THREADS` threads are consumers. Their workers divide a tile, and also each K tile
      if there are more of them than micro-tiles. Results leave through shared memory.
    - The rest are producers. They fill a pipeline with K tiles, which runs on across tiles of C.
    """
    producers, order = range(THREADS, ox.block.size), staging[2].order
    left, right = (
        _Staged(*each, micro.stages, producers) for each in ((a, staging[0]), (b, staging[1]))
    )
    has_async, warps = ox.target.has("async_copy"), THREADS // ox.warp.size
    pipeline = (
        ox.Pipeline(micro.stages, warps, ox.warp, producers=len(producers))
        if has_async
        else _Handover()
    )
    barrier = ox.NamedBarrier(THREADS)

    def produce() -> None:
        for work in _work_tiles(tiling, order):
            for k in k_tiles(work):
                with pipeline.produce() as (stage, _):
                    left.tiles.load(ox.u32(stage), left.corner(work.batch, work.m, k))
                    right.tiles.load(ox.u32(stage), right.corner(work.batch, k, work.n))

    def k_tiles(work: _Work) -> Iterator[ox.u32]:
        k = work.k
        while k != work.k + tiling.k_tiles * tiling.tile[3]:
            yield k
            k += tiling.tile[3]

    def consume(out: _Staged) -> None:
        product = (WarpProduct if micro.uses_mma else ThreadProduct)(micro, tiling.counts)
        worker = ox.u32(ox.warp.index_in_block() if micro.uses_mma else ox.block.rank)
        for work in _work_tiles(tiling, order):
            corner = (work.split, *work.batch), work.m, work.n
            for k in k_tiles(work):
                is_last, first = (
                    k + tiling.tile[3] == work.k + tiling.k_tiles * tiling.tile[3],
                    ox.u32(0),
                )
                with pipeline.consume(sync=False) as stage:
                    a_tile = left.view(ox.u32(stage), work.batch, work.m, k)
                    b_tile = right.view(ox.u32(stage), work.batch, k, work.n)
                    while first < tiling.tasks.size:
                        task = Task(*tiling.tasks.indices(first + worker))
                        if k == work.k:
                            product.clear()
                        if (first + worker < tiling.tasks.size) & (a_tile.shape[0] > 0):
                            product.multiply(a_tile, b_tile.transposed, task)
                        if is_last:
                            if first == 0:
                                barrier.sync()  # The tile before this one has been stored.
                            finish(product, task, work, out.view(ox.u32(0), *corner))
                        first += THREADS // micro.threads
                    ox.warp.sync()
            barrier.sync()
            out.tiles.store(ox.u32(0), out.corner(*corner))

    def finish(product: ThreadProduct | WarpProduct, task: Task, work: _Work, c: Matrices) -> None:
        values = np.array([value for _, _, value in product.results(task)])
        if tiling.k_slices > 1:
            _add_k_slices(values, staging[2].offset, tiling, task.k_slice, micro.threads, barrier)
        if (task.k_slice == 0) & (task.matrix < c.shape[0]):
            batch = *work.batch[:-1], work.batch[-1] + task.matrix
            fused = op_at(op, splits[0], tuple(map(int, batch)))
            for (row, col, _), value in ox.unroll(zip(product.results(task), values, strict=True)):
                if op is None or (row < c.shape[1]) & (col < c.shape[2]):
                    result = apply_op(splits, fused, value, int(work.m + row), int(work.n + col))
                    c[task.matrix, row, col] = result

    out = _Staged(splits, staging[2], 1, range(THREADS))
    ox.grid.wait_for_previous()
    if ox.warp.index_in_block() < warps:
        consume(out)
    else:
        produce()
        if has_async:
            ox.cp_async.commit()
            ox.cp_async.wait()


@functools.cache
def kernel_for(ctas_per_sm: int, producers: int) -> ox.Kernel:
    return hand_tuned(block=THREADS + producers, min_blocks=ctas_per_sm)(gemm_skinny)


def _add_k_slices(
    values: ox.Mut,
    offset: ox.u32,
    tiling: Tiling,
    k_slice: ox.u32,
    worker_threads: int,
    barrier: ox.NamedBarrier,
) -> None:
    """Add each slice's `values` to those of the first, in a tree, through shared memory."""
    rank, width, slices = ox.u32(ox.block.rank), THREADS // 2, tiling.k_slices
    partials = ox.dynamic_shared(values.dtype, (len(values), width), int(offset))
    threads = math.prod(tiling.counts[1:]) * worker_threads
    while slices > 1:
        kept = (slices + 1) // 2
        if kept <= k_slice < slices:
            for i in ox.unroll(range(len(values))):
                partials[i, (rank - kept * threads) % width] = values[i]
        barrier.sync()
        if k_slice < slices - kept:
            for i in ox.unroll(range(len(values))):
                values[i] += partials[i, rank % width]
        barrier.sync()
        slices = kept
