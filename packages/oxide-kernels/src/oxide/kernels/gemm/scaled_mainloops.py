"""The mainloops for quantised operands.

The tensor cores multiply the codes themselves, one span of K at a time. Each span's sums are then
scaled and added in f32, so no scale is rounded, and any f32 is a valid scale.
"""

from collections.abc import Callable

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import FP8, DType
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.decoding import (
    CHUNK_K,
    QUAD,
    ROW_PITCH,
    decode,
    decode_interleaved,
    decoded_divisor,
)
from oxide.kernels.gemm.epilogues import SUBTILE_N, WARP_M
from oxide.kernels.gemm.loaders import CooperativeLoader
from oxide.kernels.gemm.loaders.scaled import ScaledConfig, ScaledStages
from oxide.kernels.gemm.schedulers import MmaAccumulator
from oxide.kernels.gemm.sm80 import Mma
from oxide.kernels.gemm.sm90_mainloops import Mainloop

RowScales = list[list[ox.f32]]
"""For each of some spans, those of a thread's rows."""
SpanScales = tuple[list[ox.f32], list[ox.f32] | None]
"""Those of a thread's rows in one span, and of its columns if B has any."""

_MMA_K = 16
_LARGE_SCALE, _SHRINK = ox.f32(2.0**80), ox.f32(2.0**-48)
"""A span's sum of products of codes is under 2**48."""


class _Turns:
    """Ping-pong: two consumers issue their wgmmas in turn, and each promotes during the other's."""

    def __init__(self, consumer: int) -> None:
        threads, self.is_first = 2 * ox.warpgroup.size, consumer == 0
        self.first = ox.NamedBarrier(threads)
        self.second = ox.NamedBarrier(threads)
        if not self.is_first:
            self.first.arrive()

    def take(self) -> None:
        if self.is_first:
            self.first.sync()
        else:
            self.second.sync()

    def give(self) -> None:
        if self.is_first:
            self.second.arrive()
        else:
            self.first.arrive()


