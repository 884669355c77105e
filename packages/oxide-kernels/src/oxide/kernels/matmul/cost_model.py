"""Predicts the time of the sm90 GEMM, for many configs at once.

A K tile takes as long as the slowest of the tensor cores, the SM's requests to L2, its inbound
bandwidth, L2 itself and the load latency. A CTA runs its K tiles and epilogues in sequence, and all
that overlaps the DRAM traffic. `sm90_costs` has the constants.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import FP8, HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.epilogues import SUBTILE_N, TmaStoreEpilogue, store_buffers
from oxide.kernels.gemm.loaders.tma import band_lines
from oxide.kernels.gemm.sector_epilogue import SECTOR_BYTES, SectorEpilogue
from oxide.kernels.gemm.store_paths import SHORT_K_BYTES
from oxide.kernels.matmul.problem import Operand, Problem
from oxide.kernels.matmul.sm90_costs import COSTS, Costs

Floats = NDArray[np.float64]

_BANDS = np.array([band_lines(lines) for lines in range(257)])
_EXPOSED_FUSED = 0.1
"""`Costs.exposed_store` with an epilogue function, whose cost is unknown."""
_RAGGED_LINE = 17
"""The producer's nanoseconds for each line that it realigns along M or N, if K ends in its tile."""
_MIN_K_TILES = 4
"""In one split."""
_SPLIT_WAVES = np.array([0, 0.5, 1, 2, 3])[:, None]
"""The last wave may be split until it fills this many waves. With 0 it is not split."""


class OperandShape(NamedTuple):
    """What the model needs to know of A or B."""

    nbytes: int
    lines: int
    """Its rows or its columns, whichever are contiguous."""
    is_k_major: bool
    alignment: int
    """Of its lines, as TMA would load them."""
    needs_copy: bool
    """Unless the config realigns it."""

    def copy_time(self, costs: Costs = COSTS) -> float:
        """For the copy that `tensor_core_operands` makes, if it makes one."""
        time = costs.copied_byte * self.nbytes + costs.copied_line * self.lines
        return self.needs_copy * (costs.copy_launch + time)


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
    is_fused: bool


def shape_of(problem: Problem, is_transposed: bool = False) -> Shape:
    problem = problem.transposed if is_transposed else problem
    itemsize = problem.dtype.itemsize
    a, b = (
        OperandShape(
            elements * itemsize,
            elements // max(problem.mnk[2] if x.order == k_major else outer, 1),
            x.order == k_major or itemsize not in (2, 8),
            x.alignment if is_loadable(problem, x, k_major) else LINE_BYTES,
            not (x.is_aligned and is_loadable(problem, x, k_major)),
        )
        for x, k_major, elements, outer in zip(
            (problem.a, problem.b), "CF", problem.elements, problem.mnk[:2], strict=True
        )
    )
    # The result's dtype is not yet known, so this assumes the default.
    result_itemsize = 2 if problem.a.dtype in (*HALVES, *FP8) else problem.accumulator.itemsize
    flags = is_transposed, problem.is_fused
    return Shape(problem.batch, *problem.mnk, itemsize, a, b, result_itemsize, *flags)


def is_loadable(problem: Problem, operand: Operand, k_major: str) -> bool:
    """Whether the tensor cores can take an operand as it is, but for its alignment."""
    has_order = problem.dtype.itemsize in (2, 8) or operand.order == k_major
    return operand.is_contiguous and has_order and not problem.fp8_as_f16


class _Schedule(NamedTuple):
    """How the tiles fall on the SMs."""

    tiles: Floats
    last_wave: Floats
    """Of those cluster tiles."""
    earlier: Floats
    last: Floats
    """So many tiles, and then so many of the last wave, run one after another on an SM."""
    k_tiles: Floats
    last_k_tiles: Floats
    """In each of those, counted in single lines."""
    together: Floats
    """The CTAs that share an SM."""
    busy: Floats
    """The share of the SMs that are at work, on average."""


