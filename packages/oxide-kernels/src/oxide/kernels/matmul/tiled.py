"""A matmul for any chip, dtype and strides, without the tensor cores.

Each thread adds up some patches of 4 by 4. While it works on one slice of the operands in shared
memory, its share of the next is on the way to its registers.
"""

from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.indexing import divide_up
from oxide.kernels.matmul.batches import matrices_at, put, split_position
from oxide.kernels.matmul.warps import tile_corner, tiles_in

SIDE, PATCH = 16, 4
SPAN = SIDE * PATCH
"""The block's threads cover a square of this side with one patch each."""
THREADS = SIDE * SIDE


class Slices:
    """Two buffers for slices of a matrix whose rows run along the depth, and this thread's share.

    It reads down the columns if `is_transposed`, and else along the rows.
    """

    def __init__(
        self, matrix: Any, first: int, width: int, is_transposed: bool, dtype: Any
    ) -> None:
        self.matrix, self.first, self.is_transposed = matrix, first, is_transposed
        self.depth = THREADS * PATCH // width
        # The padding puts the elements of one column in different banks.
        self.buffers = ox.shared((2, self.depth, width + PATCH), dtype)
        line, at = divmod(ox.block.rank * PATCH, self.depth if is_transposed else width)
        self.row, self.col = (at, line) if is_transposed else (line, at)

    def fetch(self, step: int) -> tuple[Any, ...]:
        """This thread's elements of a slice, with zeros beyond the matrix."""
        row, col = step * self.depth + self.row, self.first + self.col
        lines, line, at = (
            (self.matrix.T, col, row) if self.is_transposed else (self.matrix, row, col)
        )
        if 0 <= line < len(lines) and at >= 0:
            return ox.load_vector(lines[line], at, PATCH, fill=0)
        return (lines.dtype.type(0),) * PATCH

    def keep(self, step: int, elements: tuple[Any, ...]) -> None:
        buffer = self.buffers[step % 2]
        values = [buffer.dtype.type(element) for element in elements]
        if self.is_transposed:
            for down, value in enumerate(values):
                buffer[self.row + down, self.col] = value
        else:
            ox.store_vector(buffer[self.row], self.col, values)

    def read(self, step: int, row: int, starts: list[int]) -> list[Any]:
        line = self.buffers[step % 2, row]
        return [value for start in starts for value in ox.load_vector(line, start, PATCH)]


@ox.kernel(block=THREADS, min_blocks=2, negative_indices=False)
def tiled_matmul(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    epilogue: Any,
    side: ox.Const[int],
    orders: ox.Const[str],
    accumulator: ox.Const[Any],
) -> None:
    """A block's tile has this `side`. `orders` has the "C" or "F" in which to read each operand."""
    assert a.shape[-1] == b.shape[-2]
    batch, position = split_position(c, ox.block_idx.x, tiles_in(c.shape, (side, side)))
    top, left = tile_corner(position, c.shape, (side, side))
    a, b, c = matrices_at(batch, a, b, c)
    lefts = Slices(a.T, top, side, orders[0] == "C", accumulator)
    rights = Slices(b, left, side, orders[1] == "F", accumulator)

    # A warp has 4 by 8 patches, so each of its reads from shared memory takes one cycle.
    warp, lane = divmod(ox.block.rank, ox.warp.size)
    y, x = warp // 2 * 4 + lane // 8, warp % 2 * 8 + lane % 8
    downs = [first + y * PATCH for first in range(0, side, SPAN)]
    acrosses = [first + x * PATCH for first in range(0, side, SPAN)]
    totals = np.zeros((len(downs) * PATCH, len(acrosses) * PATCH), accumulator)

    lefts.keep(0, lefts.fetch(0))
    rights.keep(0, rights.fetch(0))
    for step in range(divide_up(a.shape[1], lefts.depth)):
        ox.block.sync()
        next_left, next_right = lefts.fetch(step + 1), rights.fetch(step + 1)
        for k in ox.unroll(range(lefts.depth)):
            from_a, from_b = lefts.read(step, k, downs), rights.read(step, k, acrosses)
            for i, p in enumerate(from_a):
                for j, q in enumerate(from_b):
                    totals[i, j] += p * q
        lefts.keep(step + 1, next_left)
        rights.keep(step + 1, next_right)

    for i in ox.unroll(range(totals.shape[0])):
        for j in ox.unroll(range(totals.shape[1])):
            row, col = downs[i // PATCH] + i % PATCH, acrosses[j // PATCH] + j % PATCH
            put(c, epilogue, totals[i, j], top + row, left + col)
