"""Running sums, differences, polynomials, and tests of closeness."""

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.library.routines import implements
from oxide.codegen.frontend.library.routines.operands import (
    alike,
    along,
    as_numbers,
    axis_of,
    broadcasting,
    constants,
    each,
    each_of,
    fixed,
    is_integral,
    is_small,
    items,
    promoted,
    refuse,
    rows,
)
from oxide.codegen.frontend.library.routines.reductions import sum_dtype
from oxide.codegen.frontend.markers import unroll


def _running(combine: Callable[[Any, Any], Any], a: Any, axis: Any, dtype: Any) -> Any:
    a = as_numbers(a).flatten() if axis is None else fixed(as_numbers(a))
    axis, dtype = 0 if axis is None else axis_of(axis, a.ndim), sum_dtype(a, dtype)

    def scan(values: tuple[Any, ...]) -> Any:
        return itertools.accumulate(each_of(dtype.type, values), combine)

    return along(scan, a, axis, dtype, a.shape[axis])


@implements(np.cumsum)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _running(operator.add, a, axis, dtype)


@implements(np.cumprod)
def _cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _running(operator.mul, a, axis, dtype)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = fixed(as_numbers(a))
    axis = axis_of(axis, a.ndim)
    if constants(n, "the order of a difference") < 0:
        refuse("the order of a difference cannot be negative")
    subtract = operator.ne if a.dtype.kind == "b" else operator.sub
    for _ in unroll(range(n)):
        length = max(a.shape[axis] - 1, 0)
        a = along(lambda v: each_of(subtract, v[1:], v), a, axis, a.dtype, length)
    return a


def _horner(p: Any, x: Any) -> Any:
    cls = promoted(p.dtype, np.dtype(type(x))).type
    x, y = cls(x), cls(0)
    for coefficient in each(p):
        y = y * x + cls(coefficient)
    return y


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    p = as_numbers(p)
    if p.ndim != 1:
        refuse("in a kernel, `polyval` needs a vector of coefficients")
    return broadcasting(partial(_horner, p), x)


def _finite(nan: Any, posinf: Any, neginf: Any, x: Any) -> Any:
    x = x if isinstance(x, np.generic) else np.array(x)[()]
    cls = type(x)
    if isinstance(x, np.complexfloating):
        return cls(
            complex(_finite(nan, posinf, neginf, x.real), _finite(nan, posinf, neginf, x.imag))
        )
    if is_integral(x.dtype):
        return x
    if x == np.inf:
        return cls(np.finfo(cls).max if posinf is None else posinf)
    if x == -np.inf:
        return cls(np.finfo(cls).min if neginf is None else neginf)
    return cls(nan) if x != x else x


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return broadcasting(partial(_finite, nan, posinf, neginf), x)


def _is_close(equal_nan: Any, x: Any, y: Any, rtol: Any, atol: Any) -> Any:
    y = y * 1.0
    is_near = np.less_equal(abs(x - y), atol + rtol * abs(y)) & np.isfinite(y)
    return is_near | (x == y) | (x != x) & (y != y) & bool(equal_nan)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return broadcasting(partial(_is_close, equal_nan), a, b, rtol, atol)


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> bool:
    return bool(np.all(_isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> bool:
    def is_equal(x: Any, y: Any) -> Any:
        return (x == y) | (x != x) & (y != y) & bool(equal_nan)

    a, b = as_numbers(a1), as_numbers(a2)
    if a.ndim != b.ndim or a.shape != b.shape:
        return False
    a, b = alike(a, b, "the lengths {} and {} differ")
    if is_small(a):
        return all(each_of(is_equal, items(a), items(b)))
    return all(is_equal(u[at], v[at]) for u, v in rows(a, b) for at in range(len(u)))
