"""Predicts the time of the sm90 kernel on quantised operands.

A *step* is 16 of K for 64 rows of A. Decoding, the MMA and scaling share the register file's ports,
so their times add. An SM with few warpgroups waits for their latency instead.
"""

from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import ceil_div, round_up
from oxide.kernels.gemm.loaders.scaled import ScaledConfig

_STEP_K = 16


class Costs(NamedTuple):
    """In nanoseconds, fitted on an H200."""

    launch: float = 1120
    copy: float = 3500
    """For transposing the scales first."""
    tile: float = 1990
    """For each wave: the first loads and the epilogue."""
    store: float = 0.00709
    """For each element of a tile."""
    cluster: float = 522
    """More, for each wave of clusters."""
    partial: float = 0.13
    """For each partial sum that a CTA sends."""
    decode: float = 16.8
    """For each step. Two fp8 operands need none, but wait as long for L2 in a narrow tile."""
    interleaved: float = 0.815
    """The share of that which is left for interleaved codes."""
    by_warps: float = 0.796
    """And again, with `mma.sync`."""
    mma: float = 0.183
    """For each column in a step."""
    promotion: float = 0.123
    """For each column, at the end of a span. Twice that if B has scales."""
    latency: float = 9.3
    """For each step of one warpgroup."""
    column_latency: float = 0.394
    """More, for each column."""
    dram: float = 0.000247
    """For each byte."""
    overlap: float = 1.67
    """Concurrent costs are combined by the p-norm of this order: a soft maximum."""
    dram_overlap: float = 2.23


COSTS = Costs()


def sm90_time(
    config: ScaledConfig, sm_count: int, m: int, n: int, k: int, costs: Costs = COSTS
) -> float:
    """For the product as the kernel sees it, whose A has `m` rows."""
    length, area = config.tile_k * config.parts, config.m * config.n
    steps = round_up(ceil_div(k, config.split_k), length) / _STEP_K
    decode = costs.decode * (costs.interleaved if config.interleaves else 1)
    decode *= costs.by_warps if config.warps else 1
    promotions = sum(config.has_scales) * _STEP_K / config.span
    columns = config.n * (costs.mma + costs.promotion * promotions)
    step = _p_norm(2, decode, columns)
    latency = costs.latency * decode / costs.decode + costs.column_latency * config.n
    fixed = costs.tile + costs.store * area
    fixed += (costs.cluster + costs.partial * area) * (config.split_k > 1)

    def wave(clusters: int) -> float:
        ctas = min(ceil_div(clusters * config.split_k, sm_count), config.ctas_per_sm)
        busy = step * ctas * config.m / ox.Accumulator.rows
        return _p_norm(costs.overlap, busy, latency) * steps if clusters else 0

    size = config.resident_clusters(sm_count)
    waves, rest = divmod(ceil_div(m, config.m) * ceil_div(n, config.n), size)
    nbytes = k * (m * config.bits[0] + n * config.bits[1]) / 8 + 2 * m * n
    nbytes += 4 * k / config.span * (m * config.has_scales[0] + n * config.has_scales[1])
    time = _p_norm(costs.dram_overlap, waves * wave(size) + wave(rest), costs.dram * nbytes)
    copies = config.has_scales[0] and not config.by_line and not config.may_copy_scales
    return costs.launch + costs.copy * copies + time + fixed * (waves + bool(rest))


def _p_norm(order: float, *times: float) -> float:
    return float(sum(time**order for time in times) ** (1 / order))
