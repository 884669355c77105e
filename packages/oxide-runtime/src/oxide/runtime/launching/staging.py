"""Standing host memory in for a GPU's arrays during one checked launch."""

from collections.abc import Sequence
from typing import Any

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.backend import Device
from oxide.runtime.launching.plan import Plan
from oxide.runtime.layout import address_of, aligned_bytes
from oxide.runtime.storage import Storage
from oxide.runtime.transfer import overlap_groups, span_of
from oxide.runtime.views import ArrayView


class Staging:
    """The arrays of a launch on `gpu`, copied to the host once all the GPU's work is done.

    Every copy satisfies its original's `ArraySpec`, and arrays that overlap still do.

    Attributes:
        leaves: The launch's values, with each of the GPU's arrays replaced by its copy.
    """

    def __init__(self, plan: Plan, leaves: Sequence[Any], gpu: Device) -> None:
        self.leaves = list(leaves)
        self._queue = gpu._backend.default_queue
        self._written: list[tuple[ArrayView, ArrayView]] = []

        gpu._backend.synchronize()
        storage = Storage(plan.device)
        staged = [position for position in plan.arrays if leaves[position].device is not None]
        for position in staged:
            self.leaves[position] = ArrayView(0, leaves[position]._layout, storage, None)
        for group in overlap_groups(leaves, [at for at in staged if leaves[at].size]):
            views = [leaves[position] for position in group]
            low, high = span_of(views)
            backing = aligned_bytes(high - low + VECTOR_BYTES)
            start = address_of(backing) + low % VECTOR_BYTES
            self._queue.download(start, low, high - low)
            for position, view in zip(group, views, strict=True):
                copy = ArrayView(start + view.address - low, view._layout, storage, backing)
                self.leaves[position] = copy
                if position in plan.written:
                    self._written.append((view, copy))
        self._queue.drain()

    def settle(self) -> None:
        """Copy the written arrays back, and wait, so that every stream sees them."""
        for original, copy in self._written:
            original._storage.begin_use(self._queue, written=True)
            low, high = original._layout.low, original._layout.high
            self._queue.upload(original.address + low, copy.address + low, high - low)
        self._queue.drain()