class ScaledMainloop(Mainloop):
    """A's codes are decoded to registers, unless both operands are fp8, which wgmma can read."""

    has_spare_registers = False

    def __init__(
        self, loader: ScaledStages, pipeline: ox.Pipeline, config: ScaledConfig, consumer: int
    ) -> None:
        self.loader, self.pipeline, self.config, self.consumer = loader, pipeline, config, consumer
        self.acc = ox.Accumulator(config.n)
        self.origin = consumer * self.acc.rows, 0
        self.rows = _rows(self.origin[0] + ox.warpgroup.rank // ox.warp.size * WARP_M, WARP_M)
        # wgmma sums fp8 with too few bits, so that is promoted to f32 even with no scales.
        self.promotes = any(config.has_scales) or loader.b.dtype in FP8
        self.turns = None
        if loader.b.dtype in FP8 and (config.consumers, config.partials) == (2, 1):
            self.turns = _Turns(consumer)

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        acc, config = self.acc, self.config
        partials = [ox.Accumulator(config.n) for _ in range(config.partials * self.promotes)]
        last = partials[(config.spans - 1) % len(partials)] if partials else acc
        acc.update(lambda value, row, col: 0)
        for k in range(k_tiles):
            loaded: RowScales = []
            for part in ox.unroll(range(config.parts)):
                with self.pipeline.consume(sync=False) as stage:
                    scales, loaded = self._multiply(stage, partials or [acc], loaded)
                    # One thread releases the stage, so all must have read it. A turn shows that.
                    if self.turns is None:
                        ox.warpgroup.sync()
                    if part == 0:
                        overlap(k)
                    last.wait()
                if partials:
                    _promote(acc, last, scales)
        _finish(acc, self.loader)

    def _multiply(
        self, stage: int, partials: list[ox.Accumulator], loaded: RowScales
    ) -> tuple[SpanScales, RowScales]:
        """Issue a stage's wgmmas, and promote all its spans but the last, whose scales it gives.

        Each part of A is decoded while wgmma multiplies the one before it. Scales that have been
        `loaded` and not yet used are passed from stage to stage.
        """
        config, loader = self.config, self.loader
        a, b = loader.a_stages[stage].band(self.consumer, self.acc.rows), loader.b_stages[stage]
        step = config.span if b.dtype in FP8 else min(config.span, config.decoded_k)
        decoder = self._decoder(stage)
        scales: SpanScales = [], None
        for k in ox.unroll(range(0, config.tile_k, step)):
            if b.dtype not in FP8 and k % config.decoded_k == 0:
                decoded = decoder(k)
            span, within = divmod(k, config.span)
            partial, previous = (partials[(span - n) % len(partials)] for n in (0, 1))
            follows, earlier = self.promotes and span > 0 and within == 0, scales
            if follows and len(partials) == 1:
                previous.wait()
                _promote(self.acc, previous, earlier)
            if within == 0:
                loaded = loaded or loader.row_scales(stage, self.rows, span)
                scales, loaded = (loaded[0], loader.column_scales(stage, span)), loaded[1:]
            left = a if b.dtype in FP8 else decoded.columns(k % config.decoded_k, step)
            if self.turns is not None:
                self.turns.take()
            partial.multiply(left, b, within > 0 or not self.promotes, k=range(k, k + step))
            if self.turns is not None:
                self.turns.give()
            if follows and len(partials) > 1:
                previous.wait(pending=1)
                _promote(self.acc, previous, earlier)
            elif k and config.n < SUBTILE_N:
                partial.wait(pending=1)  # There are registers for only two fragments.
        return scales, loaded

    def _decoder(self, stage: int) -> Callable[[int], ox.Fragment]:
        """Gives the fragment at a K. Interleaved codes take few registers, and are read now."""
        codes, dtype, length = (
            self.loader.a_stages[stage],
            self.loader.b.dtype,
            self.config.decoded_k,
        )
        if self.config.interleaves:
            band = codes.band(self.consumer, self.acc.rows)
            raw = ox.Fragment.left(band, (0, 0), band.shape, ox.warpgroup)

        def decoded(k: int) -> ox.Fragment:
            if self.config.interleaves:
                pairs = decode_interleaved(raw.columns(k // 2, length // 2).to_words(), dtype)
            else:
                pairs = decode(codes, self.rows, range(k, k + length), dtype)
            return ox.Fragment.of_pairs(pairs, ox.warpgroup)

        return decoded


class ScaledWarpMma(Mma):
    """With `mma.sync`. Each warp has whole rows of the tile, so that no code is decoded twice."""

    acc: ox.WarpAccumulator

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        rows = config.m * ox.warp.size // ox.block.size
        self.acc = ox.WarpAccumulator((rows, config.n))
        self.origin = ox.warp.index_in_block() * rows, 0
        self.rows = _rows(self.origin[0], rows)

    def run(self, loader: CooperativeLoader[ox.Tiles], k_tiles: int, stages: int) -> None:
        assert isinstance(loader, ScaledStages)
        for k in range(k_tiles):
            loader.finish(k)
            ox.block.sync()
            loader.start(k + stages - 1)
            self._add_stage(loader, k % stages)
        _finish(self.acc, loader)

    def _add_stage(self, loader: ScaledStages, stage: int) -> None:
        config, a, b = loader.config, loader.a_stages[stage], loader.b_stages[stage]
        promotes, partial = any(config.has_scales), self.acc
        for k in ox.unroll(range(0, config.tile_k, _MMA_K)):
            span, within = divmod(k, config.span)
            if k % CHUNK_K == 0:
                decoded = ox.Fragment.of_pairs(decode(a, self.rows, range(k, k + CHUNK_K), b.dtype))
            if promotes and within == 0:
                partial = ox.WarpAccumulator(self.acc.shape)
            right = ox.Fragment.right(b, (k, 0), (_MMA_K, config.n))
            partial.multiply(decoded.columns(k % CHUNK_K, _MMA_K), right)
            if promotes and within + _MMA_K == config.span:
                (per_row,) = loader.row_scales(stage, self.rows, span)
                _promote(self.acc, partial, (per_row, loader.column_scales(stage, span)))


def _rows(first: int, count: int) -> list[int]:
    """This thread's rows, if its warp has `count` from `first`."""
    return [first + row + ox.warp.rank // QUAD for row in range(0, count, ROW_PITCH)]


def _promote(acc: MmaAccumulator, partial: MmaAccumulator, scales: SpanScales) -> None:
    """A sum times a huge scale of its row could overflow before its column's brought it back."""
    per_row, per_col = scales
    if per_col is None or not any(abs(scale) > _LARGE_SCALE for scale in per_row):
        acc.add_scaled(partial, per_row, per_col)
        return
    shrinks = [_SHRINK if abs(scale) > _LARGE_SCALE else ox.f32(1) for scale in per_row]
    is_warp = isinstance(acc, ox.WarpAccumulator)
    shrunk = ox.WarpAccumulator(acc.shape) if is_warp else ox.Accumulator(acc.shape[1])
    shrunk.add_scaled(partial, [a * b for a, b in zip(per_row, shrinks, strict=True)], per_col)
    acc.add_scaled(shrunk, [ox.f32(1) if each == 1 else 1 / _SHRINK for each in shrinks])


def _finish(acc: MmaAccumulator, loader: ScaledStages) -> None:
    if (divisor := decoded_divisor(loader.a.dtype, loader.b.dtype)) != 1:
        acc.update(lambda value, row, col: value * divisor)
