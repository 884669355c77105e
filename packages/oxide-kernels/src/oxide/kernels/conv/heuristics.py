"""Lists the variants that can compute a convolution, and ranks them by estimated time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.conv import bf16x3, direct_model, variants
from oxide.kernels.conv.implicit_gemm import BoxConfig, GatherConfig
from oxide.kernels.conv.packing import MAX_VECTOR, vector_for
from oxide.kernels.conv.problem import LAUNCH, Convolution, ConvVariant, Estimate, Problem
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, ceil_div, round_up
from oxide.kernels.dispatch.plan import ranked
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.layouts import nearest_order
from oxide.kernels.gemm.loaders.strided import SIMT_K, SIMT_VECTOR
from oxide.kernels.gemm.schedulers import tiles_per_matrix
from oxide.kernels.gemm.sm90_bf16x3 import TILE_K
from oxide.kernels.matmul.api import plan_matmul

SM90_TILES = [
    *((128, n, multicast) for n in (256, 128) for multicast in (1, 2)),
    *[(192, 128, 1), (256, 64, 1), (128, 64, 1), (64, 64, 1)],
]
"""M, N, and the CTAs that share B by multicast."""
_BOXES = (128, 64, 32, 16)
_SM80_TILES = [(128, 128), (128, 64), (64, 64)]
_HALF_TILE_K = 64
_MIN_GEMM_SIDE, _MIN_PIXELS = 32, 192
_Variants = dict[str, ConvVariant]
_Model = Callable[[Problem], Iterator[Estimate]]

# Times are in nanoseconds. The first four are for one K tile, and the first two come from matmuls
# on an H200.
_MMA = 1 / 48
"""For each accumulator."""
_TMA_LINE = 1.35
"""For each row of A or column of B that TMA brings to a CTA."""
_TMA_BOX = 15
"""For each TMA instruction."""
_GATHERED_LINE = 2.5
"""For each row or column that threads copy in 16-byte vectors."""
_SM90_TILE, _SM80_TILE = 200, 600
"""For each output tile."""
_CLUSTER_LAUNCH = 600

_SIMT_RATES = {(128, 64): 150, (64, 64): 125}
"""By tile: the multiply-adds of f32 that one SM does in a nanosecond."""
_SIMT_TILE = 3000


def rank_variants(device: rt.DeviceInfo, conv: Convolution) -> dict[str, ConvVariant]:
    """By name, with the one that should be fastest first."""
    x, w, y, window = conv
    models: list[_Model] = [_simt_estimates]
    if conv.is_narrow:
        models.append(direct_model.estimates)
        models += _tensor_core_models(device, x, w)
    layout = x.dtype.itemsize, window, bool(0 < abs(x.strides[3]) <= abs(x.strides[2]))

    def rank(sm_count: int, rows: int, cols: int, channels: int, *output: int) -> _Variants:
        chip = replace(device, sm_count=sm_count)
        problem = Problem(chip, *layout, (rows, cols), channels, output)
        timed = sorted((each for model in models for each in model(problem)), key=lambda e: e.time)
        return {name: variant for _, name, variant in timed}

    matmuls, own = (
        _matmul_variants(device, conv),
        ranked(rank, device.sm_count, *w.shape[1:], *y.shape),
    )
    # The matmul's FMAs take such matrices as well as these do, but not its tensor cores.
    prefers_own = matmuls and next(iter(own)).startswith("bf16x3") and _has_poor_matrices(conv)
    return own | matmuls if prefers_own else matmuls | own


def _has_poor_matrices(conv: Convolution) -> bool:
    """Whether f32 NCHW images are too small or unaligned for a GEMM's tiles, each by itself."""
    (images, rows, cols, channels), filters = conv.x.shape, conv.y.shape[3]
    if conv.x.dtype != ox.f32 or conv.x.spec.unit_axis == 3:
        return False
    is_gemm = images > 1 and channels >= _MIN_GEMM_SIDE and filters >= _MIN_GEMM_SIDE
    return is_gemm and (rows * cols < _MIN_PIXELS or rows * cols % 4 != 0)


def _tensor_core_models(
    device: rt.DeviceInfo, x: rt.ArrayView, w: rt.ArrayView
) -> Iterator[_Model]:
    # With less than a K tile, FMAs are almost exact.
    splits = x.dtype == ox.f32 and w[0].size >= TILE_K and x.size < TMA_MAX_LENGTH // 2
    if splits and device.has("wgmma"):
        yield bf16x3.estimates
    if device.has("async_copy") and x.dtype in dtypes.HALVES:
        vector = vector_for(x.shape[3])
        if math.prod(x.shape[:3]) * ceil_div(x.shape[3], vector) < TMA_MAX_LENGTH:
            yield partial(_sm80_estimates, vector)
        if device.has("wgmma") and vector == MAX_VECTOR:
            yield _sm90_estimates


