"""Converts numbers between types, with the range checks that Python and NumPy make."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.faults import check, fail
from oxide.codegen.frontend.kinds import (
    INT,
    Kind,
    integer_type,
    kind_of_class,
    number_kind,
    numpy_type,
)
from oxide.codegen.frontend.structure import same
from oxide.codegen.frontend.values import Case, Scalar

Overflow = Literal["python", "store", "wrap"]
"""Which integers are checked to fit their new type.
- `"python"`: Python's `int`s, as in a cast or in arithmetic.
- `"store"`: also NumPy's if the new type is signed, as when NumPy stores an element.
- `"wrap"`: none, and a float raises nothing either.
"""

_NAN = "cannot convert float NaN to integer"


def convert(cx: Context, number: Any, kind: Kind, overflow: Overflow = "python") -> Any:
    """`number` as a `kind`. A constant stays one."""
    source = number_kind(number)
    if not isinstance(number, Scalar):
        if source == kind and kind_of_class(number.__class__):
            return number
        if problem := _constant_problem(number, kind, overflow):
            fail(cx, *problem)
        return _convert_constant(number, kind)
    if number.cases:
        for case in number.cases:
            _check_case(cx, case, kind, overflow)
        return Scalar(convert_cases(cx, number.cases, number, kind), kind.weak)
    if source == kind:
        return number
    value, type = number.value, kind.type
    if _is_checked(source, kind, overflow):
        _check(cx, number, kind)
        if source.type.is_float and cx.options.checks:
            return Scalar(cx.value("cast", [value], type, not_nan=True), kind.weak)
    if source.weak and source.type.is_integer and type is ir.F32:
        value = cx.value("cast", [value], ir.F64)  # NumPy takes an `int` through a double.
    if value.type is not type:
        takes_low_bits = source == INT and type.is_integer and overflow == "wrap"
        may_overflow = source.type is ir.U64 and kind == INT
        value = cx.value("cast", [value], type, **unbounded(cx, takes_low_bits or may_overflow))
    return Scalar(value, kind.weak)


def unbounded(cx: Context, is_python_int: bool = True) -> dict[str, bool]:
    """The attribute for needing only the low bits of an `int`; see `ir.passes.overflow`."""
    return {"unbounded": True} if is_python_int and cx.options.checks else {}


def _is_checked(source: Kind, kind: Kind, overflow: Overflow) -> bool:
    """Whether the conversion needs a range check. An `int` of 2**63 or more becomes an `INT`
    without one: it counts as overflowed, and raises only where that would show."""
    if overflow == "wrap" or not kind.type.is_integer or source.type is ir.BOOL:
        return False
    if source.type.is_float or (overflow == "store" and kind.type.kind == "signed"):
        return True
    return source.weak and kind != INT


def _check(cx: Context, number: Scalar, kind: Kind) -> None:
    """Raise unless a run-time number can become the integer `kind`."""

    def holds(predicate: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return cx.value("compare", [left, right], ir.BOOL, predicate=predicate)

    source, (low, high) = number.type, kind.type.bounds
    if source.is_float:
        real = cx.value("cast", [number.value], ir.F32) if source.is_narrow_float else number.value
        check(cx, Scalar(holds("eq", real, real)), ValueError, _NAN, deferrable=True, fusable=True)
        if kind.weak:
            ends = [("ge", float(low)), ("lt", float(high + 1))]
            inside = [holds(order, real, ir.Constant(real.type, end)) for order, end in ends]
            fits = Scalar(cx.value("and", inside, ir.BOOL))
            message = "{} does not fit the 64 bits of an int"
            check(cx, fits, OverflowError, message, [number], fusable=True)
        return
    for predicate, bound in (("ge", low), ("le", high)):
        # Any `int` passes the test for an i64, unless it has overflowed.
        is_for_overflow = number.weak and source is kind.type is ir.I64 and predicate == "le"
        if source.bounds[0] < bound < source.bounds[1] or (is_for_overflow and not kind.weak):
            fits = Scalar(holds(predicate, number.value, ir.Constant(source, bound)))
            check(cx, fits, OverflowError, f"{{}} is out of bounds for {kind.type}", [number])


def _check_case(cx: Context, case: Case, kind: Kind, overflow: Overflow) -> None:
    condition, number = case
    if not isinstance(number, Scalar):
        if problem := _constant_problem(number, kind, overflow):
            otherwise = cx.value("xor", [condition, ir.Constant(ir.BOOL, 1)], ir.BOOL)
            check(cx, Scalar(otherwise), *problem)
    elif number_kind(number) != kind and _is_checked(number_kind(number), kind, overflow):
        zero = ir.Constant(number.type, 0.0 if number.type.is_float else 0)
        guarded = cx.value("select", [condition, number.value, zero], number.type)
        _check(cx, Scalar(guarded, number.weak), kind)


def convert_cases(cx: Context, cases: Sequence[Case], base: Scalar, kind: Kind) -> ir.Value:
    """The value of whichever of `cases` holds, converted to `kind` with no check.

    `base` is the same number in a type that holds every case. No `select` is needed if some case is
    already carried in `kind`'s type.
    """
    held = [*(case.number for case in cases if isinstance(case.number, Scalar)), base]
    # As an `INT`, a large u64 counts as an overflow, and as an i64 it does not.
    has_u64 = any(number.type is ir.U64 for number in held)
    for number in held:
        if number.type is kind.type and (number.weak == kind.weak or not has_u64):
            return number.value
    base = held[0] if len(held) == 2 else Scalar(base.value, base.weak)
    others = [case for case in cases if not _converts_alike(case.number, number_kind(base), kind)]

    def zero_if(condition: ir.Value, truth: bool, number: Any) -> Any:
        """On another case's path an `int` may look overflowed, and converting it must not raise."""
        if kind.type.is_integer or not isinstance(number, Scalar) or number_kind(number) != INT:
            return number
        choices = [ir.Constant(ir.I64, 0), number.value][:: 1 if truth else -1]
        return Scalar(cx.value("select", [condition, *choices], ir.I64), weak=True)

    for condition, _ in others:
        base = zero_if(condition, True, base)
    value = to_ir(cx, base, kind, "wrap")
    for condition, number in others:
        converted = to_ir(cx, zero_if(condition, False, number), kind, "wrap")
        value = cx.value("select", [condition, converted, value], kind.type)
    return value


