"""Kernels with no tiles, in which a few threads add up the terms of each element of C.

`gemm_direct` is for products so small that only latency counts. `reduce_splits` is the second
kernel of a split-K whose partial sums are whole copies of C.
"""

from collections.abc import Callable
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import FastUnravel, ceil_div, minimum
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.gemm.epilogues import EpilogueOp, apply_op, op_at
from oxide.kernels.gemm.schedulers import matrix_at

THREADS, IN_FLIGHT = 256, 8
"""In a CTA, and the terms that a thread loads before it adds the first."""
_MAX_LOG_SLICES = 8
_MIN_THREADS = 2**16
"""Elements are not shared among more threads than it takes to have about so many."""


def log_slices(elements: int, terms: int) -> int:
    """The logarithm of the threads for an element: enough that each waits for its loads once."""
    wanted = minimum(ceil_div(terms, IN_FLIGHT), ceil_div(2 * _MIN_THREADS, elements))
    return minimum(abs(wanted - 1).bit_length(), _MAX_LOG_SLICES)


def multiply(
    plan: Plan, a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView, op: EpilogueOp, dtype: DType
) -> None:
    """`c = op(a @ b)`, with sums of `dtype`."""
    _launch(plan, gemm_direct, (a, b, dtype), a.shape[-1], c, op)


def reduce_splits(plan: Plan, partials: rt.ArrayView, c: rt.ArrayView, op: EpilogueOp) -> None:
    """`c = op(partials.sum(0))`, for dense `partials`."""
    splits = partials.shape[0]
    _launch(plan, add_splits, (partials.reshape(splits, -1),), splits, c, op)


def _launch(
    plan: Plan,
    kernel: ox.Kernel,
    args: tuple[Any, ...],
    terms: int,
    c: rt.ArrayView,
    op: EpilogueOp,
) -> None:
    log = log_slices(c.size, terms)
    launch = kernel.configure(ceil_div(c.size, THREADS >> log))
    plan.launch(launch, *args, c, op, FastUnravel.of(c.shape), log)


@hand_tuned(block=THREADS, min_blocks=2)
def gemm_direct(
    a: ox.Array,
    b: ox.Array,
    dtype: ox.Const[DType],
    c: ox.Mut,
    op: EpilogueOp,
    elements: FastUnravel,
    log: int,
) -> None:
    *batch, row, col = elements.indices(min(_position(log), elements.size - 1))
    left, right = matrix_at(a, tuple(batch))[row], matrix_at(b, tuple(batch))[:, col]
    assert len(left) == len(right)
    _store_sum(
        lambda k: dtype.type(left[k]) * dtype.type(right[k]), len(left), dtype, c, op, elements, log
    )


@hand_tuned(block=THREADS)
def add_splits(
    partials: ox.Array, c: ox.Mut, op: EpilogueOp, elements: FastUnravel, log: int
) -> None:
    splits = partials[:, min(_position(log), partials.shape[1] - 1)]
    _store_sum(lambda split: splits[split], len(splits), splits.dtype, c, op, elements, log)


def _position(log: int) -> int:
    """This thread's element of C. Adjacent threads have adjacent ones."""
    width = THREADS >> (log & 15)
    return ox.block_idx.x * width + (ox.block.rank & width - 1)


def _store_sum(
    term: Callable[[int], Any],
    terms: int,
    dtype: DType,
    c: ox.Mut,
    op: EpilogueOp,
    elements: FastUnravel,
    log: int,
) -> None:
    """Each of `2**log` threads adds a slice of the terms, and a tree adds those sums."""
    slices, rank, total = 1 << (log & 15), ox.block.rank, dtype.type(0)
    sums = ox.shared(THREADS, dtype)
    ox.grid.wait_for_previous()
    for first in range(rank * slices // THREADS, terms, slices * IN_FLIGHT):
        # Loading the last term again, in place of a branch, keeps all the loads in flight.
        mine = [first + n * slices for n in range(IN_FLIGHT)]
        values = [term(min(n, terms - 1)) for n in mine]
        for n, value in ox.unroll(zip(mine, values, strict=True)):
            total = total + value if n < terms else total
    for level in range(log & 15):
        half = THREADS // 2 >> level
        if half <= rank < 2 * half:
            sums[rank] = total
        ox.block.sync()
        if rank < half:
            total += sums[rank + half]
    if rank * slices < THREADS and (position := _position(log)) < elements.size:
        at = elements.indices(position)
        c[at] = apply_op(c, op_at(op, c, at[:-2]), total, *at[-2:])
