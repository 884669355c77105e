"""Compares and searches containers. Most of this is written in the kernel language."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_unions
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Scalar


@primitive
def is_match(cx: Context, a: Any, b: Any) -> Any:
    """`a is b or a == b`, which is how containers compare elements. So a NaN matches itself."""

    def test(a: Any, b: Any) -> Any:
        if a is b:
            return True
        for number, constant in ((a, b), (b, a)):
            is_nan = not isinstance(constant, Scalar) and kind_of(constant) and constant != constant
            if is_nan and isinstance(number, Scalar) and python_type(number) is type(constant):
                raise cx.error(
                    "a container matches a NaN only with the same object, and a kernel cannot"
                    " tell whether a run-time number is that",
                    "test it with `math.isnan`",
                )
        return cx.truth(cx.call(operator.eq, a, b))

    return True if a is b else split_unions(cx, (a, b), test)


def compare_sequences(
    holds: Callable[[Any, Any], Any], left: tuple[Any, ...], right: tuple[Any, ...]
) -> Any:
    """Lexicographic comparison: the first elements that differ decide, or else the lengths."""
    only_equality = holds is operator.eq or holds is operator.ne
    if only_equality and len(left) != len(right):
        return holds is operator.ne
    for a, b in zip(left, right, strict=False):
        if not is_match(a, b):
            return holds is operator.ne if only_equality else holds(a, b)
    return holds(len(left), len(right))


def equal_dicts(left: dict[Any, Any], right: dict[Any, Any]) -> bool:
    return len(left) == len(right) and all(
        key in right and is_match(left[key], right[key]) for key in left
    )


def equal_fields(left: tuple[Any, ...], right: tuple[Any, ...]) -> Any:
    """Since Python 3.13, dataclasses compare their fields with `==` alone."""
    return all(a == b for a, b in zip(left, right, strict=True))


def is_among(container: Iterable[Any], item: Any) -> bool:
    return any(is_match(candidate, item) for candidate in container)


def in_range(numbers: range, item: Any) -> bool:
    start, stop, step = numbers.start, numbers.stop, numbers.step
    inside = start <= item < stop if step > 0 else stop < item <= start
    return bool(inside) and int(item) % step == start % step


def equal_ranges(left: range, right: range) -> bool:
    count = len(left)
    if count != len(right):
        return False
    return count == 0 or (left.start == right.start and (count == 1 or left.step == right.step))


MOST_COMPARISONS = 64
"""Up to this many constant keys are searched linearly. More integers get a binary search."""


def can_bisect(keys: Sequence[Any], key: Any) -> bool:
    kind, (low, high) = kind_of(key), ir.I64.bounds
    if len(keys) <= MOST_COMPARISONS or not isinstance(key, Scalar):
        return False
    is_whole = kind is not None and kind.type.is_integer
    return is_whole and all(
        (type(number) is int or isinstance(number, np.integer)) and low <= number <= high
        for number in keys
    )


def position_of(cx: Context, keys: Sequence[Any], key: Any) -> Any:
    """The position of the first of the constant `keys` that equals `key`, or -1."""
    if not can_bisect(keys, key):
        return cx.call(_scan, tuple(keys), key)
    ordered, positions = zip(*sorted((int(n), at) for at, n in enumerate(keys)), strict=True)
    return cx.call(_bisect, ordered, positions, key)


def _scan(keys: tuple[Any, ...], key: Any) -> int:
    for position, candidate in enumerate(keys):
        if key == candidate:
            return position
    return -1


def _bisect(ordered: tuple[int, ...], positions: tuple[int, ...], key: Any) -> int:
    low, high = 0, len(ordered) - 1
    while low < high:
        middle = (low + high) >> 1
        if ordered[middle] < key:
            low = middle + 1
        else:
            high = middle
    return positions[low] if ordered[low] == key else -1
