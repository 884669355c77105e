"""GEMV: products with M up to 4, for any dtype, which take the time of reading B once."""

import operator
from collections.abc import Iterator
from functools import partial

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.gemm.epilogues import EpilogueOp, op_at, store_element
from oxide.kernels.gemm.layouts import Order, nearest_order
from oxide.kernels.gemm.schedulers import count_tiles, matrix_at, split_batch
from oxide.kernels.matmul.cost_model import COSTS
from oxide.kernels.matmul.problem import GEMV_MAX_M, Estimate, Gemm, GemmVariant, Problem
from oxide.kernels.matmul.rate_model import Candidate, with_split_k
from oxide.kernels.matmul.variants import (
    run_transposed,
)

_THREADS = 256
_WARPS = _THREADS // ox.warp.size
_IN_FLIGHT = 4
"""The vectors of B that a thread loads before it uses the first."""
_LANES_N = 8
"""This many vectors make a cache line."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    if problem.suits_gemv[0]:
        yield from with_split_k(problem, _gemv(problem, "thin", run_gemv))
    elif problem.suits_gemv[1]:
        run = partial(run_transposed, run_gemv)
        yield from with_split_k(problem, _gemv(problem.transposed, "thin-transposed", run))


def _gemv(problem: Problem, name: str, variant: GemmVariant) -> Candidate:
    (m, n, k), tile_n = problem.mnk, _tile_n(problem.b.order, problem.b.dtype)
    ctas, itemsize = max(problem.batch * ceil_div(n, tile_n), 1), max(problem.b.dtype.itemsize, 2)
    cta_time = k * tile_n * itemsize / (30 if m == 1 else 13) * (4 / itemsize) ** 0.5
    # One CTA cannot keep enough loads in flight to use its SM's share of the bandwidth.
    waves = max(ctas / problem.device.sm_count, 2)
    return Candidate(name, variant, ctas, COSTS.launch, cta_time * waves, 4)


def run_gemv(plan: Plan, gemm: Gemm) -> None:
    a, b, c, op, accumulator, _ = gemm
    kernel = gemv_k_major if nearest_order(b) == "F" else gemv_n_major
    launch = kernel.configure(count_tiles(c, (GEMV_MAX_M, _tile_n(nearest_order(b), b.dtype))))
    plan.launch(launch, a, b, c, op, 1 if c.shape[-2] == 1 else GEMV_MAX_M, accumulator)


def _tile_n(order: Order, dtype: DType) -> int:
    """The columns that a CTA computes, for a B of that order and dtype."""
    return _WARPS if order == "F" else _LANES_N * _vector_width(dtype)


def _vector_width(dtype: DType) -> int:
    return min(VECTOR_BYTES // dtype.itemsize, 8)


@hand_tuned(block=_THREADS)
def gemv_k_major(
    a: ox.Array, b: ox.Array, c: ox.Mut, op: EpilogueOp, m: ox.Const[int], dtype: ox.Const[DType]
) -> None:
    """One warp for each column of a column-major B. A has at most `m` rows; sums are in `dtype`."""
    assert a.shape[-1] == b.shape[-2]
    batch, position = split_batch(c, ox.block_idx.x, ceil_div(c.shape[-1], _WARPS))
    fused = op_at(op, c, batch)
    a, b, c = (matrix_at(x, batch) for x in (a, b, c))
    col, width = position * _WARPS + ox.warp.index_in_block(), _vector_width(b.dtype)
    column, acc = b[:, min(col, b.shape[1] - 1)], np.zeros(m, dtype)
    rows = [a[min(i, len(a) - 1)] for i in range(m)]
    stride = ox.warp.size * width
    for first in range(ox.warp.rank * width, len(column), _IN_FLIGHT * stride):
        starts = [first + n * stride for n in range(_IN_FLIGHT)]
        vectors = [ox.load_vector(column, k, width, fill=0) for k in starts]
        for k, vector in zip(starts, vectors, strict=True):
            for i, row in enumerate(rows):
                for p, q in zip(ox.load_vector(row, k, width, fill=0), vector, strict=True):
                    acc[i] += dtype.type(p) * dtype.type(q)
    for i in ox.unroll(range(m)):
        total = ox.warp.reduce(operator.add, acc[i])
        if ox.warp.rank == 0:
            store_element(c, fused, total, i, col)


@hand_tuned(block=_THREADS)
def gemv_n_major(
    a: ox.Array, b: ox.Array, c: ox.Mut, op: EpilogueOp, m: ox.Const[int], dtype: ox.Const[DType]
) -> None:
    """One CTA for each strip of a row-major B. Groups of threads take its rows in turn."""
    assert a.shape[-1] == b.shape[-2]
    width, groups = _vector_width(b.dtype), _THREADS // _LANES_N
    strip = _LANES_N * width
    batch, position = split_batch(c, ox.block_idx.x, ceil_div(c.shape[-1], strip))
    fused = op_at(op, c, batch)
    a, b, c = (matrix_at(x, batch) for x in (a, b, c))
    group, lane = divmod(ox.block.rank, _LANES_N)
    col, acc = position * strip + lane * width, np.zeros((m, width), dtype)
    rows = [a[min(i, len(a) - 1)] for i in range(m)]

    def accumulate(ks: list[int]) -> None:
        vectors = [ox.load_vector(b[k], col, width, fill=0) for k in ks]
        for k, vector in zip(ks, vectors, strict=True):
            for i, row in enumerate(rows):
                for j, q in enumerate(vector):
                    acc[i, j] += dtype.type(row[k]) * dtype.type(q)

    stride = 2 * _IN_FLIGHT * groups
    whole = len(b) - len(b) % stride
    for first in range(0, whole, stride):
        accumulate([first + group + n for n in range(0, stride, groups)])
    for k in range(whole + group, len(b), groups):
        accumulate([k])

    partials = ox.shared((groups, m, strip), dtype)
    for i in ox.unroll(range(m)):
        ox.store_vector(partials[group, i], lane * width, [*acc[i]])
    ox.block.sync()
    for element in ox.block.stride(m * strip):
        i, j = divmod(element, strip)
        total = dtype.type(0)
        for each in partials:
            total += each[i, j]
        store_element(c, fused, total, i, position * strip + j)
