"""The variants that multiply c128 on Hopper's tensor cores as it lies, with no pass before them."""

from collections.abc import Iterator
from functools import partial

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.epilogues import DirectEpilogue
from oxide.kernels.gemm.layouts import aligned_operand, transposed
from oxide.kernels.gemm.sm90_c128 import C128Config, C128Loader, C128Mainloop
from oxide.kernels.matmul.complex_products import pass_time
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import tiled, with_split_k
from oxide.kernels.matmul.sm90 import launch_sm90
from oxide.kernels.matmul.variants import run_transposed

_RATES = {(128, 64): 60.0, (128, 32): 56.0, (128, 16): 50.0, (64, 64): 47.0, (64, 32): 40.0}
"""By tile: the complex multiply-adds that one SM does in a nanosecond."""
_EPILOGUE_K = 16
"""A tile's stores take as long as so much of K."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    if problem.accumulator != ox.c128 or not problem.suits_tma:
        return
    operands = zip(problem[1:3], problem.elements, strict=True)
    copies = sum(
        pass_time(elements * (x.dtype.itemsize + VECTOR_BYTES))
        for x, elements in operands
        if x.dtype != ox.c128 or not x.is_aligned
    )
    for tile, rate in _RATES.items():
        config = C128Config(*tile)
        run = partial(run_c128, config)
        ways = [
            (problem, "", run),
            (problem.transposed, "-transposed", partial(run_transposed, run)),
        ]
        for each, suffix, variant in ways[: 1 + (problem.mnk[0] < config.m)]:
            m, n, k = each.mnk
            padded = m, n, round_up(k, config.k_bytes // VECTOR_BYTES) + _EPILOGUE_K
            found = tiled(each._replace(mnk=padded), "tma", config, variant, rate)
            found = found._replace(name=found.name + suffix, fixed_time=found.fixed_time + copies)
            yield from with_split_k(problem, found)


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
