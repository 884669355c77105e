"""Lowers arithmetic, comparisons and casts.

The LLVM that it writes has no undefined behaviour or poison, unless the operation carries a promise
such as `exact` and breaks it.
"""

import functools
from collections.abc import Sequence

import llvmlite.binding as llvm

from oxide import ir
from oxide.codegen.llvm import narrow_floats
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.writer import Operand, Writer, suffix
from oxide.codegen.target import Target
from oxide.ir.analysis import never_subnormal
from oxide.ir.dialects.core import EXACT_MATH

rules = Rules()

_LLVM_NAMES = {"abs": "fabs", "fmin": "minimumnum", "fmax": "maximumnum"}


def _sign(type: ir.Type) -> str:
    return "s" if type.kind == "signed" else "u"


def no_wrap(op: ir.Op, type: ir.Type) -> str:
    if not op.attributes.get("exact"):
        return ""
    if type.kind == "unsigned":
        return " nuw"
    return " nuw nsw" if op.attributes.get("nonnegative") else " nsw"


def _float_flags(lowering: Lowering) -> str:
    options = lowering.plan.kernel.attributes
    if options.get("fixed_rounding"):
        # With no flags, NVPTX writes `.rn`, which keeps ptxas too from fusing anything.
        return ""
    return " contract" * bool(options.get("fma")) + " arcp afn" * bool(options.get("fast_math"))


@rules("add", "sub", "mul", "and", "or", "xor")
def _binary(lowering: Lowering, op: ir.Op) -> Operand:
    opcode = f"f{op.name}{_float_flags(lowering)}" if op.result.type.is_float else op.name
    return lowering.out.binary(opcode + no_wrap(op, op.result.type), *lowering.operands(op))


@rules("div")
def _quotient(lowering: Lowering, op: ir.Op) -> Operand:
    options = lowering.plan.kernel.attributes
    is_approximate = options.get("fast_math") and lowering.plan.target.is_gpu
    if is_approximate and options.get("fixed_rounding") and op.result.type is ir.F32:
        # With `arcp`, the result would depend on how many quotients share the divisor.
        return lowering.out.call("float", "llvm.nvvm.div.approx.f", *lowering.operands(op))
    return _binary(lowering, op)


@rules("fits")
def _fits(lowering: Lowering, op: ir.Op) -> Operand:
    out, type, operation = lowering.out, op.operands[0].type, op.attributes["operation"]
    left, right = lowering.operands(op)
    if operation == "shl":
        back = _shifted(lowering, "shr", type, _shifted(lowering, "shl", type, left, right), right)
        return out.binary("icmp eq", back, left)
    name = f"llvm.{_sign(type)}{operation}.with.overflow.{suffix(type)}"
    pair = out.call(f"{{{left.type}, i1}}", name, left, right)
    return out.binary("xor", out.value("i1", f"extractvalue {pair}, 1"), 1)


@rules("neg")
def _negate(lowering: Lowering, op: ir.Op) -> Operand:
    (value,) = lowering.operands(op)
    return lowering.out.value(value.type, f"fneg {value}")


@rules("floordiv", "mod")
def _divide(lowering: Lowering, op: ir.Op) -> Operand:
    out, type, known = lowering.out, op.result.type, op.operands[1]
    left, right = lowering.operands(op)
    zero, one = Operand(left.type, "0"), Operand(left.type, "1")
    if isinstance(known, ir.Constant) and known.value > 0 and int(known.value).bit_count() == 1:
        if op.name == "mod":
            return out.binary("and", left, int(known.value) - 1)
        shift = "ashr" if type.kind == "signed" else "lshr"
        return out.binary(shift, left, int(known.value).bit_length() - 1)
    if op.attributes.get("near"):
        is_below = out.binary(f"icmp {_sign(type)}lt", left, 0)
        is_above = out.binary(f"icmp {_sign(type)}ge", left, right)
        lowered = out.select(is_above, out.binary("sub", left, right), left)
        return out.select(is_below, out.binary("add", left, right), lowered)
    if type.kind == "unsigned":
        divisor = out.select(out.binary("icmp eq", right, 0), one, right)
        return out.binary("urem" if op.name == "mod" else "udiv", left, divisor)
    # Dividing by 0 or -1 can trap, so both divide by 1; the quotient for -1 is then negated.
    may_trap = out.binary("icmp ule", out.binary("add", right, 1), 1)
    divisor = out.select(may_trap, one, right)
    remainder = out.binary("srem", left, divisor)
    signs_differ = out.binary("icmp slt", out.binary("xor", remainder, divisor), 0)
    rounded_up = out.binary("and", out.binary("icmp ne", remainder, 0), signs_differ)
    if op.name == "mod":
        return out.binary("add", remainder, out.select(rounded_up, divisor, zero))
    quotient = out.binary(
        "sub", out.binary("sdiv", left, divisor), out.select(rounded_up, one, zero)
    )
    return out.select(may_trap, out.binary("sub", zero, left), quotient)