def _converts_alike(number: Any, via: Kind, kind: Kind) -> bool:
    """Whether converting `number` to `kind` through `via` equals converting it directly."""
    if not isinstance(number, Scalar):
        between, direct = _convert_constant(number, Kind(via.type)), _convert_constant(number, kind)
        # A constant `int` has any size, but a conversion at run time saturates.
        fits = kind != INT or ir.I64.holds(direct)
        return fits and same(_convert_constant(between, kind), direct)
    source, wider = number.type, via.type
    if number_kind(number) == via or source is ir.BOOL:
        return True
    return source.is_float == wider.is_float and source.bits < wider.bits and wider is not ir.U64


def _constant_problem(
    number: Any, kind: Kind, overflow: Overflow
) -> tuple[type[Exception], str] | None:
    if kind.type.is_float and isinstance(number, int) and number.bit_length() > 1023:
        return OverflowError, "int too large to convert to float"
    source = number_kind(number)
    if not _is_checked(source, kind, overflow):
        return None
    if source.type.is_float:
        if math.isnan(number):
            return ValueError, _NAN
        is_infinite = kind.weak and math.isinf(number)
        return (OverflowError, "cannot convert float infinity to integer") if is_infinite else None
    if kind.weak or kind.type.holds(int(number)):
        return None
    return OverflowError, f"{int(number)} is out of bounds for {kind.type}"


def _convert_constant(number: Any, kind: Kind) -> Any:
    type = kind.type
    if type is ir.BOOL:
        return kind.python_type(bool(number))
    if type.is_float:
        return _round(number, kind)
    low, high = type.bounds
    if number_kind(number).type.is_float:
        number = float(number)
        if not (kind.weak and math.isfinite(number)):
            number = 0 if math.isnan(number) else min(max(number, low), high)
    integer = int(number)
    return integer if kind.weak else kind.python_type((integer - low) % (1 << type.bits) + low)


def _round(number: Any, kind: Kind) -> Any:
    with np.errstate(all="ignore"):
        if not kind.type.is_narrow_float:
            return kind.python_type(number if isinstance(number, np.integer) else float(number))
        # Through f32 by rounding to odd, since some ml_dtypes versions would round twice.
        exact = float(number)
        nearest = np.float32(exact)
        if float(nearest) != exact and not math.isnan(exact):
            truncated = nearest.view(np.uint32) - np.uint32(abs(float(nearest)) > abs(exact))
            nearest = (truncated | np.uint32(1)).view(np.float32)
        return kind.python_type(nearest)


def to_ir(cx: Context, number: Any, kind: Kind, overflow: Overflow = "python") -> ir.Value:
    """`number` as an IR value of `kind`'s type."""
    number, type = convert(cx, number, kind, overflow), kind.type
    if isinstance(number, Scalar):
        return number.value
    if type.is_float and math.isnan(number):
        bits = integer_type(False, type.bits)
        payload = np.array(number, numpy_type(type)).view(numpy_type(bits))
        return cx.value("bitcast", [ir.Constant(bits, int(payload))], type)
    if type.is_float or type.holds(int(number)):
        return ir.Constant(type, float(number) if type.is_float else int(number))
    if overflow != "wrap":
        raise cx.error(
            f"the constant {number} does not fit the 64 signed bits of a run-time int",
            "for unsigned arithmetic, write `ox.u64(...)` around both operands",
        )
    low_bits = ir.Constant(type, int(_convert_constant(number, Kind(type))))
    if type is ir.U64:
        return low_bits
    # Make an overflowed `int` with these low bits: `-2**63 + -2**63` overflows, with low bits 0.
    least = ir.Constant(type, type.bounds[0])
    overflowed = cx.value("add", [least, least], type, **unbounded(cx))
    return cx.value("add", [overflowed, low_bits], type, **unbounded(cx))


def reinterpret(cx: Context, number: Any, type: ir.Type) -> Any:
    """The bits of `number` as another type of the same width."""
    source = number_kind(number).type
    if source.bits != type.bits:
        raise cx.error(
            f"cannot view {source} as {type}: they have {source.bits} and {type.bits} bits"
        )
    if not isinstance(number, Scalar):
        return np.array(number, numpy_type(source)).view(numpy_type(type))[()]
    return Scalar(cx.value("bitcast", [number.value], type))
