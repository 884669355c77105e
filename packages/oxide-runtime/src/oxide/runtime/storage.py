"""The memory behind an array: its device, and its owner's rules for stream order and lifetime.

`ordering` applies these rules to launches and copies. `interop` has a `Storage` for each library.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from oxide.runtime.backend import Device, MemoryKind, Queue
from oxide.runtime.layout import Layout, Shape


class Storage:
    """The base class, and memory that needs no stream ordering.

    One instance may serve all of a library's arrays on a device, so methods take one as `owner`.

    Attributes:
        device: `None` for host memory, which a launch stages on its device.
        readonly: Kernels may not write it.
        has_current_stream: The library has a current stream, which launches use by default.
        current_handle: If so, returns that stream's handle with the least host time.
        is_managed: It is CUDA managed memory, which the host can access too.
        may_move: The library can reallocate a live array, as `Tensor.resize_` does.
        has_views_of_fields: A list of fields has been chosen from records in it. What looks like
            padding in the dtype of such a view may be another field.
    """

    has_memory = True
    has_current_stream = False
    is_managed = False
    may_move = False
    has_views_of_fields = False
    current_handle: Callable[[], int]

    def __init__(self, device: Device | None, *, readonly: bool = False) -> None:
        self.device = device
        self.readonly = readonly

    def __str__(self) -> str:
        return f"on {self.device or 'the host'}{', read-only' * self.readonly}"

    def library_queue(self) -> Queue | None:
        """Return the stream on which the owning library is now using the memory."""
        return None

    def producer(self) -> Queue | None:
        """Return the queue that a host read must wait for, and whose fault it must raise."""
        return self.library_queue()

    def begin_use(self, queue: Queue, written: bool) -> Queue | None:
        """Call this before submitting work on `queue`.

        It may return another queue. The work must wait for that, and then that for the work.
        """
        return self.library_queue()

    def end_use(self, queue: Queue, written: bool) -> None:
        """Call this after submitting the work."""

    def retain(self, owner: Any) -> Any:
        """Return an object that keeps the array's current memory alive, even if the array moves."""
        return owner

    def address_reader(self, owner: Any) -> Callable[[], int] | None:
        """Return a function that reads that memory's base address, if it can be reallocated."""
        return None

    def is_still_allocated(self, owner: Any, address: int, layout: Layout) -> bool:
        """Say whether a view's bytes still lie in its array's memory. Needed only if `may_move`."""
        return True

    def version_reader(self, owner: Any) -> Callable[[], int] | None:
        """Return a function that reads the array's version counter, if its library has one."""
        return None

    def is_ordered_on(self, queue: Queue, written: bool) -> bool:
        """Say whether work on `queue` needs neither `begin_use` nor `record_stream`."""
        return False

    def record_stream(self, owner: Any, queue: Queue) -> bool:
        """Ask the library's allocator not to reuse the memory until the work on `queue` ends.

        If this returns False it cannot, and the caller must keep `owner` alive until then.
        """
        return True

    def export(self) -> None:
        """Note that another library is getting the address, and may use it on any stream."""

    def factory(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Callable[[], Any] | None:
        """Return a function that allocates a C-ordered array of the owning library, if it can."""
        return None

    def requires_grad(self, owner: Any) -> bool:
        """Say whether the owning library expects a gradient to be recorded."""
        return False

    def mark_written(self, owner: Any) -> None:
        """Tell the owning library that an array's values are being changed."""

    def write_marker(self, owners: Sequence[Any]) -> Callable[[Sequence[Any]], None] | None:
        """Return a faster `mark_written` for a tuple of arrays like these, if they need one."""
        return None


class Alias(Storage):
    """Another storage's memory, seen from another CPU device or with another `readonly`.

    Attributes:
        writers: The queues with work that may have written the memory through this alias.
        was_exported: Another library has been given its address.
    """

    was_exported = False

    def __init__(self, base: Storage, device: Device, readonly: bool) -> None:
        super().__init__(device, readonly=readonly)
        self._base, self.may_move = base, base.may_move
        self.has_views_of_fields = base.has_views_of_fields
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
    """Memory that Oxide allocated. It tracks its users, so that any streams may share it.

    A read waits for `writer`: the queue of the last write, or of the allocation. A write, and the
    free, wait for every earlier use.

    No lock is held from `begin_use` until the work is submitted, so another thread may wait for
    that queue too early. Doing so makes the queue no longer `is_ordered_on`, and `end_use` then
    registers the use again.
    """

    address = 0

    def __init__(
        self, device: Device, nbytes: int, queue: Queue, kind: MemoryKind = "device"
    ) -> None:
        self.device, self.readonly, self.is_managed = device, False, kind == "managed"
        self._backend = device._backend
        # Only permanent queues are tracked: another library may destroy its stream at any time.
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
                self._order(tracked, written)
                self._may_write = None if self._readers else self.writer
                self._may_read = self._readers | {self.writer}
        return tracked

    def end_use(self, queue: Queue, written: bool) -> None:
        self.begin_use(queue, written)

    def export(self) -> None:
        self._exported = True

    def _order(self, queue: Queue, written: bool) -> None:
        """Wait for conflicting uses. They are forgotten only afterwards: Ctrl-C may end a wait."""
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
