"""Which variants can compute a quantised product, and how long each should take."""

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
from oxide.kernels.gemm.decoding import CHUNK_K, code_bits
from oxide.kernels.gemm.loaders.scaled import ScaledConfig
from oxide.kernels.matmul.quantized_model import sm90_time
from oxide.kernels.matmul.quantized_variants import (
    Factor,
    ProductVariant,
    run_simt,
    run_sm80,
    run_sm90,
    run_transposed,
)

_MAX_SPAN, _MMA_K_BYTES, _MIN_K = 128, 32, 16
_MIN_K_SLICE = 256
_SM90_TILES = {
    (256, 8): (1, 2, 4),
    (128, 8): (1, 2),
    (64, 8): (2, 4),
    (256, 16): (1, 2, 4),
    (128, 16): (1, 2),
    (64, 16): (2, 4),
    (256, 32): (1, 2),
    (128, 32): (1, 2),
    (64, 32): (1, 2, 4),
    (128, 64): (1, 2, 3),
    (64, 64): (2, 4),
    (128, 96): (1,),
    (128, 128): (1, 2, 3),
    (128, 176): (1,),
}
"""The sizes of cluster among which each tile may split K."""
_SM80_TILES = {(128, 8): 250, (128, 16): 400, (128, 64): 900}
"""The multiply-adds that an SM does in a nanosecond with each."""


class Kind(NamedTuple):
    """What decides which kernels can compute a product. Its sizes decide only which is fastest."""

    mma_dtype: DType | None
    """That in which tensor cores would take `x`, if they can."""
    span: int
    """No scale changes within so much of K."""
    bits: int
    """Of a code of the weights."""
    has_scales: tuple[bool, bool]
    """Whether those of the weights, and of `x`, change along K."""
    whole_blocks: tuple[bool, bool]
    """Whether a span is one block of the weights, and of `x`."""
    w_dtype: DType
    accumulator: DType


class Estimate(NamedTuple):
    time: float
    name: str
    variant: ProductVariant


def rank_variants(
    device: rt.DeviceInfo, x: Factor, w: Factor, k: int, result: DType, accumulator: DType
) -> dict[str, ProductVariant]:
    """By name, with the one that should be fastest first."""
    m, n = count_subarrays(x.values, -1), w.values.shape[0]
    span = math.gcd(_MAX_SPAN, *(f.block for f in (x, w) if f.block is not None))
    left, right = x.values.dtype, w.values.dtype
    dtype: DType | None = left if left in dtypes.HALVES else None
    if x.scales is not None or left in dtypes.FP8:
        # wgmma sums fp8 with only about bf16's precision. Every code is exact in f16.
        keeps_fp8 = result in dtypes.BF16_AND_FP8 and device.has("wgmma") and span >= _MMA_K_BYTES
        dtype = (
            left if keeps_fp8 and left in dtypes.FP8 and right in dtypes.FP8 else np.dtype(ox.f16)
        )
    fits = _MIN_K <= k < TMA_MAX_LENGTH // 2 and m < TMA_MAX_LENGTH and n < TMA_MAX_LENGTH
    if not fits or span < _MIN_K or not device.has("async_copy"):
        dtype = None
    has_scales = w.block is not None, x.block is not None
    kind = Kind(
        dtype,
        span,
        code_bits(right),
        has_scales,
        (w.block == span, x.block == span),
        right,
        accumulator,
    )

    def rank(sm_count: int, *mnk: int) -> dict[str, ProductVariant]:
        return _ranked(replace(device, sm_count=sm_count), kind, *mnk)

    return ranked(rank, device.sm_count, m, n, k)


@lru_cache(1024)
def _ranked(device: rt.DeviceInfo, kind: Kind, m: int, n: int, k: int) -> dict[str, ProductVariant]:
    """Each kernel is faster than the next, so times are compared only among its own variants."""
    return {
        name: variant
        for kernel in (_sm90, _sm80, _simt)
        for _, name, variant in sorted(
            kernel(device, kind, max(m, 1), max(n, 1), k), key=lambda each: each.time
        )
    }


def _config(kind: Kind, m: int, n: int, b_bits: int, is_narrow: bool) -> ScaledConfig:
    """For the transposed product. A narrow tile is bound by DRAM, so it loads whole cache lines."""
    return ScaledConfig(
        m,
        n,
        tile_k=8 * LINE_BYTES // kind.bits if is_narrow else _MAX_SPAN,
        span=kind.span,
        bits=(kind.bits, b_bits),
        has_scales=kind.has_scales,
        whole_blocks=kind.whole_blocks,
        interleaves=n <= 16 and kind.bits == 4 and kind.span >= CHUNK_K,
    )


