"""The scheduler of a grouped GEMM, in which ranges of A's rows each have their own matrix of B.

Only the device knows the ranges. So a first kernel checks the offsets, and writes a table with an
entry for each row of tiles, which the GEMM's CTAs look up. A and C have a batch axis of length 1.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div, maximum, minimum
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import (
    SUBTILE_N,
    WARP_M,
    Epilogue,
    EpilogueContext,
    EpilogueOp,
    TmaStoreEpilogue,
)
from oxide.kernels.gemm.layouts import aligned_order, nearest_order, wrapped
from oxide.kernels.gemm.schedulers import (
    Batch,
    SchedulerFactory,
    TileScheduler,
    WorkTile,
    cluster_positions,
)
from oxide.kernels.gemm.store_paths import StorePath, by_threads

T = TypeVar("T")

_THREADS, _VECTOR = 256, 8
_BAND = 16
"""The raster goes down this many rows of tiles of one group, before it moves along N."""


class TileRow(NamedTuple):
    """An entry of the table. It says which band of the raster a row of cluster tiles is in."""

    group: int
    first: int
    """The row of C at which the band starts."""
    height: int
    """How many rows of tiles the band has."""
    index_in_band: int


_FIELDS = len(TileRow._fields)


class TileTable(NamedTuple):
    """What `prepare_groups` writes."""

    entries: ox.Mut
    """A `TileRow` in each row. There is room for the most that any offsets could need."""
    used: ox.Mut
    """Its one element counts the entries that these offsets need."""
    ends: ox.Mut
    """The row of C after each group's last."""


class GroupedScheduler(TileScheduler):
    """One CTA for each tile that there could be. The batch index of a tile is its group.

    A group's last tiles reach into the next group's rows, so the epilogue must clip to `matrix`.
    """

    def __init__(self, table: TileTable, operands: Operands, k_tiles: int) -> None:
        self.c, self.config, self.k_tiles, self.table = operands.c, operands.config, k_tiles, table

    def tiles(self) -> Iterator[WorkTile]:
        if ox.block_idx.x < _uniform(self.count_tiles()):
            yield self.work_at(ox.u32(ox.block_idx.x), _uniform)

    def matrix(self, batch: Batch) -> ox.Mut:
        ends, (group,) = self.table.ends, batch
        return self.c[0, : self._row(ends[group] if 0 <= group < len(ends) else ox.i64(0))]

    def count_tiles(self) -> ox.u32:
        """No C that fits in memory has 2^32 tiles, and a u32 saves the consumers registers."""
        return ox.u32(self.table.used[0]) * self._tiles_n()

    def work_at(self, position: ox.u32, shared: Callable[[Any], Any]) -> WorkTile:
        """This CTA's part of the cluster tile at `position`. What is loaded passes `shared`."""
        config, (m, n), tiles_n = self.config, self.config.cluster_tile, self._tiles_n()
        entry, col = divmod(position, tiles_n)
        group, first, height, index = ox.load_vector(self.table.entries[entry], 0, _FIELDS)
        col, row = divmod(ox.u32(index) * tiles_n + col, max(ox.u32(height), ox.u32(1)))
        group, top, col = shared((ox.u32(group), first + ox.i64(row) * m, col))
        below, right = config.cluster_offset()
        origin = self._row(top) + below, int(col) * n + right
        return WorkTile((int(group),), *origin, 0, self.k_tiles)

    def _row(self, loaded: ox.i64) -> int:
        """The clamp changes nothing, but shows the compiler a bound, which saves many checks."""
        return min(max(int(loaded), 0), self.c.shape[1])

    def _tiles_n(self) -> ox.u32:
        return max(wrapped(ceil_div(self.c.shape[-1], self.config.cluster_tile[1])), ox.u32(1))


class PersistentGroupedScheduler(GroupedScheduler):
    """For the sm90 kernel: one wave of clusters, which stride through the tiles."""

    def tiles(self) -> Iterator[WorkTile]:
        return self._tiles(lambda loaded: loaded)

    def consumer_tiles(self) -> Iterator[WorkTile]:
        return self._tiles(_uniform)

    def is_idle(self, work: WorkTile, m: int) -> bool:
        return bool(_uniform(ox.u32(m >= len(self.matrix(work.batch)))))

    def _tiles(self, shared: Callable[[Any], Any]) -> Iterator[WorkTile]:
        for position in cluster_positions(int(shared(self.count_tiles()))):
            yield self.work_at(wrapped(position), shared)


def _uniform(loaded: T) -> T:
    """Shows the compiler that a warp agrees on some numbers, which may then take uniform registers.
    Otherwise an MMA that depends on them is checked, and ptxas serialises wgmma."""
    return ox.warp.broadcast(loaded, 0)


