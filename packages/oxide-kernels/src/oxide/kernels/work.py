"""What a variant launches and allocates through."""

from collections.abc import Sequence
from typing import Any

import oxide.runtime as rt

Shape = tuple[int, ...]


def green_share(views: Sequence[rt.ArrayView]) -> int | None:
    """The multiprocessors that a launch on these device arrays could use, unless that is all."""
    count, device = rt.multiprocessors(*views), views[0].device
    return count if device is not None and count < device.sm_count else None


class Work:
    """One call's launches. They may be recorded, and so may depend on forms but not on addresses.

    Attributes:
        device: Where the launches run.
    """

    def __init__(
        self, device: rt.Device, home: rt.ArrayView | None, routine: rt.Routine | None = None
    ) -> None:
        self.device, self._home, self._routine = device, home, routine
        self._apart: rt.ArrayView | None = None

    def apart_from(self, view: rt.ArrayView) -> "Work":
        """Like work, whose launches raise `AliasError` if they reach any of `view` by name."""
        work = Work(self.device, self._home, self._routine)
        work._apart = view
        return work

    def multiprocessors(self, views: Sequence[rt.ArrayView]) -> int:
        """How many a launch on `views` can use: fewer than the device has, in a green context."""
        return rt.multiprocessors(*views, device=self.device)

    def scratch(self, shape: Shape, dtype: Any, zeroed: bool = False) -> rt.ArrayView:
        """New C-ordered memory, 16-byte aligned, that is ordered with the call's launches."""
        if self._routine is not None:
            return self._routine.empty(shape, dtype, zeroed)
        if self._home is None:
            return rt.view((rt.zeros if zeroed else rt.empty)(shape, dtype, self.device))
        # Its library's allocator knows its streams and graphs.
        return rt.view((rt.zeros_like if zeroed else rt.empty_like)(self._home, shape, dtype))

    def launch(self, launch: rt.Launch, *args: Any) -> None:
        """Launch with views of the call's arrays and of its scratch memory."""
        if self._apart is not None:
            launch = launch.apart_from(self._apart)
        if self._routine is None:
            launch(*args)
        else:
            self._routine.launch(launch, *args)
