"""Repeats an earlier launch straight from the caller's arguments, to save the host's time.

Describing arrays and finding their specialisation cost three times the driver's call. So for each
combination of argument types that a kernel is called with, one generated function, a *route*, reads
just enough to recognise a launch that has gone the general way before. It decides nothing, and
declines whatever is new or unusual.
"""

import struct
from collections.abc import Callable, Sequence
from enum import Enum
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam
from oxide.runtime.interop.adapters import glance_at
from oxide.runtime.launching.geometry import Geometry
from oxide.runtime.launching.packing import needs_encoding
from oxide.runtime.launching.plan import Plan
from oxide.runtime.scope import SCOPE, current_queue

_MAX_ROUTES = 64
_MAX_LAUNCHES = 1024

# Equal values of one of these types cannot be told apart, as 0.0 and -0.0 can.
_KEYS = (int, str, NoneType, type, Enum, np.dtype)
_NUMBERS = (int, float, np.integer, np.floating)

_TEMPLATE = """
def route(geometry, {arguments}):
    try:
        {addresses}
        known = launches.get((geometry, {keys}))
    except RuntimeError:
        return False
    if known is None:
        return False
    holds, suits, device, library, claim, thread_buffer, pack_into, launch, config, {sizes} = known
    if not (holds() and {apart}) or (suits and not suits(({leaves},), geometry)):
        return False
    block = scope()
    {choose_queue}
    buffer = thread_buffer()
    try:
        pack_into(buffer.data, 0, claim(queue), {values})
    except (unpackable, OverflowError):
        return False
    launch(config, queue, buffer)
    return True
"""
_LIBRARYS_QUEUE = """if block is not None:
        return False
    handle = library.current_handle()
    queue = device._backend.queue_for(handle)
    if handle and not ({protected}):
        return False"""
_CURRENT_QUEUE = """if block is not None and block.graph is not None:
        return False
    queue = device._backend.default_queue if block is None else current_queue(device)
    if not ({settled}):
        return False"""


class Repeat(NamedTuple):
    """A kernel's word on when an image serves another call with the same types and layouts."""

    positions: tuple[int, ...]
    """The argument that each leaf is. All the others must be equal to those of this call."""
    holds: Callable[[], bool]
    """Whether the image is still current."""
    suits: Callable[[Sequence[Any], Geometry], bool] | None = None
    """Whether it is right for the integers among these leaves, if it depends on them."""


class _Route(NamedTuple):
    shape: tuple[Any, ...]
    key_of: Callable[..., tuple[Any, ...]]
    launches: dict[tuple[Any, ...], tuple[Any, ...]]


class Express:
    """One kernel's routes.

    Attributes:
        routes: By the arguments' types. Each takes the geometry and the arguments, and says whether
            it launched.
        hopeless: The combinations of types that can have none.
    """

    def __init__(self) -> None:
        self.routes: dict[tuple[type, ...], Callable[..., bool]] = {}
        self.hopeless: set[tuple[type, ...]] = set()
        self._details: dict[tuple[type, ...], _Route] = {}

    def learn(
        self,
        args: Sequence[Any],
        leaves: Sequence[Any],
        geometry: Geometry,
        plan: Plan,
        config: Any,
        repeat: Repeat | None,
    ) -> None:
        """Remember a launch that has just been made."""
        types = tuple(map(type, args))
        if len(self.routes) + len(self.hopeless) >= _MAX_ROUTES and types not in self.routes:
            return
        if repeat is None or not _can_have_route(types, repeat, plan):
            self.hopeless.add(types)
            return
        views = [leaves[at] for at in plan.arrays]
        glance: Any = glance_at(types[repeat.positions[plan.arrays[0]]])
        for view in views:
            # A complex tensor may have a conjugation pending, which a glance would miss.
            if not view.size or view.dtype.kind == "c" or view.device is not plan.device:
                return
            if view._origin.picks_stream != glance.picks_stream:
                return
        library = views[0]._origin if glance.picks_stream else None
        disjoint = tuple(getattr(param, "access", None) == "disjoint" for param in plan.params)
        shape = repeat.positions, disjoint
        if types not in self._details:
            self.routes[types], self._details[types] = _make_route(types, plan, shape)
        route = self._details[types]
        if route.shape != shape:
            return
        if len(route.launches) >= _MAX_LAUNCHES:
            route.launches.clear()
        program = plan.program
        route.launches[route.key_of(geometry, *args)] = (
            *(repeat.holds, repeat.suits, plan.device, library),
            *(program.claim_address, plan.thread_buffer, plan.pack_into, program.launch, config),
            *(size for v in views for size in (v._layout.words, v._layout.low, v._layout.high)),
        )


def _can_have_route(types: Sequence[type], repeat: Repeat, plan: Plan) -> bool:
    if not plan.arrays or plan.tensor_maps or len(repeat.positions) != len(plan.params):
        return False
    if max(repeat.positions) >= len(types):  # One is a default.
        return False
    glances = set()
    for at, param in zip(repeat.positions, plan.params, strict=True):
        if isinstance(param, ArrayParam):
            glances.add(glance_at(types[at]))
        elif needs_encoding(param.dtype) or not issubclass(types[at], _NUMBERS):
            return False
    constants = (kind for at, kind in enumerate(types) if at not in repeat.positions)
    return (
        len(glances) == 1 and None not in glances and all(issubclass(k, _KEYS) for k in constants)
    )


def _make_route(types: Sequence[type], plan: Plan, shape: Any) -> tuple[Any, _Route]:
    positions, disjoint = shape
    arrays = [positions[at] for at in plan.arrays]
    glance = glance_at(types[arrays[0]])
    assert glance is not None
    keys = [f"x{i}" for i in range(len(types)) if i not in positions]
    keys += [f"at{i} % {VECTOR_BYTES}, {glance.layout.format(f'x{i}')}" for i in arrays]
    apart = [f"at{i}" for i in arrays] + [
        f"(at{i} + high{i} <= at{j} + low{j} or at{j} + high{j} <= at{i} + low{i})"
        for i, is_disjoint in zip(positions, disjoint, strict=True)
        for j in arrays
        if is_disjoint and j != i
    ]
    fields = {
        "arguments": ", ".join(f"x{i}" for i in range(len(types))),
        "addresses": "; ".join(f"at{i} = {glance.address.format(f'x{i}')}" for i in arrays),
        "keys": ", ".join(keys),
        "sizes": ", ".join(f"words{i}, low{i}, high{i}" for i in arrays),
        "apart": " and ".join(apart),
        "leaves": ", ".join(f"x{i}" for i in positions),
        "values": ", ".join(f"at{i}, words{i}" if i in arrays else f"x{i}" for i in positions),
        "choose_queue": (_LIBRARYS_QUEUE if glance.picks_stream else _CURRENT_QUEUE).format(
            protected=" and ".join(f"library.protect(x{i}, queue)" for i in arrays),
            settled=" and ".join(f"x{i}._view._origin.is_settled_on(queue)" for i in arrays),
        ),
    }
    launches: dict[Any, Any] = {}
    names: dict[str, Any] = {"launches": launches, "scope": SCOPE.get, "unpackable": struct.error}
    names["current_queue"] = current_queue
    # Only positions go into the source, never a name or any other text from the kernel.
    key_of = "def key_of(geometry, {arguments}):\n {addresses}\n return geometry, {keys}"
    exec(compile((_TEMPLATE + key_of).format(**fields), "<oxide launch>", "exec"), names)
    return names.pop("route"), _Route(shape, names.pop("key_of"), launches)
