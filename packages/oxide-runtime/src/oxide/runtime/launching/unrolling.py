"""Generates one function that does a whole `Routine`, as `express` does for a single launch."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.layout import Layout
from oxide.runtime.checking.switch import CHECKING
from oxide.runtime.interop.adapters import glance_at
from oxide.runtime.launching.express import add_starter, stream_lines
from oxide.runtime.launching.packing import needs_encoding, scalar_bytes
from oxide.runtime.launching.plan import Plan
from oxide.runtime.scope import SCOPE, current_queue

Unrolled = Callable[[Sequence[Any]], list[Any] | None]


class Cut(NamedTuple):
    """A view of one of a routine's arrays."""

    array: int
    offset: int
    layout: Layout

    def of(self, wholes: Sequence[ArrayView]) -> ArrayView:
        whole = wholes[self.array]
        return ArrayView(whole.address + self.offset, self.layout, whole._origin, whole.owner)


class Recorded(NamedTuple):
    """One launch. `values` has a `Cut` for each array, or `None` for one in a snapshot."""

    plan: Plan
    config: Any
    values: Sequence[Any]
    is_usual: bool


def unroll(
    arrays: Sequence[Any],
    views: Sequence[ArrayView],
    makers: Sequence[Callable[[], Any]],
    launches: Sequence[Recorded],
) -> Unrolled | None:
    """The function, if all the arrays are of one library and all the launches are usual."""
    glance, device = glance_at(type(arrays[0])), views[0].device
    if glance is None or any(glance_at(type(array)) is not glance for array in arrays):
        return None
    for each in views:
        if each.device is not device or each._origin.picks_stream != glance.picks_stream:
            return None
    if not all(each.size for each in views) or not all(map(_can_unroll, launches)):
        return None

    library = views[0]._origin if glance.picks_stream else None
    names: dict[str, Any] = {"scope": SCOPE.get, "checking": CHECKING.get, "device": device}
    names |= {"library": library, "current_queue": current_queue, "thread": threading.get_ident}
    names |= {"default_queue": device and device._backend.default_queue}
    names |= {"current_handle": library and library.current_handle}

    def named(value: Any) -> str:
        """Only positions go into the source, so routines of one shape share its code."""
        names[name := f"value{len(names)}"] = value
        return name

    given, made = range(len(arrays)), range(len(arrays), len(views))
    written = {each.values[at].array for each in launches for at in each.plan.written}
    alike = [f"type(x{i}) is {named(type(arrays[i]))}" for i in given]
    alike.append(f"{named(glance.recogniser(arrays))}(*arrays)")
    placed = [
        f"at{i} and at{i} & {VECTOR_BYTES - 1} == {named(views[i].address % VECTOR_BYTES)}"
        for i in given
    ]
    for i, j in ((i, j) for i in written for j in given if j != i and i in given):
        own, other = views[i]._layout, views[j]._layout
        below, above = named(own.low - other.high), named(own.high - other.low)
        placed.append(f"not {below} < at{j} - at{i} < {above}")
    choose, confirm = stream_lines(glance, given, written, "None")
    lines = [
        f"if len(arrays) != {len(given)} or checking(): return None",
        f"{', '.join(f'x{i}' for i in given)}, = arrays",
        f"if not ({' and '.join(alike)}): return None",
        *(f"at{i} = x{i}{glance.address}" for i in given),
        f"if not ({' and '.join(placed)}): return None",
        *choose,
        *(
            f"x{i} = {named(make)}(); at{i} = x{i}{glance.address}"
            for i, make in zip(made, makers, strict=True)
        ),
        "key = thread(), stream",
        *(line for each in launches for line in _launch_lines(each, named, library is not None)),
        *confirm,
        f"return [{', '.join(f'x{i}' for i in made)}]",
    ]
    exec(_compiled("\n    ".join(["def repeat(arrays):", *lines])), names)
    function: Unrolled = names.pop("repeat")
    return function


def _can_unroll(launch: Recorded) -> bool:
    plan, values = launch.plan, launch.values
    if not launch.is_usual or len(values) != len(plan.params):
        return False
    return all(values[at] is not None and values[at].layout.size for at in plan.arrays)


def _launch_lines(launch: Recorded, named: Callable[[Any], str], by_handle: bool) -> list[str]:
    plan, values = launch.plan, launch.values

    def address(cut: Cut) -> str:
        return f"at{cut.array}" + (f" + {named(cut.offset)}" if cut.offset else "")

    words = []
    for index, request in enumerate(plan.tensor_maps):
        key = (
            f"({index}, {address(values[request.source])}, {named(values[request.source].layout)})"
        )
        words.append(f"{named(plan.encoded.get)}({key}) or {named(plan.encode)}({key})")
    words.append("claim")
    for param, value in zip(plan.params, values, strict=True):
        if isinstance(param, ArrayParam):
            words += [address(value), named(value.layout.words)]
        else:
            is_encoded = needs_encoding(param.dtype)
            words.append(named(scalar_bytes(value, param.dtype) if is_encoded else value))
    starters: dict[Any, Any] = {}
    add = partial(add_starter, plan, launch.config, by_handle, starters)
    return [
        f"data, claim, start = {named(starters.get)}(key) or {named(add)}(key)",
        f"{named(plan.pack_into)}(data, 0, {', '.join(words)})",
        "if start()[0]: return None",
    ]


@lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<oxide routine>", "exec")
