"""Memory that Oxide allocates, which orders its own uses across streams."""

from typing import Any

from oxide.runtime.arrays.origin import Origin
from oxide.runtime.backend import MemoryKind, Queue
from oxide.runtime.hardware import Device


class Memory(Origin):
    """One allocation. A read follows the last write; a write or the release follows every use.

    Attributes:
        writer: The queue of the last write, or of the allocation.
    """

    address = 0

    def __init__(
        self, device: Device, nbytes: int, queue: Queue, kind: MemoryKind = "device"
    ) -> None:
        super().__init__(device)
        self.is_managed = kind == "managed"
        self._backend = device._backend
        # Only permanent queues are remembered: another library may destroy its stream at any time.
        self.writer = queue if queue.permanent else self._backend.default_queue
        self._readers: set[Queue] = set()
        self._exported = False
        self.address = self._backend.allocate(max(nbytes, 1), self.writer, kind)

    def producer(self) -> Queue:
        return self.writer

    def is_settled_on(self, queue: Queue) -> bool:
        return queue is self.writer and not self._readers

    def protect(self, owner: Any, queue: Queue) -> bool:
        return queue.permanent or not queue.is_capturing()

    def enter(self, queue: Queue, written: bool) -> Queue | None:
        if queue is self.writer and not self._readers:
            return None
        tracked = queue if queue.permanent else self._backend.default_queue
        if tracked is not self.writer and tracked not in self._readers:
            tracked.follow(self.writer)
            self._readers.add(tracked)
        if written:
            readers, self._readers = self._readers, set()
            for reader in readers - {tracked}:
                tracked.follow(reader)
            self.writer = tracked
        return tracked

    def export(self) -> None:
        self._exported = True

    def __del__(self) -> None:
        if self.address:
            try:  # noqa: SIM105 (modules may already be gone when a finalizer runs)
                self._backend.free(self.address, self.writer, self._readers, self._exported)
            except (Exception, SystemExit):
                # The context is lost, inherited by fork, or closing, and its memory with it.
                pass
