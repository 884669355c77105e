"""Predicts the time of the sm90 GEMM, for many configs at once.

A K tile takes as long as the slowest of the tensor cores, the SM's requests to L2, its inbound
bandwidth, L2 itself and the load latency. A CTA runs its K tiles and epilogues in sequence, and all
that overlaps the DRAM traffic. `tests/benchmarks/fit_matmul.py` fits the constants to timings.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import FP8, HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.epilogues import SUBTILE_N, TmaStoreEpilogue
from oxide.kernels.gemm.loaders.tma import band_lines
from oxide.kernels.gemm.sector_epilogue import SECTOR_BYTES, SectorEpilogue
from oxide.kernels.gemm.store_paths import SHORT_K_BYTES
from oxide.kernels.matmul.problem import Operand, Problem

Floats = NDArray[np.float64]

_BANDS = np.array([band_lines(lines) for lines in range(257)])
_MIN_K_TILES = 4
"""In one split."""
_SPLIT_WAVES = np.array([0, 0.5, 1, 2, 3])[:, None]
"""The last wave may be split until it fills this many waves. With 0 it is not split."""


class Costs(NamedTuple):
    """In nanoseconds on an H100. A line is 128 bytes of an operand, and a K tile has one line for
    each row of A and each column of B."""

    launch: float = 2220
    cluster_launch: float = 258
    """More, for a launch with clusters."""
    tile: float = 462
    """For each output tile: the pipeline's drain and the epilogue."""
    k_tile: float = 10.1
    """For each K tile: its barriers."""
    multicast: float = 0.383
    """More, for each other CTA of the cluster for which a stage waits."""
    mma: float = 0.0114
    """For each accumulator, in each K tile."""
    mma_rows: float = 0.0997
    """For each row of the tile, since every wgmma reads its part of A again."""
    throttling: float = 0.00381
    """For each accumulator if every SM is busy, since the clock then falls."""
    f64_mma: float = 0.0667
    f64_line: float = 0.0384
    """For each line, which the warps load into their registers."""
    f64_alone: float = 1.18
    """The factor for a tile with one consumer, whose warps must hide their own latency."""
    line_received: float = 0.352
    """For each line that reaches a CTA."""
    request: float = 0.518
    """For each request to L2 that a CTA makes: one for each cache line that a line touches."""
    instruction: float = 19.1
    """For each TMA instruction."""
    odd_pitch: float = 0.496
    """A line counts as this many more, if lines are an odd multiple of 16 bytes apart."""
    l2: float = 0.0052
    """For each request by any CTA."""
    latency: float = 908
    """Of a load. The stages that are in flight share it."""
    realigned_line: float = 2.73
    """For each line that is realigned."""
    realigning: float = 216
    """For each K tile with any."""
    dram: float = 0.000363
    """For each byte of A, B and C."""
    shared_byte: float = 0.0000555
    """More, for each byte that several clusters load, since it must reach both halves of L2."""
    copied_byte: float = 0.000606
    """For each byte of an operand that is copied first."""
    copy_launch: float = 2490
    stored_byte: float = 0.014
    """For each byte of a tile. That overlaps the next tile's mainloop."""
    straddled_store: float = 0.551
    """A byte of C counts as up to this many more, the less its lines are aligned."""
    zero_fill: float = 1.54
    """For each line of a tile that lies beyond K."""
    tma_store: float = 0.0235
    """For each element of a tile, with the TMA-store epilogue. That does not."""
    sector_store: float = 0.0824
    """Likewise for a result with unaligned rows."""
    sector_tile: float = 657
    """More for each such tile, unless its width lets the next one complete its sectors."""
    scalar_store: float = 0.162
    """Likewise for a transposed result with unaligned rows."""
    wide_store: float = 0.00922
    """Likewise for a result of over 16 bits, and for each of its bytes."""
    cluster_reduction: float = 131
    """For each tile, with split-K in a cluster."""
    cluster_partial: float = 0.0568
    """For each partial sum that a CTA sends or receives."""
    cluster_traffic: float = 0.332
    """That much more if every SM does."""
    workspace_reduction: float = 3290
    """For the second launch, with split-K of the last wave."""
    workspace_partial: float = 0.00269
    """For each partial sum in the workspace."""
    workspace_store: float = 0.0271
    """For each partial sum that one CTA stores."""
    many_splits: float = 750
    """With this many splits a partial sum takes twice as long, since few threads add them."""
    overlap: float = 2.56
    """A K tile's concurrent costs are combined by the p-norm of this order: a soft maximum."""
    dram_overlap: float = 4.9
    """Likewise for a CTA's time and the DRAM's."""


