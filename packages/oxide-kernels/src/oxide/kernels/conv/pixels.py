"""Stores from registers to an NHWC output with any strides."""

from collections.abc import Sequence

from numpy.typing import NDArray

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.tiles import Number, Vector

Pixel = tuple[int | ox.u32, ...]
"""An image, a row and a column, none of which is negative."""


def vector_width(y: rt.ArrayView, width: int) -> int:
    """`width` if the channels of `y` are whole, contiguous and aligned vectors of that, else 1."""
    return width if y.spec.unit_axis == 3 and y.spec.aligned and y.shape[3] % width == 0 else 1


def store_pixels(
    y: ox.Mut,
    pixels: Sequence[Pixel],
    starts: Sequence[int],
    values: Sequence[Vector] | NDArray[Number],
) -> None:
    """Write each pixel's values, in equal vectors at the channels `starts`, where those exist."""
    width = len(values[0]) // len(starts)
    fit = [(start >= 0) & (start <= y.shape[3] - width) for start in starts]

    def store(is_whole: bool) -> None:
        for number, (image, row, col) in ox.unroll(enumerate(pixels)):
            if (image < y.shape[0]) & (row < y.shape[1]) & (col < y.shape[2]):
                for i, start in ox.unroll(enumerate(starts)):
                    vector = [y.dtype.type(values[number][i * width + j]) for j in range(width)]
                    if width > 1 and (is_whole or fit[i]):
                        ox.store_vector(y[image, row, col], start, vector)
                    elif is_whole or fit[i]:
                        y[image, row, col, start] = vector[0]

    # A branch around each store would cost more than a 3x3 filter's products.
    if all(fit):
        store(True)
    elif len(fit) > 1:
        store(False)
