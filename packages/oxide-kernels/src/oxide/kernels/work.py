"""Runs the launches of one call, and records them for later calls on arrays of the same form."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import oxide.runtime as rt

Shape = tuple[int, ...]
_Action = Callable[[list[rt.ArrayView]], None]


class Work:
    """What a variant launches and allocates through. It may look at forms, but not at addresses.

    Attributes:
        device: Where the launches run.
    """

    def __init__(self, device: rt.Device, arrays: Sequence[rt.ArrayView], record: bool) -> None:
        self.device = device
        self._arrays = list(arrays)
        self._home = next((at for at, x in enumerate(arrays) if x.device is not None), None)
        # A view is traced to its array by its owner.
        record = record and len({id(x.owner) for x in arrays}) == len(arrays)
        self._actions: list[_Action] | None = [] if record else None

    def scratch(self, shape: Shape, dtype: Any, zeroed: bool = False) -> rt.ArrayView:
        """New C-ordered memory, 16-byte aligned, that is ordered with the call's launches."""
        action = partial(_allocate, self._home, self.device, shape, dtype, zeroed)
        action(self._arrays)
        if self._actions is not None:
            self._actions.append(action)
        return self._arrays[-1]

    def launch(self, launch: rt.Launch, *args: Any) -> None:
        """Launch with views of the call's arrays and scratch memory, which may be in tuples."""
        if self._actions is None:
            launch(*args)
            return
        views, prepared = _views_in(args), launch.prepare(*args)
        prepared(*views)
        cuts = [self._cut(view) for view in views]
        self._actions.append(lambda arrays: prepared(*[cut(arrays[at]) for at, cut in cuts]))

    def recording(self) -> Sequence[_Action] | None:
        """What does the same again, when each is called with one list of other arrays."""
        return self._actions

    def _cut(self, view: rt.ArrayView) -> tuple[int, Callable[[rt.ArrayView], rt.ArrayView]]:
        at = next(at for at, array in enumerate(self._arrays) if array.owner is view.owner)
        return at, view.cut_like(self._arrays[at])


def _allocate(
    home: int | None,
    device: rt.Device,
    shape: Shape,
    dtype: Any,
    zeroed: bool,
    arrays: list[rt.ArrayView],
) -> None:
    if home is None:
        memory = (rt.zeros if zeroed else rt.empty)(shape, dtype, device)
    else:  # Its library's allocator knows its streams and graphs.
        memory = (rt.zeros_like if zeroed else rt.empty_like)(arrays[home], shape, dtype)
    arrays.append(rt.view(memory))


def _views_in(args: tuple[Any, ...]) -> list[rt.ArrayView]:
    found = []
    for value in args:
        if isinstance(value, rt.ArrayView):
            found.append(value)
        elif isinstance(value, tuple):
            found += _views_in(value)
    return found
