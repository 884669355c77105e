"""Tile schedulers, which assign the tiles of C to CTAs. `split_k` has those that also divide K.

A, B and C have the same number of axes. All but the last two are the batch, and an operand is
broadcast along those of length 1.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import FastDivmod, ceil_div, count_subarrays, minimum, unravel
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.config import GemmConfig, Operands

Batch = tuple[int, ...]
MmaAccumulator = ox.Accumulator | ox.WarpAccumulator


class WorkTile(NamedTuple):
    """The tile at (`m`, `n`) of matrix `batch`, summed over `k_tiles` K tiles from `k_first`."""

    batch: Batch
    m: int
    n: int
    k_first: int
    k_tiles: int
    slot: int = -1
    """Where a split-K workspace keeps this tile's partial sums. Negative if nowhere."""


class TileScheduler(Protocol):
    """Tells a CTA what to compute. The kernel passes its `Operands` and the number of K tiles."""

    c: ox.Mut
    k_tiles: int
    """How many this CTA runs for a typical tile."""

    def tiles(self) -> Iterator[WorkTile]:
        """This CTA's work, which is the same in all its threads.

        Only the sm90 kernel can take more than one tile.
        """

    def consumer_tiles(self) -> Iterator[WorkTile]:
        """`tiles`, for the sm90 kernel's consumers. Unlike its producer, those are whole warps."""
        return self.tiles()

    def is_idle(self, work: WorkTile, m: int) -> bool:
        """Whether an sm90 consumer, whose rows start at `m`, may skip the tile. It is uniform."""
        return False

    def matrix(self, batch: Batch) -> ox.Mut:
        """The 2-d view of C that holds a batch's tiles. Stores by threads are clipped to it."""
        return self.c[(*batch, ...)]

    def stored_part(
        self, acc: MmaAccumulator, origin: tuple[int, int], stages: tuple[ox.Tiles, ...]
    ) -> tuple[MmaAccumulator, int]:
        """What `fixup` leaves of `acc` for the epilogue, and at which of its columns that starts.

        Each sm90 consumer calls this once, with the `origin` of `acc` in the CTA's tile. After the
        CTA's last tile, `fixup` may use the `stages`.
        """
        return acc, 0

    def fixup(self, acc: MmaAccumulator, work: WorkTile, consumer: int) -> bool:
        """Exchange split-K partial sums after the sm90 mainloop. True if the epilogue is to run."""
        return True


SchedulerFactory = Callable[[Operands, int], TileScheduler]
Schedule = Callable[[Plan, rt.ArrayView, GemmConfig], tuple[SchedulerFactory, int]]
"""On the host: plans what a scheduler needs for a C, and gives it and its number of tiles."""


class SwizzledScheduler(TileScheduler):
    """One CTA for each tile, in a swizzled raster.

    Consecutive CTAs go down a group of `group_m` tile rows before they move along N, so those that
    run together share their operands in L2.
    """

    group_m = 8

    def __init__(self, operands: Operands, k_tiles: int) -> None:
        self.c, self.config, self.k_tiles = operands.c, operands.config, k_tiles

    @classmethod
    def locate(cls, position: int, c: ox.Mut, config: GemmConfig) -> tuple[Batch, int, int]:
        """The matrix and the origin of the cluster tile at a position in the raster."""
        (m, n), height = config.cluster_tile, cls.group_m // config.multicast
        batch, position = split_batch(c, position, tiles_per_matrix(c.shape, (m, n)))
        tiles_m, tiles_n = ceil_div(c.shape[-2], m), ceil_div(c.shape[-1], n)
        group, within = divmod(position, max(height * tiles_n, 1))
        col, row = divmod(within, max(min(height, tiles_m - group * height), 1))
        return batch, (group * height + row) * m, col * n

    def tiles(self) -> Iterator[WorkTile]:
        yield WorkTile(*self.locate(ox.block_idx.x, self.c, self.config), 0, self.k_tiles)

    def matrix(self, batch: Batch) -> ox.Mut:
        return matrix_at(self.c, batch)


