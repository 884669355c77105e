"""Views of an array of any length: each is the same memory, with another shape or other strides."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.indices import checked_index, slice_axis
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.library import array_methods
from oxide.codegen.frontend.library.iterators import with_short_lengths
from oxide.codegen.frontend.library.routines import implements
from oxide.codegen.frontend.library.routines.operands import (
    as_array,
    axes_of,
    axis_of,
    each,
    expect,
    fixed,
    refuse,
)
from oxide.codegen.frontend.numbers.arithmetic import add, binary, multiply
from oxide.codegen.frontend.numbers.comparison import both, compare, extreme, negate, select
from oxide.codegen.frontend.structure import as_record
from oxide.codegen.frontend.values import Array

_lengths = primitive(array_methods.lengths)


@implements(np.shape)
def _shape(a: Any) -> Any:
    return a.shape if isinstance(a, np.ndarray) else as_array(a).shape


@implements(np.ndim)
def _ndim(a: Any) -> int:
    return 0 if isinstance(a, (int, float, complex, np.generic)) else len(_shape(a))


@implements(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    shape = _shape(a)
    return math.prod([shape[at] for at in axes_of(axis, len(shape))])


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any) -> Any:
    return as_array(a).reshape(shape)


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    return as_array(a).T if axes is None else as_array(a).transpose(axes)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    a = as_array(a)
    order, first, second = list(range(a.ndim)), axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    order[first], order[second] = second, first
    return a.transpose(order)


@implements(np.moveaxis)
def _moveaxis(a: Any, source: int, destination: int) -> Any:
    a = as_array(a)
    moved, place = axis_of(source, a.ndim), axis_of(destination, a.ndim)
    others = [axis for axis in range(a.ndim) if axis != moved]
    return a.transpose([*others[:place], moved, *others[place:]])


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    a = as_array(a)
    ndim = a.ndim + (len(axis) if isinstance(axis, (tuple, list)) else 1)
    added = axes_of(axis, ndim)
    return a[(*[None if at in added else slice(None) for at in range(ndim)], ...)]


@implements(np.atleast_1d)
def _atleast_1d(a: Any, /) -> Any:
    a = as_array(a)
    return a if a.ndim else a[None]


@implements(np.atleast_2d)
def _atleast_2d(a: Any, /) -> Any:
    a = _atleast_1d(a)
    return a if a.ndim > 1 else a[None]


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    a = fixed(as_array(a)) if axis is None else as_array(a)
    removed = [at for at in axes_of(axis, a.ndim) if axis is not None or a.shape[at] == 1]
    for at in removed:
        expect(a.shape[at] == 1, ValueError, "only an axis of length 1 can be squeezed out")
    return a[(*[0 if at in removed else slice(None) for at in range(a.ndim)], ...)]


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    m = as_array(m)
    flipped = axes_of(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if at in flipped else 1) for at in range(m.ndim)])]


@implements(np.flipud)
def _flipud(m: Any) -> Any:
    return _flip(m, 0)


@implements(np.fliplr)
def _fliplr(m: Any) -> Any:
    return _flip(m, 1)


@primitive
def _main_diagonal(cx: Context, a: Array) -> Array:
    """That of the last two axes. As in NumPy, it is read-only."""
    length, stride = extreme(cx, "min", *a.shape[-2:]), add(cx, *a.strides[-2:])
    provenance = a.provenance._replace(name=f"the diagonal of {a.provenance.name}", access="read")
    return replace(
        a, shape=(*a.shape[:-2], length), strides=(*a.strides[:-2], stride), provenance=provenance
    )


@implements(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = as_array(a)
    pair = axes_of((axis1, axis2), a.ndim)
    a = a.transpose([*[axis for axis in range(a.ndim) if axis not in pair], *pair])
    return _main_diagonal(a[..., max(-offset, 0) :, max(offset, 0) :])


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        refuse("in a kernel, `fill_diagonal` needs a matrix")
    # As in NumPy, the values repeat, and each is read just before it is stored.
    values = (val,) if isinstance(val, (int, float, complex, np.generic)) else as_array(val).flat
    for at in range(min(a.shape) if len(values) else 0):
        a[at, at] = values[at % len(values)]


def _unravelled(at: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    index: tuple[Any, ...] = ()
    for length in shape[:0:-1]:
        at, index = at // length, (at % length, *index)
    return (at, *index) if shape else ()


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    at, lengths = operator.index(indices), _lengths(shape)
    fits = 0 <= at < math.prod([max(length, 0) for length in lengths])
    expect(fits, ValueError, "the index is out of bounds for this shape")
    return tuple([np.intp(one) for one in _unravelled(at, lengths)])


@implements(np.ravel)
@primitive
def _ravel(cx: Context, a: Any) -> Any:
    """A view if the array is contiguous, and otherwise a copy, as in NumPy."""
    array = cx.call(as_array, a)
    is_view = array_methods.is_contiguous(cx, array, array.dtype.itemsize)
    if is_view is False:
        return cx.call(np.ndarray.flatten, array)
    message = "`ravel` would have to copy this array, which has gaps: use `flatten()` or `flat`"
    check(cx, is_view, ValueError, message)
    stride = select(cx, is_view, array.dtype.itemsize, 0)
    return replace(array, shape=(array_methods.size(cx, array.shape),), strides=(stride,))


@implements(np.ndarray.view)
@primitive
def _view(cx: Context, a: Any, /, dtype: Any = None) -> Any:
    array = cx.call(as_array, a)
    dtype = array.dtype if dtype is None else array_methods.element_dtype(cx, dtype, "a view")
    if dtype.shape:
        raise cx.error(f"a kernel cannot view an array as {dtype}", "use `reshape` for the axes")
    old, new = array.dtype.itemsize, dtype.itemsize
    viewed = replace(array, dtype=dtype, align=math.gcd(array.align, dtype.alignment))
    if old == new:
        return viewed
    if not array.shape:
        raise cx.python_error(ValueError, "a 0-d array has views only of the same item size")
    length, stride = array.shape[-1], array.strides[-1]
    matters = both(cx, compare(cx, "gt", length, 1), _has_elements(cx, array))
    has_gaps = both(cx, matters, compare(cx, "ne", stride, old))
    message = "to change the item size, the last axis must be contiguous"
    check(cx, fits := negate(cx, has_gaps), ValueError, message)
    size = multiply(cx, length, old)
    message = f"the last axis must hold a whole number of items of {new} bytes"
    check(cx, compare(cx, "eq", binary(cx, "mod", size, new), 0), ValueError, message)
    shape = (*array.shape[:-1], binary(cx, "floordiv", size, new))
    # Zero the stride on failure, so that a thread that keeps running stays inside the array.
    return replace(viewed, shape=shape, strides=(*array.strides[:-1], select(cx, fits, new, 0)))


def _has_elements(cx: Context, array: Array) -> Any:
    return compare(cx, "gt", array_methods.size(cx, array.shape), 0)


@implements(np.ndarray.flat)
def _flat(a: Any, /) -> "Flat":
    return Flat(as_array(a))


@dataclass(frozen=True)
class Flat:
    """What `a.flat` gives: the elements of `base` in C order, whatever its strides."""

    base: Any

    def __len__(self) -> Any:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        yield from each(*with_short_lengths((self.base,)))

    def __array__(self) -> Any:
        return self.base.flatten()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self.base.flatten()[key].copy()
        return self.base[self._index(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, slice):
            self.base[self._index(key)] = value
        elif np.ndim(value) or isinstance(value, np.ndarray):
            refuse("a slice of `flat` takes only one number", "assign to `a.reshape(-1)[...]`")
        else:
            for at in range(*_bounds(key, self.base.size)):
                self.base[self._index(at)] = value

    def _index(self, key: Any) -> tuple[Any, ...]:
        shape, size = self.base.shape, self.base.size
        if len(shape) == 1:
            return (key,)
        return _unravelled(_checked(key, size), shape)


@primitive
def _checked(cx: Context, key: Any, size: Any) -> Any:
    return checked_index(cx, key, size, 0, wrap=cx.options.negative_indices)


@primitive
def _bounds(cx: Context, key: Any, size: Any) -> tuple[Any, Any, Any]:
    first, count, step = slice_axis(cx, as_record(key).fields, size)  # type: ignore[union-attr]
    return first, add(cx, first, multiply(cx, count, step)), step
