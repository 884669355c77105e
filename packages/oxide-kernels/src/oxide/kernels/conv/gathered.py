"""A convolution for the tensor cores of sm_80 and later, whose threads gather the pixels.

A row of the matmul is a pixel of the result, and the depth goes through the channels of each tap in
turn. No place in a tile is wasted, however few the channels or the images are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.conv.rules import Window
from oxide.kernels.conv.words import word
from oxide.kernels.dispatch.indexing import Divisor, Unraveller, divide_up
from oxide.kernels.matmul.outboxes import scatter
from oxide.kernels.matmul.warps import STAGES, multiply_slices

DEPTH = 64
LANES = 8
"""The threads that share a row of a slice."""
THREADS_PER_ROW = ox.warpgroup.size // ox.Accumulator.rows
_NOWHERE = 2**32 - 1


class Gathering(NamedTuple):
    """Where the matmul's left operand is, in images that are cut into vectors of channels."""

    window: Window
    image: tuple[int, int, int]
    """Its rows, its columns, and the vectors of a pixel."""
    pixels: Unraveller
    """The result's images, rows and columns."""
    taps: Unraveller
    """Their rows, columns and vectors."""

    def place(self, image: int, row: int, col: int, vector: int) -> tuple[Any, Any, Any]:
        """A row, a column and the number of a vector. They wrap, and two places can be added."""
        rows, cols, vectors = map(word, self.image)
        number = ((word(image) * rows + word(row)) * cols + word(col)) * vectors + word(vector)
        return word(row), word(col), number


class Gatherer:
    """This thread's share of the slices for the tile of `rows` pixels from `top`."""

    def __init__(self, x: ox.Array, plan: Gathering, vector: int, top: int, rows: int) -> None:
        self.x, self.plan, self.vector = x, plan, vector
        line, self.lane = divmod(ox.block.rank, LANES)
        self.lines = [line + first for first in range(0, rows, ox.block.size // LANES)]
        # A pixel beyond the last is in no image, or gives a sum that is not stored.
        pixels = [plan.pixels.indices(top + line) for line in self.lines]
        self.origins = [plan.place(n, *plan.window.origin(row, col), 0) for n, row, col in pixels]

    def fetch(self, tile: ox.Tile, step: int) -> None:
        plan, across = self.plan, DEPTH // self.vector
        for first in ox.unroll(range(0, across, LANES)):
            depth = step * across + first + self.lane
            tap_row, tap_col, vector = plan.taps.indices(depth)
            down, right, further = plan.place(0, *plan.window.reach(tap_row, tap_col), vector)
            rows, cols = word(plan.image[0] if depth < plan.taps.size else 0), word(plan.image[1])
            for line, (row, col, number) in ox.unroll(zip(self.lines, self.origins, strict=True)):
                is_inside = (row + down < rows) & (col + right < cols)
                wanted: Any = number + further if is_inside else ox.u32(_NOWHERE)
                corner = line, (first + self.lane) * self.vector
                ox.cp_async.gather(tile, corner, self.x, wanted, self.vector)


class WarpSums:
    """A tile's sums by `mma.sync`. The warps are in two columns."""

    def __init__(self, cols: int) -> None:
        self.total = ox.WarpAccumulator((2 * ox.warp.size // THREADS_PER_ROW, cols // 2))
        down, across = divmod(ox.warp.index_in_block(), 2)
        self.corner = down * self.total.shape[0], across * self.total.shape[1]

    def add(self, left: ox.Tile, right: ox.Tile, meanwhile: Callable[[], None]) -> None:
        ox.block.sync()
        multiply_slices(self.total, left, right, self.corner, meanwhile)

    def store(self, y: ox.Mut, top: int, left: int, spare: ox.Tiles) -> None:
        scatter(y, None, self.total, top + self.corner[0], left + self.corner[1])


class WarpgroupSums:
    """A tile's sums by wgmma. Each warpgroup has a band of rows."""

    def __init__(self, cols: int) -> None:
        self.total, self.band = ox.Accumulator(cols), ox.warpgroup.index_in_block()

    def add(self, left: ox.Tile, right: ox.Tile, meanwhile: Callable[[], None]) -> None:
        ox.fence_async()
        ox.block.sync()
        self.total.multiply(left.band(self.band, self.total.rows), right)
        meanwhile()
        self.total.wait()

    def store(self, y: ox.Mut, top: int, left: int, spare: ox.Tiles) -> None:
        """By way of this warpgroup's own band of the slices, which no other reads."""
        whole, rows = self.total.rounded(y.dtype), self.total.rows
        tiles = [spare[n].band(self.band, rows) for n in range(self.total.cols // DEPTH)]
        ox.warpgroup.sync()
        for number, tile in ox.unroll(enumerate(tiles)):
            whole.columns(number * DEPTH, DEPTH).store(tile)
        ox.fence_async()
        ox.warpgroup.sync()
        if ox.warpgroup.rank == 0:
            for number, tile in ox.unroll(enumerate(tiles)):
                ox.tma.store(y, (top + self.band * rows, left + number * DEPTH), tile)
            ox.tma.commit()
            ox.tma.wait(only_reads=True)


def gathered_conv(
    x: ox.Array,
    w: ox.Array,
    y: ox.Mut,
    plan: Gathering,
    across: Divisor,
    tile: ox.Const[tuple[int, int]],
    vector: ox.Const[int],
) -> None:
    """`x` is flat, `w` has a column for each filter, and `y` is `across` tiles wide."""
    top, left = (at * side for at, side in zip(across.divide(ox.block_idx.x), tile, strict=True))
    lefts = ox.Tiles(STAGES, (tile[0], DEPTH), x.dtype)
    rights = ox.Tiles(STAGES, (DEPTH, tile[1]), x.dtype, "F")
    pixels, steps = Gatherer(x, plan, vector, top, tile[0]), divide_up(len(w), DEPTH)
    sums = (WarpgroupSums if ox.target.has("wgmma") else WarpSums)(tile[1])

    def fetch(step: int) -> None:
        if step < steps:
            pixels.fetch(lefts[step % STAGES], step)
            ox.cp_async.load(rights[step % STAGES], w, (step * DEPTH, left))
        ox.cp_async.commit()

    ox.grid.wait_for_previous()
    for step in ox.unroll(range(STAGES - 1)):
        fetch(step)
    for step in range(steps):
        ox.cp_async.wait(pending=STAGES - 2)
        # This starts with a barrier, after which the last step's stage is free.
        ahead = functools.partial(fetch, step + STAGES - 1)
        sums.add(lefts[step % STAGES], rights[step % STAGES], ahead)
    sums.store(y, top, left, lefts)


@functools.cache
def kernel_for(tile: tuple[int, int]) -> ox.Kernel:
    blocks = 2 if min(tile) > DEPTH else 3  # As many as shared memory has room for.
    threads = THREADS_PER_ROW * tile[0]
    return ox.kernel(gathered_conv, block=threads, min_blocks=blocks, negative_indices=False)
