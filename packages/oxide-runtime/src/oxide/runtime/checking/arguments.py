"""The arrays of a checked launch: which memory to watch, and whose element an address is."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam, Param, parameter_slots
from oxide.runtime.arrays import overlap
from oxide.runtime.arrays.layout import Layout, layout_of


class Argument(NamedTuple):
    """An array as the kernel got it."""

    param: ArrayParam
    address: int
    layout: Layout

    @property
    def low(self) -> int:
        return self.address + self.layout.low

    @property
    def high(self) -> int:
        return self.address + self.layout.high


def unpack(params: Sequence[Param], tensor_maps: int, data: memoryview) -> list[Argument]:
    """The arrays in a parameter buffer that have elements."""
    slots = [slot for slot in parameter_slots(params, tensor_maps) if slot.kind == "address"]
    arrays = [param for param in params if isinstance(param, ArrayParam)]
    arguments = []
    for param, slot in zip(arrays, slots, strict=True):
        ndim = param.spec.ndim
        address, *words = struct.unpack_from(f"Q{2 * ndim}q", data, slot.offset)
        layout = layout_of(param.spec.dtype, tuple(words[:ndim]), tuple(words[ndim:]))
        arguments += [Argument(param, address, layout)] * bool(layout.size)
    return arguments


def watched_spans(arguments: Sequence[Argument]) -> list[tuple[int, int, int]]:
    """The bounds and the granule of each stretch of memory in which something may be written."""
    spans = []
    for group in overlap.group_by_span(arguments, lambda each: (each.address, each.layout)):
        if any(argument.param.written for argument in group):
            low, high = group[0].low, max(argument.high for argument in group)
            edges = [edge for argument in group for edge in _edges(argument, low)]
            spans.append((low, high, math.gcd(VECTOR_BYTES, *edges)))
    return spans


def _edges(argument: Argument, low: int) -> Iterator[int]:
    """Numbers whose common divisor divides where every access to the array begins and ends."""
    yield argument.address - low
    yield from argument.layout.strides
    dtypes: list[np.dtype[Any]] = [argument.layout.dtype]
    while dtypes:
        dtype = dtypes.pop().base
        yield dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
        for inner, offset, *_ in (dtype.fields or {}).values():
            dtypes.append(inner)
            yield offset


def elements_at(arguments: Sequence[Argument], address: int) -> list[str]:
    """How each argument that has the byte at `address` would index it."""
    byte = layout_of(np.dtype(np.uint8), (), ())
    return [
        f"{argument.param.name}[{', '.join(map(str, _index(argument, address, byte))) or '()'}]"
        for argument in arguments
        if overlap.overlaps(argument.layout, byte, address - argument.address)
    ]


def _index(argument: Argument, address: int, byte: Layout) -> list[int]:
    """Halves each axis in turn, which works for any strides."""
    dtype, strides = argument.layout.dtype, argument.layout.strides
    shape, offset, index = list(argument.layout.shape), address - argument.address, []
    for axis, stride in enumerate(strides):
        first = 0
        while (length := shape[axis]) > 1:
            shape[axis] = half = length // 2
            if not overlap.overlaps(layout_of(dtype, tuple(shape), strides), byte, offset):
                first, offset, shape[axis] = first + half, offset - half * stride, length - half
        index.append(first)
    return index
