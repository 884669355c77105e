"""A persistent, warp-specialised matmul for f16 and bf16 on Hopper.

One block stays on each multiprocessor and takes tiles of the result in turn. Its first warpgroup
streams slices of the operands into a ring of shared buffers, through TMA. The other two each
multiply them into half of the tile, on the tensor cores. TMA reads zeros beyond the operands'
edges and drops what falls beyond the result's, so ragged sizes need no code.

The blocks of a cluster take tiles one above the other, which need the same slices of `b`. Each
fetches a share for all of them. That spares L2, and with it the power that limits the clock.
"""

from collections.abc import Iterator
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.indexing import divide_up

CONSUMERS = 2
TILE_ROWS, TILE_COLS, TILE_DEPTH = CONSUMERS * ox.Accumulator.rows, 256, 64
STAGES = 4
STAGING_COLS = 64
"""A consumer's result leaves through shared memory this many columns at a time."""
STAGING_TILES = 2
THREADS = (1 + CONSUMERS) * ox.warpgroup.size
BAND = 16
"""Tiles are taken down bands of this many, so that those in flight share operands in L2."""
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 224


def tiles_of_block(rows: int, cols: int) -> Iterator[tuple[int, int]]:
    """The top left corner of each tile that this block computes. A cluster's lie in one stack."""
    stacked = ox.cluster.blocks
    down, across = divide_up(rows, TILE_ROWS * stacked), divide_up(cols, TILE_COLS)
    height = BAND // stacked
    for stack in range(ox.block_idx.x // stacked, down * across, ox.grid_dim.x // stacked):
        band, within = divmod(stack, max(height * across, 1))
        col, row = divmod(within, max(min(height, down - band * height), 1))
        yield ((band * height + row) * stacked + ox.cluster.block_rank) * TILE_ROWS, col * TILE_COLS


class Operands:
    """The ring of buffers for slices of `a` and `b`, each in its matrix's own order."""

    def __init__(self, a: ox.Array, b: ox.Array, orders: Any) -> None:
        self.a = ox.Tiles(STAGES, (TILE_ROWS, TILE_DEPTH), a.dtype, orders[0])
        self.b = ox.Tiles(STAGES, (TILE_DEPTH, TILE_COLS), b.dtype, orders[1])
        if ox.block.rank == ox.warp.size:
            ox.tma.prefetch_descriptor(a, self.a[0])
            ox.tma.prefetch_descriptor(b, self.share_of_b(0))
        self.pipeline = ox.Pipeline(STAGES, releases=CONSUMERS, multicast=True)

    def share_of_b(self, stage: int) -> ox.Tile:
        """The columns that this block fetches for its cluster."""
        return self.b[stage].T.band(ox.cluster.block_rank, TILE_COLS // ox.cluster.blocks).T


def produce(a: ox.Array, b: ox.Array, ring: Operands) -> None:
    for row, col in tiles_of_block(a.shape[0], b.shape[1]):
        for depth in range(0, a.shape[1], TILE_DEPTH):
            stage, arrival = ring.pipeline.acquire(ring.a[0].nbytes + ring.b[0].nbytes)
            ox.tma.load(ring.a[stage], a, (row, depth), arrival)
            share = ring.share_of_b(stage)
            first = col + ox.cluster.block_rank * share.shape[1]
            ox.tma.load(share, b, (depth, first), arrival, multicast=True)


def multiply(total: ox.Accumulator, ring: Operands, consumer: int, depth: int) -> None:
    """Make `total` this consumer's share of the next tile."""
    is_leader = ox.warpgroup.rank == 0
    previous = 0
    for step in range(divide_up(depth, TILE_DEPTH)):
        stage = ring.pipeline.wait()
        total.multiply(ring.a[stage].band(consumer, total.rows), ring.b[stage], accumulate=step > 0)
        # This step keeps the tensor cores busy while the one before is handed back.
        total.wait(pending=1)
        if is_leader & (step > 0):
            ring.pipeline.release(previous)
        previous = stage
    total.wait()
    if is_leader:
        ring.pipeline.release(previous)


def store_by_tma(
    total: ox.Accumulator, c: ox.Mut, row: int, col: int, staging: list[ox.Tile]
) -> None:
    is_leader = ox.warpgroup.rank == 0
    for piece in ox.unroll(range(TILE_COLS // STAGING_COLS)):
        tile = staging[piece % len(staging)]
        if is_leader:
            ox.tma.wait(pending=len(staging) - 1, only_reads=True)
        ox.warpgroup.sync()
        total.store(tile, piece * STAGING_COLS)
        ox.fence_async()
        ox.warpgroup.sync()
        if is_leader:
            ox.tma.store(c, (row, col + piece * STAGING_COLS), tile)
            ox.tma.commit()


def store_by_element(total: ox.Accumulator, c: ox.Mut, row: int, col: int) -> None:
    for down, across, value in total:
        i, j = row + down, col + across
        if (i >= 0) & (i < c.shape[0]) & (j >= 0) & (j < c.shape[1]):
            c[i, j] = value


def consume(c: ox.Mut, depth: int, ring: Operands, consumer: int, by_tma: bool) -> None:
    total = ox.Accumulator(TILE_COLS)
    if by_tma:
        tiles = ox.Tiles(CONSUMERS * STAGING_TILES, (total.rows, STAGING_COLS), c.dtype)
        staging = [tiles[consumer * STAGING_TILES + n] for n in range(STAGING_TILES)]
    for row, col in tiles_of_block(*c.shape):
        multiply(total, ring, consumer, depth)
        if by_tma:
            store_by_tma(total, c, row + consumer * total.rows, col, staging)
        else:
            store_by_element(total, c, row + consumer * total.rows, col)
    ox.tma.wait(only_reads=True)


def hopper_matmul(
    a: ox.Array, b: ox.Array, c: ox.Mut, orders: ox.Const[str], by_tma: ox.Const[bool]
) -> None:
    """`orders` has a "C" or an "F" for each operand. With `by_tma`, TMA can write `c`."""
    assert a.shape[1] == b.shape[0] > 0
    assert c.shape == (a.shape[0], b.shape[1])
    ring = Operands(a, b, orders)
    ox.grid.wait_for_previous()
    if ox.warpgroup.index_in_block() == 0:
        ox.warpgroup.set_registers(PRODUCER_REGISTERS)
        if ox.block.rank == 0:
            produce(a, b, ring)
    else:
        ox.warpgroup.set_registers(CONSUMER_REGISTERS)
        consume(c, a.shape[1], ring, ox.warpgroup.index_in_block() - 1, by_tma)
    if ox.cluster.blocks > 1:
        ox.cluster.sync()


KERNELS = {
    blocks: ox.kernel(
        hopper_matmul, block=THREADS, cluster=blocks, min_blocks=1, negative_indices=False
    )
    for blocks in (1, 2)
}
"""By the number of blocks in a cluster."""


def launch_for(rows: int, cols: int, multiprocessors: int) -> rt.Launch:
    down, across = divide_up(rows, TILE_ROWS), divide_up(cols, TILE_COLS)

    def waves(stacked: int) -> int:
        return divide_up(divide_up(down, stacked) * across, multiprocessors // stacked)

    # An odd row of tiles leaves half a cluster idle, which must not cost another wave.
    stacked = 2 if down > 1 and waves(2) == waves(1) else 1
    clusters = min(divide_up(down, stacked) * across, multiprocessors // stacked)
    return KERNELS[stacked].configure(clusters * stacked)
