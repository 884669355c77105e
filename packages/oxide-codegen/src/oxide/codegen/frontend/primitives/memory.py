"""Shared and constant memory, tensor maps, and accesses that bypass the checks of indexing."""

import ast
import math
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context, Frame
from oxide.codegen.frontend.data import arrays, records, sequences, tables
from oxide.codegen.frontend.data.indices import exact_position
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.flow.unions import split_unions
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import INT
from oxide.codegen.frontend.library import array_methods, scalars
from oxide.codegen.frontend.numbers.arithmetic import binary
from oxide.codegen.frontend.numbers.comparison import both, compare, select
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import require_writable, whole_array
from oxide.codegen.frontend.structure import same
from oxide.codegen.frontend.values import Array, Provenance, Scalar
from oxide.codegen.target import MAX_CONSTANT_BYTES
from oxide.ir.dialects.core import TABLE_ALIGN
from oxide.runtime.abi import VECTOR_BYTES


@primitive
def allocate_shared(
    cx: Context, shape: Any, dtype: Any, align: int = VECTOR_BYTES, tile_order: str | None = None
) -> Any:
    array = array_methods.allocate(cx, "gpu.shared", shape, dtype, align)
    label_shared(cx, array.dtype.itemsize, array.shape, tile_order)
    return array


@primitive
def reinterpreted(cx: Context, array: Any, dtype: Any) -> Any:
    """All that `allocate_shared` gave, as a 1-d array of another dtype."""
    dtype = scalars.dtype_of(cx, dtype)
    length = math.prod(array.shape) * array.dtype.itemsize // dtype.itemsize
    strides, align = (dtype.itemsize,), dtype.alignment
    return replace(array, dtype=dtype, shape=(length,), strides=strides, align=align)


@primitive
def dynamic_shared(cx: Context, dtype: Any, offset: Any = None) -> Any:
    """The launch's shared memory as a 1-d array: all of it, or what follows `offset` bytes."""
    dtype = array_methods.element_dtype(cx, dtype, "a shared array")
    pointer, size = map(Scalar, cx.emit("gpu.dynamic_shared", [], [ir.SHARED, ir.I64]).results)
    size.weak = True
    if offset is None:
        label_shared(cx, dtype.itemsize, None)
    else:
        label_shared_bytes(cx)
        offset = _checked_offset(cx, offset, size, dtype.alignment)
        pointer, size = arrays.moved(cx, pointer, offset), binary(cx, "sub", size, offset)
    length = binary(cx, "floordiv", size, dtype.itemsize)
    provenance = Provenance("the dynamic shared array", "mut", -1)
    return Array(pointer, dtype, (length,), (dtype.itemsize,), provenance, dtype.alignment)


def _checked_offset(cx: Context, offset: Any, size: Scalar, align: int) -> Any:
    offset = exact_position(cx, offset, "an offset")
    offset = Scalar(to_ir(cx, offset, INT), weak=True)
    inside = both(cx, compare(cx, "ge", offset, 0), compare(cx, "le", offset, size))
    message = "offset {} is outside the launch's {} bytes of dynamic shared memory"
    check(cx, inside, ValueError, message, [offset, size])
    aligned = compare(cx, "eq", binary(cx, "mod", offset, align), 0)
    message = f"offset {{}} is not a multiple of {align} bytes, as this dtype needs"
    check(cx, aligned, ValueError, message, [offset])
    # A thread that keeps running after those checks must still stay inside the memory.
    return select(cx, both(cx, inside, aligned), offset, 0) if cx.options.checks else offset


@primitive
def unchecked(cx: Context, array: Any, offset: Any, dtype: Any = None) -> Any:
    """A 0-d view of whatever lies `offset` bytes from the start of `array`."""
    array = whole_array(cx, array)
    dtype = array.dtype if dtype is None else scalars.dtype_of(cx, dtype)
    pointer, align = arrays.moved(cx, array.pointer, offset), math.gcd(array.align, dtype.alignment)
    return replace(array, pointer=pointer, dtype=dtype, shape=(), strides=(), align=align)


@primitive
def naturally_aligned(cx: Context, element: Any) -> Any:
    """The same view, whose address the caller knows to be a multiple of its element's size."""
    return replace(element, align=element.dtype.itemsize)


@primitive
def address(cx: Context, array: Any) -> Any:
    """Where an array starts in its memory space, as an `int`."""
    unsigned = cx.value("address", [whole_array(cx, array).pointer.value], ir.U64)
    return Scalar(cx.value("bitcast", [unsigned], ir.I64), weak=True)


@primitive
def memory_space(cx: Context, array: Any) -> str:
    return whole_array(cx, array).pointer.type.name.removeprefix("ptr.")


@primitive
def is_homogeneous(cx: Context, array: Any) -> bool:
    """Whether each element is numbers of one type, as `load_adjacent` needs."""
    return records.is_homogeneous(whole_array(cx, array).dtype)


