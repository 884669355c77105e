"""Array indexing: loads, stores, and views, which only compute an address, shape and strides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import records
from oxide.codegen.frontend.data.indices import checked_index, slice_axis, trusted_index
from oxide.codegen.frontend.data.sequences import collect
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.flow.aliases import memories
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import INT, Kind, kind_of, type_of_dtype
from oxide.codegen.frontend.numbers.arithmetic import binary, multiply
from oxide.codegen.frontend.numbers.comparison import compare, select
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.permissions import open_disjoint, require_whole, require_writable
from oxide.codegen.frontend.structure import as_record, describe, python_type, same
from oxide.codegen.frontend.values import (
    MAX_ELEMENTS,
    Array,
    Partial,
    Provenance,
    Record,
    Scalar,
    Slot,
    Union,
    is_constant,
)

_MOST_UNROLLED = 16
_MOST_READ_AT_ONCE = 1024


def contiguous_strides(cx: Context, shape: Sequence[Any], itemsize: int) -> tuple[Any, ...]:
    strides: list[Any] = [itemsize]
    for length in reversed(shape[1:]):
        strides.append(multiply(cx, strides[-1], length))
    return tuple(reversed(strides[: len(shape)]))


def allocate(
    cx: Context, operation: str, shape: tuple[int, ...], dtype: np.dtype[Any], align: int = 1
) -> Array:
    """A new, uninitialised array in "local" or "gpu.shared" memory."""
    is_local = operation == "local"
    # Never empty: a thread that keeps running after a failed bounds check accesses element 0.
    size = math.prod(max(length, 1) for length in shape) * dtype.itemsize
    space = ir.LOCAL if is_local else ir.SHARED
    pointer = cx.value(operation, [], space, bytes=size, align=max(align, dtype.alignment))
    provenance = Provenance("a shared array", "mut", -1)
    if is_local:
        cx.allocations.add(pointer)
        buffers = frozenset({Slot(None, cx.clock)})
        provenance = Provenance("a per-thread array", "mut", cx.clock, buffers=buffers)
    strides = contiguous_strides(cx, shape, dtype.itemsize)
    return Array(Scalar(pointer), dtype, shape, strides, provenance, dtype.alignment)


def short_shape(cx: Context, shape: tuple[Any, ...]) -> tuple[int, ...] | None:
    """`shape` as constants, if it is that of a small array. The kernel is specialised on it."""
    from oxide.codegen.frontend.data import lengths

    return lengths.short_shape(cx, shape, MAX_ELEMENTS)


def short_view(cx: Context, array: Array, most: int = MAX_ELEMENTS) -> Array:
    """Likewise, `array` with a constant shape if it is small, and otherwise as it is."""
    if is_constant(array.shape):
        return array
    from oxide.codegen.frontend.data import lengths

    found = lengths.short_view(cx, array, most)
    return array if found is None else found


def may_be_cut(cx: Context, array: Array) -> bool:
    """Whether it is a slice like `x[i : i + 3]`, which the end of `x` may cut short."""
    slices = (cx.slices.get(length.value, ()) for length in array.shape if type(length) is Scalar)
    return not all(is_constant(bounds[:3]) for bounds in slices)


def each_element(cx: Context, array: Array) -> Iterator[Array]:
    """A 0-d view of each element of an array of constant shape, in C order."""
    pointers = [array.pointer]
    for length, stride in zip(array.shape, array.strides, strict=True):
        positions: list[Any] = [*range(length)]
        if isinstance(stride, Scalar):  # Coarsening needs an `index` to see a subscript here.
            positions[1:] = (trusted_index(cx, at, length) for at in positions[1:])
        steps = [multiply(cx, at, stride) if n else 0 for n, at in enumerate(positions)]
        pointers = [moved(cx, pointer, step) for pointer in pointers for step in steps]
    for pointer in pointers:
        yield Array(pointer, array.dtype, (), (), array.provenance, array.align)


def each_number(cx: Context, array: Array) -> Iterator[Array]:
    """Likewise, of each real number in those elements."""
    for element in each_element(cx, array):
        yield from _numbers(cx, element)


def moved(cx: Context, pointer: Scalar, offset: Any) -> Scalar:
    """`pointer` advanced by `offset` bytes."""
    if not isinstance(offset, Scalar) and offset == 0:
        return pointer
    return Scalar(cx.value("offset", [pointer.value, to_ir(cx, offset, INT)], pointer.type))


def keys_of(cx: Context, key: Any) -> list[Any]:
    """The parts of a subscript."""
    return list(collect(cx, key)) if issubclass(python_type(key), tuple) else [key]


def is_index_array(key: Any) -> bool:
    """Whether this part of a subscript makes it NumPy's advanced indexing."""
    return bool(key.shape) if type(key) is Array else python_type(key) in (list, tuple, range)


