"""`rt.lend`: host arrays that stay on a device for a whole block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from oxide.runtime.arrays import transfer
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.device_array import DeviceArray
from oxide.runtime.arrays.mirror import mirror_span, touching_groups
from oxide.runtime.arrays.nests import rebuilt
from oxide.runtime.arrays.origin import Alias
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device
from oxide.runtime.interop.adapters import try_view
from oxide.runtime.scope import current_queue, device_or_current, refuse_in_capture


@contextmanager
def lend(nest: Any, device: Device | str | None = None) -> Iterator[Any]:
    """Give a copy of `nest` in which each host array is a `DeviceArray` with its contents.

    `nest` is an array, or dataclasses, tuples, lists and dicts of them, to any depth. Arrays that
    overlap still do. Leaving the block, even by an exception, waits and copies back the arrays
    that may have been written, and raises the fault of a kernel that failed.

    Raises:
        ValueError: The nest contains itself, or arrays overlap that are not native and aligned.
        MemoryError: The device has no room.
    """
    refuse_in_capture("lend arrays")
    target = device_or_current(device)
    hosts: dict[int, ArrayView] = {}

    def note(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            return leaf
        if (found := try_view(leaf)) is not None and found.device is None:
            hosts[id(leaf)] = found
        return leaf

    rebuilt(nest, note)
    views = list(hosts.values())
    mirrors = _mirrors(views, target, current_queue(target))
    aliases = [Alias(m._origin, target, v.readonly) for m, v in zip(mirrors, views, strict=True)]
    arrays = {
        key: DeviceArray(ArrayView(mirror.address, mirror._layout, alias, None), target)
        for key, mirror, alias in zip(hosts, mirrors, aliases, strict=True)
    }
    try:
        yield rebuilt(nest, lambda leaf: arrays.get(id(leaf), leaf))
    finally:
        queue = current_queue(target)
        try:
            if any(alias.was_exported for alias in aliases):  # Its streams are unknown.
                target._backend.synchronize()
        finally:
            for host, mirror, alias in zip(views, mirrors, aliases, strict=True):
                if not host.readonly and (alias.writers or alias.was_exported):
                    transfer.receive(host, mirror, queue)
                    host._mark_written()
            queue.synchronize()
        for writer in {writer for alias in aliases for writer in alias.writers}:
            writer.raise_fault()


def _mirrors(hosts: Sequence[ArrayView], device: Device, queue: Queue) -> list[ArrayView]:
    mirrors: dict[int, ArrayView] = {}
    for group in touching_groups(hosts, [at for at, host in enumerate(hosts) if host.size]):
        views = [hosts[at] for at in group]
        if not any(
            view.overlaps_itself or any(map(view.overlaps, views[:at]))
            for at, view in enumerate(views)
        ):
            continue
        if all(view._layout.is_clean_at(view.address) for view in views):
            mirrors.update(zip(group, mirror_span(views, device, queue), strict=True))
        elif not all(view.readonly for view in views):
            raise ValueError(
                "a misaligned or byte-swapped array is lent as a copy, which cannot overlap memory "
                "that may be written; pass a native array"
            )
    for at, host in enumerate(hosts):
        if at not in mirrors:
            mirrors[at] = transfer.allocate(transfer.layout_for_copy(host), device, queue)
            transfer.send(mirrors[at], host, queue)
    queue.drain()
    return [mirrors[at] for at in range(len(hosts))]
