"""Copying host arrays to a device so that they overlap there as they do here."""

from collections.abc import Sequence
from typing import Any

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.memory import Memory
from oxide.runtime.arrays.overlap import group_by_span
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device


def touching_groups(views: Sequence[Any], positions: Sequence[int]) -> list[list[int]]:
    """Group the positions of the views whose spans intersect."""
    return group_by_span(positions, lambda at: (views[at].address, views[at]._layout))


def span_of(views: Sequence[ArrayView]) -> tuple[int, int]:
    """Return the address of the views' lowest byte, and the one just past their highest."""
    low = min(view.address + view._layout.low for view in views)
    return low, max(view.address + view._layout.high for view in views)


def mirror_span(views: Sequence[ArrayView], device: Device, queue: Queue) -> list[ArrayView]:
    """Upload the bytes that the views span, to the same address modulo the vector width."""
    low, high = span_of(views)
    memory = Memory(device, high - low + VECTOR_BYTES, queue)
    partner = memory.enter(queue, written=True)
    if partner is not None and partner is not queue:
        queue.follow(partner)
    start = memory.address + low % VECTOR_BYTES
    queue.upload(start, low, high - low)
    return [ArrayView(start + view.address - low, view._layout, memory, view) for view in views]
