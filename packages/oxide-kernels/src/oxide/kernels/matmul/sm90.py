"""The variants of the sm90 kernel: which configs are listed, and how one is launched."""

import heapq
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import last_wave, sm90, split_k
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.loaders import LoaderFactory, ProducerLoader
from oxide.kernels.gemm.loaders.realigning import RealigningLoader
from oxide.kernels.gemm.loaders.tma import ClippedTmaLoader
from oxide.kernels.gemm.schedulers import SchedulerFactory, count_tiles, persistent_grid
from oxide.kernels.gemm.sm90_mainloops import Mainloop
from oxide.kernels.gemm.store_paths import StorePath, persistent_scheduler, store_path
from oxide.kernels.matmul import sm90_configs
from oxide.kernels.matmul.cost_model import CostModel, Floats, Shape, is_loadable, shape_of
from oxide.kernels.matmul.problem import Estimate, Gemm, GemmVariant, Problem
from oxide.kernels.matmul.sm90_configs import (
    COMMON,
    Kind,
    narrow_configs,
    rare_configs,
    usual_configs,
)
from oxide.kernels.matmul.variants import run_transposed, tensor_core_operands

Time = TypeVar("Time", float, Floats)

_MAX_RARE = 3
_HANDICAP = 1.01, 200
"""A rare config or a split last wave is another kernel to compile. So it must be faster by this
factor, and then by so many nanoseconds."""
_HANDICAP_FOR_WEIGHTS = 1.08, 1500
"""For a rare config if K and N are round, since a program then tends to meet many values of M."""
_LAYER_HANDICAP = 1.02
"""Breaks a layer's near ties in favour of a common tile, which other calls have compiled."""
_TOO_SHORT_NS = 4500
"""No rare config saves enough of so short a time, so they are not even estimated."""


class Sm90Option(NamedTuple):
    """One way to run the sm90 kernel, and its estimated time."""

    time: float
    config: GemmConfig
    splits: int
    """Of the last wave."""
    shape: Shape

    @property
    def name(self) -> str:
        kind = "tma" if self.shape.itemsize == 8 else "wgmma"
        suffix = "-transposed" * self.shape.is_transposed + "-parts" * (self.splits > 1)
        return f"{kind}-{self.config.name}{suffix}"

    @property
    def variant(self) -> GemmVariant:
        run = partial(run_sm90, self.config, self.splits)
        return partial(run_transposed, run) if self.shape.is_transposed else run


FOR_LAYERS = frozenset(f"wgmma-{name}" for name in sm90_configs.FOR_LAYERS)


def estimates(problem: Problem) -> Iterator[Estimate]:
    return (Estimate(option.time, option.name, option.variant) for option in sm90_options(problem))


def sm90_options(problem: Problem) -> list[Sm90Option]:
    """The usual configs, each also with its best split last wave, and rare ones that beat them."""
    if not problem.suits_sm90:
        return []
    (m, n, _), sm_count = problem.mnk, problem.device.sm_count
    kind, realigns = _kind(problem.dtype), _realignable(problem)
    narrow = narrow_configs(kind, realigns) if n <= 128 else ()
    groups = [(False, usual_configs(kind, realigns) + narrow)]
    if m < n and m <= 128:
        groups.append((True, narrow_configs(kind, _realignable(problem.transposed))))
    listed = [
        option
        for is_transposed, configs in groups
        for option in _options(problem, is_transposed, _usual_model(configs, sm_count))
    ]
    options = {option.name: option for option in listed}

    def add(others: list[Sm90Option], handicap: tuple[float, float]) -> None:
        to_beat = min(option.time for option in options.values())
        for option in others:
            if _handicapped(option.time, handicap) < to_beat:
                options.setdefault(option.name, option)

    if problem.is_layer:
        add(_layer_options(problem), (0, 0))
    elif min(option.time for option in listed) > _TOO_SHORT_NS:
        is_round = problem.batch == 1 and all(length % 64 == 0 for length in problem.mnk[1:])
        if is_round and kind == "float":
            add(_layer_options(problem), _HANDICAP)
        add(rare_options(problem, _MAX_RARE), _HANDICAP_FOR_WEIGHTS if is_round else _HANDICAP)
    return [*options.values()]


