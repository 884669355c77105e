"""Scratch copies that trials run on, so that tuning never changes the caller's arrays."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

import oxide.runtime as rt
from oxide.codegen.jit.dispatcher import Kernel
from oxide.runtime.abi.parameters import ALLOCATION_ALIGNMENT
from oxide.runtime.host import ArrayView, Geometry, Launchable, Selection
from oxide.runtime.launching.staging import compact_layout
from oxide.runtime.layout import Layout, c_layout
from oxide.runtime.storage import Storage
from oxide.runtime.transfer import overlap_groups


class Scratch:
    """Copies on `device` of the arrays that are written, overlap those, or are on the host.

    They keep the originals' strides, alignment and overlaps. They are made on the current stream,
    which the caller must order with the originals' other uses. Raises `MemoryError`.
    """

    def __init__(
        self,
        leaves: Sequence[Any],
        written: Collection[int],
        read: Collection[int],
        device: rt.Device,
    ) -> None:
        self._device = device
        leaves = [*map(self._untracked, leaves)]
        self._substitutes: dict[tuple[int, Any], ArrayView] = {}
        arrays = [at for at, leaf in enumerate(leaves) if type(leaf) is ArrayView and leaf.size]
        for at in arrays:
            if not (leaf := leaves[at])._layout.is_native_at(leaf.address):
                self._convert(leaf)
        clean = [at for at in arrays if _identity(leaves[at]) not in self._substitutes]
        for group in overlap_groups(leaves, clean):
            if any(at in written or leaves[at].device is None for at in group):
                self._copy_spans([leaves[at] for at in group])

        self._saved: list[tuple[ArrayView, ArrayView]] = []
        inputs = [leaves[at] for at in arrays if at in read]
        changed = {_identity(leaves[at]): leaves[at] for at in arrays if at in written}
        for original in changed.values():
            if any(map(original.overlaps, inputs)):
                live = _span(self.substitute(original))
                saved = self._allocate(live._layout)
                rt.copy(saved, live)
                self._saved.append((live, saved))

    @property
    def needs_restoring(self) -> bool:
        """Whether a launch may change what the next one reads."""
        return bool(self._saved)

    def restore(self) -> None:
        """Put back what the kernel both reads and writes."""
        for live, saved in self._saved:
            rt.copy(live, saved)

    def substitute(self, leaf: Any) -> Any:
        """The copy of a leaf, or its own memory if trials may share it."""
        if type(leaf) is not ArrayView:
            return leaf
        if not leaf.size and leaf.device is None:  # A host array makes a launch synchronise.
            return self._allocate(leaf._layout, leaf.address)
        return self._substitutes.get(_identity(leaf)) or self._untracked(leaf)

    def _untracked(self, leaf: Any) -> Any:
        """A view with no stream tracking: a use on the trials' stream would lose the fast path."""
        if not is_on(leaf, self._device):
            return leaf
        return ArrayView(leaf.address, leaf._layout, Storage(leaf.device), leaf)

    def _allocate(self, layout: Layout, like: int = 0) -> ArrayView:
        offset = like % ALLOCATION_ALIGNMENT
        memory = rt.view(rt.empty(offset + layout.high, np.uint8, self._device))
        return ArrayView(memory.address + offset, layout, memory._storage, memory.owner)

    def _convert(self, view: ArrayView) -> None:
        """A misaligned or byte-swapped array gets the native copy that a launch would make."""
        copy = self._substitutes[_identity(view)] = self._allocate(compact_layout(view))
        rt.copy(copy, view)

    def _copy_spans(self, views: Sequence[ArrayView]) -> None:
        spans = {_identity(span): span for span in map(_span, views)}.values()
        low = min(span.address for span in spans)
        block = self._allocate(_bytes(max(span.address + span.size for span in spans) - low), low)
        for span in spans:
            rt.copy(block[span.address - low :][: span.size], span)
        for view in views:
            address = block.address + view.address - low
            copy = ArrayView(address, view._layout, block._storage, block.owner)
            self._substitutes[_identity(view)] = copy


class OnScratch(Launchable):
    """A kernel that runs on the scratch copies, however deep in the arguments its arrays are."""

    def __init__(self, kernel: Kernel, scratch: Scratch) -> None:
        super().__init__()
        self.name, self.block, self.cluster = kernel.name, kernel.block, kernel.cluster
        self._kernel, self._scratch = kernel, scratch

    def describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The one argument is a signature and its leaves: a new view could have a new address."""
        ((signature, leaves),) = args
        return signature, [*map(self._scratch.substitute, leaves)]

    def select_image(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: rt.Device,
        geometry: Geometry,
        any_shape: bool,
    ) -> Selection:
        chosen = self._kernel.select_image(signature, leaves, device, geometry, any_shape)
        named = [self._scratch.substitute(rt.view(array)) for array in chosen.named_arrays]
        return Selection(chosen.image, named)

    def _select_checked(
        self, signature: Any, leaves: Sequence[Any], device: rt.Device
    ) -> Selection:
        return self._kernel._select_checked(signature, leaves, device)


def is_on(leaf: Any, device: rt.Device) -> bool:
    """Whether a leaf is an array that the device uses in place."""
    home = leaf.device if type(leaf) is ArrayView else None
    return home is not None and home._shares_memory_with(device)


def _identity(view: ArrayView) -> tuple[int, Any]:
    return view.address, (view._layout.stored, view.shape, view.strides)


def _bytes(count: int) -> Layout:
    return c_layout(np.dtype(np.uint8), (count,))


def _span(view: ArrayView) -> ArrayView:
    """Every byte from an array's lowest to its highest."""
    low, high = view._layout.low, view._layout.high
    return ArrayView(view.address + low, _bytes(high - low), view._storage, view.owner)
