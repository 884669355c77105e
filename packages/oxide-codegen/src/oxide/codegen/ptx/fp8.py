"""Converts to and from fp8 with the chip's instructions, to the same bits as `narrow_floats`.

The instructions saturate, and PTX does not specify which NaN they give. So overflow and NaN get
their codes from a comparison instead.
"""

from oxide import ir
from oxide.codegen.llvm.writer import Operand, Writer, literal
from oxide.codegen.target import Target

NAMES = {ir.F8E4M3: "e4m3", ir.F8E5M2: "e5m2"}
_NAN_E4M3, _NAN_E5M2, _INFINITY_E5M2, _SIGN = 0x7F, 0x7E, 0x7C, -0x80


def version(target: Target) -> tuple[int, int] | None:
    """The PTX version that has the instructions for this chip, unless it lacks them."""
    capability = target.architecture.capability
    if capability < (8, 9):
        return None
    return (8, 1) if capability == (8, 9) else (7, 8)


def narrow(out: Writer, value: Operand, type: ir.Type) -> Operand:
    """The bits of the fp8 nearest to a `float`, ties to even."""
    text = f"cvt.rn.satfinite.{NAMES[type]}x2.f32 $0, 0f00000000, $1;"
    code = out.convert("trunc", _instruction(out, "i16", text, "=h,f", value), "i8")
    size = out.call("float", "llvm.fabs.f32", value)
    top = out.convert("trunc", out.binary("lshr", out.convert("bitcast", value, "i32"), 24), "i8")
    # Each limit is half an ulp above the largest finite value. A tie rounds down only in e4m3,
    # where that value's code is even.
    if type is ir.F8E4M3:
        fits = out.binary("fcmp ole", size, Operand("float", literal(ir.F32, 464.0)))
        beyond = Operand("i8", str(_NAN_E4M3))
    else:
        fits = out.binary("fcmp olt", size, Operand("float", literal(ir.F32, 61440.0)))
        nan, infinity = Operand("i8", str(_NAN_E5M2)), Operand("i8", str(_INFINITY_E5M2))
        beyond = out.select(out.binary("fcmp uno", value, value), nan, infinity)
    return out.select(fits, code, out.binary("or", out.binary("and", top, _SIGN), beyond))


def widen_to_any_nan(out: Writer, code: Operand, type: ir.Type) -> Operand:
    """An fp8 as a `float`, by way of f16. A NaN loses its sign and its payload."""
    bits = out.convert("zext", code, "i16")
    if type is ir.F8E5M2:
        bits = out.binary("shl", bits, 8)
    else:
        pair = _instruction(out, "i32", "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", bits)
        bits = out.convert("trunc", pair, "i16")
    return out.convert("fpext", out.convert("bitcast", bits, "half"), "float")


def values_with_observable_nan(kernel: ir.Kernel) -> set[ir.Value]:
    """The values whose NaN's bits may show: those with any use but a comparison or f32 arithmetic,
    which on a GPU always gives the canonical NaN."""
    return {value for op in kernel.body.walk() if not _hides_nans(op) for value in op.operands}


def _hides_nans(op: ir.Op) -> bool:
    if op.name in ("add", "sub", "mul", "div") or op.attributes.get("function") == "fma":
        # LLVM removes an operation such as `x * 1`.
        return not any(isinstance(v, ir.Constant) and v.value in (-1, 0, 1) for v in op.operands)
    return op.name == "compare"


def _instruction(out: Writer, type: str, text: str, constraints: str, operand: Operand) -> Operand:
    return out.invoke(type, f'asm "{text}", "{constraints}"', [operand], " nounwind memory(none)")
