"""Binds targets: assignment, unpacking, and `match`, where a mismatch jumps to the next case."""

import ast
from functools import partial
from typing import Any

from oxide.codegen.frontend import permissions
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, operators, sequences
from oxide.codegen.frontend.data.objects import set_attribute
from oxide.codegen.frontend.flow.join import Join, divert, joined
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.numbers.comparison import negate
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.syntax import expressions
from oxide.codegen.frontend.syntax.expressions import OPERATORS, condition
from oxide.codegen.frontend.values import Array, Fields, Mutable, Union


def assign(cx: Context, target: ast.expr, value: Any) -> None:
    if type(target) is ast.Name:  # A class pattern takes several times as long.
        name = target.id
        expressions.store_variable(cx, name, permissions.restrict_variable(cx, name, value))
        return
    match target:
        case ast.Attribute(holder, private):
            owner, name = cx.evaluate(holder), cx.frame.function.definition.mangle(private)
            if isinstance(owner, Mutable):
                value = permissions.restrict_fields(cx, owner.cls, {name: value})[name]
            set_attribute(cx, owner, name, value)
        case ast.Subscript(owner, key):
            operators.set_item(cx, cx.evaluate(owner), cx.evaluate(key), value)
        case ast.Tuple(targets) | ast.List(targets):
            for inner, item in zip(targets, _unpack(cx, targets, value), strict=True):
                assign(cx, inner.value if isinstance(inner, ast.Starred) else inner, item)


