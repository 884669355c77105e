"""Runs LLVM's NVPTX back end."""

import functools
import re
from typing import Any

import llvmlite.binding as llvm

from oxide import ir
from oxide.codegen.llvm import pipeline
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.ptx import (
    assembly,
    atomics,
    cpp,
    libdevice,
    memory,
    threads,
    user_templates,
    workarounds,
)
from oxide.codegen.ptx.lowering import PtxLowering
from oxide.ir.dialects.core import EXACT_MATH

# The oldest PTX version that has the chip and the instructions we use, so that old drivers load it.
_PTX_VERSIONS = {
    "sm_75": 74,
    "sm_80": 74,
    "sm_86": 74,
    "sm_89": 78,
    "sm_90a": 80,
    "sm_100": 86,
    "sm_100a": 86,
    "sm_120": 87,
}
_VERSION = re.compile(r"^\.version \S+", re.M)


_RULES = pipeline.SHARED_RULES | assembly.rules | atomics.rules | cpp.rules | threads.rules


class _Lowering(memory.MemoryLowering):
    rules = _RULES | memory.rules


class _FunctionLowering(cpp.FunctionLowering):
    rules = _RULES | cpp.function_rules


def identity(plan: Plan) -> str:
    """All that the output depends on, besides the IR and the compiler's own code."""
    return plan.target.name + (libdevice.identity() if _uses_math(plan) else "")


def files_read(plan: Plan) -> list[str]:
    """The files that the output may depend on, other than those of Oxide and of LLVM."""
    return libdevice.files() if _uses_math(plan) else []


def _uses_math(plan: Plan) -> bool:
    """Whether it may call libdevice, which is slow to find."""
    ops = (op for op in plan.kernel.body.walk() if op.name == "math")
    return any(op.attributes["function"] not in EXACT_MATH for op in ops)


def emit(plan: Plan) -> pipeline.Output:
    """Compile a kernel to PTX. Raises `CompileError` if an assembler refuses a user's template."""
    lowering = _Lowering(plan)
    output = _compile(lowering)
    # A kernel that calls C++ is assembled by the linker, which reports such errors itself.
    if lowering.templates and not any(op.name == "target.extern" for op in plan.kernel.body.walk()):
        user_templates.verify(output.code, plan.target.name, lowering.templates, whole=True)
    return output


def emit_function(plan: Plan, result: ir.Type | None) -> str:
    """Likewise, as a device function that has the kernel's name."""
    lowering = _FunctionLowering(plan, result)
    code = _compile(lowering).code
    if lowering.templates:
        user_templates.verify(code, plan.target.name, lowering.templates, whole=False)
    return code.decode()


def _compile(lowering: PtxLowering) -> pipeline.Output:
    plan = lowering.plan
    machine = _machine(plan.target.architecture.name)
    with pipeline.parse(lowering.module(), machine) as module:
        libdevice.link(module, lowering.libdevice_calls)
        pipeline.optimize(module, machine, lightly=plan.optimize_lightly)
        optimized = str(module)
        ptx = lowering.lines.finish(workarounds.rewrite(machine.emit_assembly(module)))
    # Patched in afterwards, since LLVM need not support a version that only inline PTX uses.
    major, minor = max([divmod(_PTX_VERSIONS[plan.target.name], 10), *lowering.versions])
    ptx = _VERSION.sub(f".version {major}.{minor}", ptx, count=1)
    return pipeline.Output(optimized, ptx.encode())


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
    machine.set_asm_verbosity(True)  # The ptxas workarounds find loops by LLVM's comments.
    return machine
