"""The variants that multiply c128 on Hopper's tensor cores as it lies, with no pass before them."""

from collections.abc import Iterator
from functools import partial

import oxide.lang as ox
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.epilogues import DirectEpilogue
from oxide.kernels.gemm.layouts import aligned_operand, transposed
from oxide.kernels.gemm.sm90_c128 import C128Config, C128Loader, C128Mainloop
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import tiled, with_split_k
from oxide.kernels.matmul.sm90 import launch_sm90
from oxide.kernels.matmul.variants import run_transposed

_RATES = {(128, 64): 59.0, (128, 32): 55.0, (128, 16): 49.0}
"""By tile: the complex multiply-adds that one SM does in a nanosecond."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    if problem.accumulator == ox.c128 and problem.suits_tma:
        for tile, rate in _RATES.items():
            config = C128Config(*tile)
            run = partial(run_c128, config)
            yield from with_split_k(problem, tiled(problem, "tma", config, run, rate))
            if problem.mnk[0] < config.m:
                other = tiled(problem.transposed, "tma", config, partial(run_transposed, run), rate)
                yield from with_split_k(problem, other._replace(name=f"{other.name}-transposed"))


def run_c128(config: C128Config, plan: Plan, gemm: Gemm) -> None:
    (a, a_order), (b, b_order) = (
        aligned_operand(plan, x, gemm.accumulator, None) for x in (gemm.a, gemm.b)
    )
    a, b = (
        x.view(ox.f64) if order == "C" else transposed(transposed(x).view(ox.f64))
        for x, order in ((a, a_order), (b, b_order))
    )
    loader, epilogue = partial(C128Loader, (a_order, b_order)), (DirectEpilogue, (gemm.op,))
    launch_sm90(config, 1, plan, gemm._replace(a=a, b=b), loader, C128Mainloop, epilogue)
