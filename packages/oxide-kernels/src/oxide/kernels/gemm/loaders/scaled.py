"""The loaders of the tensor-core kernels for quantised operands: codes, and their scales.

A is codes, and B is f16, bf16 or fp8. Both have K contiguous, and either may have scales.
"""

from dataclasses import dataclass
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, FastDivmod, ceil_div, round_up
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig, Operands
from oxide.kernels.gemm.decoding import QUAD, interleave
from oxide.kernels.gemm.epilogues import SUBTILE_N
from oxide.kernels.gemm.layouts import tma_origin, wrapped
from oxide.kernels.gemm.loaders import CooperativeLoader, OperandLoader, ProducerLoader
from oxide.kernels.gemm.schedulers import WorkTile

SCALES_PER_VECTOR = VECTOR_BYTES // 4
_INTERLEAVING_WARPS = 2
_COPYING_THREADS = 2 * ox.warp.size
_LINES_IN_FLIGHT = 768
"""Enough to keep DRAM busy. More make the narrowest tiles slower, by up to a tenth."""


class Scales(NamedTuple):
    """An operand's scales, by line (a row of A or a column of B) and by block of K."""

    values: ox.Array
    block: FastDivmod

    def block_at(self, k: int) -> int:
        return self.block.divmod(k)[0]


