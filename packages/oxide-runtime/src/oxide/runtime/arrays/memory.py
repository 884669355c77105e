"""Memory that Oxide allocates, which orders its own uses across streams."""

import threading
from collections.abc import Collection
from typing import Any

from oxide.runtime.arrays.origin import Origin
from oxide.runtime.backend import MemoryKind, Queue
from oxide.runtime.hardware import Device

_READERS_BEFORE_PRUNING = 16


class Memory(Origin):
    """One allocation. A read follows the last write; a write or the release follows every use.

    Another thread may come between `enter` and the work, and follow its queue too early. It then
    unsettles that queue first, so the `confirm` after the work enters again.

    Attributes:
        writer: The queue of the last write, or of the allocation.
    """

    address = 0

    def __init__(
        self, device: Device, nbytes: int, queue: Queue, kind: MemoryKind = "device"
    ) -> None:
        self.device, self.readonly, self.is_managed = device, False, kind == "managed"
        self._backend = device._backend
        # Only permanent queues are remembered: another library may destroy its stream at any time.
        self.writer = queue if queue.permanent else self._backend.default_queue
        self._readers: frozenset[Queue] = frozenset()
        self._may_write: Queue | None = self.writer
        self._may_read: Collection[Queue] = (self.writer,)
        self._lock = threading.RLock()
        self._exported = False
        self.address = self._backend.allocate(max(nbytes, 1), self.writer, kind)

    def producer(self) -> Queue:
        return self.writer

    def is_settled_on(self, queue: Queue, written: bool) -> bool:
        return queue is self._may_write if written else queue in self._may_read

    def protect(self, owner: Any, queue: Queue) -> bool:
        return queue.permanent or not queue.is_capturing()

    def enter(self, queue: Queue, written: bool) -> Queue | None:
        tracked = queue if queue.permanent else self._backend.default_queue
        if not self.is_settled_on(tracked, written):
            with self._lock:
                self._may_write, self._may_read = None, ()
                self._join(tracked, written)
                self._may_write = None if self._readers else self.writer
                self._may_read = self._readers | {self.writer}
        return tracked

    def confirm(self, queue: Queue, written: bool) -> None:
        self.enter(queue, written)

    def export(self) -> None:
        self._exported = True

    def _join(self, queue: Queue, written: bool) -> None:
        """Nothing is forgotten before it has been followed, since a wait may be interrupted."""
        readers = self._readers
        if queue is not self.writer and queue not in readers:
            queue.follow(self.writer)
        if written:
            for reader in readers - {queue}:
                queue.follow(reader)
            self.writer, self._readers = queue, frozenset()
        elif queue is not self.writer:
            if len(readers) >= _READERS_BEFORE_PRUNING:
                readers = frozenset(reader for reader in readers if not reader.is_known_idle())
            self._readers = readers | {queue}

    def __del__(self) -> None:
        if self.address:
            try:  # noqa: SIM105 (modules may already be gone when a finalizer runs)
                self._backend.free(self.address, self.writer, self._readers, self._exported)
            except (Exception, SystemExit):
                # The context is lost, inherited by fork, or closing, and its memory with it.
                pass
