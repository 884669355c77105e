"""Predicts the time of the skinny GEMM, for many micro-tiles and tilings at once.

It counts the instructions of a producer warp and of a consumer warp, and the bytes from L2 and
DRAM. A tile takes as long as the slowest of those, or as the SM takes to issue for all its CTAs.
`tests/benchmarks/fit_skinny.py` fits the constants to timings.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import oxide.runtime as rt
from oxide.kernels.gemm.layouts import Order
from oxide.kernels.gemm.micro_tiles import MicroTile
from oxide.kernels.gemm.skinny import THREADS
from oxide.kernels.matmul.problem import Problem

Floats = NDArray[np.float64]

MAX_DENSE_LINE, NEAR_HALF = 112, 6
"""Against bank conflicts, lines with no gaps are still padded in shared memory if they have that
many bytes, a multiple of 32, or nearly 64."""
MIN_STEPS = 4
"""In a worker's slice of a K tile."""
SPARE_ELEMENTS = 64
"""What `ox.UnalignedTiles` needs after its last tile."""
BARRIER_BYTES, RESERVED_BYTES = 256, 1024
"""A CTA's other shared memory: its own, and the system's."""
_TILES_PER_SM = np.array([0, 1, 2, 3, 6, 12])[:, None]
_MAX_ELEMENTS, _MAX_LOG_LIMIT = 2**17, 12


class SkinnyConfig(NamedTuple):
    """What a product of any size gets its tiling from."""

    micro: MicroTile
    limits: tuple[int, ...]
    """Of a tile's matrices, M, N and K: powers of two."""
    tiles_per_sm: int
    """K is split until there are up to so many. With 0 it is not split."""


class Costs(NamedTuple):
    """The first group are nanoseconds, and the second a warp's instructions.

    They were fitted on an H200, and DRAM's were then scaled to an H100's bandwidth.
    """

    launch: float = 3360
    reduction: float = 1500
    """For the second launch of a split-K."""
    partial: float = 0.000684
    """For each byte of its partial sums."""
    issue: float = 0.798
    """For an instruction of each of four warps."""
    consumer_latency: float = 1.91
    """For each instruction of one warp."""
    producer_latency: float = 1.32
    round_trip: float = 298
    """For each K tile."""
    dram_read: float = 0.000282
    dram_write: float = 0.000361
    l2: float = 0.000105
    """For each byte that a CTA loads."""
    shared_access: float = 0.294
    """For each of a warp's loads and stores of an element, with its bank conflicts."""
    shared_byte: float = 0.00581
    """For each that is copied."""
    mma: float = 0.007
    """For each multiply-add of an SM's f64 tensor cores."""

    load_step: float = 200
    """For each K tile."""
    chunk: float = 9.53
    """For each 16 bytes of a thread."""
    run_chunk: float = 8.56
    """More, if a tile has several runs."""
    step: float = 37.6
    task: float = 69.6
    k_step: float = 11.1
    mma_operand: float = 2.63
    """For each element that a thread reads."""
    fma_operand: float = 0.606
    fma: float = 0.656
    padded_step: float = 2.87
    """More for each of those elements, in the step at the end of K."""
    tile: float = 258
    result: float = 6.37
    level: float = 36.1
    """Of the tree that adds the slices of K."""
    level_result: float = 6.95
    stored: float = 15.2
    """For each 16 bytes of a thread."""
    ends: float = 136
    """For each of a thread's ends of runs."""

    read_line: float = 37.1
    """Each line that is not adjacent to the next counts as so many more bytes."""
    written_line: float = 188
    overlap: float = 2.12
    """Concurrent costs are combined by the p-norm of this order: a soft maximum."""


COSTS = Costs()


class Shape(NamedTuple):
    """What the model needs to know of a product. Each triple is for A, B and C."""

    batch: int
    m: int
    n: int
    k: int
    matrices: tuple[int, int, int]
    itemsizes: tuple[int, int, int]
    orders: tuple[Order, Order, Order]
    accumulator_size: int
    parts: int
    """Of a number: 2 if it is complex."""

    @staticmethod
    def of(problem: Problem, result_order: Order) -> "Shape":
        """The result's dtype is not yet known, so this assumes the usual one."""
        a, b, accumulator = problem.a, problem.b, problem.accumulator
        result = max(a.dtype.itemsize, b.dtype.itemsize, 4 * (accumulator.kind in "iu"), 2)
        return Shape(
            problem.batch,
            *problem.mnk,
            (a.matrices, b.matrices, problem.batch),
            (a.dtype.itemsize, b.dtype.itemsize, result),
            (a.order, b.order, result_order),
            accumulator.itemsize,
            1 + (accumulator.kind == "c"),
        )


