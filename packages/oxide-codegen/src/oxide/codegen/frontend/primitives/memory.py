"""Shared memory, and access that goes round the checks of indexing."""

import math
from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, sequences
from oxide.codegen.frontend.data.ownership import require_writable, whole_array
from oxide.codegen.frontend.library import array_methods, scalars
from oxide.codegen.frontend.natives import primitive
from oxide.codegen.frontend.numbers.arithmetic import binary
from oxide.codegen.frontend.primitives.labels import label_shared
from oxide.codegen.frontend.values import Array, Provenance, Scalar
from oxide.runtime.abi import VECTOR_BYTES


@primitive
def allocate_shared(
    cx: Context, shape: Any, dtype: Any, align: int = VECTOR_BYTES, tile_order: str | None = None
) -> Any:
    array = array_methods.allocate(cx, "gpu.shared", shape, dtype, align)
    label_shared(cx, array.dtype.itemsize, array.shape, tile_order)
    return array


@primitive
def dynamic_shared(cx: Context, dtype: Any) -> Any:
    dtype = scalars.dtype_of(cx, dtype)
    pointer, size = cx.emit("gpu.dynamic_shared", [], [ir.SHARED, ir.I64]).results
    label_shared(cx, dtype.itemsize, None)
    length = binary(cx, "floordiv", Scalar(size, weak=True), dtype.itemsize)
    provenance = Provenance("the dynamic shared array", "mut", -1)
    return Array(Scalar(pointer), dtype, (length,), (dtype.itemsize,), provenance, dtype.alignment)


@primitive
def unchecked(cx: Context, array: Any, offset: Any, dtype: Any = None) -> Any:
    """A 0-d view of whatever lies `offset` bytes from the start of `array`."""
    array = whole_array(cx, array)
    dtype = array.dtype if dtype is None else scalars.dtype_of(cx, dtype)
    pointer, align = arrays.moved(cx, array.pointer, offset), math.gcd(array.align, dtype.alignment)
    return replace(array, pointer=pointer, dtype=dtype, shape=(), strides=(), align=align)


@primitive
def address(cx: Context, array: Any) -> Any:
    """Where an array starts in its memory space, as an `int`."""
    unsigned = cx.value("address", [whole_array(cx, array).pointer.value], ir.U64)
    return Scalar(cx.value("bitcast", [unsigned], ir.I64), weak=True)


@primitive
def memory_space(cx: Context, array: Any) -> str:
    return whole_array(cx, array).pointer.type.name.removeprefix("ptr.")


@primitive
def load_adjacent(cx: Context, first: Any, count: int, align: int) -> Any:
    """`count` elements from the start of `first`, whose address is a multiple of `align`."""
    types = [arrays.element_type(cx, first)] * count
    return tuple(map(Scalar, cx.emit("load", [first.pointer.value], types, align=align).results))


@primitive
def store_adjacent(cx: Context, first: Any, values: Any, align: int) -> None:
    require_writable(cx, first)
    converted = [arrays.stored(cx, first, value) for value in sequences.collect(cx, values)]
    cx.emit("store", [first.pointer.value, *converted], align=align)
