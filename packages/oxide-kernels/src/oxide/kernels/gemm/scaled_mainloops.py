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
    read_interleaved,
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
                    acc.add_scaled(last, *scales)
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
                self.acc.add_scaled(previous, *earlier)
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
                self.acc.add_scaled(previous, *earlier)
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


class _WarpTile:
    """A warp's `mma.sync`s. It has whole rows of the tile, so that no code is decoded twice."""

    def __init__(self, config: GemmConfig, warp: int, warps: int) -> None:
        self.acc = ox.WarpAccumulator((config.m // warps, config.n))
        self.warp, self.origin = warp, (warp * self.acc.shape[0], 0)
        self.rows = _rows(self.origin[0], self.acc.shape[0])

    def add_stage(self, loader: ScaledStages, stage: int, loaded: RowScales) -> RowScales:
        """Scales that have been `loaded` and not yet used are passed from stage to stage."""
        config, a, b = loader.config, loader.a_stages[stage], loader.b_stages[stage]
        promotes, partial, step = any(config.has_scales), self.acc, min(config.span, CHUNK_K)
        if config.interleaves:
            band = a.band(self.warp, self.acc.shape[0])
            raw = ox.Fragment.left(band, (0, 0), band.shape)
        for k in ox.unroll(range(0, config.tile_k, step)):
            span, within = divmod(k, config.span)
            if config.interleaves:
                pairs = decode_interleaved(raw.columns(k // 2, step // 2).to_words(), b.dtype)
                left, right = ox.Fragment.of_pairs(pairs), read_interleaved(b, k)
            else:
                if k % CHUNK_K == 0:
                    pairs = decode(a, self.rows, range(k, k + CHUNK_K), b.dtype)
                left = ox.Fragment.of_pairs(pairs).columns(k % CHUNK_K, step)
                right = ox.Fragment.right(b, (k, 0), (step, config.n))
            if promotes and within == 0:
                partial = ox.WarpAccumulator(self.acc.shape)
            partial.multiply(left, right)
            if promotes and within + step == config.span:
                loaded = loaded or loader.row_scales(stage, self.rows, span)
                self.acc.add_scaled(partial, loaded[0], loader.column_scales(stage, span))
                loaded = loaded[1:]
        return loaded


class ScaledWarpMainloop(_WarpTile, Mainloop):  # type: ignore[misc]
    """For the narrowest tiles of the sm90 kernel. A wgmma has a least time, whatever its N."""

    has_spare_registers = False

    def __init__(
        self, loader: ScaledStages, pipeline: ox.Pipeline, config: ScaledConfig, consumer: int
    ) -> None:
        warps = ox.warpgroup.size // ox.warp.size
        super().__init__(
            config, consumer * warps + ox.warpgroup.rank // ox.warp.size, config.consumers * warps
        )
        self.loader, self.pipeline = loader, pipeline

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        self.acc.update(lambda value, row, col: 0)
        for k in range(k_tiles):
            loaded: RowScales = []
            for _ in ox.unroll(range(self.loader.config.parts)):
                with self.pipeline.consume() as stage:
                    loaded = self.add_stage(self.loader, stage, loaded)
            overlap(k)
        _finish(self.acc, self.loader)


class ScaledWarpMma(_WarpTile, Mma):
    """For the sm80 kernel."""

    acc: ox.WarpAccumulator

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        super().__init__(config, ox.warp.index_in_block(), ox.block.size // ox.warp.size)

    def run(self, loader: CooperativeLoader[ox.Tiles], k_tiles: int, stages: int) -> None:
        assert isinstance(loader, ScaledStages)
        for k in range(k_tiles):
            loader.finish(k)
            ox.block.sync()
            loader.start(k + stages - 1)
            self.add_stage(loader, k % stages, [])
        _finish(self.acc, loader)


def _rows(first: int, count: int) -> list[int]:
    """This thread's rows, if its warp has `count` from `first`."""
    return [first + row + ox.warp.rank // QUAD for row in range(0, count, ROW_PITCH)]


def _finish(acc: MmaAccumulator, loader: ScaledStages) -> None:
    if (divisor := decoded_divisor(loader.a.dtype, loader.b.dtype)) != 1:
        acc.update(lambda value, row, col: value * divisor)
