"""DLPack, in both directions."""

from typing import Any

import numpy as np

from oxide.runtime import discovery
from oxide.runtime.arrays import transfer
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.layout import c_layout, layout_of
from oxide.runtime.arrays.raw import array_at
from oxide.runtime.hardware import Device
from oxide.runtime.interop import dlpack_abi as abi
from oxide.runtime.interop import numpy_arrays
from oxide.runtime.interop.dtype_names import dtype_named
from oxide.runtime.interop.foreign import LEGACY_STREAM, ForeignOrigin, hand_over, require_clean

_NO_ORDERING = -1
_HOST = (abi.CPU, 0)

# JAX's arrays are immutable, but its capsules do not always say so.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib")


def device_code(device: Device) -> tuple[int, int]:
    """Return a device as `__dlpack_device__` spells it."""
    return _HOST if device._ordinal is None else (abi.CUDA, device._ordinal)


def view_of(owner: Any) -> ArrayView:
    """Describe an array through `__dlpack__`, ordered before the default stream."""
    kind, ordinal = owner.__dlpack_device__()
    if kind not in (abi.CPU, abi.CUDA, abi.CUDA_HOST, abi.CUDA_MANAGED):
        raise TypeError(f"the array is on neither the host nor a CUDA GPU (DLPack device {kind})")
    device = discovery.gpu(ordinal) if kind in (abi.CUDA, abi.CUDA_MANAGED) else None
    stream = LEGACY_STREAM if device else None
    try:
        capsule = owner.__dlpack__(stream=stream, max_version=abi.VERSION)
    except TypeError:
        capsule = owner.__dlpack__(stream=stream)

    tensor, readonly = abi.open_capsule(capsule)
    readonly |= type(owner).__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES
    dtype = dtype_named(abi.NAME_OF_TYPE.get((tensor.code, tensor.bits), ""))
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
        require_clean(address, layout)
    # The capsule is kept unconsumed, so its own destructor gives the memory back.
    return ArrayView(address, layout, ForeignOrigin(device, stream, readonly, capsule), owner)


def export(
    view: ArrayView,
    device: Device,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """Implement `__dlpack__`. Raises `BufferError` for what the protocol cannot express."""
    if view.dtype.name not in abi.CODE_OF_NAME:
        raise BufferError(f"DLPack has no type for {view.dtype}")
    place = device_code(device)
    if dl_device is not None and tuple(dl_device) != place:
        if tuple(dl_device) != _HOST or copy is False:
            raise BufferError(f"cannot export an array on {device} to DLPack device {dl_device}")
        host = numpy_arrays.view_of(transfer.download(view, device))
        return _capsule(host, _HOST, max_version, is_copy=True)
    if copy:
        from oxide.runtime.arrays.copying import duplicate

        view = duplicate(view, device)

    if device.is_gpu and stream == _NO_ORDERING:
        view._origin.export()
    else:
        queue = hand_over(view, device)
        consumer = device._backend.partner_for(stream or LEGACY_STREAM) if device.is_gpu else queue
        if consumer is not queue:
            consumer.follow(queue)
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
    tensor, _ = abi.open_capsule(capsule)
    tensor.device_type, tensor.device_id = place
    tensor.code = abi.CODE_OF_NAME[view.dtype.name]
    if not view.size:
        tensor.data = None
    if is_copy:
        abi.mark_as_copy(capsule)
    return capsule
