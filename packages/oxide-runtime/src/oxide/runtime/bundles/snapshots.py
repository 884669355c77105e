"""The arrays that a bundle's kernels reach by name, as they were when it was built."""

import contextvars
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import ArraySpec
from oxide.runtime.arrays.creation import asarray
from oxide.runtime.backend import Device
from oxide.runtime.bundles.container import MAX_BYTES, check_size
from oxide.runtime.bundles.dtypes import read_dtype, read_shape
from oxide.runtime.bundles.fields import Field
from oxide.runtime.interop.adapters import view
from oxide.runtime.layout import c_layout
from oxide.runtime.views import ArrayView


class Snapshot:
    """The bytes of an array in C order, with a copy on each device that has needed them."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> None:
        self.dtype, self.shape, self.data = dtype, shape, data
        self.spec = stored_spec(dtype, shape)
        self._copies: dict[Device, ArrayView] = {}

    def on(self, device: Device) -> ArrayView:
        """The array, in the device's memory."""
        if device not in self._copies:
            host = np.frombuffer(self.data, self.dtype).reshape(self.shape)
            # The copy outlives the stream or the capture that the first launch is in.
            self._copies[device] = view(contextvars.Context().run(asarray, host, device))
        return self._copies[device]


def stored_spec(dtype: np.dtype[Any], shape: Sequence[int]) -> ArraySpec:
    """What code may assume of a snapshot, whatever the layout of the array that it is taken of."""
    if 0 in shape:
        return ArraySpec(dtype, len(shape))
    return c_layout(dtype, tuple(shape)).specs[True]


def take_snapshot(array: Any) -> Snapshot:
    """Copy any library's array. Raises `BundleError` if no bundle could hold it."""
    source = view(array)
    check_size(source.size * source.dtype.itemsize)
    host = asarray(source, source.device or "cpu").to_numpy()
    return Snapshot(source.dtype, source.shape, host.tobytes())


def read_snapshot(field: Field, data: bytes) -> Snapshot:
    dtype, shape = read_dtype(field["dtype"]), read_shape(field["shape"])
    field["dtype"].require(dtype.subdtype is None, "must be that of one element")
    span = math.prod(max(length, 1) for length in shape) * dtype.itemsize
    fits = span <= MAX_BYTES and math.prod(shape) * dtype.itemsize == len(data)
    field.require(fits, f"does not describe the {len(data):,} bytes of its section")
    return Snapshot(dtype, shape, data)
