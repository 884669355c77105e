"""NumPy's array constructors, which make per-thread arrays; and array attributes and methods."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.data import arrays, records, sequences
from oxide.codegen.frontend.data.indices import integer
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.intrinsics import attribute, handles, method
from oxide.codegen.frontend.kinds import INT, Kind, kind_of, number_kind
from oxide.codegen.frontend.library.scalars import dtype_of
from oxide.codegen.frontend.numbers.arithmetic import add, binary, multiply
from oxide.codegen.frontend.numbers.comparison import both, compare, extreme, negate, select
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.numbers.mixed import is_mixed
from oxide.codegen.frontend.numbers.promotion import require_one_dtype
from oxide.codegen.frontend.permissions import open_disjoint, require_whole, require_writable
from oxide.codegen.frontend.structure import is_complex, is_time, python_type
from oxide.codegen.frontend.suggestions import CONSTANT_LENGTH
from oxide.codegen.frontend.values import MAX_ELEMENTS, Array, Record, Scalar, is_constant


def lengths(cx: Context, shape: Any) -> tuple[Any, ...]:
    """A shape, given as one length or several."""
    given = (shape,) if kind_of(shape) else sequences.collect(cx, shape)
    return tuple(integer(cx, length, "a length") for length in given)


def element_dtype(cx: Context, dtype: Any, name: str) -> np.dtype[Any]:
    """The dtype for a new array, which is called `name`."""
    found = dtype_of(cx, dtype)
    if found.hasobject or not found.itemsize:
        hint = "the elements are numbers, or instances of a frozen dataclass"
        raise cx.error(f"there cannot be {name} of dtype {found}", hint)
    return found


def allocate(cx: Context, operation: str, shape: Any, dtype: Any, align: int = 1) -> Array:
    """A new, uninitialised array in local or shared memory."""
    is_local, shape = operation == "local", lengths(cx, shape)
    name = "a per-thread array" if is_local else "a shared array"
    dtype = element_dtype(cx, dtype, name)
    if is_local and not is_constant(shape):
        shape = arrays.short_shape(cx, shape) or shape
    if not is_constant(shape):
        raise UnrollError(f"the shape of {name} must be a constant", CONSTANT_LENGTH, cx.location)
    if min(shape, default=0) < 0:
        raise cx.error(f"there cannot be {name} of shape {shape}")
    return arrays.allocate(cx, operation, shape, dtype, align)


def _inferred_dtype(cx: Context, number: Any) -> Any:
    if is_time(number) or isinstance(number, Array):
        return cx.attribute(number, "dtype")
    if is_mixed(number):
        require_one_dtype(cx, [number_kind(case.number) for case in number.cases])
    return python_type(number)


@handles(np.full)
def _full(cx: Context, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    array = allocate(
        cx, "local", shape, _inferred_dtype(cx, fill_value) if dtype is None else dtype
    )
    arrays.assign(cx, array, fill_value)
    return array


def _filled_with(cx: Context, number: int, shape: Any, dtype: Any) -> Array:
    """An array that has `number` in every element, or in each field of a dataclass."""
    array = allocate(cx, "local", shape, dtype)
    arrays.assign(cx, array, records.filled(array.dtype, number))
    return array


handles(np.zeros)(lambda cx, shape, dtype=float: _filled_with(cx, 0, shape, dtype))
handles(np.ones)(lambda cx, shape, dtype=float: _filled_with(cx, 1, shape, dtype))
handles(np.empty)(lambda cx, shape, dtype=float: allocate(cx, "local", shape, dtype))
handles(np.empty_like)(lambda cx, a, dtype=None: _like(cx, np.empty, a, dtype))
handles(np.zeros_like)(lambda cx, a, dtype=None: _like(cx, np.zeros, a, dtype))
handles(np.ones_like)(lambda cx, a, dtype=None: _like(cx, np.ones, a, dtype))


def _like(cx: Context, make: Any, model: Any, dtype: Any) -> Any:
    model = cx.call(np.array, model) if python_type(model) in (tuple, list) else model
    dtype = cx.attribute(model, "dtype") if dtype is None else dtype
    shape = cx.attribute(model, "shape")
    shape = shape if is_constant(shape) else arrays.short_shape(cx, shape) or shape
    if not is_constant(shape):
        raise UnrollError(
            "a per-thread array needs a constant shape, and this array's is known only at run time",
            "give the shape first, as in `a.reshape(3).copy()`",
            cx.location,
        )
    return cx.call(make, shape, dtype)


@handles(np.array)
@method(np.ndarray, "copy")
def _array(cx: Context, source: Any, dtype: Any = None) -> Array:
    if converter := special_method(cx, source, "__array__"):
        source = cx.call(converter, source)
    if isinstance(source, Array):
        require_whole(cx, source)
        array: Array = _like(cx, np.empty, source, dtype)
    else:
        from oxide.codegen.frontend.data import small_arrays

        shape, numbers = _shape_and_leaves(cx, source)
        if dtype is None:
            dtypes = [np.dtype(_inferred_dtype(cx, number)) for number in numbers]
            dtype = small_arrays.common_dtype(cx, dtypes)
        array = allocate(cx, "local", shape, dtype)
    arrays.assign(cx, array, source)
    return array


def _shape_and_leaves(cx: Context, source: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of nested sequences, and the numbers in them."""
    if kind_of(source) or is_complex(source) or is_time(source):
        return (), [source]
    if isinstance(source, Array):
        from oxide.codegen.frontend.data.small_arrays import read

        return (found := read(cx, source)).shape, [*found.items.flat] or [found.dtype.type(0)]
    if python_type(source) is range:
        source = sequences.collect(cx, source)
    items = None if isinstance(source, str) else sequences.elements(cx, source)
    inner = [_shape_and_leaves(cx, item) for item in items or ()]
    if items is None or len({shape for shape, _ in inner}) > 1:
        raise cx.error("`np.array` needs numbers or arrays, in tuples or lists of equal lengths")
    leaves = [number for _, numbers in inner for number in numbers]
    return (len(inner), *(inner[0][0] if inner else ())), leaves


