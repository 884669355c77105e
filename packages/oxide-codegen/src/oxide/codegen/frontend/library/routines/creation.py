"""New small arrays: from nothing, as copies, or by rearranging the elements of others.

A rearrangement costs no code. It is worked out while compiling, on the elements' positions.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.data import arrays, sequences, small_arrays
from oxide.codegen.frontend.data.small_arrays import arranged
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import INT, kind_of
from oxide.codegen.frontend.library import array_methods
from oxide.codegen.frontend.library.routines import implements
from oxide.codegen.frontend.library.routines.operands import (
    as_array,
    as_numbers,
    axis_of,
    broadcasting,
    constants,
    dtype_named,
    expect,
    fixed,
    items,
    refuse,
    result,
)
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Array, Scalar, is_constant


def _on_host(cx: Context, function: Callable[..., Any], /, *args: Any, **settings: Any) -> Any:
    """NumPy's layout for the constant `settings`. Its errors are the kernel's."""
    given = {name: cx.call(constants, value, f"`{name}`") for name, value in settings.items()}
    try:
        return function(*args, **given)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise cx.python_error(type(error), str(error)) from None


@primitive
def _short_shape(cx: Context, *shape: Any) -> tuple[int, ...]:
    lengths = array_methods.lengths(cx, shape)
    if any(type(length) is int and length < 0 for length in lengths):
        raise cx.python_error(ValueError, "negative dimensions are not allowed")
    return small_arrays.fixed_shape(cx, lengths)


@implements(np.eye)
def _eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Any:
    rows, columns = _short_shape(N, N if M is None else M)
    ones = [column - row == k for row in range(rows) for column in range(columns)]
    return result((rows, columns), ones, dtype_named(dtype))


@implements(np.identity)
def _identity(n: int, dtype: Any = None) -> Any:
    return _eye(n, dtype=float if dtype is None else dtype)


@implements(np.arange)
@primitive
def _arange(
    cx: Context, start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None
) -> Array:
    if stop is None:
        start, stop = 0, start
    if isinstance(stop, Scalar) and kind_of(stop) == INT:  # As in `np.arange(len(v))`.
        (stop,) = arrays.short_shape(cx, (stop,)) or (stop,)
    if not is_constant((start, stop, step)):
        hint = "loop over a `range`, or add a run-time start to `np.arange(3)`"
        raise UnrollError("in a kernel, `arange` needs constant bounds", hint, cx.location)
    count = _on_host(cx, lambda: math.ceil((float(stop) - float(start)) / float(step)))
    small_arrays.fixed_shape(cx, (max(count, 0),))
    dtype = None if dtype is None else cx.call(dtype_named, dtype)
    numbers = _on_host(cx, np.arange, start, stop, step, dtype)
    return small_arrays.make(cx, arranged(numbers, numbers.shape), numbers.dtype)


@implements(np.linspace)
def _linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    if np.ndim(start) or np.ndim(stop):
        refuse("in a kernel, `linspace` needs numbers", "write `a + np.outer(steps, b - a)`")
    (count,), cls = _short_shape(num), type(np.add(start, stop * 1.0) * 1.0)
    start, stop = cls(start), cls(stop)
    step = (stop - start) / max(count - 1 if constants(endpoint, "`endpoint`") else count, 1)
    points = [cls(at) * step + start for at in range(count)]
    if endpoint and count > 1:
        points[-1] = stop
    found = result((count,), points, np.dtype(cls))
    if dtype is None:
        return found
    return (np.floor(found) if dtype_named(dtype).kind in "iu" else found).astype(dtype)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    array = np.empty_like(a, dtype)
    array[...] = fill_value
    return array


@implements(np.asarray)
def _asarray(a: Any, dtype: Any = None) -> Any:
    if not isinstance(a, np.ndarray) and not hasattr(a, "__array__"):
        return np.array(a, dtype)
    return as_array(a) if dtype is None else _astype(as_array(a), dtype, copy=False)


@implements(np.copy)
def _copy(a: Any) -> Any:
    return as_array(a).copy()


@implements(np.astype, np.ndarray.astype)
@primitive
def _astype(cx: Context, x: Any, /, dtype: Any, *, copy: bool = True) -> Any:
    dtype = cx.call(dtype_named, dtype)
    if not isinstance(x, Array):
        return cx.call(cx.attribute(x, "astype"), dtype)
    if dtype == x.dtype:
        return cx.call(np.array, x) if cx.call(constants, copy, "`copy`") else x
    return small_arrays.make(cx, *small_arrays.read(cx, x, dtype))


@implements(np.ndarray.flatten)
def _flatten(a: Any, /) -> Any:
    return a.copy().reshape(-1)


def _nested(a: Any) -> Any:
    return [_nested(a[at, ...]) for at in range(len(a))] if a.ndim else a[()].item()


@implements(np.ndarray.tolist)
def _tolist(a: Any, /) -> Any:
    return _nested(fixed(as_numbers(a)))


@implements(np.ndarray.item)
def _item(a: Any, /, *index: Any) -> Any:
    a = as_numbers(a)
    if not index:
        expect(a.size == 1, ValueError, "only an array of size 1 converts to a Python number")
        return a[(0,) * a.ndim].item()
    where = index[0] if len(index) == 1 else index
    return (a[where] if isinstance(where, tuple) else a.flat[where]).item()


@primitive
def _rearranged(
    cx: Context, /, layout: Any, sources: Any, dtype: Any = None, **settings: Any
) -> Any:
    """`layout(sources, **settings)`, a NumPy function that only moves elements, or adds zeros."""
    parts = [
        small_arrays.read(cx, cx.call(as_numbers, one)) for one in sequences.collect(cx, sources)
    ]
    common = small_arrays.common_dtype(cx, [part.dtype for part in parts])
    dtype = common if dtype is None else cx.call(dtype_named, dtype)
    if dtype != common and not all(np.can_cast(part.dtype, dtype, "same_kind") for part in parts):
        raise cx.python_error(TypeError, f"cannot cast {common} to {dtype}", "use `astype`")
    pool, positions = [dtype.type(0)], []
    for part in parts:
        positions.append(np.arange(len(pool), len(pool) + part.items.size).reshape(part.shape))
        pool += small_arrays.cast(cx, part, dtype).items.flat
    placed = _on_host(cx, layout, positions, **settings)
    shape = small_arrays.fixed_shape(cx, placed.shape)
    return small_arrays.make(cx, arranged((pool[at] for at in placed.flat), shape), dtype)


def _of_each(function: Any) -> Callable[..., Any]:
    return lambda sources, **settings: function(*sources, **settings)


_APPEND, _ROLL, _TILE, _REPEAT, _DIAG, _TRIU, _TRIL, _PAD, _DELETE = map(
    _of_each, (np.append, np.roll, np.tile, np.repeat, np.diag, np.triu, np.tril, np.pad, np.delete)
)


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return _rearranged(np.stack, arrays, dtype, axis=axis)


@implements(np.concatenate)
def _concatenate(arrays: Any, /, axis: int | None = 0, *, dtype: Any = None) -> Any:
    return _rearranged(np.concatenate, arrays, dtype, axis=axis)


@implements(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    return _rearranged(np.hstack, tup, dtype)


@implements(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Any:
    return _rearranged(np.vstack, tup, dtype)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return _rearranged(np.column_stack, tup)


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return _rearranged(_APPEND, (arr, values), axis=axis)


@implements(np.block)
@primitive
def _block(cx: Context, arrays: Any) -> Any:
    blocks: list[Any] = []

    def numbered(nested: Any) -> Any:
        if python_type(nested) is tuple:
            raise cx.python_error(TypeError, "`block` arranges lists, and not tuples")
        if python_type(nested) is list:
            return [*map(numbered, sequences.collect(cx, nested))]
        blocks.append(nested)
        return len(blocks) - 1

    def filled(nested: Any, sources: Any) -> Any:
        return [filled(one, sources) for one in nested] if type(nested) is list else sources[nested]

    plan = numbered(arrays)
    return cx.call(_rearranged, lambda sources: np.block(filled(plan, sources)), tuple(blocks))


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant") -> Any:
    if constants(mode, "`mode`") not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        refuse('a kernel pads by "constant", "edge", "reflect", "symmetric" or "wrap"')
    return _rearranged(_PAD, (array,), pad_width=_few(pad_width, np.max), mode=mode)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    return _rearranged(_DELETE, (arr,), obj=obj, axis=axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    return _rearranged(_ROLL, (a,), shift=shift, axis=axis)


@primitive
def _few(cx: Context, counts: Any, how: Callable[[Any], Any]) -> Any:
    """Counts, after a check that they alone would not make too long an array."""
    counts = cx.call(constants, counts, "a count")
    small_arrays.fixed_shape(cx, (max(_on_host(cx, lambda: int(how(counts))), 0),))
    return counts


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    return _rearranged(_TILE, (A,), reps=_few(reps, np.prod))


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    return _rearranged(_REPEAT, (a,), repeats=_few(repeats, np.sum), axis=axis)


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    v = as_numbers(v)
    if v.ndim == 2:
        return np.diagonal(v, k)
    _short_shape(abs(constants(k, "`k`")))
    return _rearranged(_DIAG, (v,), k=k)


@implements(np.triu)
def _triu(m: Any, k: int = 0) -> Any:
    return _rearranged(_TRIU, (m,), k=k)


@implements(np.tril)
def _tril(m: Any, k: int = 0) -> Any:
    return _rearranged(_TRIL, (m,), k=k)


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    a = as_numbers(a)
    if axis is None or a.ndim == 1:
        axis_of(axis or 0, max(a.ndim, 1))
        return broadcasting(lambda at: a.flat[at], indices)
    before, indices = (slice(None),) * axis_of(axis, a.ndim), fixed(as_numbers(indices))
    if indices.ndim > 1:
        refuse("in a kernel, `take` along an axis needs an index or a vector of them")
    parts = [a[(*before, at)] for at in items(indices)]
    return np.stack(parts, len(before)) if indices.ndim else parts[0].copy()