def view(cx: Context, array: Array, key: Any) -> tuple[Array, bool]:
    """The view that `array[key]` selects, and whether NumPy would give a scalar for it."""
    if isinstance(key, str):
        return field(cx, array, key), not array.shape
    names = array.dtype.names
    if names and not array.shape and type(key) is int and -len(names) <= key < len(names):
        return field(cx, array, names[key]), True
    keys = keys_of(cx, key)
    if array.provenance.access == "disjoint":
        array = open_disjoint(cx, array, keys)
    used = sum(key is not None and key is not ... for key in keys)
    if used > len(array.shape):
        problem = f"`{array.provenance.name}` is {describe(array)}, and has {used} indices here"
        raise cx.python_error(IndexError, problem)
    ellipses = [position for position, key in enumerate(keys) if key is ...]
    if len(ellipses) > 1:
        raise cx.python_error(IndexError, "an index can have only one `...`")
    rest = ellipses[0] if ellipses else len(keys)
    keys[rest : rest + 1] = [slice(None)] * (len(array.shape) - used)

    axes = iter(enumerate(zip(array.shape, array.strides, strict=True)))
    pointer, shape, strides = array.pointer, [], []
    for part in keys:
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        axis, (length, stride) = next(axes)
        bounds = as_record(part)
        if bounds is not None and bounds.cls is slice:
            first, count, step = slice_axis(cx, bounds.fields, length)
            shape.append(count)
            strides.append(multiply(cx, stride, step))
        else:
            first = checked_index(cx, part, length, axis, wrap=cx.options.negative_indices)
        pointer = moved(cx, pointer, multiply(cx, first, stride))
    selected = replace(array, pointer=pointer, shape=tuple(shape), strides=tuple(strides))
    return selected, not shape and not ellipses


def field(cx: Context, array: Array, name: str) -> Array:
    """A view of one field of a structured array."""
    fields: Any = array.dtype.fields or {}
    if name not in fields:
        hint = f"its fields are {', '.join(fields)}" if fields else ""
        raise cx.python_error(ValueError, f"{describe(array)} has no field {name!r}", hint)
    dtype, offset = fields[name][:2]
    return Array(
        moved(cx, array.pointer, offset),
        dtype.base,
        array.shape + dtype.shape,
        array.strides + contiguous_strides(cx, dtype.shape, dtype.base.itemsize),
        array.provenance,
        math.gcd(array.align, offset, dtype.base.alignment),
    )


def component(cx: Context, array: Array, name: str) -> Array:
    """The "real" or the "imag" parts of an array of complex numbers."""
    dtype = np.dtype(f"f{array.dtype.itemsize // 2}")
    pointer = moved(cx, array.pointer, dtype.itemsize * (name == "imag"))
    return replace(array, pointer=pointer, dtype=dtype, align=math.gcd(array.align, dtype.itemsize))


def for_each_row(cx: Context, array: Array, consume: Any, *, unroll: bool = False) -> None:
    """Pass a view of each item along the first axis to `consume`."""
    require_whole(cx, array)

    def visit(position: Any) -> None:
        pointer = moved(cx, array.pointer, multiply(cx, position, array.strides[0]))
        consume(replace(array, pointer=pointer, shape=array.shape[1:], strides=array.strides[1:]))

    cx.iterate(cx.call(range, array.shape[0]), visit, unroll=unroll)


def element_type(cx: Context, array: Array) -> ir.Type:
    type = type_of_dtype(array.dtype)
    if type is None:
        raise cx.error(f"this needs an array of real numbers, not one of {array.dtype}")
    return type


def get_item(cx: Context, array: Array, key: Any) -> Any:
    part, is_element = view(cx, array, key)
    return load(cx, part) if is_element and not part.shape else part


def load(cx: Context, element: Array) -> Any:
    """The value of a 0-d view. As in NumPy, a structured element stays a view."""
    if records.is_compound(element.dtype):
        return records.assemble(element.dtype, (load(cx, part) for part in _numbers(cx, element)))
    if element.dtype.names is not None:
        return element
    require_whole(cx, element)
    type = element_type(cx, element)
    return Scalar(cx.value("load", [element.pointer.value], type, **access(element, element.align)))


def detached(cx: Context, target: Array, element: Any) -> Any:
    """A loaded element that no store to `target` can change. Only a record needs a copy."""
    if not isinstance(element, Array) or element.shape or not _may_overlap(target, element):
        return element
    copy = allocate(cx, "local", (), element.dtype)
    _store(cx, copy, element)
    return copy


