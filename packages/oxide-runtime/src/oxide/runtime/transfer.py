"""Copies between array views of one dtype: within a device, to or from the host, or between GPUs.

The driver copies only contiguous bytes between memory spaces, so a strided array is packed or
unpacked through a temporary. The functions that take a queue submit their work and return; only
`receive` and `wait_for_producer` may wait.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.backend import Device, Queue
from oxide.runtime.commands import plan_copy
from oxide.runtime.layout import Layout, array_at, c_layout, group_by_span, layout_of
from oxide.runtime.ordering import Step, acquire, choose_queue, in_order, perform
from oxide.runtime.scope import current_device, current_queue, refuse_in_capture
from oxide.runtime.storage import Allocation
from oxide.runtime.symbolic import TRACER
from oxide.runtime.views import ArrayView, view_of_numpy


def host_array(view: ArrayView) -> NDArray[Any]:
    """Return a NumPy array over the memory of a view that the host can reach."""
    return array_at(view.address, view._layout, keep=view)


def allocate(layout: Layout, device: Device, queue: Queue) -> ArrayView:
    """Return new memory with a dense layout, for work on `queue`."""
    memory = Allocation(device, layout.nbytes, queue)
    return ArrayView(memory.address, layout, memory, None)


def enqueue_copy(target: ArrayView, source: ArrayView, queue: Queue) -> None:
    """Submit a copy between disjoint arrays of one shape on a device, with no stream ordering."""
    if target.size:
        plan = plan_copy(target.address, target._layout, source.address, source._layout)
        queue.copy(target.address, source.address, plan)


def move(target: ArrayView, source: ArrayView, queue: Queue) -> None:
    """Copy on a device, broadcasting `source`. The arrays do not overlap."""
    if source.shape != target.shape:
        source = source.broadcast_to(target.shape)
    in_order(queue, [(source, False), (target, True)], partial(enqueue_copy, target, source))


def send(target: ArrayView, host: ArrayView, queue: Queue) -> None:
    """Copy from the host, broadcasting. `host` is kept alive, and must not change meanwhile."""
    if not target.size:
        return
    if not _is_packed(host):
        host = view_of_numpy(np.array(host_array(host), host.dtype, order="C"))
    first = target if _same_strides(target, host) else _new_like(host._layout, target, queue)
    nbytes = host._layout.nbytes
    in_order(queue, [(first, True)], lambda _: queue.upload(first.address, host.address, nbytes))
    queue.keep_alive(host)
    if first is not target:
        move(target, first, queue)


def receive(host: ArrayView, source: ArrayView, queue: Queue) -> None:
    """Copy to the host, broadcasting. This waits if `host` has gaps or is byte-swapped."""
    if not host.size:
        return
    if not _is_packed(host):
        packed = np.empty(host.shape, host.dtype)
        receive(view_of_numpy(packed), source, queue)
        queue.drain()
        host_array(host)[...] = packed
        return
    last, nbytes = _arranged_as(host._layout, source, queue), host._layout.nbytes
    in_order(queue, [(last, False)], lambda _: queue.download(host.address, last.address, nbytes))
    queue.keep_alive(host)


def send_from_peer(target: ArrayView, source: ArrayView, queue: Queue) -> None:
    """Copy from another GPU, broadcasting. `queue` is the target's."""
    if not target.size:
        return
    assert source.device is not None
    peer = choose_queue(source.device, [(source, False)], None)
    layout = source._layout if _is_packed(source) else c_layout(source.dtype, source.shape)
    last = _arranged_as(layout, source, peer)
    first = target if _same_strides(target, last) else _new_like(layout, target, queue)

    def cross(_: Queue) -> None:
        queue.wait_for(peer)
        queue.copy_from_peer(first.address, last.address, peer, layout.nbytes)
        peer.wait_for(queue)

    in_order(peer, [(last, False)], lambda _: in_order(queue, [(first, True)], cross))
    if first is not target:
        move(target, first, queue)


def layout_for_copy(source: ArrayView) -> Layout:
    """Return the layout for a copy of `source`: F order if it is in F order, else C order."""
    dtype, shape = source.dtype, source.shape
    if source.ndim > 1 and source.strides == c_layout(dtype, shape[::-1]).strides[::-1]:
        return layout_of(dtype, shape, source.strides)
    return c_layout(dtype, shape)


def upload(host: ArrayView, device: Device) -> ArrayView:
    """Copy to new memory on a device, and wait."""
    queue = current_queue(device)
    target = allocate(layout_for_copy(host), device, queue)
    send(target, host, queue)
    queue.drain()
    return target


def download(view: ArrayView, device: Device) -> NDArray[Any]:
    """Wait for the array's pending writes, raise any kernel's fault, and copy it to the host."""
    refuse_in_capture("read an array")
    queue = current_queue(device)
    wait_for_producer(view, queue)
    layout = layout_for_copy(view)
    host: NDArray[Any] = np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
    receive(view_of_numpy(host), view, queue)
    queue.synchronize()
    return host


def wait_for_producer(view: ArrayView, queue: Queue | None) -> None:
    """If a queue other than `queue` last wrote the array, wait for it and raise its fault."""
    producer = view._storage.producer()
    if producer is not None and producer is not queue:
        producer.synchronize()


def _is_packed(view: ArrayView) -> bool:
    return view._layout.is_dense and view._layout.stored is view._layout.dtype


def _same_strides(view: ArrayView, packed: ArrayView) -> bool:
    return view._layout.words == packed._layout.words


def _new_like(layout: Layout, neighbour: ArrayView, queue: Queue) -> ArrayView:
    assert neighbour.device is not None
    return allocate(layout, neighbour.device, queue)