@primitive
def load_adjacent(cx: Context, first: Any, count: int, align: int) -> Any:
    """`count` elements from the start of `first`, whose address is a multiple of `align`."""
    places = records.layout(first.dtype)
    types = [arrays.element_type(cx, replace(first, dtype=places[0][1]))] * len(places) * count
    op = cx.emit("load", [first.pointer.value], types, vector=True, **arrays.access(first, align))
    numbers = map(Scalar, op.results)
    return tuple(records.assemble(first.dtype, numbers) for _ in range(count))


@primitive
def store_adjacent(cx: Context, first: Any, values: Any, align: int) -> None:
    require_writable(cx, first)
    place = replace(first, dtype=records.layout(first.dtype)[0][1])
    converted = [
        arrays.stored(cx, place, number)
        for value in sequences.collect(cx, values)
        for number in records.disassemble(cx, first.dtype, value)
    ]
    cx.emit("store", [first.pointer.value, *converted], **arrays.access(first, align))


@primitive
def as_element(cx: Context, array: Any, value: Any) -> Any:
    """`value` as it would be after a store to `array`."""
    places = (replace(array, dtype=dtype) for _, dtype in records.layout(array.dtype))
    pairs = zip(places, records.disassemble(cx, array.dtype, value), strict=True)
    return records.assemble(array.dtype, (Scalar(arrays.stored(cx, *pair)) for pair in pairs))


_MAKERS = ("shared", "dynamic_shared", "__init__")
"""The language's functions that return their allocation. Any other's is its scratch memory."""


def label_shared(
    cx: Context, itemsize: int, shape: tuple[int, ...] | None, tile_order: str | None = None
) -> None:
    """Name the allocation that was just emitted, for the checker's reports."""
    if cx.target.is_checked:
        facts = {"itemsize": itemsize, "shape": shape, "tile_order": tile_order}
        cx.builder.region.ops[-1].attributes |= {"name": _name(cx), **facts}


def label_shared_bytes(cx: Context) -> None:
    """Label dynamic shared memory cut into arrays. They may overlap, so reports count bytes."""
    label_shared(cx, 1, None)
    if cx.target.is_checked:
        cx.builder.region.ops[-1].attributes["name"] = "<bytes of dynamic shared memory>"


def _name(cx: Context) -> str:
    """The variable that the user's code assigns the array to."""
    frame: Frame = cx.frame
    called = "shared"
    while frame.function.definition.internal and frame.parent is not None:
        called, frame = frame.function.definition.name, frame.parent
    assert cx.location is not None
    place = cx.location.for_user()
    for node in ast.walk(frame.function.definition.node):
        for target, value in _assignments(node):
            if called in _MAKERS and (value.lineno, value.col_offset) == (place.line, place.column):
                return ast.unparse(target)
    return "<shared>" if called in _MAKERS else f"<scratch of {called}>"


def _assignments(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return list(zip(targets, values, strict=False))
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return []


_placed = WeakKeyDictionary[Context, frozenset[bytes]]()


@primitive
def constant_array(cx: Context, data: Any, layout: Any) -> Any:
    """`data` in constant memory, as an array with the dtype and shape of the subarray `layout`."""
    return split_unions(cx, (data, layout), lambda *options: _place(cx, *options))


def _place(cx: Context, data: bytes, layout: np.dtype[Any]) -> Array:
    placed = _placed.get(cx, frozenset()) | {data}
    total = sum(len(table) + -len(table) % TABLE_ALIGN for table in placed)
    if total > MAX_CONSTANT_BYTES:
        raise cx.error(
            f"the kernel's tables need {total} bytes of constant memory,"
            f" and a GPU has {MAX_CONSTANT_BYTES}",
            "use a plain array for the largest",
        )
    pointer = Scalar(tables.place(cx, data.hex()))
    _placed[cx] = placed
    dtype, provenance = layout.base, Provenance("a constant table", "read", -1)
    strides = arrays.contiguous_strides(cx, layout.shape, dtype.itemsize)
    return Array(pointer, dtype, layout.shape, strides, provenance, dtype.alignment)


@primitive
def tensor_map(cx: Context, array: Any, box: tuple[int, ...], swizzle: int) -> Any:
    """The TMA descriptor of an argument, whose axes may be permuted."""
    array = whole_array(cx, array)
    argument = cx.arrays.get(array.pointer.value)
    sizes = list(zip(argument.shape, argument.strides, strict=True)) if argument is not None else []
    axes = [
        axis
        for mine in zip(array.shape, array.strides, strict=True)
        for axis, its in enumerate(sizes)
        if same(mine, its)
    ]
    if argument is None or len(axes) != len(sizes) or array.dtype != argument.dtype:
        raise cx.error(
            "TMA works on a whole argument, or its transpose", "slice it before the launch"
        )
    attributes = {"axes": tuple(reversed(axes)), "box": tuple(reversed(box)), "swizzle": swizzle}
    return Scalar(cx.value("gpu.tensor_map", [array.pointer.value], ir.GENERIC, **attributes))
