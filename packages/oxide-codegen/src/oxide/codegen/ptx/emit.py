"""Runs LLVM's NVPTX back end."""

import functools
from typing import Any

import llvmlite.binding as llvm

from oxide.codegen.llvm import pipeline
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.ptx import assembly, atomics, libdevice, threads
from oxide.codegen.ptx.assembler_faults import work_round_faults
from oxide.codegen.ptx.lowering import PtxLowering

# The oldest PTX version that has the chip and the instructions we use, so that old drivers load it.
_PTX_VERSIONS = {
    "sm_75": 74,
    "sm_80": 74,
    "sm_86": 74,
    "sm_89": 78,
    "sm_90a": 80,
    "sm_100a": 86,
    "sm_120": 87,
}


class _Lowering(PtxLowering):
    rules = pipeline.SHARED_RULES | assembly.rules | atomics.rules | threads.rules


def identity(plan: Plan) -> str:
    """All that the output depends on, besides the IR and the compiler's own code."""
    uses_math = any(op.name == "math" for op in plan.kernel.body.walk())
    return plan.target.name + (libdevice.identity() if uses_math else "")


def emit(plan: Plan) -> pipeline.Output:
    """Compile a kernel to PTX."""
    machine = _machine(plan.target.architecture.name)
    lowering = _Lowering(plan)
    module = pipeline.parse(lowering.module(), machine)
    libdevice.link(module, lowering.libdevice_calls)
    pipeline.optimize(module, machine, lightly=plan.is_plain)
    return pipeline.Output(str(module), work_round_faults(machine.emit_assembly(module)).encode())


@functools.cache
def _machine(chip: str) -> Any:
    pipeline.initialize()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    # Shared and local pointers get 32 bits. The option is the whole process's, and others may use
    # this LLVM, so it is set only while the machine reads it.
    llvm.set_option("oxide", "-nvptx-short-ptr=true")
    try:
        features = f"+ptx{_PTX_VERSIONS[chip]}"
        machine = target.create_target_machine(cpu=chip, features=features, opt=2)
    finally:
        llvm.set_option("oxide", "-nvptx-short-ptr=false")
    machine.set_asm_verbosity(True)  # The comments on loops are for `work_round_faults`.
    return machine
