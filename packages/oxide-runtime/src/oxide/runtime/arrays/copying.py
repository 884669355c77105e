"""The public copies: their checks, their stream, and whether they wait."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.arrays import transfer
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.layout import c_layout
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device
from oxide.runtime.interop import numpy_arrays
from oxide.runtime.interop.adapters import try_view, view
from oxide.runtime.ordering import Step, choose_queue, in_order, perform
from oxide.runtime.scope import current_device, current_queue, refuse_in_capture
from oxide.runtime.streams import Event, as_stream


def copy(target: Any, source: Any, *, stream: Any = None) -> None:
    """Copy `source`, broadcast, into `target`: any two arrays of one dtype, with any strides.

    They may overlap, or be on different devices. The stream is chosen as for a launch, and the
    call waits only if an array is on the host. It then raises the fault of a kernel that failed.

    Raises:
        TypeError: One is no array, or the dtypes differ.
        ValueError: The shapes do not match, or `target` is read-only or repeats its elements.
        LaunchError: `stream` is on another device.
    """
    _copy(view(target), view(source), as_stream(stream), wait=True)


def copy_async(target: Any, source: Any, *, stream: Any = None) -> Event:
    """Start what `copy` does, and return the event of its end. Both arrays are kept alive.

    Until then, nothing else may write a host array or read a host `target`. The call still waits
    for a host `target` that has gaps, and a GPU's driver may wait for memory that is not pinned.
    Inside a capture, the event is never recorded. Raises as `copy` does.
    """
    event = Event()
    device, queue = _copy(view(target), view(source), as_stream(stream), wait=False)
    return event if queue is None else event._record(device, queue)


def assign(target: ArrayView, value: Any) -> None:
    """Copy an array, or anything that NumPy can convert to the target's dtype."""
    source = try_view(value)
    if source is None or (source.device is None and source.dtype != target.dtype):
        if source is not None:
            refuse_in_capture("convert a host array to another dtype")
        host = np.asarray(value if source is None else transfer.host_array(source), target.dtype)
        source = view(host)
        if host.ndim == 0 and target.device is not None:  # A fill waits for nothing.
            queue = current_queue(target.device)
            source = transfer.allocate(source._layout, target.device, queue)
            queue.fill(source.address, host.tobytes(), 1)
    _copy(target, source, None, wait=True)


def duplicate(source: ArrayView, device: Device) -> ArrayView:
    """Copy an array on a device to new memory on that or another."""
    target = transfer.allocate(transfer.layout_for_copy(source), device, current_queue(device))
    _copy(target, source, None, wait=True)
    return target


def _copy(
    target: ArrayView, source: ArrayView, stream: Any, wait: bool
) -> tuple[Device, Queue | None]:
    _check(target, source)
    here, there = target.device, source.device
    if here is not None and there is not None and here._shares_memory_with(there):
        queue = _copy_within(here, target, source, stream)
        if queue is not None:  # Else it was only captured, and each replay marks it.
            target._mark_written()
        return here, queue

    homes = [home for home in (here, there) if home is not None]
    device = max(homes, key=lambda home: home.is_gpu) if homes else current_device()
    uses = [use for use in ((source, False), (target, True)) if use[0].device is device]

    def run(queue: Queue) -> None:
        target._mark_written()
        if not homes:
            queue.synchronize()
            np.copyto(transfer.host_array(target), transfer.host_array(source))
        elif len(homes) == 2 and all(home.is_gpu for home in homes):
            transfer.send_from_peer(target, source, queue)
        elif here is device:
            transfer.send(target, _on_host(source, written=False), queue)
            if wait or there is not None:
                queue.synchronize()
        else:
            if wait:
                transfer.wait_for_producer(source, queue)
            transfer.receive(_on_host(target, written=True), source, queue)
            if wait or here is not None:
                queue.synchronize()

    return device, perform(Step(device, uses, None, run), stream)


def _copy_within(device: Device, target: ArrayView, source: ArrayView, stream: Any) -> Queue | None:
    if target.overlaps(source):
        queue = choose_queue(device, [(target, True)], stream)
        saved = transfer.allocate(c_layout(source.dtype, source.shape), device, queue)
        _copy_within(device, saved, source, queue)
        source = saved
    source = source.broadcast_to(target.shape)
    uses = (source, False), (target, True)
    return perform(Step(device, uses, partial(transfer.enqueue_copy, target, source)), stream)


def _check(target: ArrayView, source: ArrayView) -> None:
    if target.dtype != source.dtype:
        raise TypeError(f"cannot copy an array of {source.dtype} into one of {target.dtype}")
    source.broadcast_to(target.shape)
    if target.readonly:
        raise ValueError("cannot copy into an array that is read-only")
    if target.overlaps_itself:
        raise ValueError("cannot copy into an array whose elements share memory")


def _on_host(array: ArrayView, written: bool) -> ArrayView:
    """To a GPU, an array of the CPU device is host memory, once its pending work is done."""
    if array.device is None:
        return array
    return numpy_arrays.view_of(_settled(array, array.device, written))


def shared_with_host(array: ArrayView, device: Device) -> NDArray[Any]:
    """Implement `DeviceArray.as_numpy`."""
    if device.is_gpu and not array._origin.is_managed:
        raise ValueError(
            f"the host cannot reach this array on {device}; copy it with to_numpy(), "
            "or allocate it with rt.empty_managed"
        )
    refuse_in_capture("read an array")
    shared = _settled(array, device, not array.readonly)
    shared.flags.writeable = not array.readonly
    return shared


def _settled(array: ArrayView, device: Device, written: bool) -> NDArray[Any]:
    queue = current_queue(device)
    transfer.wait_for_producer(array, queue)
    in_order(queue, [(array, written)], Queue.synchronize)
    return transfer.host_array(array)
