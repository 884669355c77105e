"""A persistent, warp-specialised matmul for Hopper's tensor cores.

A block stays on its multiprocessor and takes tiles of the result in turn. Its first warpgroup
streams slices of the operands into a ring of shared buffers, through TMA. Each of the others
multiplies them into 64 rows of the tile. TMA reads zeros beyond the operands' edges and drops what
falls beyond the result's, so ragged sizes need no code.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dtypes import FP8
from oxide.kernels.indexing import divide_up
from oxide.kernels.matmul.batches import Batch, broadcast, count_matrices, split_position
from oxide.kernels.matmul.outboxes import Outbox, Partials, Scatter
from oxide.kernels.matmul.tilings import Tiling

BAND = 16
"""Tiles are taken down bands of this many, so that those in flight share operands in L2."""
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 224


def tiles_of_block(c: Any, tiling: Tiling) -> Iterator[tuple[Batch, int, int]]:
    """The matrix and the top left corner of each tile that this block works on."""
    stacked, blocks = tiling.stacked, ox.cluster.blocks
    down = divide_up(c.shape[-2], tiling.rows * stacked)
    across, height = divide_up(c.shape[-1], tiling.cols), BAND // stacked
    stacks = count_matrices(c) * down * across
    for position in range(ox.block_idx.x // blocks, stacks, ox.grid_dim.x // blocks):
        batch, stack = split_position(c, position, down * across)
        band, within = divmod(stack, max(height * across, 1))
        col, row = divmod(within, max(min(height, down - band * height), 1))
        row = (band * height + row) * stacked + ox.cluster.block_rank % stacked
        yield batch, row * tiling.rows, col * tiling.cols


class Ring:
    """The buffers for slices of `a` and `b`, each in its matrix's own order."""

    def __init__(self, a: ox.Array, b: ox.Array, tiling: Tiling, orders: Any) -> None:
        self.tiling, self.depth = tiling, tiling.depth_bytes // a.itemsize
        self.a = ox.Tiles(tiling.stages, (tiling.rows, self.depth), a.dtype, orders[0])
        self.b = ox.Tiles(tiling.stages, (self.depth, tiling.cols), b.dtype, orders[1])
        if ox.block.rank == ox.warp.size:
            ox.tma.prefetch_descriptor(a, self.a[0])
            ox.tma.prefetch_descriptor(b, self.share_of_b(0))
        self.is_shared = tiling.stacked > 1
        stages, consumers = tiling.stages, tiling.consumers
        self.pipeline = ox.Pipeline(stages, consumers, ox.warpgroup, multicast=self.is_shared)
        self.steps = max(divide_up(a.shape[-1], self.depth * tiling.split), 1)
        self.first_step = ox.cluster.block_rank % tiling.split * self.steps

    def share_of_b(self, stage: int) -> ox.Tile:
        """The lines that this block fetches for its stack."""
        tile, stacked = self.b[stage], self.tiling.stacked
        lines = tile if tile.order == "C" else tile.T
        share = lines.band(ox.cluster.block_rank % stacked, lines.shape[0] // stacked)
        return share if tile.order == "C" else share.T


def produce(a: ox.Array, b: ox.Array, c: ox.Mut, ring: Ring) -> None:
    for batch, row, col in tiles_of_block(c, ring.tiling):
        of_a, of_b = broadcast(batch, a), broadcast(batch, b)
        for step in range(ring.first_step, ring.first_step + ring.steps):
            with ring.pipeline.produce(ring.a[0].nbytes + ring.b[0].nbytes) as (stage, arrival):
                depth, share = step * ring.depth, ring.share_of_b(stage)
                down, across = (
                    ox.cluster.block_rank * part % whole
                    for part, whole in zip(share.shape, ring.b[0].shape, strict=True)
                )
                corner = *of_b, depth + down, col + across
                ox.tma.load(ring.a[stage], a, (*of_a, row, depth), arrival)
                ox.tma.load(share, b, corner, arrival, multicast=ring.is_shared)


def multiply(total: ox.Accumulator, ring: Ring, consumer: int, results: Any) -> None:
    for step in range(ring.steps):
        # This step keeps the tensor cores busy while the one before is handed back.
        with ring.pipeline.consume(keep=True, sync=False) as stage:
            rows_of_a = ring.a[stage].band(consumer, total.rows)
            total.multiply(rows_of_a, ring.b[stage], step > 0, tf32=rows_of_a.dtype == ox.f32)
            total.wait(pending=1)
        results.send_piece()
    total.wait()
    ring.pipeline.release(sync=False)


def multiply_fp8(total: ox.Accumulator, ring: Ring, consumer: int, results: Any) -> None:
    """The tensor cores add fp8's products with too few bits, so they get one step at a time."""
    partial = ox.Accumulator(total.cols)
    total.update(lambda value, row, col: 0)
    for _ in range(ring.steps):
        with ring.pipeline.consume(sync=False) as stage:
            partial.multiply(ring.a[stage].band(consumer, total.rows), ring.b[stage], False)
            partial.wait()
        total.add(partial)
        results.send_piece()


def consume(c: ox.Mut, epilogue: Any, ring: Ring, partials: Any, by_tma: bool) -> None:
    tiling, dtype = ring.tiling, ring.a[0].dtype
    # The broadcast shows the assembler that a warp agrees, so it uses uniform registers.
    consumer = int(
        ox.warp.broadcast(ox.u32(ox.warpgroup.index_in_block() - 1), 0) % tiling.consumers
    )
    total = ox.Accumulator(tiling.cols, sum_type(dtype))
    results: Any = (
        Outbox(c, epilogue, total, consumer, tiling.consumers) if by_tma else Scatter(c, epilogue)
    )
    for batch, row, col in tiles_of_block(c, tiling):
        (multiply_fp8 if dtype in FP8 else multiply)(total, ring, consumer, results)
        if partials is not None:
            if ox.cluster.block_rank:
                partials.send(total, consumer)
                break
            partials.add_to(total, consumer)
        results.put(total, batch, row + consumer * total.rows, col)
        if partials is not None:
            break  # There is room for only one tile's partial sums.
    results.close()


def sum_type(dtype: Any) -> Any:
    return ox.i32 if dtype.kind in "iu" else ox.f32


def hopper_matmul(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    epilogue: Any,
    tiling: ox.Const[Tiling],
    orders: ox.Const[str],
    by_tma: ox.Const[bool],
) -> None:
    """`orders` has a "C" or an "F" for each operand. With `by_tma`, TMA can write `c`."""
    assert a.shape[-1] == b.shape[-2] > 0
    assert c.shape[-2:] == (a.shape[-2], b.shape[-1])
    ring = Ring(a, b, tiling, orders)
    partials = Partials(tiling, sum_type(a.dtype)) if tiling.split > 1 else None
    ox.grid.wait_for_previous()
    if ox.warpgroup.index_in_block() == 0:
        if tiling.consumers > 1:
            ox.warpgroup.set_registers(PRODUCER_REGISTERS)
        if ox.block.rank == 0:
            produce(a, b, c, ring)
    else:
        if tiling.consumers > 1:
            ox.warpgroup.set_registers(CONSUMER_REGISTERS)
        consume(c, epilogue, ring, partials, by_tma)
    if ox.cluster.blocks > 1:
        ox.cluster.sync()


@functools.cache
def kernel_for(tiling: Tiling) -> ox.Kernel:
    return ox.kernel(
        hopper_matmul,
        block=(1 + tiling.consumers) * ox.warpgroup.size,
        cluster=tiling.cluster,
        min_blocks=tiling.blocks_per_multiprocessor,
        negative_indices=False,
    )


def launch_for(tiling: Tiling, shape: tuple[int, ...], multiprocessors: int) -> rt.Launch:
    """A cluster that splits the depth has room for one tile's sums, and so takes no other."""
    *batch, rows, cols = shape
    stacks = divide_up(rows, tiling.rows * tiling.stacked) * divide_up(cols, tiling.cols)
    stacks *= math.prod(batch)
    if tiling.split == 1:
        stacks = min(stacks, multiprocessors * tiling.blocks_per_multiprocessor // tiling.stacked)
    return kernel_for(tiling).configure(stacks * tiling.cluster)
