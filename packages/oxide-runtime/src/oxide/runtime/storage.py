"""Where an array's memory comes from, and what that means for ordering and lifetime."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from oxide.runtime.backend import Device, MemoryKind, Queue
from oxide.runtime.layout import Layout, Shape


class Storage:
    """Memory that needs no ordering. Subclasses add each library's rules.

    Attributes:
        device: `None` for host memory, which a launch borrows.
        has_memory: False for a placeholder, which raises if asked for its device.
        readonly: Kernels may not write it.
        has_current_stream: Launches go by default to the stream that `library_queue` returns.
        current_handle: If so, the quickest way to tell which stream that is.
        is_managed: It is a GPU's, and the host can reach it too.
        may_move: Its library can give a living array other memory, and free the old.
    """

    has_memory = True
    has_current_stream = False
    is_managed = False
    may_move = False
    current_handle: Callable[[], int]

    def __init__(self, device: Device | None, *, readonly: bool = False) -> None:
        self.device = device
        self.readonly = readonly

    def __str__(self) -> str:
        return f"on {self.device or 'the host'}{', read-only' * self.readonly}"

    def library_queue(self) -> Queue | None:
        """Return the queue on which the owning library is now using the memory."""
        return None

    def producer(self) -> Queue | None:
        """Return the queue whose work, and whose fault, a reader on the host waits for."""
        return self.library_queue()

    def begin_use(self, queue: Queue, written: bool) -> Queue | None:
        """Announce work on `queue`. Return a queue to order it with, before and after."""
        return self.library_queue()

    def end_use(self, queue: Queue, written: bool) -> None:
        """Announce that the work has been given to the queue."""

    def retain(self, owner: Any) -> Any:
        """Return what keeps an array's present memory alive, whatever becomes of the array."""
        return owner

    def address_reader(self, owner: Any) -> Callable[[], int] | None:
        """Return what gives the address of that memory, if its library can still reallocate it."""
        return None

    def is_still_allocated(self, owner: Any, address: int, layout: Layout) -> bool:
        """Say whether the memory that an array once had, if `may_move`, is still its own."""
        return True

    def version_reader(self, owner: Any) -> Callable[[], int] | None:
        """Return what counts the writes to an array, if its library does."""
        return None

    def is_ordered_on(self, queue: Queue, written: bool) -> bool:
        """Say whether this work on `queue` may skip `enter` and `protect`."""
        return False

    def record_stream(self, owner: Any, queue: Queue) -> bool:
        """Ask the owning library not to reuse an array's memory before the work on `queue` ends.

        If this gives False, the caller must keep `owner` alive until then.
        """
        return True

    def export(self) -> None:
        """Announce that the address is being handed to another library."""

    def factory(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Callable[[], Any] | None:
        """Return what makes a C-ordered array of the owning library, if that is known."""
        return None

    def requires_grad(self, owner: Any) -> bool:
        """Say whether the owning library expects a gradient to be recorded."""
        return False

    def mark_written(self, owner: Any) -> None:
        """Tell the owning library that an array's values are being changed."""

    def write_marker(self, owners: Sequence[Any]) -> Callable[[Sequence[Any]], None] | None:
        """Return the quickest `mark_written` for a tuple of arrays like these, if they need one."""
        return None


class Alias(Storage):
    """Another storage's memory, under another model of the CPU or with other rights.

    Attributes:
        writers: Oxide's queues that have been given work that may write it through this alias.
        was_exported: Another library has been given its address.
    """

    was_exported = False

    def __init__(self, base: Storage, device: Device, readonly: bool) -> None:
        super().__init__(device, readonly=readonly)
        self._base, self.may_move = base, base.may_move
        self.writers: set[Queue] = set()

    def producer(self) -> Queue | None:
        return self._base.producer()

    def begin_use(self, queue: Queue, written: bool) -> Queue | None:
        partner = self._base.begin_use(queue, written)
        if written:
            self.writers.add(partner or queue)
        return partner

    def end_use(self, queue: Queue, written: bool) -> None:
        self._base.end_use(queue, written)

    def record_stream(self, owner: Any, queue: Queue) -> bool:
        return self._base.record_stream(owner, queue)

    def address_reader(self, owner: Any) -> Callable[[], int] | None:
        return self._base.address_reader(owner)

    def is_still_allocated(self, owner: Any, address: int, layout: Layout) -> bool:
        return self._base.is_still_allocated(owner, address, layout)

    def version_reader(self, owner: Any) -> Callable[[], int] | None:
        return self._base.version_reader(owner)

    def mark_written(self, owner: Any) -> None:
        self._base.mark_written(owner)

    def export(self) -> None:
        self.was_exported = True
        self._base.export()


_READERS_BEFORE_PRUNING = 16


class Allocation(Storage):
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

    def is_ordered_on(self, queue: Queue, written: bool) -> bool:
        return queue is self._may_write if written else queue in self._may_read

    def record_stream(self, owner: Any, queue: Queue) -> bool:
        return queue.permanent or not queue.is_capturing()

    def begin_use(self, queue: Queue, written: bool) -> Queue | None:
        tracked = queue if queue.permanent else self._backend.default_queue
        if not self.is_ordered_on(tracked, written):
            with self._lock:
                self._may_write, self._may_read = None, ()
                self._join(tracked, written)
                self._may_write = None if self._readers else self.writer
                self._may_read = self._readers | {self.writer}
        return tracked

    def end_use(self, queue: Queue, written: bool) -> None:
        self.begin_use(queue, written)

    def export(self) -> None:
        self._exported = True

    def _join(self, queue: Queue, written: bool) -> None:
        """Nothing is forgotten before it has been followed, since a wait may be interrupted."""
        readers = self._readers
        if queue is not self.writer and queue not in readers:
            queue.wait_for(self.writer)
        if written:
            for reader in readers - {queue}:
                queue.wait_for(reader)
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
