"""A matmul for any chip, dtype, strides and batch: each thread adds up a 4x4 patch of a tile."""

from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.indexing import divide_up, part

SIDE, PATCH, DEPTH = 16, 4, 16
TILE = SIDE * PATCH


def tile_count(shape: tuple[int, ...]) -> int:
    *batch, rows, cols = shape
    count = divide_up(rows, TILE) * divide_up(cols, TILE)
    for length in batch:
        count *= length
    return count


def stage(buffer: Any, matrix: Any, first_row: int, first_col: int) -> None:
    """Fill `buffer` from `matrix`, with zeros beyond its edges, reading along its rows or columns
    as they lie in memory."""
    by_rows = abs(matrix.strides[1]) <= abs(matrix.strides[0])
    for position in ox.block.stride(DEPTH * TILE):
        down, across = divmod(position, TILE) if by_rows else divmod(position, DEPTH)[::-1]
        row, col = first_row + down, first_col + across
        inside = row < matrix.shape[0] and col < matrix.shape[1]
        buffer[down, across] = buffer.dtype.type(matrix[row, col] if inside else 0)


@ox.kernel(block=(SIDE, SIDE), negative_indices=False)
def tiled_matmul(
    a: ox.Array, b: ox.Array, c: ox.Mut, accumulator: ox.Const[Any], exact: ox.Const[Any]
) -> None:
    """The operands have the batch axes of `c`. The sums are cast to `exact`, then to its dtype."""
    rows, cols = c.shape[-2:]
    batch, tile = divmod(ox.block_idx.x, divide_up(rows, TILE) * divide_up(cols, TILE))
    top, left = (at * TILE for at in divmod(tile, divide_up(cols, TILE)))
    a, b, c = (part(array, batch, c.ndim - 2) for array in (a, b, c))

    # The extra column puts the elements of one column in different banks.
    slice_a, slice_b = (
        ox.shared((DEPTH, TILE + 1), accumulator),
        ox.shared((DEPTH, TILE + 1), accumulator),
    )
    downs = [ox.thread_idx.y + SIDE * i for i in range(PATCH)]
    acrosses = [ox.thread_idx.x + SIDE * j for j in range(PATCH)]
    totals = np.zeros((PATCH, PATCH), accumulator)
    for depth in range(0, a.shape[1], DEPTH):
        stage(slice_a, a.T, depth, top)
        stage(slice_b, b, depth, left)
        ox.block.sync()
        for k in range(DEPTH):
            from_a, from_b = [slice_a[k, i] for i in downs], [slice_b[k, j] for j in acrosses]
            for i, x in enumerate(from_a):
                for j, y in enumerate(from_b):
                    totals[i, j] += x * y
        ox.block.sync()

    for i, down in enumerate(downs):
        for j, across in enumerate(acrosses):
            if top + down < rows and left + across < cols:
                c[top + down, left + across] = c.dtype.type(exact.type(totals[i, j]))