@rules("shl", "shr")
def _shift(lowering: Lowering, op: ir.Op) -> Operand:
    if op.attributes.get("exact"):
        return lowering.out.binary("shl" + no_wrap(op, op.result.type), *lowering.operands(op))
    return _shifted(lowering, op.name, op.result.type, *lowering.operands(op))


def _shifted(
    lowering: Lowering, name: str, type: ir.Type, value: Operand, count: Operand
) -> Operand:
    out, limit = lowering.out, Operand(count.type, str(type.bits - 1))
    bounded = out.call(count.type, f"llvm.umin.{suffix(type)}", count, limit)
    if name == "shr" and type.kind == "signed":
        return out.binary("ashr", value, bounded)
    shifted = out.binary("shl" if name == "shl" else "lshr", value, bounded)
    return out.select(out.binary("icmp ule", count, limit), shifted, Operand(value.type, "0"))


@rules("min", "max", "popcount", "clz")
def _integer_intrinsic(lowering: Lowering, op: ir.Op) -> Operand:
    type, operands = op.result.type, lowering.operands(op)
    name = {"popcount": "ctpop", "clz": "ctlz"}.get(op.name, _sign(type) + op.name)
    zero_is_poison = [Operand("i1", "false")] * (op.name == "clz")
    return lowering.out.call(
        operands[0].type, f"llvm.{name}.{suffix(type)}", *operands, *zero_is_poison
    )


@rules("mulhi")
def _multiply_high(lowering: Lowering, op: ir.Op) -> Operand:
    out, type = lowering.out, op.result.type
    if lowering.plan.target.is_gpu and type.bits == 32:
        # LLVM would compute a chain of these in 64 bits, at one more instruction for each.
        name = f"llvm.nvvm.mulhi.{'i' if type.kind == 'signed' else 'ui'}"
        return out.call("i32", name, *lowering.operands(op))
    extend = "sext" if type.kind == "signed" else "zext"
    wide = [out.convert(extend, value, f"i{2 * type.bits}") for value in lowering.operands(op)]
    high = out.binary("lshr", out.binary("mul", *wide), type.bits)
    return out.convert("trunc", high, f"i{type.bits}")


@rules("math")
def _math(lowering: Lowering, op: ir.Op) -> Operand:
    function, type, operands = op.attributes["function"], op.result.type, lowering.operands(op)
    if op.attributes.get("contracted") and not _has_fma(lowering.plan.target, type):
        return _multiply_then_add(lowering, type, operands)
    if type.is_narrow_float:
        return narrow_fma(lowering, type, operands)
    is_gpu = lowering.plan.target.is_gpu
    if function == "rsqrt" and is_gpu and op.operands[0] in lowering.analysis(never_subnormal):
        # The same bits in one instruction, where a subnormal operand would take three more.
        return lowering.out.call("float", "llvm.nvvm.rsqrt.approx.ftz.f", *operands)
    if function not in EXACT_MATH:
        return lowering.math(function, type, operands)
    name = f"llvm.{_LLVM_NAMES.get(function, function)}.{suffix(type)}"
    return lowering.out.call(operands[0].type, name, *operands)


@rules("compare")
def _compare(lowering: Lowering, op: ir.Op) -> Operand:
    type, predicate = op.operands[0].type, op.attributes["predicate"]
    if type.is_float:
        opcode = "fcmp une" if predicate == "ne" else f"fcmp o{predicate}"
    else:
        opcode = f"icmp {'' if predicate in ('eq', 'ne') else _sign(type)}{predicate}"
    return lowering.out.binary(opcode, *lowering.operands(op))


@rules("select")
def _select(lowering: Lowering, op: ir.Op) -> Operand:
    return lowering.out.select(*lowering.operands(op))


@rules("bitcast")
def _bitcast(lowering: Lowering, op: ir.Op) -> Operand:
    (value,) = lowering.operands(op)
    return lowering.out.convert("bitcast", value, lowering.type(op.result.type))


