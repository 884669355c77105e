"""The plan cache. Planning a small call takes longer than running it, so calls are replayed.

A call is recorded as an `rt.Routine`, under its options and its arrays' shapes. `run_fast_path`
tries those routines' generated functions on the arrays just as the caller has given them. If all
decline, as they do in a capture or under the checker, `Lookup` replays a routine launch by launch.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.operands import require_no_gradient
from oxide.kernels.dispatch.plan import Pack

_ENTRIES_PER_KEY = 32
_shape = attrgetter("shape")


@dataclass(slots=True)
class _Entry:
    """A recorded call."""

    fast_path: Callable[[Sequence[Any]], list[Any] | None]
    outputs: int
    """How many of the routine's allocations, counting from the first, are the call's outputs."""
    pack: Pack
    needs_no_grad: bool
    """One of its tensors requires grad, so that the call is refused in grad mode."""
    routine: rt.Routine
    forms: tuple[Any, ...]
    """Each array's type, layout and device, and whether it requires grad."""


_plain = rt.BoundedCache[Hashable, tuple[_Entry, ...]](1024)
_custom = rt.BoundedCache[Hashable, tuple[_Entry, ...]](64)
"""Calls with a user's function. Its changing captures must not evict the plain calls."""
_seen_once = rt.BoundedCache[int, None](64)
"""The hashes of such calls, which are recorded only when they recur."""


def key_with_functions(
    call: Hashable, custom: tuple[Any, ...], arrays: list[Any]
) -> tuple[Hashable, list[Any]]:
    """The key `call`, extended by a user's functions and numbers, and the arrays that they capture.

    The key is `None` if they have none. Captured arrays that `arrays` lacks are appended to it,
    and the key says which of `arrays` each one is.
    """
    try:
        key, captured = ox.fingerprint(custom)
    except TypeError:  # The planner or the launch says what is wrong.
        return None, []
    return (call, key, places_in(arrays, captured) if captured else ()), captured


def places_in(arrays: list[Any], wanted: Sequence[Any]) -> tuple[int, ...]:
    """Where each of `wanted` is in `arrays`, which gains those that it lacks."""
    places = []
    for array in wanted:
        for place, known in enumerate(arrays):
            if known is array:
                places.append(place)
                break
        else:
            places.append(len(arrays))
            arrays.append(array)
    return tuple(places)


def run_fast_path(
    call: Hashable, arrays: list[Any], numbers: Sequence[Any], is_custom: bool
) -> Any:
    """Run the call and give its packed outputs, or `None` if no cached plan takes `arrays`."""
    try:
        key = call, *map(_shape, arrays)
        entries = (_custom if is_custom else _plain).get(key, ())
    except (AttributeError, TypeError, RuntimeError):  # A list, as an array or as an option.
        return None
    for entry in entries:
        if entry.needs_no_grad and sys.modules["torch"].is_grad_enabled():
            continue
        try:
            if (made := entry.fast_path([*arrays, *numbers] if numbers else arrays)) is not None:
                return entry.pack(made[: entry.outputs])
        except rt.LaunchError:  # A grid that was planned for more multiprocessors.
            return None
    return None


class Lookup:
    """One call's use of the cache, after its fast path has missed.

    `views` describe `arrays`: the inputs, then `outs`, then what a user's function captures.
    An array that is an input is not listed again. `captured` is `None` for a call with no function.
    """

    def __init__(
        self,
        call: Hashable,
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        views: Sequence[rt.ArrayView],
        outs: Sequence[rt.ArrayView],
        captured: Sequence[Any] | None,
        cooperative: bool,
    ) -> None:
        self._arrays, self._views, self._outs = arrays, views, outs
        self._numbers = numbers
        self._cache = _plain if captured is None else _custom
        self._key = _key_of(call, views)
        if captured is not None and not self._may_record(call, captured):
            self._key = None
        # The fast path knows only plans for a whole device, and yields if a launch is refused.
        if cooperative and self._key is not None and (share := _green_share(views)):
            self._key = _key_of((call, share), views)
        self._forms = tuple(
            (type(array), getattr(array, "requires_grad", False), view.form)
            for array, view in zip(arrays, views, strict=True)
        )

    def replay(self) -> tuple[list[Any], Pack] | None:
        """Run the cached plan, if there is one, and give the outputs that it has allocated."""
        entry = next((e for e in self._cache.get(self._key, ()) if e.forms == self._forms), None)
        if entry is None or (named := entry.routine.named_arrays()) is None:
            return None
        for view in named:
            require_no_gradient(view)
        if any(out.overlaps(view) for out in self._outs for view in named):
            self._key = None
            return None
        return entry.routine.repeat([*self._views, *self._numbers])[: entry.outputs], entry.pack

    def recorder(self) -> rt.Routine | None:
        """What to run the call through so that it can be stored, unless it cannot be."""
        if self._key is None:
            return None
        return rt.Routine(self._arrays, numbers=self._numbers, follow_names=self._cache is _custom)

    def store(self, routine: rt.Routine, outputs: int, pack: Pack) -> None:
        """Keep a recording, whose first allocations are so many `outputs`."""
        named = [view.owner for view in routine.named_arrays() or ()]
        needs_no_grad = "torch" in sys.modules and any(
            getattr(array, "requires_grad", False) for array in (*self._arrays, *named)
        )
        routine.finish()
        entry = _Entry(routine.repeat_if_usual, outputs, pack, needs_no_grad, routine, self._forms)
        others = [e for e in self._cache.get(self._key, ()) if e.forms != self._forms]
        self._cache.put(self._key, (entry, *others[: _ENTRIES_PER_KEY - 1]))

    def _may_record(self, call: Hashable, captured: Sequence[Any]) -> bool:
        """Whether a call with a user's function has recurred, and a routine could repeat it."""
        key, views = self._key, self._views
        # With no elements there may be no launch, to notice a name that changes the output's dtype.
        if call is None or key is None or not all(view.size for view in views):
            return False
        if key not in _custom and (mark := hash(key)) not in _seen_once:
            _seen_once.put(mark, None)
            return False
        # A key says whether the function captures `out` itself, but not whether a view of it.
        if overlaps_others(self._outs, views):
            return False
        # A routine knows a captured array by its owner, which an `ArrayView` shares with others.
        return not captured or all(v.owner is x for x, v in zip(self._arrays, views, strict=True))


def overlaps_others(outs: Sequence[rt.ArrayView], views: Sequence[rt.ArrayView]) -> bool:
    return any(view is not out and out.overlaps(view) for out in outs for view in views)


def _key_of(call: Hashable, views: Sequence[rt.ArrayView]) -> Hashable:
    """`None` for a call that cannot be cached: it has a host array or an unhashable option."""
    key = call, *map(_shape, views)
    try:
        hash(key)
    except TypeError:
        return None
    return key if all(view.device is not None for view in views) else None


def _green_share(views: Sequence[rt.ArrayView]) -> int | None:
    """The multiprocessors that a launch on these device arrays could use, unless that is all."""
    count, device = rt.multiprocessors(*views), views[0].device
    return count if device is not None and count < device.sm_count else None
