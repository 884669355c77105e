"""Finds a run-time key among many constants. The searches are in the kernel language."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.numbers.kinds import kind_of
from oxide.codegen.frontend.values import Scalar

MOST_COMPARISONS = 64
"""With no more keys than this, each is compared in turn."""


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
    """Where the first of `keys` that equals `key` is, or -1."""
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