@rules("cast")
def _cast(lowering: Lowering, op: ir.Op) -> Operand:
    (value,) = lowering.operands(op)
    source, result = op.operands[0].type, op.result.type
    if op.attributes.get("nonnegative") and source.kind == "signed":
        return lowering.out.convert("zext nneg", value, lowering.type(result))
    if source.is_narrow_float and source is not result:
        value, source = lowering.widen_result(op, value), ir.F32
    if op.attributes.get("not_nan"):
        return lowering.saturate(value, source, result, may_be_nan=False)
    return _convert(lowering, value, source, result)


def _convert(lowering: Lowering, value: Operand, source: ir.Type, result: ir.Type) -> Operand:
    out, type = lowering.out, lowering.type(result)
    if source is result:
        return value
    if result.is_narrow_float:
        if source is ir.F32 or source.bits <= 16:
            return lowering.narrow(_convert(lowering, value, source, ir.F32), result)
        exact = _convert(lowering, value, source, ir.F64)
        return lowering.narrow(narrow_floats.round_to_odd(out, exact), result)
    if result is ir.BOOL:
        zero = Operand(value.type, "zeroinitializer")
        return out.binary("fcmp une" if source.is_float else "icmp ne", value, zero)
    if source.is_float and result.is_float:
        return out.convert("fpext" if result is ir.F64 else "fptrunc", value, type)
    if source.is_float:
        return lowering.saturate(value, source, result, may_be_nan=True)
    if result.is_float:
        return out.convert(f"{_sign(source)}itofp", value, type)
    extend = "sext" if source.kind == "signed" else "zext"
    return out.convert("trunc" if result.bits < source.bits else extend, value, type)


def _has_fma(target: Target, type: ir.Type) -> bool:
    """Whether there is an instruction. For narrow floats, the CPU device models its chip's."""
    if type.is_narrow_float:
        return type is ir.F16 or (type is ir.BF16 and "bf16" in target.architecture.features)
    return target.is_gpu or _host_has_fma(target.is_portable)


@functools.cache
def _host_has_fma(is_portable: bool) -> bool:
    if not llvm.get_process_triple().startswith("x86"):
        return True
    return not is_portable and bool(llvm.get_host_cpu_features().get("fma"))


def _multiply_then_add(lowering: Lowering, type: ir.Type, operands: Sequence[Operand]) -> Operand:
    def rounded(opcode: str, *numbers: Operand) -> Operand:
        if not type.is_narrow_float:
            return lowering.out.binary(opcode, *numbers)
        wide = (lowering.widen(number, type) for number in numbers)
        return lowering.narrow(lowering.out.binary(opcode, *wide), type)

    return rounded("fadd", rounded("fmul", *operands[:2]), operands[2])


def narrow_fma(lowering: Lowering, type: ir.Type, operands: Sequence[Operand]) -> Operand:
    out, target = lowering.out, lowering.plan.target
    if target.is_gpu and _has_fma(target, type):
        native = "half" if type is ir.F16 else "bfloat"
        numbers = [out.convert("bitcast", operand, native) for operand in operands]
        return out.convert("bitcast", out.call(native, f"llvm.fma.{type}", *numbers), "i16")
    a, b, c = (out.convert("fpext", lowering.widen(value, type), "double") for value in operands)
    # In a double the product is exact, and nothing overflows.
    total = _sum_to_odd(out, out.binary("fmul", a, b), c)
    return lowering.narrow(narrow_floats.round_to_odd(out, total), type)


def _sum_to_odd(out: Writer, a: Operand, b: Operand) -> Operand:
    """`a + b` rounded to odd: exact if a double holds it, else the neighbour with last bit 1."""
    nearest = out.binary("fadd", a, b)
    of_b = out.binary("fsub", nearest, a)
    of_a = out.binary("fsub", nearest, of_b)
    lost = out.binary("fadd", out.binary("fsub", a, of_a), out.binary("fsub", b, of_b))
    inexact = out.binary("fcmp one", lost, Operand("double", "0.0"))
    bits, lost_bits = (out.convert("bitcast", number, "i64") for number in (nearest, lost))
    signs_differ = out.binary("ashr", out.binary("xor", bits, lost_bits), 63)
    odd = out.binary("or", out.binary("add", bits, signs_differ), 1)
    return out.convert("bitcast", out.select(inexact, odd, bits), "double")
