"""The public copies: `copy`, `copy_async`, and `lend`, which stages host arrays on a device."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy as shallow_copy
from types import SimpleNamespace
from typing import Any

import numpy as np

from oxide.runtime import transfer
from oxide.runtime.arrays.device_array import DeviceArray
from oxide.runtime.backend import Device, Queue
from oxide.runtime.interop.adapters import try_view, view
from oxide.runtime.scope import current_queue, device_or_current, refuse_in_capture
from oxide.runtime.storage import Alias
from oxide.runtime.streams import Event, as_stream
from oxide.runtime.transfer import overlap_groups, upload_span
from oxide.runtime.views import ArrayView


def copy(target: Any, source: Any, *, stream: Any = None) -> None:
    """Copy `source`, broadcast, into `target`: any two arrays of one dtype, with any strides.

    They may overlap, or be on different devices. The stream is chosen as for a launch, and the
    call waits only if an array is on the host. It then raises the fault of a kernel that failed.

    Raises:
        TypeError: One is no array, or the dtypes differ.
        ValueError: The shapes do not match, or `target` is read-only or repeats its elements.
        LaunchError: `stream` is on another device.
    """
    transfer.copy_view(view(target), view(source), as_stream(stream), wait=True)


def copy_async(target: Any, source: Any, *, stream: Any = None) -> Event:
    """Start what `copy` does, and return the event of its end. Both arrays are kept alive.

    Until then, nothing else may write a host array or read a host `target`. The call still waits
    for a host `target` that has gaps, and a GPU's driver may wait for memory that is not pinned.
    Inside a capture, the event is never recorded. Raises as `copy` does.
    """
    event = Event()
    device, queue = transfer.copy_view(view(target), view(source), as_stream(stream), wait=False)
    return event if queue is None else event._record(device, queue)


@contextmanager
def lend(nest: Any, device: Device | str | None = None) -> Iterator[Any]:
    """Stage host arrays on a device for a `with` block, and copy them back at its end.

    `nest` is an array, or dataclasses, tuples, lists and dicts of them, to any depth. The block
    gets a copy of it in which each host array is a `DeviceArray` with the same contents. Arrays
    that overlap still do. Leaving the block, even by an exception, waits, copies back the arrays
    that may have been written, and raises the fault of a kernel that failed.

    Raises:
        ValueError: `nest` contains itself, or overlapping arrays are misaligned or byte-swapped.
        MemoryError: The device has no room.
    """
    refuse_in_capture("lend arrays")
    target = device_or_current(device)
    hosts: dict[int, ArrayView] = {}

    def collect(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            return leaf
        if (found := try_view(leaf)) is not None and found.device is None:
            hosts[id(leaf)] = found
        return leaf

    tree_map(nest, collect)
    views = list(hosts.values())
    copies = _stage(views, target, current_queue(target))
    aliases = [Alias(m._storage, target, v.readonly) for m, v in zip(copies, views, strict=True)]
    arrays = {
        key: DeviceArray(ArrayView(staged.address, staged._layout, alias, None), target)
        for key, staged, alias in zip(hosts, copies, aliases, strict=True)
    }
    try:
        yield tree_map(nest, lambda leaf: arrays.get(id(leaf), leaf))
    finally:
        queue = current_queue(target)
        try:
            if any(alias.was_exported for alias in aliases):  # It may be in use on any stream.
                target._backend.synchronize()
        finally:
            for host, staged, alias in zip(views, copies, aliases, strict=True):
                if not host.readonly and (alias.writers or alias.was_exported):
                    transfer.receive(host, staged, queue)
                    host._mark_written()
            queue.synchronize()
        for writer in {writer for alias in aliases for writer in alias.writers}:
            writer.raise_fault()


def _stage(hosts: Sequence[ArrayView], device: Device, queue: Queue) -> list[ArrayView]:
    """Upload host arrays. Those that overlap share one allocation, so that they still do."""
    copies: dict[int, ArrayView] = {}
    for group in overlap_groups(hosts, [at for at, host in enumerate(hosts) if host.size]):
        views = [hosts[at] for at in group]
        if not any(
            view.overlaps_itself or any(map(view.overlaps, views[:at]))
            for at, view in enumerate(views)
        ):
            continue
        if all(view._layout.is_native_at(view.address) for view in views):
            copies.update(zip(group, upload_span(views, device, queue), strict=True))
        elif not all(view.readonly for view in views):
            raise ValueError(
                "a misaligned or byte-swapped array is lent as a copy, which cannot overlap memory "
                "that may be written; pass a native array"
            )
    for at, host in enumerate(hosts):
        if at not in copies:
            copies[at] = transfer.allocate(transfer.layout_for_copy(host), device, queue)
            transfer.send(copies[at], host, queue)
    queue.drain()
    return [copies[at] for at in range(len(hosts))]


def tree_map(
    value: Any, replace: Callable[[Any], Any], leaves: Any = (), within: tuple[int, ...] = ()
) -> Any:
    """Apply `replace` to each leaf of a tree of containers, and rebuild it with the same classes.

    An instance of the class `leaves` is a leaf, whatever it holds.
    No `__init__` or `__post_init__` runs, since it may expect the original kind of array. Raises
    `ValueError` if the tree contains itself.
    """
    if isinstance(value, leaves):
        return replace(value)
    if id(value) in within:
        raise ValueError(f"the {type(value).__name__} contains itself")

    def part(inner: Any) -> Any:
        return tree_map(inner, replace, leaves, (*within, id(value)))

    if isinstance(value, tuple):
        parts = [part(inner) for inner in value]
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        if hasattr(value, "n_sequence_fields"):  # A structseq, such as `torch.max` returns.
            return type(value)(parts)
        return tuple.__new__(type(value), parts)
    if isinstance(value, list | dict):
        mapped = shallow_copy(value)
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            mapped[key] = part(inner)
        return mapped
    if isinstance(value, SimpleNamespace):
        names = [*vars(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names = [*dict.fromkeys([*declared, *getattr(value, "__dict__", ())])]
    else:
        return replace(value)
    record = shallow_copy(value)
    for name in names:
        object.__setattr__(record, name, part(getattr(value, name)))
    return record
