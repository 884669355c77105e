"""Binary search and sorting, in sequences of any length."""

import bisect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, sequences
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.library.routines import implements
from oxide.codegen.frontend.library.routines.operands import (
    along,
    as_numbers,
    axis_of,
    broadcasting,
    constants,
    expect,
    fixed,
    is_small,
    items,
    refuse,
    rows,
    select,
)
from oxide.codegen.frontend.library.routines.reductions import mean_dtype, reduced
from oxide.codegen.frontend.library.routines.summation import accumulator
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array, Scalar


def _partition_point(is_past: Callable[[int], Any], low: int, high: int) -> int:
    """The first position from `low` that `is_past` the one sought, or `high`."""
    while low < high:
        middle = low + (high - low >> 1)
        low, high = (low, middle) if is_past(middle) else (middle + 1, high)
    return low


def _bisect(is_past: Callable[[Any], Any], a: Any, lo: int, hi: int | None, key: Any) -> int:
    lo, hi = operator.index(lo), -1 if hi is None else operator.index(hi)
    expect(lo >= 0, ValueError, "lo must be non-negative")
    hi = len(a) if hi == -1 else hi  # As in CPython.
    return _partition_point(lambda at: is_past(a[at] if key is None else key(a[at])), lo, hi)


@implements(bisect.bisect_left)
def _bisect_left(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
    return _bisect(lambda item: not item < x, a, lo, hi, key)


@implements(bisect.bisect_right)
def _bisect_right(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
    return _bisect(lambda item: x < item, a, lo, hi, key)


def _is_before(a: Any, b: Any) -> Any:
    """NumPy's sort order, in which NaN is last."""
    return (a < b) | (b != b) & (a == a)


def _reals(a: Any) -> Any:
    a = as_numbers(a)
    if a.dtype.kind == "c":
        refuse("in a kernel, this needs real numbers", "take `.real` and `.imag` in turn")
    return a


@primitive
def _searchable(cx: Context, a: Any) -> Any:
    """A vector of real numbers. A tuple or a list stays a tuple, which needs no local memory."""
    if (listed := sequences.elements(cx, a)) and all(map(kind_of, listed)):
        return cx.call(items, a)
    if len((array := cx.call(_reals, a)).shape) != 1:
        raise cx.python_error(ValueError, f"this needs a 1-d array, not {describe(array)}")
    return array


def _insertion_point(a: Any, is_left: bool, v: Any) -> Any:
    # NumPy makes an array of the value, so a Python number does not take the array's dtype.
    v = v if isinstance(v, np.generic) else np.float64(v) if type(v) is float else np.int64(v)
    if isinstance(v, np.complexfloating):
        refuse("in a kernel, `searchsorted` needs real numbers")

    def is_past(at: int) -> Any:
        return not _is_before(a[at], v) if is_left else _is_before(v, a[at])

    return np.intp(_partition_point(is_past, 0, len(a)))


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if constants(side, "`side`") not in ("left", "right"):
        refuse('`side` must be "left" or "right"')
    return broadcasting(partial(_insertion_point, _searchable(a), side == "left"), v)


def _interpolated(xp: Any, fp: Any, left: Any, right: Any, x: Any) -> Any:
    x, last = np.float64(x), len(xp) - 1
    at = _partition_point(lambda at: x < np.float64(xp[at]), 0, len(xp)) - 1
    if at < 0:
        return np.float64(fp[0] if left is None else left)
    x0, y0 = np.float64(xp[at]), np.float64(fp[at])
    if at == last:
        if right is not None and x > x0:
            return np.float64(right)
        return x if x != x and last > 0 else y0
    if x == x0:
        return y0
    x1, y1 = np.float64(xp[at + 1]), np.float64(fp[at + 1])
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    if y != y:  # An end is infinite, so try from the other.
        y = slope * (x - x1) + y1
    return y0 if y != y and y0 == y1 else y


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    xp, fp = _searchable(xp), _searchable(fp)
    expect(len(xp) == len(fp), ValueError, "fp and xp are not of the same length")
    expect(len(xp) > 0, ValueError, "array of sample points is empty")
    return broadcasting(partial(_interpolated, xp, fp, left, right), x)


@primitive
def _comparators(cx: Context, count: int) -> tuple[tuple[int, int], ...]:
    """The pairs of positions that Batcher's odd-even merge sort orders in turn."""
    pairs, run = [], 1
    while run < count:
        for gap in (run >> shift for shift in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                lows = range(start, min(start + gap, count - gap))
                pairs += [(n, n + gap) for n in lows if n // (2 * run) == (n + gap) // (2 * run)]
        run *= 2
    return tuple(pairs)


def _ordered(is_before: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return select(is_before(b, a), (b, a), (a, b))


def _network_sorted(values: Any, is_before: Callable[[Any, Any], Any] = _is_before) -> list[Any]:
    """A sorting network, which has no branch and no run-time index, and so stays in registers."""
    wires = list(values)
    for low, high in unroll(_comparators(len(wires))):
        wires[low], wires[high] = _ordered(is_before, wires[low], wires[high])
    return wires


def _heapsort(a: Any) -> None:
    count = len(a)
    # The first steps build the heap, and each of the others moves its top to the end.
    for step in range(count + count // 2 - 1, 0, -1):
        parent, end = (step - count, count) if step >= count else (0, step)
        if step < count:
            a[0], a[end] = a[end], a[0]
        sinking = a[parent]
        while (child := 2 * parent + 1) < end:
            if child + 1 < end and _is_before(a[child], a[child + 1]):
                child += 1
            if not _is_before(sinking, a[child]):
                break
            a[parent], parent = a[child], child
        a[parent] = sinking


@primitive
def _held_if_short(cx: Context, a: Array) -> Array:
    """`a` with a constant shape, if it is small and has no length that could vary in a launch."""
    varies = any(isinstance(n, Scalar) and not isinstance(n.value, ir.Parameter) for n in a.shape)
    return a if varies else arrays.short_view(cx, a)


@implements(np.ndarray.sort)
def _sort_in_place(a: Any, axis: int = -1) -> None:
    a = np.moveaxis(_held_if_short(_reals(a)), axis_of(axis, a.ndim), -1)
    if is_small(a):
        a[...] = along(_network_sorted, a, a.ndim - 1, a.dtype, a.shape[-1])
    else:
        for (row,) in rows(a):
            _heapsort(row)


@implements(np.sort)
def _sort(a: Any, axis: int | None = -1) -> Any:
    copy = _reals(a).flatten() if axis is None else _reals(a).copy()
    _sort_in_place(copy, -1 if axis is None else axis)
    return copy


def _is_stably_before(a: tuple[Any, Any], b: tuple[Any, Any]) -> Any:
    return _is_before(a[0], b[0]) | ~_is_before(b[0], a[0]) & (a[1] < b[1])


def _ranks(values: tuple[Any, ...]) -> list[Any]:
    pairs = [(x, np.uint8(at)) for at, x in enumerate(values)]
    return [at for _, at in _network_sorted(pairs, _is_stably_before)]


@implements(np.argsort)
def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """It is stable, and so right for every `kind`."""
    if constants(kind, "`kind`") not in (None, "quicksort", "mergesort", "heapsort", "stable"):
        refuse("`kind` must name one of NumPy's sorts")
    a = _reals(a).flatten() if axis is None else fixed(_reals(a))
    axis = axis_of(-1 if axis is None else axis, a.ndim)
    return along(_ranks, a, axis, np.dtype(np.intp), a.shape[axis])


def _middle(cls: Any, a: Any) -> Any:
    ordered = _network_sorted(items(a))
    if not ordered:
        return cls(np.nan)
    low, high, last = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2], ordered[-1]
    middle = cls(low) if len(ordered) % 2 else (cls(low) + cls(high)) / 2
    return select(last != last, cls(last), middle)


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = _reals(a)
    dtype = mean_dtype(a)
    return reduced(partial(_middle, accumulator(dtype)), a, axis, keepdims, dtype)