def size(cx: Context, shape: tuple[Any, ...]) -> Any:
    return functools.reduce(functools.partial(multiply, cx), shape, 1)


@attribute(np.ndarray, "real")
def _real(cx: Context, array: Array) -> Array:
    return arrays.component(cx, array, "real") if array.dtype.kind == "c" else array


@attribute(np.ndarray, "imag")
def _imag(cx: Context, array: Array) -> Array:
    if array.dtype.kind != "c":
        raise cx.error(f"an array of {array.dtype} has no imaginary parts to view")
    return arrays.component(cx, array, "imag")


attribute(np.ndarray, "shape")(lambda cx, array: array.shape)
attribute(np.ndarray, "strides")(lambda cx, array: array.strides)
attribute(np.ndarray, "ndim")(lambda cx, array: len(array.shape))
attribute(np.ndarray, "size")(lambda cx, array: size(cx, array.shape))
attribute(np.ndarray, "dtype")(lambda cx, array: array.dtype)
attribute(np.ndarray, "itemsize")(lambda cx, array: array.dtype.itemsize)
attribute(np.ndarray, "nbytes")(lambda cx, array: size(cx, (*array.shape, array.dtype.itemsize)))
attribute(np.ndarray, "mT")(lambda cx, array: cx.call(np.swapaxes, array, -1, -2))


@attribute(np.ndarray, "T")
@method(np.ndarray, "transpose")
def _transpose(cx: Context, array: Array, *axes: Any) -> Array:
    require_whole(cx, array)
    ndim = len(array.shape)
    order = lengths(cx, axes[0] if len(axes) == 1 else axes) or tuple(reversed(range(ndim)))
    if not is_constant(order) or sorted(n + ndim * (n < 0) for n in order) != [*range(ndim)]:
        raise cx.error(f"`transpose` needs each of the {ndim} axes once, as constants")
    shape, strides = (
        tuple(sizes[axis] for axis in order) for sizes in (array.shape, array.strides)
    )
    return replace(array, shape=shape, strides=strides)


@method(np.ndarray, "fill")
def _fill(cx: Context, array: Array, value: Any) -> None:
    require_whole(cx, array)
    require_writable(cx, array)
    arrays.assign(cx, array, value)


def _wrapping(cx: Context, length: Any) -> Any:
    """`length` as a wrapping i64, so that an overflowing product gets `reshape`'s own error."""
    return convert(cx, length, Kind(ir.I64)) if isinstance(length, Scalar) else length


def _has_size(cx: Context, shape: list[Any], total: Any) -> Any:
    """Whether `shape` has `total` elements. A product that wraps round to that does not count."""
    product, holds = 1, True
    for length in shape:
        holds = both(cx, holds, compare(cx, "ge", length, 0))
        if not is_constant((product, length)):
            factors = [to_ir(cx, factor, INT) for factor in (product, length)]
            holds = both(cx, holds, Scalar(cx.value("fits", factors, ir.BOOL, operation="mul")))
        product = multiply(cx, product, _wrapping(cx, length))
    return both(cx, holds, compare(cx, "eq", product, total))


