"""Lowers sleep and clocks for the CPU."""

from oxide import ir
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand

rules = Rules()


@rules("gpu.sleep")
def _sleep(lowering: CpuLowering, op: ir.Op) -> None:
    """An idle loop yields between its passes. More yields in it would only look like deadlock."""
    if op not in lowering.idle:
        lowering.scheduler("void", "yield")
        lowering.suspend(op)


@rules("gpu.clock")
def _clock(lowering: CpuLowering, op: ir.Op) -> Operand:
    """Both clocks are the host's monotonic one, as if a cycle took a nanosecond."""
    # A loop that watches the time may end though no other thread does anything.
    lowering.scheduler("void", "progress", Operand("i1", "true"))
    return lowering.out.invoke("i64", "@oxide.now", [])