class CostModel:
    """For some configs on a GPU. Each array has one entry for each config along its last axis."""

    def __init__(self, configs: Sequence[GemmConfig], sm_count: int) -> None:
        def column(value: Callable[[GemmConfig], float]) -> Floats:
            return np.fromiter(map(value, configs), float)

        self.configs, self.sm_count = configs, sm_count
        self.m, self.n, self.stored_n, self.ctas_per_sm = (
            column(attrgetter(name)) for name in ("m", "n", "stored_n", "ctas_per_sm")
        )
        self.multicast, self.multicast_a, self.split_k = (
            column(attrgetter(name)) for name in ("multicast", "multicast_a", "split_k")
        )
        self.area = self.m * self.n
        self.cluster_size = self.multicast * self.multicast_a * self.split_k
        self.wave = column(lambda config: config.resident_clusters(sm_count))
        self.lines_deep = column(attrgetter("k_bytes")) / LINE_BYTES
        self.realigns_a = column(lambda config: "a" in config.realigns)
        self.realigns_b = column(lambda config: "b" in config.realigns)
        self.stages = column(lambda config: config.stages(TmaStoreEpilogue.shared_bytes(config)))
        self.buffers = column(lambda config: store_buffers(config.m, config.stored_n))
        self.sector_stages = column(
            lambda config: config.stages(SectorEpilogue.shared_bytes(config))
        )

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
        run, is_split = self._schedule(shape, splits), splits > 1
        rows = _extent(self.m, shape.m, self.multicast, run)
        stored = rows * _extent(self.n, shape.n, self.multicast_a, run) * self.stored_n / self.n
        sum_size, straddling = np.where(shape.itemsize == 8, 2, 1), self._straddling(shape, costs)
        k_tile = self._k_tile_time(shape, run, costs)

        beyond = self._k_tiles(shape) * self.lines_deep - shape.k * shape.itemsize / LINE_BYTES
        mainloop = run.k_tiles * k_tile + costs.zero_fill * beyond * (self.m + self.n)
        storing = costs.stored_byte * stored * shape.result_itemsize * straddling
        whole = mainloop + self._epilogue_time(shape, stored, sum_size, run, costs)
        ragged = self.m * self.realigns_a * np.logical_not(shape.a.is_k_major)
        ragged = ragged + self.n * self.realigns_b * np.logical_not(shape.b.is_k_major)
        ragged = _RAGGED_LINE * ragged * (beyond > 0) * (shape.itemsize < 8)
        whole = _p_norm(costs.overlap, whole, storing, ragged)
        part = run.last_k_tiles * k_tile + costs.tile + costs.workspace_store * stored * sum_size
        time = run.earlier * whole + np.where(is_split, run.last * part, run.last * whole + storing)
        # A cluster with split-K has only one tile, so nothing hides the start of the next.
        time += costs.next_cluster * run.earlier / run.together**2 * (self.split_k > 1)

        result = shape.batch * shape.m * shape.n
        dram = costs.dram_store * result * shape.result_itemsize * straddling
        dram = dram + costs.dram * (shape.a.nbytes + shape.b.nbytes)
        down, across = self._tile_grid(shape)
        for operand, pieces, readers, tile in (
            (shape.a, down, across, self.m),
            (shape.b, across, down, self.n),
        ):
            cut = (
                np.logical_not(operand.is_k_major)
                * (1 - 1 / pieces)
                * LINE_BYTES
                / (tile * shape.itemsize)
            )
            cut = cut * (1 - operand.alignment / LINE_BYTES * np.logical_not(operand.needs_copy))
            dram = dram + operand.nbytes * (
                costs.shared_byte * (1 - 1 / readers) + costs.cut_byte * cut
            )
        time = _p_norm(costs.dram_overlap, time, dram) + 1 / (1 / time + 1 / dram + 1 / costs.ramp)
        time += costs.sector_start * _splits_sectors(shape)
        time += costs.launch + costs.cluster_launch * (self.cluster_size > 1)
        time += shape.a.copy_time(costs) * (1 - self.realigns_a)
        time += shape.b.copy_time(costs) * (1 - self.realigns_b)
        each = costs.workspace_partial * sum_size * splits + costs.workspace_result
        reduction = costs.workspace_reduction + each * result * run.last_wave / run.tiles
        return np.where(is_split, time + reduction, time)

    def _schedule(self, shape: Shape, splits: Floats) -> _Schedule:
        tiles, last_wave = self._tiles(shape)
        earlier = (tiles - last_wave) / self.wave * self.ctas_per_sm
        last = np.ceil(last_wave * splits * self.ctas_per_sm / self.wave)
        k_tiles = np.ceil(self._k_tiles(shape) / self.split_k) * self.lines_deep
        last_k_tiles = np.ceil(k_tiles / splits)
        busy = tiles * self.cluster_size * k_tiles / (earlier * k_tiles + last * last_k_tiles)
        together = np.minimum(earlier + last, self.ctas_per_sm)
        return _Schedule(
            tiles, last_wave, earlier, last, k_tiles, last_k_tiles, together, busy / self.sm_count
        )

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

    def _k_tile_time(self, shape: Shape, run: _Schedule, costs: Costs) -> Floats:
        """For a K tile of single lines."""
        a = shape.a, self.m, shape.m, self.multicast, self.multicast_a, self.realigns_a
        b = shape.b, self.n, shape.n, self.multicast_a, self.multicast, self.realigns_b
        loads = (_loads(*operand, shape.itemsize, run, costs) for operand in (a, b))
        received, requests, served, instructions = (x + y for x, y in zip(*loads, strict=True))
        realigned = (self.m * self.realigns_a + self.n * self.realigns_b) * (shape.itemsize < 8)
        stages = np.where(_splits_sectors(shape), self.sector_stages, self.stages)
        in_flight = np.maximum(stages - 1 - (realigned > 0), 0.5) * self.lines_deep * run.together

        mma = (costs.mma + costs.throttling * run.busy) * self.area + costs.mma_rows * self.m
        alone = np.where(self.m == ox.Accumulator.rows, costs.f64_alone, 1)
        f64 = (costs.f64_mma * self.area + costs.f64_line * (self.m + self.n)) * alone
        mma = np.where(shape.itemsize == 8, f64, mma)
        realigning = costs.realigned_line * realigned + costs.realigning / run.together
        loading = _p_norm(
            costs.load_overlap,
            costs.line_received * received,
            costs.request * requests,
            costs.instruction * instructions,
            costs.l2 * run.busy * served,
            costs.latency / in_flight,
        )
        computing = mma + realigning * (realigned > 0)
        return _p_norm(costs.overlap, computing, loading)

    def _epilogue_time(
        self, shape: Shape, stored: Floats, sum_size: Floats, run: _Schedule, costs: Costs
    ) -> Floats:
        """What a tile takes beside its mainloop, with `stored` of its elements inside C."""
        is_aligned, itemsize = _result_pitch(shape) % VECTOR_BYTES == 0, shape.result_itemsize
        each = np.where(is_aligned, costs.tma_store, costs.scalar_store)
        each = np.where(itemsize > 2, costs.tma_store * itemsize / 2, each)
        # More than two consumers have no registers in which to keep results for later.
        each = each + (self.m > 128) * np.where(shape.is_fused, _EXPOSED_FUSED, costs.exposed_store)
        by_sectors = costs.sector_store * stored * itemsize
        by_sectors = by_sectors + costs.sector_row * self.m * ~self._joins_tiles(shape)
        # Scalar stores go through shared memory, however little of the tile is inside C.
        staged = np.where(is_aligned, stored, self.m * self.stored_n)
        time = np.where(_splits_sectors(shape), by_sectors, each * staged)
        time = time + costs.tile / run.together
        # A subtile that no later K tile hides waits for the store that last used its buffer.
        hidden = np.where(self.m > 128, 0, run.k_tiles)
        waits = np.maximum(np.ceil(self.stored_n / SUBTILE_N) - self.buffers - hidden, 0)
        is_tma = is_aligned & (itemsize == 2) & ~_splits_sectors(shape)
        time += (
            costs.buffer_wait * waits / np.maximum(self.buffers, 1) * is_tma * (self.buffers > 0)
        )
        time += costs.realigned_tile * (self.realigns_a + self.realigns_b > 0)
        exchanged = np.maximum(self.n - self.stored_n, (self.split_k - 1) * self.stored_n) * self.m
        each = (costs.cluster_partial + costs.cluster_traffic * run.busy) * sum_size
        reduction = costs.cluster_reduction / run.together + each * exchanged
        return np.asarray(time + (self.split_k > 1) * reduction)

    def _straddling(self, shape: Shape, costs: Costs) -> Floats:
        """How much longer C takes to write than if a tile's lines were whole cache lines."""
        across = np.where(shape.is_transposed | (shape.n <= self.n), 0, self.n.astype(int))
        alignment = _alignment(_result_pitch(shape) | across * shape.result_itemsize)
        straddled = costs.straddled_store * np.where(self._joins_tiles(shape), 0.5, 1)
        return 1 + straddled * (1 - alignment / LINE_BYTES)

    def _joins_tiles(self, shape: Shape) -> NDArray[np.bool_]:
        """Whether a CTA sweeps along N, and stores each row's end with the next tile."""
        is_swept = (shape.k * shape.itemsize <= SHORT_K_BYTES) & (shape.n > self.n)
        return np.asarray(_splits_sectors(shape) & is_swept & (self.n % SUBTILE_N == 0))