def swizzled(plan: Plan, c: rt.ArrayView, config: GemmConfig) -> tuple[SchedulerFactory, int]:
    """The usual `Schedule` of the kernels that take one tile for each CTA."""
    return SwizzledScheduler, count_tiles(c, config.cluster_tile)


class PersistentScheduler(SwizzledScheduler):
    """One wave of clusters, which stride through the swizzled raster until it ends."""

    group_m = 16
    matrix = TileScheduler.matrix

    def tiles(self) -> Iterator[WorkTile]:
        assert self.config.split_k == 1, "a config with split-K needs ClusterSplitKScheduler"
        for position in cluster_positions(count_tiles(self.c, self.config.cluster_tile)):
            yield self.work_at(position, 0, self.k_tiles)

    def work_at(self, position: int, k_first: int, k_tiles: int, slot: int = -1) -> WorkTile:
        """This CTA's part of the cluster tile at `position`."""
        batch, m, n = self.locate(position, self.c, self.config)
        below, right = self.config.cluster_offset()
        return WorkTile(batch, m + below, n + right, k_first, k_tiles, slot)


class RowMajorScheduler(TileScheduler):
    """Goes along N first, so that CTAs that run together share A in L2. It has no batch.

    It reads nothing from C, which need not be a matrix. It is persistent if it is given the `total`
    of cluster tiles, and otherwise each CTA has one tile.
    """

    def __init__(
        self, tiles_n: FastDivmod, total: int | None, operands: Operands, k_tiles: int
    ) -> None:
        self.c, self.config, self.k_tiles = operands.c, operands.config, k_tiles
        self.tiles_n, self.total = tiles_n, total

    def tiles(self) -> Iterator[WorkTile]:
        for position in (ox.block_idx.x,) if self.total is None else cluster_positions(self.total):
            yield WorkTile((), *self.locate(position), 0, self.k_tiles)

    def locate(self, position: int) -> tuple[int, int]:
        """The origin of this CTA's part of the cluster tile at a position in the raster."""
        config = self.config
        # Unlike an `int`, an i64 has no overflow checks.
        row, col = map(ox.i64, self.tiles_n.divmod(position))
        if config.multicast > 1:
            row = row * config.multicast + ox.cluster.block_rank
        return int(row * config.m), int(col * config.n)


def cluster_positions(total: int) -> range:
    """A grid-stride loop for clusters."""
    return range(ox.block_idx.x // ox.cluster.blocks, total, ox.grid_dim.x // ox.cluster.blocks)


def persistent_grid(total: int, config: GemmConfig, sm_count: int) -> int:
    """The CTAs to launch for `total` cluster tiles."""
    return minimum(total, config.resident_clusters(sm_count)) * config.cluster_size


def tiles_per_matrix(shape: tuple[int, ...], tile: tuple[int, int]) -> int:
    return ceil_div(shape[-2], tile[0]) * ceil_div(shape[-1], tile[1])


def count_tiles(c: ox.Array | rt.ArrayView, tile: tuple[int, int]) -> int:
    return count_subarrays(c, c.ndim - 2) * tiles_per_matrix(c.shape, tile)


def split_batch(c: ox.Array, position: int, per_matrix: int) -> tuple[Batch, int]:
    """The matrix of `c` in which a position falls, and the position within that matrix."""
    if c.ndim == 2:
        return (), position
    matrix, within = divmod(position, max(per_matrix, 1))
    return unravel(matrix, c.shape[:-2]), within


def broadcast_batch(array: ox.Array, batch: Batch) -> Batch:
    return tuple(min(at, length - 1) for at, length in zip(batch, array.shape[:-2], strict=True))


def matrix_at(array: ox.Array, batch: Batch) -> ox.Mut:
    return array[(*broadcast_batch(array, batch), ...)]
