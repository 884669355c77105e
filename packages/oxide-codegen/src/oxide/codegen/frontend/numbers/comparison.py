"""Comparisons of numbers, boolean logic, `select`, `min` and `max`."""

import operator
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.kinds import (
    BOOL,
    FLOAT,
    INT,
    UINT,
    Kind,
    is_python_constant,
    number_kind,
)
from oxide.codegen.frontend.numbers import mixed
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.numbers.promotion import mark, note_promotion, promote
from oxide.codegen.frontend.values import Case, Scalar
from oxide.ir.dialects.core import MIRRORED


def compare(cx: Context, predicate: str, a: Any, b: Any) -> Any:
    """`a < b` and the like. Integers of any two types compare exactly."""
    if type(a) is int and type(b) is int:
        return getattr(operator, predicate)(a, b)
    if mixed.is_mixed(a) or mixed.is_mixed(b):
        return _compare_mixed(cx, predicate, a, b)
    kinds = number_kind(a), number_kind(b)
    weak = kinds[0].weak and kinds[1].weak
    if any(kind.type.is_float for kind in kinds):
        result = _compare_floats(cx, predicate, a, b, weak)
    else:
        result = _compare_integers(cx, predicate, a, b)
    if isinstance(result, ir.Value):
        return Scalar(result, weak)
    return bool(result) if weak else np.bool_(result)


def needs_each_type(a: Any, b: Any) -> bool:
    """Whether `compare` needs mixed operands split by case; not integers that one type holds."""
    for number in (a, b):
        types = {number_kind(case.number).type for case in mixed.cases_of(number)}
        if number_kind(number).type.is_float or (ir.U64 in types and len(types) > 1):
            return True
        constants = (n for _, n in mixed.cases_of(number) if not isinstance(n, Scalar))
        if not all(number_kind(number).type.holds(int(n)) for n in constants):
            return True
    return False


def _compare_mixed(cx: Context, predicate: str, a: Any, b: Any) -> Any:
    """The result is a Python bool on paths where both numbers are Python's, else NumPy's."""
    result = compare(cx, predicate, mixed.in_one_type(cx, a), mixed.in_one_type(cx, b))
    weak = [[case for case in mixed.cases_of(n) if number_kind(case.number).weak] for n in (a, b)]
    if not all(weak):
        return convert(cx, result, Kind(ir.BOOL))
    value = to_ir(cx, result, BOOL)
    is_weak = mixed.all_of(cx, [mixed.any_of(cx, [c.condition for c in cases]) for cases in weak])
    cases = Case(is_weak, Scalar(value, True)), Case(mixed.none_of(cx, [is_weak]), Scalar(value))
    return Scalar(value, cases=cases)


def _emit(cx: Context, predicate: str, a: Any, b: Any, kind: Kind) -> ir.Value:
    operands = [to_ir(cx, number, kind, "wrap") for number in (a, b)]
    return cx.value("compare", operands, ir.BOOL, predicate=predicate, **mark(cx, kind))


def _compare_integers(cx: Context, predicate: str, a: Any, b: Any) -> Any:
    holds = getattr(operator, predicate)
    if not isinstance(a, Scalar):
        if not isinstance(b, Scalar):
            return holds(int(a), int(b))
        return _compare_integers(cx, MIRRORED[predicate], b, a)
    if not isinstance(b, Scalar):
        if a.type.holds(int(b)):
            return _emit(cx, predicate, a, b, Kind(a.type))
        if number_kind(a) == INT:
            # The outcome is known only if `a` has not overflowed, which a comparison checks.
            return _emit(cx, "eq" if holds(0, int(b)) else "ne", a, a, INT)
        return holds(0, int(b))
    common = promote(Kind(a.type), Kind(b.type))
    if common is not None:
        return _emit(cx, predicate, a, b, common)
    if b.type is not ir.U64:
        return _compare_integers(cx, MIRRORED[predicate], b, a)
    negative = _emit(cx, "lt", a, 0, Kind(a.type))
    as_unsigned = _emit(cx, predicate, a, b, Kind(ir.U64))
    return cx.value("select", [negative, ir.Constant(ir.BOOL, holds(-1, 0)), as_unsigned], ir.BOOL)


