"""What each atomic operation leaves in its element. One thread runs at a time, so that is all."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def updated(operation: str, is_global: bool, old: Any, *values: Any) -> Any:
    """All the numbers have the element's type."""
    if operation == "add" and is_global and type(old) is np.float32:
        return _flushed(_flushed(old) + _flushed(*values))
    return _OPERATIONS[operation](old, *values)


def _flushed(number: np.float32) -> np.float32:
    return number * 0 if abs(number) < _SMALLEST_NORMAL else number


def _extreme(choose: Callable[..., Any], old: Any, value: Any) -> Any:
    """A NaN propagates, and -0.0 is less than 0.0."""
    if old != old or value != value:
        return old if old != old else value
    return choose(old, value, key=lambda number: (number, math.copysign(1, number)))


def _skipping_nan(choose: Callable[..., Any], old: Any, value: Any) -> Any:
    return old if value != value else value if old != old else _extreme(choose, old, value)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"min": partial(_extreme, min), "max": partial(_extreme, max)},
    **{"nanmin": partial(_skipping_nan, min), "nanmax": partial(_skipping_nan, max)},
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
    **dict.fromkeys(("store", "exchange"), lambda old, value: value),
    "compare_exchange": lambda old, expected, new: (
        new if np.array(old).tobytes() == np.array(expected).tobytes() else old
    ),
}
