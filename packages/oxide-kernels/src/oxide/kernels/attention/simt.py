"""Attention without tensor cores, for any chip, float dtype, head size and strides."""

import math
import operator

import numpy as np

import oxide.lang as ox
from oxide.kernels.attention.schedulers import tile_of_cta
from oxide.kernels.attention.softmax import LANE_COLS, LOG2_E, WARP_COLS, Real, recompute_rows
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.plan import hand_tuned

WARPS, WARP_M = 8, 4
TILE = ox.warp.size
"""A CTA has this many queries. It takes as many keys at once, and as many of their elements."""


def dot_products(
    q: ox.Array, k: ox.Array, first_query: int, first_key: int, rows: list[int], dtype: DType
) -> ox.Mut:
    """The dot products of this warp's queries with this lane's key. The whole CTA calls it."""
    queries, keys = ox.shared((TILE, TILE), dtype), ox.shared((TILE, TILE + 1), dtype)
    lane, dots = ox.warp.rank, np.zeros(WARP_M, dtype)
    for first in range(0, q.shape[1], TILE):
        for tile, matrix, start in ox.unroll(((queries, q, first_query), (keys, k, first_key))):
            for row in ox.unroll(rows):
                exists = start + row < len(matrix) and first + lane < matrix.shape[1]
                tile[row, lane] = dtype.type(matrix[start + row, first + lane]) if exists else 0
        ox.block.sync()
        for at in range(TILE):
            for n, row in ox.unroll(enumerate(rows)):
                dots[n] += queries[row, at] * keys[lane, at]
        ox.block.sync()
    return dots


@hand_tuned(block=WARPS * TILE)
def attention_simt(
    q: ox.Array, k: ox.Array, v: ox.Array, out: ox.Mut, scale: Real, causal: ox.Const[bool]
) -> None:
    """A warp has four queries. For each tile its lanes take a key each, then columns of the values.

    It computes in the type of `scale`. The grid's y counts slices of `WARP_COLS` columns.
    """
    head, first_query = tile_of_cta(q, k, v, out, TILE)
    q, k, v, out = head
    dtype, lane = np.dtype(type(scale)), ox.warp.rank
    rows = [ox.warp.index_in_block() * WARP_M + n for n in range(WARP_M)]
    cols = [ox.block_idx.y * WARP_COLS + n * TILE + lane for n in range(LANE_COLS)]
    maxima = np.full(WARP_M, np.finfo(dtype).min, dtype)
    sums, acc = np.zeros(WARP_M, dtype), np.zeros((WARP_M, LANE_COLS), dtype)

    for first_key in range(0, min(len(k), first_query + TILE) if causal else len(k), TILE):
        weights = dot_products(q, k, first_query, first_key, rows, dtype)
        for n, row in ox.unroll(enumerate(rows)):
            key = first_key + lane
            is_seen = key < len(k) and not (causal and key > first_query + row)
            score = weights[n] * scale if is_seen else -math.inf
            maximum = np.fmax(maxima[n], ox.warp.reduce(np.fmax, score))
            rescale, weights[n] = math.exp(maxima[n] - maximum), math.exp(score - maximum)
            maxima[n], sums[n] = maximum, sums[n] * rescale + weights[n]
            for m in ox.unroll(range(LANE_COLS)):
                acc[n, m] *= rescale
        for key in range(min(len(v) - first_key, TILE)):
            line = v[first_key + key]
            values = [dtype.type(line[col]) if col < len(line) else 0 for col in cols]
            for n in ox.unroll(range(WARP_M)):
                weight = ox.warp.broadcast(weights[n], key)
                for m, value in ox.unroll(enumerate(values)):
                    acc[n, m] += weight * value

    for n, row in ox.unroll(enumerate(rows)):
        total = ox.warp.reduce(operator.add, sums[n])
        for m, col in ox.unroll(enumerate(cols)):
            if first_query + row < len(out) and col < out.shape[1]:
                out[first_query + row, col] = out.dtype.type(acc[n, m] / total)
    first_row, first_col = first_query + rows[0], ox.block_idx.y * WARP_COLS
    recompute_rows(head, first_row, WARP_M, first_col, ox.f64(scale) * LOG2_E, causal)
