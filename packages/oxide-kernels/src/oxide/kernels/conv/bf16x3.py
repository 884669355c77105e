"""The variants that convolve f32 on Hopper's tensor cores, by the GEMM core's split into bf16s.

That kernel is bound by the instructions that it issues, so a loader's own add to its time. TMA's
boxes take none, but may waste rows and channels. Gathering wastes neither, and by elements it needs
no copy of the images.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import oxide.runtime as rt
from oxide.kernels.conv import packing, variants
from oxide.kernels.conv.implicit_gemm import BoxConfig, BoxLoader, GatherConfig, GatherIndex
from oxide.kernels.conv.packing import MAX_VECTOR
from oxide.kernels.conv.pixels import vector_width
from oxide.kernels.conv.problem import LAUNCH, Convolution, Estimate, Problem
from oxide.kernels.conv.sm90 import (
    ElementEpilogue,
    PairEpilogue,
    RowMajorSplitKScheduler,
    WarpGatherLoader,
)
from oxide.kernels.dispatch.indexing import FastDivmod, FastUnravel, ceil_div, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import sm90
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.loaders import LoaderFactory, ProducerLoader
from oxide.kernels.gemm.schedulers import (
    RowMajorScheduler,
    SchedulerFactory,
    persistent_grid,
    tiles_per_matrix,
)
from oxide.kernels.gemm.sm90_bf16x3 import (
    K_TILE_NS,
    TILE_K,
    TILE_M,
    Bf16x3Config,
    Bf16x3Mainloop,
    SplittingLoader,
)

_BOX, _VECTOR = 8, 4
_MAX_SPLIT_WAVES = 4


# In nanoseconds, on an H200.
_GATHER = {_VECTOR: 170, 1: 620}
"""What gathering vectors of so many channels adds to each K tile."""
_FILL, _SPLIT_K = 2500, 2000
_STORE = 0.16
"""For each element of a tile."""


@dataclass(frozen=True)
class _BoxConfig(Bf16x3Config, BoxConfig):
    pass


@dataclass(frozen=True)
class _GatherConfig(Bf16x3Config, GatherConfig):
    pass


def estimates(problem: Problem) -> Iterator[Estimate]:
    (x, w, y), taps, channels = problem.elements, math.prod(problem.taps), problem.channels
    is_packed = problem.is_channels_last and channels % _VECTOR == 0
    packs = 0 if is_packed else problem.copy_time(x) + problem.copy_time(w)
    aligns = problem.copy_time(w) if taps * channels % _VECTOR else 0

    def time(config: GemmConfig, tiles: int, k_tiles: int, k_tile: float, copies: float) -> float:
        waves = ceil_div(tiles, config.resident_clusters(problem.device.sm_count))
        tile = _STORE * TILE_M * config.stored_n + ceil_div(k_tiles, config.split_k) * k_tile
        tile += _SPLIT_K * (config.split_k > 1)
        total = LAUNCH + _FILL + copies + problem.overlapped(waves * tile)
        # The CPU device's model of the tensor cores is far slower than its FMAs.
        return total if problem.device.is_gpu else math.inf

    # The scratch is at most twice the operands, and a box has no stride of its own.
    packed = (x + w) * round_up(channels, _VECTOR) / channels
    has_room = packed + problem.mn[0] * round_up(problem.mn[1], MAX_VECTOR) <= 2 * (x + w)
    suits = {True: problem.is_channels_last or has_room, False: problem.window.stride[1] == 1}
    boxes = [
        along_images for along_images in suits if suits[along_images] and 2 * channels > TILE_K
    ]
    for n, k_tile in K_TILE_NS.items():
        for along_images in boxes:
            boxed = _BoxConfig(TILE_M, n, along_images=along_images, box=_BOX)
            tiles = variants.count_box_tiles(boxed, problem.output)
            # Boxes along the images would scatter an NCHW result, so that goes through a copy.
            packs_y = along_images and not problem.is_channels_last
            copies = packs + packs_y * problem.copy_time(y)
            total = time(boxed, tiles, taps * ceil_div(channels, TILE_K), k_tile, copies)
            name = f"bf16x3-{'images' if along_images else 'columns'}-{boxed.name}"
            yield Estimate(total, name, partial(run_boxes, boxed, packs_y))
        gathers = [] if is_packed else [("elements", 1, aligns)]
        gathers += [("vectors", _VECTOR, packs)] * (2 * channels > _VECTOR)
        tiles = tiles_per_matrix(problem.mn, (TILE_M, n))
        for name, vector, copies in gathers:
            k_tiles = ceil_div(taps * round_up(channels, vector), TILE_K)
            for splits in (1, 2, 4, 8):
                fits = tiles * splits <= _MAX_SPLIT_WAVES * problem.device.sm_count
                if splits == 1 or (fits and k_tiles > splits):
                    config = _GatherConfig(TILE_M, n, split_k=splits, vector=vector)
                    total = time(config, tiles, k_tiles, k_tile + _GATHER[vector], copies)
                    run = partial(run_gather, config)
                    yield Estimate(total, f"bf16x3-{name}-{config.name}", run)


def run_boxes(config: BoxConfig, packs_y: bool, plan: Plan, conv: Convolution) -> None:
    x = packing.packed_images(plan, conv.x, _VECTOR).transpose(*config.box_last(0, 1, 2), 3)
    w = packing.packed_filters(plan, conv.w, _VECTOR).transpose(1, 2, 3, 0)
    boxes = FastUnravel.of(config.boxes(conv.y.shape))
    loader = partial(BoxLoader, conv.window, boxes)
    tiles = variants.count_box_tiles(config, conv.y.shape)
    with packing.packed_output(plan, conv.y) if packs_y else nullcontext(conv.y) as y:
        _launch(plan, x, w, y[..., : conv.y.shape[3]], config, loader, tiles, boxes)


def run_gather(config: GatherConfig, plan: Plan, conv: Convolution) -> None:
    x, w, y, window = conv
    is_nchw = config.vector == 1 and packing.is_dense(x.transpose(0, 3, 1, 2))
    if not is_nchw and (config.vector > 1 or not packing.is_dense(x)):
        x = packing.packed_images(plan, x, config.vector)
    axes = (0, 3, 1, 2) if is_nchw else (0, 1, 2, 3)
    w = packing.packed_filters(plan, w.transpose(axes), config.vector)
    taps = *w.shape[1:3], w.shape[3] // config.vector
    index = GatherIndex.of(x, taps, y.shape, window, config.vector)
    loader = partial(WarpGatherLoader, index, "F" if is_nchw else "C")
    a, b = x.transpose(axes).reshape(-1), w.reshape(w.shape[0], -1).T
    _launch(
        plan, a, b, y, config, loader, tiles_per_matrix(conv.mn, config.cluster_tile), index.pixels
    )


def _launch(
    plan: Plan,
    a: rt.ArrayView,
    b: rt.ArrayView,
    y: rt.ArrayView,
    config: GemmConfig,
    loader: LoaderFactory[ProducerLoader],
    tiles: int,
    pixels: FastUnravel,
) -> None:
    tiles_n = FastDivmod.of(ceil_div(y.shape[3], config.n))
    scheduler: SchedulerFactory = partial(RowMajorScheduler, tiles_n, tiles)
    grid = persistent_grid(tiles, config, plan.device.sm_count)
    if config.split_k > 1:
        scheduler, grid = partial(RowMajorSplitKScheduler, tiles_n), tiles * config.split_k
    epilogue = PairEpilogue if vector_width(y, 2) > 1 else ElementEpilogue
    components = partial(SplittingLoader, loader), scheduler, epilogue, (pixels,)
    launch = sm90.kernel_for(config, True).configure(grid)
    plan.launch(launch, a, b, y, config, *components, Bf16x3Mainloop)