def _may_overlap(a: Array, b: Array) -> bool:
    return not set(memories(a)).isdisjoint(memories(b))


def access(array: Array, align: int) -> dict[str, Any]:
    """The attributes of a load or a store."""
    cache = array.provenance.cache
    return {"align": align} | ({"cache": cache} if cache else {})


def _numbers(cx: Context, element: Array) -> Iterator[Array]:
    """A view of each real number in a compound element."""
    for offset, dtype in records.layout(element.dtype):
        align = math.gcd(element.align, offset, dtype.alignment)
        yield replace(element, pointer=moved(cx, element.pointer, offset), dtype=dtype, align=align)


def set_item(cx: Context, array: Array, key: Any, value: Any) -> None:
    if array.provenance.access == "read" or array.provenance.restricted_by:
        require_writable(cx, array)
    target = view(cx, array, key)[0]
    assign(cx, target, value)
    require_writable(cx, target)


def assign(cx: Context, target: Array, value: Any) -> None:
    """`target[...] = value`, with NumPy's broadcasting."""
    require_whole(cx, target)
    if isinstance(value, Union):
        split_union(cx, value, lambda option: assign(cx, target, option))
    elif isinstance(value, Array) and same(value, target):
        return  # As after `a[i] += b`.
    elif not target.shape:
        _store(cx, target, value)
    else:
        if isinstance(value, Array):
            value = _as_source(cx, target, value)
            value = detached(cx, target, value) if value.dtype.names else value
        axes = _axes(cx, target, value)
        if axes > len(target.shape):
            problem = f"cannot assign values with {axes} axes to {describe(target)}"
            raise cx.python_error(ValueError, problem)
        shape = target.shape[len(target.shape) - axes :]
        if isinstance(value, Array) and not _can_unroll(value.shape, shape):
            from oxide.codegen.frontend.data import long_views

            source = Record(long_views.Operand, as_operand(cx, target, value))
            cx.call(long_views.copy, target, Partial(_converted, (target.dtype,), {}), source)
        else:
            _broadcast(cx, target, _read_all(cx, shape, value, target), axes)


def _as_source(cx: Context, target: Array, array: Array) -> Array:
    """`array` with a constant shape if it is short, and without any spare leading axes of 1."""
    require_whole(cx, array)
    # A transpose in place needs a copy. Any other long row gains little from a build of its own.
    spare = len(target.shape) - len(array.shape)
    is_unrolled = spare >= 0 and _can_unroll(array.shape, target.shape[spare:])
    if not is_unrolled and not (may_be_cut(cx, array) and may_be_cut(cx, target)):
        array = short_view(cx, array, MAX_ELEMENTS if array.shape[1:] else _MOST_UNROLLED)
    while len(array.shape) > len(target.shape) and same(array.shape[0], 1):
        array = view(cx, array, (0, ...))[0]
    return array


def _can_unroll(source: tuple[Any, ...], target: tuple[Any, ...]) -> bool:
    """Whether each axis has a constant length on one side, and there are few enough elements."""
    known = [b if isinstance(a, Scalar) else a for a, b in zip(source, target, strict=True)]
    return is_constant(tuple(known)) and math.prod(known) <= _MOST_READ_AT_ONCE


def as_operand(cx: Context, target: Array, array: Array) -> dict[str, Any]:
    """The fields of a `long_views.Operand`: `array` broadcast to `target`, and where it lies."""
    spare = len(target.shape) - len(array.shape)
    strides = [0] * spare
    for wanted, length, stride in zip(
        target.shape[spare:], array.shape, array.strides, strict=True
    ):
        is_equal = same(length, wanted) or compare(cx, "eq", length, wanted)
        fits = binary(cx, "or", is_equal, compare(cx, "eq", length, 1))
        values = [one for one in (length, wanted) if isinstance(one, Scalar)]
        shown = ("{}" if isinstance(one, Scalar) else one for one in (length, wanted))
        check(cx, fits, ValueError, "cannot broadcast length {} to {}".format(*shown), values)
        strides.append(select(cx, is_equal, stride, 0))
    gap = None
    if _may_overlap(target, array):
        starts = (
            Scalar(cx.value("address", [one.pointer.value], ir.U64)) for one in (array, target)
        )
        gap = convert(cx, binary(cx, "sub", *starts), Kind(ir.I64))
    return {"view": replace(array, shape=target.shape, strides=tuple(strides)), "gap": gap}


def convert_element(cx: Context, dtype: np.dtype[Any], element: Any) -> Any:
    """An array's element, ready to be stored as `dtype`. Unlike a lone integer, it wraps."""
    kind, type = kind_of(element), type_of_dtype(dtype)
    are_integers = kind and type and kind.type.is_integer and type.is_integer
    return convert(cx, element, Kind(type)) if type and are_integers else element