@dataclass(frozen=True)
class ScaledConfig(GemmConfig):
    """A stage has `tile_k` of K. That is cut into spans, within which no scale changes."""

    tile_k: int = 128
    span: int = 128
    bits: tuple[int, int] = 8, 16
    """Of an element of A, and of B."""
    has_scales: tuple[bool, bool] = True, False
    whole_blocks: tuple[bool, bool] = False, False
    """A span is one block of A, and of B. That spares the producer a division."""
    by_line: bool = False
    """A's scales are loaded as `Quantized` stores them, with those of a line adjacent."""
    interleaves: bool = False
    """B is reordered along K, which makes int4 quicker to decode."""
    partials: int = 1
    """With two, one span's sums are scaled while wgmma computes the next."""
    resident: int = 1
    decoded_k: int = 64
    """So much of K is decoded at once."""

    warps: int = 0
    """If so many warps multiply by `mma.sync`, in place of wgmma."""

    @property
    def consumers(self) -> int:
        return self.warps * ox.warp.size // ox.warpgroup.size or super().consumers

    @property
    def may_copy_scales(self) -> bool:
        """Whether the producer has the time and the registers for `ScaleCopyingLoader`."""
        return self.n <= SUBTILE_N and self.consumers <= 2

    @property
    def spans(self) -> int:
        return self.tile_k // self.span

    @property
    def parts(self) -> int:
        """The stages of a K tile. TMA loads whole vectors of scales, which may cover several."""
        return ceil_div(SCALES_PER_VECTOR, self.spans) if self.by_line else 1

    @property
    def scale_lines(self) -> tuple[int, int]:
        """A stage's room for scales of A and of B. TMA writes to whole cache lines."""
        m, n = (round_up(each, LINE_BYTES // 4) for each in (self.m, self.n))
        return m * self.has_scales[0], n * self.has_scales[1]

    def scale_bytes(self, part: int) -> int:
        """Those that come with one of a K tile's stages. All of A's come with the first."""
        m, n = self.scale_lines
        return 4 * self.spans * (m * self.parts * (part == 0) + n)

    @property
    def stage_bytes(self) -> int:
        codes = (self.m * self.bits[0] + self.n * self.bits[1]) * self.tile_k // 8
        return codes + self.scale_bytes(0)

    @property
    def ctas_per_sm(self) -> int:
        return self.resident

    def stages(self, epilogue_bytes: int) -> int:
        most = super().stages(epilogue_bytes)
        return min(most, _LINES_IN_FLIGHT // self.m) if self.warps else most


def slice_length(c: ox.Array, k_tiles: int) -> int:
    """The operands are matrices. If C is a batch, each of its matrices is for one slice of K."""
    return k_tiles if c.ndim == 2 else ceil_div(k_tiles, max(len(c), 1))


def slice_start(work: WorkTile) -> int:
    """The first K tile of `work`."""
    return work.batch[0] * work.k_tiles if work.batch else work.k_first


class ScaledStages(OperandLoader[ox.Tiles]):
    """Beside the tiles, a stage has their lines' scales in each span."""

    def __init__(
        self, scales: tuple[Scales | None, Scales | None], operands: Operands, stages: int
    ) -> None:
        self.a, self.b, self.c, config = operands
        assert isinstance(config, ScaledConfig)
        self.config, self.scales, self.a_bytes = config, scales, config.tile_k * config.bits[0] // 8
        self.a_stages = ox.Tiles(stages, (config.m, self.a_bytes), self.a.dtype)
        # With lines of 64 bytes, the chunks that `read_interleaved` reads are in different banks.
        swizzle = ox.Swizzle(64) if config.interleaves and config.warps else None
        self.b_stages = ox.Tiles(stages, (config.tile_k, config.n), self.b.dtype, "F", swizzle)
        (m, n), spans = config.scale_lines, config.spans
        a_shape = (m, spans * config.parts) if config.by_line else (spans, m)
        self.scale_stages = (
            ox.shared((stages, *a_shape), ox.f32) if m else None,
            ox.shared((stages, spans, n), ox.f32) if n else None,
        )

    @property
    def k_tiles(self) -> int:
        length = self.config.tile_k * self.config.parts
        return slice_length(self.c, ceil_div(self.b.shape[0], length))

    def copy_scales(self, work: WorkTile, k_tile: int, stage: int, threads: int) -> None:
        """Start this thread's share of a stage's scales by `cp.async`, which takes any strides."""
        config = self.config
        line, span = divmod(ox.block.rank % threads, config.spans)
        sides = zip(
            self.scales, self.scale_stages, (work.m, work.n), config.whole_blocks, strict=True
        )
        for scales, stages, first, is_whole in ox.unroll(sides):
            if scales is None or stages is None:
                continue
            block = int(wrapped(k_tile) * config.spans + ox.u32(span))
            if not is_whole:
                block = int(wrapped(scales.block_at(block * config.span)))
            for skipped in ox.unroll(range(0, stages.shape[2], threads // config.spans)):
                if (at := skipped + line) < stages.shape[2]:
                    source = scales.values[min(first + at, len(scales.values) - 1)]
                    ox.cp_async.load_vector(stages[stage, span], at, source, block, 1)

    def row_scales(self, stage: int, rows: list[int], span: int) -> list[list[ox.f32]]:
        """The scales of those rows of A in a span, and `by_line` in the next three too."""
        scales = self.scale_stages[0]
        if scales is None:
            return [[ox.f32(1)] * len(rows)]
        if not self.config.by_line:
            return [[scales[stage, span, row] for row in rows]]
        lines = [ox.load_vector(scales[stage, row], span, SCALES_PER_VECTOR) for row in rows]
        return [[line[at] for line in lines] for at in range(SCALES_PER_VECTOR)]

    def column_scales(self, stage: int, span: int) -> list[ox.f32] | None:
        """Those of the columns of B for which this thread has accumulators."""
        scales, first = self.scale_stages[1], 2 * (ox.warp.rank % QUAD)
        if scales is None:
            return None
        starts = range(0, self.config.n, 2 * QUAD)
        return [s for at in starts for s in ox.load_vector(scales[stage, span], first + at, 2)]


class ScaledTmaLoader(ScaledStages, ProducerLoader):
    """One thread loads everything by TMA. The lines' scales of a block must be adjacent, unless
    the config is `by_line`."""

    threads = 1

    def __init__(
        self, scales: tuple[Scales | None, Scales | None], operands: Operands, stages: int
    ) -> None:
        super().__init__(scales, operands, stages)
        if ox.block.rank == ox.warp.size:
            ox.tma.prefetch_descriptor(self.a, self.a_stages[0])
            ox.tma.prefetch_descriptor(self.b, self.b_stages[0])

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        config, corner = self.config, (wrapped(work.m), wrapped(work.n))
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            for part in ox.unroll(range(config.parts)):
                at = wrapped(k_tile) * config.parts + part
                with pipeline.produce(self.expected_bytes(part)) as (stage, full):
                    self.load_b(stage, tma_origin(at * config.tile_k, corner[1]), full)
                    origin = tma_origin(corner[0], at * self.a_bytes)
                    ox.tma.load(self.a_stages[stage], self.a, origin, full)
                    self.load_scales(stage, part, corner, at, full)

    def expected_bytes(self, part: int) -> int:
        """Those that signal the pipeline, in one of a K tile's stages."""
        return self.a_stages[0].nbytes + self.b_stages[0].nbytes + self.config.scale_bytes(part)

    def load_b(self, stage: int, origin: tuple[ox.i32, ...], full: ox.MBarrier) -> None:
        ox.tma.load(self.b_stages[stage], self.b, origin, full)

    def load_scales(
        self, stage: int, part: int, corner: tuple[ox.u32, ox.u32], at: ox.u32, full: ox.MBarrier
    ) -> None:
        """Masking changes no coordinate, but shows the compiler that it is aligned."""
        config, aligned = self.config, ~ox.u32(SCALES_PER_VECTOR - 1)
        for side, (scales, stages) in ox.unroll(
            enumerate(zip(self.scales, self.scale_stages, strict=True))
        ):
            if scales is None or stages is None or (side == 0 and part > 0):
                continue
            if config.by_line and side == 0:
                origin = tma_origin(corner[0], at * config.spans & aligned)
                ox.tma.load(stages[stage], scales.values, origin, full)
                continue
            for span in ox.unroll(range(stages.shape[1])):
                block = at * config.spans + span
                if not config.whole_blocks[side]:
                    block = wrapped(scales.block_at(int(block * config.span)))
                origin = tma_origin(block, corner[side] & aligned)
                ox.tma.load(stages[stage, span], scales.values.T, origin, full)


class ScaleCopyingLoader(ScaledTmaLoader):
    """Two more warps copy the scales, for which TMA would need a kernel to rearrange them first."""

    threads = _COPYING_THREADS + 1

    def expected_bytes(self, part: int) -> int:
        return super().expected_bytes(part) - self.config.scale_bytes(part)

    def load_scales(self, *_: object) -> None:
        return

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        if ox.block.rank == _COPYING_THREADS:
            super().load(work, pipeline)
            return
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            with pipeline.produce() as (stage, _):
                self.copy_scales(work, k_tile, stage, _COPYING_THREADS)


class InterleavingLoader(ScaledTmaLoader):
    """B signals a barrier of its own. Two more warps wait there, and `interleave` it in place.

    B comes from L2, so that is mostly done by the time that A has come from DRAM.
    """

    threads = ox.warpgroup.size
    """With whole warps, `stmatrix` needs no participation check. The rest of them do not arrive."""
    extra_arrivals = _INTERLEAVING_WARPS * ox.warp.size + 1 - threads

    def __init__(
        self, scales: tuple[Scales | None, Scales | None], operands: Operands, stages: int
    ) -> None:
        super().__init__(scales, operands, stages)
        self.landed, self.phase = ox.MBarriers(stages), ox.u32(0)

    def expected_bytes(self, part: int) -> int:
        return super().expected_bytes(part) - self.b_stages[0].nbytes

    def load_b(self, stage: int, origin: tuple[ox.i32, ...], full: ox.MBarrier) -> None:
        self.landed[stage].arrive(expect_bytes=self.b_stages[0].nbytes)
        super().load_b(stage, origin, self.landed[stage])

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        if ox.warp.index_in_block() >= _INTERLEAVING_WARPS:
            if ox.block.rank == _INTERLEAVING_WARPS * ox.warp.size:
                super().load(work, pipeline)
            return
        for _ in range(work.k_tiles * self.config.parts):
            with pipeline.produce() as (stage, _):
                self.landed[stage].wait(self.phase)
                rows = self.config.tile_k // _INTERLEAVING_WARPS
                interleave(
                    self.b_stages[stage].band(ox.warp.index_in_block() % _INTERLEAVING_WARPS, rows)
                )
                ox.fence_async()
            self.phase ^= ox.u32(stage == len(self.b_stages) - 1)


class ScaledCpAsyncLoader(ScaledStages, CooperativeLoader[ox.Tiles]):
    """All threads copy, and commit one group for each K tile. The scales may have any strides."""

    def seek(self, work: WorkTile) -> None:
        self.work = work

    def start(self, k: int) -> None:
        config, work, stage = self.config, self.work, k % len(self.a_stages)
        k_tile = slice_start(work) + k
        ox.cp_async.load(self.a_stages[stage], self.a, (work.m, k_tile * self.a_bytes))
        ox.cp_async.load(self.b_stages[stage], self.b, (k_tile * config.tile_k, work.n))
        self.copy_scales(work, k_tile, stage, ox.block.size)
        ox.cp_async.commit()

    def finish(self, k: int) -> None:
        ox.cp_async.wait(pending=len(self.a_stages) - 2)
