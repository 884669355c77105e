"""The layouts of views: indexing, transposing, reshaping and broadcasting, by NumPy's rules."""

import math
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from oxide.runtime.arrays.layout import Layout, Shape, c_layout, layout_of


def indexed(layout: Layout, key: Any) -> tuple[int, Layout]:
    """Apply a basic index. Return the offset of the view's first element, and its layout."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    used = sum(part is not None and part is not Ellipsis for part in parts)
    if used > len(layout.shape):
        raise IndexError(f"{used} indices are too many for an array of shape {layout.shape}")
    rest = ellipses[0] if ellipses else len(parts)
    parts[rest : rest + 1] = [slice(None)] * (len(layout.shape) - used)

    offset, shape, strides = 0, [], []
    axes = enumerate(zip(layout.shape, layout.strides, strict=True))
    for part in parts:
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        axis, (length, stride) = next(axes)
        if isinstance(part, slice):
            chosen = range(length)[part]
            offset += chosen.start * stride if chosen else 0
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
        else:
            offset += _position(part, axis, length) * stride
    return offset, layout_of(layout.stored, tuple(shape), tuple(strides))


def _position(index: Any, axis: int, length: int) -> int:
    if isinstance(index, bool) or not isinstance(index, int | np.integer):
        raise TypeError(
            f"only integers, slices, None and ... can index this array, not {type(index).__name__}"
        )
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for axis {axis} of length {length}")
    return operator.index(index) % length


@lru_cache(maxsize=1024)
def transposed(layout: Layout, axes: Shape | None) -> Layout:
    """Put the axes in the given order, or reverse them."""
    ndim = len(layout.shape)
    order = range(ndim)[::-1] if axes is None else [a + ndim if a < 0 else a for a in axes]
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"{axes} is not an ordering of {ndim} axes")
    shape = tuple(layout.shape[axis] for axis in order)
    return layout_of(layout.stored, shape, tuple(layout.strides[axis] for axis in order))


@lru_cache(maxsize=1024)
def reshaped(layout: Layout, wanted: Shape) -> Layout:
    """Give the same elements, in C order, another shape. One length may be -1."""
    shape = _resolved(wanted, layout.size)
    if layout.size <= 1:
        return c_layout(layout.stored, shape)

    # Axes that step through memory as one form a run. A new axis must lie within a single run.
    runs: list[tuple[int, int]] = []
    for length, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length > 1:
            runs.append((length, stride))

    strides = []
    left, step = runs.pop(0)
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, step = runs.pop(0)
        if left % length:
            raise ValueError(
                f"an array of shape {layout.shape} and strides {layout.strides} "
                f"cannot be viewed with shape {shape} without a copy"
            )
        strides.append(step)
        left, step = left // length, step * length
    return layout_of(layout.stored, shape, tuple(reversed(strides)))


def _resolved(wanted: Shape, size: int) -> Shape:
    shape = wanted
    if wanted.count(-1) == 1 and (known := -math.prod(wanted)) > 0:
        shape = tuple(size // known if length == -1 else length for length in wanted)
    if math.prod(shape) != size or any(length < 0 for length in shape):
        raise ValueError(f"cannot reshape {size} elements into shape {wanted}")
    return shape


@lru_cache(maxsize=1024)
def broadcast(layout: Layout, shape: Shape) -> Layout:
    """Repeat the elements along new leading axes and along axes of length 1."""
    added = len(shape) - len(layout.shape)
    pairs = list(zip(layout.shape, shape[added:], strict=False))
    if added < 0 or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"cannot broadcast shape {layout.shape} to {shape}")
    kept = [s if have == want else 0 for s, (have, want) in zip(layout.strides, pairs, strict=True)]
    return layout_of(layout.stored, shape, (0,) * added + tuple(kept))
