"""Lists the variants that can compute a product, and ranks them by estimated time."""

import heapq
import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, ceil_div
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.layouts import line_alignment, nearest_order, transposed
from oxide.kernels.matmul import gemv, variants
from oxide.kernels.matmul.cost_model import COSTS, CostModel, Shape
from oxide.kernels.matmul.variants import GemmVariant

COMMON = (
    *(GemmConfig(128, n, multicast) for n in (256, 192, 128) for multicast in (1, 2)),
    *(GemmConfig(*tile) for tile in [(128, 64), (64, 128), (64, 64)]),
    GemmConfig(64, 128, multicast=2),
    *(GemmConfig(64, n, split_k=2) for n in (128, 64)),
)
"""The sm90 configs that are always listed."""
NARROW = tuple(GemmConfig(64, n, split_k=split_k) for n in (16, 32) for split_k in (1, 2, 4))
"""Listed for N up to 128, and transposed for M up to 128."""
RARE = tuple(
    config
    for n in range(64, 257, 16)
    for multicast in (1, 2, 4)
    if (config := GemmConfig(128, n, multicast)) not in COMMON and n % (8 * multicast) == 0
)
"""Listed only for a shape that the others fit badly, and at most `_MAX_RARE` of them."""
CONFIGS = *COMMON, *NARROW, *RARE
_MAX_RARE = 3
_MIN_SPEEDUP, _MIN_SAVING_NS = 1.03, 1000
"""A rare config or a split last wave must promise both, since it is another kernel to compile."""
_TMA_MAX_AXES = 5

# The other kernels have a simpler model, in nanoseconds as measured on an H200.
_SECOND_LAUNCH = 9000
"""With a workspace. Most of it is spent on the host."""
_DRAM = 1 / 4100
"""For each byte of the operands."""
_MIN_K_SLICE = 512

_ranked: rt.BoundedCache[object, dict[str, GemmVariant]] = rt.BoundedCache(1024)


class Problem(NamedTuple):
    """A product of operands with the same number of axes, of which only the layouts are read."""

    device: rt.DeviceInfo
    a: rt.ArrayView
    b: rt.ArrayView
    batch: int
    """The number of matrices in the result."""
    accumulator: DType
    tf32: bool = False
    fp8_as_f16: bool = False

    @property
    def dtype(self) -> DType:
        """The dtype in which the tensor cores would take A."""
        return np.dtype(ox.f16) if self.fp8_as_f16 else self.a.dtype

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.a.shape[-2], self.b.shape[-1], self.a.shape[-1]

    @property
    def transposed(self) -> "Problem":
        return self._replace(a=transposed(self.b), b=transposed(self.a))


class Sm90Option(NamedTuple):
    """One way to run the sm90 kernel, and its estimated time."""

    time: float
    config: GemmConfig
    splits: int
    """Of the last wave."""
    shape: Shape

    @property
    def name(self) -> str:
        suffix = "-transposed" * self.shape.is_transposed + "-parts" * (self.splits > 1)
        return f"wgmma-{self.config.name}{suffix}"

    @property
    def variant(self) -> GemmVariant:
        run = partial(variants.run_sm90, self.config, self.splits)
        return partial(variants.run_transposed, run) if self.shape.is_transposed else run


class _Candidate(NamedTuple):
    """A kernel under the simpler model."""

    name: str
    variant: GemmVariant
    ctas: int
    fixed_time: float
    mainloop_time: float


def rank_variants(problem: Problem) -> dict[str, GemmVariant]:
    """By name, with the one that should be fastest first."""
    key = problem._replace(a=problem.a.form, b=problem.b.form)  # type: ignore[arg-type]
    if (ranked := _ranked.get(key)) is None:
        timed = [(option.time, option.name, option.variant) for option in sm90_options(problem)]
        timed += _other_variants(problem)
        ranked = {name: variant for _, name, variant in sorted(timed, key=lambda each: each[0])}
        _ranked.put(key, ranked)
    return ranked


