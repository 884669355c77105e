"""Repeats an earlier launch straight from the caller's arguments, to save the host's time.

Describing arrays and finding their specialisation cost three times the driver's call. So a launch
that has gone the general way twice gets a generated function, which reads just enough to recognise
another like it. That function decides nothing, and declines whatever is new or unusual.
"""

import struct
import threading
from collections.abc import Callable, Container, Sequence
from enum import Enum
from functools import lru_cache, partial
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.interop.adapters import glance_at
from oxide.runtime.interop.glance import Glance
from oxide.runtime.launching.geometry import Geometry
from oxide.runtime.launching.packing import needs_encoding
from oxide.runtime.launching.plan import Plan
from oxide.runtime.scope import SCOPE, current_queue

Repeater = Callable[[Sequence[Any]], bool]
"""Takes a call's arguments, and says whether it launched."""

_MAX_ENTRIES = 1024
_MAX_PER_GEOMETRY = 8
_MAX_STARTERS = 64
_RELEARN_AFTER = 256
"""Seldom, since a launch that is declined for its stream would gain nothing."""

# Equal values of one of these types cannot be told apart, as 0.0 and -0.0 can.
_CONSTANTS = (int, str, NoneType, type, Enum, np.dtype)
_NUMBERS = (int, float, np.integer, np.floating)

_TEMPLATE = """
def make(types, same, holds, suits, geometry, device, library, pack_into, starters, add, {facts}):
    {types}, = types
    default_queue = device._backend.default_queue
    current_handle = library and library.current_handle

    def repeat(args):
        if len(args) != {count}:
            return False
        {arguments}, = args
        if not ({alike} and same({arrays}) and holds()):
            return False
        {addresses}
        if not ({placed}) or (suits and not suits(({leaves},), geometry)):
            return False
        {choose_stream}
        key = thread(), stream
        data, claim, start = starters.get(key) or add(key)
        try:
            pack_into(data, 0, claim, {values})
        except (unpackable, OverflowError):
            return False
        if start()[0]:
            return False
        {confirm}
        return True

    return repeat
"""


class Repeat(NamedTuple):
    """A kernel's word on when an image serves another call with the same types and layouts."""

    positions: tuple[int, ...]
    """The argument that each leaf is. All the others must be equal to those of this call."""
    holds: Callable[[], bool]
    """Whether the image is still current."""
    suits: Callable[[Sequence[Any], Geometry], bool] | None = None
    """Whether it is right for the integers among these leaves, if it depends on them."""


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
        glance = repeat and _sole_glance(args, leaves, plan, repeat.positions)
        if repeat is None or glance is None:
            return
        outdated = self._learnt.get(key)
        known = [r for r in self.repeaters.get(geometry, ()) if r is not outdated]
        repeater = _repeater(glance, args, leaves, geometry, plan, config, repeat)
        self.repeaters[geometry] = repeater, *known[: _MAX_PER_GEOMETRY - 1]
        self._learnt[key] = repeater


def _sole_glance(
    args: Sequence[Any], leaves: Sequence[Any], plan: Plan, positions: Sequence[int]
) -> Glance | None:
    if not plan.arrays or plan.tensor_maps or len(positions) != len(plan.params):
        return None
    if max(positions) >= len(args):  # One is a default.
        return None
    glance = glance_at(type(args[positions[plan.arrays[0]]]))
    for at, param, leaf in zip(positions, plan.params, leaves, strict=True):
        if not isinstance(param, ArrayParam):
            if needs_encoding(param.dtype) or not isinstance(args[at], _NUMBERS):
                return None
            continue
        if glance is None or glance_at(type(args[at])) is not glance or not leaf.size:
            return None
        origin = leaf._origin
        if origin.device is not plan.device or origin.picks_stream != glance.picks_stream:
            return None
    others = (value for at, value in enumerate(args) if at not in positions)
    return glance if all(isinstance(value, _CONSTANTS) for value in others) else None


