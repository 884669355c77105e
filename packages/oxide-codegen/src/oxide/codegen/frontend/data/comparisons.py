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


def is_among(container: Iterable[Any], item: Any) -> bool:
    return any(candidate == item for candidate in container)


def in_range(numbers: range, item: Any) -> bool:
    start, stop, step = numbers.start, numbers.stop, numbers.step
    inside = start <= item < stop if step > 0 else stop < item <= start
    return bool(inside) and int(item) % step == start % step
