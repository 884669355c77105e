"""Operands for the tensor cores. They are small integers, so that every product is exact."""

import numpy as np

import oxide.lang as ox

SUMS = dict.fromkeys([ox.f16, ox.bf16, ox.f32, ox.f8e4m3, ox.f8e5m2], ox.f32)
SUMS |= {ox.i8: ox.i32, ox.u8: ox.i32, ox.f64: ox.f64}
_RANGES = {ox.f8e4m3: (-3, 4), ox.f8e5m2: (-3, 4), ox.u8: (0, 256), ox.i8: (-128, 128)}


def cells(matrix):
    for position in ox.block.stride(matrix.shape[0] * matrix.shape[1]):
        yield divmod(position, matrix.shape[1])


def filled(x, shape, order, swizzle=None):
    tile = ox.Tiles(1, shape, x.dtype, order, swizzle)[0]
    for at in cells(tile):
        tile[at] = x[at]
    if ox.target.has("tma"):
        ox.fence_async()
    ox.block.sync()
    return tile


def operands(rows, depth, cols, dtype):
    rng, bounds = np.random.default_rng(0), _RANGES.get(dtype, (-9, 10))
    a, b = rng.integers(*bounds, (rows, depth)), rng.integers(*bounds, (depth, cols))
    return a.astype(dtype), b.astype(dtype), a @ b
