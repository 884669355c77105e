"""Generates the function that repeats one launch straight from the caller's arguments."""

import struct
from collections.abc import Callable, Sequence
from enum import Enum
from functools import lru_cache, partial
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam
from oxide.runtime.commands import Geometry
from oxide.runtime.interop.adapters import layout_guard_for
from oxide.runtime.interop.layout_guards import LayoutGuard
from oxide.runtime.launching.packing import needs_encoding
from oxide.runtime.launching.plan import Plan
from oxide.runtime.launching.quick import fragments

Repeater = Callable[[Sequence[Any]], bool]
"""Takes a call's arguments, and says whether it launched."""

# Equal values of one of these types cannot be told apart, as 0.0 and -0.0 can.
_CONSTANTS = (int, str, NoneType, type, Enum, np.dtype)
_NUMBERS = (int, float, np.integer, np.floating)

_TEMPLATE = """
def make(
    types, same, holds, suits, geometry, device, library, mark, pack_into, starters, add, {facts}
):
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


def make_repeater(
    args: Sequence[Any],
    leaves: Sequence[Any],
    geometry: Geometry,
    plan: Plan,
    config: Any,
    repeat: Repeat,
) -> Repeater | None:
    """Return the repeater of a launch that has just been made, if it can have one."""
    positions = repeat.positions
    if (guard := _sole_guard(args, leaves, plan, positions)) is None:
        return None
    arrays = tuple(positions[at] for at in plan.arrays)
    disjoint = tuple(positions[at] for at in plan.disjoint)
    written = tuple(positions[at] for at in plan.written)
    facts = [value for at, value in enumerate(args) if at not in positions]
    for at in plan.arrays:
        facts += [leaves[at].address % VECTOR_BYTES, leaves[at]._layout.words]
    for i, j in ((i, j) for i in plan.disjoint for j in plan.arrays if j != i):
        facts += fragments.overlap_bounds(leaves[i], leaves[j])
    library = leaves[plan.arrays[0]]._storage if guard.has_current_stream else None
    mark = library and library.write_marker([args[at] for at in written])

    starters: dict[Any, Any] = {}
    add = partial(fragments.add_starter, plan, config, library is not None, starters)
    make = _maker(guard, len(args), positions, arrays, disjoint, written)
    known = map(type, args), guard.matcher([args[at] for at in arrays]), *repeat[1:], geometry
    launching = plan.device, library, mark, plan.pack_into, starters, add
    repeater: Repeater = make(*known, *launching, *facts)
    return repeater


def _sole_guard(
    args: Sequence[Any], leaves: Sequence[Any], plan: Plan, positions: Sequence[int]
) -> LayoutGuard | None:
    if not plan.arrays or plan.tensor_maps or len(positions) != len(plan.params):
        return None
    if max(positions) >= len(args):  # One is a default.
        return None
    guard = layout_guard_for(type(args[positions[plan.arrays[0]]]))
    for at, param, leaf in zip(positions, plan.params, leaves, strict=True):
        if not isinstance(param, ArrayParam):
            if needs_encoding(param.dtype) or not isinstance(args[at], _NUMBERS):
                return None
            continue
        if guard is None or layout_guard_for(type(args[at])) is not guard:
            return None
        if not fragments.is_usual(leaf, guard, plan.device):
            return None
    others = (value for at, value in enumerate(args) if at not in positions)
    return guard if all(isinstance(value, _CONSTANTS) for value in others) else None


@lru_cache(maxsize=256)
def _maker(
    guard: LayoutGuard,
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
    placed = [fragments.alignment_test(i, f"offset{i}") for i in arrays]
    placed += [fragments.apart_test(i, j, f"below{i}_{j}", f"above{i}_{j}") for i, j in pairs]
    facts = [f"constant{i}" for i in constants] + [f"offset{i}, words{i}" for i in arrays]
    facts += [f"below{i}_{j}, above{i}_{j}" for i, j in pairs]
    choose, confirm = fragments.stream_lines(guard, arrays, written, "False")
    source = _TEMPLATE.format(
        count=count,
        facts=", ".join(facts),
        types=", ".join(f"type{i}" for i in range(count)),
        arguments=", ".join(f"x{i}" for i in range(count)),
        arrays=", ".join(f"x{i}" for i in arrays),
        leaves=", ".join(f"x{i}" for i in positions),
        alike=" and ".join(alike),
        addresses="; ".join(f"at{i} = x{i}{guard.address}" for i in arrays),
        placed=" and ".join(placed),
        values=", ".join(f"at{i}, words{i}" if i in arrays else f"x{i}" for i in positions),
        choose_stream="\n        ".join(choose),
        confirm="\n        ".join(confirm),
    )
    names: dict[str, Any] = {**fragments.GLOBALS, "unpackable": struct.error}
    # Only positions go into the source, never a name or any other text from the kernel.
    exec(compile(source, "<oxide launch>", "exec"), names)
    return names["make"]
