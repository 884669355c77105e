"""A persistent, warp-specialised matmul for f16 and bf16 on Hopper.

One block stays on each multiprocessor and takes tiles of the result in turn. Its first warpgroup
streams slices of the operands into a ring of shared buffers, through TMA. The other two each
multiply them into half of the tile, on the tensor cores. TMA reads zeros beyond the operands'
edges and drops what falls beyond the result's, so ragged sizes need no code.

The blocks of a cluster take tiles one above the other, which need the same slices of `b`. Each
fetches a share for all of them, which spares L2.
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
PIECES = TILE_COLS // STAGING_COLS
WARP_ROWS = ox.Accumulator.rows * ox.warp.size // ox.warpgroup.size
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
        self.pipeline = ox.Pipeline(STAGES, CONSUMERS, ox.warpgroup, multicast=True)

    def share_of_b(self, stage: int) -> ox.Tile:
        """The columns that this block fetches for its cluster."""
        return self.b[stage].T.band(ox.cluster.block_rank, TILE_COLS // ox.cluster.blocks).T


def produce(a: ox.Array, b: ox.Array, ring: Operands) -> None:
    for row, col in tiles_of_block(a.shape[0], b.shape[1]):
        for depth in range(0, a.shape[1], TILE_DEPTH):
            with ring.pipeline.produce(ring.a[0].nbytes + ring.b[0].nbytes) as (stage, arrival):
                ox.tma.load(ring.a[stage], a, (row, depth), arrival)
                share = ring.share_of_b(stage)
                first = col + ox.cluster.block_rank * share.shape[1]
                ox.tma.load(share, b, (depth, first), arrival, multicast=True)


class Outbox:
    """A consumer's finished share of a tile, which TMA stores while the next is multiplied."""

    def __init__(self, c: ox.Mut, total: ox.Accumulator, consumer: int) -> None:
        self.c, self.consumer = c, consumer
        self.staging = ox.Tiles(CONSUMERS * STAGING_TILES, (total.rows, STAGING_COLS), c.dtype)
        self.pieces, self.row, self.col, self.left = self.cut(total), 0, 0, ox.u32(0)

    def cut(self, total: ox.Accumulator) -> tuple[ox.Fragment, ...]:
        whole = total.rounded(self.c.dtype)
        return tuple(whole.columns(n * STAGING_COLS, STAGING_COLS) for n in range(PIECES))

    def put(self, total: ox.Accumulator, row: int, col: int) -> None:
        self.flush()
        self.pieces, self.left = self.cut(total), ox.u32(PIECES)
        self.row, self.col = row, col

    def send_piece(self) -> None:
        """Each warp stores its own rows, so none waits for another."""
        if not self.left:
            return
        tile = self.staging[self.consumer * STAGING_TILES + int(self.left % STAGING_TILES)]
        if ox.warp.rank == 0:
            ox.tma.wait(pending=STAGING_TILES - 1, only_reads=True)
        ox.warp.sync()
        self.pieces[0].store(tile)
        ox.fence_async()
        ox.warp.sync()
        if ox.warp.rank == 0:
            warp = ox.warpgroup.rank // ox.warp.size
            ox.tma.store(
                self.c, (self.row + warp * WARP_ROWS, self.col), tile.band(warp, WARP_ROWS)
            )
            ox.tma.commit()
        # Registers cannot be indexed, so the pieces move up.
        self.pieces = *self.pieces[1:], self.pieces[-1]
        self.col += STAGING_COLS
        self.left -= 1

    def flush(self) -> None:
        while self.left:
            self.send_piece()

    def close(self) -> None:
        self.flush()
        ox.tma.wait(only_reads=True)


class Scatter:
    """In place of an `Outbox`, for a result that TMA cannot write."""

    def __init__(self, c: ox.Mut) -> None:
        self.c = c

    def put(self, total: ox.Accumulator, row: int, col: int) -> None:
        for down, across, value in total:
            i, j = row + down, col + across
            if (i >= 0) & (i < self.c.shape[0]) & (j >= 0) & (j < self.c.shape[1]):
                self.c[i, j] = value

    def send_piece(self) -> None:
        pass

    def close(self) -> None:
        pass


def consume(c: ox.Mut, depth: int, ring: Operands, consumer: int, by_tma: bool) -> None:
    total = ox.Accumulator(TILE_COLS)
    results = Outbox(c, total, consumer) if by_tma else Scatter(c)
    for row, col in tiles_of_block(*c.shape):
        for step in range(divide_up(depth, TILE_DEPTH)):
            # This step keeps the tensor cores busy while the one before is handed back.
            with ring.pipeline.consume(keep=True, sync=False) as stage:
                rows_of_a = ring.a[stage].band(consumer, total.rows)
                total.multiply(rows_of_a, ring.b[stage], accumulate=step > 0)
                total.wait(pending=1)
            results.send_piece()
        total.wait()
        ring.pipeline.release(sync=False)
        results.put(total, row + consumer * total.rows, col)
    results.close()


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
        # The broadcast shows the assembler that a warp agrees, so it uses uniform registers.
        consumer = ox.warp.broadcast(ox.u32(ox.warpgroup.index_in_block() - 1), 0) % CONSUMERS
        consume(c, a.shape[1], ring, int(consumer), by_tma)
    if ox.cluster.blocks > 1:
        ox.cluster.sync()


KERNELS = {
    blocks: ox.kernel(
        hopper_matmul, block=THREADS, cluster=blocks, min_blocks=1, negative_indices=False
    )
    for blocks in (1, 2)
}
"""By the number of blocks in a cluster."""


def launch_for(rows: int, cols: int, multiprocessors: int, stacked: int = 1) -> rt.Launch:
    """By default blocks work alone: pairs start more slowly, and gain nothing on large squares."""
    stacks = divide_up(rows, TILE_ROWS * stacked) * divide_up(cols, TILE_COLS)
    return KERNELS[stacked].configure(min(stacks, multiprocessors // stacked) * stacked)
