"""Memory that Oxide allocates, which orders its own uses across streams."""

from oxide.runtime.arrays.origin import Origin
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device


class Memory(Origin):
    """One allocation. A read follows the last write; a write or the release follows every use.

    Attributes:
        writer: The queue of the last write, or of the allocation.
    """

    address = 0

    def __init__(self, device: Device, nbytes: int, queue: Queue) -> None:
        super().__init__(device)
        self._backend = device._backend
        # Only permanent queues are remembered: another library may destroy its stream at any time.
        self.writer = queue if queue.permanent else self._backend.default_queue
        self._readers: set[Queue] = set()
        self._exported = False
        self.address = self._backend.allocate(max(nbytes, 1), self.writer)

    def enter(self, queue: Queue, written: bool) -> Queue | None:
        if queue is self.writer and not self._readers:
            return None
        tracked = queue if queue.permanent else self._backend.default_queue
        if tracked is not self.writer and tracked not in self._readers:
            tracked.follow(self.writer)
            self._readers.add(tracked)
        if written:
            self._follow_readers(tracked)
            self.writer = tracked
        return tracked

    def export(self) -> None:
        self._exported = True

    def _follow_readers(self, queue: Queue) -> None:
        while self._readers:
            reader = self._readers.pop()
            if reader is not queue:
                queue.follow(reader)

    def __del__(self) -> None:
        if self.address:
            try:  # noqa: SIM105 (modules may already be gone when a finalizer runs)
                self._release()
            except Exception:
                # The context is lost, inherited by fork, or closing, and its memory with it.
                pass

    def _release(self) -> None:
        self._follow_readers(self.writer)
        self._backend.free(self.address, self.writer, self._exported)
