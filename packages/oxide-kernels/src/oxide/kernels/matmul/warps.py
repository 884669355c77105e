"""A matmul for the tensor cores of sm_80 and later, and for small f64 ones on Hopper.

All threads copy slices of the operands into a ring of shared buffers, some steps ahead. Each warp
loads fragments from those, and multiplies them into its own part of the block's tile.
"""

import functools
from dataclasses import dataclass
from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.batches import matrices_at, split_position
from oxide.kernels.matmul.outboxes import scatter

DEPTH_BYTES, STAGES = 128, 3
"""With tiles of 128 by 128, the ring fits the 99 KiB of the smallest chips."""
BAND = 8
"""Tiles are taken down bands of this many, so that those in flight share operands in L2."""


@dataclass(frozen=True)
class Warps:
    """A block has `down` by `across` warps, each with `rows` by `cols` of the result."""

    down: int
    across: int
    rows: int
    cols: int

    @property
    def tile(self) -> tuple[int, int]:
        return self.down * self.rows, self.across * self.cols


def tile_corner(
    position: int, shape: tuple[int, ...], tile: tuple[int, int], height: int = BAND
) -> tuple[int, int]:
    down, across = divide_up(shape[-2], tile[0]), divide_up(shape[-1], tile[1])
    band, within = divmod(position, max(height * across, 1))
    col, row = divmod(within, max(min(height, down - band * height), 1))
    return (band * height + row) * tile[0], col * tile[1]


def tiles_in(shape: tuple[int, ...], tile: tuple[int, int]) -> int:
    return divide_up(shape[-2], tile[0]) * divide_up(shape[-1], tile[1])


@dataclass(frozen=True)
class Shuffled:
    """A tile of f64 with its 16 depths in another order, which is the same for both operands.

    `ldmatrix` cannot move f64, and in their own order a warp's elements would meet in the banks.
    """

    tile: ox.Tile
    depth_axis: int
    dtype = ox.f64

    def __getitem__(self, key: tuple[int, int]) -> Any:
        depth = key[self.depth_axis]
        shuffled = (depth & 1) * 3 ^ (depth >> 1 & 1) * 12 ^ (depth >> 2 & 1) ^ (depth >> 3 & 1) * 4
        return self.tile[(key[0], shuffled) if self.depth_axis else (shuffled, key[1])]


def multiply_slices(
    total: ox.WarpAccumulator, left: Any, right: Any, corner: tuple[int, int], meanwhile: Any = None
) -> None:
    """Add the part of `left @ right` from `corner`. Call `meanwhile` once that is under way."""
    (row, col), (rows, cols), (_, depth) = corner, total.shape, left.shape
    step = max(32 // left.dtype.itemsize, 8)
    if left.dtype == ox.f64:
        left, right = Shuffled(left, 1), Shuffled(right, 0)
    for at in ox.unroll(range(0, depth, step)):
        total.multiply(
            ox.Fragment.left(left, (row, at), (rows, step)),
            ox.Fragment.right(right, (at, col), (step, cols)),
            tf32=left.dtype == ox.f32,
        )
        if at == 0 and meanwhile is not None:
            meanwhile()


def warp_matmul(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    epilogue: Any,
    warps: ox.Const[Warps],
    orders: ox.Const[Any],
    accumulator: ox.Const[Any],
) -> None:
    """`orders` has a "C" or an "F" for each operand, which is fastest if it lies that way."""
    assert a.shape[-1] == b.shape[-2]
    batch, position = split_position(c, ox.block_idx.x, tiles_in(c.shape, warps.tile))
    top, left = tile_corner(position, c.shape, warps.tile)
    a, b, c = matrices_at(batch, a, b, c)
    depth = DEPTH_BYTES // a.itemsize
    lefts = ox.Tiles(STAGES, (warps.tile[0], depth), a.dtype, orders[0])
    rights = ox.Tiles(STAGES, (depth, warps.tile[1]), b.dtype, orders[1])

    def fetch(turn: int) -> None:
        ox.cp_async.load(lefts[turn % STAGES], a, (top, turn * depth))
        ox.cp_async.load(rights[turn % STAGES], b, (turn * depth, left))
        ox.cp_async.commit()

    total = ox.WarpAccumulator((warps.rows, warps.cols), accumulator)
    down, across = divmod(ox.warp.index_in_block(), warps.across)
    row, col = down * warps.rows, across * warps.cols
    for turn in range(STAGES - 1):
        fetch(turn)
    for turn in range(divide_up(a.shape[1], depth)):
        ox.cp_async.wait(pending=STAGES - 2)
        ox.block.sync()  # This turn's copies are all there, and the last turn's stage is free.
        slices = lefts[turn % STAGES], rights[turn % STAGES]
        multiply_slices(total, *slices, (row, col), functools.partial(fetch, turn + STAGES - 1))
    ox.cp_async.wait()
    scatter(c, epilogue, total, top + row, left + col)


@functools.cache
def kernel_for(warps: Warps) -> ox.Kernel:
    threads = warps.down * warps.across * ox.warp.size
    return ox.kernel(warp_matmul, block=threads, min_blocks=1, negative_indices=False)
