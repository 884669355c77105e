"""`a * b + c` in a narrow float, rounded once."""

from collections.abc import Sequence

from oxide import ir
from oxide.codegen.llvm import small_floats
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.writer import Operand, Writer


def narrow_fma(lowering: Lowering, type: ir.Type, operands: Sequence[Operand]) -> Operand:
    out, target = lowering.out, lowering.plan.target
    has_it = type is ir.F16 or (type is ir.BF16 and "bf16" in target.architecture.features)
    if target.is_gpu and has_it:
        native = "half" if type is ir.F16 else "bfloat"
        numbers = [out.convert("bitcast", operand, native) for operand in operands]
        return out.convert("bitcast", out.call(native, f"llvm.fma.{type}", *numbers), "i16")
    a, b, c = (out.convert("fpext", lowering.widen(value, type), "double") for value in operands)
    # In a double the product is exact, and nothing overflows.
    total = _sum_to_odd(out, out.binary("fmul", a, b), c)
    return lowering.narrow(small_floats.round_to_odd(out, total), type)


def _sum_to_odd(out: Writer, a: Operand, b: Operand) -> Operand:
    """The sum if a double holds it, and else whichever of its two neighbours is odd."""
    nearest = out.binary("fadd", a, b)
    of_b = out.binary("fsub", nearest, a)
    of_a = out.binary("fsub", nearest, of_b)
    lost = out.binary("fadd", out.binary("fsub", a, of_a), out.binary("fsub", b, of_b))
    inexact = out.binary("fcmp one", lost, Operand("double", "0.0"))
    bits, lost_bits = (out.convert("bitcast", number, "i64") for number in (nearest, lost))
    signs_differ = out.binary("ashr", out.binary("xor", bits, lost_bits), 63)
    odd = out.binary("or", out.binary("add", bits, signs_differ), 1)
    return out.convert("bitcast", out.select(inexact, odd, bits), "double")
