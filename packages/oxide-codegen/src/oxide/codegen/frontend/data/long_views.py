"""Assignment and in-place operators on views of any length, in the kernel language.

NumPy acts as if it read every operand before it wrote anything. A thread has no room for a copy of
a long view, so where an operand overlaps the target, the order of the writes gives that result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_OVERLAP = (
    "these views overlap in a way that needs a copy, and are too long for a thread to hold:"
    " copy one to another array first"
)


class Operand(NamedTuple):
    """A view with the target's shape."""

    view: Any
    gap: Any
    """The bytes from the target's start to its own, or `None` if the two cannot overlap."""


def update(target: Any, function: Callable[..., Any], operands: tuple[Operand, ...]) -> None:
    """Store `function` of the operands' elements at each position of `target`."""
    clashes = [_clashes(target, operand) for operand in operands]
    for index in _indices(target, operands, clashes):
        target[index] = function(*[operand.view[index] for operand in operands])


def copy(target: Any, convert: Callable[[Any], Any], source: Operand) -> None:
    """`target[...] = source`, which may also repeat or reverse a part of `target`."""
    if source.gap is None:
        update(target, convert, (source,))
        return
    clashes = _clashes(target, source)
    pairs = tuple(zip(target.strides, source.view.strides, strict=True))
    repeats = [clashes and its == 0 for _, its in pairs]
    flips = [clashes and its != 0 and (own < 0) != (its < 0) for own, its in pairs]
    # Copy one item of each repeated axis, and each reversed axis forwards. Then mend the target.
    sizes = tuple(zip(target.shape, repeats, strict=True))
    first = tuple(slice(min(length, 1) if repeated else length) for length, repeated in sizes)
    forwards = tuple(slice(None, None, -1 if flip else 1) for flip in flips)
    gap = source.gap
    for length, (_, stride), flip in zip(target.shape, pairs, flips, strict=True):
        gap += (np.int64(length) - 1) * stride * flip
    part = target[first]
    update(part, convert, (Operand(source.view[forwards][first], gap),))
    for axis, flip in enumerate(flips):
        if flip:
            _reverse(part, axis)
    if any(repeats):
        for index in _in_c_order(target.shape):
            origin = tuple(0 if one else at for at, one in zip(index, repeats, strict=True))
            target[index] = target[origin]


def _reverse(view: Any, axis: int) -> None:
    shape = view.shape
    for index in _in_c_order((*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])):
        mirror = (*index[:axis], shape[axis] - 1 - index[axis], *index[axis + 1 :])
        kept = view[index]
        if isinstance(kept, (np.ndarray, np.void)):  # A record is a view.
            kept = kept.copy()
        view[index], view[mirror] = view[mirror], kept


def _in_c_order(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    for at in range(shape[0]):
        if len(shape) == 1:
            yield (at,)
        else:
            for rest in _in_c_order(shape[1:]):
                yield (at, *rest)


def _extent(view: Any) -> tuple[Any, Any]:
    """Where its bytes begin and end, from its start."""
    low, high = np.int64(0), np.int64(view.itemsize)
    for length, stride in zip(view.shape, view.strides, strict=True):
        reach = (np.int64(length) - 1) * stride
        low, high = low + np.minimum(reach, 0), high + np.maximum(reach, 0)
    return low, high


def _clashes(target: Any, operand: Operand) -> bool:
    """Whether writing one element of `target` may change another position of the operand."""
    view, gap = operand
    if gap is None:
        return False
    (low, high), (first, last) = _extent(target), _extent(view)
    is_same = (gap == 0) & (view.itemsize == target.itemsize)
    for length, own, its in zip(target.shape, target.strides, view.strides, strict=True):
        is_same &= (own == its) | (length == 1)
    return bool((gap + first < high) & (low < gap + last) & ~is_same & (target.size > 0))


def _indices(
    target: Any, operands: tuple[Operand, ...], clashes: Sequence[bool]
) -> Iterator[tuple[int, ...]]:
    if not any(clashes):
        yield from _in_c_order(target.shape)
        return
    # Count through the target by rising address. As in `memmove`, the positions that read ahead go
    # forwards, and then those that read behind go backwards. Those that read themselves go last.
    is_fortran = abs(target.strides[0]) < abs(target.strides[-1])
    for operand, clash in zip(operands, clashes, strict=True):
        if clash and not (
            _rises(target, target, is_fortran) and _rises(operand.view, target, is_fortran)
        ):
            raise ValueError(_OVERLAP)
    for turn in range(3):
        for count in range(target.size):
            index = _unravel(target.size - 1 - count if turn == 1 else count, target, is_fortran)
            ahead = behind = False
            for operand, clash in zip(operands, clashes, strict=True):
                if clash:
                    lead = operand.gap + _offset(operand.view, index) - _offset(target, index)
                    ahead, behind = ahead or bool(lead > 0), behind or bool(lead < 0)
                    if operand.view.itemsize != target.itemsize or 0 < abs(lead) < target.itemsize:
                        raise ValueError(_OVERLAP)
            if ahead and behind:
                raise ValueError(_OVERLAP)
            if turn == (0 if ahead else 1 if behind else 2):
                yield index


def _innermost_first(items: tuple[Any, ...], is_fortran: bool) -> tuple[Any, ...]:
    return items if is_fortran else items[::-1]


def _rises(view: Any, target: Any, is_fortran: bool) -> bool:
    """Whether its address never falls from one position to the next, in `_unravel`'s order."""
    axes = tuple(zip(target.shape, target.strides, view.strides, strict=True))
    reach, rises = np.int64(0), True
    for length, direction, stride in _innermost_first(axes, is_fortran):
        step = np.int64(-stride if direction < 0 else stride)
        rises = rises and (length == 1 or bool(step >= reach))
        reach += (np.int64(length) - 1) * step
    return rises


def _unravel(count: int, target: Any, is_fortran: bool) -> tuple[int, ...]:
    axes, index = tuple(zip(target.shape, target.strides, strict=True)), []
    for length, stride in _innermost_first(axes, is_fortran):
        count, at = divmod(count, length)
        index.append(length - 1 - at if stride < 0 else at)
    return _innermost_first(tuple(index), is_fortran)


def _offset(view: Any, index: tuple[int, ...]) -> Any:
    return sum(np.int64(at) * stride for at, stride in zip(index, view.strides, strict=True))
