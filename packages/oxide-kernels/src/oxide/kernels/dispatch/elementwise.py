"""The library's one elementwise kernel, and the choice of its axes.

The kernel is plain: one thread for each element. The compiler coarsens it: it takes vectors along
x, transposes an operand that is contiguous along y in registers, and shares broadcast loads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import FastUnravel, Shape, ceil_div, coalesced_shape

MAX_X = 2**31 - 2**25
"""Threads. A launch with many more along x is not coarsened."""
MAX_BLOCKS = 2**16 - 1
"""Along y or z of a grid."""
X_CHUNK, Y_CHUNK = 2**20, 2**12
"""The lengths into which a longer axis is split. No block reaches past the end of one."""


class Indexing(NamedTuple):
    """How a thread finds its elements. It is a compile-time constant."""

    rank: int
    """Of the launch. Its first axis stands for as many leading axes as need be."""
    split: tuple[int, int] | None
    """An axis that is launched as two, and the length of the second."""
    axes: tuple[tuple[int, ...] | None, ...]
    """For each operand, the axes that it is not broadcast along, or `None` for a number."""


@ox.kernel
def map_elements(
    f: Callable[..., Sequence[Any]],
    operands: tuple[Any, ...],
    outputs: tuple[ox.Mut, ...],
    leading: FastUnravel | None,
    indexing: ox.Const[Indexing],
) -> None:
    """Every element is loaded before any is stored, so an output may be an operand."""
    rank, split, shape = indexing.rank, indexing.split, outputs[0].shape
    at: tuple[int, ...] = (
        (ox.index(),) if rank == 1 else ox.index_2d() if rank == 2 else ox.index_3d()
    )
    if leading is not None:
        if at[0] >= leading.size:
            return
        at = (*leading.indices(at[0]), *at[1:])
    if split is not None:
        axis, chunk = split
        at = (*at[:axis], at[axis] * chunk + at[axis + 1], *at[axis + 2 :])
    if all(index < length for index, length in zip(at, shape, strict=True)):
        elements = [
            x if axes is None else x[tuple(at[axis] for axis in axes)]
            for x, axes in zip(operands, indexing.axes, strict=True)
        ]
        for out, value in ox.unroll(zip(outputs, f(*elements), strict=True)):
            out[at] = out.dtype.type(value)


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

    lengths, split = _split(shape)
    rank = min(len(lengths), 3)
    if rank > 1 and (lengths[-1] > MAX_X or max(lengths[-2], math.prod(lengths[:-2])) > MAX_BLOCKS):
        lengths, split, rank = shape, None, 1
    first = lengths[: len(lengths) - rank + 1]
    launch = map_elements.over((math.prod(first), *lengths[len(first) :]))
    leading = FastUnravel.of(first) if len(first) > 1 else None
    indexing = Indexing(rank, split, tuple(axes))
    return launch, (f, tuple(passed), tuple(arrays[: len(outputs)]), leading, indexing)


def _arranged(arrays: list[rt.ArrayView]) -> list[rt.ArrayView]:
    """With the fewest axes, in the order of the first array's memory.

    But an axis along which another is contiguous comes second to last, to be launched along y.
    """
    strides = arrays[0].strides
    rising = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    arrays = [x[rising].transpose(order) for x in arrays]
    shape = coalesced_shape(arrays, range(len(order))) or (1,)
    arrays = [x.reshape(shape) for x in arrays]
    if len(shape) < 3:
        return arrays
    outer = range(len(shape) - 1)
    # An array that is broadcast along x is read too seldom for its order to matter.
    units = (x.spec.unit_axis for x in arrays if x.strides[-1])
    y = next((axis for axis in units if axis is not None and axis in outer), outer[-1])
    if math.prod(shape[:-1]) > shape[y] * MAX_BLOCKS:
        y = max(outer, key=lambda axis: shape[axis])
    return [x.transpose(*(axis for axis in outer if axis != y), y, -1) for x in arrays]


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
