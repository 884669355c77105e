"""The plainest matmul: `python naive_matmul.py`. It takes any sizes and strides.

Each thread owns one element of the result, and reads a whole row and a whole column for it.
"""

import os

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt


@ox.kernel
def multiply(a: ox.Array, b: ox.Array, c: ox.Disjoint):
    assert a.shape[1] == b.shape[0]
    assert c.shape == (a.shape[0], b.shape[1])
    row, col = ox.index_2d()
    if row < c.shape[0] and col < c.shape[1]:
        c[row, col] = sum(ox.f32(a[row, k]) * ox.f32(b[k, col]) for k in range(a.shape[1]))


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
