"""Which of a kernel's launches get a repeater.

Describing arrays and finding their specialisation cost three times the driver's call. So a launch
that has gone the general way twice gets a function that reads just enough to recognise its like.
"""

from collections.abc import Sequence
from typing import Any

from oxide.runtime.commands import Geometry
from oxide.runtime.launching.plan import Plan
from oxide.runtime.launching.quick.repeater import Repeat, Repeater, make_repeater
from oxide.runtime.views import ArrayView

_MAX_ENTRIES = 1024
_MAX_PER_GEOMETRY = 8
_RELEARN_AFTER = 256
"""Seldom, since a launch that is declined for its stream would gain nothing."""


class Express:
    """One kernel's `repeaters`, the latest first, for each geometry."""

    def __init__(self) -> None:
        self.repeaters: dict[Geometry, tuple[Repeater, ...]] = {}
        self._sightings: dict[Any, int] = {}
        self._learnt: dict[Any, Repeater] = {}

    def wants(
        self, args: Sequence[Any], leaves: Sequence[Any], geometry: Geometry, plan: Plan
    ) -> Any:
        """Note a launch that went the general way. Return a key for `learn` if it is time."""
        key = (
            geometry,
            id(plan),
            *map(type, args),
            *[leaf._layout for leaf in leaves if type(leaf) is ArrayView],
        )
        if len(self._sightings) >= _MAX_ENTRIES:
            self._sightings.clear()
            self._learnt.clear()
            self.repeaters.clear()
        count = self._sightings[key] = self._sightings.get(key, 0) + 1
        return key if count % _RELEARN_AFTER == 2 else None

    def learn(
        self,
        key: Any,
        args: Sequence[Any],
        leaves: Sequence[Any],
        plan: Plan,
        config: Any,
        repeat: Repeat | None,
    ) -> None:
        """Make that launch's repeater, if it can have one."""
        geometry = key[0]
        repeater = repeat and make_repeater(args, leaves, geometry, plan, config, repeat)
        if repeater is None:
            return
        outdated = self._learnt.get(key)
        known = [r for r in self.repeaters.get(geometry, ()) if r is not outdated]
        self.repeaters[geometry] = repeater, *known[: _MAX_PER_GEOMETRY - 1]
        self._learnt[key] = repeater
