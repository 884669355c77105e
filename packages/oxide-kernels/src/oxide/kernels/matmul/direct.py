"""The variants whose threads read straight from memory: for tiny products, and for a short K."""

import math
from collections.abc import Iterator
from functools import partial

from oxide.kernels.dispatch.indexing import FastUnravel32, ceil_div
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import direct, short_k
from oxide.kernels.gemm.layouts import nearest_order
from oxide.kernels.gemm.short_k import VECTOR
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import with_traffic

# In nanoseconds, as measured on Hopper.
_LAUNCH, _ROUND_TRIP = 2000, 280
_TERM, _ELEMENT = 0.085, 0.25
"""For each of an SM's, in the direct kernel."""
_STRIDED_TERM = 0.5
"""More, if the threads of a warp read different cache lines."""
_VECTOR_LOAD, _FMA, _THREAD = 0.07, 0.005, 0.5
"""For each of an SM's, in the kernel for a short K."""
_MAX_SHORT_K = 32


def estimates(problem: Problem) -> Iterator[Estimate]:
    (m, n, k), sm_count = problem.mnk, problem.device.sm_count
    elements = max(problem.batch * m * n, 1)
    slices = 1 << direct.log_slices(elements, k)
    rounds = ceil_div(k, slices * direct.IN_FLIGHT)
    threads = ceil_div(ceil_div(elements * slices, direct.THREADS), sm_count) * direct.THREADS
    lanes = min(direct.THREADS // slices, 32)
    lines = max(min(lanes, n) if problem.b.order == "F" else 32 / lanes, lanes / max(n, 1))
    term = _TERM + _STRIDED_TERM * lines / 32 * min(k / 32, 1)
    work = threads * (rounds * direct.IN_FLIGHT * term + _ELEMENT)
    yield Estimate(
        _LAUNCH + rounds * _ROUND_TRIP + with_traffic(problem, work), "direct", run_direct
    )

    if problem.suits_skinny and k <= _MAX_SHORT_K:
        steps, size = ceil_div(k, VECTOR), max(problem.accumulator.itemsize // 4, 1)
        parts = 1 + 2 * (problem.accumulator.kind == "c")
        loads = [1 if _has_vectors(problem, which) else VECTOR for which in range(3)]
        wide = loads[2] if problem.b.order == "C" else loads[1]
        for rows in 1, VECTOR:
            threads = problem.batch * ceil_div(m, rows) * ceil_div(n, VECTOR)
            accesses = steps * (
                loads[0] * (rows if problem.a.order == "C" else VECTOR)
                + max(loads[1], wide) * VECTOR
            )
            each = (
                accesses + 2 * rows * min(loads[2], 2)
            ) * _VECTOR_LOAD + steps * rows * VECTOR**2 * _FMA * parts
            work = ceil_div(threads, sm_count) * (each * size + _THREAD)
            time = (
                _LAUNCH + steps * _ROUND_TRIP * (1 + (max(loads) > 1)) + with_traffic(problem, work)
            )
            yield Estimate(time, f"short-{rows}x{VECTOR}", partial(run_short_k, rows, loads[2] > 1))


def _has_vectors(problem: Problem, which: int) -> bool:
    """Whether the lines of A, B or C are likely to be whole, aligned vectors."""
    (m, n, k), (a, b) = problem.mnk, problem[1:3]
    length = ((k if a.order == "C" else m), (n if b.order == "C" else k), n)[which]
    is_aligned = (a.is_aligned, b.is_aligned, b.is_aligned or b.order == "F")[which]
    return length % VECTOR == 0 and (is_aligned or length <= _MAX_SHORT_K)


def run_direct(plan: Plan, gemm: Gemm) -> None:
    direct.multiply(plan, *gemm[:5])


def run_short_k(rows: int, interleaves: bool, plan: Plan, gemm: Gemm) -> None:
    a, b, c, op, accumulator, _ = gemm
    blocks = *c.shape[:-2], ceil_div(c.shape[-2], rows), ceil_div(c.shape[-1], VECTOR)
    launch = short_k.gemm_short_k.configure(ceil_div(math.prod(blocks), short_k.THREADS))
    orders = nearest_order(a), nearest_order(b)
    plan.launch(
        launch, a, b, c, op, accumulator, orders, rows, interleaves, FastUnravel32.of(blocks)
    )
