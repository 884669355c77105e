"""An f16 or bf16 matmul for sm_80 and later: `python warp_matmul.py`. It takes any strides.

All threads copy slices of the operands into a ring of shared buffers, some steps ahead. Each of
four warps loads fragments from those, and multiplies them into a quarter of the block's tile.
"""

import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

TILE, DEPTH, STAGES = 128, 32, 3
QUARTER, STEP = TILE // 2, 16


@ox.kernel(block=4 * ox.warp.size)
def multiply(a: ox.Array, b: ox.Array, c: ox.Mut):
    assert a.shape[1] == b.shape[0]
    assert c.shape == (a.shape[0], b.shape[1])
    lefts = ox.Tiles(STAGES, (TILE, DEPTH), a.dtype)
    rights = ox.Tiles(STAGES, (DEPTH, TILE), b.dtype)
    top, left = ox.block_idx.y * TILE, ox.block_idx.x * TILE

    def fetch(turn):
        ox.cp_async.load(lefts[turn % STAGES], a, (top, turn * DEPTH))
        ox.cp_async.load(rights[turn % STAGES], b, (turn * DEPTH, left))
        ox.cp_async.commit()

    for turn in range(STAGES - 1):
        fetch(turn)
    total = ox.WarpAccumulator((QUARTER, QUARTER))
    row, col = (QUARTER * half for half in divmod(ox.warp.index_in_block(), 2))
    for turn in range((a.shape[1] + DEPTH - 1) // DEPTH):
        ox.cp_async.wait(pending=STAGES - 2)
        ox.block.sync()  # This turn's copies are all there, and the last turn's stage is free.
        fetch(turn + STAGES - 1)
        for depth in ox.unroll(range(0, DEPTH, STEP)):
            total.multiply(
                ox.Fragment.left(lefts[turn % STAGES], (row, depth), (QUARTER, STEP)),
                ox.Fragment.right(rights[turn % STAGES], (depth, col), (STEP, QUARTER)),
            )
    ox.cp_async.wait()
    for down, across, value in total:
        if top + row + down < c.shape[0] and left + col + across < c.shape[1]:
            c[top + row + down, left + col + across] = value


def matmul(a, b, c):
    """`c = a @ b`."""
    multiply.configure([(length + TILE - 1) // TILE for length in c.shape[::-1]])(a, b, c)


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    rows, depth, cols = (3000, 1000, 5000) if full_size else (150, 101, 200)
    rng = np.random.default_rng(0)  # Whole numbers, whose sums are exact in any order.
    a, b = rng.integers(-32, 32, (rows, depth)), rng.integers(-32, 32, (depth, cols))
    c = np.empty((rows, cols), ox.f32)
    matmul(a.astype(ox.f16), b.astype(ox.f16), c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))
    print("the product matches NumPy's")
