"""Where an array's memory comes from, and what that means for ordering and lifetime."""

from typing import Any

import numpy as np

from oxide.runtime.arrays.layout import Shape
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device


class Origin:
    """Memory that needs no ordering. Subclasses add each library's rules.

    Attributes:
        device: `None` for host memory, which a launch borrows.
        readonly: Kernels may not write it.
        picks_stream: Launches go by default to the stream that `library_queue` returns.
        needs_holding: Nothing else stops the memory being reused while a kernel is running.
    """

    picks_stream = False
    needs_holding = False

    def __init__(self, device: Device | None, *, readonly: bool = False) -> None:
        self.device = device
        self.readonly = readonly

    def library_queue(self) -> Queue | None:
        """Return the queue on which the owning library is now using the memory."""
        return None

    def enter(self, queue: Queue, written: bool) -> Queue | None:
        """Announce work on `queue`. Return a queue to order it with, before and after."""
        return self.library_queue()

    def export(self) -> None:
        """Announce that the address is being handed to another library."""

    def new_array(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Any:
        """Make a C-ordered array of the owning library, or return `None` if that is unknown."""
        return None

    def requires_grad(self, owner: Any) -> bool:
        """Say whether the owning library expects a gradient to be recorded."""
        return False
