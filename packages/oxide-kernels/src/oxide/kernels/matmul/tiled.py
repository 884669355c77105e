"""A matmul for any chip, dtype and strides, without the tensor cores.

Each thread adds up some patches of 4 by 4. While it works on one slice of the operands in shared
memory, its share of the next is on the way to its registers.
"""

from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.batches import matrices_at, put, split_position
from oxide.kernels.matmul.warps import tile_corner, tiles_in

SIDE, PATCH, DEPTH = 16, 4, 16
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
        # The padding puts the elements of one column in different banks.
        self.buffers = ox.shared((2, DEPTH, width + PATCH), dtype)
        starts = range(0, DEPTH * width, THREADS * PATCH)
        length = DEPTH if is_transposed else width
        line, at = divmod(ox.block.rank * PATCH, length)
        self.places = [self.turned(line + start // length, at) for start in starts]

    def turned(self, first: int, second: int) -> tuple[int, int]:
        return (second, first) if self.is_transposed else (first, second)

    def fetch(self, step: int) -> tuple[Any, ...]:
        """This thread's runs of a slice, with zeros beyond the matrix."""
        lines = self.matrix.T if self.is_transposed else self.matrix
        top, left = step * DEPTH, self.first
        places = [self.turned(top + row, left + col) for row, col in self.places]
        (first, at), (last, _) = places[0], places[-1]
        if (first >= 0) & (last < len(lines)) & (at >= 0) & (at <= lines.shape[1] - PATCH):
            return tuple(ox.load_vector(lines[line], at, PATCH) for line, _ in places)
        zeros = (lines.dtype.type(0),) * PATCH
        return tuple(
            ox.load_vector(lines[line], at, PATCH, fill=0)
            if 0 <= line < len(lines) and at >= 0
            else zeros
            for line, _ in places
        )

    def keep(self, step: int, runs: tuple[Any, ...]) -> None:
        buffer = self.buffers[step % 2]
        for (row, col), run in ox.unroll(zip(self.places, runs, strict=True)):
            values = [buffer.dtype.type(element) for element in run]
            if self.is_transposed:
                for down, value in enumerate(values):
                    buffer[row + down, col] = value
            else:
                ox.store_vector(buffer[row], col, values)

    def read(self, step: int, row: int, starts: list[int]) -> tuple[Any, ...]:
        line = self.buffers[step % 2, row]
        return tuple(value for start in starts for value in ox.load_vector(line, start, PATCH))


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

    def read(step: int, k: int) -> tuple[Any, Any]:
        return lefts.read(step, k, downs), rights.read(step, k, acrosses)

    def add(from_a: Any, from_b: Any) -> None:
        for i, p in ox.unroll(enumerate(from_a)):
            for j, q in ox.unroll(enumerate(from_b)):
                totals[i, j] += p * q

    lefts.keep(0, lefts.fetch(0))
    rights.keep(0, rights.fetch(0))
    ox.block.sync()
    factors = read(0, 0)
    for step in range(divide_up(a.shape[1], DEPTH)):
        next_left, next_right = lefts.fetch(step + 1), rights.fetch(step + 1)
        for k in ox.unroll(range(1, DEPTH)):
            add(*factors)
            factors = read(step, k)
        lefts.keep(step + 1, next_left)
        rights.keep(step + 1, next_right)
        ox.block.sync()
        # The last products hide the next slice's first reads.
        last, factors = factors, read(step + 1, 0)
        add(*last)

    for i in ox.unroll(range(totals.shape[0])):
        for j in ox.unroll(range(totals.shape[1])):
            row, col = downs[i // PATCH] + i % PATCH, acrosses[j // PATCH] + j % PATCH
            put(c, epilogue, totals[i, j], top + row, left + col)
