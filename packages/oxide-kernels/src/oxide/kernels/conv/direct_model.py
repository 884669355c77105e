"""The configs of the direct kernel that suit a convolution, and their estimated times."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from oxide.kernels.conv import variants
from oxide.kernels.conv.direct import THREADS, DirectConfig
from oxide.kernels.conv.problem import LAUNCH, Convolution, Estimate, Problem
from oxide.kernels.dispatch.indexing import ceil_div, next_power_of_2
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.config import LINE_BYTES

_WARP = 32
_MAX_TAPS = 8
_MAX_SLIDE = 4
_RESIDENT_WARPS = 16
_FILTER_LANES = 4

# These are fitted to 300 timings on an H200. The first are instructions of a thread.
_PROLOGUE, _STEP, _LOAD, _STAGED_VECTOR = 600, 50, 5, 6
# The others are nanoseconds.
_ISSUE = 0.21
"""For each instruction of each warp on an SM."""
_READ_LINE, _MISSED_LINE, _WRITTEN_LINE = 0.55, 1.3, 1.6
"""For each cache line that a warp's access touches."""
_STEP_LATENCY, _STAGE_LATENCY = 320, 60
"""A step waits for its inputs, and for each weight that its thread has staged."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    for config, spacing in _configs(problem):
        for splits in _splits(problem, config, spacing):
            name = f"direct-{config.name}" + "-parts" * (splits > 1)
            is_wide = config.lanes == 1 and problem.output[3] > 2 * config.filters
            runner = (
                _run_for_out if is_wide and not problem.is_channels_last else variants.run_direct
            )
            run = partial(runner, config, spacing, splits)
            yield Estimate(_time(problem, config, spacing, splits), name, run)
    # Too few rows for a strip, as in a 1-d convolution: then the strips go along the rows.
    if problem.output[1] < _MAX_TAPS < problem.output[2]:
        for config, _ in _configs(problem._replace(taps=(1, 1))):
            spacing = _WARP // config.lanes
            run = partial(variants.run_direct, config, spacing, 1)
            time, name = _time(problem.transposed, config, spacing, 1), f"direct-{config.name}"
            yield Estimate(time, f"{name}-transposed", partial(variants.run_transposed, run))


def _run_for_out(
    config: DirectConfig, spacing: int, splits: int, plan: Plan, conv: Convolution
) -> None:
    """The estimates assume that the result has the format of `x`, but an `out` may be NHWC."""
    lanes = _FILTER_LANES if conv.y.spec.unit_axis == 3 else 1
    variants.run_direct(replace(config, filter_lanes=lanes), spacing, splits, plan, conv)


def _splits(problem: Problem, config: DirectConfig, spacing: int) -> Iterator[int]:
    """1, and also as many as fill the SMs. That is a power of 2, so that a bundle has few plans."""
    yield 1
    x, w, y = problem.elements
    resident = problem.device.sm_count * _RESIDENT_WARPS * _WARP // THREADS
    rounds = ceil_div(problem.channels, config.channel_lanes)
    most = min(resident // _ctas(problem, config, spacing), rounds, (x + w) // y)
    if most > 1:
        yield 1 << most.bit_length() - 1


def _ctas(problem: Problem, config: DirectConfig, spacing: int) -> int:
    images, rows, cols, filters = problem.output
    strips = images * ceil_div(rows, config.pixels * spacing) * spacing * cols
    return ceil_div(strips * config.lanes, THREADS) * ceil_div(filters, config.cta_filters)


def _configs(problem: Problem) -> Iterator[tuple[DirectConfig, int]]:
    """Each with its spacing. A thread has the registers for 256 bytes of sums."""
    stride, dilation = problem.window.stride[0], problem.window.dilation[0]
    spacing, slide = (n // math.gcd(stride, dilation) for n in (dilation, stride))
    taps = ceil_div(problem.taps[0], ceil_div(problem.taps[0], _MAX_TAPS))
    # A wide spacing would leave most of a band below a short image.
    if slide >= taps or slide > _MAX_SLIDE or spacing > min(1 + problem.output[1] // 8, _WARP):
        taps = spacing = slide = 1
    make, narrow = partial(DirectConfig, taps=taps, slide=slide), 2 if problem.itemsize > 4 else 1
    filters = min(next_power_of_2(problem.output[3]), 16 // narrow)
    pixels = {1: 16, 16 // narrow: 4}.get(filters, 8) if slide <= 2 else 4
    yield make(pixels, filters), spacing
    if problem.is_channels_last and problem.output[3] > 8:
        share = min(next_power_of_2(ceil_div(problem.output[3], _FILTER_LANES)), filters)
        yield make(pixels if share == filters else 8, share, _FILTER_LANES), spacing
    for lanes in (8, _WARP):
        if 2 * problem.channels > lanes:
            yield make(4, min(filters, 8 // narrow), channel_lanes=lanes), spacing


def _time(problem: Problem, config: DirectConfig, spacing: int, splits: int) -> float:
    filters, itemsize = problem.output[3], problem.itemsize
    ctas = _ctas(problem, config, spacing) * splits
    steps = ceil_div(problem.channels, config.channel_lanes * splits) * problem.taps[1]
    steps *= ceil_div(problem.taps[0], config.taps)
    sums, weights = config.pixels * config.filters, config.taps * config.filters
    staged = weights * config.lanes / THREADS
    step = _STEP + _LOAD * config.inputs + weights / 4 + _STAGED_VECTOR * staged / config.vector
    step += sums * config.taps * (2 if itemsize > 4 else 1)
    instructions = _PROLOGUE + steps * step + sums * (3 + 2 * math.log2(config.channel_lanes))

    def lines(channels: int, stride: int, channel_lanes: int) -> float:
        """That one access of a warp touches."""
        strips = _WARP // config.lanes
        if problem.is_channels_last:
            return min(1 + strips * stride * channels * itemsize / LINE_BYTES, strips)
        return channel_lanes * min(1 + strips * stride * itemsize / LINE_BYTES, strips)

    read = config.inputs * lines(problem.channels, problem.window.stride[1], config.channel_lanes)
    written = sums * lines(filters, 1, config.filter_lanes)
    written /= config.vector if problem.is_channels_last and filters % config.vector == 0 else 1
    # L1 cannot keep wide pixels until a thread has been through all their channels.
    is_wide = problem.channels * itemsize >= 2 * LINE_BYTES and config.channel_lanes == 1
    read *= _MISSED_LINE if problem.is_channels_last and is_wide else _READ_LINE
    cache = steps * read + written * _WRITTEN_LINE
    warps = ceil_div(ctas, problem.device.sm_count) * THREADS // _WARP
    latency = ceil_div(warps, _RESIDENT_WARPS) * steps * (_STEP_LATENCY + staged * _STAGE_LATENCY)
    time = LAUNCH + problem.overlapped(warps * instructions * _ISSUE, warps * cache, latency)
    return time + (splits > 1) * problem.copy_time(splits * problem.elements[2])
