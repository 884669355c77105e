"""Runs LLVM's back end for this machine."""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from oxide.codegen.cpu import atomics, interrupts, threads, timing
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.cpu.systems import with_clock
from oxide.codegen.cpu.tidying import tidy
from oxide.codegen.llvm import groups, pipeline
from oxide.codegen.llvm.plan import Plan

_LONG_LINES = 1600
"""Of LLVM's IR, half of which are the scheduler's."""


class KernelLowering(CpuLowering):
    """The lowering of a kernel, with all its rules."""

    rules = pipeline.SHARED_RULES | groups.rules | atomics.rules | threads.rules | timing.rules
    rules |= interrupts.rules


def identity(plan: Plan) -> str:
    """All that the output depends on, besides the IR and the compiler's own code."""
    return " ".join([plan.target.name, *_processor(plan.target.is_portable)])


def emit(plan: Plan) -> pipeline.Output:
    """Compile a kernel, with its scheduler, to an object file."""
    return assemble_kernel(KernelLowering(plan).module(), plan.target.is_portable)


def assemble_kernel(text: str, is_portable: bool = False) -> pipeline.Output:
    """As `assemble`, but a long kernel that a launch waits for is only tidied."""
    is_long = text.count("\n") > _LONG_LINES
    return assemble(text, is_portable, tidy if is_long and not is_portable else pipeline.optimize)


def assemble(
    text: str, is_portable: bool = False, optimize: Callable[[Any, Any], None] = pipeline.optimize
) -> pipeline.Output:
    """Optimise a module, and compile it to an object file."""
    machine = _machine(*_processor(is_portable))
    with pipeline.parse(with_clock(text, machine.triple), machine) as module:
        optimize(module, machine)
        return pipeline.Output(str(module), machine.emit_object(module))


@functools.cache
def host() -> tuple[str, str, str]:
    """This machine's triple, processor and features."""
    pipeline.initialize()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _processor(is_portable: bool) -> tuple[str, str, str]:
    return (host()[0], "generic", "") if is_portable else host()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
