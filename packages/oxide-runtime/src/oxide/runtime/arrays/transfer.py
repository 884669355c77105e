"""Copying between any two arrays of one dtype: on a device, on the host, or on another GPU.

A function that takes a queue gives it the work, and of those only `receive` may wait for it.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.layout import Layout, c_layout, layout_of
from oxide.runtime.arrays.memory import Memory
from oxide.runtime.arrays.raw import array_at
from oxide.runtime.arrays.walk import walk_between
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device
from oxide.runtime.interop import numpy_arrays
from oxide.runtime.ordering import choose_queue, in_order
from oxide.runtime.scope import current_queue, refuse_in_capture


def host_array(view: ArrayView) -> NDArray[Any]:
    """Return a NumPy array over the memory of a view that the host can reach."""
    return array_at(view.address, view._layout, keep=view)


def allocate(layout: Layout, device: Device, queue: Queue) -> ArrayView:
    """Return new memory with a dense layout, for work on `queue`."""
    memory = Memory(device, layout.nbytes, queue)
    return ArrayView(memory.address, layout, memory, None)


def enqueue_copy(target: ArrayView, source: ArrayView, queue: Queue) -> None:
    """The bare copy between two arrays of one shape on a device, which do not overlap."""
    if target.size:
        walk = walk_between(target.address, target._layout, source.address, source._layout)
        queue.copy(target.address, source.address, walk)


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
        host = numpy_arrays.view_of(np.array(host_array(host), host.dtype, order="C"))
    first = target if _matches(target, host) else _new_like(host._layout, target, queue)
    nbytes = host._layout.nbytes
    in_order(queue, [(first, True)], lambda _: queue.upload(first.address, host.address, nbytes))
    queue.hold(host)
    if first is not target:
        move(target, first, queue)


def receive(host: ArrayView, source: ArrayView, queue: Queue) -> None:
    """Copy to the host, broadcasting. This waits if `host` has gaps or is byte-swapped."""
    if not host.size:
        return
    if not _is_packed(host):
        packed = np.empty(host.shape, host.dtype)
        receive(numpy_arrays.view_of(packed), source, queue)
        queue.drain()
        host_array(host)[...] = packed
        return
    last, nbytes = _arranged_as(host._layout, source, queue), host._layout.nbytes
    in_order(queue, [(last, False)], lambda _: queue.download(host.address, last.address, nbytes))
    queue.hold(host)


def send_from_peer(target: ArrayView, source: ArrayView, queue: Queue) -> None:
    """Copy from another GPU, broadcasting. `queue` is the target's."""
    if not target.size:
        return
    assert source.device is not None
    peer = choose_queue(source.device, [(source, False)], None)
    layout = source._layout if _is_packed(source) else c_layout(source.dtype, source.shape)
    last = _arranged_as(layout, source, peer)
    first = target if _matches(target, last) else _new_like(layout, target, queue)

    def cross(_: Queue) -> None:
        queue.follow(peer)
        queue.copy_from_peer(first.address, last.address, peer, layout.nbytes)
        peer.follow(queue)

    in_order(peer, [(last, False)], lambda _: in_order(queue, [(first, True)], cross))
    if first is not target:
        move(target, first, queue)


def layout_for_copy(source: ArrayView) -> Layout:
    """F order if `source` is in F order, else C order."""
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
    receive(numpy_arrays.view_of(host), view, queue)
    queue.synchronize()
    return host


def wait_for_producer(view: ArrayView, queue: Queue | None) -> None:
    """If a queue other than `queue` last wrote the array, wait for it and raise its fault."""
    producer = view._origin.producer()
    if producer is not None and producer is not queue:
        producer.synchronize()


def _is_packed(view: ArrayView) -> bool:
    return view._layout.is_dense and view._layout.stored is view._layout.dtype


def _matches(view: ArrayView, packed: ArrayView) -> bool:
    return view._layout.words == packed._layout.words


def _new_like(layout: Layout, neighbour: ArrayView, queue: Queue) -> ArrayView:
    assert neighbour.device is not None
    return allocate(layout, neighbour.device, queue)


def _arranged_as(layout: Layout, source: ArrayView, queue: Queue) -> ArrayView:
    """`source`, or a copy of it on its device, with this dense layout."""
    if source._layout.words == layout.words:
        return source
    copy = _new_like(layout, source, queue)
    move(copy, source, queue)
    return copy
