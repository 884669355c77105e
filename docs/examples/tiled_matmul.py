"""A matmul through shared memory: `python tiled_matmul.py`. It takes any sizes and strides.

A block owns a square tile of the result. Its threads fetch a square of each operand, one element
each, and then all of them use what the others fetched.
"""

import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

TILE = 32


def element(matrix, row, col):
    """Zeros beyond the edges add nothing to a product, so ragged sizes need no other code."""
    return ox.f32(matrix[row, col]) if row < matrix.shape[0] and col < matrix.shape[1] else 0


@ox.kernel(block=(TILE, TILE))
def multiply(a: ox.Array, b: ox.Array, c: ox.Disjoint):
    assert a.shape[1] == b.shape[0]
    assert c.shape == (a.shape[0], b.shape[1])
    lefts, rights = ox.shared((TILE, TILE), ox.f32), ox.shared((TILE, TILE), ox.f32)
    row, col = ox.index_2d()
    y, x = ox.thread_idx.y, ox.thread_idx.x
    total = 0.0
    for depth in range(0, a.shape[1], TILE):
        lefts[y, x] = element(a, row, depth + x)
        rights[y, x] = element(b, depth + y, col)
        ox.block.sync()  # Both squares are whole.
        for k in range(TILE):
            total += lefts[y, k] * rights[k, x]
        ox.block.sync()  # No thread still reads them.
    if row < c.shape[0] and col < c.shape[1]:
        c[row, col] = total


def matmul(a, b, c):
    """`c = a @ b`, computed in f32."""
    multiply.over(c.shape)(a, b, c)


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    rows, depth, cols = (3000, 1000, 5000) if full_size else (150, 37, 140)
    rng = np.random.default_rng(0)  # Whole numbers, whose sums are exact in any order.
    a, b = rng.integers(-32, 32, (rows, depth)), rng.integers(-32, 32, (depth, cols))
    c = np.empty((rows, cols), ox.f32)
    matmul(a.astype(ox.bf16), b.astype(ox.bf16), c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))
    print("the product matches NumPy's")
