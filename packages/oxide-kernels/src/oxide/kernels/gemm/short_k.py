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
from oxide.kernels.gemm.layouts import Order
from oxide.kernels.gemm.schedulers import matrix_at
from oxide.kernels.gemm.simt import multiply_add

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
    interleaves: ox.Const[bool],
    blocks: FastUnravel32,
) -> None:
    """A thread computes one of the `blocks` of C: `VECTOR` elements in each of so many `rows`.

    They are adjacent, unless it `interleaves` them with its neighbours' so that stores of single
    elements coalesce.
    """
    position = ox.u32(ox.block_idx.x) * THREADS + ox.u32(ox.block.rank)
    *outer, down, across = map(int, blocks.indices(position))
    batch, spacing = tuple(outer), int(blocks.inner[-1].value)
    ms = [down * rows + i for i in range(rows)]
    ns = [across + j * spacing if interleaves else across * VECTOR + j for j in range(VECTOR)]
    fused, (a, b, c) = op_at(op, c, batch), (matrix_at(x, batch) for x in (a, b, c))
    acc = np.zeros((rows, VECTOR), dtype)
    assert min(a.size, b.size) > 0
    ox.grid.wait_for_previous()
    if position >= blocks.size:
        return
    for k in range(0, len(b), VECTOR):
        left = _block(a, orders[0] == "C", ms, True, k)
        right = _block(b.T, orders[1] == "F", ns, not interleaves, k)
        for i in ox.unroll(range(rows)):
            for along in ox.unroll(range(VECTOR)):
                for j in ox.unroll(range(VECTOR)):
                    factors = dtype.type(left[i][along]), dtype.type(right[j][along])
                    acc[i, j] = multiply_add(acc[i, j], *factors)
    for i, m in ox.unroll(enumerate(ms)):
        if not interleaves and m < len(c) and ns[-1] < c.shape[1]:
            results = [apply_op(c, fused, acc[i, j], m, n) for j, n in enumerate(ns)]
            ox.store_vector(c[m], ns[0], results)
        elif m < len(c):
            for j, n in ox.unroll(enumerate(ns if interleaves else ns[:-1])):
                if n < c.shape[1]:
                    c[m, n] = apply_op(c, fused, acc[i, j], m, n)


def _block(
    matrix: ox.Array, is_k_major: bool, rows: list[int], are_adjacent: bool, k: int
) -> tuple[tuple[Any, ...], ...]:
    """`VECTOR` elements of each of the `rows`, from column `k`. Those beyond the matrix are zeros,
    or for rows that are not adjacent, the last row's."""
    (count, length), ks, zero = matrix.shape, range(VECTOR), matrix.dtype.type(0)
    rows = rows if are_adjacent else [min(row, count - 1) for row in rows]
    if (k <= length - VECTOR) & (rows[-1] < count):
        if is_k_major:
            return tuple(ox.load_vector(matrix[row], k, VECTOR) for row in rows)
        if are_adjacent:
            columns = [ox.load_vector(matrix[:, k + i], rows[0], len(rows)) for i in ks]
            return tuple(zip(*columns, strict=True))
    return tuple(
        tuple(matrix[row, k + i] if (row < count) & (k + i < length) else zero for i in ks)
        for row in rows
    )
