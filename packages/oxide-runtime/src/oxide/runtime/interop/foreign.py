"""What DLPack and the CUDA array interface share: foreign memory, and ordering an export."""

from functools import lru_cache
from typing import Any

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.backend import PER_THREAD_STREAM, Device, Queue
from oxide.runtime.layout import Layout
from oxide.runtime.ordering import acquire
from oxide.runtime.storage import Storage
from oxide.runtime.views import ArrayView

LEGACY_STREAM = 1
"""The legacy default stream's handle in both protocols."""


class ForeignStorage(Storage):
    """Memory of an unknown library. Its allocator cannot be told of our streams."""

    def __init__(
        self, device: Device | None, stream: int | None, readonly: bool, keep: object = None
    ) -> None:
        super().__init__(device, readonly=readonly)
        self._stream = stream
        self._keep = keep
        # Resolve the per-thread handle now: in another thread it would mean a different stream.
        self._queue: Queue | None = None
        if stream == PER_THREAD_STREAM:
            self._queue = self.library_queue()

    def library_queue(self) -> Queue | None:
        if self.device is None or self._stream is None:
            return None
        return self._queue or self.device._backend.any_queue_for(self._stream)

    def record_stream(self, owner: Any, queue: Queue) -> bool:
        return False


def require_native(address: int, layout: Layout) -> None:
    """Raise `TypeError` for a GPU array that is misaligned or byte-swapped."""
    if not _is_native(address % VECTOR_BYTES, layout):
        raise TypeError(
            f"a GPU array must be aligned and in native byte order; this one has dtype "
            f"{layout.stored}, address {address:#x} and strides {layout.strides}"
        )


@lru_cache(maxsize=1024)
def _is_native(offset: int, layout: Layout) -> bool:
    return layout.is_native_at(offset)


def order_for_export(view: ArrayView, device: Device) -> Queue:
    """Make the default queue wait for the array's pending work, and return it for the consumer."""
    queue = device._backend.default_queue
    view._storage.export()
    acquire(view._storage, queue, written=not view.readonly)
    return queue
