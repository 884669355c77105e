"""Memory layouts of operands, and the copy that gives one a layout the tensor cores can load.

An order is "C" (row-major) or "F" (column-major). A line is a row or a column, whichever is
contiguous.
"""

from collections.abc import Iterator
from typing import Literal, TypeVar

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div, round_up
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.gemm.config import LINE_BYTES
from oxide.kernels.gemm.schedulers import count_tiles, matrix_at, split_batch, tiles_per_matrix

Order = Literal["C", "F"]
T = TypeVar("T")

COPY_TILE, _COPY_THREADS = 64, 256
_LARGE_COPY = 2**22
"""From so many elements, the compiler transposes whole vectors in registers."""


def oriented(order: Order, row: T, col: T) -> tuple[T, T]:
    """(row, col) as (line, position in the line), or the other way round."""
    return (col, row) if order == "F" else (row, col)


def wrapped(number: int | ox.i64) -> ox.u32:
    """A coordinate as a u32, whose arithmetic has no overflow checks.

    The host keeps every length below `TMA_MAX_LENGTH`, so a negative number is beyond any length.
    """
    return ox.u32(ox.i64(number))


def tma_origin(*coordinates: ox.u32) -> tuple[ox.i32, ...]:
    """`wrapped` coordinates in the signed form that TMA takes."""
    return tuple(each.view(ox.i32) for each in coordinates)


def transposed(x: rt.ArrayView) -> rt.ArrayView:
    """Each matrix of a batch, transposed."""
    return x.transpose(*range(x.ndim - 2), -1, -2)


def nearest_order(x: rt.ArrayView) -> Order:
    """ "C" if the elements of a row are closer together than those of a column, else "F"."""
    if 1 in x.shape[-2:]:
        return "F" if x.shape[-2] > 1 else "C"
    return "F" if 0 < abs(x.strides[-2]) < abs(x.strides[-1]) else "C"


def contiguous_order(x: rt.ArrayView) -> Order | None:
    """The order in which `x` has contiguous lines, if any."""
    axis = x.spec.unit_axis
    return None if axis is None or axis < x.ndim - 2 else "C" if axis == x.ndim - 1 else "F"


def aligned_order(x: rt.ArrayView) -> Order | None:
    """The order in which `x` has contiguous, 16-byte aligned lines at rising addresses, if any."""
    axis = x.spec.unit_axis
    if axis is None or axis < x.ndim - 2 or not x.spec.aligned:
        return None
    line = x.shape[axis] * x.dtype.itemsize
    if any(x.strides[n] < line for n in range(x.ndim) if n != axis and x.shape[n] > 1):
        return None
    return "C" if axis == x.ndim - 1 else "F"


def line_alignment(x: rt.ArrayView) -> int:
    """The alignment in bytes, up to a cache line, of the lines of `aligned_operand(x)`."""
    order = aligned_order(x)
    return rt.symbolic.gcd(x.strides[-2 if order == "C" else -1] if order else 0, LINE_BYTES)


def aligned_operand(
    plan: Plan, x: rt.ArrayView, dtype: DType, order: Order | None, any_alignment: bool = False
) -> tuple[rt.ArrayView, Order]:
    """`x`, or a copy of it, in `dtype` and with an `aligned_order`: `order`, if that is given."""
    found = contiguous_order(x) if any_alignment else aligned_order(x)
    if found is not None and order in (None, found) and x.dtype == dtype:
        return x, found
    order = order or nearest_order(x)
    lines = x if order == "C" else transposed(x)
    *outer, width = lines.shape
    # TMA is a third slower on lines that straddle cache lines.
    pitch = round_up(width, LINE_BYTES // dtype.itemsize)
    copy = plan.workspace((*outer, pitch), dtype)[..., :width]
    copy_matrices(plan, lines, copy)
    return copy if order == "C" else transposed(copy), order


def copy_matrices(plan: Plan, source: rt.ArrayView, target: rt.ArrayView) -> None:
    """Copy a batch of matrices in either order to a row-major one, and convert the elements."""
    has_vectors = aligned_order(source) is not None and aligned_order(target) is not None
    is_large = source.size >= _LARGE_COPY and min(source.shape[-2:]) >= COPY_TILE
    is_vector = source.dtype.itemsize >= VECTOR_BYTES  # Nor would a tile fit every chip.
    if nearest_order(source) == "C" or is_vector or (has_vectors and is_large):
        plan.copy(source, target)
    else:
        launch = transpose_tiles.configure(count_tiles(source, (COPY_TILE, COPY_TILE)))
        plan.launch(launch, source, target)


@hand_tuned(block=_COPY_THREADS)
def transpose_tiles(source: ox.Array, target: ox.Mut) -> None:
    """A tile of a column-major `source` goes through shared memory, so that both sides coalesce."""
    assert source.shape == target.shape
    side = COPY_TILE
    batch, at = split_batch(target, ox.block_idx.x, tiles_per_matrix(target.shape, (side, side)))
    tile_m, tile_n = divmod(at, max(ceil_div(target.shape[-1], side), 1))
    source, target = matrix_at(source, batch), matrix_at(target, batch)
    tile = ox.shared((side, side + max(4 // source.itemsize, 1)), source.dtype)

    def elements(order: Order) -> Iterator[tuple[int, int, int, int]]:
        """This thread's elements: their row and column in the tile, and in the matrix."""
        for first in ox.unroll(range(0, side * side, _COPY_THREADS)):
            row, col = oriented(order, *divmod(first + ox.block.rank, side))
            yield row, col, tile_m * side + row, tile_n * side + col

    rows, cols = source.shape
    loaded = [source[min(i, rows - 1), min(j, cols - 1)] for *_, i, j in elements("F")]
    for (row, col, *_), value in zip(elements("F"), loaded, strict=True):
        tile[row, col] = value
    ox.block.sync()
    for row, col, i, j in elements("C"):
        if i < rows and j < cols:
            target[i, j] = target.dtype.type(tile[row, col])
