"""A matmul in registers: `python patch_matmul.py`. It takes any sizes and strides.

Each thread keeps an 8 x 8 patch of its block's tile in registers, so 16 numbers from shared memory
feed 64 multiplications. A patch is every 16th row and column, which keeps neighbouring threads on
neighbouring addresses.
"""

import itertools
import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

THREADS, PATCH, DEPTH = 16, 8, 16
TILE = THREADS * PATCH
CELLS = list(itertools.product(range(PATCH), repeat=2))


def fetch(tile, matrix, top, left):
    """The block fills `tile` from that corner of `matrix`, with zeros beyond the edges."""
    for first in ox.unroll(range(0, tile.size, ox.block.size)):
        down, across = divmod(first + ox.block.rank, tile.shape[1])
        inside = top + down < matrix.shape[0] and left + across < matrix.shape[1]
        tile[down, across] = ox.f32(matrix[top + down, left + across]) if inside else 0


@ox.kernel(block=(THREADS, THREADS))
def multiply(a: ox.Array, b: ox.Array, c: ox.Mut):
    assert a.shape[1] == b.shape[0]
    assert c.shape == (a.shape[0], b.shape[1])
    lefts, rights = ox.shared((TILE, DEPTH), ox.f32), ox.shared((DEPTH, TILE), ox.f32)
    top, left = ox.block_idx.y * TILE, ox.block_idx.x * TILE
    rows = [ox.thread_idx.y + THREADS * i for i in range(PATCH)]
    cols = [ox.thread_idx.x + THREADS * j for j in range(PATCH)]
    patch = np.zeros((PATCH, PATCH), ox.f32)  # In registers, since every index is a constant.
    for depth in range(0, a.shape[1], DEPTH):
        fetch(lefts, a, top, depth)
        fetch(rights, b, depth, left)
        ox.block.sync()
        for k in range(DEPTH):
            for i, j in ox.unroll(CELLS):
                patch[i, j] += lefts[rows[i], k] * rights[k, cols[j]]
        ox.block.sync()
    for i, j in ox.unroll(CELLS):
        if top + rows[i] < c.shape[0] and left + cols[j] < c.shape[1]:
            c[top + rows[i], left + cols[j]] = patch[i, j]


def matmul(a, b, c):
    """`c = a @ b`, computed in f32."""
    multiply.configure([(length + TILE - 1) // TILE for length in c.shape[::-1]])(a, b, c)


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    rows, depth, cols = (3000, 1000, 5000) if full_size else (150, 37, 140)
    rng = np.random.default_rng(0)  # Whole numbers, whose sums are exact in any order.
    a, b = rng.integers(-32, 32, (rows, depth)), rng.integers(-32, 32, (depth, cols))
    c = np.empty((rows, cols), ox.f32)
    matmul(a.astype(ox.bf16), b.astype(ox.bf16), c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))
    print("the product matches NumPy's")