class GroupedTmaStoreEpilogue(TmaStoreEpilogue):
    """TMA clips only to C, so the warp in whose rows a group ends stores those itself."""

    max_n = Epilogue.max_n

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator) -> None:
        super().__init__(context, acc)
        assert not self.narrow_n
        self.matrix = context.matrix

    def store(self, batch: Batch, m: int, n: int) -> None:
        self._flush()
        top = ox.warpgroup.rank // ox.warp.size * WARP_M
        rows = ox.warp.broadcast(ox.i32(min(len(self.matrix(batch)) - m - top, WARP_M)), 0)
        if rows == WARP_M:
            super().store((0,), m, n)
        elif rows > 0:
            self.subtiles, self.m, self.n = self._round(), wrapped(m + top), wrapped(n)
            self._store_by_threads(top, int(rows))

    def _store_by_threads(self, top: int, rows: int) -> None:
        buffer, lanes = self.buffers[self.consumer * self.depth], SUBTILE_N // _VECTOR
        row, lane = divmod(ox.warp.rank, lanes)
        pair: Any = ox.f16x2 if self.c.dtype == ox.f16 else ox.bf16x2
        ox.tma.wait(only_reads=True)
        left = len(self.subtiles)
        while left:
            ox.warp.sync()
            self.subtiles[0].store(buffer)
            self._drop_subtile()
            ox.warp.sync()
            col = int(self.n // _VECTOR + lane) * _VECTOR
            for first in ox.unroll(range(0, WARP_M, ox.warp.size // lanes)):
                pairs = [pair(bits=word) for word in buffer.load_chunk(top + first + row, lane)]
                at = int(self.m + first + row)
                if first + row < rows and at < self.c.shape[1] and col <= self.c.shape[2] - _VECTOR:
                    pair.store_vector(self.c[0, at], col, pairs)
            self.n, left = self.n + SUBTILE_N, left - 1


def store_path(
    config: GemmConfig, c: rt.ArrayView, op: EpilogueOp, accumulator: DType
) -> StorePath:
    """The sm90 kernel's epilogue for tiles that start at any row, and end with their group."""
    if op is None and accumulator == ox.f32 and TmaStoreEpilogue.can_store(c):
        return GroupedTmaStoreEpilogue, ()
    return by_threads(config, c, op, accumulator, aligned_order(c) == nearest_order(c) == "C")


def schedule(
    scheduler: type[GroupedScheduler],
    offsets: rt.ArrayView,
    plan: Plan,
    c: rt.ArrayView,
    config: GemmConfig,
) -> tuple[SchedulerFactory, int]:
    """With its first two arguments, a `Schedule`. It counts the most tiles that there could be."""
    (_, rows, cols), (m, n), groups = c.shape, config.cluster_tile, offsets.shape[0] - 1
    entries = rows // m + minimum(groups, rows)
    # One workspace for both, since each costs host time.
    memory = plan.workspace((entries * _FIELDS + 1 + groups,), ox.i64)
    listing, rest = memory[: entries * _FIELDS], memory[entries * _FIELDS :]
    table = TileTable(listing.reshape(entries, _FIELDS), rest[:1], rest[1:])
    ctas = minimum(ceil_div(rows * cols, 64 * _THREADS), 2 * plan.device.sm_count)
    plan.launch(prepare_groups.configure(maximum(ctas, 1)), offsets, table, c[0], m)
    return partial(scheduler, table), entries * ceil_div(cols, n)


@hand_tuned(block=_THREADS)
def prepare_groups(offsets: ox.Array, table: TileTable, c: ox.Mut, tile_m: int) -> None:
    """Fill in `table`, zero the rows of `c` that no group has, and check `offsets`.

    Every CTA scans all the groups, `_THREADS` at a time, and writes its share of their entries. A
    bad group counts as empty, so that the GEMM, which still runs, has a valid table.
    """
    tile_m, groups, rank = max(tile_m, 1), len(offsets) - 1, ox.block.rank
    starts, heights, totals = (ox.shared(_THREADS, ox.i64) for _ in range(3))
    listed, bad_group = 0, -1
    ox.grid.wait_for_previous()
    first, last = _clamped(offsets[0], len(c)), _clamped(offsets[groups], len(c))
    for base in range(0, max(groups, 1), _THREADS):
        low, high = offsets[min(base + rank, groups)], offsets[min(base + rank + 1, groups)]
        start, end = _clamped(low, len(c)), _clamped(high, len(c))
        if not 0 <= low <= high <= len(c):
            bad_group, end = base + rank if bad_group < 0 else bad_group, start
        if ox.block_idx.x == 0 and base + rank < groups:
            table.ends[base + rank] = end
        height = ox.i64(ceil_div(end - start, tile_m))
        starts[rank], heights[rank], totals[rank] = (
            start,
            height,
            ox.block.scan(operator.add, height),
        )
        ox.block.sync()
        count = min(int(totals[_THREADS - 1]), len(table.entries) - listed)
        for entry in ox.grid.stride(count):
            at = _upper_bound(totals, entry)
            band, index = divmod(entry - int(totals[at] - heights[at]), _BAND)
            left = int(heights[at]) - band * _BAND
            found = TileRow(base + at, starts[at] + band * _BAND * tile_m, min(left, _BAND), index)
            ox.store_vector(table.entries[listed + entry], 0, map(ox.i64, found))
        listed += count
        ox.block.sync()
    if ox.grid.rank == 0:
        table.used[0] = listed
    _zero(c[:first])
    _zero(c[last:])
    if bad_group >= 0 and ox.block_idx.x == 0:
        at = min(bad_group, max(groups - 1, 0))
        raise ValueError(
            f"`offsets` must not decrease, and must lie from 0 to the {len(c)} rows of `a`,"
            f" but group {at} is from {offsets[at]} to {offsets[min(at + 1, groups)]}"
        )


def _clamped(offset: int, rows: int) -> int:
    return 0 if offset < 0 else rows if offset > rows else int(offset)


def _upper_bound(totals: ox.Array, entry: int) -> int:
    """How many of the ascending `totals` are at most `entry`, which is below the last of them."""
    at = 0
    for bit in ox.unroll(reversed(range(_THREADS.bit_length() - 1))):
        if totals[at + (1 << bit) - 1] <= entry:
            at += 1 << bit
    return at


def _zero(rows: ox.Mut) -> None:
    length = VECTOR_BYTES // rows.itemsize
    vectors = max(ceil_div(rows.shape[1], length), 1)
    for position in ox.grid.stride(len(rows) * vectors):
        row, vector = divmod(position, vectors)
        ox.store_vector(rows[row], vector * length, (rows.dtype.type(0),) * length, clip=True)