COSTS = Costs()


class OperandShape(NamedTuple):
    """What the model needs to know of A or B."""

    nbytes: int
    is_k_major: bool
    alignment: int
    """Of its lines, as TMA would load them."""
    needs_copy: bool
    """Unless the config realigns it."""

    def copy_time(self, costs: Costs = COSTS) -> float:
        """For the copy that `tensor_core_operands` makes, if it makes one."""
        return self.needs_copy * (costs.copy_launch + costs.copied_byte * self.nbytes)


class Shape(NamedTuple):
    """What the model needs to know of a GEMM."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    a: OperandShape
    b: OperandShape
    result_itemsize: int
    is_transposed: bool


def shape_of(problem: Problem, is_transposed: bool = False) -> Shape:
    problem = problem.transposed if is_transposed else problem
    itemsize = problem.dtype.itemsize
    a, b = (
        OperandShape(
            elements * itemsize,
            x.order == k_major or itemsize not in (2, 8),
            x.alignment if is_loadable(problem, x, k_major) else LINE_BYTES,
            not (x.is_aligned and is_loadable(problem, x, k_major)),
        )
        for x, k_major, elements in zip((problem.a, problem.b), "CF", problem.elements, strict=True)
    )
    # The result's dtype is not yet known, so this assumes the default.
    result_itemsize = 2 if problem.a.dtype in (*HALVES, *FP8) else problem.accumulator.itemsize
    return Shape(problem.batch, *problem.mnk, itemsize, a, b, result_itemsize, is_transposed)


def is_loadable(problem: Problem, operand: Operand, k_major: str) -> bool:
    """Whether the tensor cores can take an operand as it is, but for its alignment."""
    has_order = problem.dtype.itemsize in (2, 8) or operand.order == k_major
    return operand.is_contiguous and has_order and not problem.fp8_as_f16


class CostModel:
    """For some configs on a GPU. Each array has one entry for each config along its last axis."""

    def __init__(self, configs: Sequence[GemmConfig], sm_count: int) -> None:
        self.configs, self.sm_count = configs, sm_count
        columns = np.array([_describe(config, sm_count) for config in configs], float).T
        self.m, self.n, self.stored_n, self.multicast, self.multicast_a, self.split_k = columns[:6]
        self.ctas_per_sm, self.wave, self.lines_deep, self.realigns_a, self.realigns_b = columns[
            6:11
        ]
        self.stages = columns[11:]
        """Beside the TMA-store epilogue, and beside the one for unaligned rows."""
        self.area, self.sharing = self.m * self.n, self.multicast * self.multicast_a
        self.cluster_size = self.sharing * self.split_k

    def estimate(self, shape: Shape) -> tuple[Floats, Floats]:
        """Times and their splits of the last wave: a row with none, and a row with the best."""
        k_tiles = self._k_tiles(shape)
        most = np.where(self.split_k > 1, 1, np.maximum(k_tiles // _MIN_K_TILES, 1))
        splits = np.clip(_SPLIT_WAVES * self.wave // self._tiles(shape)[1], 1, most)
        splits = np.ceil(k_tiles / np.ceil(k_tiles / splits))  # None may be empty.
        times = self.times(shape, splits, COSTS)
        best = np.where(splits > 1, times, np.inf).argmin(0), np.arange(len(most))
        return np.stack([times[0], times[best]]), np.stack([splits[0], splits[best]])

    def times(self, shape: Shape, splits: Floats, costs: Costs) -> Floats:
        """The time on the GPU, with the last wave split so many ways."""
        (tiles, last_wave), is_split = self._tiles(shape), splits > 1
        # So many tiles, and then so many in the last wave, run one after another on an SM.
        earlier = (tiles - last_wave) / self.wave * self.ctas_per_sm
        last = np.ceil(last_wave * splits * self.ctas_per_sm / self.wave)
        k_tiles = np.ceil(self._k_tiles(shape) / self.split_k) * self.lines_deep
        last_k_tiles = np.ceil(k_tiles / splits)
        busy_sms = tiles * self.cluster_size * k_tiles / (earlier * k_tiles + last * last_k_tiles)
        together = np.minimum(earlier + last, self.ctas_per_sm)
        k_tile = self._k_tile_time(shape, busy_sms, together, costs)

        stored = np.minimum(self.m, shape.m) * np.minimum(self.stored_n, shape.n)
        pitch = _result_pitch(shape)
        straddling = costs.straddled_store * (
            1 - np.minimum(pitch & -pitch, LINE_BYTES) / LINE_BYTES
        )
        storing = costs.stored_byte * stored * shape.result_itemsize * (1 + straddling)
        beyond = self._k_tiles(shape) * self.lines_deep - shape.k * shape.itemsize / LINE_BYTES
        storing += costs.zero_fill * beyond * (self.m + self.n)
        sum_size = np.where(shape.itemsize == 8, 2, 1)
        epilogue = costs.tile / together + self._store_time(shape, costs) * self.m * self.stored_n
        ends_run = (
            (self.n % SUBTILE_N > 0)
            | (shape.n <= self.n)
            | (shape.k * shape.itemsize > SHORT_K_BYTES)
        )
        epilogue += costs.sector_tile * ends_run * _splits_sectors(shape)
        exchanged = np.maximum(self.n - self.stored_n, (self.split_k - 1) * self.stored_n) * self.m
        each = costs.cluster_partial + costs.cluster_traffic * busy_sms / self.sm_count
        reduction = costs.cluster_reduction / together + each * exchanged * sum_size
        epilogue += (self.split_k > 1) * reduction
        whole = _p_norm(costs.dram_overlap, k_tiles * k_tile + epilogue, storing)
        part = costs.tile + costs.workspace_store * stored * sum_size + last_k_tiles * k_tile
        computing = earlier * whole + np.where(is_split, last * part, last * whole + storing)

        result = shape.batch * shape.m * shape.n * shape.result_itemsize * (1 + straddling)
        dram = costs.dram * (shape.a.nbytes + shape.b.nbytes + result)
        for operand, readers in zip((shape.b, shape.a), self._tile_grid(shape), strict=True):
            dram = dram + costs.shared_byte * operand.nbytes * (1 - 1 / readers)
        time = _p_norm(costs.dram_overlap, computing, dram)
        time += costs.launch + costs.cluster_launch * (self.cluster_size > 1)
        time += shape.a.copy_time(costs) * (1 - self.realigns_a)
        time += shape.b.copy_time(costs) * (1 - self.realigns_b)
        each = costs.workspace_partial * sum_size * (1 + splits / costs.many_splits)
        partials = each * splits * last_wave / tiles * shape.batch * shape.m * shape.n
        return np.where(is_split, time + (costs.workspace_reduction + partials), time)

    def _tiles(self, shape: Shape) -> tuple[Floats, Floats]:
        """The number of cluster tiles, and how many of them are in the last wave."""
        down, across = self._tile_grid(shape)
        tiles = shape.batch * down * across
        return tiles, (tiles - 1) % self.wave + 1

    def _tile_grid(self, shape: Shape) -> tuple[Floats, Floats]:
        rows, cols = self.m * self.multicast, self.n * self.multicast_a
        return np.ceil(shape.m / rows), np.ceil(shape.n / cols)

    def _k_tiles(self, shape: Shape) -> Floats:
        return np.ceil(shape.k * shape.itemsize / (LINE_BYTES * self.lines_deep))

    def _k_tile_time(
        self, shape: Shape, busy_sms: Floats, together: Floats, costs: Costs
    ) -> Floats:
        """For a K tile of single lines, with so many CTAs `together` on an SM."""
        a = self._loads(shape, shape.a, self.m, shape.m, self.multicast_a, self.realigns_a, costs)
        b = self._loads(shape, shape.b, self.n, shape.n, self.multicast, self.realigns_b, costs)
        received, requests, instructions = (x + y for x, y in zip(a, b, strict=True))
        lines, realigned = self.m + self.n, self.m * self.realigns_a + self.n * self.realigns_b
        is_f64 = shape.itemsize == 8
        mma = costs.mma * self.area + costs.mma_rows * self.m
        mma = mma + costs.throttling * self.area * busy_sms / self.sm_count
        f64 = costs.f64_mma * self.area + costs.f64_line * lines
        f64 = f64 * np.where(self.m == ox.Accumulator.rows, costs.f64_alone, 1)
        stages = np.where(_splits_sectors(shape), *self.stages[::-1])
        in_flight = np.maximum(stages - 1 - (realigned > 0), 0.5) * self.lines_deep * together
        time = _p_norm(
            costs.overlap,
            np.where(is_f64, f64, mma),
            costs.line_received * received,
            costs.request * requests,
            costs.instruction * instructions,
            costs.l2 * busy_sms * requests,
            costs.latency / in_flight,
            costs.realigned_line * realigned + costs.realigning * (realigned > 0) / together,
        )
        barriers = costs.k_tile + costs.multicast * (self.multicast + self.multicast_a - 2)
        return np.asarray(time + barriers / self.lines_deep)

    def _loads(
        self,
        shape: Shape,
        operand: OperandShape,
        tile: Floats,
        length: int,
        sharing: Floats,
        realigns: Floats,
        costs: Costs,
    ) -> tuple[Floats, Floats, Floats]:
        """For a K tile of `tile` rows or columns out of `length`: the lines that a CTA receives,
        its requests, and its TMA instructions."""
        # Along M or N, a panel has the width of the widest swizzle that divides the tile.
        span = (tile * shape.itemsize).astype(int)
        width = np.where(operand.is_k_major, LINE_BYTES, np.minimum(span & -span, LINE_BYTES))
        band = np.where(
            operand.is_k_major, _BANDS[(tile / sharing).astype(int)], width / shape.itemsize
        )
        lines = np.minimum(tile, np.ceil(length / band) * band)
        alignment = np.where(realigns, VECTOR_BYTES, operand.alignment)
        each = 1 + np.maximum(width - alignment, 0) / LINE_BYTES
        each += costs.odd_pitch * (alignment == VECTOR_BYTES)
        mine = np.where(operand.is_k_major, np.minimum(tile / sharing, lines), lines / sharing)
        # The tiles at a ragged edge come in bands.
        edge = np.ceil(length % (tile / sharing) / band)
        edge = np.where(edge * band < tile / sharing, np.maximum(edge, 1), 1)
        instructions = np.where(operand.is_k_major, edge, lines / band) * (1 - realigns)
        return lines, mine * LINE_BYTES / width * each, instructions

    def _store_time(self, shape: Shape, costs: Costs) -> Floats:
        is_aligned = _result_pitch(shape) % VECTOR_BYTES == 0
        narrow = np.where(is_aligned, costs.tma_store, costs.scalar_store)
        other = np.where(
            shape.result_itemsize > 2, costs.wide_store * shape.result_itemsize, narrow
        )
        return np.where(
            _splits_sectors(shape), costs.sector_store * shape.result_itemsize / 2, other
        )


def _describe(config: GemmConfig, sm_count: int) -> tuple[int, ...]:
    return (
        *(config.m, config.n, config.stored_n, config.multicast, config.multicast_a),
        *(config.split_k, config.ctas_per_sm, config.resident_clusters(sm_count)),
        *(config.k_bytes // LINE_BYTES, "a" in config.realigns, "b" in config.realigns),
        *(config.stages(each.shared_bytes(config)) for each in (TmaStoreEpilogue, SectorEpilogue)),
    )


def _result_pitch(shape: Shape) -> NDArray[np.int64]:
    """The result's strides are not yet known, so this assumes C order."""
    return np.asarray(np.where(shape.is_transposed, shape.m, shape.n) * shape.result_itemsize)


def _splits_sectors(shape: Shape) -> NDArray[np.bool_]:
    """Whether `store_path` takes the `SectorEpilogue`."""
    unit = np.where(shape.k * shape.itemsize <= SHORT_K_BYTES, SECTOR_BYTES, VECTOR_BYTES)
    can_store = np.logical_not(shape.is_transposed) & (shape.itemsize < 8)
    return np.asarray(can_store & (_result_pitch(shape) % unit > 0))


def _p_norm(order: float, *times: Floats | float) -> Floats:
    return np.asarray(sum(time**order for time in times) ** (1 / order))
