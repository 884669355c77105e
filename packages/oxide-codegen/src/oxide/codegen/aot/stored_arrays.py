"""The real arrays that a traced function reads, which its bundle holds as they are at the build."""

import zlib
from typing import Any

import numpy as np

from oxide.codegen.aot.exploring import refuse
from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.bundles.container import check_size
from oxide.runtime.bundles.manifest import Snapshot, take_snapshot
from oxide.runtime.host import ArrayView, try_view
from oxide.runtime.layout import address_of, array_at

_BYTE = np.dtype(np.uint8)


class StoredArrays:
    """Each keeps its strides and its alignment, so that it takes the kernels that a call would.

    With no `keeps_values`, they are only told apart.
    """

    def __init__(self, keeps_values: bool) -> None:
        self.keeps_values = keeps_values
        self._positions: dict[Any, int] = {}
        # By `id`. Each entry holds its array, so that the `id` cannot be reused.
        self._seen: dict[tuple[int, int], tuple[Any, int]] = {}
        self._checksums: dict[int, tuple[Any, int]] = {}
        self.snapshots: list[Snapshot] = []

    def look_again(self) -> None:
        """Call this wherever the function's own code may have changed a host array."""
        self._checksums.clear()

    def place(self, array: ArrayView) -> tuple[int, int]:
        """The position of the stored array that holds this one, and the address of its start."""
        whole = try_view(array.owner) or array
        layout = whole._layout
        if not whole._storage.has_memory:
            refuse("use an array that is neither its own nor a real one", "pass it as an argument")
        if not layout.is_native_at(whole.address):
            refuse("read a misaligned or byte-swapped array by name", "copy it first")
        low = whole.address + layout.low
        start = low - low % VECTOR_BYTES
        if id(array.owner) not in self._checksums:
            is_watched = self.keeps_values and not whole.device
            data = array_at(whole.address, layout).tobytes() if is_watched else b""
            self._checksums[id(array.owner)] = array.owner, zlib.crc32(data)
        if (key := (id(array.owner), self._checksums[id(array.owner)][1])) not in self._seen:
            content = _span(whole, start) if self.keeps_values else key
            if content not in self._positions:
                self._positions[content] = len(self._positions)
                if isinstance(content, bytes):
                    self.snapshots.append(Snapshot(_BYTE, (len(content),), content))
            self._seen[key] = array.owner, self._positions[content]
        return self._seen[key][1], start


def _span(array: ArrayView, start: int) -> bytes:
    """The memory from `start` to the array's end, with zeros for all that is not its elements."""
    layout = array._layout
    check_size(size := array.address + layout.high - start)
    span = np.zeros(size, _BYTE)
    if layout.size:
        values = np.frombuffer(take_snapshot(array).data, layout.dtype).reshape(layout.shape)
        array_at(address_of(span) + array.address - start, layout, keep=span)[...] = values
    return span.tobytes()
