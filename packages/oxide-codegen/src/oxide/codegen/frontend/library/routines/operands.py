"""The primitives with which a routine takes arrays apart, and makes its result.

A routine that can loop never specialises the kernel on a length, so it takes any launch's arrays,
and a slice that the array's end has clipped. One that holds all the elements calls `fixed`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.data import arrays, elementwise, sequences, small_arrays
from oxide.codegen.frontend.data.indices import integer
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.flow.unions import split_types
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import type_of_dtype
from oxide.codegen.frontend.library.scalars import dtype_of
from oxide.codegen.frontend.numbers import comparison, complexes
from oxide.codegen.frontend.permissions import whole_array
from oxide.codegen.frontend.structure import describe, is_complex
from oxide.codegen.frontend.values import MAX_ELEMENTS, Array, Record, Scalar, is_constant

dtype_named = primitive(dtype_of)
fixed = primitive(small_arrays.fixed)


@primitive
def as_array(cx: Context, value: Any) -> Any:
    """`np.asarray(value)`."""
    if method := special_method(cx, value, "__array__"):
        value = cx.call(method, value)
    return whole_array(cx, value) if isinstance(value, Array) else cx.call(np.array, value)


@primitive
def as_numbers(cx: Context, value: Any) -> Any:
    """`np.asarray(value)`, which must hold numbers."""
    array = cx.call(as_array, value)
    if type_of_dtype(array.dtype) is None and array.dtype.kind != "c":
        raise cx.python_error(TypeError, f"this needs an array of numbers, not {describe(array)}")
    return array


@primitive
def refuse(cx: Context, problem: str, hint: str = "") -> None:
    raise cx.error(problem, hint)


@primitive
def expect(cx: Context, condition: Any, exception: type[Exception], message: str) -> None:
    """A check, which unlike a `raise` can be proved away, and is allowed in any kernel."""
    check(cx, cx.truth(condition), exception, message)


@primitive
def constants(cx: Context, value: Any, what: str) -> Any:
    """`value`, a constant or a sequence of them, as a host object."""
    if (found := sequences.as_host(cx, value)) is sequences.RUN_TIME:
        hint = "annotate a parameter as `ox.Const[int]`, or loop with `ox.unroll`"
        raise UnrollError(f"in a kernel, {what} must be a constant", hint, cx.location)
    return found


def is_integral(dtype: Any) -> bool:
    return dtype.kind in "biu"


@primitive
def promoted(cx: Context, *dtypes: Any) -> Any:
    return small_arrays.common_dtype(cx, dtypes)


@primitive
def is_small(cx: Context, array: Any) -> bool:
    """Whether its shape is already a constant, and a thread can hold its elements."""
    return is_constant(array.shape) and math.prod(array.shape) <= MAX_ELEMENTS


@primitive
def items(cx: Context, array: Any, dtype: Any = None) -> tuple[Any, ...]:
    """The elements of a small array, in C order, as `dtype`."""
    return tuple(small_arrays.read(cx, array, dtype).items.flat)


@primitive
def result(cx: Context, shape: tuple[int, ...], elements: Any, dtype: Any) -> Any:
    """A new array of `elements`, which are in C order; or, with no axes, the number itself."""
    return small_arrays.result(
        cx, small_arrays.arranged(sequences.collect(cx, elements), shape), dtype
    )


@primitive
def each_of(cx: Context, function: Any, *columns: Any) -> tuple[Any, ...]:
    """`tuple(map(function, *columns))`, which compiles several times faster."""
    return tuple(map(partial(cx.call, function), *(sequences.collect(cx, c) for c in columns)))


@primitive
def broadcasting(cx: Context, function: Any, *operands: Any) -> Any:
    """`function` of numbers, applied as a ufunc is."""
    if not any(map(small_arrays.is_array_like, operands)):
        return split_types(cx, partial(cx.call, function), *operands)
    return elementwise.apply(cx, partial(cx.call, function), operands)


@primitive
def select(cx: Context, condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two numbers of one type, or of two like tuples of them, without a branch."""

    def choose(a: Any, b: Any) -> Any:
        if type(a) is tuple:
            return tuple(map(choose, a, b))
        if is_complex(a):
            real, imag = choose(complexes.parts(a), complexes.parts(b))
            return Record(complex, {"real": real, "imag": imag})
        return comparison.select(cx, holds, a, b)

    holds = cx.truth(condition)
    return choose(if_true, if_false)