def _extent(tile: Floats, length: int, ctas: Floats, run: _Schedule) -> Floats:
    """Of a tile's rows or columns, those inside `length`, if so many `ctas` lie that way in a
    cluster. The fullest tile decides the time of one wave, and the average that of many."""
    fullest = np.minimum(tile, length)
    average = np.where(ctas > 1, fullest, length / np.ceil(length / tile))
    return np.asarray(average + (fullest - average) / (run.earlier + 1))


def _loads(
    operand: OperandShape,
    tile: Floats,
    length: int,
    ctas: Floats,
    sharing: Floats,
    realigns: Floats,
    itemsize: int,
    run: _Schedule,
    costs: Costs,
) -> tuple[Floats, ...]:
    """For an operand's K tile: the lines that a CTA receives, that it requests, and that L2
    serves, and its TMA instructions. So many CTAs are `sharing` it."""
    # Along M or N, a panel has the width of the widest swizzle that divides the tile.
    width = np.where(operand.is_k_major, LINE_BYTES, _alignment(tile.astype(int) * itemsize))
    part = np.where(operand.is_k_major, tile / sharing, tile)
    band = np.where(operand.is_k_major, _BANDS[part.astype(int)], width / itemsize)
    lines = np.minimum(tile, np.ceil(_extent(tile, length, ctas, run) / band) * band)
    alignment = np.where(realigns, VECTOR_BYTES, operand.alignment)
    crossing = np.maximum(width - alignment, 0) / LINE_BYTES
    mine = np.where(operand.is_k_major, np.minimum(part, lines), lines / sharing)
    pieces = LINE_BYTES / width * (1 + crossing) - 1
    received = lines * (1 + costs.piece_received * pieces)
    requests = mine * (1 + costs.piece_requested * pieces)
    served = mine * (
        1 + costs.piece_served * pieces + costs.odd_pitch * (alignment == VECTOR_BYTES)
    )
    # The tiles at a ragged edge come in bands.
    edge = np.ceil(length % part / band)
    edge = np.where(edge * band < part, np.maximum(edge, 1), 1)
    return (
        received,
        requests,
        served,
        np.where(operand.is_k_major, edge, lines / band) * (1 - realigns),
    )


def _alignment(nbytes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(np.minimum(nbytes & -nbytes, LINE_BYTES))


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
