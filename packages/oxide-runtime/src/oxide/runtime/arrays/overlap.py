"""Whether elements share bytes. No memory is read, so any device's addresses will do."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.arrays.layout import Layout
from oxide.runtime.arrays.raw import array_at

T = TypeVar("T")

_ANY_ADDRESS = 1 << 60

# The exact problem is NP-complete. Views made by slicing need only a few steps.
_MAX_STEPS = 1_000_000


def overlaps(first: Layout, second: Layout, distance: int) -> bool:
    """Say whether two arrays share a byte when the second starts `distance` bytes later."""
    if distance + second.low >= first.high or distance + second.high <= first.low:
        return False
    return _interleaved_overlap(first, second, distance)


def overlaps_itself(layout: Layout) -> bool:
    """Say whether two of an array's elements share a byte."""
    if layout.overlaps_itself is None:
        layout.overlaps_itself = layout.size > 1 and not layout.is_dense and _repeats(layout)
    return layout.overlaps_itself


def group_by_span(items: Iterable[T], place: Callable[[T], tuple[int, Layout]]) -> list[list[T]]:
    """Group the arrays whose spans intersect, lowest first. `place` gives an address and layout."""
    spans = []
    for item in items:
        address, layout = place(item)
        spans.append((address + layout.low, address + layout.high, item))
    groups: list[list[T]] = []
    end = 0
    for low, high, item in sorted(spans, key=lambda span: span[0]):
        if not groups or low >= end:
            groups.append([])
        groups[-1].append(item)
        end = max(end, high)
    return groups


@lru_cache(maxsize=1024)
def _interleaved_overlap(first: Layout, second: Layout, distance: int) -> bool:
    return _share(array_at(_ANY_ADDRESS, first), array_at(_ANY_ADDRESS + distance, second))


def _repeats(layout: Layout) -> bool:
    # Two indices first differ along some axis. Shifting both puts one of them at 0 there.
    array = array_at(_ANY_ADDRESS, layout)
    while array.ndim:
        if _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _share(first: NDArray[Any], second: NDArray[Any]) -> bool:
    solve: Any = np.shares_memory  # NumPy's annotation allows no step limit
    try:
        return bool(solve(first, second, max_work=_MAX_STEPS))
    except (np.exceptions.TooHardError, OverflowError):
        return True