@primitive
def axes_of(cx: Context, axis: Any, ndim: int) -> tuple[int, ...]:
    """An `axis` argument, which is `None` for all, as distinct numbers from 0."""
    if axis is None:
        return tuple(range(ndim))
    axis = cx.call(constants, axis, "an axis")
    given = [integer(cx, n, "an axis") for n in (axis if type(axis) in (tuple, list) else [axis])]
    for one in given:
        if not -ndim <= one < ndim:
            raise cx.python_error(ValueError, f"a {ndim}-d array has no axis {one}")
    if len({one % ndim for one in given}) < len(given):
        raise cx.python_error(ValueError, "an axis is given twice")
    return tuple(one % ndim for one in given)


@primitive
def axis_of(cx: Context, axis: Any, ndim: int) -> Any:
    """An `axis` argument that must be one axis."""
    return cx.call(axes_of, integer(cx, axis, "an axis"), ndim)[0]


def _of_axes(array: Array, axes: list[int]) -> Array:
    shape, strides = (tuple(sizes[n] for n in axes) for sizes in (array.shape, array.strides))
    return replace(array, shape=shape, strides=strides)


@primitive
def sections(cx: Context, array: Any, axes: tuple[int, ...]) -> Any:
    """The shape of the other axes, which must be short, and a view of `axes` at each index."""
    others = [axis for axis in range(len(array.shape)) if axis not in axes]
    outer, inner = small_arrays.fixed(cx, _of_axes(array, others)), _of_axes(array, sorted(axes))
    starts = arrays.each_element(cx, outer)
    return outer.shape, tuple(replace(inner, pointer=start.pointer) for start in starts)


def along(function: Callable[[Any], Any], array: Any, axis: int, dtype: Any, length: int) -> Any:
    """A new array in which `function` has mapped each vector along `axis` to `length` numbers."""
    shape, vectors = sections(array, (axis,))
    found = result((*shape, length), [x for v in vectors for x in function(items(v))], dtype)
    return found if axis == len(shape) else np.moveaxis(found, -1, axis).copy()


@primitive
def alike(cx: Context, a: Any, b: Any, problem: str) -> tuple[Array, Array]:
    """Two arrays with as many axes, after a check of each length; `problem` has a `{}` for both.

    A length that is a constant in one of them becomes that in the other.
    """
    shape, holds = [], True
    for pair in zip(a.shape, b.shape, strict=True):
        shown = ["{}" if isinstance(n, Scalar) else n for n in pair]
        is_equal = comparison.compare(cx, "eq", *pair)
        values = [n for n in pair if isinstance(n, Scalar)]
        check(cx, is_equal, ValueError, problem.format(*shown), values)
        shape.append(next((n for n in pair if not isinstance(n, Scalar)), None))
        holds = comparison.both(cx, holds, is_equal)

    def with_shape(array: Array) -> Array:
        if None in shape or is_constant(array.shape):
            return array
        # A thread that keeps running after a failed check must stay inside the array.
        strides = (comparison.select(cx, holds, stride, 0) for stride in array.strides)
        return replace(array, shape=tuple(shape), strides=tuple(strides))

    return with_shape(a), with_shape(b)


def rows(*same_shape: Any) -> Iterator[tuple[Any, ...]]:
    """The vectors along the last axis of each array, side by side."""
    if same_shape[0].ndim == 1:
        yield same_shape
    else:
        for at in range(len(same_shape[0])):
            yield from rows(*[array[at] for array in same_shape])


def each(array: Any) -> Any:
    """The elements of any array in C order: a tuple of a few, or else a loop."""
    if is_small(array):
        return items(array)
    return (row[at] for (row,) in rows(array) for at in range(len(row)))
