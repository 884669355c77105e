"""Loads and stores variables, by Python's scoping rules. Reading a global or a host cell adds a
guard."""

import builtins
from types import CellType
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.faults import fail, literal
from oxide.codegen.frontend.flow.unions import without
from oxide.codegen.frontend.guards import MISSING, cell_contents, is_trusted
from oxide.codegen.frontend.suggestions import suggest
from oxide.codegen.frontend.values import UNBOUND, Conflict, Slot, Union

MAY_FAIL = frozenset({Conflict, Union, type(UNBOUND)})
"""The classes of value whose load needs a check, because the variable may be unbound or
conflicted."""


def place_of(cx: Context, name: str) -> Slot | CellType | None:
    """Where a local or captured variable is kept; `None` for a global."""
    return cx.frame.variables.get(name) or cx.frame.function.cells.get(name)


def load(cx: Context, name: str) -> Any:
    place = place_of(cx, name)
    if isinstance(place, Slot):
        return _load_slot(cx, place, name)
    namespace = cx.frame.function.namespace
    trusted = is_trusted(namespace.get("__name__"))
    if place is not None:
        value = cell_contents(place) if trusted else cx.guards.cell(place)
    else:
        name = cx.frame.function.definition.mangle(name)
        value = namespace.get(name, MISSING) if trusted else cx.guards.item(namespace, name)
        if value is MISSING:
            everywhere = vars(builtins)
            value = everywhere.get(name, MISSING) if trusted else cx.guards.item(everywhere, name)
    if value is MISSING:
        known = [*cx.frame.variables, *namespace, *dir(builtins)]
        raise cx.error(f"name `{name}` is not defined", suggest(name, known))
    if trusted and place is None:
        cx.guards.trust(value)
    return cx.lift(value, name)


def _load_slot(cx: Context, slot: Slot, name: str) -> Any:
    if type(slot.value) not in MAY_FAIL:
        return slot.value
    value, problem = cx.read(slot, f"`{name}`"), f"`{name}` is read before it is assigned"
    if not isinstance(value, Union):
        fail(cx, UnboundLocalError, literal(problem))
    return without(cx, value, UNBOUND, UnboundLocalError, problem)


def store(cx: Context, name: str, value: Any) -> None:
    place = place_of(cx, name)
    if not isinstance(place, Slot):
        raise cx.error(
            f"a kernel cannot assign `{name}`, which lives on the host",
            "write results to an array argument",
        )
    cx.mutate(place, value)
