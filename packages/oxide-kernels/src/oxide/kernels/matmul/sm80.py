"""The variants of the sm80 kernel."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import ceil_div, maximum, minimum
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import sm80
from oxide.kernels.gemm.config import LINE_BYTES
from oxide.kernels.gemm.loaders.cp_async import CpAsyncLoader, RegisterLoader, lines_of
from oxide.kernels.gemm.schedulers import Schedule, count_tiles, swizzled, tiles_per_matrix
from oxide.kernels.gemm.shuffled_epilogue import warp_epilogue
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import copy_time, with_traffic
from oxide.kernels.matmul.variants import run_split_k, tensor_core_operands

_RESERVED_BYTES = 1024
"""The shared memory that CUDA takes for each CTA."""
_MAX_STAGES, _MAX_SHORT_STAGES = 6, 4
_MIN_K_SLICE = 512

# In nanoseconds, as measured on an H200.
_LAUNCH = 2000
_LATENCY = 920
"""Of a K tile's loads, which all the stages but one hide."""
_RAMP, _SHARED_RAMP = 1300, 1100
"""To start a CTA and fill its pipeline: alone on its SM, and beside others."""
_STORE = 0.07
"""For each element of a tile."""
_REDUCTION, _PARTIAL = 3000, 1 / 1000
"""For the second launch of a split-K, and for each byte of the partial sums."""
_LOAD, _STRADDLING_LOAD, _SEGMENT = 1.55, 3.35, 64
"""To load 128 bytes of an operand, and of a K-major one that is not aligned to so many bytes."""
_UNALIGNED = 1.12
"""How much longer a K tile takes if an operand was copied, whose lines are then mostly ragged."""
_TURING = 1.6
"""And how much longer with the instructions of sm_75."""
_BESIDE_WGMMA = 1.25
"""A handicap: on Hopper the sm90 kernel mostly wins where the estimates are close."""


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
    Tiling(128, 256, 8, 1, 995),
    Tiling(128, 128, 4, 2, 525),
    Tiling(128, 64, 4, 2, 325),
    Tiling(64, 128, 4, 1, 335),
    Tiling(64, 64, 4, 2, 205),
    Tiling(32, 64, 4, 2, 165),
)
F64_TILINGS = (Tiling(64, 64, 4, 2, 290),)


def estimates(problem: Problem) -> Iterator[Estimate]:
    for tiling in tilings(problem.device, problem.dtype) if problem.suits_tensor_cores else ():
        (m, n, k), name = problem.mnk, f"mma-{tiling.m}x{tiling.n}"
        tiles = problem.batch * tiles_per_matrix((m, n), tiling[:2])
        yield Estimate(_time(problem, tiling, tiles, k), name, partial(run_sm80, tiling))
        splits = _splits(tiles, k, problem.device.sm_count)
        if splits > 1 and problem.suits_split_k:
            partials = splits * problem.batch * m * n * problem.accumulator.itemsize
            time = _time(problem, tiling, tiles * splits, ceil_div(k, splits))
            time += _REDUCTION + _PARTIAL * partials
            yield Estimate(time, f"{name}-parts", partial(_run_parts, tiling))


def tilings(device: rt.DeviceInfo, dtype: dtypes.DType) -> tuple[Tiling, ...]:
    if not has_mma(device, dtype):
        return ()
    # With one set of fragments, the widest tile's single CTA would idle at each barrier.
    return F64_TILINGS if dtype == ox.f64 else TILINGS if device.has("async_copy") else TILINGS[1:]


def _splits(tiles: int, k: int, sm_count: int) -> int:
    """As many as give each SM one CTA."""
    return maximum(minimum(sm_count // tiles, k // _MIN_K_SLICE), 1)


def _time(problem: Problem, tiling: Tiling, ctas: int, k: int) -> float:
    device = problem.device
    config, stages = pipeline(tiling, device)
    per_sm = ceil_div(ctas, device.sm_count)
    waves = ceil_div(per_sm, tiling.ctas_per_sm)
    busy = per_sm * _line_time(problem, tiling) * config.k_bytes / LINE_BYTES
    k_tile = (busy**8 + (waves * _LATENCY / (stages - 1)) ** 8) ** (1 / 8)
    ramp = _RAMP if waves == per_sm else _SHARED_RAMP
    k_tiles = ceil_div(k * problem.dtype.itemsize, config.k_bytes)
    work = k_tiles * k_tile + per_sm * tiling.m * tiling.n * _STORE + (waves - 1) * ramp
    time = _LAUNCH + copy_time(problem) + ramp + with_traffic(problem, work)
    return time * _BESIDE_WGMMA if problem.suits_sm90 else time


def _line_time(problem: Problem, tiling: Tiling) -> float:
    loading = sum(
        lines * (_STRADDLING_LOAD if x.order == k_major and x.alignment < _SEGMENT else _LOAD)
        for x, k_major, lines in ((problem.a, "C", tiling.m), (problem.b, "F", tiling.n))
    )
    time = max(tiling.line_time, loading)
    time *= 1 if problem.a.is_aligned and problem.b.is_aligned else _UNALIGNED
    return time if problem.device.has("async_copy") else time * _TURING


def has_mma(device: rt.DeviceInfo, dtype: dtypes.DType) -> bool:
    """Whether `mma.sync` takes a dtype that some chip's tensor cores take."""
    return dtype not in dtypes.FP8 if device.has("bf16") else dtype in (ox.f16, ox.i8, ox.u8)


def pipeline(tiling: Tiling, device: rt.DeviceInfo) -> tuple[sm80.MmaConfig, int]:
    """The K tile and the number of stages with which `ctas_per_sm` CTAs fit an SM."""
    long, short = (
        sm80.MmaConfig(tiling.m, tiling.n, tile_k_bytes=n) for n in (LINE_BYTES, LINE_BYTES // 2)
    )
    if not device.has("async_copy"):
        long_fits = 2 * long.stage_bytes * tiling.ctas_per_sm <= device.max_shared_bytes
        return long if long_fits else short, 2
    room = (device.max_shared_bytes + _RESERVED_BYTES) // tiling.ctas_per_sm - _RESERVED_BYTES
    if room >= 3 * long.stage_bytes:
        return long, min(room // long.stage_bytes, _MAX_STAGES)
    return short, min(room // short.stage_bytes, _MAX_SHORT_STAGES)


def run_sm80(tiling: Tiling, plan: Plan, gemm: Gemm, schedule: Schedule = swizzled) -> None:
    (a, b, orders), c = tensor_core_operands(plan, gemm), gemm.c
    config, stages = pipeline(tiling, plan.device)
    scheduler, ctas = schedule(plan, c, config)
    is_async = plan.device.has("async_copy")
    # `RegisterLoader` leaves no registers for a second set of fragments.
    mma, loader = (
        (sm80.PipelinedWarpMma, CpAsyncLoader) if is_async else (sm80.WarpMma, RegisterLoader)
    )
    make_loader = partial(loader, orders, lines=lines_of(a, b, orders))
    components = mma, make_loader, scheduler, warp_epilogue(c), (gemm.op,)
    plan.launch(sm80.kernel_for(tiling.warps).configure(ctas), a, b, c, config, *components, stages)


def _run_parts(tiling: Tiling, plan: Plan, gemm: Gemm) -> None:
    splits = _splits(count_tiles(gemm.c, tiling[:2]), gemm.a.shape[-1], plan.device.sm_count)
    run_split_k(splits, partial(run_sm80, tiling), plan, gemm)