def partial_bytes(micro: MicroTile) -> int:
    """The shared memory in which the slices of K are added."""
    return THREADS // 2 * micro.m * micro.n // micro.threads * micro.accumulator.itemsize


def describe(micro: MicroTile, limits: Floats) -> Floats:
    """The model's form of some tilings: a column for each, with its limits and its micro-tile."""
    facts = 1, micro.m, micro.n, micro.k, micro.threads, micro.ctas_per_sm, micro.producers
    more = micro.stages, partial_bytes(micro), micro.mma_dtype == np.float64
    return np.vstack([limits, np.array([*facts, *more], float)[:, None].repeat(limits.shape[1], 1)])


@functools.cache
def _all_tilings(micro: MicroTile) -> Floats:
    limits: Floats = np.exp2(np.indices((_MAX_LOG_LIMIT + 1,) * 4, np.float64).reshape(4, -1))
    matrices, m, n, k = limits
    elements = matrices * (micro.stages * (m + n) * k + m * n)
    is_whole = (m >= micro.m) & (n >= micro.n) & (k >= micro.k)
    return describe(micro, limits[:, is_whole & (elements <= _MAX_ELEMENTS)])


def tilings_for(shape: Shape, micro: MicroTile) -> Floats:
    """Those in which halving any limit would matter, and which take a matrix whole or alone."""
    tilings, lengths = _all_tilings(micro), np.array(shape[:4])[:, None]
    tilings = tilings[:, (tilings[:4] <= np.maximum(2 * lengths - 1, tilings[4:8, :1])).all(0)]
    return tilings[:, (tilings[0] == 1) | (tilings[1:3] >= lengths[1:3]).all(0)]


def best_configs(
    shape: Shape, micros: tuple[MicroTile, ...], device: rt.DeviceInfo
) -> Iterator[tuple[float, SkinnyConfig]]:
    """For each micro-tile, unless the one before it already covers C."""
    parts, start = [], 0
    for micro in micros:
        parts.append(tilings_for(shape, micro))
        if micro.uses_mma and micro.m >= shape.m and micro.n >= shape.n:
            break
    found = times(shape, np.hstack(parts), _TILES_PER_SM, device)
    for micro, tilings in zip(micros, parts, strict=False):
        mine, start = found[:, start : start + tilings.shape[1]], start + tilings.shape[1]
        row, col = divmod(int(mine.argmin()), mine.shape[1])
        if np.isfinite(mine[row, col]):
            limits = tuple(map(int, tilings[:4, col]))
            yield float(mine[row, col]), SkinnyConfig(micro, limits, int(_TILES_PER_SM[row, 0]))


