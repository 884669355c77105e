"""The variants of the sm80 kernel."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import sm80
from oxide.kernels.gemm.config import LINE_BYTES
from oxide.kernels.gemm.epilogues import DirectEpilogue
from oxide.kernels.gemm.loaders.cp_async import CpAsyncLoader, RegisterLoader, lines_of
from oxide.kernels.gemm.schedulers import SwizzledScheduler, count_tiles, tiles_per_matrix
from oxide.kernels.gemm.shuffled_epilogue import ShuffledEpilogue
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import Candidate, copy_time, with_split_k
from oxide.kernels.matmul.variants import tensor_core_operands

_RESERVED_BYTES = 1024
"""The shared memory that CUDA takes for each CTA."""
_MAX_STAGES = 6

# In nanoseconds, as measured on an H200.
_LAUNCH = 3000
_LATENCY = 920
"""Of a K tile's loads, which all the stages but one hide."""
_STORE = 0.1
"""For each element of a tile: the pipeline's ramp and the epilogue."""


class Tiling(NamedTuple):
    """A CTA's tile, and how fast it is."""

    m: int
    n: int
    warps: int
    ctas_per_sm: int
    """They share the SM's shared memory. A small tile that is alone gets a deep pipeline."""
    line_time: float
    """The nanoseconds that a busy SM takes for 128 bytes of K."""


TILINGS = (
    Tiling(128, 256, 8, 1, 985),
    Tiling(128, 128, 4, 2, 515),
    Tiling(128, 64, 4, 2, 325),
    Tiling(64, 128, 4, 1, 335),
    Tiling(64, 64, 4, 2, 205),
)
F64_TILINGS = (Tiling(64, 64, 4, 2, 530),)


def estimates(problem: Problem) -> Iterator[Estimate]:
    if problem.suits_tensor_cores and has_mma(problem.device, problem.dtype):
        for tiling in F64_TILINGS if problem.dtype == ox.f64 else TILINGS:
            yield from with_split_k(problem, _candidate(problem, tiling))


def _candidate(problem: Problem, tiling: Tiling) -> Candidate:
    (m, n, k), (config, stages) = problem.mnk, pipeline(tiling, problem.device)
    ctas = problem.batch * tiles_per_matrix((m, n), config.cluster_tile)
    per_sm = ceil_div(ctas, problem.device.sm_count)
    busy = per_sm * tiling.line_time * config.k_bytes / LINE_BYTES
    waiting = ceil_div(per_sm, tiling.ctas_per_sm) * _LATENCY / (stages - 1)
    k_tiles = ceil_div(k * problem.dtype.itemsize, config.k_bytes)
    store = tiling.m * tiling.n * _STORE
    fixed_time = _LAUNCH + copy_time(problem) + store
    mainloop_time = k_tiles * (busy**4 + waiting**4) ** 0.25 + (per_sm - 1) * store
    return Candidate(
        f"mma-{config.name}", partial(run_sm80, tiling), ctas, fixed_time, mainloop_time
    )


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
    is_async, lines = plan.device.has("async_copy"), lines_of(a, b, orders)
    components = (
        # Ragged lines leave `RegisterLoader` no registers for a second set of fragments.
        sm80.PipelinedWarpMma if is_async or lines == "whole" else sm80.WarpMma,
        partial(CpAsyncLoader if is_async else RegisterLoader, orders, lines=lines),
        SwizzledScheduler,
        ShuffledEpilogue if ShuffledEpilogue.suits(c) else DirectEpilogue,
    )
    launch = sm80.kernel_for(tiling.warps).configure(count_tiles(c, config.cluster_tile))
    plan.launch(launch, a, b, c, config, *components, (gemm.op,), stages)
