"""GEMV: a row times a matrix, for any dtype, in the time that it takes to read the matrix once."""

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
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import with_traffic
from oxide.kernels.matmul.variants import run_transposed

_THREADS = 256
_WARPS = _THREADS // ox.warp.size
_IN_FLIGHT = 4
"""The vectors of B that a thread loads before it uses the first."""
_LANES_N = 8
"""This many vectors make a cache line."""

# In nanoseconds, as measured on Hopper.
_LAUNCH, _CTA, _ROUND_TRIP = 2000, 1200, 900
_CTAS_PER_SM, _UNALIGNED = 4, 2


def estimates(problem: Problem) -> Iterator[Estimate]:
    if problem.suits_gemv[0]:
        yield Estimate(_time(problem), "thin", run_gemv)
    elif problem.suits_gemv[1]:
        run = partial(run_transposed, run_gemv)
        yield Estimate(_time(problem.transposed), "thin-transposed", run)


def _time(problem: Problem) -> float:
    """A CTA's threads wait for their loads once in each round, and a few CTAs share an SM."""
    (_, n, k), b = problem.mnk, problem.b
    ctas = max(problem.batch * ceil_div(n, _tile_n(b.order, b.dtype)), 1)
    per_round = (
        ox.warp.size * _vector_width(b.dtype) if b.order == "F" else 2 * _THREADS // _LANES_N
    )
    rounds = ceil_div(k, _IN_FLIGHT * per_round) * (1 if b.is_aligned else _UNALIGNED)
    waves = ceil_div(ctas, _CTAS_PER_SM * problem.device.sm_count)
    return _LAUNCH + with_traffic(problem, waves * (_CTA + rounds * _ROUND_TRIP))


def run_gemv(plan: Plan, gemm: Gemm) -> None:
    a, b, c, op, accumulator, _ = gemm
    kernel = gemv_k_major if nearest_order(b) == "F" else gemv_n_major
    launch = kernel.configure(count_tiles(c, (1, _tile_n(nearest_order(b), b.dtype))))
    plan.launch(launch, a, b, c, op, accumulator)


def _tile_n(order: Order, dtype: DType) -> int:
    """The columns that a CTA computes, for a B of that order and dtype."""
    return _WARPS if order == "F" else _LANES_N * _vector_width(dtype)


def _vector_width(dtype: DType) -> int:
    return min(VECTOR_BYTES // dtype.itemsize, 8)


@hand_tuned(block=_THREADS)
def gemv_k_major(
    a: ox.Array, b: ox.Array, c: ox.Mut, op: EpilogueOp, dtype: ox.Const[DType]
) -> None:
    """One warp for each column of a column-major B. Sums are in `dtype`."""
    assert a.shape[-1] == b.shape[-2]
    batch, position = split_batch(c, ox.block_idx.x, ceil_div(c.shape[-1], _WARPS))
    fused, (a, b, c) = op_at(op, c, batch), (matrix_at(x, batch) for x in (a, b, c))
    col, width = position * _WARPS + ox.warp.index_in_block(), _vector_width(b.dtype)
    row, column, total = a[0], b[:, min(col, b.shape[1] - 1)], dtype.type(0)
    stride = ox.warp.size * width
    ox.grid.wait_for_previous()
    for first in range(ox.warp.rank * width, len(column), _IN_FLIGHT * stride):
        starts = [first + n * stride for n in range(_IN_FLIGHT)]
        vectors = [ox.load_vector(column, k, width, fill=0) for k in starts]
        for k, vector in zip(starts, vectors, strict=True):
            for p, q in zip(ox.load_vector(row, k, width, fill=0), vector, strict=True):
                total += dtype.type(p) * dtype.type(q)
    total = ox.warp.reduce(operator.add, total)
    if ox.warp.rank == 0:
        store_element(c, fused, total, 0, col)


@hand_tuned(block=_THREADS)
def gemv_n_major(
    a: ox.Array, b: ox.Array, c: ox.Mut, op: EpilogueOp, dtype: ox.Const[DType]
) -> None:
    """One CTA for each strip of a row-major B. Groups of threads take its rows in turn."""
    assert a.shape[-1] == b.shape[-2]
    width, groups = _vector_width(b.dtype), _THREADS // _LANES_N
    strip = _LANES_N * width
    batch, position = split_batch(c, ox.block_idx.x, ceil_div(c.shape[-1], strip))
    fused, (a, b, c) = op_at(op, c, batch), (matrix_at(x, batch) for x in (a, b, c))
    group, lane = divmod(ox.block.rank, _LANES_N)
    row, col, acc = a[0], position * strip + lane * width, np.zeros(width, dtype)
    partials = ox.shared((groups, strip), dtype)
    ox.grid.wait_for_previous()

    def accumulate(ks: list[int]) -> None:
        vectors = [ox.load_vector(b[k], col, width, fill=0) for k in ks]
        for k, vector in zip(ks, vectors, strict=True):
            for j, q in enumerate(vector):
                acc[j] += dtype.type(row[k]) * dtype.type(q)

    stride = 2 * _IN_FLIGHT * groups
    whole = len(b) - len(b) % stride
    for first in range(0, whole, stride):
        accumulate([first + group + n for n in range(0, stride, groups)])
    for k in range(whole + group, len(b), groups):
        accumulate([k])

    ox.store_vector(partials[group], lane * width, [*acc])
    ox.block.sync()
    if (j := ox.block.rank) < strip:
        total = dtype.type(0)
        for each in partials:
            total += each[j]
        store_element(c, fused, total, 0, position * strip + j)
