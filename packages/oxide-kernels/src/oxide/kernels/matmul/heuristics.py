"""Lists the variants that can compute a product, and ranks them by estimated time."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, ceil_div, count_subarrays
from oxide.kernels.dispatch.plan import ranked
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.layouts import Order, line_alignment, nearest_order, transposed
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
FOR_LAYERS = frozenset(
    f"wgmma-{name}"
    for name in (
        *("128x256", "128x256-stack2", "128x256-parts", "128x192-stack2"),
        *("64x128", "64x128-split2", "128x208-transposed", "128x144-stack2-transposed"),
        *("64x32-transposed", "64x32-split2-transposed"),
        *("64x16-transposed", "64x16-split2-transposed", "64x16-split4-transposed"),
    )
)
"""The default of a model's layer is one of these. Its M changes from call to call, and with every
config to choose from, a server would keep stopping to compile one."""
_LAYER_UNIT, _MIN_LAYER_LENGTH = 128, 1024
_MAX_RARE = 3
_MIN_SPEEDUP, _MIN_SAVING_NS = 1.03, 1000
"""A rare config or a split last wave must promise both, since it is another kernel to compile."""
_TMA_MAX_AXES = 5

# The other kernels have a simpler model, in nanoseconds as measured on an H200.
_SECOND_LAUNCH = 9000
"""With a workspace. Most of it is spent on the host."""
_DRAM = 1 / 4100
"""For each byte of the operands."""


class Operand(NamedTuple):
    """What the cost models know of A or B."""

    dtype: DType
    order: Order
    gemv_tile_n: int
    """If it were the GEMV's B."""
    matrices: int
    alignment: int
    """Of its lines, as the tensor cores would load them."""


class Problem(NamedTuple):
    """A product. Its flags say which kernels can compute it; its sizes, which is fastest."""

    device: rt.DeviceInfo
    a: Operand
    b: Operand
    mnk: tuple[int, int, int]
    batch: int
    """The number of matrices in the result."""
    accumulator: DType
    fp8_as_f16: bool
    suits_tensor_cores: bool
    suits_sm90: bool
    suits_gemv: tuple[bool, bool]
    """As it is, and transposed."""
    suits_split_k: bool

    @staticmethod
    def of(
        device: rt.DeviceInfo,
        a: rt.ArrayView,
        b: rt.ArrayView,
        batch: int,
        accumulator: DType,
        tf32: bool = False,
        fp8_as_f16: bool = False,
    ) -> "Problem":
        """For operands with the same number of axes, of which only the layouts are read."""
        m, n, k = a.shape[-2], b.shape[-1], a.shape[-1]
        has_mma = _suits_tensor_cores(a, b, accumulator, tf32)
        fits_tma = a.ndim <= _TMA_MAX_AXES and all(n < TMA_MAX_LENGTH for n in a.shape + b.shape)
        operands = [
            Operand(
                x.dtype,
                nearest_order(x),
                gemv.tile_n(as_b),
                count_subarrays(x, -2),
                line_alignment(x),
            )
            for x, as_b in ((a, transposed(a)), (b, b))
        ]
        is_gemv = k > 0 and m <= gemv.MAX_M
        return Problem(
            *(device, operands[0], operands[1], (m, n, k), batch, accumulator, fp8_as_f16),
            suits_tensor_cores=has_mma,
            suits_sm90=has_mma and fits_tma and device.has("wgmma"),
            suits_gemv=(is_gemv, not is_gemv and k > 0 and n <= gemv.MAX_M),
            suits_split_k=a.ndim < _TMA_MAX_AXES,
        )

    @property
    def dtype(self) -> DType:
        """The dtype in which the tensor cores would take A."""
        return np.dtype(ox.f16) if self.fp8_as_f16 else self.a.dtype

    @property
    def is_layer(self) -> bool:
        """Whether B looks like a model's weights: one 16-bit matrix, with long and round sides."""
        is_round = all(n >= _MIN_LAYER_LENGTH and n % _LAYER_UNIT == 0 for n in self.mnk[1:])
        return is_round and self.batch == 1 and self.dtype.itemsize == 2

    @property
    def elements(self) -> tuple[int, int]:
        """Of A and of B."""
        m, n, k = self.mnk
        return self.a.matrices * m * k, self.b.matrices * k * n

    @property
    def transposed(self) -> "Problem":
        (m, n, k), other = self.mnk, {"C": "F", "F": "C"}
        b, a = (x._replace(order=other[x.order]) for x in (self.a, self.b))  # type: ignore[arg-type]
        return self._replace(a=a, b=b, mnk=(n, m, k))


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
    device, a, b = problem[:3]

    def rank(
        sm_count: int, batch: int, m: int, n: int, k: int, *sizes: int
    ) -> dict[str, GemmVariant]:
        return _ranked(
            problem._replace(
                device=replace(device, sm_count=sm_count),
                a=a._replace(matrices=sizes[0], alignment=sizes[1]),
                b=b._replace(matrices=sizes[2], alignment=sizes[3]),
                mnk=(m, n, k),
                batch=batch,
            )
        )

    sizes = a.matrices, a.alignment, b.matrices, b.alignment
    return ranked(rank, device.sm_count, problem.batch, *problem.mnk, *sizes)


