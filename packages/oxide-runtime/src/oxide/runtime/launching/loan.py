"""Standing device memory in for host arrays during one launch."""

from collections.abc import Sequence
from typing import Any

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.backend import Queue
from oxide.runtime.errors import LaunchError
from oxide.runtime.launching.plan import Plan
from oxide.runtime.layout import Layout, aligned_bytes, layout_of
from oxide.runtime.transfer import host_array, overlap_groups, receive, upload_span
from oxide.runtime.views import ArrayView

# Gathering on the host pays once the gaps of an array outweigh its elements by this much.
_SPARSE_RATIO = 8


class Loan:
    """The host arrays of a launch, made usable by the device.

    Every stand-in satisfies its original's `ArraySpec`, and arrays that overlap still do.

    Attributes:
        leaves: The launch's values, with each host array replaced by its stand-in.
    """

    def __init__(
        self, plan: Plan, leaves: Sequence[Any], lent: Sequence[int], queue: Queue
    ) -> None:
        self.leaves = list(leaves)
        self._plan = plan
        self._queue = queue
        self._copies: list[tuple[ArrayView, ArrayView]] = []
        self._mirrors: list[tuple[ArrayView, ArrayView]] = []

        lent = [position for position in lent if leaves[position].size]
        for position in lent:
            view = self.leaves[position]
            if not view._layout.is_native_at(view.address):
                self._replace_with_copy(self._twins(position, leaves))
        if plan.device.is_gpu:
            for group in overlap_groups(self.leaves, lent):
                if len(group) == 1 and _is_sparse(self.leaves[group[0]]):
                    self._replace_with_copy(group)
                self._mirror(group)

    def settle(self) -> None:
        """Once the launch is done, raise its fault, or bring back the written arrays' elements."""
        self._queue.raise_fault()
        for host, mirror in self._mirrors:
            receive(host, mirror, self._queue)
            self._queue.drain()
        for original, copy in reversed(self._copies):
            host_array(original)[...] = host_array(copy)

    def _twins(self, position: int, leaves: Sequence[Any]) -> list[int]:
        """Return the arguments that can share one copy, having refused any other overlap."""
        view, written = leaves[position], self._plan.written
        twins, clash = [], position in written and view.overlaps_itself
        for index in self._plan.arrays:
            other = leaves[index]
            if other.address == view.address and other._layout is view._layout:
                twins.append(index)
            elif position in written or index in written:
                clash = clash or view.overlaps(other)
        if clash:
            raise LaunchError(
                f"{self._plan.subject(position)} is misaligned or byte-swapped, so the kernel gets "
                "a copy, which cannot also overlap memory that is written; pass a native array"
            )
        return twins

    def _replace_with_copy(self, positions: Sequence[int]) -> None:
        original = self.leaves[positions[0]]
        layout = compact_layout(original)
        backing = aligned_bytes(layout.high)
        copy = ArrayView(backing.ctypes.data, layout, original._storage, backing)
        host_array(copy)[...] = host_array(original)
        for position in positions:
            self.leaves[position] = copy
        if any(position in self._plan.written for position in positions):
            self._copies.append((original, copy))

    def _mirror(self, group: Sequence[int]) -> None:
        views = [self.leaves[position] for position in group]
        mirrors = upload_span(views, self._plan.device, self._queue)
        for position, view, mirror in zip(group, views, mirrors, strict=True):
            self.leaves[position] = mirror
            if position in self._plan.written:
                self._mirrors.append((view, mirror))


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
