"""Puts an operand in a layout that the tensor cores' copies can read."""

import math
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import count_parts, divide_up, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.matmul.batches import matrices_at, split_position
from oxide.kernels.matmul.warps import tiles_in

_LINE_BYTES = 128
"""Of the cache. TMA is a third slower on rows that straddle them."""
SIDE, THREADS = 64, 256


def swapped(x: rt.ArrayView) -> rt.ArrayView:
    """Each matrix of a batch, transposed."""
    return x.transpose(*range(x.ndim - 2), -1, -2)


def nearest_order(x: rt.ArrayView) -> str:
    """ "C" if the elements of a row are closer together than those of a column, else "F"."""
    if 1 in x.shape[-2:]:
        return "F" if x.shape[-2] > 1 else "C"
    return "F" if 0 < abs(x.strides[-2]) < abs(x.strides[-1]) else "C"


def aligned_order(x: rt.ArrayView) -> str | None:
    """The order in which the matrices have contiguous, aligned lines that go upwards, if any."""
    axis = x.spec.unit_axis
    if axis is None or axis < x.ndim - 2 or not x.spec.aligned:
        return None
    line = x.shape[axis] * x.dtype.itemsize
    others = (n for n in range(x.ndim) if n != axis and x.shape[n] > 1)
    return None if any(x.strides[n] < line for n in others) else "CF"[x.ndim - 1 - axis]


def line_alignment(x: rt.ArrayView) -> int:
    """In bytes, once it is `arranged`, up to that of the cache's lines."""
    order = aligned_order(x)
    return math.gcd(x.strides[-2 if order == "C" else -1] if order else 0, _LINE_BYTES)


def arranged(
    plan: Plan, x: rt.ArrayView, dtype: DType, order: str | None
) -> tuple[rt.ArrayView, str]:
    """The operand, or a copy of it, in `dtype` and an `aligned_order`: the one given, if any."""
    found = aligned_order(x)
    if found is not None and order in (None, found) and x.dtype == dtype:
        return x, found
    order = order or nearest_order(x)
    lines = x if order == "C" else swapped(x)
    *outer, width = lines.shape
    unit = _LINE_BYTES // dtype.itemsize
    memory = plan.workspace((*outer, round_up(width, unit)), dtype)
    packed = memory[..., :width]
    blocks = count_parts(x, x.ndim - 2) * tiles_in(lines.shape, (SIDE, SIDE))
    plan.launch(copy_tiles.configure(blocks), lines, packed, nearest_order(lines) == "F")
    return packed if order == "C" else swapped(packed), order


@ox.kernel(block=THREADS, negative_indices=False)
def copy_tiles(source: ox.Array, target: ox.Mut, is_transposed: ox.Const[bool]) -> None:
    """Through shared memory, so that each side goes along its own lines."""
    assert source.shape == target.shape
    batch, position = split_position(target, ox.block_idx.x, tiles_in(target.shape, (SIDE, SIDE)))
    top, left = divmod(position, max(divide_up(target.shape[-1], SIDE), 1))
    source, target = matrices_at(batch, source, target)
    tile = ox.shared((SIDE, SIDE + max(4 // source.itemsize, 1)), source.dtype)

    def cells(is_transposed: bool) -> Any:
        for first in ox.unroll(range(0, SIDE * SIDE, THREADS)):
            down, across = divmod(first + ox.block.rank, SIDE)[:: -1 if is_transposed else 1]
            yield down, across, top * SIDE + down, left * SIDE + across

    rows, cols = source.shape
    loaded = [source[min(i, rows - 1), min(j, cols - 1)] for *_, i, j in cells(is_transposed)]
    for (down, across, *_), value in zip(cells(is_transposed), loaded, strict=True):
        tile[down, across] = value
    ox.block.sync()
    for down, across, i, j in cells(False):
        if i < rows and j < cols:
            target[i, j] = target.dtype.type(tile[down, across])
