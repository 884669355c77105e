"""The variants whose threads read straight from memory: for tiny products, and for a short K."""

import math
from collections.abc import Iterator
from functools import partial

from oxide.kernels.dispatch.indexing import FastUnravel32, ceil_div
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import direct, short_k
from oxide.kernels.gemm.config import LINE_BYTES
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
_VECTOR_LOAD, _SCALAR_LOADS, _VECTOR_STORE, _SCALAR_STORES = 0.07, 0.12, 0.1, 0.22
"""For each of an SM's vectors in the kernel for a short K, whole or as single elements."""
_FMA, _THREAD = 0.005, 0.5
_CONFLICT = 0.5
"""More for a load of B, if every thread of a warp reads the same banks of L1."""
_MAX_SHORT_K = 32


def estimates(problem: Problem) -> Iterator[Estimate]:
    (m, n, k), sm_count = problem.mnk, problem.device.sm_count
    elements = max(problem.batch * m * n, 1)
    slices = 1 << direct.log_slices(elements, k)
    rounds = ceil_div(k, slices * direct.IN_FLIGHT)
    threads = ceil_div(ceil_div(elements * slices, direct.THREADS), sm_count) * direct.THREADS
    lanes = min(direct.THREADS // slices, 32)
    # A warp's threads take so many elements of C, and the rest of its lanes go along K.
    in_a = lanes / max(n, 1) if problem.a.order == "C" else 32 / lanes
    lines = max(in_a, min(lanes, n) if problem.b.order == "F" else 32 / lanes)
    term = _TERM + _STRIDED_TERM * lines / 32 * min(k / 32, 1)
    term *= max(problem.accumulator.itemsize // 8, 1)
    work = threads * (rounds * direct.IN_FLIGHT * term + _ELEMENT)
    yield Estimate(
        _LAUNCH + rounds * _ROUND_TRIP + with_traffic(problem, work), "direct", run_direct
    )
    if problem.suits_skinny and k <= _MAX_SHORT_K:
        interleaves = not _has_vectors(problem, 2)
        for rows in 1, VECTOR:
            time, run = _short_k_time(problem, rows), partial(run_short_k, rows, interleaves)
            yield Estimate(time, f"short-{rows}x{VECTOR}", run)


def _short_k_time(problem: Problem, rows: int) -> float:
    (m, n, k), accumulator = problem.mnk, problem.accumulator
    in_a, in_b, in_c = (_has_vectors(problem, which) for which in range(3))
    in_b = in_b and (in_c or problem.b.order == "F")
    steps, across = ceil_div(k, VECTOR), ceil_div(n, VECTOR)
    # A last step that is not whole loads single elements.
    whole = k // VECTOR / steps
    loads = sum(
        count * (_SCALAR_LOADS + has_vectors * whole * (_VECTOR_LOAD - _SCALAR_LOADS))
        for count, has_vectors in ((rows, in_a), (VECTOR, in_b))
    )
    if problem.b.order == "F":
        stride = k * problem.b.dtype.itemsize * (VECTOR if in_c else 1)
        conflicts = min(across / 32, 1) * (math.gcd(stride, LINE_BYTES) / LINE_BYTES) ** 2
        loads += VECTOR * _CONFLICT * conflicts
    fmas = rows * VECTOR**2 * _FMA * (1 + (accumulator.kind == "c"))
    # Single elements are slower to store in short rows, and if a warp's do not fill a cache line.
    scattering = max(1 + min(32 // across, 8), 4 / problem.b.dtype.itemsize)
    stores = rows * (_VECTOR_STORE if in_c else _SCALAR_STORES * scattering)
    each = (steps * (loads + fmas) + stores) * (accumulator.itemsize // 4) + _THREAD
    threads = ceil_div(problem.batch * ceil_div(m, rows) * across, problem.device.sm_count)
    latency = steps * _ROUND_TRIP * (1 if in_a and in_b else 2)
    return _LAUNCH + latency + with_traffic(problem, threads * each)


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
