"""Which variants can compute a quantised product, and how long each should take."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, ceil_div, count_subarrays
from oxide.kernels.dispatch.plan import ranked
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.decoding import CHUNK_K, code_bits
from oxide.kernels.gemm.loaders.scaled import ScaledConfig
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


class Kind(NamedTuple):
    """What decides which kernels can compute a product. Its sizes decide only which is fastest."""

    mma_dtype: DType | None
    """That in which tensor cores would take `x`, if they can."""
    span: int
    """No scale changes within so much of K."""
    bits: int
    """Of a code of the weights."""
    x_dtype: DType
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
        left,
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
    m, n = max(m, 1), max(n, 1)
    kernels = _sm90, _sm80, _simt
    timed = [each for kernel in kernels for each in kernel(device, kind, m, n, k)]
    return {name: variant for _, name, variant in sorted(timed, key=lambda each: each.time)}


def sm90_configs(kind: Kind) -> Iterator[tuple[ScaledConfig, bool]]:
    """Each config, and whether it is for the transposed product."""
    assert kind.mma_dtype is not None
    bits, is_fp8 = (kind.bits, 8 * kind.mma_dtype.itemsize), kind.mma_dtype in dtypes.FP8
    base = ScaledConfig(64, 64, span=kind.span, bits=bits, has_scales=kind.has_scales)
    base = replace(base, whole_blocks=kind.whole_blocks)
    narrow = replace(base, tile_k=256 if kind.bits == 4 else 128, partials=2)
    narrow = replace(narrow, by_line=kind.whole_blocks[0])
    for n in 16, 32:
        interleaves = kind.bits == 4 and kind.span >= CHUNK_K
        config = replace(narrow, n=n, interleaves=interleaves)
        for split in 1, 2, 3, 4, 6, 7:
            yield replace(config, m=256, split_k=split, decoded_k=64 if n == 16 else 32), True
            yield replace(config, m=128, split_k=split), True
            yield replace(config, m=64, split_k=split, resident=2), True
    for split in 1, 2, 3, 4:
        yield replace(narrow, m=128, n=64, split_k=split), True
        yield (
            replace(narrow, m=256, n=64, tile_k=128, split_k=split, partials=1, decoded_k=32),
            True,
        )
    if is_fp8:
        for split in 1, 2:
            yield (
                replace(
                    base,
                    m=128,
                    n=128,
                    split_k=split,
                    has_scales=kind.has_scales[::-1],
                    whole_blocks=kind.whole_blocks[::-1],
                ),
                False,
            )
        return
    for split in 1, 2, 3, 4:
        yield replace(base, m=128, n=128, split_k=split), True
    yield replace(base, m=128, n=96), True
    if not any(kind.has_scales):
        yield replace(base, m=128, n=256, tile_k=64, span=64), True
    if not kind.has_scales[1]:
        yield replace(base, m=128, n=176, decoded_k=32), True


def _sm90(device: rt.DeviceInfo, kind: Kind, m: int, n: int, k: int) -> Iterator[Estimate]:
    if kind.mma_dtype is None or not device.has("wgmma"):
        return
    for config, is_transposed in sm90_configs(kind):
        shape = (n, m, k) if is_transposed else (m, n, k)
        run = partial(run_sm90, config, 1, kind.mma_dtype if is_transposed else kind.w_dtype)
        variant = partial(run_transposed, run) if is_transposed else run
        yield Estimate(sm90_time(config, device.sm_count, *shape), f"wgmma-{config.name}", variant)


def sm90_time(config: ScaledConfig, sm_count: int, m: int, n: int, k: int) -> float:
    clusters = ceil_div(m, config.m) * ceil_div(n, config.n)
    waves = ceil_div(clusters, config.resident_clusters(sm_count))
    return waves * (
        k / config.split_k * config.m * (config.n + 30) / 3500 + 2000 * config.split_k**0.5
    )


def _sm80(device: rt.DeviceInfo, kind: Kind, m: int, n: int, k: int) -> Iterator[Estimate]:
    if kind.mma_dtype is None:
        return
    dtype = np.dtype(ox.f16) if kind.mma_dtype in dtypes.FP8 else kind.mma_dtype
    for tile_n, rate in (16, 400), (64, 900):
        config = ScaledConfig(
            128, tile_n, span=kind.span, bits=(kind.bits, 16), has_scales=kind.has_scales
        )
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