def _repeater(
    glance: Glance,
    args: Sequence[Any],
    leaves: Sequence[Any],
    geometry: Geometry,
    plan: Plan,
    config: Any,
    repeat: Repeat,
) -> Repeater:
    positions = repeat.positions
    arrays = tuple(positions[at] for at in plan.arrays)
    disjoint = tuple(positions[at] for at in plan.disjoint)
    written = tuple(positions[at] for at in plan.written)
    facts = [value for at, value in enumerate(args) if at not in positions]
    for at in plan.arrays:
        facts += [leaves[at].address % VECTOR_BYTES, leaves[at]._layout.words]
    for own, other in (
        (leaves[i]._layout, leaves[j]._layout) for i in plan.disjoint for j in plan.arrays if j != i
    ):
        facts += [own.low - other.high, own.high - other.low]
    library = leaves[plan.arrays[0]]._origin if glance.picks_stream else None

    starters: dict[Any, Any] = {}
    add = partial(add_starter, plan, config, library is not None, starters)
    make = _maker(glance, len(args), positions, arrays, disjoint, written)
    known = map(type, args), glance.recogniser([args[at] for at in arrays]), *repeat[1:], geometry
    repeater: Repeater = make(*known, plan.device, library, plan.pack_into, starters, add, *facts)
    return repeater


@lru_cache(maxsize=256)
def _maker(
    glance: Glance,
    count: int,
    positions: tuple[int, ...],
    arrays: tuple[int, ...],
    disjoint: tuple[int, ...],
    written: tuple[int, ...],
) -> Any:
    constants = [i for i in range(count) if i not in positions]
    alike = [f"type(x{i}) is type{i}" for i in range(count)]
    alike += [f"x{i} == constant{i}" for i in constants]
    pairs = [(i, j) for i in disjoint for j in arrays if j != i]
    placed = [f"at{i} and at{i} & {VECTOR_BYTES - 1} == offset{i}" for i in arrays]
    placed += [f"not below{i}_{j} < at{j} - at{i} < above{i}_{j}" for i, j in pairs]
    facts = [f"constant{i}" for i in constants] + [f"offset{i}, words{i}" for i in arrays]
    facts += [f"below{i}_{j}, above{i}_{j}" for i, j in pairs]
    choose, confirm = stream_lines(glance, arrays, written, "False")
    source = _TEMPLATE.format(
        count=count,
        facts=", ".join(facts),
        types=", ".join(f"type{i}" for i in range(count)),
        arguments=", ".join(f"x{i}" for i in range(count)),
        arrays=", ".join(f"x{i}" for i in arrays),
        leaves=", ".join(f"x{i}" for i in positions),
        alike=" and ".join(alike),
        addresses="; ".join(f"at{i} = x{i}{glance.address}" for i in arrays),
        placed=" and ".join(placed),
        values=", ".join(f"at{i}, words{i}" if i in arrays else f"x{i}" for i in positions),
        choose_stream="\n        ".join(choose),
        confirm="\n        ".join(confirm),
    )
    names: dict[str, Any] = {"scope": SCOPE.get, "current_queue": current_queue}
    names |= {"thread": threading.get_ident, "unpackable": struct.error}
    # Only positions go into the source, never a name or any other text from the kernel.
    exec(compile(source, "<oxide launch>", "exec"), names)
    return names["make"]


def add_starter(
    plan: Plan, config: Any, by_handle: bool, starters: dict[Any, Any], key: tuple[int, Any]
) -> tuple[Any, ...]:
    """Add what a launch needs for a thread and a stream: a buffer, the claim and the starter."""
    if len(starters) >= _MAX_STARTERS:
        starters.clear()
    queue = plan.device._backend.queue_for(key[1]) if by_handle else key[1]
    program, buffer = plan.program, plan.thread_buffer()
    found = buffer.data, program.claim_address(queue), program.starter(config, queue, buffer)
    starters[key] = found
    return found


def stream_lines(
    glance: Glance, arrays: Sequence[int], written: Container[int], refusal: str
) -> tuple[list[str], list[str]]:
    """Source that sets `stream`, or refuses if the work needs ordering; and what ends the work."""
    if glance.picks_stream:
        protected = " and ".join(f"library.protect(x{i}, None)" for i in arrays)
        refusing = f"if scope() is not None or (stream and not ({protected})): return {refusal}"
        return ["stream = current_handle()", refusing], []
    uses = [f"x{i}._view._origin.{{}}(stream, {i in written})" for i in arrays]
    settled = " and ".join(use.format("is_settled_on") for use in uses)
    return [
        "block = scope()",
        "stream = default_queue if block is None else current_queue(device)",
        f"if (block is not None and block.graph is not None) or not ({settled}): return {refusal}",
    ], [f"if not ({settled}): {'; '.join(use.format('confirm') for use in uses)}"]