def _with_inferred_length(cx: Context, shape: list[Any], total: Any) -> list[Any]:
    """`shape` with its -1, if it has one, replaced by what gives it `total` elements."""
    free = [compare(cx, "eq", length, -1) for length in shape]
    if any(is_free is True for is_free in free):
        free = [is_free is True for is_free in free]
    found, is_taken = [], False
    for axis, (length, is_free) in enumerate(zip(shape, free, strict=True)):
        if is_free is not False and is_taken is not True:
            others = (_wrapping(cx, n) for at, n in enumerate(shape) if at != axis)
            known = size(cx, tuple(others))
            is_known = compare(cx, "gt", known, 0)
            can_infer = negate(cx, both(cx, is_free, negate(cx, is_known)))
            check(cx, can_infer, ValueError, "cannot infer a length in this reshape")
            inferred = binary(cx, "floordiv", total, extreme(cx, "max", convert(cx, known, INT), 1))
            length, is_taken = select(cx, is_free, inferred, length), is_free
        found.append(length)
    return found


def is_contiguous(cx: Context, array: Array, step: Any) -> Any:
    """Whether the elements, in C order, are all `step` bytes apart."""
    expected, holds = arrays.contiguous_strides(cx, array.shape, step), True
    has_elements = compare(cx, "gt", size(cx, array.shape), 0)
    for length, stride, wanted in zip(array.shape, array.strides, expected, strict=True):
        matters = both(cx, compare(cx, "gt", length, 1), has_elements)
        holds = both(cx, holds, negate(cx, both(cx, matters, compare(cx, "ne", stride, wanted))))
    return holds


def _strides_of_view(array: Array, shape: list[int]) -> tuple[int, ...] | None:
    """The strides that give a small array of constant layout this shape, if any do."""

    def offsets(lengths: Sequence[int], strides: Sequence[int]) -> list[int]:
        return [sum(map(operator.mul, index, strides)) for index in np.ndindex(*lengths)]

    wanted = offsets(array.shape, array.strides)
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = tuple(
        wanted[step] if step < len(wanted) else step * array.dtype.itemsize for step in steps
    )
    return strides if offsets(shape, strides) == wanted else None


@method(np.ndarray, "reshape")
def _reshape(cx: Context, array: Array, *shape: Any) -> Array:
    require_whole(cx, array)
    total, new = size(cx, array.shape), list(lengths(cx, shape[0] if len(shape) == 1 else shape))
    new = _with_inferred_length(cx, new, total)
    fits = _has_size(cx, new, total)
    check(cx, fits, ValueError, "cannot reshape: the new shape has another number of elements")

    is_held = is_constant((array.shape, array.strides, *new)) and 0 < total <= MAX_ELEMENTS
    if is_held and fits is True:
        if (found := _strides_of_view(array, new)) is None:
            return _reshape(cx, _array(cx, array), tuple(new))  # As NumPy copies.
        return replace(array, shape=tuple(new), strides=found)

    step = array.strides[0] if len(array.shape) == 1 else array.dtype.itemsize
    fits = both(cx, fits, is_contiguous(cx, array, step))
    message = "cannot reshape an array that is not contiguous: write `a.copy().reshape(...)`"
    check(cx, fits, ValueError, message)
    # Zero the strides on failure, so that a thread that keeps running stays inside the array.
    strides = [select(cx, fits, stride, 0) for stride in arrays.contiguous_strides(cx, new, step)]
    return replace(array, shape=tuple(new), strides=tuple(strides))


@method(np.ndarray, "chunk")
def _chunk(cx: Context, array: Array, index: Any, size: Any) -> Array:
    if not isinstance(size, int) or size < 1:
        raise cx.error("the size of a chunk must be a positive constant")
    if array.provenance.access == "disjoint":
        array = open_disjoint(cx, array, [index], size)
    position = integer(cx, index, "a chunk's index")
    check(cx, compare(cx, "ge", position, 0), IndexError, "a chunk's index cannot be negative")
    # Clipped first, so that the product cannot wrap round into another thread's chunk.
    start = multiply(cx, extreme(cx, "min", position, (1 << 62) // size), size)
    bounds = Record(slice, {"start": start, "stop": add(cx, start, size), "step": None})
    chunk = arrays.view(cx, array, bounds)[0]
    cx.chunks.append((chunk.shape, size))
    return chunk
