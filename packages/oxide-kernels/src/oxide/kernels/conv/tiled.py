"""A convolution for any chip, dtype and strides, without the tensor cores.

A block has a square of pixels by filters, and each thread a patch of that. While it adds up one
slice from shared memory, its share of the next is on the way to its registers.
"""

from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.conv.rules import Window
from oxide.kernels.dispatch.indexing import Unraveller, divide_up

SIDE, PATCH, DEPTH = 64, 4, 16
ACROSS = SIDE // PATCH
THREADS = ACROSS * ACROSS


@ox.kernel(block=THREADS, min_blocks=2, negative_indices=False)
def tiled_conv(
    x: ox.Array,
    w: ox.Array,
    y: ox.Mut,
    window: Window,
    pixels: Unraveller,
    taps: Unraveller,
    accumulator: ox.Const[Any],
) -> None:
    """`pixels` is for the first three axes of `y`, and `taps` for the last three of `w`."""
    assert x.shape[3] == w.shape[3]
    top, left = (SIDE * at for at in divmod(ox.block_idx.x, max(divide_up(len(w), SIDE), 1)))
    # The padding puts the elements of one column in different banks.
    lefts = ox.shared((DEPTH, SIDE + PATCH), accumulator)
    rights = ox.shared((DEPTH, SIDE + PATCH), accumulator)
    down, across = divmod(ox.block.rank, ACROSS)
    lines = [down + first for first in range(0, SIDE, THREADS // DEPTH)]
    places = [pixels.indices(top + line) for line in lines]
    origins = [(image, *window.origin(row, col)) for image, row, col in places]

    def fetch(first: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """One depth, for each of this thread's lines of both operands."""
        tap_row, tap_col, channel = taps.indices(first + across)
        lower, further = window.reach(tap_row, tap_col)
        exists = first + across < taps.size

        def element(array: Any, *at: int) -> Any:
            is_inside = all(0 <= i < n for i, n in zip(at, array.shape[:3], strict=True))
            return accumulator.type(array[(*at, channel)] if exists and is_inside else 0)

        return (
            tuple(element(x, image, row + lower, col + further) for image, row, col in origins),
            tuple(element(w, left + line, tap_row, tap_col) for line in lines),
        )

    totals, coming = np.zeros((PATCH, PATCH), accumulator), fetch(0)
    for first in range(0, taps.size, DEPTH):
        for line, value, weight in ox.unroll(zip(lines, *coming, strict=True)):
            lefts[across, line], rights[across, line] = value, weight
        ox.block.sync()
        coming = fetch(first + DEPTH)
        for depth in ox.unroll(range(DEPTH)):
            values = ox.load_vector(lefts[depth], down * PATCH, PATCH)
            weights = ox.load_vector(rights[depth], across * PATCH, PATCH)
            for i, value in ox.unroll(enumerate(values)):
                for j, weight in ox.unroll(enumerate(weights)):
                    totals[i, j] += value * weight
        ox.block.sync()

    for i in ox.unroll(range(PATCH)):
        if (pixel := top + down * PATCH + i) < pixels.size:
            results = [y.dtype.type(totals[i, j]) for j in range(PATCH)]
            ox.store_vector(y[pixels.indices(pixel)], left + across * PATCH, results, clip=True)
