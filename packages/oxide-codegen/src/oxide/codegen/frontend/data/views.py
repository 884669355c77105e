"""Selects parts of an array, which only computes addresses, lengths and strides."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.indices import checked_index, slice_axis
from oxide.codegen.frontend.data.ownership import open_disjoint, require_whole
from oxide.codegen.frontend.data.sequences import collect
from oxide.codegen.frontend.numbers.arithmetic import multiply
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import INT
from oxide.codegen.frontend.structure import as_record, describe, python_type
from oxide.codegen.frontend.values import Array, Scalar


def contiguous_strides(cx: Context, shape: Sequence[Any], itemsize: int) -> tuple[Any, ...]:
    strides: list[Any] = [itemsize]
    for length in reversed(shape[1:]):
        strides.append(multiply(cx, strides[-1], length))
    return tuple(reversed(strides[: len(shape)]))


def moved(cx: Context, pointer: Scalar, offset: Any) -> Scalar:
    """`pointer`, `offset` bytes further on."""
    if not isinstance(offset, Scalar) and offset == 0:
        return pointer
    return Scalar(cx.value("offset", [pointer.value, to_ir(cx, offset, INT)], pointer.type))


def view(cx: Context, array: Array, key: Any) -> tuple[Array, bool]:
    """The part of `array` that `key` selects, and whether Python would take that for an element."""
    if isinstance(key, str):
        return field(cx, array, key), not array.shape
    names = array.dtype.names
    if names and not array.shape and type(key) is int and -len(names) <= key < len(names):
        return field(cx, array, names[key]), True
    keys = list(collect(cx, key)) if issubclass(python_type(key), tuple) else [key]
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
