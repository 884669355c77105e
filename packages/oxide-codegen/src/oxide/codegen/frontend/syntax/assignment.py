"""Assigns to names, attributes, items and patterns of those."""

import ast
from typing import Any

from oxide.codegen.frontend import restriction, variables
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, operators, sequences, subscripts, views
from oxide.codegen.frontend.data.attributes import set_attribute
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.syntax.expressions import OPERATORS
from oxide.codegen.frontend.values import Array, Mutable, Union


def assign(cx: Context, target: ast.expr, value: Any) -> None:
    match target:
        case ast.Name(name):
            variables.store(cx, name, restriction.as_variable(cx, name, value))
        case ast.Attribute(holder, private):
            owner, name = cx.evaluate(holder), cx.frame.function.definition.mangle(private)
            if isinstance(owner, Mutable):
                value = restriction.as_fields(cx, owner.cls, {name: value})[name]
            set_attribute(cx, owner, name, value)
        case ast.Subscript(owner, key):
            subscripts.set_item(cx, cx.evaluate(owner), cx.evaluate(key), value)
        case ast.Tuple(targets) | ast.List(targets):
            for inner, item in zip(targets, _unpack(cx, targets, value), strict=True):
                assign(cx, inner.value if isinstance(inner, ast.Starred) else inner, item)


def _unpack(cx: Context, targets: list[ast.expr], value: Any) -> tuple[Any, ...]:
    if rows := sequences.Rows.of(cx, value):
        value = rows.unpacked() or value
    if isinstance(value, Union):
        return each(cx, value, lambda option: _unpack(cx, targets, option))  # type: ignore[no-any-return]
    star = next((at for at, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if star is None and isinstance(value, Array):
        items = arrays.unpack(cx, value, len(targets))
    else:
        items = sequences.collect(cx, value)
    shared = share_out(cx, items, len(targets), star)
    if shared is None:
        expected = f"{len(targets)}" if star is None else f"at least {len(targets) - 1}"
        raise cx.python_error(ValueError, f"expected {expected} values to unpack, got {len(items)}")
    return shared


def share_out(
    cx: Context, items: tuple[Any, ...], count: int, star: int | None
) -> tuple[Any, ...] | None:
    """One value for each of `count` targets, with a list for the one at `star`; else `None`."""
    if star is None:
        return items if len(items) == count else None
    end = len(items) - (count - star - 1)
    if end < star:
        return None
    return (*items[:star], cx.new_mutable(list, items[star:end]), *items[end:])


def augment(cx: Context, node: ast.AugAssign) -> None:
    def updated(old: Any) -> Any:
        return operators.binary(
            cx, OPERATORS[type(node.op)], old, cx.evaluate(node.value), in_place=True
        )

    match node.target:
        case ast.Name(name):
            variables.store(cx, name, updated(variables.load(cx, name)))
        case ast.Attribute(value, private):
            owner, name = cx.evaluate(value), cx.frame.function.definition.mangle(private)
            set_attribute(cx, owner, name, updated(cx.attribute(owner, name)))
        case ast.Subscript(value, index):
            owner, key = cx.evaluate(value), cx.evaluate(index)
            if isinstance(owner, Array):
                # Indexed once, so that it is checked once.
                part, is_element = views.view(cx, owner, key)
                owner, key = part, () if is_element else ...
            subscripts.set_item(cx, owner, key, updated(subscripts.get_item(cx, owner, key)))
