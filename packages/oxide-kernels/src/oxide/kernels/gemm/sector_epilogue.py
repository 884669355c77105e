"""The sm90 store path for rows of any alignment, which writes whole 32-byte sectors.

If a store covers only a part of a sector that is not in L2, the rest is fetched from DRAM. One such
sector in each row of each tile takes a third of the bandwidth, and one in each subtile a half.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.epilogues import WARP_M, Epilogue, EpilogueContext
from oxide.kernels.gemm.layouts import wrapped
from oxide.kernels.gemm.schedulers import (
    Batch,
    PersistentScheduler,
    WorkTile,
    count_tiles,
    split_batch,
    tiles_per_matrix,
)

SECTOR_BYTES = 32
_LANES = LINE_BYTES // VECTOR_BYTES
"""The lanes that store one row of a subtile."""
_IN_FLIGHT = 4
_NO_WORDS: tuple[ox.u32, ...] = (ox.u32(0),) * 4

_Store = tuple[ox.Mut, ox.u32, Sequence[Any], Any]
"""The arguments of `ox.try_store`. With a branch, a store would wait for all that leads to it."""


class SweepScheduler(PersistentScheduler):
    """Each cluster takes an equal run of the tiles, in row-major order."""

    @classmethod
    def locate(cls, position: int, c: ox.Mut, config: GemmConfig) -> tuple[Batch, int, int]:
        m, n = config.cluster_tile
        batch, position = split_batch(c, position, tiles_per_matrix(c.shape, (m, n)))
        row, col = divmod(position, max(ceil_div(c.shape[-1], n), 1))
        return batch, row * m, col * n

    def tiles(self) -> Iterator[WorkTile]:
        cluster, clusters = (n // ox.cluster.blocks for n in (ox.block_idx.x, ox.grid_dim.x))
        share, extra = divmod(count_tiles(self.c, self.config.cluster_tile), max(clusters, 1))
        first = cluster * share + min(cluster, extra)
        for position in range(first, first + share + (cluster < extra)):
            yield self.work_at(position, 0, self.k_tiles)


class SectorEpilogue(Epilogue):
    """Stores contiguous rows of 2 or 4-byte elements, with no op. A subtile is 128 bytes wide.

    Each warp keeps its last two subtiles in a circular buffer in shared memory. From those it reads
    each row shifted to the sectors of C, so a subtile's end is stored with the next one's start.
    That also holds across a run of tiles that are adjacent along N. The partial sectors at the two
    ends of a run are stored last and together, since a row's end and the next row's start often
    make a whole sector.
    """

    only_applies_op = True
    max_n = 256

    @staticmethod
    def can_store(c: rt.ArrayView) -> bool:
        return c.dtype in (*HALVES, ox.f32, ox.i32) and c.spec.unit_axis == c.ndim - 1

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        return config.m * 2 * LINE_BYTES

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator) -> None:
        self.matrix, self.acc, dtype = context.matrix, acc, context.c.dtype
        self.width, self.vector = LINE_BYTES // dtype.itemsize, VECTOR_BYTES // dtype.itemsize
        buffers = ox.Tiles(context.config.consumers, (acc.rows, 2 * self.width), dtype)
        self.buffer, self.top = (
            buffers[context.consumer],
            ox.warpgroup.rank // ox.warp.size * WARP_M,
        )
        for index in ox.warp.stride(WARP_M * 2 * _LANES):  # Some is read before it is written.
            line, chunk = divmod(index, 2 * _LANES)
            self.buffer.store_chunk(self.top + line, chunk, _NO_WORDS)
        self.batch, self.m, self.n = (0,) * (context.c.ndim - 2), ox.u32(0), ox.u32(0)
        """Where the run starts. All other columns count from there."""
        self.length, self.staged = ox.u32(0), ox.u32(0)
        """The run's columns of C, and those of its subtiles so far, counted as whole ones."""
        self.head = _NO_WORDS
        """This thread's chunk of the first 32 bytes of the run's rows."""

    def store(self, batch: Batch, m: int, n: int) -> None:
        c, cols = self.matrix(batch), self.acc.cols
        if not (len(c) and 0 <= n < c.shape[1]):
            return
        follows = (batch, wrapped(m), wrapped(n)) == (self.batch, self.m, self.n + self.length)
        if not follows or cols % self.width:
            self.close()
            self.batch, self.m, self.n = batch, wrapped(m), wrapped(n)
            self.length = self.staged = ox.u32(0)
        self.length += wrapped(min(c.shape[1] - n, cols))
        for first in ox.unroll(range(0, cols, self.width)):
            if self.staged < self.length:
                subtile = ox.Accumulator(min(cols - first, self.width), self.acc.dtype)
                subtile.copy_columns(self.acc, first)
                self._store_subtile(c, subtile)

    def close(self) -> None:
        """End the run: store by elements what its whole sectors leave out. Half the lanes take a
        row's end, and the others the next row's start."""
        if not self.length:
            return
        c, sector, size = self.matrix(self.batch), 2 * self.vector, 2 * self.width
        # The start of the older subtile's place is free.
        spare, (line, half) = self.staged % size, divmod(ox.warp.rank, 2)
        ox.warp.sync()
        self.buffer.store_chunk(self.top + line, int(spare // self.vector) + half, self.head)
        ox.warp.sync()

        def element(index: int) -> _Store:
            number, at = divmod(index, sector)
            line, is_head = (number + 1) // 2 % WARP_M, number % 2 == 1
            row, exists, shift = self._row(c, line)
            last = (shift + self.length) // sector * sector
            col = at - shift + (ox.u32(0) if is_head else last)
            is_due = exists & (col < self.length) & ((shift != 0) & (last != 0) | (not is_head))
            value = self.buffer[self.top + line, int((col + spare * is_head) % size)]
            return row, self.n + col, [value.view(ox.u16 if c.itemsize == 2 else ox.u32)], is_due

        for first in range(0, 2 * WARP_M * sector, _IN_FLIGHT * ox.warp.size):
            starts = (first + each * ox.warp.size for each in range(_IN_FLIGHT))
            for store in ox.unroll([element(start + ox.warp.rank) for start in starts]):
                ox.try_store(*store)

    def _store_subtile(self, c: ox.Mut, subtile: ox.Accumulator) -> None:
        ox.warp.sync()
        subtile.store(self.buffer, (0, int(self.staged // self.width % 2) * self.width))
        ox.warp.sync()
        if not self.staged:
            line, half = divmod(ox.warp.rank, 2)
            self.head = self.buffer.load_chunk(self.top + line, half)
        lines = range(0, WARP_M, ox.warp.size // _LANES)
        for store in ox.unroll([self._vector(c, first) for first in lines]):
            ox.try_store(*store)
        self.staged += self.width

    def _vector(self, c: ox.Mut, first: int) -> _Store:
        """This lane's aligned vector, in the few lines from `first` of the latest subtile."""
        (line, lane), vector = divmod(ox.warp.rank, _LANES), self.vector
        row, exists, shift = self._row(c, first + line)
        col = self.staged + lane * vector - shift
        low, high = (
            self.buffer.load_chunk(self.top + first + line, int(at // vector % (2 * _LANES)))
            for at in (col, col + vector - 1)
        )
        sector = col - lane % 2 * vector  # If it starts before the run, it wraps around.
        is_whole = exists & (sector < self.length) & (sector + 2 * vector <= self.length)
        return row, self.n + col, _shifted(low, high, -shift % vector * c.itemsize), is_whole

    def _row(self, c: ox.Mut, line: int) -> tuple[ox.Mut, bool, ox.u32]:
        """This warp's row of C or else the last, whether it exists, and how many elements into a
        sector each of its subtiles starts."""
        number = self.m + self.top + line
        row = c[int(min(number, wrapped(len(c) - 1)))]
        shift = (wrapped(ox.skew(row, SECTOR_BYTES) // c.itemsize) + self.n) % (2 * self.vector)
        return row, bool(number < len(c)), shift


def _shifted(low: Sequence[ox.u32], high: Sequence[ox.u32], skipped: ox.u32) -> list[ox.u32]:
    """The 16 bytes that follow so many `skipped` of `low`, which `high` continues."""
    words = [*low, *high]
    for step in ox.unroll((2, 1)):
        words = [b if skipped & 4 * step else a for a, b in zip(words, words[step:], strict=False)]
    pairs = (ox.u64(b) << 32 | ox.u64(a) for a, b in itertools.pairwise(words))
    return [ox.u32(pair >> ox.u64(skipped % 4 * 8) & 0xFFFFFFFF) for pair in pairs]
