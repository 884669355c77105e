"""The arithmetic operators on real numbers, by the names that `operator` gives them."""

import operator
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.numbers import algorithms
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.numbers.implicit_f64 import mark, note_promotion
from oxide.codegen.frontend.numbers.kinds import BOOL, FLOAT, INT, Kind, number_kind
from oxide.codegen.frontend.numbers.promotion import promote
from oxide.codegen.frontend.values import Scalar

SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"pow": "**", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"},
    **{"matmul": "@", "neg": "-", "pos": "+", "invert": "~", "abs": "abs()"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_OPCODES = {"truediv": "div", "lshift": "shl", "rshift": "shr"}
_BITWISE = ("and", "or", "xor")
_IDENTITIES = {
    "add": 0,
    "sub": 0,
    "or": 0,
    "xor": 0,
    "lshift": 0,
    "rshift": 0,
    "mul": 1,
    "floordiv": 1,
}
_NEVER_FAILING = {name: getattr(operator, f"__{name}__") for name in ("add", "sub", *_BITWISE)}
_MAX_CONSTANT_BITS = 1 << 16


def binary(cx: Context, name: str, a: Any, b: Any) -> Any:
    """`a + b`, and so on, folded if both are constants."""
    if type(a) is int and type(b) is int and (fold := _NEVER_FAILING.get(name)):
        return fold(a, b)
    kind = _result_kind(cx, name, a, b)
    if not kind.type.is_float:
        return _integer(cx, name, convert(cx, a, kind), convert(cx, b, kind), kind)
    note_promotion(cx, kind, (a, b))
    if name in ("truediv", "pow") and kind.weak and FLOAT not in (number_kind(a), number_kind(b)):
        divisor = b if name == "truediv" else a
        check(cx, compare(cx, "ne", divisor, 0), ZeroDivisionError, "division by zero")
        if name == "truediv" and isinstance(a, int) and isinstance(b, int):
            return a / b
    # As in NumPy, a narrow float computes in f32 and rounds after each operation.
    working = Kind(ir.F32) if kind.type.is_narrow_float else kind
    a, b = (convert(cx, convert(cx, number, kind), working) for number in (a, b))
    return convert(cx, _float(cx, name, a, b, working), kind)


def _result_kind(cx: Context, name: str, a: Any, b: Any) -> Kind:
    left, right, symbol = number_kind(a), number_kind(b), SYMBOLS[name]
    kind = promote(left, right)
    if kind is None:
        raise cx.error(
            f"`{left} {symbol} {right}` would be a float in NumPy, and lose digits",
            "cast one side: `ox.i64(...)` or `ox.u64(...)`",
        )
    if name == "matmul" or (kind.type.is_float and name in (*_BITWISE, "lshift", "rshift")):
        raise cx.python_error(TypeError, f"`{symbol}` is not defined for {left} and {right}")
    if kind.type is ir.BOOL and name not in _BITWISE:
        if not kind.weak and name in ("add", "sub"):
            raise cx.error(
                f"`{symbol}` on NumPy bools does not count: `True + True` is `True` there",
                "write `int(a) + int(b)` to count, or `a | b`",
            )
        kind = INT if kind.weak else kind if name == "mul" else Kind(ir.I8)
    if not kind.type.is_float and name == "truediv":
        return Kind(ir.F64, kind.weak)
    if kind == INT and name == "pow" and not isinstance(b, Scalar) and b < 0:
        return FLOAT
    return kind


def _emit(cx: Context, name: str, a: Any, b: Any, kind: Kind) -> Scalar:
    operands = [to_ir(cx, a, kind), to_ir(cx, b, kind)]
    result = cx.value(_OPCODES.get(name, name), operands, kind.type, **mark(cx, kind))
    return Scalar(result, kind.weak)


def _fold(name: str, a: Any, b: Any) -> Any:
    fold = getattr(operator, f"__{name}__")
    if type(a) is int and type(b) is int:
        return fold(a, b)
    with np.errstate(all="ignore"):
        return fold(a, b)


def _integer(cx: Context, name: str, a: Any, b: Any, kind: Kind) -> Any:
    if kind.type is ir.BOOL and name == "mul":
        name = "and"
    if name in ("floordiv", "mod"):
        check(cx, compare(cx, "ne", b, 0), ZeroDivisionError, "integer division or modulo by zero")
    elif name in ("lshift", "rshift") and kind.weak:
        check(cx, compare(cx, "ge", b, 0), ValueError, "negative shift count")
    elif name == "pow":
        check(cx, compare(cx, "ge", b, 0), ValueError, "an integer's power must not be negative")
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        if kind.weak:
            _refuse_huge(cx, name, a, b)
        return _fold(name, a, b)
    if name == "pow":
        return cx.call(algorithms.integer_power, a, b)
    if not isinstance(a, Scalar) and name in ("add", "mul", *_BITWISE):
        a, b = b, a
    if not isinstance(b, Scalar) and b == _IDENTITIES.get(name):
        return Scalar(a.value, a.weak)
    return _emit(cx, name, a, b, kind)


def _refuse_huge(cx: Context, name: str, a: int, b: int) -> None:
    size = a.bit_length()
    growth = {"pow": (size - 1) * b, "lshift": size and size + b, "mul": size + b.bit_length()}
    if growth.get(name, 0) > _MAX_CONSTANT_BITS:
        raise cx.error(f"this constant would have over {_MAX_CONSTANT_BITS} bits")


def _float(cx: Context, name: str, a: Any, b: Any, kind: Kind) -> Any:
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        strong = Kind(kind.type).python_type
        return kind.python_type(_fold(name, strong(a), strong(b)))
    if name in ("floordiv", "mod"):
        return cx.call(algorithms.float_divmod, a, b)[name == "mod"]
    if name != "pow":
        return _emit(cx, name, a, b, kind)
    if not isinstance(b, Scalar) and b == 2:
        return _emit(cx, "mul", a, a, kind)
    operands = [to_ir(cx, a, kind), to_ir(cx, b, kind)]
    result = cx.value("math", operands, kind.type, function="pow", **mark(cx, kind))
    return Scalar(result, kind.weak)


def unary(cx: Context, name: str, number: Any) -> Any:
    """`-x`, `+x`, `~x` or `abs(x)`."""
    kind = number_kind(number)
    if kind == BOOL:
        number, kind = convert(cx, number, INT), INT
    is_flag, is_float = kind.type is ir.BOOL, kind.type.is_float
    if (is_float and name == "invert") or (is_flag and name in ("neg", "pos")):
        raise cx.python_error(TypeError, f"unary `{SYMBOLS[name]}` is not defined for {kind}")
    if not isinstance(number, Scalar):
        with np.errstate(all="ignore"):
            return getattr(operator, name)(number)
    if name == "pos" or (name == "abs" and kind.type.bounds[0] == 0 and not is_float):
        return Scalar(number.value, number.weak)
    if name == "invert":
        return _emit(cx, "xor", number, convert(cx, -1, kind, "wrap"), kind)
    if not is_float:
        negated = _emit(cx, "sub", 0, number, kind)
        return negated if name == "neg" else _emit(cx, "max", number, negated, kind)
    working = Kind(ir.F32) if kind.type.is_narrow_float else kind
    operands = [to_ir(cx, number, working)]
    if name == "neg":
        result = cx.value("neg", operands, working.type, **mark(cx, working))
    else:
        result = cx.value("math", operands, working.type, function="abs", **mark(cx, working))
    return convert(cx, Scalar(result, kind.weak), kind)


def add(cx: Context, a: Any, b: Any) -> Any:
    return binary(cx, "add", a, b)


def multiply(cx: Context, a: Any, b: Any) -> Any:
    return binary(cx, "mul", a, b)