def times(
    shape: Shape, tilings: Floats, tiles_per_sm: Floats, device: rt.DeviceInfo, costs: Costs = COSTS
) -> Floats:
    """Of each tiling, as `run_skinny` would launch it. Infinite if it would have to shrink."""
    ceil, lengths, units = np.ceil, np.array(shape[:4], float)[:, None], tilings[4:8]
    threads, most_ctas, producers, stages, partials, is_f64 = tilings[8:]
    tile = np.minimum(ceil(ceil(lengths / ceil(lengths / tilings[:4])) / units) * units, lengths)
    (batch, m, n, k), counts, steps = tile, ceil(lengths / tile), ceil(tile / units)
    tiles, places, workers = counts[:3].prod(0), steps[:3].prod(0), THREADS / threads
    slices = np.maximum(np.minimum(workers // places, ceil(steps[3] / MIN_STEPS)), 1)
    passes = ceil(places / workers)
    k_tiles = ceil(counts[3] / np.maximum(tiles_per_sm * device.sm_count // tiles, 1))
    splits = ceil(counts[3] / k_tiles)

    a, b = _Box.of(shape, 0, batch, m, k), _Box.of(shape, 1, batch, k, n)
    c = _Box.of(shape, 2, batch, m, n)
    widening = np.where(tiles_per_sm > 0, shape.accumulator_size / shape.itemsizes[2], 1)
    shared = stages * (a.shared + b.shared) + np.maximum(
        c.shared * widening, (slices > 1) * partials
    )
    shared += SPARE_ELEMENTS * shape.accumulator_size + BARRIER_BYTES + RESERVED_BYTES
    resident = (device.max_shared_bytes + RESERVED_BYTES) // shared

    loaded = sum(x.nbytes * (costs.chunk + costs.run_chunk * (x.runs > 0)) for x in (a, b))
    loading = k_tiles * (costs.load_step + loaded / (16 * producers))
    uses_mma, results = threads > 1, units[1] * units[2] / threads
    operands = (units[1] + units[2]) * units[3] / threads * shape.parts
    fmas = results * shape.parts**2 * costs.fma * (1 + (shape.accumulator_size > 4 * shape.parts))
    k_step = operands * np.where(uses_mma, costs.mma_operand, costs.fma_operand) + fmas * ~uses_mma
    task = costs.task + ceil(steps[3] / slices) * (k_step + costs.k_step)
    task += (k % units[3] > 0) * operands * costs.padded_step
    results *= shape.parts
    is_ragged = (shape.m if shape.orders[2] == "F" else shape.n) % 8 > 0
    last = costs.tile + passes * results * costs.result + c.nbytes / (16 * THREADS) * costs.stored
    last += ceil(np.log2(slices)) * (costs.level + results * costs.level_result)
    last += ceil(2 * c.runs / THREADS) * costs.ends * is_ragged
    computing = k_tiles * (costs.step + passes * task) + last

    per_sm = ceil(tiles * splits / device.sm_count)
    per_cta = ceil(per_sm / np.clip(resident, 1, most_ctas))
    products = (steps * units).prod(0) * shape.parts**2 * is_f64
    fetched = a.nbytes + b.nbytes + (a.gaps + b.gaps) * costs.read_line
    sizes = np.array(shape.matrices) * shape.itemsizes
    read = (sizes[0] * shape.m + sizes[1] * shape.n) * shape.k
    written = sizes[2] * shape.m * shape.n + tiles * c.gaps * costs.written_line
    accesses = passes * (k_tiles * ceil(steps[3] / slices) * operands + results) * THREADS / 32
    copied = k_tiles * (a.nbytes + b.nbytes) + c.nbytes
    concurrent = (
        per_sm * (accesses * costs.shared_access + copied * costs.shared_byte),
        per_sm * (computing + loading * producers / THREADS) * costs.issue,
        per_cta * computing * costs.consumer_latency,
        per_cta * (loading * costs.producer_latency + k_tiles * costs.round_trip),
        per_sm * k_tiles * products * costs.mma,
        per_sm * k_tiles * device.sm_count * fetched * costs.l2,
        read * costs.dram_read + written * costs.dram_write,
    )
    time = sum(each**costs.overlap for each in concurrent) ** (1 / costs.overlap) + costs.launch
    sums = splits * shape.batch * shape.m * shape.n * shape.accumulator_size
    time += (tiles_per_sm > 0) * (costs.reduction + costs.partial * sums)
    return np.where((resident > 0) & ((passes == 1) | (counts[3] == 1)), time, np.inf)


class _Box(NamedTuple):
    """A tile of A, B or C."""

    nbytes: Floats
    runs: Floats
    """Its padded lines in shared memory, or 0 if it is one run."""
    shared: Floats
    gaps: Floats
    """Its lines that are not adjacent in the array."""

    @staticmethod
    def of(shape: Shape, which: int, batch: Floats, rows: Floats, cols: Floats) -> "_Box":
        whole = ((shape.m, shape.k), (shape.k, shape.n), (shape.m, shape.n))[which]
        is_column_major = shape.orders[which] == "F"
        lines, length = (cols, rows) if is_column_major else (rows, cols)
        is_dense, line = length == whole[not is_column_major], length * shape.itemsizes[which]
        lines = lines * np.minimum(batch, shape.matrices[which])
        spreads = (line < MAX_DENSE_LINE) & (line % 32 > 0) & (abs(line - 64) >= NEAR_HALF)
        runs = lines * ~(is_dense & spreads)
        padding = 16 + (whole[not is_column_major] * shape.itemsizes[which] - line) % 16
        padding += (1 - (line + padding + 8) // 16 % 2) * 16
        return _Box(lines * line, runs, lines * line + padding * runs + 32, lines * ~is_dense)
