"""Comparisons of numbers, and the bools that come of them."""

import operator
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.numbers.implicit_f64 import mark, note_promotion
from oxide.codegen.frontend.numbers.kinds import (
    BOOL,
    FLOAT,
    INT,
    Kind,
    is_python_constant,
    number_kind,
)
from oxide.codegen.frontend.numbers.promotion import meet, promote
from oxide.codegen.frontend.values import Scalar

MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def compare(cx: Context, predicate: str, a: Any, b: Any) -> Any:
    """`a < b` and the like. Integers of any two types compare exactly."""
    if type(a) is int and type(b) is int:
        return getattr(operator, predicate)(a, b)
    kinds = number_kind(a), number_kind(b)
    weak = kinds[0].weak and kinds[1].weak
    if any(kind.type.is_float for kind in kinds):
        result = _compare_floats(cx, predicate, a, b, weak)
    else:
        result = _compare_integers(cx, predicate, a, b)
    if isinstance(result, ir.Value):
        return Scalar(result, weak)
    return bool(result) if weak else np.bool_(result)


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
        if not a.type.holds(int(b)):
            return holds(0, int(b))
        return _emit(cx, predicate, a, b, Kind(a.type))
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
    if weak and number_kind(b) == INT:
        return _compare_floats(cx, MIRRORED[predicate], b, a, weak)
    if weak and number_kind(a) == INT and (isinstance(a, Scalar) or abs(a) > 2**53):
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
    rounded = _emit(cx, predicate, integer, real, FLOAT)
    if not isinstance(real, Scalar) and not abs(real) >= 2**53:
        return rounded
    too_large = ir.Constant(ir.BOOL, getattr(operator, predicate)(0, 1))
    in_range = _emit(cx, "lt", real, 2.0**63, FLOAT)
    exact = cx.value(
        "select", [in_range, _emit(cx, predicate, integer, real, INT), too_large], ir.BOOL
    )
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
    kind = meet([if_true, if_false])
    if kind is None:
        kinds = f"{number_kind(if_true)} and {number_kind(if_false)}"
        raise cx.error(f"no integer type holds both {kinds}", "cast one to the other's type")
    operands = [condition.value, to_ir(cx, if_true, kind), to_ir(cx, if_false, kind)]
    return Scalar(cx.value("select", operands, kind.type), kind.weak)


def extreme(cx: Context, which: str, a: Any, b: Any) -> Any:
    """Python's `min(a, b)` or `max(a, b)`: `a`, unless `b` is strictly beyond it."""
    kind = meet([a, b]) if isinstance(a, Scalar) or isinstance(b, Scalar) else None
    if kind is not None and kind.type.is_integer and kind.type is not ir.U64:
        return Scalar(
            cx.value(which, [to_ir(cx, a, kind), to_ir(cx, b, kind)], kind.type), kind.weak
        )
    return select(cx, compare(cx, "lt" if which == "min" else "gt", b, a), b, a)
