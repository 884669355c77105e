"""Generates one function that does a whole `Routine`, as a repeater does a single launch."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam
from oxide.runtime.interop.adapters import layout_guard_for
from oxide.runtime.launching.packing import needs_encoding, scalar_bytes
from oxide.runtime.launching.plan import Plan
from oxide.runtime.launching.quick import fragments
from oxide.runtime.layout import Layout
from oxide.runtime.scope import CHECKING
from oxide.runtime.views import ArrayView

Unrolled = Callable[[Sequence[Any]], list[Any] | None]


class Cut(NamedTuple):
    """A view of one of a routine's arrays."""

    array: int
    offset: int
    layout: Layout

    def of(self, wholes: Sequence[ArrayView]) -> ArrayView:
        whole = wholes[self.array]
        return ArrayView(whole.address + self.offset, self.layout, whole._storage, whole.owner)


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
    guard, device = layout_guard_for(type(arrays[0])), views[0].device
    if guard is None or any(layout_guard_for(type(array)) is not guard for array in arrays):
        return None
    if not all(fragments.is_usual(each, guard, device) for each in views):
        return None
    if not all(map(_can_unroll, launches)):
        return None

    library = views[0]._storage if guard.has_current_stream else None
    names: dict[str, Any] = {
        **fragments.GLOBALS,
        "checking": CHECKING.get,
        "device": device,
        "default_queue": device and device._backend.default_queue,
        "library": library,
        "current_handle": library and library.current_handle,
    }

    def named(value: Any) -> str:
        """Only positions go into the source, so routines of one shape share its code."""
        names[name := f"value{len(names)}"] = value
        return name

    given, made = range(len(arrays)), range(len(arrays), len(views))
    written = {each.values[at].array for each in launches for at in each.plan.written}
    names["mark"] = library and library.write_marker([arrays[i] for i in given if i in written])
    alike = [f"type(x{i}) is {named(type(arrays[i]))}" for i in given]
    alike.append(f"{named(guard.matcher(arrays))}(*arrays)")
    placed = [fragments.alignment_test(i, named(views[i].address % VECTOR_BYTES)) for i in given]
    for i, j in ((i, j) for i in written for j in given if j != i and i in given):
        below, above = map(named, fragments.overlap_bounds(views[i], views[j]))
        placed.append(fragments.apart_test(i, j, below, above))
    choose, confirm = fragments.stream_lines(guard, given, written, "None")
    lines = [
        f"if len(arrays) != {len(given)} or checking(): return None",
        f"{', '.join(f'x{i}' for i in given)}, = arrays",
        f"if not ({' and '.join(alike)}): return None",
        *(f"at{i} = x{i}{guard.address}" for i in given),
        f"if not ({' and '.join(placed)}): return None",
        *choose,
        *(
            f"x{i} = {named(make)}(); at{i} = x{i}{guard.address}"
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
        source = values[request.source]
        key = f"({index}, {address(source)}, {named(source.layout)})"
        words.append(f"{named(plan.encoded.get)}({key}) or {named(plan.encode)}({key})")
    words.append("claim")
    for param, value in zip(plan.params, values, strict=True):
        if isinstance(param, ArrayParam):
            words += [address(value), named(value.layout.words)]
        else:
            is_encoded = needs_encoding(param.dtype)
            words.append(named(scalar_bytes(value, param.dtype) if is_encoded else value))
    starters: dict[Any, Any] = {}
    add = partial(fragments.add_starter, plan, launch.config, by_handle, starters)
    return [
        f"data, claim, start = {named(starters.get)}(key) or {named(add)}(key)",
        f"{named(plan.pack_into)}(data, 0, {', '.join(words)})",
        "if start()[0]: return None",
    ]


@lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<oxide routine>", "exec")
