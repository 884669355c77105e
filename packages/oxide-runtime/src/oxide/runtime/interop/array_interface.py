"""The CUDA array interface, version 3, in both directions."""

from typing import Any

import numpy as np

from oxide.runtime import discovery
from oxide.runtime.backend import Device
from oxide.runtime.discovery import list_gpus
from oxide.runtime.interop.foreign import (
    LEGACY_STREAM,
    ForeignStorage,
    order_for_export,
    require_native,
)
from oxide.runtime.layout import as_shape, c_layout, layout_of
from oxide.runtime.scope import current_device
from oxide.runtime.views import ArrayView

_USER_DEFINED = 2  # `dtype.isbuiltin` of the ml_dtypes types


def view_of(owner: object, interface: dict[str, Any]) -> ArrayView:
    """Describe an array from its `__cuda_array_interface__`."""
    if interface.get("mask") is not None:
        raise TypeError("a kernel would ignore the mask of a masked array")
    address, readonly = interface["data"]
    dtype, shape = _dtype(interface), as_shape(interface["shape"])
    strides = interface.get("strides")
    layout = c_layout(dtype, shape) if strides is None else layout_of(dtype, shape, tuple(strides))
    require_native(address, layout)

    device = _device_of(address if layout.size else None)
    storage = ForeignStorage(device, interface.get("stream"), bool(readonly))
    return ArrayView(address or 0, layout, storage, owner)


def export(view: ArrayView, device: Device) -> dict[str, Any]:
    """Return the interface of an array. `AttributeError` tells a consumer that there is none."""
    if not device.is_gpu:
        raise AttributeError("an array on the CPU device has no CUDA array interface")
    if view.dtype.isbuiltin == _USER_DEFINED:
        raise AttributeError(f"the CUDA array interface cannot name {view.dtype}; use DLPack")
    order_for_export(view, device)
    c_ordered = view.strides == c_layout(view.dtype, view.shape).strides
    return {
        "version": 3,
        "data": (view.address if view.size else 0, view.readonly),
        "shape": view.shape,
        "strides": None if c_ordered else view.strides,
        "typestr": view.dtype.str,
        "descr": view.dtype.descr,
        "stream": LEGACY_STREAM,
    }


def _device_of(address: int | None) -> Device:
    """Return the GPU of an address. An empty array has none, and gets the current or first GPU."""
    found = list_gpus()
    if address is not None and found.has_driver:
        from oxide.runtime.cuda.driver import ordinal_of_pointer

        return discovery.gpu(ordinal_of_pointer(address))
    current = current_device()
    return current if current.is_gpu else discovery.gpu(min(found.gpus, default=0))


def _dtype(interface: dict[str, Any]) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(interface["typestr"])
    if dtype.kind == "V" and "descr" in interface:
        return np.lib.format.descr_to_dtype(interface["descr"])
    return dtype
