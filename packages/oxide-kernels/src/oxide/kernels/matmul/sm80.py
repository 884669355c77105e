"""The variants of the sm80 kernel."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import sm80
from oxide.kernels.gemm.config import LINE_BYTES
from oxide.kernels.gemm.epilogues import DirectEpilogue
from oxide.kernels.gemm.layouts import nearest_order
from oxide.kernels.gemm.loaders.cp_async import CpAsyncLoader, RegisterLoader, lines_of
from oxide.kernels.gemm.schedulers import SwizzledScheduler, count_tiles
from oxide.kernels.gemm.shuffled_epilogue import ShuffledEpilogue
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import tiled, with_split_k
from oxide.kernels.matmul.variants import tensor_core_operands

_RESERVED_BYTES = 1024
"""The shared memory that CUDA takes for each CTA."""
_MAX_STAGES = 4


class Tiling(NamedTuple):
    """A CTA's tile, and how fast it is."""

    m: int
    n: int
    warps: int
    ctas_per_sm: int
    rate: float
    """The multiply-adds that an SM does in a nanosecond, if the elements had two bytes."""


TILINGS = (
    Tiling(128, 256, 8, 1, 2050),
    Tiling(128, 128, 4, 2, 2040),
    Tiling(64, 128, 4, 2, 1300),
    Tiling(64, 64, 4, 2, 1200),
)
F64_TILINGS = (Tiling(64, 64, 4, 2, 660),)


def estimates(problem: Problem) -> Iterator[Estimate]:
    if problem.suits_tensor_cores and has_mma(problem.device, problem.dtype):
        for tiling in F64_TILINGS if problem.dtype == ox.f64 else TILINGS:
            config, rate = pipeline(tiling, problem.device)[0], tiling.rate
            run = partial(run_sm80, tiling)
            candidate = tiled(problem, "mma", config, run, 2 * rate / problem.dtype.itemsize)
            yield from with_split_k(problem, candidate)


def has_mma(device: rt.DeviceInfo, dtype: dtypes.DType) -> bool:
    """Whether `mma.sync` takes a dtype that some chip's tensor cores take."""
    return dtype not in dtypes.FP8 if device.has("bf16") else dtype in (ox.f16, ox.i8, ox.u8)


def pipeline(tiling: Tiling, device: rt.DeviceInfo) -> tuple[sm80.MmaConfig, int]:
    """The K tile and the number of stages with which `ctas_per_sm` CTAs fit an SM."""
    long, short = (
        sm80.MmaConfig(tiling.m, tiling.n, tile_k_bytes=n) for n in (LINE_BYTES, LINE_BYTES // 2)
    )
    if not device.has("async_copy"):
        return short, 2
    room = (device.max_shared_bytes + _RESERVED_BYTES) // tiling.ctas_per_sm - _RESERVED_BYTES
    config = long if room >= 3 * long.stage_bytes else short
    return config, min(room // config.stage_bytes, _MAX_STAGES)


def run_sm80(tiling: Tiling, plan: Plan, gemm: Gemm) -> None:
    (a, b, orders), c = tensor_core_operands(plan, gemm), gemm.c
    config, stages = pipeline(tiling, plan.device)
    loader = CpAsyncLoader if plan.device.has("async_copy") else RegisterLoader
    is_shuffled = c.dtype in dtypes.HALVES and nearest_order(c) == "C"
    components = (
        sm80.PipelinedWarpMma,
        partial(loader, orders, lines=lines_of(a, b, orders)),
        SwizzledScheduler,
        ShuffledEpilogue if is_shuffled else DirectEpilogue,
    )
    launch = sm80.kernel_for(tiling.warps).configure(count_tiles(c, config.cluster_tile))
    plan.launch(launch, a, b, c, config, *components, (gemm.op,), stages)
