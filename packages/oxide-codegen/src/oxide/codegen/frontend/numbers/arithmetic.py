"""The arithmetic operators on real numbers, named as in the `operator` module."""

import math
import operator
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.kinds import BOOL, FLOAT, INT, UINT, Kind, number_kind
from oxide.codegen.frontend.numbers import algorithms
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.numbers.conversion import convert, to_ir, unbounded
from oxide.codegen.frontend.numbers.mixed import none_of
from oxide.codegen.frontend.numbers.promotion import mark, note_promotion, promote
from oxide.codegen.frontend.values import Case, Scalar, is_constant
from oxide.ir.dialects.core import MIRRORED

SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"pow": "**", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"},
    **{"matmul": "@", "neg": "-", "pos": "+", "invert": "~", "abs": "abs()"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_OPCODES = {"truediv": "div", "lshift": "shl", "rshift": "shr"}
_BITWISE = ("and", "or", "xor")
_MODULAR = ("add", "sub", "mul", "lshift", *_BITWISE)
"""The low bits of the result depend only on those of the operands."""
_DIVISIONS = ("floordiv", "mod")
_IDENTITIES = dict.fromkeys(("add", "sub", "or", "xor", "lshift", "rshift"), 0)
_IDENTITIES |= {"mul": 1, "floordiv": 1}
_NEVER_FAILING = {name: getattr(operator, f"__{name}__") for name in ("add", "sub", *_BITWISE)}
_MAX_CONSTANT_BITS = 1 << 16


def binary(cx: Context, name: str, a: Any, b: Any) -> Any:
    """`a + b`, and so on, folded if both are constants."""
    if type(a) is int and type(b) is int and (fold := _NEVER_FAILING.get(name)):
        return fold(a, b)
    kind = _result_kind(cx, name, a, b)
    if kind == INT and (result := _unsigned(cx, name, a, b)) is not None:
        return result
    if not kind.type.is_float:
        return _integer(cx, name, convert(cx, a, kind), convert(cx, b, kind), kind)
    note_promotion(cx, kind, (a, b))
    if name in ("truediv", "pow") and kind.weak and FLOAT not in (number_kind(a), number_kind(b)):
        divisor = b if name == "truediv" else a
        check(cx, compare(cx, "ne", divisor, 0), ZeroDivisionError, "division by zero")
        if name == "truediv" and isinstance(a, int) and isinstance(b, int):
            return a / b
        if name == "truediv" and all(map(_fits_64_bits, (a, b))):
            return cx.call(algorithms.true_divide, a, b)
    elif name == "pow" and kind.weak:
        _refuse_complex_power(cx, a, b)
    # As in NumPy, a narrow float computes in f32 and rounds after each operation.
    working = Kind(ir.F32) if kind.type.is_narrow_float else kind
    a, b = (convert(cx, convert(cx, number, kind), working) for number in (a, b))
    return convert(cx, _float(cx, name, a, b, working), kind)


def common_kind(name: str, left: Kind, right: Kind) -> Kind | None:
    """The kind that an operator converts both operands to, if it does so for any values."""
    kind = promote(left, right)
    if name in MIRRORED and not (kind and kind.type.is_float):
        return None
    if kind is None or kind.weak:
        return INT if kind in (INT, UINT) and name in ("add", "sub", "mul") else None
    return Kind(ir.F64) if name == "truediv" and not kind.type.is_float else kind


def _fits_64_bits(integer: Any) -> bool:
    return isinstance(integer, Scalar) or ir.I64.holds(int(integer)) or ir.U64.holds(int(integer))


def _refuse_complex_power(cx: Context, base: Any, exponent: Any) -> None:
    """Raise where a Python float's power would be complex. NumPy's give NaN, and need no check."""
    if number_kind(exponent) != FLOAT or (not isinstance(base, Scalar) and not base < 0):
        return
    if isinstance(exponent, Scalar) or (math.isfinite(exponent) and exponent % 1):
        message = "a negative number to a fractional power is complex: write `complex(x) ** y`"
        is_real = cx.call(algorithms.has_real_power, convert(cx, base, FLOAT), exponent)
        check(cx, is_real, ValueError, message, deferrable=True)


def _unsigned(cx: Context, name: str, a: Any, b: Any) -> Any:
    """An operator with an `int` operand of 2**63 or more, computed exactly in u64; `None` if there
    is no such operand, or the operator cannot be."""

    def is_unsigned(number: Any, least: int = 0) -> bool:
        if isinstance(number, Scalar):
            return number_kind(number) == UINT or (number_kind(number) == BOOL and not least)
        return bool(least <= number < 2**64)

    if name == "mod" and not isinstance(b, Scalar) and b == 2**64:
        name, b = "and", b - 1
    if is_constant((a, b)) or not (is_unsigned(a, 2**63) or is_unsigned(b, 2**63)):
        return None
    if name in _DIVISIONS and is_unsigned(a) and number_kind(b) == INT:
        if isinstance(b, Scalar):
            return cx.call(algorithms.unsigned_divmod, a, b)[name == "mod"]
    elif name == "rshift" and is_unsigned(a):
        check(cx, compare(cx, "ge", b, 0), ValueError, "negative shift count")
        b = convert(cx, b, UINT, "wrap")
    elif name in ("or", "xor") and not (is_unsigned(a) and is_unsigned(b)):
        other = b if is_unsigned(a) else a
        return (
            _unsigned_unless_negative(cx, name, a, b, other) if isinstance(other, Scalar) else None
        )
    stays_unsigned = name in ("or", "xor", "rshift", "floordiv", "mod")
    if name != "and" and not (stays_unsigned and is_unsigned(a) and is_unsigned(b)):
        return None
    if name == "and" and any(type(mask) is int and 0 <= mask < 2**63 for mask in (a, b)):
        return None  # A signed `and` gives the same, and an ordinary `int`.
    a, b = (convert(cx, number, Kind(ir.U64), "wrap") for number in (a, b))
    return convert(cx, _integer(cx, name, a, b, Kind(ir.U64)), UINT)


def _unsigned_unless_negative(cx: Context, name: str, a: Any, b: Any, signed: Scalar) -> Scalar:
    """`a ^ b` or `a | b`, where one may be 2**63 or more, and the other is `signed`."""
    result = _emit(cx, name, convert(cx, a, INT), convert(cx, b, INT), INT)
    is_unsigned = cx.value("is_nonnegative", [signed.value], ir.BOOL)
    bits = Scalar(to_ir(cx, result, Kind(ir.U64), "wrap"), weak=True)
    cases = Case(is_unsigned, bits), Case(none_of(cx, [is_unsigned]), result)
    return Scalar(result.value, weak=True, cases=cases)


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
    kind = INT if kind == UINT else kind
    if kind == INT and name == "pow" and not isinstance(b, Scalar) and b < 0:
        return FLOAT
    return kind


def _emit(cx: Context, name: str, a: Any, b: Any, kind: Kind) -> Scalar:
    is_modular = kind == INT and name in _MODULAR
    if kind == INT and name == "mod" and not isinstance(b, Scalar) and b == 2**63:
        return _emit(cx, "and", a, b - 1, kind)
    operands = [to_ir(cx, number, kind, "wrap" if is_modular else "python") for number in (a, b)]
    facts = mark(cx, kind) | unbounded(cx, is_modular or (kind == INT and name in _DIVISIONS))
    result = cx.value(_OPCODES.get(name, name), operands, kind.type, **facts)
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
    if name in _DIVISIONS:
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
    if name in _DIVISIONS:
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
    if kind == BOOL or (kind == UINT and name in ("neg", "invert")):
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
