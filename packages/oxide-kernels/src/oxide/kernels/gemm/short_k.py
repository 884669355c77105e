"""The GEMM for a short K, in which each thread reads its few operands straight from memory.

It needs no shared memory and no barrier, so with aligned vectors it runs as fast as a copy.
"""

from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import FastUnravel32
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.epilogues import EpilogueOp, apply_op, op_at
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.schedulers import matrix_at

THREADS, VECTOR = 128, 4


@hand_tuned(block=THREADS)
def gemm_short_k(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    op: EpilogueOp,
    dtype: ox.Const[DType],
    orders: tuple[Order, Order],
    rows: ox.Const[int],
    blocks: FastUnravel32,
) -> None:
    """A thread computes one of the `blocks` of C: a vector in each of so many `rows`."""
    position = ox.u32(ox.block_idx.x) * THREADS + ox.u32(ox.block.rank)
    *outer, down, across = map(int, blocks.indices(position))
    batch, m, n = tuple(outer), down * rows, across * VECTOR
    fused, (a, b, c) = op_at(op, c, batch), (matrix_at(x, batch) for x in (a, b, c))
    acc = np.zeros((rows, VECTOR), dtype)
    ox.grid.wait_for_previous()
    if position >= blocks.size:
        return
    for k in range(0, len(b), VECTOR):
        left = _block(a, orders[0], (m, k), (rows, VECTOR))
        right = _block(b, orders[1], (k, n), (VECTOR, VECTOR))
        for i in ox.unroll(range(rows)):
            for along in ox.unroll(range(VECTOR)):
                for j in ox.unroll(range(VECTOR)):
                    acc[i, j] += dtype.type(left[i][along]) * dtype.type(right[along][j])
    for i in ox.unroll(range(rows)):
        if m + i < len(c) and n + VECTOR <= c.shape[1]:
            results = [apply_op(c, fused, acc[i, j], m + i, n + j) for j in range(VECTOR)]
            ox.store_vector(c[m + i], n, results)
        elif m + i < len(c):
            for j in ox.unroll(range(VECTOR - 1)):
                if n + j < c.shape[1]:
                    c[m + i, n + j] = apply_op(c, fused, acc[i, j], m + i, n + j)


def _block(
    matrix: ox.Array, order: Order, corner: tuple[int, int], shape: tuple[int, int]
) -> tuple[tuple[Any, ...], ...]:
    """The rows of a block, with zeros for what lies beyond the matrix."""
    lines = matrix.T if order == "F" else matrix
    (first, at), (count, length) = oriented(order, *corner), oriented(order, *shape)
    if (first <= len(lines) - count) & (at <= lines.shape[1] - length):
        found = tuple(ox.load_vector(lines[first + i], at, length) for i in range(count))
    else:
        zero = lines.dtype.type(0)
        found = tuple(
            tuple(
                lines[first + i, at + j]
                if (first + i < len(lines)) & (at + j < lines.shape[1])
                else zero
                for j in range(length)
            )
            for i in range(count)
        )
    return tuple(zip(*found, strict=True)) if order == "F" else found
