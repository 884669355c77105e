"""Laying a launch's values out as the bytes that the kernel takes."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import ArrayParam, Param, parameter_slots
from oxide.runtime.abi.parameters import TENSOR_MAP_BYTES
from oxide.runtime.commands import ParameterBuffer

_STRUCT_CODES = {np.dtype(code): code for code in "?bBhHiIqQfd"}


def needs_encoding(dtype: np.dtype[Any]) -> bool:
    """Say whether `struct` lacks a scalar type, which must then go through `scalar_bytes`."""
    return dtype not in _STRUCT_CODES


def scalar_bytes(value: Any, dtype: np.dtype[Any]) -> bytes:
    """Convert a number to the bytes of `dtype`."""
    return np.asarray(value).astype(dtype).tobytes()


class Packer:
    """Writes the parameters of one kernel image with a single precompiled `struct` call."""

    def __init__(self, params: Sequence[Param], tensor_maps: int, spare_address: int) -> None:
        self.slots = parameter_slots(params, tensor_maps)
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
        self.pack_into = struct.Struct("".join(codes)).pack_into

    def pack(self, buffer: ParameterBuffer, values: list[Any], leaves: Sequence[Any]) -> None:
        """Fill the buffer. `values` holds the tensor maps and the claim, and is extended."""
        for kind, leaf in zip(self._kinds, leaves):  # noqa: B905 (a keyword triples zip's cost)
            if kind is True:
                layout = leaf._layout
                values.append(leaf.address if layout.size else self._spare_address)
                values.append(layout.words)
            elif kind is None:
                values.append(leaf)
            else:
                values.append(scalar_bytes(leaf, kind))
        self.pack_into(buffer.data, 0, *values)
