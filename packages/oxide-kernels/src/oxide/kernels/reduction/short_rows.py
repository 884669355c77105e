"""Reduces short rows that follow one another in memory, whatever their length.

A block copies many into shared memory, in whole vectors, and then a thread takes each row.
"""

from typing import Any

import oxide.lang as ox
from oxide.kernels.reduction.batches import Batch, load_elements
from oxide.kernels.reduction.monoids import Monoid
from oxide.kernels.reduction.tuning import THREADS, VECTOR_LOADS

VECTORS = THREADS * VECTOR_LOADS
"""In a tile."""
BATCH = 4
"""The elements that a thread takes from it at once, if they are not a vector."""


@ox.kernel(block=THREADS, negative_indices=False)
def reduce_short_rows(
    monoid: Monoid,
    inputs: Any,
    outputs: Any,
    row_length: ox.u16,
    rows_per_block: ox.u16,
    width: ox.Const[int],
    is_whole: ox.Const[bool],
) -> None:
    """The arrays are flat. A vector has `width` elements, and a row `is_whole` vectors or not."""
    ox.grid.wait_for_previous()
    length, first_row = int(row_length), ox.block_idx.x * int(rows_per_block)
    rows = min(int(rows_per_block), max(len(outputs[0]) - first_row, 0))
    tiles = [staged(array, first_row * length, rows * length, width) for array in inputs]
    ox.block.sync()

    for row in ox.block.stride(rows):
        state = monoid.identity
        for start in range(0, length, width if is_whole else BATCH):
            # The remainders change nothing, but spare the checks.
            at = (row * length + start) % (VECTORS * width)
            if is_whole:
                batch = Batch(load_elements(tiles, [at & -width], width), [True] * width, start)
            else:
                present = [k == 0 or start + k < length for k in range(BATCH)]
                elements = [
                    load_elements(tiles, [at + k], 1)[0] if present[k] else monoid.padding(tiles)
                    for k in range(BATCH)
                ]
                batch = Batch(elements, present, start)
            state = monoid.combine(state, monoid.fold(batch))
        for output, number in zip(outputs, monoid.finish(state), strict=True):
            output[first_row + row] = output.dtype.type(number)


def staged(array: Any, first: int, count: int, width: int) -> Any:
    """Shared memory that begins with `count` elements from `first`, once the block has met."""
    tile = ox.shared(VECTORS * width + BATCH, array.dtype)
    starts = [(load * THREADS + ox.block.rank) * width for load in range(VECTOR_LOADS)]
    nothing = (array.dtype.type(0),) * width
    vectors = [
        ox.load_vector(array, first + start, width, fill=0) if start < count else nothing
        for start in starts
    ]
    for start, vector in zip(starts, vectors, strict=True):
        ox.store_vector(tile, start, vector)
    return tile
