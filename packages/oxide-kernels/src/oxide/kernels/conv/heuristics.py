"""Lists the variants that can compute a convolution, and ranks them by estimated time."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.conv import variants
from oxide.kernels.conv.implicit_gemm import BoxConfig, GatherConfig
from oxide.kernels.conv.variants import MAX_VECTOR, Convolution, ConvVariant, vector_for
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, ceil_div, round_up
from oxide.kernels.dispatch.plan import ranked
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.layouts import nearest_order
from oxide.kernels.gemm.schedulers import tiles_per_matrix
from oxide.kernels.matmul.api import plan_matmul

SM90_TILES = [
    *((128, n, multicast) for n in (256, 128) for multicast in (1, 2)),
    *[(192, 128, 1), (256, 64, 1), (128, 64, 1), (64, 64, 1)],
]
"""M, N, and the CTAs that share B by multicast."""
_BOXES = (128, 64, 32, 16)
_SM80_TILES = [(128, 128), (128, 64), (64, 64)]
_TILE_K = 64

# Times are in nanoseconds, and only their order matters. The first four are for one K tile, and the
# first two come from matmuls on an H200.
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

_Timed = tuple[float, str, ConvVariant]


class _Sizes(NamedTuple):
    """What the estimates depend on."""

    sm_count: int
    taps: int
    channels: int
    output: tuple[int, ...]


def rank_variants(device: rt.DeviceInfo, conv: Convolution) -> dict[str, ConvVariant]:
    """By name, with the one that should be fastest first."""
    found = _matmul_variants(device, conv)
    if _suits_tensor_cores(device, conv):
        _, rows, cols, channels = conv.w.shape
        vector, skips_columns = vector_for(channels), conv.window.stride[1] != 1
        has_sm90 = device.has("wgmma") and vector == MAX_VECTOR

        def rank(sm_count: int, taps: int, channels: int, *output: int) -> dict[str, ConvVariant]:
            sizes = _Sizes(sm_count, taps, channels, output)
            timed = [*(_sm90_variants(sizes, skips_columns) if has_sm90 else ())]
            timed += _sm80_variants(sizes, vector)
            return {name: variant for _, name, variant in sorted(timed, key=lambda each: each[0])}

        found |= ranked(rank, device.sm_count, rows * cols, channels, *conv.y.shape)
    return found | {"tiled": variants.run_simt}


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


def _suits_tensor_cores(device: rt.DeviceInfo, conv: Convolution) -> bool:
    x, w, y, window = conv
    if not (device.has("async_copy") and x.dtype in dtypes.HALVES and x.size and y.size):
        return False
    vectors = math.prod(x.shape[:3]) * ceil_div(x.shape[3], vector_for(x.shape[3]))
    padded = (x.shape[1 + axis] + 2 * window.padding[axis] + 1 for axis in (0, 1))
    return all(n < TMA_MAX_LENGTH for n in (vectors, x.shape[3], w.size, *conv.mn, *padded))


def _sm90_variants(sizes: _Sizes, skips_columns: bool) -> Iterator[_Timed]:
    k_tiles = sizes.taps * ceil_div(sizes.channels, _TILE_K)

    def time(config: BoxConfig) -> float:
        wave = sizes.sm_count // config.multicast or 1
        waves = ceil_div(variants.count_box_tiles(config, sizes.output), wave)
        loads = _TMA_LINE * (config.m + config.n / config.multicast)
        k_tile = _k_tile_time(config, loads) + _TMA_BOX * (config.m // config.box)
        return waves * (_SM90_TILE + k_tiles * k_tile) + _CLUSTER_LAUNCH * (config.multicast > 1)

    # A box has no stride of its own, so only boxes along the images can skip columns.
    for along_images in (True,) if skips_columns else (True, False):
        for m, n, multicast in SM90_TILES:
            tile = partial(BoxConfig, m, n, multicast, along_images=along_images)
            config = min((tile(box=box) for box in _BOXES if m % box == 0), key=time)
            name = f"{'images' if along_images else 'columns'}-{config.name}"
            yield time(config), name, partial(variants.run_sm90, config)


def _sm80_variants(sizes: _Sizes, vector: int) -> Iterator[_Timed]:
    k_tiles = ceil_div(sizes.taps * round_up(sizes.channels, vector), _TILE_K)
    mn = math.prod(sizes.output[:3]), sizes.output[3]
    for m, n in _SM80_TILES:
        config = GatherConfig(m, n, vector=vector)
        waves = ceil_div(tiles_per_matrix(mn, (m, n)), sizes.sm_count)
        k_tile = _k_tile_time(config, _GATHERED_LINE * (m * MAX_VECTOR / vector + n))
        time = waves * (_SM80_TILE + k_tiles * k_tile)
        yield time, f"gathered-{config.name}", partial(variants.run_sm80, config)


def _k_tile_time(config: GemmConfig, loads: float) -> float:
    """Loads cost power even while they are hidden, and each warpgroup reads all of B."""
    return max(config.m * config.n * _MMA, loads) + 0.2 * config.m + 0.1 * config.n + loads / 100
