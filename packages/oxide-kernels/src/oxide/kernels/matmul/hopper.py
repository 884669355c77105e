"""A persistent, warp-specialised matmul for f16 and bf16 on Hopper.

One block stays on each multiprocessor and takes tiles of the result in turn. Its first warpgroup
streams slices of the operands into a ring of shared buffers, through TMA. The other two each
multiply them into half of the tile, on the tensor cores. TMA reads zeros beyond the operands'
edges and drops what falls beyond the result's, so ragged sizes need no code.
"""

from collections.abc import Iterator
from typing import Any

import oxide.lang as ox
from oxide.kernels.indexing import divide_up

CONSUMERS = 2
TILE_ROWS, TILE_COLS, TILE_DEPTH = CONSUMERS * ox.Accumulator.rows, 256, 64
STAGES = 4
STAGING_COLS = 128
"""A consumer's result leaves through shared memory this many columns at a time."""
BAND = 16
"""Tiles are taken down bands of this many, so that those in flight share operands in L2."""
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


def tile_count(rows: int, cols: int) -> int:
    return divide_up(rows, TILE_ROWS) * divide_up(cols, TILE_COLS)


def tiles_of_block(rows: int, cols: int) -> Iterator[tuple[int, int]]:
    """The top left corner of each tile that this block computes."""
    down, across = divide_up(rows, TILE_ROWS), divide_up(cols, TILE_COLS)
    for tile in range(ox.block_idx.x, down * across, ox.grid_dim.x):
        band, within = divmod(tile, BAND * across)
        col, row = divmod(within, min(BAND, down - band * BAND))
        yield (band * BAND + row) * TILE_ROWS, col * TILE_COLS


class Operands:
    """The ring of buffers for slices of `a` and `b`, each in its matrix's own order."""

    def __init__(self, a: ox.Array, b: ox.Array, orders: Any) -> None:
        self.a = ox.Tiles(STAGES, (TILE_ROWS, TILE_DEPTH), a.dtype, orders[0])
        self.b = ox.Tiles(STAGES, (TILE_DEPTH, TILE_COLS), b.dtype, orders[1])
        if ox.block.rank == ox.warp.size:
            ox.tma.prefetch_descriptor(a, self.a[0])
            ox.tma.prefetch_descriptor(b, self.b[0])
        self.pipeline = ox.Pipeline(STAGES, releases=CONSUMERS)


def produce(a: ox.Array, b: ox.Array, ring: Operands) -> None:
    for row, col in tiles_of_block(a.shape[0], b.shape[1]):
        for depth in range(0, a.shape[1], TILE_DEPTH):
            stage, arrival = ring.pipeline.acquire(ring.a[0].nbytes + ring.b[0].nbytes)
            ox.tma.load(ring.a[stage], a, (row, depth), arrival)
            ox.tma.load(ring.b[stage], b, (depth, col), arrival)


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


def store_by_tma(total: ox.Accumulator, c: ox.Mut, row: int, col: int, staging: ox.Tile) -> None:
    is_leader = ox.warpgroup.rank == 0
    for first in ox.unroll(range(0, TILE_COLS, STAGING_COLS)):
        if is_leader:
            ox.tma.wait(only_reads=True)
        ox.warpgroup.sync()
        total.store(staging, first)
        ox.fence_async()
        ox.warpgroup.sync()
        if is_leader:
            ox.tma.store(c, (row, col + first), staging)
            ox.tma.commit()


def store_by_element(total: ox.Accumulator, c: ox.Mut, row: int, col: int) -> None:
    for down, across, value in total:
        if (row + down < c.shape[0]) & (col + across < c.shape[1]):
            c[row + down, col + across] = value


def consume(c: ox.Mut, depth: int, ring: Operands, consumer: int, by_tma: bool) -> None:
    total = ox.Accumulator(TILE_COLS)
    if by_tma:
        staging = ox.Tiles(CONSUMERS, (total.rows, STAGING_COLS), c.dtype)[consumer]
    for row, col in tiles_of_block(*c.shape):
        multiply(total, ring, consumer, depth)
        if by_tma:
            store_by_tma(total, c, row + consumer * total.rows, col, staging)
        else:
            store_by_element(total, c, row + consumer * total.rows, col)
    ox.tma.wait(only_reads=True)


@ox.kernel(block=(1 + CONSUMERS) * ox.warpgroup.size, min_blocks=1, negative_indices=False)
def hopper_matmul(
    a: ox.Array, b: ox.Array, c: ox.Mut, orders: ox.Const[str], by_tma: ox.Const[bool]
) -> None:
    """`orders` has a "C" or an "F" for each operand. With `by_tma`, TMA can write `c`."""
    assert a.shape[1] == b.shape[0] > 0
    assert c.shape == (a.shape[0], b.shape[1])
    ring = Operands(a, b, orders)
    if ox.warpgroup.index_in_block() == 0:
        ox.warpgroup.set_registers(PRODUCER_REGISTERS)
        if ox.block.rank == 0:
            produce(a, b, ring)
    else:
        ox.warpgroup.set_registers(CONSUMER_REGISTERS)
        consume(c, a.shape[1], ring, ox.warpgroup.index_in_block() - 1, by_tma)
