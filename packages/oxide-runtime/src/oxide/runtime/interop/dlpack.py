"""DLPack: its C structures, and importing and exporting arrays through them."""

import ctypes
from typing import Any

import numpy as np

from oxide.runtime import discovery, transfer
from oxide.runtime.abi.dtypes import dtype_named
from oxide.runtime.backend import Device
from oxide.runtime.interop.foreign import (
    LEGACY_STREAM,
    ForeignStorage,
    order_for_export,
    require_native,
)
from oxide.runtime.layout import array_at, c_layout, layout_of
from oxide.runtime.views import ArrayView, view_of_numpy

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2

NAME_OF_TYPE = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (12, 8): "float8_e5m2",
}
"""The dtype's name for each type code and width."""

CODE_OF_NAME = {name: code for (code, _), name in NAME_OF_TYPE.items()}


class Tensor(ctypes.Structure):
    """`DLTensor`, which is also how the unversioned `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


# Our own prototypes: setting `argtypes` on `ctypes.pythonapi` would affect every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> tuple[Tensor, bool]:
    """Return the tensor in a capsule, which still owns it, and whether it is read-only.

    A copy that the producer made counts as read-only, since a write to it would be lost.
    """
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name)), False
    if name != b"dltensor_versioned":
        raise TypeError(f"expected an unused DLPack capsule, got one named {name!r}")
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
    if managed.major != VERSION[0]:
        raise TypeError(f"the array uses DLPack {managed.major}; Oxide reads DLPack {VERSION[0]}")
    return managed.tensor, bool(managed.flags & (_READ_ONLY | _IS_COPIED))


def mark_as_copy(capsule: object) -> None:
    """Set `DLPACK_FLAG_BITMASK_IS_COPIED`, if the capsule is versioned and so has flags."""
    if (name := _capsule_name(capsule)) == b"dltensor_versioned":
        _VersionedTensor.from_address(_capsule_pointer(capsule, name)).flags |= _IS_COPIED


_NO_ORDERING = -1
_HOST = (CPU, 0)

# JAX's arrays are immutable, but its capsules do not always say so.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib")


def device_code(device: Device) -> tuple[int, int]:
    """Return the `(device_type, device_id)` that `__dlpack_device__` gives for a device."""
    return _HOST if device._ordinal is None else (CUDA, device._ordinal)


def view_of(owner: Any) -> ArrayView:
    """Describe an array through `__dlpack__`, ordered before the default stream."""
    kind, ordinal = owner.__dlpack_device__()
    if kind not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise TypeError(f"the array is on neither the host nor a CUDA GPU (DLPack device {kind})")
    device = discovery.gpu(ordinal) if kind in (CUDA, CUDA_MANAGED) else None
    stream = LEGACY_STREAM if device else None
    try:
        capsule = owner.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:
        capsule = owner.__dlpack__(stream=stream)

    tensor, readonly = open_capsule(capsule)
    readonly |= type(owner).__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES
    dtype = dtype_named(NAME_OF_TYPE.get((tensor.code, tensor.bits), ""))
    if dtype is None or tensor.lanes != 1:
        raise TypeError(
            f"DLPack type {tensor.code} of {tensor.lanes} x {tensor.bits} bits "
            "cannot be used in a kernel"
        )
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim))
        layout = layout_of(dtype, shape, strides)
    else:
        layout = c_layout(dtype, shape)
    address = (tensor.data or 0) + tensor.byte_offset
    if device:
        require_native(address, layout)
    # The capsule is kept unconsumed, so its own destructor gives the memory back.
    return ArrayView(address, layout, ForeignStorage(device, stream, readonly, capsule), owner)


def export(
    view: ArrayView,
    device: Device,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """Implement `__dlpack__`. Raises `BufferError` for what the protocol cannot express."""
    if view.dtype.name not in CODE_OF_NAME:
        raise BufferError(f"DLPack has no type for {view.dtype}")
    place = device_code(device)
    if dl_device is not None and tuple(dl_device) != place:
        if tuple(dl_device) != _HOST or copy is False:
            raise BufferError(f"cannot export an array on {device} to DLPack device {dl_device}")
        host = view_of_numpy(transfer.download(view, device))
        return _capsule(host, _HOST, max_version, is_copy=True)
    if copy:
        view = transfer.duplicate(view, device)

    if device.is_gpu and stream == _NO_ORDERING:
        view._storage.export()
    else:
        queue = order_for_export(view, device)
        consumer = (
            device._backend.any_queue_for(stream or LEGACY_STREAM) if device.is_gpu else queue
        )
        if consumer is not queue:
            consumer.wait_for(queue)
    return _capsule(view, place, max_version, bool(copy))


def _capsule(
    view: ArrayView, place: tuple[int, int], version: tuple[int, int] | None, is_copy: bool
) -> object:
    # NumPy builds the capsule, because its deleter is C code that is safe on any thread and at
    # exit. It never reads the elements, so only the device and type need correcting.
    carrier = view.dtype if view.dtype.kind == "c" else np.dtype(f"u{view.dtype.itemsize}")
    layout = layout_of(carrier, view.shape, view.strides)
    array = array_at(view.address, layout, readonly=view.readonly, keep=view)
    capsule = array.__dlpack__(max_version=version) if version else array.__dlpack__()
    tensor, _ = open_capsule(capsule)
    tensor.device_type, tensor.device_id = place
    tensor.code = CODE_OF_NAME[view.dtype.name]
    if not view.size:
        tensor.data = None
    if is_copy:
        mark_as_copy(capsule)
    return capsule
