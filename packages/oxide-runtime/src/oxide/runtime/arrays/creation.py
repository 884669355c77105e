"""Making arrays."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from oxide.runtime import discovery
from oxide.runtime.arrays import transfer
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.device_array import DeviceArray
from oxide.runtime.arrays.layout import ShapeLike, as_shape, c_layout
from oxide.runtime.arrays.memory import Memory
from oxide.runtime.arrays.origin import Origin
from oxide.runtime.hardware import Device
from oxide.runtime.interop.adapters import try_view, view
from oxide.runtime.streams import current_queue, device_or_current


def asarray(x: Any, device: Device | str | None = None) -> DeviceArray:
    """Return `x` as a `DeviceArray`, sharing its memory if it is already on the device.

    Anything else that NumPy can read is copied. Without `device`, an array that is on a device
    stays there, and others go to the enclosing stream's device or the default one.

    Raises:
        TypeError: The elements are Python objects.
        MemoryError: The device has no room.
    """
    source = try_view(x)
    if source is None or source.device is None:
        host = np.asarray(x) if source is None else transfer.host_array(source)
        target = device_or_current(device)
        return DeviceArray(transfer.upload(host, target), target)

    target = source.device if device is None else discovery.device(device)
    if target is source.device:
        return x if isinstance(x, DeviceArray) else DeviceArray(source, target)
    if target._shares_memory_with(source.device):
        origin = Origin(target, readonly=source.readonly)
        return DeviceArray(ArrayView(source.address, source._layout, origin, source), target)
    return DeviceArray(transfer.upload(transfer.download(source, source.device), target), target)


def empty(
    shape: ShapeLike, dtype: DTypeLike = np.float64, device: Device | str | None = None
) -> DeviceArray:
    """Return a C-ordered array whose elements are not initialised.

    Raises:
        ValueError: A length is negative.
        MemoryError: The device has no room.
    """
    target = device_or_current(device)
    element = _native(dtype)
    layout = c_layout(element.base, as_shape(shape) + element.shape)
    memory = Memory(target, layout.nbytes, current_queue(target))
    return DeviceArray(ArrayView(memory.address, layout, memory, None), target)


def zeros(
    shape: ShapeLike, dtype: DTypeLike = np.float64, device: Device | str | None = None
) -> DeviceArray:
    """Return a C-ordered array of zeros. Raises as `empty` does."""
    array = empty(shape, dtype, device)
    current_queue(array.device).fill(array._view.address, b"\0", array.nbytes)
    return array


def full(
    shape: ShapeLike,
    value: Any,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
) -> DeviceArray:
    """Return a C-ordered array with `value` in every element; by default of `value`'s dtype.

    Raises:
        ValueError: A length is negative, or `value` is not a single value.
        OverflowError: `value` does not fit an integer dtype.
        MemoryError: The device has no room.
    """
    element = np.asarray(value, dtype)
    if element.ndim:
        raise ValueError(f"the fill value must be a single value, not of shape {element.shape}")
    array = empty(shape, element.dtype, device)
    pattern = element.astype(array.dtype).tobytes()
    current_queue(array.device).fill(array._view.address, pattern, array.size)
    return array


def empty_like(x: Any, shape: ShapeLike | None = None, dtype: DTypeLike | None = None) -> Any:
    """Return an uninitialised C-ordered array of the same library and device as `x`.

    The shape and dtype default to `x`'s. For a library other than NumPy, PyTorch or CuPy the
    result is a `DeviceArray`.

    Raises:
        TypeError: `x` is not an array, or its library has no such dtype.
    """
    return _like(view(x), shape, dtype, zeroed=False)


def zeros_like(x: Any, shape: ShapeLike | None = None, dtype: DTypeLike | None = None) -> Any:
    """Return what `empty_like` would, filled with zeros."""
    return _like(view(x), shape, dtype, zeroed=True)


def _like(model: ArrayView, shape: ShapeLike | None, dtype: DTypeLike | None, zeroed: bool) -> Any:
    lengths = model.shape if shape is None else as_shape(shape)
    element = model.dtype if dtype is None else _native(dtype)
    if not isinstance(model.owner, DeviceArray):
        array = model._origin.new_array(lengths, element, zeroed)
        if array is not None:
            return array
    return (zeros if zeroed else empty)(lengths, element, model.device)


def _native(dtype: DTypeLike) -> np.dtype[Any]:
    element = np.dtype(dtype)
    return element if element.isnative else element.newbyteorder("=")
