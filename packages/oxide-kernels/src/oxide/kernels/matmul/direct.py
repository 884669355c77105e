"""The variant for products so small that only latency counts."""

from collections.abc import Iterator

from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import direct
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem

# In nanoseconds, as measured on an H100.
_LAUNCH, _ROUND_TRIP = 2000, 280
_TERM, _ELEMENT = 0.085, 0.25
"""For each of an SM's."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    m, n, k = problem.mnk
    elements = max(problem.batch * m * n, 1)
    slices = 1 << direct.log_slices(elements, k)
    rounds = ceil_div(k, slices * direct.IN_FLIGHT)
    ctas_per_sm = ceil_div(ceil_div(elements * slices, direct.THREADS), problem.device.sm_count)
    work = ctas_per_sm * direct.THREADS * (rounds * direct.IN_FLIGHT * _TERM + _ELEMENT)
    yield Estimate(_LAUNCH + rounds * _ROUND_TRIP + work, "direct", run_direct)


def run_direct(plan: Plan, gemm: Gemm) -> None:
    direct.multiply(plan, *gemm[:5])
