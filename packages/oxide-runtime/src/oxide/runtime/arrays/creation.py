"""Making arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from oxide.runtime import discovery, poison, transfer
from oxide.runtime.abi.dtypes import as_dtype, from_torch
from oxide.runtime.arrays.copying import copy
from oxide.runtime.arrays.device_array import DeviceArray
from oxide.runtime.backend import Device, MemoryKind
from oxide.runtime.interop.adapters import try_view, view
from oxide.runtime.layout import (
    Shape,
    ShapeLike,
    address_of,
    array_at,
    as_shape,
    c_layout,
    in_native_order,
)
from oxide.runtime.ordering import Step, perform
from oxide.runtime.scope import LAUNCH_MODE, capturing, current_queue, device_or_current
from oxide.runtime.storage import Alias, Allocation
from oxide.runtime.symbolic import TRACER, Symbolic
from oxide.runtime.transfer import duplicate
from oxide.runtime.views import ArrayView


def asarray(x: Any, device: Device | str | None = None) -> DeviceArray:
    """Return `x` as a `DeviceArray`, sharing its memory if it is already on the device.

    Anything else that NumPy can read is copied. Without `device`, an array that is on a device
    stays there, and others go to the enclosing stream's device or the default one. Raises
    `TypeError` if the elements are Python objects, and `MemoryError` if the device has no room.
    """
    # As `np.asarray` does, drop a subclass's behaviour. A masked array goes on to be refused.
    is_subclass = isinstance(x, np.ndarray) and not hasattr(x, "mask")
    source = try_view(np.asarray(x) if is_subclass else x)
    if tracer := TRACER.get():
        traced: DeviceArray = tracer.asarray(source or view(np.asarray(x)))
        return traced
    if source is None or source.device is None:
        target = device_or_current(device)
        return DeviceArray(transfer.upload(source or view(np.asarray(x)), target), target)

    target = source.device if device is None else discovery.device(device)
    if target is source.device:
        return x if isinstance(x, DeviceArray) else DeviceArray(_retained(source), target)
    if target._shares_memory_with(source.device):
        storage = Alias(source._storage, target, source.readonly)
        return DeviceArray(
            ArrayView(source.address, source._layout, storage, _retained(source)), target
        )
    return DeviceArray(duplicate(source, target), target)


def empty(
    shape: ShapeLike, dtype: DTypeLike = np.float64, device: Device | str | None = None
) -> DeviceArray:
    """Return a C-ordered array whose elements are not initialised.

    Raises `ValueError` if a length is negative, and `MemoryError` if the device has no room.
    """
    return _allocate(shape, dtype, device, "device")


def empty_managed(
    shape: ShapeLike, dtype: DTypeLike = np.float64, device: Device | str | None = None
) -> DeviceArray:
    """As `empty`, but in memory that the driver moves between the GPU and the host on demand.

    `as_numpy()` gives the host's view of it.
    """
    return _allocate(shape, dtype, device, "managed")


def empty_pinned(
    shape: ShapeLike, dtype: DTypeLike = np.float64, device: Device | str | None = None
) -> NDArray[Any]:
    """Return a NumPy array in page-locked memory, which GPUs copy quickly and asynchronously.

    For the CPU device it is ordinary memory. Raises as `empty` does.
    """
    pinned = _allocate(shape, dtype, device, "pinned")._view
    return array_at(pinned.address, pinned._layout, keep=pinned)


def zeros(
    shape: ShapeLike, dtype: DTypeLike = np.float64, device: Device | str | None = None
) -> DeviceArray:
    """Return a C-ordered array of zeros. Raises as `empty` does."""
    array = _allocate(shape, dtype, device, "device", poisoned=False)
    _fill(array._view, b"\0")
    return array


def full(
    shape: ShapeLike,
    value: Any,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
) -> DeviceArray:
    """Return a C-ordered array with `value` in every element; by default of `value`'s dtype.

    Raises as `empty` does, `ValueError` unless `value` is a single value, and `OverflowError` if it
    does not fit an integer dtype.
    """
    if isinstance(value, Symbolic):
        (filled := empty(shape, value.__class__ if dtype is None else dtype))[...] = value
        return filled
    # NumPy checks the range only of Python's integers.
    is_cast = dtype is not None and isinstance(value, np.integer)
    element = np.asarray(int(value) if is_cast else value, from_torch(dtype))
    if element.ndim:
        raise ValueError(f"the fill value must be a single value, not of shape {element.shape}")
    array = _allocate(shape, element.dtype, device, "device", poisoned=False)
    _fill(array._view, element.astype(array.dtype).tobytes())
    return array


def empty_like(x: Any, shape: ShapeLike | None = None, dtype: DTypeLike | None = None) -> Any:
    """Return an uninitialised C-ordered array of the same library and device as `x`.

    The shape and dtype default to `x`'s. For a library other than NumPy, PyTorch or CuPy the result
    is a `DeviceArray`. Raises `TypeError` if `x` is no array, or its library has no such dtype.
    """
    return _like(view(x), shape, dtype, zeroed=False)


def zeros_like(x: Any, shape: ShapeLike | None = None, dtype: DTypeLike | None = None) -> Any:
    """Return what `empty_like` would, filled with zeros."""
    return _like(view(x), shape, dtype, zeroed=True)


def _like(model: ArrayView, shape: ShapeLike | None, dtype: DTypeLike | None, zeroed: bool) -> Any:
    lengths = model.shape if shape is None else as_shape(shape)
    return factory_like(model, lengths, model.dtype if dtype is None else _native(dtype), zeroed)()


def as_result(array: Any, first: ArrayView) -> Any:
    """Return a new array as the library of `first`, a call's first input, would return it.

    NumPy gives a scalar for a 0-d array, and a library such as JAX takes a `DeviceArray` by DLPack.
    """
    if isinstance(array, np.ndarray):
        return array if array.ndim or capturing() else array[()]
    if type(array) is DeviceArray and hasattr(first.owner, "__array_namespace__"):
        return first.owner.__array_namespace__().from_dlpack(array)
    return array


def factory_like(
    model: ArrayView, shape: Shape, dtype: np.dtype[Any], zeroed: bool
) -> Callable[[], Any]:
    """Return a function that does what `empty_like` or `zeros_like` would, and keeps no array."""
    storage = model._storage
    is_own = isinstance(model.owner, DeviceArray) or TRACER.get() is not None
    make = None if is_own else storage.factory(shape, dtype, False)
    if make is None:
        return partial(zeros if zeroed else empty, shape, dtype, model.device)
    if not zeroed:
        return make
    make_zeros: Any = storage.factory(shape, dtype, True)

    def zeroing() -> Any:
        if capturing() is None:
            return make_zeros()
        # The library's own fill would not be captured, and each replay must zero the array.
        array = make()
        _fill(view(array), b"\0")
        return array

    return zeroing


def vector_factory_like(model: ArrayView, dtype: np.dtype[Any]) -> Callable[[int], Any]:
    """As `factory_like`, for 1-d arrays whose length the function takes."""
    storage = model._storage
    if isinstance(model.owner, DeviceArray) or storage.factory((0,), dtype, False) is None:
        return partial(empty, dtype=dtype, device=model.device)
    factory: Any = storage.factory
    return lambda length: factory((length,), dtype, False)()


def _allocate(
    shape: ShapeLike,
    dtype: DTypeLike,
    device: Device | str | None,
    kind: MemoryKind,
    poisoned: bool = True,
) -> DeviceArray:
    element = _native(dtype)
    layout = c_layout(element.base, as_shape(shape) + element.shape)
    if tracer := TRACER.get():
        traced: DeviceArray = tracer.allocate(layout, kind)
        return traced
    target = device_or_current(device)
    memory = Allocation(target, layout.nbytes, current_queue(target), kind)
    # On the CPU device that costs little, and the array may meet the checker later.
    may_be_checked = not target.is_gpu or LAUNCH_MODE.get() == "check"
    if poisoned and may_be_checked and 0 < layout.nbytes <= poison.MAX_BYTES:
        _poison(memory, layout.nbytes, is_on_host=kind == "pinned" or not target.is_gpu)
    return DeviceArray(ArrayView(memory.address, layout, memory, None), target)


def _poison(memory: Allocation, nbytes: int, is_on_host: bool) -> None:
    if is_on_host:
        poison.fill(memory.address, nbytes)
    elif not memory.writer.is_capturing():
        pattern = poison.pattern(memory.address, nbytes)
        memory.writer.upload(memory.address, address_of(pattern), nbytes)
        memory.writer.drain()


def _fill(array: ArrayView, pattern: bytes) -> None:
    if tracer := TRACER.get():
        tracer.fill(array, pattern)
        return
    if array.device is None:
        copy(array, np.frombuffer(pattern * array.dtype.itemsize, array.dtype).reshape(()))
        return
    count = array._layout.nbytes // len(pattern)
    uses = [(array, True)]
    perform(Step(array.device, uses, lambda queue: queue.fill(array.address, pattern, count)))


def _retained(source: ArrayView) -> ArrayView:
    storage = source._storage
    return ArrayView(source.address, source._layout, storage, storage.retain(source.owner))


def _native(dtype: DTypeLike) -> np.dtype[Any]:
    return in_native_order(as_dtype(dtype))