@cache
def sm90_configs(kind: Kind) -> list[tuple[ScaledConfig, bool]]:
    """Each config, and whether it is for the transposed product."""
    assert kind.mma_dtype is not None
    is_fp8, x_scales = kind.mma_dtype in dtypes.FP8, kind.has_scales[1]
    found = []
    for (m, n), splits in _SM90_TILES.items():
        # These have no registers to spare for the scales of their columns.
        is_full = (m, n) in ((256, 32), (128, 176))
        if (is_full and (x_scales or is_fp8)) or (is_fp8 and n == 8):
            continue
        is_narrow, is_transposed = n < 64 or (m, n) == (128, 64), not is_fp8 or n < 128
        warps = max(m // 32, 4) if n == 8 else 0
        config = replace(
            _config(kind, m, n, 8 * kind.mma_dtype.itemsize, is_narrow),
            by_line=kind.whole_blocks[0] and is_transposed and n <= 128,
            partials=1 + is_narrow,
            resident=2 if m == 64 else 1,
            decoded_k=CHUNK_K * (1 if is_full else 2),
            warps=warps,
        )
        if not is_transposed:
            has_scales, whole_blocks = kind.has_scales[::-1], kind.whole_blocks[::-1]
            config = replace(config, has_scales=has_scales, whole_blocks=whole_blocks)
        found += [(replace(config, split_k=split), is_transposed) for split in splits]
    return found


def _sm90(device: rt.DeviceInfo, kind: Kind, m: int, n: int, k: int) -> Iterator[Estimate]:
    if kind.mma_dtype is None or not device.has("wgmma"):
        return
    for config, is_transposed in sm90_configs(kind):
        time = sm90_time(config, device.sm_count, *((n, m) if is_transposed else (m, n)), k)
        run = partial(run_sm90, config, kind.mma_dtype if is_transposed else kind.w_dtype)
        name = f"{'tma' if config.warps else 'wgmma'}-{config.name}"
        yield Estimate(time, name, partial(run_transposed, run) if is_transposed else run)


def _sm80(device: rt.DeviceInfo, kind: Kind, m: int, n: int, k: int) -> Iterator[Estimate]:
    if kind.mma_dtype is None:
        return
    dtype = np.dtype(ox.f16) if kind.mma_dtype in dtypes.FP8 else kind.mma_dtype
    for (tile_m, tile_n), rate in _SM80_TILES.items():
        config = replace(_config(kind, tile_m, tile_n, 16, tile_n <= 16), warps=4)
        stages = min(max(device.max_shared_bytes // 2 // config.stage_bytes, 2), 4)
        for time, suffix, splits in _sliced(device, config, rate, n, m, k):
            run = partial(run_transposed, partial(run_sm80, config, stages, splits, dtype))
            yield Estimate(time, f"mma-{config.name}{suffix}", run)


def _simt(device: rt.DeviceInfo, kind: Kind, m: int, n: int, k: int) -> Iterator[Estimate]:
    for side, rate in ((128, 120), (64, 70)) if kind.accumulator == ox.f32 else ((64, 50),):
        config = GemmConfig(side, side)
        for time, suffix, splits in _sliced(device, config, rate, m, n, k):
            yield Estimate(time, f"tiled-{config.name}{suffix}", partial(run_simt, config, splits))


def _sliced(
    device: rt.DeviceInfo, config: GemmConfig, rate: float, m: int, n: int, k: int
) -> Iterator[tuple[float, str, int]]:
    """The time without split-K, and with it if SMs would be idle, each of which holds two CTAs.

    `rate` is the multiply-adds that one SM does in a nanosecond.
    """
    tiles = ceil_div(m, config.m) * ceil_div(n, config.n)
    most = max(min(2 * device.sm_count // tiles, k // _MIN_K_SLICE), 1)
    for splits in sorted({1, most}):
        ctas = max(ceil_div(tiles * splits, device.sm_count), 1.5)
        time = 5000 + 4000 * (splits > 1) + ctas * k / splits * config.m * config.n / rate
        yield time, "-parts" * (splits > 1), splits