def _arranged_as(layout: Layout, source: ArrayView, queue: Queue) -> ArrayView:
    """Return `source` if it has this dense layout, else a copy on its device that has."""
    if source._layout.words == layout.words:
        return source
    copy = _new_like(layout, source, queue)
    move(copy, source, queue)
    return copy


def duplicate(source: ArrayView, device: Device) -> ArrayView:
    """Copy an array on a device to a new allocation on `device`, which may be the same."""
    target = allocate(layout_for_copy(source), device, current_queue(device))
    copy_view(target, source, None, wait=True)
    return target


def copy_view(
    target: ArrayView, source: ArrayView, stream: Any, wait: bool
) -> tuple[Device, Queue | None]:
    """Implement `rt.copy`. Return the device and the queue used; no queue during a capture."""
    _check_copy(target, source)
    if target._storage.has_views_of_fields and target.dtype.names:
        return copy_fields(target, source, stream, wait)
    if tracer := TRACER.get():
        tracer.copy(target, source)
        return tracer.device, None
    here, there = target.device, source.device
    if here is not None and there is not None and here._shares_memory_with(there):
        queue = _copy_within(here, target, source, stream)
        if queue is not None:  # A captured copy is marked at each replay.
            target._mark_written()
        return here, queue

    devices = [each for each in (here, there) if each is not None]
    device = max(devices, key=lambda each: each.is_gpu) if devices else current_device()
    uses = [use for use in ((source, False), (target, True)) if use[0].device is device]

    def run(queue: Queue) -> None:
        target._mark_written()
        if not devices:
            queue.synchronize()
            np.copyto(host_array(target), host_array(source))
        elif len(devices) == 2 and all(each.is_gpu for each in devices):
            send_from_peer(target, source, queue)
        elif here is device:
            send(target, _on_host(source, written=False), queue)
            if wait or there is not None:
                queue.synchronize()
        else:
            if wait:
                wait_for_producer(source, queue)
            receive(_on_host(target, written=True), source, queue)
            if wait or here is not None:
                queue.synchronize()

    return device, perform(Step(device, uses, None, run), stream)


def copy_fields(
    target: ArrayView, source: ArrayView, stream: Any, wait: bool
) -> tuple[Device, Queue | None]:
    """Copy records field by field, in order of position, and leave the bytes between alone."""
    if target.overlaps(source):  # Writing one field might change another before it is read.
        if source.device is None:
            refuse_in_capture("copy between the fields of a host array")
            source = view_of_numpy(host_array(source).copy())
        else:
            source = duplicate(source, source.device)
    source = source.broadcast_to(target.shape)
    pairs = zip(target.dtype.names or (), source.dtype.names or (), strict=True)
    return [copy_view(target[to], source[name], stream, wait) for to, name in pairs][-1]


def _copy_within(device: Device, target: ArrayView, source: ArrayView, stream: Any) -> Queue | None:
    if target.overlaps(source):
        queue = choose_queue(device, [(target, True)], stream)
        saved = allocate(c_layout(source.dtype, source.shape), device, queue)
        _copy_within(device, saved, source, queue)
        source = saved
    source = source.broadcast_to(target.shape)
    uses = (source, False), (target, True)
    return perform(Step(device, uses, partial(enqueue_copy, target, source)), stream)


def _check_copy(target: ArrayView, source: ArrayView) -> None:
    if target.dtype != source.dtype:
        raise TypeError(f"cannot copy an array of {source.dtype} into one of {target.dtype}")
    source.broadcast_to(target.shape)
    if target.readonly:
        raise ValueError("cannot copy into an array that is read-only")
    if target.overlaps_itself:
        raise ValueError("cannot copy into an array whose elements share memory")


def _on_host(array: ArrayView, written: bool) -> ArrayView:
    """Wait for an array of the CPU device and view it as host memory, for a GPU to copy."""
    if array.device is None:
        return array
    return view_of_numpy(_synchronized(array, array.device, written))


def shared_with_host(array: ArrayView, device: Device) -> NDArray[Any]:
    """Implement `DeviceArray.as_numpy`."""
    if device.is_gpu and not array._storage.is_managed:
        raise ValueError(
            f"the host cannot reach this array on {device}; copy it with to_numpy(), "
            "or allocate it with rt.empty_managed"
        )
    refuse_in_capture("read an array")
    shared = _synchronized(array, device, not array.readonly)
    shared.flags.writeable = not array.readonly
    return shared


def _synchronized(array: ArrayView, device: Device, written: bool) -> NDArray[Any]:
    queue = current_queue(device)
    wait_for_producer(array, queue)
    in_order(queue, [(array, written)], Queue.synchronize)
    return host_array(array)


def overlap_groups(views: Sequence[Any], positions: Sequence[int]) -> list[list[int]]:
    """Group the `positions` in `views` of those whose address ranges intersect."""
    return group_by_span(positions, lambda at: (views[at].address, views[at]._layout))


def span_of(views: Sequence[ArrayView]) -> tuple[int, int]:
    """Return the address of the views' lowest byte, and the one just past their highest."""
    low = min(view.address + view._layout.low for view in views)
    return low, max(view.address + view._layout.high for view in views)


def upload_span(views: Sequence[ArrayView], device: Device, queue: Queue) -> list[ArrayView]:
    """Upload the address range that host views span, and return the matching device views.

    They keep their offsets and their alignment modulo 16 bytes, and so their overlaps and specs.
    """
    low, high = span_of(views)
    memory = Allocation(device, high - low + VECTOR_BYTES, queue)
    acquire(memory, queue, written=True)
    start = memory.address + low % VECTOR_BYTES
    queue.upload(start, low, high - low)
    return [ArrayView(start + view.address - low, view._layout, memory, view) for view in views]