def sm90_options(problem: Problem) -> list[Sm90Option]:
    """The usual configs, each also with its best split last wave, and rare ones that beat them."""
    if problem.dtype == ox.f64 or not _suits_sm90(problem):
        return []
    m, n, _ = problem.mnk
    has_few_rows = m < n and m <= 128
    usual = {False: {*COMMON, *(NARROW if n <= 128 else ())}}
    # The short lines of a transposed tile are slow to store unless they are whole vectors.
    if has_few_rows or n % 8 == 0:
        usual[True] = {*NARROW} if has_few_rows else set()
    listed: list[Sm90Option] = []
    rare: list[Sm90Option] = []
    for is_transposed, configs in usual.items():
        for time, config, splits, shape in _estimates(problem, is_transposed):
            is_usual = config in configs
            for _ in range((splits > 1) + (not is_usual)):
                time = time * _MIN_SPEEDUP + _MIN_SAVING_NS
            (listed if is_usual else rare).append(Sm90Option(time, config, splits, shape))
    to_beat = min(option.time for option in listed)
    best = heapq.nsmallest(_MAX_RARE, rare, key=lambda option: option.time)
    return listed + [option for option in best if option.time < to_beat]


def _estimates(
    problem: Problem, is_transposed: bool
) -> Iterator[tuple[float, GemmConfig, int, Shape]]:
    """Each config that can do the work, without and with split-K of the last wave."""
    problem = problem.transposed if is_transposed else problem
    (m, n, k), a, b, itemsize = problem.mnk, problem.a, problem.b, problem.dtype.itemsize
    nbytes = (a.size + b.size) * itemsize + problem.batch * m * n * 2
    k_tiles = ceil_div(k * itemsize, LINE_BYTES)
    alignments = line_alignment(a), line_alignment(b)
    shape = Shape(problem.batch, m, n, k_tiles, nbytes, alignments, is_transposed)
    max_n = 128 if problem.dtype in dtypes.FP8 else math.inf  # fp8 needs three accumulators.
    # TMA is slow on an N-major B unless the tile is whole lines wide.
    is_n_major = itemsize == 2 and nearest_order(b) == "C"
    estimates = _cost_model(problem.device.sm_count).estimate(shape)
    for config, time, split_time, splits in zip(CONFIGS, *estimates, strict=True):
        if config.n <= max_n and not (is_n_major and config.m > 64 and config.n % 64):
            yield time, config, 1, shape
            if splits > 1:
                yield split_time, config, splits, shape


@cache
def _cost_model(sm_count: int) -> CostModel:
    return CostModel(CONFIGS, sm_count)


