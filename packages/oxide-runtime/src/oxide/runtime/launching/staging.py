"""Copies of a launch's arrays: on the device for host arrays, and on the host for the checker."""

import math
from collections.abc import Sequence
from typing import Any

from oxide.runtime import poison
from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.backend import Device, Queue
from oxide.runtime.errors import LaunchError
from oxide.runtime.launching.loaded_kernel import LoadedKernel
from oxide.runtime.layout import Layout, address_of, aligned_bytes, layout_of
from oxide.runtime.storage import Storage
from oxide.runtime.transfer import host_array, overlap_groups, receive, span_of, upload_span
from oxide.runtime.views import ArrayView

# An array whose span exceeds its elements by this factor is compacted before it is uploaded.
_SPARSE_RATIO = 8


class HostStaging:
    """The host arrays of a launch, copied where the device cannot use them in place.

    `leaves` has the copies. Each satisfies its original's `ArraySpec`, and overlaps as that does.
    """

    def __init__(
        self, kernel: LoadedKernel, leaves: Sequence[Any], lent: Sequence[int], queue: Queue
    ) -> None:
        self.leaves = list(leaves)
        self._kernel = kernel
        self._queue = queue
        self._copies: list[tuple[ArrayView, ArrayView]] = []
        self._uploads: list[tuple[ArrayView, ArrayView]] = []

        lent = [position for position in lent if leaves[position].size]
        for position in lent:
            view = self.leaves[position]
            if not view._layout.is_native_at(view.address):
                self._replace_with_copy(self._duplicates(position, leaves))
        if kernel.device.is_gpu:
            for group in overlap_groups(self.leaves, lent):
                if len(group) == 1 and _is_sparse(self.leaves[group[0]]):
                    self._replace_with_copy(group)
                self._upload(group)

    def copy_back(self) -> None:
        """Once the launch is done, raise its fault, or bring back the written arrays' elements."""
        self._queue.raise_fault()
        for host, upload in self._uploads:
            receive(host, upload, self._queue)
            self._queue.drain()
        for original, copy in reversed(self._copies):
            host_array(original)[...] = host_array(copy)

    def _duplicates(self, position: int, leaves: Sequence[Any]) -> list[int]:
        """Return the arguments that are this same array, and refuse any other written overlap."""
        view, written = leaves[position], self._kernel.written
        duplicates, clash = [], position in written and view.overlaps_itself
        for index in self._kernel.arrays:
            other = leaves[index]
            if other.address == view.address and other._layout is view._layout:
                duplicates.append(index)
            elif position in written or index in written:
                clash = clash or view.overlaps(other)
        if clash:
            raise LaunchError(
                f"{self._kernel.subject(position)} is misaligned or byte-swapped, so the kernel "
                "gets a copy, which cannot also overlap memory that is written; pass a native array"
            )
        return duplicates

    def _replace_with_copy(self, positions: Sequence[int]) -> None:
        original = self.leaves[positions[0]]
        layout = compact_layout(original)
        backing = aligned_bytes(layout.high)
        copy = ArrayView(backing.ctypes.data, layout, original._storage, backing)
        host_array(copy)[...] = host_array(original)
        for position in positions:
            self.leaves[position] = copy
        if any(position in self._kernel.written for position in positions):
            self._copies.append((original, copy))

    def _upload(self, group: Sequence[int]) -> None:
        views = [self.leaves[position] for position in group]
        uploads = upload_span(views, self._kernel.device, self._queue)
        for position, view, upload in zip(group, views, uploads, strict=True):
            self.leaves[position] = upload
            if position in self._kernel.written:
                self._uploads.append((view, upload))


def passed_strides(view: ArrayView) -> Sequence[int] | None:
    """The strides that a kernel gets, or `None` for a host array that staging may compact,
    which changes its alignment too."""
    layout, storage = view._layout, view._storage
    is_on_host = storage.has_memory and storage.device is None
    if is_on_host and (not layout.is_native_at(view.address) or _is_sparse(view)):
        return None
    return layout.steps


def _is_sparse(view: ArrayView) -> bool:
    layout = view._layout
    return layout.high - layout.low > _SPARSE_RATIO * layout.nbytes and not view.overlaps_itself


def compact_layout(view: ArrayView) -> Layout:
    """Return the smallest native layout that satisfies the view's spec."""
    spec = view.spec
    strides, step = [0] * spec.ndim, spec.dtype.itemsize
    # In the view's own order, no stride grows unless its elements overlap.
    for axis in sorted(range(spec.ndim), key=lambda a: (a != spec.unit_axis, abs(view.strides[a]))):
        if spec.aligned and axis != spec.unit_axis:
            step += -step % VECTOR_BYTES
        strides[axis] = step
        step *= view.shape[axis]
    layout = layout_of(spec.dtype, view.shape, tuple(strides))
    if spec.narrow and not layout.specs[0].narrow:
        raise LaunchError(
            f"a misaligned or byte-swapped array of shape {view.shape} repeats its elements, and"
            " a copy would be too large to index in 32 bits; pass a native array"
        )
    return layout


class CheckerStaging:
    """The arrays of a launch on `gpu`, copied to the host once all the GPU's work is done.

    `leaves` has the copies. Each satisfies its original's `ArraySpec`, and overlaps as that does.
    """

    def __init__(self, kernel: LoadedKernel, leaves: Sequence[Any], gpu: Device) -> None:
        self.leaves = list(leaves)
        self._queue = gpu._backend.default_queue
        self._written: list[tuple[ArrayView, ArrayView]] = []

        gpu._backend.synchronize()
        storage = Storage(kernel.device)
        staged = [position for position in kernel.arrays if leaves[position].device is not None]
        for position in staged:
            self.leaves[position] = ArrayView(0, leaves[position]._layout, storage, None)
        for group in overlap_groups(leaves, [at for at in staged if leaves[at].size]):
            views = [leaves[position] for position in group]
            low, high = span_of(views)
            # The copy keeps its alignment, and what is unwritten keeps its address's pattern.
            period = math.lcm(VECTOR_BYTES, poison.PERIOD)
            backing = aligned_bytes(high - low + period)
            start = address_of(backing) + (low - address_of(backing)) % period
            self._queue.download(start, low, high - low)
            for position, view in zip(group, views, strict=True):
                copy = ArrayView(start + view.address - low, view._layout, storage, backing)
                self.leaves[position] = copy
                if position in kernel.written:
                    self._written.append((view, copy))
        self._queue.drain()

    def copy_back(self) -> None:
        """Copy the written arrays back, and wait, so that every stream sees them."""
        for original, copy in self._written:
            original._storage.begin_use(self._queue, written=True)
            low, high = original._layout.low, original._layout.high
            self._queue.upload(original.address + low, copy.address + low, high - low)
        self._queue.drain()
