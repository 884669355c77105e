"""Where an array's memory comes from, and what that means for ordering and lifetime."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oxide.runtime.arrays.layout import Layout, Shape
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device


class Origin:
    """Memory that needs no ordering. Subclasses add each library's rules.

    Attributes:
        device: `None` for host memory, which a launch borrows.
        readonly: Kernels may not write it.
        picks_stream: Launches go by default to the stream that `library_queue` returns.
        current_handle: If so, the quickest way to tell which stream that is.
        is_managed: It is a GPU's, and the host can reach it too.
        may_move: Its library can give a living array other memory, and free the old.
    """

    picks_stream = False
    is_managed = False
    may_move = False
    current_handle: Callable[[], int]

    def __init__(self, device: Device | None, *, readonly: bool = False) -> None:
        self.device = device
        self.readonly = readonly

    def library_queue(self) -> Queue | None:
        """Return the queue on which the owning library is now using the memory."""
        return None

    def producer(self) -> Queue | None:
        """Return the queue whose work, and whose fault, a reader on the host waits for."""
        return self.library_queue()

    def enter(self, queue: Queue, written: bool) -> Queue | None:
        """Announce work on `queue`. Return a queue to order it with, before and after."""
        return self.library_queue()

    def confirm(self, queue: Queue, written: bool) -> None:
        """Announce that the work has been given to the queue."""

    def lasting(self, owner: Any) -> Any:
        """Return what keeps an array's present memory alive, whatever becomes of the array."""
        return owner

    def locator(self, owner: Any) -> Callable[[], int] | None:
        """Return what gives the address of that memory, if its library can still reallocate it."""
        return None

    def still_holds(self, owner: Any, address: int, layout: Layout) -> bool:
        """Say whether the memory that an array once had, if `may_move`, is still its own."""
        return True

    def version_reader(self, owner: Any) -> Callable[[], int] | None:
        """Return what counts the writes to an array, if its library does."""
        return None

    def is_settled_on(self, queue: Queue, written: bool) -> bool:
        """Say whether this work on `queue` may skip `enter` and `protect`."""
        return False

    def protect(self, owner: Any, queue: Queue) -> bool:
        """Ask the owning library not to reuse an array's memory before the work on `queue` ends.

        If this gives False, the caller must keep `owner` alive until then.
        """
        return True

    def export(self) -> None:
        """Announce that the address is being handed to another library."""

    def maker(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Callable[[], Any] | None:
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


class Alias(Origin):
    """Another origin's memory, under another model of the CPU or with other rights.

    Attributes:
        writers: Oxide's queues that have been given work that may write it through this alias.
        was_exported: Another library has been given its address.
    """

    was_exported = False

    def __init__(self, base: Origin, device: Device, readonly: bool) -> None:
        super().__init__(device, readonly=readonly)
        self._base, self.may_move = base, base.may_move
        self.writers: set[Queue] = set()

    def producer(self) -> Queue | None:
        return self._base.producer()

    def enter(self, queue: Queue, written: bool) -> Queue | None:
        partner = self._base.enter(queue, written)
        if written:
            self.writers.add(partner or queue)
        return partner

    def confirm(self, queue: Queue, written: bool) -> None:
        self._base.confirm(queue, written)

    def protect(self, owner: Any, queue: Queue) -> bool:
        return self._base.protect(owner, queue)

    def locator(self, owner: Any) -> Callable[[], int] | None:
        return self._base.locator(owner)

    def still_holds(self, owner: Any, address: int, layout: Layout) -> bool:
        return self._base.still_holds(owner, address, layout)

    def version_reader(self, owner: Any) -> Callable[[], int] | None:
        return self._base.version_reader(owner)

    def mark_written(self, owner: Any) -> None:
        self._base.mark_written(owner)

    def export(self) -> None:
        self.was_exported = True
        self._base.export()