def _other_variants(problem: Problem) -> Iterator[tuple[float, str, GemmVariant]]:
    """Each candidate, and also with split-K if it would leave SMs idle."""
    m, n, k = problem.mnk
    elements = problem.batch * m * n
    reading = _DRAM * sum(x.size * x.dtype.itemsize for x in (problem.a, problem.b))

    def overlapped(time: float) -> float:
        return float((time**3 + reading**3) ** (1 / 3))

    for name, variant, ctas, fixed_time, mainloop_time in _candidates(problem):
        yield fixed_time + overlapped(mainloop_time), name, variant
        wave = problem.device.sm_count * (4 if name.startswith("thin") else 1)
        splits = min(wave // ctas, k // _MIN_K_SLICE)
        if splits > 1 and elements and problem.a.ndim < _TMA_MAX_AXES:
            partials = 4 * _DRAM * splits * elements * problem.accumulator.itemsize
            time = fixed_time + overlapped(mainloop_time / splits) + _SECOND_LAUNCH + partials
            yield time, f"{name}-parts", partial(variants.run_split_k, splits, variant)


def _candidates(problem: Problem) -> Iterator[_Candidate]:
    """A rate is the multiply-adds that one SM does in a nanosecond."""
    m, n, k = problem.mnk
    is_f64 = problem.dtype == ox.f64
    if is_f64 and _suits_sm90(problem):
        for config, rate in (GemmConfig(128, 128), 225.0), (GemmConfig(128, 64), 218.0):
            yield _tiled(problem, "tma", config, partial(variants.run_sm90, config, 1), rate)
    has_mma = problem.device.has("async_copy") and problem.dtype not in dtypes.FP8
    if has_mma and _suits_tensor_cores(problem):
        # The tile's M and N, its warps, and its rate if the elements had two bytes.
        kernels = [(128, 128, 4, 1400), (64, 64, 4, 900)]
        if is_f64:
            kernels = [(128, 128, 8, 800), (64, 128, 4, 750), (64, 64, 4, 660)]
        for tile_m, tile_n, warps, rate in kernels:
            config = GemmConfig(tile_m, tile_n)
            run = partial(variants.run_sm80, config, warps)
            yield _tiled(problem, "mma", config, run, 2 * rate / problem.dtype.itemsize)
    if m <= gemv.MAX_M and k:
        yield _gemv(problem, "thin", variants.run_gemv)
    elif n <= gemv.MAX_M and k:
        run = partial(variants.run_transposed, variants.run_gemv)
        yield _gemv(problem.transposed, "thin-transposed", run)
    itemsize = problem.accumulator.itemsize
    # The larger tile has the registers only for 4-byte accumulators.
    for side, rate in ((128, 182), (64, 125)) if itemsize == 4 else ((64, 125),):
        config = GemmConfig(side, side)
        run = partial(variants.run_simt, config)
        yield _tiled(problem, "tiled", config, run, rate * 4 / itemsize)


def _tiled(
    problem: Problem, kind: str, config: GemmConfig, variant: GemmVariant, rate: float
) -> _Candidate:
    (m, n, k), area = problem.mnk, config.m * config.n
    ctas = max(problem.batch * ceil_div(m, config.m) * ceil_div(n, config.n), 1)
    waves = ceil_div(ctas, problem.device.sm_count)
    fixed_time = 1.5 * COSTS.launch + waves * area / 10
    return _Candidate(f"{kind}-{config.name}", variant, ctas, fixed_time, waves * k * area / rate)


def _gemv(problem: Problem, name: str, variant: GemmVariant) -> _Candidate:
    (m, n, k), tile_n = problem.mnk, gemv.tile_n(problem.b)
    ctas, itemsize = max(problem.batch * ceil_div(n, tile_n), 1), max(problem.b.dtype.itemsize, 2)
    cta_time = k * tile_n * itemsize / (30 if m == 1 else 13) * (4 / itemsize) ** 0.5
    # One CTA cannot keep enough loads in flight to use its SM's share of the bandwidth.
    waves = max(ctas / problem.device.sm_count, 2)
    return _Candidate(name, variant, ctas, COSTS.launch, cta_time * waves)


def _suits_tensor_cores(problem: Problem) -> bool:
    left, right = problem.a.dtype, problem.b.dtype
    # A K of 1 cannot be made the contiguous axis.
    if not problem.a.size or not problem.b.size or problem.a.shape[-1] == 1:
        return False
    if problem.accumulator.itemsize > max(left.itemsize, 4):
        return False
    if left in dtypes.FP8 and right in dtypes.FP8:
        return True
    return left == right and (
        left in dtypes.HALVES or left in (ox.i8, ox.u8, ox.f64) or problem.tf32
    )


def _suits_sm90(problem: Problem) -> bool:
    device, a, b = problem[:3]
    fits_tma = a.ndim <= _TMA_MAX_AXES and max(*a.shape, *b.shape) < TMA_MAX_LENGTH
    return device.has("wgmma") and fits_tma and _suits_tensor_cores(problem)
