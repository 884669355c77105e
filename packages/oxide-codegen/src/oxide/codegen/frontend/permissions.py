"""Enforces access modes: an `ox.Array` is read-only, and an `ox.Disjoint` needs an owned index.

The first half checks each use of an array. An *owned* index, such as `ox.index()`, is one that no
other thread has; indexing a `Disjoint` with one *opens* it, and gives the thread's own part.

The second half applies the annotations inside a kernel, of helper functions, variables and fields.
`ox.Array` makes an array read-only from there on. `ox.Disjoint` can only be confirmed, since it is
the launch that checks that nothing overlaps the array.
"""

import ast
import weakref
from collections.abc import Sequence
from dataclasses import replace
from types import CellType
from typing import Any

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context, Frame
from oxide.codegen.frontend.declarations import Declared, declared_by, declared_fields
from oxide.codegen.frontend.flow import aliases
from oxide.codegen.frontend.guards import MISSING, cell_contents, is_trusted, reader
from oxide.codegen.frontend.source.definition import Definition
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import (
    Array,
    Closure,
    Fields,
    Mutable,
    Record,
    Scalar,
    Slot,
    Union,
)
from oxide.runtime.abi import Access


def require_writable(cx: Context, array: Array) -> None:
    """Allow a write to `array`. Read what is to be written first, since that may become stale."""
    if subject := array.provenance.restricted_by:
        raise cx.error(
            f"`{array.provenance.name}` is read-only here: {subject} is declared as an `ox.Array`",
            "annotate that as `ox.Mut`",
        )
    if array.provenance.access == "read":
        raise cx.error(
            f"`{array.provenance.name}` is read-only: an `ox.Array`, or an array reached by name",
            "pass it as an argument annotated `ox.Disjoint` or `ox.Mut`, or change a `.copy()`",
        )
    for memory in aliases.memories(array) if cx.snapshots else ():
        aliases.note_write(cx, memory)


def require_whole(cx: Context, array: Array) -> None:
    """Refuse a `Disjoint`, which may be used only through an owned index."""
    if array.provenance.access == "disjoint":
        raise _not_opened(cx, array)
    if cx.snapshots:
        aliases.require_current(cx, array)


def any_array(cx: Context, array: Any) -> Array:
    """`array`, which must be an array."""
    if not isinstance(array, Array):
        raise cx.python_error(TypeError, f"expected an array, not {describe(array)}")
    return array


def whole_array(cx: Context, value: Any) -> Array:
    """`value`, which must be an array and not a `Disjoint`."""
    array = any_array(cx, value)
    require_whole(cx, array)
    return array


def _not_opened(cx: Context, array: Array) -> CompileError:
    name = array.provenance.name
    return cx.error(
        f"`{name}` is an `ox.Disjoint`, which only an owned index opens",
        f"index it with `ox.index()`, `ox.index_2d()` or `ox.grid_stride(n)` exactly as they"
        f" come, or annotate `{name}: ox.Mut`",
    )


def open_disjoint(
    cx: Context, array: Array, keys: Sequence[Any], chunk: int | None = None
) -> Array:
    """Check that `keys` begin with a complete owned index, and return `array` made indexable."""
    owners = [key.owned if isinstance(key, Scalar) else None for key in keys]
    # In a list, the position may be the first coordinate.
    chooser = array.provenance.chosen_by
    if is_chosen := chooser is not None and not (owners and owners[0] and owners[0].axes == 1):
        owners.insert(0, chooser)
    first = owners[0] if owners else None
    leading = owners[: first.axes] if first else []
    if first is None or set(leading) != {first._replace(axis=axis) for axis in range(first.axes)}:
        raise _not_opened(cx, array)
    name = array.provenance.name
    if cx.opened.setdefault(name, (leading, chunk, is_chosen)) != (leading, chunk, is_chosen):
        raise cx.error(
            f"`{name}` is an `ox.Disjoint` and was opened another way before, so two threads"
            " could reach one element",
            f"index it the same way everywhere, or annotate `{name}: ox.Mut`",
        )
    cx.emit("gpu.require", what="index_dims", value=first.launch_dims)
    access: Access = "read" if array.provenance.restricted_by else "mut"
    opened = array.provenance._replace(access=access, buffers=frozenset({name}))
    return replace(array, provenance=opened)


_HOLDERS = frozenset({Array, tuple, Record, Mutable, Union})

_variables: weakref.WeakKeyDictionary[Definition, dict[str, ast.expr]] = weakref.WeakKeyDictionary()


