"""The variants of the sm80 kernel."""

from collections.abc import Iterator
from functools import partial

import oxide.lang as ox
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import epilogues, sm80
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.loaders.cp_async import CpAsyncLoader
from oxide.kernels.gemm.schedulers import (
    SwizzledScheduler,
    count_tiles,
)
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import tiled, with_split_k
from oxide.kernels.matmul.variants import tensor_core_operands


def estimates(problem: Problem) -> Iterator[Estimate]:
    is_f64 = problem.dtype == ox.f64
    has_mma = problem.device.has("async_copy") and problem.dtype not in dtypes.FP8
    if has_mma and problem.suits_tensor_cores:
        # The tile's M and N, its warps, and its rate if the elements had two bytes.
        kernels = [(128, 128, 4, 1400), (64, 64, 4, 900)]
        if is_f64:
            kernels = [(128, 128, 8, 800), (64, 128, 4, 750), (64, 64, 4, 660)]
        for tile_m, tile_n, warps, rate in kernels:
            config = GemmConfig(tile_m, tile_n)
            run = partial(run_sm80, config, warps)
            candidate = tiled(problem, "mma", config, run, 2 * rate / problem.dtype.itemsize)
            yield from with_split_k(problem, candidate)


def run_sm80(config: GemmConfig, warps: int, plan: Plan, gemm: Gemm) -> None:
    a, b, orders = tensor_core_operands(plan, gemm)
    launch = sm80.kernel_for(warps).configure(count_tiles(gemm.c, config.cluster_tile))
    components = partial(CpAsyncLoader, orders), SwizzledScheduler, epilogues.DirectEpilogue
    plan.launch(launch, a, b, gemm.c, config, sm80.WarpMma, *components, (gemm.op,))