@lru_cache(1024)
def _ranked(problem: Problem) -> dict[str, GemmVariant]:
    timed = [(option.time, option.name, option.variant) for option in sm90_options(problem)]
    timed += _other_variants(problem)
    timed.sort(key=lambda each: (problem.is_layer and each[1] not in FOR_LAYERS, each[0]))
    return {name: variant for _, name, variant in timed}


def sm90_options(problem: Problem) -> list[Sm90Option]:
    """The usual configs, each also with its best split last wave, and rare ones that beat them."""
    if problem.dtype == ox.f64 or not problem.suits_sm90:
        return []
    m, n, _ = problem.mnk
    has_few_rows, is_layer = m < n and m <= 128, problem.is_layer
    usual = {False: {*COMMON, *(NARROW if n <= 128 else ())}}
    # The short lines of a transposed tile are slow to store unless they are whole vectors.
    if has_few_rows or n % 8 == 0:
        usual[True] = {*NARROW} if has_few_rows else set()
    listed: list[Sm90Option] = []
    rare: list[Sm90Option] = []
    for is_transposed, configs in usual.items():
        for time, config, splits, shape in _estimates(problem, is_transposed):
            is_usual = config in configs or (
                is_layer and Sm90Option(time, config, splits, shape).name in FOR_LAYERS
            )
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
    nbytes = sum(problem.elements) * itemsize + problem.batch * m * n * 2
    k_tiles = ceil_div(k * itemsize, LINE_BYTES)
    alignments = a.alignment, b.alignment
    shape = Shape(problem.batch, m, n, k_tiles, nbytes, alignments, is_transposed)
    max_n = 128 if problem.dtype in dtypes.FP8 else math.inf  # fp8 needs three accumulators.
    # TMA is slow on an N-major B unless the tile is whole lines wide.
    is_n_major = itemsize == 2 and b.order == "C"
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
    in_a, in_b = problem.elements
    reading = _DRAM * (in_a * problem.a.dtype.itemsize + in_b * problem.b.dtype.itemsize)

    def overlapped(time: float) -> float:
        return float((time**3 + reading**3) ** (1 / 3))

    for name, variant, ctas, fixed_time, mainloop_time in _candidates(problem):
        yield fixed_time + overlapped(mainloop_time), name, variant
        wave = problem.device.sm_count * (4 if name.startswith("thin") else 1)
        splits = min(wave // ctas, k // variants.MIN_K_SLICE)
        if splits > 1 and elements and problem.suits_split_k:
            partials = 4 * _DRAM * splits * elements * problem.accumulator.itemsize
            time = fixed_time + overlapped(mainloop_time / splits) + _SECOND_LAUNCH + partials
            yield time, f"{name}-parts", partial(variants.run_split_k, splits, variant)


def _candidates(problem: Problem) -> Iterator[_Candidate]:
    """A rate is the multiply-adds that one SM does in a nanosecond."""
    is_f64 = problem.dtype == ox.f64
    if is_f64 and problem.suits_sm90:
        for config, rate in (GemmConfig(128, 128), 225.0), (GemmConfig(128, 64), 218.0):
            yield _tiled(problem, "tma", config, partial(variants.run_sm90, config, 1), rate)
    has_mma = problem.device.has("async_copy") and problem.dtype not in dtypes.FP8
    if has_mma and problem.suits_tensor_cores:
        # The tile's M and N, its warps, and its rate if the elements had two bytes.
        kernels = [(128, 128, 4, 1400), (64, 64, 4, 900)]
        if is_f64:
            kernels = [(128, 128, 8, 800), (64, 128, 4, 750), (64, 64, 4, 660)]
        for tile_m, tile_n, warps, rate in kernels:
            config = GemmConfig(tile_m, tile_n)
            run = partial(variants.run_sm80, config, warps)
            yield _tiled(problem, "mma", config, run, 2 * rate / problem.dtype.itemsize)
    if problem.suits_gemv[0]:
        yield _gemv(problem, "thin", variants.run_gemv)
    elif problem.suits_gemv[1]:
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
    (m, n, k), tile_n = problem.mnk, problem.b.gemv_tile_n
    ctas, itemsize = max(problem.batch * ceil_div(n, tile_n), 1), max(problem.b.dtype.itemsize, 2)
    cta_time = k * tile_n * itemsize / (30 if m == 1 else 13) * (4 / itemsize) ** 0.5
    # One CTA cannot keep enough loads in flight to use its SM's share of the bandwidth.
    waves = max(ctas / problem.device.sm_count, 2)
    return _Candidate(name, variant, ctas, COSTS.launch, cta_time * waves)


def _suits_tensor_cores(a: rt.ArrayView, b: rt.ArrayView, accumulator: DType, tf32: bool) -> bool:
    left, right = a.dtype, b.dtype
    # A K of 1 cannot be made the contiguous axis.
    if not a.size or not b.size or a.shape[-1] == 1:
        return False
    if accumulator.itemsize > max(left.itemsize, 4):
        return False
    if left in dtypes.FP8 and right in dtypes.FP8:
        return True
    return left == right and (left in dtypes.HALVES or left in (ox.i8, ox.u8, ox.f64) or tf32)
