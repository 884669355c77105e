"""Copying whole arrays between the host and a device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.layout import Layout, c_layout, layout_of
from oxide.runtime.arrays.memory import Memory
from oxide.runtime.arrays.raw import address_of, array_at
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device
from oxide.runtime.streams import current_queue


def host_array(view: ArrayView) -> NDArray[Any]:
    """Return a NumPy array over the memory of a view that is on the host."""
    return array_at(view.address, view._layout, keep=view)


def upload(host: NDArray[Any], device: Device) -> ArrayView:
    """Copy to new device memory: in F order if `host` is in F order, else in C order."""
    dtype = layout_of(host.dtype, host.shape, host.strides).dtype
    fortran = host.flags.f_contiguous and not host.flags.c_contiguous
    packed = np.asarray(host, dtype, order="F" if fortran else "C")
    layout = layout_of(dtype, host.shape, host.strides) if fortran else c_layout(dtype, host.shape)
    queue = current_queue(device)
    memory = Memory(device, layout.nbytes, queue)
    if layout.size:
        queue.upload(memory.address, address_of(packed), layout.nbytes)
        # A copy from pinned memory returns before it has read the source.
        queue.drain()
    return ArrayView(memory.address, layout, memory, None)


def download(view: ArrayView, device: Device) -> NDArray[Any]:
    """Wait for the array's pending writes, raise any kernel's fault, and copy it to the host."""
    origin = view._origin
    producer = origin.writer if isinstance(origin, Memory) else origin.library_queue()
    queue = current_queue(device)
    if producer is not None and producer is not queue:
        producer.synchronize()
    elements = read_elements(queue, view.address, view._layout)
    queue.raise_fault()
    return elements if view._layout.is_dense else elements.copy()


def read_elements(queue: Queue, address: int, layout: Layout) -> NDArray[Any]:
    """Copy an array's whole span to the host, wait, and return it with the same strides."""
    if not layout.size:
        queue.drain()
        return np.empty(layout.shape, layout.dtype)
    span = np.empty(layout.high - layout.low, np.uint8)
    queue.download(address_of(span), address + layout.low, span.size)
    queue.drain()
    return np.ndarray(layout.shape, layout.dtype, span, -layout.low, layout.strides)
