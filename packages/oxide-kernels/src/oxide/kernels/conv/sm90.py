"""The components with which the sm90 GEMM convolves f32 arrays where they lie."""

import oxide.lang as ox
from oxide.kernels.conv.implicit_gemm import BoxConfig, GatherConfig, GatherIndex, Place, as_i64
from oxide.kernels.conv.pixels import store_pixels
from oxide.kernels.dispatch.indexing import FastDivmod, FastUnravel, ceil_div
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext
from oxide.kernels.gemm.layouts import Order, tma_origin, wrapped
from oxide.kernels.gemm.loaders import ProducerLoader, SwizzledStages
from oxide.kernels.gemm.schedulers import Batch, RowMajorScheduler, WorkTile
from oxide.kernels.gemm.split_k import ClusterSplitKScheduler

_BATCH = 8
"""A copy cannot overlap a later read of the table, so that many sources are found at once."""


class WarpGatherLoader(SwizzledStages, ProducerLoader):
    """Each warp of the producer gathers 32 rows of A from the flat images, and TMA loads B.

    Lanes go along what is contiguous: the rows of A for NCHW images, and K for NHWC. Each keeps its
    own `Place`, and reads those along the other axis from a table that its warp has filled.
    """

    config: GatherConfig
    threads, extra_arrivals = ox.warpgroup.size, 1

    def __init__(self, index: GatherIndex, order: Order, operands: Operands, stages: int) -> None:
        super().__init__((order, "F"), operands, stages)
        self.index, self.is_nchw = index, order == "F"
        assert (self.config.m, self.tile_k) == (self.threads, ox.warp.size)
        self.tables = ox.shared((self.threads // ox.warp.size, ox.warp.size, 4), ox.u32)

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.ndim == 1

    @property
    def k_tiles(self) -> int:
        return ceil_div(len(self.b), self.tile_k)

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        index, vector, lane = self.index, self.config.vector, ox.warp.rank
        # The broadcast shows ptxas that this is warp-uniform, so it uses uniform registers.
        warp = int(ox.warp.broadcast(ox.u32(ox.warp.index_in_block()), 0) % len(self.tables))
        table, lanes = self.tables[warp], self.tile_k // vector

        def share(place: Place) -> None:
            ox.warp.sync()
            ox.store_vector(table[lane], 0, (*place, ox.u32(0)))
            ox.warp.sync()

        origin = index.origin(as_i64(work.m) + warp * ox.warp.size + lane)
        if not self.is_nchw:
            share(origin)
        for k in map(wrapped, range(work.k_first, work.k_first + work.k_tiles)):
            offset = index.offset(int(k * lanes + wrapped(lane % lanes)), self.is_nchw)
            if self.is_nchw:
                share(offset)
            with pipeline.produce() as (stage, barrier):
                if ox.block.rank == 0:
                    barrier.arrive(self.b_stages[stage].nbytes)
                    corner = tma_origin(k * self.tile_k, wrapped(work.n))
                    ox.tma.load(self.b_stages[stage], self.b, corner, barrier)
                tile = self.a_stages[stage].band(warp, ox.warp.size)
                self._gather(tile, origin if self.is_nchw else offset, table)

    def _gather(self, tile: ox.Tile, mine: Place, table: ox.Array) -> None:
        vector, lane = self.config.vector, ox.warp.rank
        down, across = divmod(lane, self.tile_k // vector)
        for first in ox.unroll(range(0, len(table), _BATCH * vector)):
            others = [first + i * vector + down for i in range(_BATCH)]
            sources = [self.index.source(mine, ox.load_vector(table[i], 0, 4)[:3]) for i in others]
            for other, source in ox.unroll(zip(others, sources, strict=True)):
                at = (lane, other) if self.is_nchw else (other, across * vector)
                ox.cp_async.gather(tile, at, self.a, source, vector)


class RowMajorSplitKScheduler(ClusterSplitKScheduler):
    """Its tiles are in the order of a `RowMajorScheduler`, so C need not be a matrix."""

    def __init__(self, tiles_n: FastDivmod, operands: Operands, k_tiles: int) -> None:
        super().__init__(operands.c.dtype, operands, k_tiles)
        self.raster = RowMajorScheduler(tiles_n, None, operands, k_tiles)

    def work_at(self, position: int, k_first: int, k_tiles: int, slot: int = -1) -> WorkTile:
        return WorkTile((), *self.raster.locate(position), k_first, k_tiles, slot)


class ElementEpilogue(Epilogue):
    """Each thread stores its two pixels straight from its registers, to any strides."""

    width = 1

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator, pixels: FastUnravel) -> None:
        assert isinstance(context.config, BoxConfig | GatherConfig)
        self.y, self.config, self.acc, self.pixels = context.c, context.config, acc, pixels

    def store(self, batch: Batch, m: int, n: int) -> None:
        # A thread has a pair in each of its two rows in turn.
        elements = [*self.acc]
        rows = [[e for i, e in enumerate(elements) if i // 2 % 2 == row] for row in (0, 1)]
        pixels = [self.config.pixel(self.pixels, as_i64(m) + row[0][0]) for row in rows]
        first = int(wrapped(n) // 2) * 2
        starts = [first + col for _, col, _ in rows[0][:: self.width]]
        store_pixels(self.y, pixels, starts, [[value for *_, value in row] for row in rows])


class PairEpilogue(ElementEpilogue):
    width = 2
