"""A bf16 matmul for Hopper: `python hopper_matmul.py`. With no GPU it runs on the CPU device.

One block stays on each multiprocessor, and takes tiles of the result in turn. One thread streams
slices of the operands into a ring of shared buffers, while two warpgroups each multiply them into
half of the tile. TMA reads zeros beyond the operands' edges, and drops what falls beyond the
result's, so ragged sizes need no code.
"""

import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

CONSUMERS, STAGES = 2, 3
BAND_ROWS = ox.Accumulator.rows
ROWS, COLS, DEPTH = CONSUMERS * BAND_ROWS, 256, 64
STACK = 16


def divide_up(a, b):
    return (a + b - 1) // b


def my_tiles(c):
    """The corners of this block's tiles. They go down stacks, which share operands in L2."""
    down, across = divide_up(c.shape[0], ROWS), divide_up(c.shape[1], COLS)
    for tile in range(ox.block_idx.x, down * across, ox.grid_dim.x):
        stack, within = divmod(tile, STACK * across)
        col, row = divmod(within, min(STACK, down - stack * STACK))
        yield (stack * STACK + row) * ROWS, col * COLS


def produce(a, b, c, lefts, rights, pipeline):
    for row, col in my_tiles(c):
        for depth in range(0, a.shape[1], DEPTH):
            with pipeline.produce(lefts[0].nbytes + rights[0].nbytes) as (stage, arrival):
                ox.tma.load(lefts[stage], a, (row, depth), arrival)
                ox.tma.load(rights[stage], b, (depth, col), arrival)


def consume(a, c, lefts, rights, pipeline, band):
    total, staging = ox.Accumulator(COLS), ox.Tiles(CONSUMERS, (BAND_ROWS, COLS), c.dtype)[band]
    for row, col in my_tiles(c):
        for depth in range(0, a.shape[1], DEPTH):
            # One product stays in flight, so its stage is kept until the next has started.
            with pipeline.consume(keep=True, sync=False) as stage:
                total.multiply(lefts[stage].band(band, BAND_ROWS), rights[stage], depth > 0)
                total.wait(pending=1)
        total.wait()
        pipeline.release(sync=False)
        send(total, staging, c, (row + band * BAND_ROWS, col))
    ox.tma.wait()


def send(total, staging, c, corner):
    """The result leaves through shared memory, while the next tile is multiplied."""
    ox.tma.wait(only_reads=True)
    ox.warpgroup.sync()
    total.store(staging)
    ox.fence_async()
    ox.warpgroup.sync()
    if ox.warpgroup.rank == 0:
        ox.tma.store(c, corner, staging)
        ox.tma.commit()


@ox.kernel(block=(1 + CONSUMERS) * ox.warpgroup.size, min_blocks=1)
def multiply(a: ox.Array, b: ox.Array, c: ox.Mut):
    assert a.shape[1] == b.shape[0]
    assert c.shape == (a.shape[0], b.shape[1])
    lefts = ox.Tiles(STAGES, (ROWS, DEPTH), a.dtype)
    rights = ox.Tiles(STAGES, (DEPTH, COLS), b.dtype)
    pipeline = ox.Pipeline(STAGES, CONSUMERS, ox.warpgroup)
    ox.grid.wait_for_previous()
    # The broadcast shows the assembler that a warp agrees, so it uses uniform registers.
    role = ox.warp.broadcast(ox.i32(ox.warpgroup.index_in_block()), 0)
    if role == 0:
        ox.warpgroup.set_registers(56)
        if ox.block.rank == 0:
            produce(a, b, c, lefts, rights, pipeline)
    else:
        ox.warpgroup.set_registers(224)
        consume(a, c, lefts, rights, pipeline, int(role - 1) % CONSUMERS)


def matmul(a, b, c):
    """`c = a @ b`, for C-ordered matrices whose rows are multiples of 8 elements long."""
    tiles = divide_up(c.shape[0], ROWS) * divide_up(c.shape[1], COLS)
    multiply.configure(min(tiles, rt.default_device().sm_count))(a, b, c)


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    rows, depth, cols = (3000, 1000, 5000) if full_size else (700, 264, 328)
    rng = np.random.default_rng(0)  # Whole numbers, whose sums are exact in any order.
    a, b = rng.integers(-32, 32, (rows, depth)), rng.integers(-32, 32, (depth, cols))
    c = np.empty((rows, cols), ox.bf16)
    matmul(a.astype(ox.bf16), b.astype(ox.bf16), c)
    np.testing.assert_array_equal(c, (a.astype("f4") @ b.astype("f4")).astype(c.dtype))
    print("the product matches NumPy's")
