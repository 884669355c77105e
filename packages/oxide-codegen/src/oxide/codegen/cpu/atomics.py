"""Lowers atomics and fences for the CPU, where every order is the strongest."""

from oxide import ir
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.llvm.atomic_loops import flushes, update_in_loop
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand

rules = Rules()


@rules("gpu.fence")
def _fence(lowering: CpuLowering, op: ir.Op) -> None:
    lowering.out.do("fence seq_cst")


@rules("gpu.atomic")
def _atomic(lowering: CpuLowering, op: ir.Op) -> list[Operand]:
    out, operation = lowering.out, op.attributes["operation"]
    pointer, *values = lowering.operands(op)
    type = (op.results or op.operands)[-1].type
    spelled = lowering.type(type)

    def load() -> Operand:
        return out.value(spelled, f"load atomic {spelled}, {pointer} seq_cst, align {type.size}")

    def bits(value: Operand) -> Operand:
        return out.convert("bitcast", value, f"i{type.bits}")

    def swap(expected: Operand, new: Operand) -> Operand:
        pair = out.value(
            f"{{{new.type}, i1}}", f"cmpxchg {pointer}, {expected}, {new} seq_cst seq_cst"
        )
        return out.value(new.type, f"extractvalue {pair}, 0")

    if operation == "load":
        return [load()]
    if operation == "compare_exchange":
        old = out.convert("bitcast", swap(*map(bits, values)), spelled)
    elif _needs_loop(op, type):
        old = update_in_loop(lowering, op, bits(load()), swap)
    else:
        old = out.value(
            spelled, f"atomicrmw {_opcode(operation, type)} {pointer}, {values[0]} seq_cst"
        )
    if lowering.plan.polling:
        lowering.note_change(type, old, load())
    return [old] * len(op.results)


def _needs_loop(op: ir.Op, type: ir.Type) -> bool:
    if op.attributes["operation"] == "add":
        return type.is_narrow_float or flushes(op)
    return type.is_float and op.attributes["operation"] in ("min", "max")


def _opcode(operation: str, type: ir.Type) -> str:
    if operation in ("store", "exchange"):
        return "xchg"
    if operation in ("min", "max") and type.kind == "unsigned":
        return f"u{operation}"
    return "fadd" if type.is_float else operation
