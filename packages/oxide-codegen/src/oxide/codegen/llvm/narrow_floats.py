"""Conversions of the narrow floats in integer arithmetic, for hardware that has no instruction."""

from typing import NamedTuple

from oxide import ir
from oxide.codegen.llvm.writer import Operand, Writer

_MANTISSA, _BIAS, _INFINITY, _SIGN = 23, 127, 0x7F800000, -(1 << 31)


class _Format(NamedTuple):
    mantissa: int
    bias: int
    overflow: int
    """The lowest code that is not a finite number, which is also what too large a value becomes."""
    nan: int


_FORMATS = {
    ir.F16: _Format(10, 15, 0x7C00, 0x7E00),
    ir.BF16: _Format(7, 127, 0x7F80, 0x7FC0),
    ir.F8E5M2: _Format(2, 15, 0x7C, 0x7E),
    ir.F8E4M3: _Format(3, 7, 0x7F, 0x7F),
}


def _float(out: Writer, bits: Operand | int) -> Operand:
    return out.convert(
        "bitcast", Operand("i32", str(bits)) if isinstance(bits, int) else bits, "float"
    )


def widen(out: Writer, code: Operand, type: ir.Type) -> Operand:
    """The `float` that a narrow float's bits stand for."""
    format = _FORMATS[type]
    if type is ir.BF16:
        return _float(out, out.binary("shl", out.convert("zext", code, "i32"), 16))
    dropped = _MANTISSA - format.mantissa
    # Sign extension puts the sign in the top bit, and the mask clears the other copies of it.
    moved = out.binary("shl", out.convert("sext", code, "i32"), dropped)
    moved = out.binary("and", moved, _SIGN | (1 << type.bits - 1) - 1 << dropped)
    # Multiplying corrects the exponent's bias, and normalises subnormals on the way.
    rebias = _float(out, (2 * _BIAS - format.bias) << _MANTISSA)
    finite = out.binary("fmul", _float(out, moved), rebias)
    limit = _float(out, (format.overflow << dropped) + (_BIAS - format.bias << _MANTISSA))
    is_finite = out.binary("fcmp olt", out.call("float", "llvm.fabs.f32", finite), limit)
    bits = out.convert("bitcast", finite, "i32")
    return _float(out, out.select(is_finite, bits, out.binary("or", bits, _INFINITY)))


def narrow(out: Writer, value: Operand, type: ir.Type) -> Operand:
    """The bits of the narrow float nearest to a `float`, ties to even."""
    format = _FORMATS[type]
    dropped = _MANTISSA - format.mantissa
    bits = out.convert("bitcast", value, "i32")
    magnitude = out.binary("and", bits, 0x7FFFFFFF)

    odd = out.binary("and", out.binary("lshr", magnitude, dropped), 1)
    adjustment = (1 << dropped - 1) - 1 - ((_BIAS - format.bias) << _MANTISSA)
    rounded = out.binary("add", out.binary("add", magnitude, adjustment), odd)
    normal = out.binary("lshr", rounded, dropped)

    # Adding a float whose ulp is the smallest subnormal makes the hardware do the rounding.
    anchor = (_BIAS - format.bias + dropped + 1) << _MANTISSA
    anchored = out.binary("fadd", _float(out, magnitude), _float(out, anchor))
    subnormal = out.binary("sub", out.convert("bitcast", anchored, "i32"), anchor)

    is_subnormal = out.binary("icmp ult", magnitude, (_BIAS - format.bias + 1) << _MANTISSA)
    code = out.select(is_subnormal, subnormal, normal)
    code = out.call("i32", "llvm.umin.i32", code, Operand("i32", str(format.overflow)))
    is_nan = out.binary("icmp ugt", magnitude, _INFINITY)
    code = out.select(is_nan, Operand("i32", str(format.nan)), code)
    sign = out.binary("shl", out.binary("lshr", bits, 31), type.bits - 1)
    return out.convert("trunc", out.binary("or", code, sign), f"i{type.bits}")


def round_to_odd(out: Writer, value: Operand) -> Operand:
    """A `double` as a `float` from which a second rounding gives the correctly rounded result."""
    nearest = out.convert("fptrunc", value, "float")
    back = out.convert("fpext", nearest, "double")
    sizes = [out.call("double", "llvm.fabs.f64", number) for number in (back, value)]
    overshot = out.convert("zext", out.binary("fcmp ogt", *sizes), "i32")
    inexact = out.convert("zext", out.binary("fcmp one", back, value), "i32")
    truncated = out.binary("sub", out.convert("bitcast", nearest, "i32"), overshot)
    return _float(out, out.binary("or", truncated, inexact))
