"""Evaluates expressions, and variables by Python's scoping rules. Host variables get guards."""

import ast
import builtins
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

from oxide.codegen.frontend import calls
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import operators, sequences, text
from oxide.codegen.frontend.faults import fail, literal
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.unions import without
from oxide.codegen.frontend.guards import MISSING, cell_contents, is_trusted
from oxide.codegen.frontend.inlining import inline_generator
from oxide.codegen.frontend.numbers.comparison import negate
from oxide.codegen.frontend.source.definition import Comprehension, FunctionNode
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.suggestions import suggest
from oxide.codegen.frontend.values import (
    UNBOUND,
    Closure,
    Conflict,
    Fields,
    Generator,
    Slot,
    Union,
    is_constant,
)

MAY_FAIL = frozenset({Conflict, Union, type(UNBOUND)})
"""The values whose load needs a check, since the variable may be unbound or conflicted."""


def place_of(cx: Context, name: str) -> Slot | CellType | None:
    """Where a local or captured variable is kept; `None` for a global."""
    return cx.frame.variables.get(name) or cx.frame.function.cells.get(name)


def load_variable(cx: Context, name: str) -> Any:
    place = place_of(cx, name)
    if isinstance(place, Slot):
        return _load_slot(cx, place, name)
    namespace = cx.frame.function.namespace
    trusted = is_trusted(namespace.get("__name__"))
    if place is not None:
        value = cell_contents(place) if trusted else cx.guards.read(cell_contents, place)
    else:
        name = cx.frame.function.definition.mangle(name)
        if trusted and (value := cx.library_names.get((id(namespace), name))) is not None:
            return value
        value = cx.guards.item(namespace, name, as_note=trusted)
        if value is MISSING:
            value = cx.guards.item(vars(builtins), name, as_note=trusted)
    if value is MISSING:
        known = [*cx.frame.variables, *namespace, *dir(builtins)]
        raise cx.error(f"name `{name}` is not defined", suggest(name, known))
    if trusted and place is None:
        cx.guards.trust(value)
        return cx.library_names.setdefault((id(namespace), name), cx.lift(value, name))
    return cx.lift(value, name)


def _load_slot(cx: Context, slot: Slot, name: str) -> Any:
    if type(slot.value) not in MAY_FAIL:
        return slot.value
    value, problem = cx.read(slot, f"`{name}`"), f"`{name}` is read before it is assigned"
    if not isinstance(value, Union):
        fail(cx, UnboundLocalError, literal(problem))
    return without(cx, value, UNBOUND, UnboundLocalError, problem)


def store_variable(cx: Context, name: str, value: Any) -> None:
    place = place_of(cx, name)
    if not isinstance(place, Slot):
        raise cx.error(
            f"a kernel cannot assign `{name}`, which lives on the host",
            "write results to an array argument",
        )
    cx.mutate(place, value)


OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul"},
    **{ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def condition(cx: Context, node: ast.expr) -> Any:
    """Evaluate `node` for its truth only, so operands of `and` and `or` need no common type."""
    if not isinstance(node, ast.BoolOp):
        return cx.truth(cx.evaluate(node))
    return _short_circuit(cx, node.op, node.values, lambda operand: condition(cx, operand))


def _short_circuit(
    cx: Context, op: ast.boolop, operands: Sequence[ast.expr], evaluate: Callable[[ast.expr], Any]
) -> Any:
    first = evaluate(operands[0])
    if len(operands) == 1:
        return first
    holds = cx.truth(first)
    decides = holds if isinstance(op, ast.Or) else negate(cx, holds)
    decided = isinstance(op, ast.Or) if holds is first else first
    return branch(
        cx, decides, lambda: decided, lambda: _short_circuit(cx, op, operands[1:], evaluate)
    )


def _comparison(cx: Context, left: Any, ops: Sequence[ast.cmpop], rest: Sequence[ast.expr]) -> Any:
    op, right = ops[0], cx.evaluate(rest[0])
    if isinstance(op, ast.Is | ast.IsNot):
        result = operators.identical(cx, left, right)
    elif isinstance(op, ast.In | ast.NotIn):
        result = operators.contains(cx, right, left)
    else:
        result = operators.binary(cx, OPERATORS[type(op)], left, right)
    if isinstance(op, ast.IsNot | ast.NotIn):
        result = negate(cx, result)
    if len(ops) == 1:
        return result
    return branch(
        cx, cx.truth(result), lambda: _comparison(cx, right, ops[1:], rest[1:]), lambda: result
    )


def _unary(cx: Context, node: ast.UnaryOp) -> Any:
    if isinstance(node.op, ast.Not):
        return negate(cx, condition(cx, node.operand))
    return operators.unary(cx, OPERATORS[type(node.op)], cx.evaluate(node.operand))


def _conditional(cx: Context, node: ast.IfExp) -> Any:
    holds = condition(cx, node.test)
    return branch(cx, holds, lambda: cx.evaluate(node.body), lambda: cx.evaluate(node.orelse))


def _spread(cx: Context, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += sequences.collect(cx, cx.evaluate(node.value))
        else:
            items.append(cx.evaluate(node))
    return tuple(items)


def _spread_items(cx: Context, node: ast.expr) -> dict[Any, Any]:
    mapping = cx.evaluate(node)
    items = sequences.entries(cx, mapping)
    if items is None:
        raise cx.python_error(TypeError, f"`**` needs a dict, not {describe(mapping)}")
    return items


def _dict(cx: Context, node: ast.Dict) -> Any:
    items: dict[Any, Any] = {}
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            items |= _spread_items(cx, value)
        else:
            name = sequences.constant_dict_key(cx, cx.evaluate(key))
            items[name] = cx.evaluate(value)
    return cx.new_mutable(dict, Fields(items))


def _set(cx: Context, node: ast.Set) -> Any:
    items = _spread(cx, node.elts)
    if not is_constant(items):
        raise cx.error("a set can hold only constants", "use a tuple")
    return frozenset(items)


def _call(cx: Context, node: ast.Call) -> Any:
    function, args = cx.evaluate(node.func), _spread(cx, node.args)
    kwargs: dict[str, Any] = {}
    for keyword in node.keywords:
        given = (
            {keyword.arg: cx.evaluate(keyword.value)}
            if keyword.arg
            else _spread_items(cx, keyword.value)
        )
        for name in given:
            if name in kwargs or not isinstance(name, str):
                raise cx.python_error(TypeError, f"the keyword {name!r} is repeated, or no string")
        kwargs |= given
    return calls.call(cx, function, args, kwargs)


def _slice(cx: Context, node: ast.Slice) -> Any:
    bounds = tuple(part and cx.evaluate(part) for part in (node.lower, node.upper, node.step))
    return sequences.bounded(slice, *bounds)


def make_closure(cx: Context, node: FunctionNode | Comprehension) -> Closure:
    """The closure that `node` defines, sharing its free variables' slots with this frame."""
    outer = cx.frame.function
    definition = outer.definition.nested(node)
    places = {name: place_of(cx, name) for name in definition.free}
    spec = definition.arguments
    names = definition.positional[len(definition.positional) - len(spec.defaults) :]
    given = zip(
        [*names, *definition.keyword_only], [*spec.defaults, *spec.kw_defaults], strict=True
    )
    defaults = {name: cx.evaluate(default) for name, default in given if default}
    cells = {name: place for name, place in places.items() if place is not None}
    return Closure(definition, outer.namespace, cells, defaults)


def _comprehension(cx: Context, node: Comprehension) -> Any:
    generator = cx.call(make_closure(cx, node), cx.evaluate(node.generators[0].iter))
    if isinstance(node, ast.GeneratorExp):
        return generator
    if isinstance(node, ast.SetComp):
        return cx.call_on_host(frozenset, sequences.collect(cx, generator))
    return cx.call(list if isinstance(node, ast.ListComp) else dict, generator)


def _walrus(cx: Context, node: ast.NamedExpr) -> Any:
    value = cx.evaluate(node.value)
    store_variable(cx, node.target.id, value)
    return value


def _yield(cx: Context, node: ast.Yield | ast.YieldFrom) -> Any:
    value, frame = node.value and cx.evaluate(node.value), cx.frame
    if frame.consumer is None:
        raise cx.error("a kernel cannot yield", "write results to an array argument")
    if isinstance(node, ast.Yield):
        frame.consumer(value)
    elif isinstance(value, Generator):
        return inline_generator(cx, value, frame.consumer, frame.unrolled)
    else:
        cx.iterate(value, frame.consumer, unroll=frame.unrolled)
    return None


def _formatted(cx: Context, node: ast.FormattedValue) -> Any:
    value, conversion = cx.evaluate(node.value), chr(node.conversion) if node.conversion > 0 else ""
    return text.formatted(
        cx, value, conversion, cx.evaluate(node.format_spec) if node.format_spec else ""
    )


EXPRESSIONS: dict[type[ast.AST], Callable[[Context, Any], Any]] = {
    ast.Name: lambda cx, node: load_variable(cx, node.id),
    ast.Attribute: lambda cx, node: cx.attribute(
        cx.evaluate(node.value), cx.frame.function.definition.mangle(node.attr)
    ),
    ast.Subscript: lambda cx, node: operators.get_item(
        cx, cx.evaluate(node.value), cx.evaluate(node.slice)
    ),
    ast.BinOp: lambda cx, node: operators.binary(
        cx, OPERATORS[type(node.op)], cx.evaluate(node.left), cx.evaluate(node.right)
    ),
    ast.BoolOp: lambda cx, node: _short_circuit(cx, node.op, node.values, cx.evaluate),
    ast.Compare: lambda cx, node: _comparison(
        cx, cx.evaluate(node.left), node.ops, node.comparators
    ),
    ast.Tuple: lambda cx, node: _spread(cx, node.elts),
    ast.List: lambda cx, node: cx.new_mutable(list, _spread(cx, node.elts)),
    ast.JoinedStr: lambda cx, node: text.concatenate(
        cx, [cx.evaluate(value) for value in node.values]
    ),
    ast.UnaryOp: _unary,
    ast.IfExp: _conditional,
    ast.Dict: _dict,
    ast.Set: _set,
    ast.Call: _call,
    ast.Slice: _slice,
    ast.Lambda: make_closure,
    ast.NamedExpr: _walrus,
    ast.FormattedValue: _formatted,
    **dict.fromkeys((ast.Yield, ast.YieldFrom), _yield),
    **dict.fromkeys((ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp), _comprehension),
}