def _matmul_variants(device: rt.DeviceInfo, conv: Convolution) -> dict[str, ConvVariant]:
    """For a 1x1 convolution whose images are matrices as they lie: the matmul's, in its order."""
    x, w, y, window = conv
    is_1x1 = w.shape[1:3] == window.stride == (1, 1) and window.padding == (0, 0)
    for is_nchw in (False, True) if is_1x1 and x.size and y.size else ():
        images = variants.as_matrices(x, is_nchw)
        if images is not None and (is_nchw or nearest_order(images) == "C"):
            listed = plan_matmul(device, variants.matmul_operands(images, w, is_nchw)).variants
            return {
                f"matmul-{name}": partial(variants.run_matmul, variant, is_nchw)
                for name, variant in listed.items()
            }
    return {}


def _simt_estimates(problem: Problem) -> Iterator[Estimate]:
    k = round_up(math.prod(problem.taps) * round_up(problem.channels, SIMT_VECTOR), SIMT_K)
    copy = 0 if problem.is_channels_last else problem.copy_time(problem.elements[1])
    # The larger tile has the registers only for 4-byte accumulators.
    rates = _SIMT_RATES if problem.itemsize <= 4 else {(64, 64): _SIMT_RATES[64, 64] / 2}
    for (m, n), rate in rates.items():
        config = GemmConfig(m, n)
        waves = ceil_div(tiles_per_matrix(problem.mn, (m, n)), problem.device.sm_count)
        time = LAUNCH + copy + problem.overlapped(waves * (_SIMT_TILE + k * m * n / rate))
        yield Estimate(time, f"tiled-{config.name}", partial(variants.run_simt, config))


def _packed_time(problem: Problem, time: float) -> float:
    """With the copies to and from the dense NHWC that the 16-bit tensor-core kernels need."""
    x, w, y = problem.elements
    pads_x, pads_y = problem.channels % vector_for(problem.channels), problem.mn[1] % MAX_VECTOR
    copied = [x, w] if pads_x or not problem.is_channels_last else []
    copied += [y] if pads_y or not problem.is_channels_last else []
    return LAUNCH + time + sum(map(problem.copy_time, copied))


def _sm90_estimates(problem: Problem) -> Iterator[Estimate]:
    k_tiles = math.prod(problem.taps) * ceil_div(problem.channels, _HALF_TILE_K)

    def time(config: BoxConfig) -> float:
        wave = problem.device.sm_count // config.multicast or 1
        waves = ceil_div(variants.count_box_tiles(config, problem.output), wave)
        loads = _TMA_LINE * (config.m + config.n / config.multicast)
        k_tile = _k_tile_time(config, loads) + _TMA_BOX * (config.m // config.box)
        return waves * (_SM90_TILE + k_tiles * k_tile) + _CLUSTER_LAUNCH * (config.multicast > 1)

    # A box has no stride of its own, so only boxes along the images can skip columns.
    for along_images in (True,) if problem.window.stride[1] != 1 else (True, False):
        for m, n, multicast in SM90_TILES:
            tile = partial(BoxConfig, m, n, multicast, along_images=along_images)
            config = min((tile(box=box) for box in _BOXES if m % box == 0), key=time)
            name = f"{'images' if along_images else 'columns'}-{config.name}"
            run = partial(variants.run_sm90, config)
            yield Estimate(_packed_time(problem, time(config)), name, run)


def _sm80_estimates(vector: int, problem: Problem) -> Iterator[Estimate]:
    k_tiles = ceil_div(math.prod(problem.taps) * round_up(problem.channels, vector), _HALF_TILE_K)
    for m, n in _SM80_TILES:
        config = GatherConfig(m, n, vector=vector)
        waves = ceil_div(tiles_per_matrix(problem.mn, (m, n)), problem.device.sm_count)
        k_tile = _k_tile_time(config, _GATHERED_LINE * (m * MAX_VECTOR / vector + n))
        time = _packed_time(problem, waves * (_SM80_TILE + k_tiles * k_tile))
        yield Estimate(time, f"gathered-{config.name}", partial(variants.run_sm80, config))


def _k_tile_time(config: GemmConfig, loads: float) -> float:
    """Loads cost power even while they are hidden, and each warpgroup reads all of B."""
    return max(config.m * config.n * _MMA, loads) + 0.2 * config.m + 0.1 * config.n + loads / 100
