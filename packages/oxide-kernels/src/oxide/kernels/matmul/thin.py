"""Products with a few rows, whose time is that of reading `b` once. They take any dtype."""

import operator
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.batches import matrices_at, put, split_position

MOST_ROWS = 4
THREADS = 256
WARPS = THREADS // ox.warp.size
IN_FLIGHT = 4
"""Vectors of `b` that a thread asks for before it uses one."""
LANES_ACROSS = 8
"""So many vectors make a line of the cache."""


def vector_length(itemsize: int) -> int:
    return min(16 // itemsize, 8)


@ox.kernel(block=THREADS, negative_indices=False)
def down_columns(
    a: ox.Array, b: ox.Array, c: ox.Mut, epilogue: Any, rows: ox.Const[int], wide: ox.Const[Any]
) -> None:
    """A warp for each column of `b`, which should be contiguous. `a` has at most `rows`."""
    assert a.shape[-1] == b.shape[-2]
    batch, position = split_position(c, ox.block_idx.x, divide_up(c.shape[-1], WARPS))
    a, b, c = matrices_at(batch, a, b, c)
    col, length = position * WARPS + ox.warp.index_in_block(), vector_length(b.itemsize)
    column, totals = b[:, min(col, b.shape[1] - 1)], np.zeros(rows, wide)
    lines = [a[min(row, len(a) - 1)] for row in range(rows)]
    turn = ox.warp.size * length
    for first in range(ox.warp.rank * length, len(column), IN_FLIGHT * turn):
        starts = [first + n * turn for n in range(IN_FLIGHT)]
        vectors = [ox.load_vector(column, start, length, fill=0) for start in starts]
        for start, vector in zip(starts, vectors, strict=True):
            for row, line in enumerate(lines):
                for p, q in zip(ox.load_vector(line, start, length, fill=0), vector, strict=True):
                    totals[row] += wide.type(p) * wide.type(q)
    for row in ox.unroll(range(rows)):
        total = ox.warp.reduce(operator.add, totals[row])
        if ox.warp.rank == 0:
            put(c, epilogue, total, row, col)


@ox.kernel(block=THREADS, negative_indices=False)
def along_rows(
    a: ox.Array, b: ox.Array, c: ox.Mut, epilogue: Any, rows: ox.Const[int], wide: ox.Const[Any]
) -> None:
    """A block for each strip of `b`, whose rows should be contiguous. `a` has at most `rows`."""
    assert a.shape[-1] == b.shape[-2]
    length, groups = vector_length(b.itemsize), THREADS // LANES_ACROSS
    strip = LANES_ACROSS * length
    batch, position = split_position(c, ox.block_idx.x, divide_up(c.shape[-1], strip))
    a, b, c = matrices_at(batch, a, b, c)
    group, lane = divmod(ox.block.rank, LANES_ACROSS)
    col, totals = position * strip + lane * length, np.zeros((rows, length), wide)
    lines = [a[min(row, len(a) - 1)] for row in range(rows)]

    def add(depths: list[int]) -> None:
        vectors = [ox.load_vector(b[k], col, length, fill=0) for k in depths]
        for k, vector in zip(depths, vectors, strict=True):
            for row, line in enumerate(lines):
                for at, q in enumerate(vector):
                    totals[row, at] += wide.type(line[k]) * wide.type(q)

    turn = 2 * IN_FLIGHT * groups
    whole = len(b) - len(b) % turn
    for first in range(0, whole, turn):
        add([first + group + n for n in range(0, turn, groups)])
    for k in range(whole + group, len(b), groups):
        add([k])

    partials = ox.shared((groups, rows, strip), wide)
    for row in ox.unroll(range(rows)):
        ox.store_vector(partials[group, row], lane * length, [*totals[row]])
    ox.block.sync()
    for element in ox.block.stride(rows * strip):
        row, at = divmod(element, strip)
        total = wide.type(0)
        for partial in partials:
            total += partial[row, at]
        put(c, epilogue, total, row, position * strip + at)
