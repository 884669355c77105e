"""Runs LLVM's optimiser and back end for the host, and supplies the operating system's clock."""

import functools
from collections.abc import Callable
from string import Template
from typing import Any

import llvmlite.binding as llvm

from oxide.codegen.cpu import interrupts, threads
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.llvm import pipeline
from oxide.codegen.llvm.pipeline import run_passes
from oxide.codegen.llvm.plan import Plan

_LONG_LINES = 1600
"""Lines of LLVM's IR above which a kernel is long. Half of that many are the scheduler's."""


class KernelLowering(CpuLowering):
    """The lowering of a kernel, with all its rules."""

    rules = pipeline.SHARED_RULES | threads.rules | interrupts.rules


def identity(plan: Plan) -> str:
    """All that the output depends on, besides the IR and the compiler's own code."""
    return " ".join([plan.target.name, *_processor(plan.target.is_portable)])


def emit(plan: Plan) -> pipeline.Output:
    """Compile a kernel, with its scheduler, to an object file."""
    return assemble_kernel(KernelLowering(plan).module(), plan.target.is_portable)


def assemble_kernel(text: str, is_portable: bool = False) -> pipeline.Output:
    """As `assemble`, but a long kernel gets only a few of LLVM's passes, unless it is for a bundle.

    Such a kernel mostly runs on a test's small data, so compiling takes longer than running. And
    LLVM's standard pipelines optimise a coroutine in full both before and after splitting it.
    """
    is_long = text.count("\n") > _LONG_LINES
    return assemble(
        text, is_portable, optimize_quickly if is_long and not is_portable else pipeline.optimize
    )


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


_STAYS_A_CALL = frozenset({b"noinline", b"presplitcoroutine"})
_SIMPLIFY = ("sroa", "simplify_cfg", "instruction_combine", "simplify_cfg")


def optimize_quickly(module: Any, machine: Any) -> None:
    for function in module.functions:
        attributes = b" ".join(function.attributes).split()
        if not function.is_declaration and _STAYS_A_CALL.isdisjoint(attributes):
            function.add_function_attribute("alwaysinline")
    _run_named_passes(module, machine, "always_inliner", *_SIMPLIFY, "global_dead_code_eliminate")
    builder = _builder(machine)
    run_passes(builder.getModulePassManager(), module, builder)  # Level 0 only splits coroutines.
    _run_named_passes(module, machine, "simplify_cfg", *_SIMPLIFY)


def _run_named_passes(module: Any, machine: Any, *names: str) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    run_passes(passes, module, _builder(machine))


def _builder(machine: Any) -> Any:
    return llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))


_DECLARATION = "declare i64 @oxide.now()"

_POSIX = Template("""
declare i32 @clock_gettime(i32, ptr)
define internal i64 @oxide.now() nounwind noinline optnone {
  %timespec = alloca [2 x i64]
  call i32 @clock_gettime(i32 $clock, ptr %timespec)
  %time = load [2 x i64], ptr %timespec
  %seconds = extractvalue [2 x i64] %time, 0
  %rest = extractvalue [2 x i64] %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}""")

_WINDOWS = """
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
define internal i64 @oxide.now() nounwind noinline optnone {
  %place = alloca i64
  call i32 @QueryPerformanceCounter(ptr %place)
  %ticks = load i64, ptr %place
  call i32 @QueryPerformanceFrequency(ptr %place)
  %rate = load i64, ptr %place
  %seconds = udiv i64 %ticks, %rate
  %rest.ticks = urem i64 %ticks, %rate
  %scaled = mul i64 %rest.ticks, 1000000000
  %rest = udiv i64 %scaled, %rate
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}"""

_CLOCK_MONOTONIC_OF_LINUX = 1
_CLOCK_UPTIME_RAW_OF_MACOS = 8


def with_clock(text: str, triple: str) -> str:
    """A module's text, with a body for the scheduler's `@oxide.now`."""
    if "windows" in triple:
        return text.replace(_DECLARATION, _WINDOWS, 1)
    clock = _CLOCK_UPTIME_RAW_OF_MACOS if "apple" in triple else _CLOCK_MONOTONIC_OF_LINUX
    return text.replace(_DECLARATION, _POSIX.substitute(clock=clock), 1)
