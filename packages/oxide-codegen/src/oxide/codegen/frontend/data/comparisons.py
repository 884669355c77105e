"""Comparisons of containers, written in the kernel language."""

import operator
from collections.abc import Callable, Iterable
from typing import Any


def compare_sequences(
    holds: Callable[[Any, Any], Any], left: tuple[Any, ...], right: tuple[Any, ...]
) -> Any:
    """The first elements that differ decide, or else the lengths do."""
    only_equality = holds is operator.eq or holds is operator.ne
    if only_equality and len(left) != len(right):
        return holds is operator.ne
    for a, b in zip(left, right, strict=False):
        if not a == b:  # noqa: SIM201
            return holds is operator.ne if only_equality else holds(a, b)
    return holds(len(left), len(right))


def equal_dicts(left: dict[Any, Any], right: dict[Any, Any]) -> bool:
    return len(left) == len(right) and all(key in right and left[key] == right[key] for key in left)


def is_among(container: Iterable[Any], item: Any) -> bool:
    return any(candidate == item for candidate in container)


def in_range(numbers: range, item: Any) -> bool:
    start, stop, step = numbers.start, numbers.stop, numbers.step
    inside = start <= item < stop if step > 0 else stop < item <= start
    return bool(inside) and int(item) % step == start % step


def equal_ranges(left: range, right: range) -> bool:
    count = len(left)
    if count != len(right):
        return False
    return count == 0 or (left.start == right.start and (count == 1 or left.step == right.step))
