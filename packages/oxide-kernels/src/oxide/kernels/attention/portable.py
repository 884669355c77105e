"""Attention for any chip, float dtype, head size and strides, without the tensor cores.

A warp has a few queries. In each step its lanes first take a key each, and then a few columns of
the values each.
"""

import math
import operator
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.attention.online import LOG2_E
from oxide.kernels.attention.places import place_of_block
from oxide.kernels.attention.recomputing import COLS, WIDTH, recompute_rows

WARPS, ROWS = 8, 4
SIDE = ox.warp.size
"""A block has this many queries, and takes as many keys, and of their elements, at once."""


def products(q: Any, k: Any, top: int, left: int, rows: list[int], dtype: Any) -> Any:
    """For the block: the products of this warp's queries with this lane's key."""
    queries, keys = ox.shared((SIDE, SIDE), dtype), ox.shared((SIDE, SIDE + 1), dtype)
    lane, found = ox.warp.rank, np.zeros(ROWS, dtype)
    for first in range(0, q.shape[1], SIDE):
        for tile, matrix, start in ox.unroll(((queries, q, top), (keys, k, left))):
            for row in ox.unroll(rows):
                exists = start + row < len(matrix) and first + lane < matrix.shape[1]
                tile[row, lane] = dtype.type(matrix[start + row, first + lane]) if exists else 0
        ox.block.sync()
        for at in range(SIDE):
            for n, row in ox.unroll(enumerate(rows)):
                found[n] += queries[row, at] * keys[lane, at]
        ox.block.sync()
    return found


@ox.kernel(block=WARPS * SIDE, negative_indices=False)
def portable_attention(
    q: ox.Array, k: ox.Array, v: ox.Array, out: ox.Mut, scale: Any, causal: ox.Const[bool]
) -> None:
    """It computes in the type of `scale`. The grid's y counts parts of `WIDTH` columns."""
    (q, k, v, out), top = place_of_block(q, k, v, out, SIDE)
    dtype, lane = np.dtype(type(scale)), ox.warp.rank
    rows = [ox.warp.index_in_block() * ROWS + n for n in range(ROWS)]
    cols = [ox.block_idx.y * WIDTH + n * SIDE + lane for n in range(COLS)]
    peaks = np.full(ROWS, np.finfo(dtype).min, dtype)
    sums, totals = np.zeros(ROWS, dtype), np.zeros((ROWS, COLS), dtype)

    for left in range(0, min(len(k), top + SIDE) if causal else len(k), SIDE):
        weights = products(q, k, top, left, rows, dtype)
        for n, row in ox.unroll(enumerate(rows)):
            is_seen = left + lane < len(k) and not (causal and left + lane > top + row)
            score = weights[n] * scale if is_seen else -math.inf
            peak = np.fmax(peaks[n], ox.warp.reduce(np.fmax, score))
            factor, weights[n] = math.exp(peaks[n] - peak), math.exp(score - peak)
            peaks[n], sums[n] = peak, sums[n] * factor + weights[n]
            for m in ox.unroll(range(COLS)):
                totals[n, m] *= factor
        for key in range(min(len(v) - left, SIDE)):
            line = v[left + key]
            values = [dtype.type(line[col]) if col < len(line) else 0 for col in cols]
            for n in ox.unroll(range(ROWS)):
                weight = ox.warp.broadcast(weights[n], key)
                for m, value in ox.unroll(enumerate(values)):
                    totals[n, m] += weight * value

    for n, row in ox.unroll(enumerate(rows)):
        whole = ox.warp.reduce(operator.add, sums[n])
        for m, col in ox.unroll(enumerate(cols)):
            if top + row < len(out) and col < out.shape[1]:
                out[top + row, col] = out.dtype.type(totals[n, m] / whole)
    rate = ox.f64(scale) * LOG2_E
    recompute_rows((q, k, v, out), top + rows[0], ROWS, ox.block_idx.y * WIDTH, rate, causal)
