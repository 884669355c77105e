"""Runs LLVM's back end for this machine."""

import functools
from typing import Any

import llvmlite.binding as llvm

from oxide.codegen.cpu import atomics, threads, timing
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.llvm import groups, pipeline
from oxide.codegen.llvm.plan import Plan


class KernelLowering(CpuLowering):
    """The lowering of a kernel, with all its rules."""

    rules = pipeline.SHARED_RULES | groups.rules | atomics.rules | threads.rules | timing.rules


def identity(plan: Plan) -> str:
    """All that the output depends on, besides the IR and the compiler's own code."""
    return " ".join([plan.target.name, *host()])


def emit(plan: Plan) -> pipeline.Output:
    """Compile a kernel, with its scheduler, to an object file."""
    return assemble(KernelLowering(plan).module())


def assemble(text: str) -> pipeline.Output:
    """Optimise a module, and compile it to an object file."""
    machine = _machine()
    module = pipeline.parse(text, machine)
    pipeline.optimize(module, machine)
    return pipeline.Output(str(module), machine.emit_object(module))


@functools.cache
def host() -> tuple[str, str, str]:
    """This machine's triple, processor and features."""
    pipeline.initialize()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@functools.cache
def _machine() -> Any:
    triple, cpu, features = host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
