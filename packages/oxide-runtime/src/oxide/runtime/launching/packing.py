"""Packs a launch's values into the kernel's parameter buffer, and validates its TMA descriptors.

The driver's rules for descriptors are applied on every device, so the CPU refuses what a GPU would.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import (
    LOGICAL_GEOMETRY,
    ArrayParam,
    KernelImage,
    TensorMapParam,
    parameter_slots,
)
from oxide.runtime.abi.parameters import TENSOR_MAP_BYTES
from oxide.runtime.commands import SWIZZLES, Geometry, ParameterBuffer, TensorMapFields
from oxide.runtime.errors import LaunchError
from oxide.runtime.launching.expressions import compile_expressions
from oxide.runtime.layout import Layout

_STRUCT_CODES = {np.dtype(code): code for code in "?bBhHiIqQfd"}
_GEOMETRY = struct.Struct(f"{len(LOGICAL_GEOMETRY)}q")


def needs_encoding(dtype: np.dtype[Any]) -> bool:
    """Say whether `struct` lacks a scalar type, which must then go through `scalar_bytes`."""
    return dtype not in _STRUCT_CODES


def scalar_bytes(value: Any, dtype: np.dtype[Any]) -> bytes:
    return np.asarray(value).astype(dtype).tobytes()


def geometry_bytes(geometry: Geometry) -> bytes:
    """The hidden parameters `LOGICAL_GEOMETRY`, packed."""
    return _GEOMETRY.pack(*geometry.grid, *geometry.block)


class Packer:
    """Writes the parameters of one kernel image with a single precompiled `struct` call."""

    def __init__(self, image: KernelImage, spare_address: int) -> None:
        params, tensor_maps = image.params, len(image.tensor_maps)
        self.slots = parameter_slots(params, tensor_maps, image.hidden)
        self._spare_address = spare_address
        # True for an array, None for a scalar that `struct` converts, else the scalar's dtype.
        self._kinds: list[Any] = []

        codes = [f"{TENSOR_MAP_BYTES}s"] * tensor_maps + ["Q"]
        position = tensor_maps + 1
        for param in params:
            previous, slot = self.slots[position - 1 : position + 1]
            codes.append(f"{slot.offset - previous.offset - previous.size}x")
            if isinstance(param, ArrayParam):
                codes.append(f"Q{16 * param.spec.ndim}s")
                self._kinds.append(True)
                position += 1 + 2 * param.spec.ndim
            else:
                codes.append(_STRUCT_CODES.get(param.dtype, f"{slot.size}s"))
                self._kinds.append(param.dtype if needs_encoding(param.dtype) else None)
                position += 1
        is_tiled = image.contract.tiling is not None
        self.computed = image.hidden[: len(image.hidden) - is_tiled * len(LOGICAL_GEOMETRY)]
        """The hidden parameters that depend on the leaves, and so are computed for each launch."""
        self._compute = compile_expressions(self.computed, params) if self.computed else None
        codes += [_STRUCT_CODES[param.dtype] for param in self.computed]
        if is_tiled:
            codes.append(f"0q{_GEOMETRY.size}s")  # A count of 0 only aligns.
        self.pack_into = struct.Struct("".join(codes)).pack_into

    def pack(
        self, buffer: ParameterBuffer, values: list[Any], leaves: Sequence[Any], geometry: bytes
    ) -> None:
        """Fill the buffer. `values` holds the tensor maps and the fault flag, and is extended."""
        for kind, leaf in zip(self._kinds, leaves):  # noqa: B905 (a keyword triples zip's cost)
            if kind is True:
                layout = leaf._layout
                values.append(leaf.address if layout.size else self._spare_address)
                values.append(layout.words)
            elif kind is None:
                values.append(leaf)
            else:
                values.append(scalar_bytes(leaf, kind))
        if self._compute is not None:
            values += self._compute(leaves)
        if geometry:
            values.append(geometry)
        self.pack_into(buffer.data, 0, *values)


_ALIGNMENT = 16
_MAX_RANK = 5
_MAX_LENGTH = 2**31
_STRIDE_LIMIT = 2**40
_MAX_BOX = 256
_ITEM_SIZES = (1, 2, 4, 8)


def tensor_map_fields(
    request: TensorMapParam, address: int, layout: Layout, subject: str
) -> TensorMapFields:
    """Describe an array for TMA, or raise `LaunchError` with the value and the limit."""
    problem = _box_problem(request, layout.dtype.itemsize)
    problem = problem or _array_problem(request, address, layout)
    if problem:
        raise LaunchError(f"{subject} cannot be copied by TMA: {problem}")

    itemsize = layout.dtype.itemsize
    lengths = tuple(layout.shape[axis] for axis in request.axes)
    strides, reach = [], lengths[0] * itemsize
    for axis in request.axes[1:]:
        # An axis of length 1 is never stepped along, but the driver still checks its stride.
        unused = min(reach + -reach % _ALIGNMENT, _STRIDE_LIMIT - _ALIGNMENT)
        strides.append(layout.strides[axis] if layout.shape[axis] > 1 else unused)
        reach = strides[-1] * layout.shape[axis]
    return TensorMapFields(
        address, layout.dtype, lengths, tuple(strides), request.box, request.swizzle
    )


def _box_problem(request: TensorMapParam, itemsize: int) -> str | None:
    if not 1 <= len(request.axes) <= _MAX_RANK:
        return f"it has {len(request.axes)} axes; the limit is 1 to {_MAX_RANK}"
    if itemsize not in _ITEM_SIZES:
        return f"its elements take {itemsize} bytes, not one of {_ITEM_SIZES}"
    if request.swizzle not in SWIZZLES:
        return f"the swizzle is {request.swizzle} bytes, not one of {SWIZZLES}"
    if not all(1 <= length <= _MAX_BOX for length in request.box):
        return f"the box is {request.box}; the limit along each axis is 1 to {_MAX_BOX}"
    row_bytes = request.box[0] * itemsize
    if row_bytes % _ALIGNMENT:
        return f"a row of the box takes {row_bytes} bytes, not a multiple of {_ALIGNMENT}"
    if request.swizzle and row_bytes > request.swizzle:
        return f"a row of the box takes {row_bytes} bytes; the swizzle's limit is {request.swizzle}"
    return None


def _array_problem(request: TensorMapParam, address: int, layout: Layout) -> str | None:
    for position, axis in enumerate(request.axes):
        length, stride = layout.shape[axis], layout.strides[axis]
        if not 1 <= length <= _MAX_LENGTH:
            return f"axis {axis} has length {length}; the limit is 1 to {_MAX_LENGTH}"
        if length == 1:
            continue
        if position == 0 and stride != layout.dtype.itemsize:
            return f"axis {axis} has a stride of {stride} bytes, not {layout.dtype.itemsize}"
        if position and (stride % _ALIGNMENT or not 0 <= stride < _STRIDE_LIMIT):
            return (
                f"axis {axis} has a stride of {stride} bytes, "
                f"not a multiple of {_ALIGNMENT} from 0 to below 2**40"
            )
    if address % _ALIGNMENT:
        return f"its address {address:#x} is not a multiple of {_ALIGNMENT}"
    return None
