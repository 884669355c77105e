"""The loaders of the sm90 kernel for aligned operands."""

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import ceil_div, round_up
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.layouts import Order, tma_origin, wrapped
from oxide.kernels.gemm.loaders import ProducerLoader, SwizzledStages
from oxide.kernels.gemm.schedulers import Batch, WorkTile, broadcast_batch

_MAX_BANDS, _MIN_BAND_LINES = 8, 16
"""An instruction takes about as long as 25 lines."""


def band_lines(lines: int) -> int:
    """Of the bands in which so many K-major lines are loaded at an edge."""
    return min(max(round_up(ceil_div(lines, _MAX_BANDS), 8), _MIN_BAND_LINES), lines)


class TmaOperand:
    """The stages of A, or of B transposed, so that K runs along the columns.

    The CTAs that share a tile each multicast a slice of its lines. If it `clips`, a slice that
    reaches beyond M or N comes in bands, and those that lie wholly outside are left as they were.
    """

    def __init__(
        self, name: str, array: ox.Array, stages: ox.Tiles, config: GemmConfig, clips: bool
    ) -> None:
        self.array, self.stages, self.is_b = array, stages, name == "b"
        sharers = config.sharing_b() if self.is_b else config.sharing_a()
        self.multicast, self.slices = config.multicast_to(sharers), len(sharers)
        self.place = config.cluster_position()[0 if self.is_b else 1]
        mine = self.slice(0)
        self.is_k_major, rows = mine.order == "C", mine.shape[0]
        panel = mine.swizzle.line_bytes // array.itemsize
        self.band = (band_lines(rows) if self.is_k_major else panel) if clips else rows
        self.rows, self.bands = rows, ceil_div(rows, self.band)

    def turned(self, tile: ox.Tile) -> ox.Tile:
        return tile.T if self.is_b else tile

    def slice(self, stage: int) -> ox.Tile:
        tile = self.turned(self.stages[stage])
        lines = tile if tile.order == "C" else tile.T
        mine = lines.band(self.place, lines.shape[0] // self.slices)
        return mine if tile.order == "C" else mine.T

    def prefetch_descriptor(self) -> None:
        ox.tma.prefetch_descriptor(self.array, self.turned(self.slice(0)))
        if self.is_k_major and self.bands > 1:
            ox.tma.prefetch_descriptor(self.array, self.turned(self.slice(0).band(0, self.band)))

    def nbytes(self, first: int) -> int:
        """What a stage receives for the tile that starts at row `first`."""
        rows = sum(self._rows_in(place, first) for place in range(self.slices))
        return rows * (self.slice(0).nbytes // self.rows)

    def _rows_in(self, place: int, first: int) -> int:
        """At least a band, since a CTA that sent nothing could fall a phase behind the others."""
        if self.bands == 1:
            return self.rows
        inside = self.array.shape[-1 if self.is_b else -2] - first
        inside -= place * self.rows * self.is_k_major
        return min(round_up(min(max(inside, 1), self.rows), self.band), self.rows)

    def load(self, stage: int, batch: Batch, first: int, k: int, barrier: ox.MBarrier) -> None:
        mine, rows = self.slice(stage), self._rows_in(self.place, first)
        row = wrapped(first) + self.place * mine.shape[0] * self.is_k_major
        col = wrapped(k) + self.place * mine.shape[1] * (not self.is_k_major)
        matrix = tuple(map(wrapped, broadcast_batch(self.array, batch)))

        def load(part: ox.Tile, row: ox.u32) -> None:
            origin = tma_origin(*matrix, *((col, row) if self.is_b else (row, col)))
            ox.tma.load(self.turned(part), self.array, origin, barrier, multicast=self.multicast)

        if rows == self.rows:
            load(mine, row)
            return
        # In a loop each instruction would wait for the one before to read its registers.
        for band in ox.unroll(range(self.bands - 1)):
            if band * self.band < rows:
                load(mine.band(band, self.band), row + band * self.band)


class TmaLoader(SwizzledStages, ProducerLoader):
    """One thread loads both operands by TMA."""

    threads = 1
    clips = False

    def __init__(self, orders: tuple[Order, Order], operands: Operands, stages: int) -> None:
        super().__init__(orders, operands, stages)
        self.stage_bytes = self.a_stages[0].nbytes + self.b_stages[0].nbytes
        self.tma_a = TmaOperand("a", self.a, self.a_stages, self.config, self.clips)
        self.tma_b = TmaOperand("b", self.b, self.b_stages, self.config, self.clips)
        if ox.block.rank == ox.warp.size:
            self.prefetch_descriptors()
        if self.clips and not ox.target.is_gpu:
            self._poison()

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.shape[-1] == b.shape[-2] > 0
        assert c.shape[-2:] == (a.shape[-2], b.shape[-1])

    def prefetch_descriptors(self) -> None:
        self.tma_a.prefetch_descriptor()
        self.tma_b.prefetch_descriptor()

    def b_slice(self, stage: int) -> ox.Tile:
        """The lines of a stage of B that this CTA loads for its column of the cluster."""
        return self.tma_b.slice(stage).T

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        nbytes = self.tma_a.nbytes(work.m) + self.tma_b.nbytes(work.n)
        nbytes = min(max(nbytes, 0), self.stage_bytes)  # This spares a check in the loop.
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            with pipeline.produce(nbytes) as (stage, barrier):
                self.tma_a.load(stage, work.batch, work.m, k_tile * self.tile_k, barrier)
                self.tma_b.load(stage, work.batch, work.n, k_tile * self.tile_k, barrier)

    def _poison(self) -> None:
        """The checker reports reads of unwritten memory. NaNs show that those reach no result."""
        for stages in ox.unroll((self.a_stages, self.b_stages)):
            words = stages.view(ox.i64)
            for at in ox.block.stride(len(words)):
                words[at] = -1
        ox.fence_async()


class ClippedTmaLoader(TmaLoader):
    """Leaves any values in the rows beyond M and the columns beyond N, in place of zeros.

    TMA takes almost three times as long to fill a line with zeros as to load one.
    """

    clips = True