def _compare_floats(cx: Context, predicate: str, a: Any, b: Any, weak: bool) -> Any:
    holds = getattr(operator, predicate)
    if is_python_constant(a) and is_python_constant(b):
        return holds(a, b)
    if weak and number_kind(b) in (INT, UINT):
        return _compare_floats(cx, MIRRORED[predicate], b, a, weak)
    if weak and number_kind(a) in (INT, UINT) and (isinstance(a, Scalar) or abs(a) > 2**53):
        return _compare_int_with_float(cx, predicate, a, b)
    kind = promote(number_kind(a), number_kind(b))
    assert kind is not None
    note_promotion(cx, kind, (a, b))
    a, b = convert(cx, a, kind), convert(cx, b, kind)
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        return holds(float(a), float(b))
    return _emit(cx, predicate, a, b, Kind(ir.F32) if kind.type.is_narrow_float else kind)


def _compare_int_with_float(cx: Context, predicate: str, integer: Any, real: Any) -> ir.Value:
    """Python compares these exactly. Rounding the `int` decides all but a tie."""
    if not isinstance(integer, Scalar):
        # The nearest double decides, unless `real` is that.
        nearest = convert(cx, integer, FLOAT)
        tie = ir.Constant(ir.BOOL, getattr(operator, predicate)(integer, nearest))
        tests = [_emit(cx, name, nearest, real, FLOAT) for name in ("eq", predicate)]
        return cx.value("select", [tests[0], tie, tests[1]], ir.BOOL)
    kind = number_kind(integer)
    rounded = _emit(cx, predicate, integer, real, FLOAT)
    if not isinstance(real, Scalar) and not abs(real) >= 2**53:
        return rounded
    too_large = ir.Constant(ir.BOOL, getattr(operator, predicate)(0, 1))
    in_range = _emit(cx, "lt", real, kind.type.bounds[1] + 1, FLOAT)
    as_integers = _emit(cx, predicate, integer, real, Kind(kind.type))
    exact = cx.value("select", [in_range, as_integers, too_large], ir.BOOL)
    return cx.value("select", [_emit(cx, "eq", integer, real, FLOAT), exact, rounded], ir.BOOL)


def negate(cx: Context, condition: Any) -> Any:
    """`not condition`, of a bool."""
    if not isinstance(condition, Scalar):
        return not condition
    return Scalar(cx.value("xor", [condition.value, ir.Constant(ir.BOOL, 1)], ir.BOOL), weak=True)


def both(cx: Context, a: Any, b: Any) -> Any:
    """`a & b`, of two bools."""
    if not isinstance(a, Scalar) or not isinstance(b, Scalar):
        known, other = (b, a) if isinstance(a, Scalar) else (a, b)
        return convert(cx, other, BOOL) if known else False
    return Scalar(cx.value("and", [a.value, b.value], ir.BOOL), weak=True)


def select(cx: Context, condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two numbers, without a branch."""
    if not isinstance(condition, Scalar):
        return if_true if condition else if_false
    layout = _layout(cx, if_true, if_false)
    pairs = zip(layout.flatten(cx, if_true), layout.flatten(cx, if_false), strict=True)
    return layout.assemble(_choose(cx, condition, *pair) for pair in pairs)


def _layout(cx: Context, a: Any, b: Any) -> mixed.Layout:
    layout = mixed.Layout.of([a, b])
    if layout is None:
        raise cx.error("a constant here is too large for a float")
    return layout


def _choose(cx: Context, condition: Scalar, a: ir.Value, b: ir.Value) -> ir.Value:
    if a is mixed.TRUE and b is mixed.FALSE:
        return condition.value
    return cx.value("select", [condition.value, a, b], a.type)


def extreme(cx: Context, which: str, a: Any, b: Any) -> Any:
    """Python's `min(a, b)` or `max(a, b)`: `a`, unless `b` is strictly beyond it."""

    def takes_second() -> Any:
        return cx.truth(cx.call(operator.lt if which == "min" else operator.gt, b, a))

    if needs_each_type(a, b) or not (isinstance(a, Scalar) or isinstance(b, Scalar)):
        return select(cx, takes_second(), b, a)
    layout = _layout(cx, a, b)
    if not layout.kind.type.is_integer or ir.U64 in layout.types:
        return select(cx, takes_second(), b, a)
    # Emit `min` or `max` and not a `select`, so that range analysis knows the result's bounds.
    (first, *rest), (second, *others) = layout.flatten(cx, a), layout.flatten(cx, b)
    values = [cx.value(which, [first, second], first.type)]
    if layout.options:
        predicate = "lt" if which == "min" else "gt"
        beyond = Scalar(cx.value("compare", [second, first], ir.BOOL, predicate=predicate))
        values += [_choose(cx, beyond, *pair) for pair in zip(others, rest, strict=True)]
    return layout.assemble(iter(values))