def _unpack(cx: Context, targets: list[ast.expr], value: Any) -> tuple[Any, ...]:
    if rows := sequences.Rows.of(cx, value):
        value = rows.unpacked() or value
    if isinstance(value, Union):
        return split_union(cx, value, lambda option: _unpack(cx, targets, option))  # type: ignore[no-any-return]
    star = next((at for at, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if star is None and isinstance(value, Array):
        items = arrays.unpack(cx, value, len(targets))
    else:
        items = sequences.collect(cx, value)
    shared = _distribute(cx, items, len(targets), star)
    if shared is None:
        expected = f"{len(targets)}" if star is None else f"at least {len(targets) - 1}"
        raise cx.python_error(ValueError, f"expected {expected} values to unpack, got {len(items)}")
    return shared


def _distribute(
    cx: Context, items: tuple[Any, ...], count: int, star: int | None
) -> tuple[Any, ...] | None:
    """Distribute `items` over `count` targets, a list for the starred one; `None` on a misfit."""
    if star is None:
        return items if len(items) == count else None
    end = len(items) - (count - star - 1)
    if end < star:
        return None
    return (*items[:star], cx.new_mutable(list, items[star:end]), *items[end:])


def augment(cx: Context, node: ast.AugAssign) -> None:
    apply = partial(operators.binary, cx, OPERATORS[type(node.op)], in_place=True)

    def updated(old: Any) -> Any:
        return apply(old, cx.evaluate(node.value))

    def update_item(owner: Any, key: Any) -> None:
        if isinstance(owner, Array) and (keys := operators.advanced_keys(cx, key)):
            operators.advanced_indexing().augment(cx, owner, keys, cx.evaluate(node.value), apply)
            return
        if isinstance(owner, Array):
            # Indexed once, so that it is checked once.
            part, is_element = arrays.view(cx, owner, key)
            owner, key = part, () if is_element else ...
        operators.set_item(cx, owner, key, updated(operators.get_item(cx, owner, key)))

    match node.target:
        case ast.Name(name):
            expressions.store_variable(cx, name, updated(expressions.load_variable(cx, name)))
        case ast.Attribute(value, private):
            owner, name = cx.evaluate(value), cx.frame.function.definition.mangle(private)
            set_attribute(cx, owner, name, updated(cx.attribute(owner, name)))
        case ast.Subscript(value, index):
            owner, key = cx.evaluate(value), cx.evaluate(index)
            if isinstance(owner, Union) and Array in map(type, owner.options):
                split_union(cx, owner, lambda option: update_item(option, key))
            else:
                update_item(owner, key)


_MATCH_THEMSELVES = (bool, int, float, str, bytes, tuple, list, dict)


def execute_match(cx: Context, node: ast.Match) -> None:
    def one_case(subject: Any, case: ast.match_case, done: Join, failed: Join) -> None:
        _match(cx, case.pattern, subject, failed)
        if case.guard is not None:
            _require(cx, condition(cx, case.guard), failed)
        cx.execute(case.body)
        done.jump()

    def cases(subject: Any, done: Join) -> None:
        for case in node.cases:
            joined(cx, partial(one_case, subject, case, done))

    # Matching each member of a union separately shows when the cases are exhaustive.
    split_union(cx, cx.evaluate(node.subject), lambda subject: joined(cx, partial(cases, subject)))


def _require(cx: Context, holds: Any, failed: Join) -> None:
    divert(cx, negate(cx, cx.truth(holds)), failed.jump)


def _match(cx: Context, pattern: ast.pattern, subject: Any, failed: Join) -> None:
    if isinstance(subject, Union) and not isinstance(pattern, ast.MatchAs):
        split_union(cx, subject, lambda option: _match(cx, pattern, option, failed))
        return
    match pattern:
        case ast.MatchValue(value):
            _require(cx, operators.binary(cx, "eq", subject, cx.evaluate(value)), failed)
        case ast.MatchSingleton(value):
            _require(cx, operators.identical(cx, subject, value), failed)
        case ast.MatchAs(inner, name):
            if inner is not None:
                _match(cx, inner, subject, failed)
            _capture(cx, name, subject)
        case ast.MatchStar(name):
            _capture(cx, name, subject)
        case ast.MatchOr(alternatives):
            _match_any(cx, alternatives, subject, failed)
        case ast.MatchSequence(patterns):
            _match_sequence(cx, patterns, subject, failed)
        case ast.MatchMapping():
            _match_mapping(cx, pattern, subject, failed)
        case ast.MatchClass():
            _match_class(cx, pattern, subject, failed)


def _capture(cx: Context, name: str | None, value: Any) -> None:
    if name is not None:
        expressions.store_variable(cx, name, value)


def _match_any(cx: Context, alternatives: list[ast.pattern], subject: Any, failed: Join) -> None:
    def one(pattern: ast.pattern, matched: Join, next_one: Join) -> None:
        _match(cx, pattern, subject, next_one)
        matched.jump()

    def all_of_them(matched: Join) -> None:
        for pattern in alternatives:
            joined(cx, partial(one, pattern, matched))
        failed.jump()

    joined(cx, all_of_them)


def _match_sequence(cx: Context, patterns: list[ast.pattern], subject: Any, failed: Join) -> None:
    if not issubclass(python_type(subject), tuple | list | range):
        failed.jump()
    star = next((at for at, inner in enumerate(patterns) if isinstance(inner, ast.MatchStar)), None)
    items = _distribute(cx, sequences.collect(cx, subject), len(patterns), star)
    if items is None:
        failed.jump()
    for inner, item in zip(patterns, items, strict=True):
        _match(cx, inner, item, failed)


def _match_mapping(cx: Context, pattern: ast.MatchMapping, subject: Any, failed: Join) -> None:
    items = sequences.entries(cx, subject)
    keys = [sequences.constant_dict_key(cx, cx.evaluate(key)) for key in pattern.keys]
    if items is None or not all(key in items for key in keys):
        failed.jump()
    for key, inner in zip(keys, pattern.patterns, strict=True):
        _match(cx, inner, items[key], failed)
    rest = {key: value for key, value in items.items() if key not in keys}
    _capture(cx, pattern.rest, cx.new_mutable(dict, Fields(rest)))


def _match_class(cx: Context, pattern: ast.MatchClass, subject: Any, failed: Join) -> None:
    cls = cx.evaluate(pattern.cls)
    _require(cx, cx.call(isinstance, subject, cls), failed)
    names = cx.call(getattr, cls, "__match_args__", (None,) * issubclass(cls, _MATCH_THEMSELVES))
    if len(pattern.patterns) > len(names):
        raise cx.python_error(
            TypeError, f"{cls.__name__}() accepts {len(names)} positional patterns"
        )
    named = [*zip(names, pattern.patterns, strict=False)]
    for name, inner in [*named, *zip(pattern.kwd_attrs, pattern.kwd_patterns, strict=True)]:
        if name is not None:
            _require(cx, cx.call(hasattr, subject, name), failed)
        _match(cx, inner, subject if name is None else cx.attribute(subject, name), failed)
