"""Split-K of the sm90 kernel's last wave, through a workspace that a second kernel reduces.

The workspace is indexed by split, cluster tile and *subtile*: the 16 x 8 sums of one MMA, in
row-major order. A subtile is stored as a warp holds it, four sums for each lane, so that both
kernels move it by one coalesced instruction.
"""

import math
from collections.abc import Iterator
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import ceil_div, minimum
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import WARP_M, EpilogueOp, apply_op, op_at
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.schedulers import (
    MmaAccumulator,
    PersistentScheduler,
    WorkTile,
    cluster_positions,
    count_tiles,
)

_ROWS, _COLS, _PER_LANE = 16, 8, 4
_SUBTILE = _ROWS * _COLS
_LOG_WARPS, _IN_FLIGHT = 4, 9
"""Of the second kernel. With these a thread waits for its loads only once, even with a split for
each SM."""
_WARPS = 1 << _LOG_WARPS


class LastWaveSplitKScheduler(PersistentScheduler):
    """Splits K only for the tiles of a last wave that would otherwise leave SMs idle.

    `reduce_last_wave` must follow.
    """

    def __init__(self, workspace: ox.Mut, operands: Operands, k_tiles: int) -> None:
        super().__init__(operands, k_tiles)
        self.workspace = workspace

    def tiles(self) -> Iterator[WorkTile]:
        splits, last_wave = self.workspace.shape[:2]
        unsplit = count_tiles(self.c, self.config.cluster_tile) - last_wave
        for index in cluster_positions(unsplit + splits * last_wave):
            position, k_first, k_tiles = index, 0, self.k_tiles
            if index >= unsplit:
                split, tile = divmod(index - unsplit, max(last_wave, 1))
                k_tiles = max(ceil_div(k_tiles, max(splits, 1)), 1)
                position, k_first = unsplit + tile, split * k_tiles
            yield self.work_at(position, k_first, k_tiles, index - unsplit)

    def stored_part(
        self, acc: MmaAccumulator, origin: tuple[int, int], stages: tuple[ox.Tiles, ...]
    ) -> tuple[MmaAccumulator, int]:
        warp = ox.warpgroup.rank // ox.warp.size if isinstance(acc, ox.Accumulator) else 0
        self.warp_origin = origin[0] + warp * WARP_M, origin[1]
        return acc, 0

    def fixup(self, acc: MmaAccumulator, work: WorkTile, consumer: int) -> bool:
        if work.slot < 0:
            return True
        (m, n), (below, right) = self.config.cluster_tile, self.config.cluster_offset()
        (row, col), across = self.warp_origin, acc.shape[1] // _COLS
        down = 1 if isinstance(acc, ox.Accumulator) else acc.shape[0] // _ROWS
        shape = -1, m // _ROWS // down, down, n // acc.shape[1], across, ox.warp.size, _PER_LANE
        at = work.slot, (below + row) // _ROWS // down, slice(None), (right + col) // acc.shape[1]
        mine = self.workspace.reshape(shape)[at][:, :, ox.warp.rank]
        # Nothing reads the subtiles that lie outside C.
        rows, cols = self.c.shape[-2] - work.m - row, self.c.shape[-1] - work.n - col
        inside = ox.i32(min(max(cols, 0), n) if rows > 0 else 0)
        sums = (acc.dtype.type(0),) * _PER_LANE
        for number, (_, _, value) in enumerate(acc):
            sums, (j, i) = (*sums[1:], value), divmod(number // _PER_LANE, down)
            if number % _PER_LANE == _PER_LANE - 1 and j * _COLS < inside:
                ox.store_vector(mine[i, j], 0, sums)
        return False


def last_wave_workspace(
    plan: Plan, c: rt.ArrayView, config: GemmConfig, splits: int, dtype: DType
) -> rt.ArrayView:
    wave = config.resident_clusters(plan.device.sm_count)
    last_wave = (count_tiles(c, config.cluster_tile) - 1) % wave + 1
    return plan.workspace((splits, last_wave, math.prod(config.cluster_tile)), dtype)


def reduce_last_wave(
    plan: Plan,
    workspace: rt.ArrayView,
    c: rt.ArrayView,
    op: EpilogueOp,
    config: GemmConfig,
    order: Order,
) -> None:
    splits, tiles, size = workspace.shape
    log_sharing = minimum(((splits - 1) // _IN_FLIGHT).bit_length(), _LOG_WARPS)
    launch = reduce_tiles.configure((ceil_div(size // _SUBTILE, _WARPS >> log_sharing), tiles))
    plan.launch(launch, workspace, c, op, config, order, log_sharing)


@hand_tuned(block=_WARPS * ox.warp.size)
def reduce_tiles(
    workspace: ox.Array,
    c: ox.Mut,
    op: EpilogueOp,
    config: ox.Const[GemmConfig],
    order: ox.Const[Order],
    log_sharing: int,
) -> None:
    """`2**log_sharing` warps share the splits of each subtile. Their sums meet in shared memory,
    from where the threads each take a vector in the `order` of C."""
    log_sharing = min(log_sharing & 7, _LOG_WARPS)
    sharing, subtiles = 1 << log_sharing, _WARPS >> log_sharing
    tile, warp, lane = ox.block_idx.y, ox.warp.index_in_block(), ox.warp.rank
    position = count_tiles(c, config.cluster_tile) - workspace.shape[1] + tile
    batch, m, n = LastWaveSplitKScheduler.locate(position, c, config)
    matrix, (height, width) = c[(*batch, ...)], config.cluster_tile
    first, sums = ox.block_idx.x * subtiles, ox.shared((_WARPS, _ROWS + 1, _COLS), workspace.dtype)

    def origin(subtile: int) -> tuple[int, int, bool]:
        """In C, and whether it lies inside."""
        down, across = divmod(subtile, width // _COLS)
        row, col = m + down * _ROWS, n + across * _COLS
        return row, col, down < height // _ROWS and row < len(matrix) and col < matrix.shape[1]

    subtile = first + (warp >> log_sharing)
    splits = workspace[warp & sharing - 1 :: sharing, tile]
    ox.grid.wait_for_previous()
    if origin(subtile)[2]:
        mine = _sum_rows(splits, (subtile * ox.warp.size + lane) * _PER_LANE)
        row, pair = divmod(lane, _COLS // 2)
        ox.store_vector(sums[warp, row], 2 * pair, mine[:2])
        ox.store_vector(sums[warp, row + _ROWS // 2], 2 * pair, mine[2:])
    ox.block.sync()
    at, lines = ox.block.rank * _PER_LANE, matrix if order == "C" else matrix.T
    if order == "C":
        row, along = at >> _LOG_WARPS - log_sharing + 3, at & subtiles * _COLS - 1
    else:
        along, row = divmod(at, _ROWS)
    number, col = divmod(along, _COLS)
    top, left, is_inside = origin(first + number)
    line, start = oriented(order, top + row, left + col)
    if not (is_inside and at < subtiles * _SUBTILE and 0 <= line < len(lines) and start >= 0):
        return
    places = [
        (row % _ROWS + i, col) if order == "F" else (row % _ROWS, col + i) for i in range(_PER_LANE)
    ]
    totals = (workspace.dtype.type(0),) * _PER_LANE
    for other in range(sharing):
        theirs = sums[(number * sharing + other) % _WARPS]
        totals = tuple(total + theirs[place] for total, place in zip(totals, places, strict=True))

    def result(i: int) -> Any:
        return apply_op(c, op_at(op, c, batch), totals[i], *oriented(order, line, start + i))

    if start <= lines.shape[1] - _PER_LANE:
        ox.store_vector(lines[line], start, [result(i) for i in range(_PER_LANE)])
        return
    for i in ox.unroll(range(_PER_LANE - 1)):
        if start + i < lines.shape[1]:
            lines[line, start + i] = result(i)


def _sum_rows(rows: ox.Array, start: int) -> tuple[Any, ...]:
    """The vectors at `start` of all the rows, added from first to last."""
    sums = zeros = (rows.dtype.type(0),) * _PER_LANE
    in_flight = _IN_FLIGHT if rows.itemsize <= 8 else _IN_FLIGHT // 3  # More of c128 would spill.
    for first in range(0, len(rows), in_flight):
        vectors = [
            ox.load_vector(rows[first + i], start, _PER_LANE) if first + i < len(rows) else zeros
            for i in range(in_flight)
        ]
        sums = tuple(sum((vector[i] for vector in vectors), sums[i]) for i in range(_PER_LANE))
    return sums
