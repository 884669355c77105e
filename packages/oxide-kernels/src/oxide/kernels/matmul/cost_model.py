"""Predicts the time of the sm90 GEMM, for many configs at once.

A K tile takes as long as the slowest of the tensor cores, the SM's inbound bandwidth, L2 and the
load latency. A CTA runs its K tiles and epilogues in sequence, and all that overlaps the DRAM
traffic. `tests/benchmarks/fit_matmul.py` fits the constants to timings.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.epilogues import SUBTILE_N, StagedEpilogue

Floats = NDArray[np.float64]

_MIN_K_TILES = 4
"""In one split."""
_SPLIT_WAVES = np.arange(4)[:, None]
"""The last wave may be split until it fills this many waves. With 0 it is not split."""
_HOST_TIME_WITH_WORKSPACE = 16_000
"""The least time in which the host can issue a call with a workspace and a second launch."""


class Costs(NamedTuple):
    """In nanoseconds, fitted on an H200. A line is one row of A or column of B in a K tile."""

    launch: float = 1700
    cluster_launch: float = 600
    """More, for a launch with clusters."""
    tile: float = 880
    """For each output tile: the pipeline's drain and the epilogue."""
    k_tile: float = 7
    """For each K tile: its barriers."""
    mma: float = 0.0172
    """For each accumulator, in each K tile."""
    throttling: float = 0.0052
    """That much more if every SM is busy, since the clock then falls."""
    line_received: float = 1.04
    """For each line that reaches a CTA."""
    line_loaded: float = 0.153
    """More, for each that the CTA loads itself and does not get by multicast."""
    l2: float = 0.0046
    """For each line that any CTA loads."""
    latency: float = 1.7
    """For each line that a CTA loads in one K tile. All the stages but one hide this."""
    straddling: float = 1.26
    """A line that straddles two cache lines counts as this many more."""
    odd_pitch: float = 1.38
    """And as this many more again, if lines are an odd multiple of 16 bytes apart."""
    dram: float = 0.000155
    """For each byte of A, B and C."""
    staged_store: float = 0.056
    """For each element of a tile whose width or order rules out the TMA-store epilogue."""
    cluster_reduction: float = 600
    """For each tile, with split-K in a cluster."""
    cluster_partial: float = 0.05
    """For each partial sum in a cluster."""
    workspace_reduction: float = 3100
    """For the second launch, with split-K of the last wave."""
    workspace_partial: float = 0.0018
    """For each partial sum in the workspace."""
    many_splits: float = 64
    """With this many splits that doubles, since few threads are then left to add them."""
    overlap: float = 10
    """A K tile's concurrent costs are combined by the p-norm of this order: a soft maximum."""
    dram_overlap: float = 2.2
    """Likewise for a CTA's time and the DRAM's."""


COSTS = Costs()


class Shape(NamedTuple):
    """What the model needs to know of a GEMM."""

    batch: int
    m: int
    n: int
    k_tiles: int
    """Of `LINE_BYTES` each."""
    nbytes: int
    alignments: tuple[int, int]
    """Of the lines of A and of B."""
    is_transposed: bool


class CostModel:
    """For some configs on a GPU. Each array has one entry for each config along its last axis."""

    def __init__(self, configs: Sequence[GemmConfig], sm_count: int) -> None:
        self.sm_count = sm_count
        self.m, self.n, self.multicast, self.split_k, self.ctas_per_sm = (
            np.array([getattr(config, name) for config in configs], float)
            for name in ("m", "n", "multicast", "split_k", "ctas_per_sm")
        )
        self.area, self.cluster_size = self.m * self.n, self.multicast * self.split_k
        self.wave = np.array([config.resident_clusters(sm_count) for config in configs], float)
        # The epilogue is not yet known, so this assumes the one that leaves the fewest stages.
        stages = [c.stages(StagedEpilogue.shared_bytes(c) * (c.n >= SUBTILE_N)) for c in configs]
        self.stages = np.array(stages, float)

    def estimate(self, shape: Shape) -> tuple[list[float], list[float], list[int]]:
        """Each config's time, its time with the best split of the last wave, and those splits."""
        most = np.where(self.split_k > 1, 1, max(shape.k_tiles // _MIN_K_TILES, 1))
        splits = np.clip(_SPLIT_WAVES * self.wave // self._tiles(shape)[1], 1, most)
        splits = np.ceil(shape.k_tiles / np.ceil(shape.k_tiles / splits))  # None may be empty.
        times = self.times(shape, splits, COSTS)
        times = np.where(splits > 1, np.maximum(times, _HOST_TIME_WITH_WORKSPACE), times)
        best = np.where(splits > 1, times, np.inf).argmin(0), np.arange(len(most))
        return times[0].tolist(), times[best].tolist(), splits[best].astype(int).tolist()

    def times(self, shape: Shape, splits: Floats, costs: Costs) -> Floats:
        """The time on the GPU, with the last wave split so many ways."""
        tiles, last_wave = self._tiles(shape)
        unsplit = (tiles - last_wave) / self.wave * self.ctas_per_sm
        split = np.ceil(last_wave * splits * self.ctas_per_sm / self.wave)
        k_tiles = np.ceil(shape.k_tiles / self.split_k)
        k_tiles_per_sm = unsplit * k_tiles + split * np.ceil(k_tiles / splits)
        busy_sms = tiles * self.cluster_size * k_tiles / k_tiles_per_sm

        is_staged = (self.n % SUBTILE_N > 0) | shape.is_transposed
        tile = costs.tile + costs.staged_store * self.area * is_staged
        partials = costs.cluster_partial * self.split_k * self.area
        tile += (self.split_k > 1) * (costs.cluster_reduction + partials)
        computing = k_tiles_per_sm * self._k_tile_time(shape, busy_sms, costs)
        computing += np.ceil((unsplit + split) / self.ctas_per_sm) * tile
        time = _p_norm(costs.dram_overlap, computing, costs.dram * shape.nbytes)
        time += costs.launch + costs.cluster_launch * (self.cluster_size > 1)
        each = costs.workspace_partial * (1 + splits / costs.many_splits)
        partials = each * splits * last_wave * self.cluster_size * self.area
        return np.where(splits > 1, time + (costs.workspace_reduction + partials), time)

    def _tiles(self, shape: Shape) -> tuple[Floats, Floats]:
        """The number of cluster tiles, and how many of them are in the last wave."""
        tiles_m = np.ceil(shape.m / (self.m * self.multicast))
        tiles = shape.batch * tiles_m * np.ceil(shape.n / self.n)
        return tiles, (tiles - 1) % self.wave + 1

    def _k_tile_time(self, shape: Shape, busy_sms: Floats, costs: Costs) -> Floats:
        a_line, b_line = (
            1
            + costs.straddling * (1 - each / LINE_BYTES)
            + costs.odd_pitch * (each == VECTOR_BYTES)
            for each in shape.alignments
        )
        loaded = np.minimum(self.m, shape.m) * a_line
        loaded += np.minimum(self.n, shape.n) * b_line / self.multicast
        time = _p_norm(
            costs.overlap,
            costs.mma * self.area,
            costs.line_received * (self.m + self.n) + costs.line_loaded * loaded,
            costs.l2 * busy_sms * loaded,
            costs.latency * loaded / (self.stages - 1),
        )
        throttling: Floats = costs.throttling * self.area * busy_sms / self.sm_count
        return time + costs.k_tile + throttling


def _p_norm(order: float, *times: Floats | float) -> Floats:
    return np.asarray(sum(time**order for time in times) ** (1 / order))