_converted = primitive(convert_element)


def _axes(cx: Context, target: Array, value: Any) -> int:
    """The `ndim` that NumPy would give `value`. For a structured array, a tuple is one element."""
    if isinstance(value, Array):
        return len(value.shape)
    cls = python_type(value)
    if not issubclass(cls, list | range if target.dtype.names else list | range | tuple):
        return 0
    items = collect(cx, value)
    return 1 + (_axes(cx, target, items[0]) if items else 0)


def _read_all(cx: Context, shape: tuple[Any, ...], value: Any, target: Array) -> Any:
    """Load all of `value` before anything is stored, since it may overlap the target."""
    if not shape:
        return load(cx, value) if isinstance(value, Array) and not value.shape else value
    if isinstance(value, Array) and value.shape:
        value = short_view(cx, value) if isinstance(shape[0], Scalar) else value
        length = next((n for n in (value.shape[0], shape[0]) if not isinstance(n, Scalar)), None)
        if length is None:
            raise cx.error(
                "cannot assign a sequence of long arrays in one statement",
                "assign each of them to its own row",
            )
        loaded = (detached(cx, target, item) for item in unpack(cx, value, length))
        items = tuple(convert_element(cx, target.dtype, item) for item in loaded)
    else:
        items = collect(cx, value)
    return tuple(_read_all(cx, shape[1:], item, target) for item in items)


def _broadcast(cx: Context, target: Array, source: Any, axes: int) -> None:
    """Store `source`, which is tuples nested `axes` deep, along the last axes of `target`."""
    # An array that is indexed only by constants can be promoted to SSA values.
    is_small = (
        not cx.is_hand_tuned
        and is_constant(target.shape)
        and math.prod(target.shape) <= _MOST_UNROLLED
    )
    each_row = partial(
        for_each_row, cx, target, unroll=is_small and target.pointer.type is ir.LOCAL
    )
    if not target.shape:
        assign(cx, target, source)
    elif axes < len(target.shape):
        each_row(lambda row: _broadcast(cx, row, source, axes))
    elif len(source) == 1:
        each_row(lambda row: _broadcast(cx, row, source[0], axes - 1))
    else:
        count = len(source)
        _check_length(cx, target, count, f"cannot assign {count} values to {{}} elements")
        for position, item in enumerate(source):
            _broadcast(cx, view(cx, target, position)[0], item, axes - 1)


def _store(cx: Context, element: Array, value: Any) -> None:
    names = element.dtype.names
    if names is not None and not records.is_compound(element.dtype):
        if isinstance(value, Array) and value.dtype.names is not None:
            value = tuple(get_item(cx, value, name) for name in value.dtype.names)
        items = [value] * len(names) if kind_of(value) else collect(cx, value)
        if len(items) != len(names):
            raise cx.python_error(
                ValueError, f"cannot assign {len(items)} values to {len(names)} fields"
            )
        for name, item in zip(names, items, strict=True):
            assign(cx, field(cx, element, name), item)
        return
    if isinstance(value, Array) and not value.shape:
        value = load(cx, value)
    numbers = records.disassemble(cx, element.dtype, value)
    for part, number in zip(_numbers(cx, element), numbers, strict=True):
        operands = [part.pointer.value, stored(cx, part, number)]
        cx.emit("store", operands, **access(part, part.align))


def stored(cx: Context, array: Array, value: Any) -> ir.Value:
    """`value` converted to an element of `array`."""
    if isinstance(value, Union):
        kind = Kind(element_type(cx, array))
        return to_ir(
            cx, split_union(cx, value, lambda option: Scalar(stored(cx, array, option))), kind
        )
    if isinstance(value, Array) and not value.shape:
        value = load(cx, value)
    if kind_of(value) is None:
        problem = f"cannot store {describe(value)} in an element of `{array.provenance.name}`"
        raise cx.python_error(TypeError, problem)
    return to_ir(cx, value, Kind(element_type(cx, array)), "store")


def _check_length(cx: Context, array: Array, expected: int, message: str) -> None:
    length = array.shape[0]
    values = [length] if isinstance(length, Scalar) else []
    message = message if values else message.format(length)
    check(cx, compare(cx, "eq", length, expected), ValueError, message, values)


def unpack(cx: Context, array: Array, count: int) -> tuple[Any, ...]:
    """The items of `array`, after a check that it has `count` of them."""
    if not array.shape:
        return collect(cx, array)
    _check_length(cx, array, count, f"expected {count} values to unpack, got {{}}")
    return tuple(get_item(cx, array, position) for position in range(count))
