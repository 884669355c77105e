"""Compare-and-swap loops for atomics with no instruction. They use bits, so a NaN equals itself."""

from collections.abc import Callable

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.writer import Operand, Writer
from oxide.ir.dialects.gpu import ATOMIC_EXTREMES

_INFINITIES = {ir.F16: 0x7C00, ir.BF16: 0x7F80, ir.F32: 0xFF << 23, ir.F64: 0x7FF << 52}


def update_in_loop(
    lowering: Lowering, op: ir.Op, first: Operand, swap: Callable[[Operand, Operand], Operand]
) -> Operand:
    """Emit the loop for a `gpu.atomic`, and give the old value. `first` is the result of a relaxed
    load, and `swap(expected, new)` emits a compare-and-swap and gives the value that it found."""
    out, type = lowering.out, op.operands[1].type
    value = out.convert("bitcast", lowering.operand(op.operands[1]), first.type)
    attempt, done = out.merge("attempt", [first.type]), out.merge("updated", [first.type])
    out.jump(attempt, [first])
    out.begin(attempt)
    old = attempt.phis[0]
    new = _updated(lowering, op, old, value)
    if op.attributes["order"] == "relaxed":
        # A relaxed write of the same value is unobservable. Most min and max updates end here.
        differs = out.branch(out.binary("icmp eq", new, old))
        out.jump(done, [old])
        out.begin(differs)
    found = swap(old, new)
    lost = out.branch(out.binary("icmp eq", found, old), likely=True)
    out.jump(done, [old])
    out.begin(lost)
    out.jump(attempt, [found])
    out.begin(done)
    return out.convert("bitcast", done.phis[0], lowering.type(type))


def _updated(lowering: Lowering, op: ir.Op, old: Operand, value: Operand) -> Operand:
    out, operation, type = lowering.out, op.attributes["operation"], op.operands[1].type
    if operation in ("and", "or", "xor"):
        return out.binary(operation, old, value)
    if operation in ("min", "max") and not type.is_float:
        order = ("s" if type.kind == "signed" else "u") + ("lt" if operation == "min" else "gt")
        return out.select(out.binary(f"icmp {order}", value, old), value, old)
    if operation in ATOMIC_EXTREMES:
        order = "icmp slt" if operation.endswith("min") else "icmp sgt"
        is_better = out.binary(order, _ordinal(out, value, type), _ordinal(out, old, type))
        takes, keeps = (old, value) if operation.startswith("nan") else (value, old)
        chosen = out.select(out.binary("or", is_better, _is_nan(out, takes, type)), value, old)
        return out.select(_is_nan(out, keeps, type), old, chosen)
    if operation == "inc":
        wraps = out.binary("icmp uge", old, value)
        return out.select(wraps, Operand(old.type, "0"), out.binary("add", old, 1))
    if operation == "dec":
        less = out.binary("sub", old, 1)  # From 0 this wraps round, to at least `value`.
        return out.select(out.binary("icmp uge", less, value), value, less)
    if operation != "add":
        return value
    if type.is_narrow_float:
        # f32 has over twice their precision, so double rounding gives the correctly rounded sum.
        wide = out.binary("fadd", lowering.widen(old, type), lowering.widen(value, type))
        return lowering.narrow(wide, type)
    assert flushes(op)
    return flushed_sum(out, old, value)


def flushed_sum(out: Writer, *operands: Operand) -> Operand:
    """The bits of the sum of two f32s, or of their bits, with subnormals flushed to zero."""
    words = (_flushed(out, out.convert("bitcast", operand, "i32")) for operand in operands)
    terms = (out.convert("bitcast", word, "float") for word in words)
    return _flushed(out, out.convert("bitcast", out.binary("fadd", *terms), "i32"))


def flushes(op: ir.Op) -> bool:
    """Whether it is an f32 add in global memory, the one atomic that flushes subnormals to zero."""
    types = [operand.type for operand in op.operands]
    return bool(op.attributes["operation"] == "add" and types == [ir.GLOBAL, ir.F32])


def _flushed(out: Writer, bits: Operand) -> Operand:
    is_subnormal = out.binary("icmp eq", out.binary("and", bits, _INFINITIES[ir.F32]), 0)
    return out.select(is_subnormal, out.binary("and", bits, -(1 << 31)), bits)


def _is_nan(out: Writer, bits: Operand, type: ir.Type) -> Operand:
    magnitude = out.binary("and", bits, (1 << type.bits - 1) - 1)
    return out.binary("icmp ugt", magnitude, _INFINITIES[type])


def _ordinal(out: Writer, bits: Operand, type: ir.Type) -> Operand:
    """A signed integer that sorts as the float does: below zero, the magnitude is inverted."""
    inversion = out.binary("lshr", out.binary("ashr", bits, type.bits - 1), 1)
    return out.binary("xor", bits, inversion)
