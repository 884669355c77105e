"""Gives a number another type."""

import math
from typing import Any, Literal

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.faults import check, fail
from oxide.codegen.frontend.numbers.kinds import (
    INT,
    KINDS,
    NUMPY_TYPES,
    Kind,
    integer_type,
    number_kind,
)
from oxide.codegen.frontend.values import Scalar

Overflow = Literal["python", "store", "wrap"]
"""Which integers must fit their new type: Python's `int`s, as in a cast or in arithmetic; also
NumPy's if the new type is signed, as when NumPy stores an element; or none."""


def convert(cx: Context, number: Any, kind: Kind, overflow: Overflow = "python") -> Any:
    """`number` as a `kind`. A constant stays one."""
    source, type = number_kind(number), kind.type
    if source == kind and (isinstance(number, Scalar) or number.__class__ in KINDS):
        return number
    checked = (
        source.type.is_integer
        and type.is_integer
        and overflow != "wrap"
        and (source.weak or (overflow == "store" and type.kind == "signed"))
    )
    if not isinstance(number, Scalar):
        return _convert_constant(cx, number, kind, checked)
    value = number.value
    if checked:
        _check_fits(cx, number, type)
    if source == INT and type is ir.F32:
        value = cx.value("cast", [value], ir.F64)  # NumPy takes an `int` through a double.
    return Scalar(value if value.type is type else cx.value("cast", [value], type), kind.weak)


def _check_fits(cx: Context, number: Scalar, type: ir.Type) -> None:
    source = number.type
    for predicate, bound in zip(("ge", "le"), type.bounds, strict=True):
        if source.bounds[0] < bound < source.bounds[1]:
            limit = ir.Constant(source, bound)
            fits = cx.value("compare", [number.value, limit], ir.BOOL, predicate=predicate)
            check(cx, Scalar(fits), OverflowError, f"{{}} is out of bounds for {type}", [number])


def _convert_constant(cx: Context, number: Any, kind: Kind, checked: bool) -> Any:
    type, is_float = kind.type, number_kind(number).type.is_float
    if type is ir.BOOL:
        return kind.python_type(bool(number))
    if type.is_float:
        if isinstance(number, int) and number.bit_length() > 1023:
            fail(cx, OverflowError, "int too large to convert to float")
        return _round(number, kind)
    low, high = type.bounds
    if is_float:
        real = float(number)
        return kind.python_type(0 if math.isnan(real) else int(min(max(real, low), high)))
    integer = int(number)
    if kind.weak and number_kind(number).weak:
        return integer
    if checked and not low <= integer <= high:
        fail(cx, OverflowError, f"{integer} is out of bounds for {type}")
    return kind.python_type((integer - low) % (1 << type.bits) + low)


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
        payload = np.array(number, NUMPY_TYPES[type]).view(NUMPY_TYPES[bits])
        return cx.value("bitcast", [ir.Constant(bits, int(payload))], type)
    if not type.is_float and not type.holds(int(number)):
        raise cx.error(
            f"the constant {number} does not fit the 64 signed bits of a run-time int",
            "for unsigned arithmetic, write `ox.u64(...)` around both operands",
        )
    return ir.Constant(type, float(number) if type.is_float else int(number))


def reinterpret(cx: Context, number: Any, type: ir.Type) -> Any:
    """The bits of `number` as another type of the same width."""
    source = number_kind(number).type
    if source.bits != type.bits:
        raise cx.error(
            f"cannot view {source} as {type}: they have {source.bits} and {type.bits} bits"
        )
    if not isinstance(number, Scalar):
        return np.array(number, NUMPY_TYPES[source]).view(NUMPY_TYPES[type])[()]
    return Scalar(cx.value("bitcast", [number.value], type))