def restrict_arguments(cx: Context, function: Closure, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, restricted by the annotations of the function's parameters."""
    if _is_ours(function):
        return arguments
    spec, found = function.definition.arguments, dict(arguments)
    for parameter in (*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg):
        if parameter is None or type(value := arguments[parameter.arg]) not in _HOLDERS:
            continue
        if declared := _declared(cx, function, parameter.annotation):
            if parameter in (spec.vararg, spec.kwarg):
                declared = Declared(declared.accesses, each=declared)
            subject = f"parameter `{parameter.arg}` of `{function.definition.name}`"
            found[parameter.arg] = _restricted(cx, value, declared, subject, function.definition)
    return found


def restrict_result(cx: Context, function: Closure, value: Any) -> Any:
    """A returned or yielded value, restricted by the function's return annotation."""
    if type(value) not in _HOLDERS or _is_ours(function):
        return value
    definition = function.definition
    declared = _declared(cx, function, getattr(definition.node, "returns", None))
    if declared and definition.is_generator:
        declared = declared.part(0, 0)
    return _restricted(cx, value, declared, f"the result of `{definition.name}`")


def restrict_variable(cx: Context, name: str, value: Any) -> Any:
    """An assigned value, restricted by the variable's annotation anywhere in the function."""
    if type(value) not in _HOLDERS or _is_ours(function := cx.frame.function):
        return value
    if (definition := function.definition) not in _variables:
        _variables[definition] = {
            node.target.id: node.annotation
            for node in definition._own
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
        }
    declared = _declared(cx, function, _variables[definition].get(name))
    return _restricted(cx, value, declared, f"variable `{name}`", definition)


def restrict_fields(cx: Context, cls: type, fields: dict[str, Any]) -> dict[str, Any]:
    """Values that are being stored in an object, restricted by the annotations of its fields."""
    if is_trusted(cls.__module__) or _HOLDERS.isdisjoint(map(type, fields.values())):
        return fields
    declared = dict(cx.guards.note(declared_fields, cls, ()))
    return {
        name: _restricted(cx, value, declared.get(name), f"field `{name}` of {cls.__name__}")
        for name, value in fields.items()
    }


def restrict_contents(cx: Context, slot: Slot, contents: Any) -> Any:
    """A list's or dict's new contents, restricted by the annotations it has passed through."""
    running = set()
    for frame in cx.frame.stack():
        running.add(frame.function.definition)
        _annotate_merged(cx, frame)
    for (subject, scope), declared in list(cx.annotated.get(slot, {}).items()):
        if scope is None or scope in running:
            contents = _restricted(cx, contents, declared, subject, scope, (slot,))
    return contents


def _annotate_merged(cx: Context, frame: Frame) -> None:
    """Apply annotations to lists that a join has put in annotated variables, with no assignment."""
    definition = frame.function.definition
    for name, annotation in _variables.get(definition, {}).items():
        value = getattr(frame.variables.get(name), "value", None)
        if isinstance(value, Mutable) and value.contents not in cx.annotated:
            declared = _declared(cx, frame.function, annotation)
            _restricted(cx, value, declared, f"variable `{name}`", definition)


def _is_ours(function: Closure) -> bool:
    return is_trusted(function.namespace.get("__name__"))


def _declared(cx: Context, function: Closure, annotation: ast.expr | None) -> Declared | None:
    if annotation is None:
        return None
    cells = tuple(pair for pair in function.cells.items() if isinstance(pair[1], CellType))
    declared: Declared | None = cx.guards.note(declaration, annotation, function.namespace, cells)
    return declared


@reader
def declaration(
    annotation: ast.expr | str, namespace: dict[str, Any], cells: Sequence[tuple[str, CellType]]
) -> Declared | None:
    captured = {
        name: value for name, cell in cells if (value := cell_contents(cell)) is not MISSING
    }
    return declared_by(annotation, namespace | captured if captured else namespace)


def _restricted(
    cx: Context,
    value: Any,
    declared: Declared | None,
    subject: str,
    scope: Definition | None = None,
    within: tuple[Slot, ...] = (),
) -> Any:
    """`value` with its arrays restricted to `declared`; `value` itself if they already comply.

    Arrays added later are restricted too: while the function `scope` runs, or always if `None`.
    """
    if declared is None:
        return value

    def parts(items: Any) -> Any:
        named = items if isinstance(items, dict) else dict(enumerate(items))
        new = {
            label: _restricted(cx, item, declared.part(label, position), subject, scope, within)
            for position, (label, item) in enumerate(named.items())
        }
        if all(new[label] is item for label, item in named.items()):
            return items
        return new if isinstance(items, dict) else tuple(new.values())

    match value:
        case Array():
            return _restricted_array(cx, value, declared, subject)
        case tuple() if type(value) is tuple:
            return parts(value)
        case Record(cls, fields):
            return value if (new := parts(fields)) is fields else Record(cls, new)
        case Fields(items):
            return value if (new := parts(items)) is items else Fields(new)
        case Union(tag, options):
            new = tuple(
                _restricted(cx, option, declared, subject, scope, within) for option in options
            )
            return (
                value if all(a is b for a, b in zip(new, options, strict=True)) else Union(tag, new)
            )
        case Mutable(cls, slot) if slot not in within:
            cx.annotated.setdefault(slot, {})[subject, scope] = declared
            new = _restricted(cx, slot.value, declared, subject, scope, (*within, slot))
            if new is slot.value:
                return value
            # Restrict in place: its aliases must still see changes to it.
            if slot not in cx.copies:
                cx.write(slot, new)
                return value
            cx.copies[copy := Slot(new, slot.created)] = cx.copies[slot]
            return Mutable(cls, copy)
    return value


def _restricted_array(cx: Context, array: Array, declared: Declared, subject: str) -> Array:
    source = array.provenance
    if source.restricted_by or not declared.accesses.isdisjoint(("mut", source.access)):
        return array
    if "read" in declared.accesses:
        # A Disjoint must still be opened, or a thread could read what another writes.
        access: Access = "disjoint" if source.access == "disjoint" else "read"
        return replace(array, provenance=source._replace(access=access, restricted_by=subject))
    is_own = array.pointer.type == ir.LOCAL or source.name in cx.opened
    if source.access == "mut" and not is_own:
        raise cx.error(
            f"{subject} is annotated `ox.Disjoint`, but `{source.name}` is not one,"
            " so other threads may reach its elements",
            "annotate the kernel's parameter as `ox.Disjoint` too, or this as `ox.Mut`",
        )
    return array
