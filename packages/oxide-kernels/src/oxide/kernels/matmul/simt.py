"""The variants of the SIMT kernel, which can compute any product."""

from collections.abc import Iterator
from functools import partial

from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import epilogues, simt
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.layouts import nearest_order
from oxide.kernels.gemm.loaders.strided import StridedLoader
from oxide.kernels.gemm.schedulers import Schedule, swizzled
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import tiled, with_split_k


def estimates(problem: Problem) -> Iterator[Estimate]:
    itemsize = problem.accumulator.itemsize
    if itemsize > 8 and not problem.device.has("async_copy"):
        return  # The stages of c128 do not fit an sm_75's shared memory.
    # The larger tile has the registers only for 4-byte accumulators.
    for side, rate in ((128, 182), (64, 125)) if itemsize == 4 else ((64, 125),):
        config = GemmConfig(side, side)
        run = partial(run_simt, config)
        yield from with_split_k(problem, tiled(problem, "tiled", config, run, rate * 4 / itemsize))


def run_simt(config: GemmConfig, plan: Plan, gemm: Gemm, schedule: Schedule = swizzled) -> None:
    a, b, c, op, accumulator, _ = gemm
    loader = partial(StridedLoader, (nearest_order(a), nearest_order(b)), accumulator)
    scheduler, ctas = schedule(plan, c, config)
    launch = simt.gemm_simt.configure(ctas)
    components = loader, scheduler, epilogues.PredicatedEpilogue
    plan.launch(launch, a, b, c, config, *components, (op,))
