"""Reductions. The reduced axes may have any length, and the others must be short."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.library.routines import implements
from oxide.codegen.frontend.library.routines.operands import (
    alike,
    as_numbers,
    axes_of,
    axis_of,
    constants,
    dtype_named,
    each,
    expect,
    is_integral,
    is_small,
    promoted,
    refuse,
    result,
    sections,
)
from oxide.codegen.frontend.library.routines.summation import accumulator, sum_of


def reduced(reduce: Callable[[Any], Any], a: Any, axis: Any, keepdims: bool, dtype: Any) -> Any:
    """`reduce` of each section of `a` along `axis`, as `dtype`."""
    if not constants(keepdims, "`keepdims`") and axis is None:
        return dtype.type(reduce(a))
    axes = axes_of(axis, a.ndim)
    shape, views = sections(a, axes)
    if keepdims:
        for at in sorted(axes):
            shape = (*shape[:at], 1, *shape[at:])
    return result(shape, [dtype.type(reduce(view)) for view in views], dtype)


def sum_dtype(a: Any, dtype: Any) -> Any:
    if dtype is None and is_integral(a.dtype):
        return np.dtype(np.uint64 if a.dtype.kind == "u" else np.int64)
    return a.dtype if dtype is None else dtype_named(dtype)


def mean_dtype(a: Any, dtype: Any = None) -> Any:
    if dtype is None:
        return np.dtype(np.float64) if is_integral(a.dtype) else a.dtype
    if is_integral(dtype_named(dtype)):
        refuse("in a kernel, a mean needs a `dtype` of floats", "write `a.sum() // a.size`")
    return dtype_named(dtype)


def _total(dtype: Any, a: Any) -> Any:
    return sum_of(lambda x: x, dtype, a)


@implements(np.sum)
def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    dtype = sum_dtype(a, dtype)
    return reduced(partial(_total, dtype), a, axis, keepdims, dtype)


@implements(np.prod)
def _prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    dtype = sum_dtype(a, dtype)
    return reduced(partial(_product, lambda x: x, dtype), a, axis, keepdims, dtype)


def _product(factor: Callable[[Any], Any], dtype: Any, a: Any) -> Any:
    cls = accumulator(dtype)
    product = cls(1)
    for x in each(a):
        product *= factor(cls(x))
    return product


def _average(dtype: Any, a: Any) -> Any:
    return _total(dtype, a) / a.size


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    dtype = mean_dtype(a, dtype)
    return reduced(partial(_average, dtype), a, axis, keepdims, dtype)


@implements(np.average)
def _weighted_mean(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    a, weights = as_numbers(a), as_numbers(weights)
    if weights.ndim != (a.ndim if axis is None else 1):
        refuse("`weights` must be 1-d if there is an `axis`, and otherwise of the array's shape")
    axis = None if axis is None else axis_of(axis, a.ndim)
    dtype = promoted(mean_dtype(a), weights.dtype)
    scale = _total(dtype, weights)
    expect(scale != 0, ZeroDivisionError, "the weights sum to zero")

    def reduce(section: Any) -> Any:
        pair = alike(section, weights, "{} values have {} weights")
        return sum_of(operator.mul, dtype, *pair) / scale

    return reduced(reduce, a, axis, keepdims, dtype)


def squared_magnitude(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if isinstance(x, np.complexfloating) else x * x


def _spread(finish: Any, a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: bool) -> Any:
    """`finish` of the variance, which takes two passes, so that a large mean costs no accuracy."""
    a = as_numbers(a)
    dtype = mean_dtype(a, dtype)

    def reduce(section: Any) -> Any:
        mean = _average(dtype, section)
        squares = sum_of(lambda x: squared_magnitude(x - mean), dtype, section).real
        return finish(squares / type(squares)(max(section.size - ddof, 0)))

    return reduced(reduce, a, axis, keepdims, dtype.type(0).real.dtype)


@implements(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Any:
    return _spread(lambda variance: variance, a, axis, dtype, ddof, keepdims)


@implements(np.std)
def _std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Any:
    return _spread(np.sqrt, a, axis, dtype, ddof, keepdims)


def _or_zero(x: Any) -> Any:
    return x if x == x else type(x)(0)


@implements(np.nansum)
def _nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    dtype = sum_dtype(a, None)
    return reduced(partial(sum_of, _or_zero, dtype), a, axis, keepdims, dtype)


@implements(np.nanprod)
def _nanprod(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    dtype = sum_dtype(a, None)
    reduce = partial(_product, lambda x: x if x == x else type(x)(1), dtype)
    return reduced(reduce, a, axis, keepdims, dtype)


def _mean_and_count(dtype: Any, a: Any) -> tuple[Any, int]:
    """Those of the elements that are not NaN."""
    count = _count(lambda x: x == x, a)
    return sum_of(_or_zero, dtype, a) / count, count


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    dtype = mean_dtype(a)
    return reduced(lambda section: _mean_and_count(dtype, section)[0], a, axis, keepdims, dtype)


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    dtype = mean_dtype(a)

    def reduce(section: Any) -> Any:
        mean, count = _mean_and_count(dtype, section)
        squares = sum_of(
            lambda x: squared_magnitude(x - mean if x == x else type(x)(0)), dtype, section
        ).real
        return squares / type(squares)(count - ddof if count > ddof else np.nan)

    return reduced(reduce, a, axis, keepdims, dtype.type(0).real.dtype)


@implements(np.nanstd)
def _nanstd(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _count(test: Callable[[Any], Any], a: Any) -> int:
    count = np.int64(0)
    for x in each(a):
        count += bool(test(x))
    return int(count)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduced(partial(_count, bool), as_numbers(a), axis, keepdims, np.dtype(np.intp))


def _contains(truth: bool, a: Any) -> bool:
    """Whether an element has this truth. Only a loop is worth leaving early."""
    found = False
    for x in each(a):
        found |= bool(x) == truth
        if not is_small(a) and found:
            break
    return found


@implements(np.any)
def _any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduced(partial(_contains, True), as_numbers(a), axis, keepdims, np.dtype(bool))


@implements(np.all)
def _all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    return reduced(lambda section: not _contains(False, section), a, axis, keepdims, np.dtype(bool))


def _first(a: Any) -> Any:
    expect(a.size > 0, ValueError, "an empty array has no minimum or maximum")
    return a[(0,) * a.ndim]


def _extreme(choose: Any, a: Any, axis: Any, keepdims: bool, initial: Any = None) -> Any:
    a = as_numbers(a)

    def reduce(section: Any) -> Any:
        best = _first(section) if initial is None else a.dtype.type(initial)
        is_repeated = initial is None and is_small(section)
        for x in each(section)[1:] if is_repeated else each(section):
            best = choose(best, x)
        return best

    return reduced(reduce, a, axis, keepdims, a.dtype)


@implements(np.min, np.amin)
def _min(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
    return _extreme(np.minimum, a, axis, keepdims, initial)


@implements(np.max, np.amax)
def _max(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
    return _extreme(np.maximum, a, axis, keepdims, initial)


@implements(np.nanmin)
def _nanmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _extreme(np.fmin, a, axis, keepdims)


@implements(np.nanmax)
def _nanmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _extreme(np.fmax, a, axis, keepdims)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_numbers(a)
    return reduced(lambda section: _max(section) - _min(section), a, axis, keepdims, a.dtype)


def _position(is_least: bool, a: Any) -> Any:
    """Where the first NaN is, or else the first minimum or maximum."""
    best, where, at = _first(a), np.int64(0), np.int64(0)
    for x in each(a):
        if (best == best) & ((x != x) | (x < best if is_least else x > best)):
            best, where = x, at
        at += 1
    return where


def _arg_extreme(is_least: bool, a: Any, axis: Any, keepdims: bool) -> Any:
    a = as_numbers(a)
    axis = None if axis is None else axis_of(axis, a.ndim)
    return reduced(partial(_position, is_least), a, axis, keepdims, np.dtype(np.intp))


@implements(np.argmin)
def _argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _arg_extreme(True, a, axis, keepdims)


@implements(np.argmax)
def _argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _arg_extreme(False, a, axis, keepdims)