def _layer_options(problem: Problem) -> list[Sm90Option]:
    model = _usual_model(tuple(sm90_configs.FOR_LAYERS.values()), problem.device.sm_count)
    options = _options(problem, False, model) + _options(problem, True, model)
    return [
        option._replace(time=option.time * (1 if option.config in COMMON else _LAYER_HANDICAP))
        for option in options
        if option.name in FOR_LAYERS
    ]


def rare_options(problem: Problem, count: int) -> list[Sm90Option]:
    """The fastest of all the configs."""
    options: list[Sm90Option] = []
    for is_transposed in False, True:
        names = _realignable(problem.transposed if is_transposed else problem)
        for realigns in dict.fromkeys(("", *names, names)):
            model = _rare_model(_kind(problem.dtype), realigns, problem.device.sm_count)
            options += _options(problem, is_transposed, model, count)
    return heapq.nsmallest(count, options, key=lambda option: option.time)


def _options(
    problem: Problem, is_transposed: bool, model: CostModel, most: int | None = None
) -> list[Sm90Option]:
    """Each config without and with split-K of the last wave, or only the `most` that are best."""
    shape, configs = shape_of(problem, is_transposed), model.configs
    times, splits = model.estimate(shape)
    times[1] = np.where(splits[1] > 1, _handicapped(times[1]), np.inf)
    best = np.argsort(times, axis=None, kind="stable")[:most].tolist()
    return [
        Sm90Option(float(times.flat[at]), configs[at % len(configs)], int(splits.flat[at]), shape)
        for at in best
        if times.flat[at] < np.inf
    ]


def _handicapped(time: Time, handicap: tuple[float, float] = _HANDICAP) -> Time:
    return time * handicap[0] + handicap[1]


_usual_model = cache(CostModel)


@cache
def _rare_model(kind: Kind, realigns: str, sm_count: int) -> CostModel:
    return CostModel(rare_configs(kind, realigns), sm_count)


def _kind(dtype: dtypes.DType) -> Kind:
    if dtype == ox.f64:
        return "f64"
    return "fp8" if dtype in dtypes.FP8 else "float" if dtypes.is_float(dtype) else "integer"


def _realignable(problem: Problem) -> str:
    """Which of "a" and "b" would be copied only for their alignment."""
    operands = zip("ab", (problem.a, problem.b), "CF", strict=True)
    return "".join(
        name
        for name, x, k_major in operands
        if not x.is_aligned and is_loadable(problem, x, k_major)
    )


def run_sm90(config: GemmConfig, splits: int, plan: Plan, gemm: Gemm) -> None:
    """With `splits` over 1, the tiles of the last wave are split so many ways along K."""
    a, b, orders = tensor_core_operands(plan, gemm, config.realigns)
    loader = partial(RealigningLoader if config.realigns else ClippedTmaLoader, orders)
    launch_sm90(config, splits, plan, gemm._replace(a=a, b=b), loader)


def launch_sm90(
    config: GemmConfig,
    splits: int,
    plan: Plan,
    gemm: Gemm,
    make_loader: LoaderFactory[ProducerLoader],
    mainloop: type[Mainloop] | None = None,
    epilogue_with_args: StorePath | None = None,
) -> None:
    """`run_sm90` for any loader, which gets the operands as they are."""
    a, b, c, op, accumulator, _ = gemm
    epilogue, epilogue_args = epilogue_with_args or store_path(config, b, c, op, accumulator)
    tiles, workspace = count_tiles(c, config.cluster_tile), None
    grid = persistent_grid(tiles * splits, config, plan.device.sm_count)
    scheduler: SchedulerFactory = persistent_scheduler(epilogue, b)
    if config.split_k > 1:
        scheduler = partial(split_k.ClusterSplitKScheduler, gemm.accumulator)
        grid = tiles * config.cluster_size
    elif splits > 1:
        if not epilogue.only_applies_op:
            raise ValueError(f"split-K through a workspace would bypass {epilogue.__name__}")
        workspace = last_wave.last_wave_workspace(plan, c, config, splits, gemm.accumulator)
        scheduler = partial(last_wave.LastWaveSplitKScheduler, workspace)
    components = make_loader, scheduler, epilogue, epilogue_args
    launch = sm90.kernel_for(config, mainloop is not None and mainloop.transforms).configure(grid)
    plan.launch(launch, a, b, c, config, *components, mainloop)
    if workspace is not None:
        last_wave.reduce_last_wave(plan, workspace, c, gemm.op, config, epilogue.order)
