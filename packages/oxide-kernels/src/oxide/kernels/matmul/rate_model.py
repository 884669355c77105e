"""A simple cost model, for the kernels that `cost_model` does not cover."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.matmul.cost_model import shape_of
from oxide.kernels.matmul.problem import Estimate, GemmVariant, Problem
from oxide.kernels.matmul.sm90_costs import COSTS
from oxide.kernels.matmul.variants import MIN_K_SLICE, run_split_k

# In nanoseconds, as measured on Hopper.
_SECOND_LAUNCH = 3500
"""The reduction of a split-K, on the device."""
_DRAM = 1 / 3000
"""For each byte of A, B and C, on an H100."""


class Candidate(NamedTuple):
    """A kernel's launch for a product."""

    name: str
    variant: GemmVariant
    ctas: int
    fixed_time: float
    mainloop_time: float
    ctas_per_sm: int = 1


def tiled(
    problem: Problem, kind: str, config: GemmConfig, variant: GemmVariant, rate: float
) -> Candidate:
    """`rate` is the multiply-adds that one SM does in a nanosecond."""
    (m, n, k), area = problem.mnk, config.m * config.n
    ctas = max(problem.batch * ceil_div(m, config.m) * ceil_div(n, config.n), 1)
    waves = ceil_div(ctas, problem.device.sm_count)
    fixed_time = 1.5 * COSTS.launch + waves * area / 10
    return Candidate(f"{kind}-{config.name}", variant, ctas, fixed_time, waves * k * area / rate)


def copy_time(problem: Problem) -> float:
    """Of `tensor_core_operands`."""
    shape = shape_of(problem)
    return shape.a.copy_time() + shape.b.copy_time()


def with_traffic(problem: Problem, time: float) -> float:
    """A kernel's `time`, overlapped with that of reading the operands and writing the result."""
    (m, n, _), (in_a, in_b) = problem.mnk, problem.elements
    a_size, b_size = problem.a.dtype.itemsize, problem.b.dtype.itemsize
    # C's dtype is not known here, and is seldom narrower than the operands'.
    in_c = problem.batch * m * n * max(a_size, b_size)
    traffic = _DRAM * (in_a * a_size + in_b * b_size + in_c)
    return float((time**3 + traffic**3) ** (1 / 3))


def with_split_k(problem: Problem, candidate: Candidate) -> Iterator[Estimate]:
    """The candidate, and also with split-K if it would leave SMs idle."""
    name, variant, ctas, fixed_time, mainloop_time, ctas_per_sm = candidate
    m, n, k = problem.mnk
    elements = problem.batch * m * n
    yield Estimate(fixed_time + with_traffic(problem, mainloop_time), name, variant)
    splits = min(problem.device.sm_count * ctas_per_sm // ctas, k // MIN_K_SLICE)
    if splits > 1 and elements and problem.suits_split_k:
        partials = 4 * _DRAM * splits * elements * problem.accumulator.itemsize
        time = with_traffic(problem, mainloop_time / splits)
        time += fixed_time + _SECOND_LAUNCH + partials
        yield Estimate(time, f"{name}-parts", partial(run_split_k, splits, variant))
