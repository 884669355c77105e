"""Lowers sleep and clocks for the GPU."""

from oxide import ir
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx.lowering import PtxLowering

rules = Rules()


@rules("gpu.sleep")
def _sleep(lowering: PtxLowering, op: ir.Op) -> None:
    lowering.assemble("void", "nanosleep.u32 $0;", "r", *lowering.operands(op))


@rules("gpu.clock")
def _clock(lowering: PtxLowering, op: ir.Op) -> Operand:
    return lowering.assemble("i64", f"mov.u64 $0, %{op.attributes['name']};", "=l")
