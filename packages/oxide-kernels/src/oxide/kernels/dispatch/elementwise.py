"""The library's one elementwise kernel, and the choice of its axes.

The kernel is plain: one thread for each element. The compiler coarsens it: it takes vectors along
x, transposes an operand that is contiguous along y in registers, and shares broadcast loads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import Shape, ceil_div, coalesced_shape, unravel

MAX_X = 2**31 - 2**25
"""Threads. A launch with many more along x is not coarsened."""
MAX_BLOCKS = 2**16 - 1
"""Along y or z of a grid."""
MAX_UNROLLED = 8
"""One thread takes all of a last axis up to this long, such as the 3 of `(n, 3)`."""
MIN_Y = 32
"""A shorter axis along y would leave the compiler only small blocks."""
X_CHUNK, Y_CHUNK = 2**20, 2**12
"""The lengths into which a longer axis is split. No block reaches past the end of one."""


class Indexing(NamedTuple):
    """How a thread finds its elements. It is a compile-time constant."""

    rank: int
    """Of the launch. Its first axis stands for as many leading axes as need be."""
    split: tuple[int, int] | None
    """An axis that is launched as two, and the length of the second."""
    unrolled: int
    """The length of the last axis if each thread takes all of it, and otherwise 0."""
    axes: tuple[tuple[int, ...] | None, ...]
    """For each operand, the axes that it is not broadcast along, or `None` for a number."""


@ox.kernel
def map_elements(
    f: Callable[..., Sequence[Any]],
    operands: tuple[Any, ...],
    outputs: tuple[ox.Mut, ...],
    leading: Shape,
    indexing: ox.Const[Indexing],
) -> None:
    """Every element is loaded before any is stored, so an output may be an operand."""
    rank, split, shape = indexing.rank, indexing.split, outputs[0].shape
    at: tuple[int, ...] = (
        (ox.index(),) if rank == 1 else ox.index_2d() if rank == 2 else ox.index_3d()
    )
    # A first index beyond its length comes of a thread beyond the end. `max` spares a check.
    at = (*unravel(at[0], tuple(max(length, 1) for length in leading)), *at[1:])
    if split is not None:
        axis, chunk = split
        at = (*at[:axis], at[axis] * chunk + at[axis + 1], *at[axis + 2 :])
    for index, length in ox.unroll(zip(at, shape, strict=False)):
        if index >= length:
            return

    def elements(at: tuple[int, ...]) -> list[Any]:
        return [
            x if axes is None else x[tuple(at[axis] for axis in axes)]
            for x, axes in zip(operands, indexing.axes, strict=True)
        ]

    places = [(*at, k) for k in range(indexing.unrolled)] if indexing.unrolled else [at]
    loaded = [elements(place) for place in places]
    for place, arguments in ox.unroll(zip(places, loaded, strict=True)):
        for out, value in ox.unroll(zip(outputs, f(*arguments), strict=True)):
            out[place] = out.dtype.type(value)


def map_launch(
    f: Callable[..., Sequence[Any]], operands: Sequence[Any], outputs: Sequence[rt.ArrayView]
) -> tuple[rt.Launch, tuple[Any, ...]]:
    """The launch and its arguments. An operand is a number, or broadcasts to the outputs' shape."""
    inputs = [x.broadcast_to(outputs[0].shape) for x in operands if type(x) is rt.ArrayView]
    arrays = _arranged([*outputs, *inputs])
    shape, rest = arrays[0].shape, iter(arrays[len(outputs) :])
    axes: list[tuple[int, ...] | None] = []
    passed = []
    for operand in operands:
        if type(operand) is rt.ArrayView:
            x = next(rest)
            axes.append(tuple(axis for axis, stride in enumerate(x.strides) if stride))
            passed.append(x[tuple(slice(None) if stride else 0 for stride in x.strides)])
        else:
            axes.append(None)
            passed.append(operand)

    unrolled = _unrolled(shape)
    shape = shape[:-1] if unrolled else shape
    lengths, split = _split(shape)
    rank = min(len(lengths), 3)
    if rank > 1 and (lengths[-1] > MAX_X or max(lengths[-2], math.prod(lengths[:-2])) > MAX_BLOCKS):
        lengths, split, rank = shape, None, 1
    first = lengths[: len(lengths) - rank + 1]
    launch = map_elements.over((math.prod(first), *lengths[len(first) :]))
    indexing = Indexing(rank, split, unrolled, tuple(axes))
    return launch, (f, tuple(passed), tuple(arrays[: len(outputs)]), first, indexing)


def _arranged(arrays: list[rt.ArrayView]) -> list[rt.ArrayView]:
    """With the fewest axes, in the order of the first array's memory, but for the one along y.

    That is one along which another array is contiguous, if there is any, or else a long one.
    """
    strides = arrays[0].strides
    rising = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    arrays = [x[rising].transpose(order) for x in arrays]
    shape = coalesced_shape(arrays, range(len(order))) or (1,)
    arrays = [x.reshape(shape) for x in arrays]
    outer = range(len(shape) - (2 if _unrolled(shape) else 1))
    if len(outer) < 2:
        return arrays
    longest = max(outer, key=lambda axis: shape[axis])
    # An array that is broadcast along the last axis is read too seldom for its order to matter.
    units = (x.spec.unit_axis for x in arrays if x.strides[-1])
    y = outer[-1] if shape[outer[-1]] >= MIN_Y else longest
    y = next((axis for axis in units if axis is not None and axis in outer), y)
    if math.prod(shape[axis] for axis in outer if axis != y) > MAX_BLOCKS:
        y = longest
    order = [*(axis for axis in outer if axis != y), y, *range(len(outer), len(shape))]
    return [x.transpose(order) for x in arrays]


def _unrolled(shape: Shape) -> int:
    return shape[-1] if len(shape) > 1 and shape[-1] <= MAX_UNROLLED else 0


def _split(shape: Shape) -> tuple[Shape, tuple[int, int] | None]:
    """The lengths to launch, with x or y split in two if it is too long."""
    for axis, most, chunk in (
        (len(shape) - 1, MAX_X, X_CHUNK),
        (len(shape) - 2, MAX_BLOCKS, Y_CHUNK),
    ):
        if axis >= 0 and shape[axis] > most:
            parts = ceil_div(shape[axis], chunk), chunk
            return (*shape[:axis], *parts, *shape[axis + 1 :]), (axis, chunk)
    return shape, None
