"""The variants of the sm90 kernel: which configs are listed, and how one is launched."""

import heapq
import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import sm90, split_k
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.epilogues import Epilogue
from oxide.kernels.gemm.loaders import LoaderFactory, ProducerLoader
from oxide.kernels.gemm.loaders.realigning import RealigningLoader
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import (
    SchedulerFactory,
    count_tiles,
    persistent_grid,
)
from oxide.kernels.gemm.sm90_mainloops import Mainloop
from oxide.kernels.gemm.store_paths import persistent_scheduler, store_path
from oxide.kernels.matmul.cost_model import CostModel, Shape
from oxide.kernels.matmul.problem import Estimate, Gemm, GemmVariant, Problem
from oxide.kernels.matmul.rate_model import tiled, with_split_k
from oxide.kernels.matmul.variants import run_transposed, tensor_core_operands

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
_MAX_RARE = 3
_MIN_SPEEDUP, _MIN_SAVING_NS = 1.03, 1000
"""A rare config or a split last wave must promise both, since it is another kernel to compile."""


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
        run = partial(run_sm90, self.config, self.splits)
        return partial(run_transposed, run) if self.shape.is_transposed else run


def estimates(problem: Problem) -> Iterator[Estimate]:
    for option in sm90_options(problem):
        yield Estimate(option.time, option.name, option.variant)
    if problem.dtype == ox.f64 and problem.suits_sm90:
        for config, rate in (GemmConfig(128, 128), 225.0), (GemmConfig(128, 64), 218.0):
            run = partial(run_sm90, config, 1)
            yield from with_split_k(problem, tiled(problem, "tma", config, run, rate))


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


def run_sm90(config: GemmConfig, splits: int, plan: Plan, gemm: Gemm) -> None:
    """With `splits` over 1, the tiles of the last wave are split so many ways along K."""
    a, b, orders = tensor_core_operands(plan, gemm, config.realigns)
    loader = partial(RealigningLoader if config.realigns else TmaLoader, orders)
    launch_sm90(config, splits, plan, gemm._replace(a=a, b=b), loader)


def launch_sm90(
    config: GemmConfig,
    splits: int,
    plan: Plan,
    gemm: Gemm,
    make_loader: LoaderFactory[ProducerLoader],
    mainloop: type[Mainloop] | None = None,
    epilogue_with_args: tuple[type[Epilogue], tuple[object, ...]] | None = None,
) -> None:
    """`run_sm90` for any loader, which gets the operands as they are."""
    (a, b, c), (epilogue, epilogue_args) = (
        gemm[:3],
        epilogue_with_args or _sm90_epilogue(config, gemm),
    )
    tiles, workspace = count_tiles(c, config.cluster_tile), None
    grid = persistent_grid(tiles * splits, config, plan.device.sm_count)
    scheduler: SchedulerFactory = persistent_scheduler(epilogue, b)
    if config.split_k > 1:
        scheduler = partial(split_k.ClusterSplitKScheduler, gemm.accumulator)
        grid = tiles * config.cluster_size
    elif splits > 1:
        if not epilogue.only_applies_op:
            raise ValueError(f"split-K through a workspace would bypass {epilogue.__name__}")
        workspace = split_k.last_wave_workspace(plan, c, config, splits, gemm.accumulator)
        scheduler = partial(split_k.LastWaveSplitKScheduler, workspace, epilogue.order)
    components = make_loader, scheduler, epilogue, epilogue_args
    launch = sm90.kernel_for(config).configure(grid)
    plan.launch(launch, a, b, c, config, *components, mainloop)
    if workspace is not None:
        split_k.reduce_last_wave(plan, workspace, c, gemm.op, config, epilogue.order)


def _sm90_epilogue(config: GemmConfig, gemm: Gemm) -> tuple[type[Epilogue], tuple[object, ...]]:
    return store_path(config, gemm.b, gemm.c, gemm.op, gemm.accumulator)
