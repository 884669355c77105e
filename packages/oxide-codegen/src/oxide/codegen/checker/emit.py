"""Compiles an instrumented kernel, and the library of checker routines that it calls."""

import functools
import inspect
import math
from pathlib import Path
from types import FunctionType
from typing import Any, cast

from oxide import ir
from oxide.codegen import frontend
from oxide.codegen.cache import cached, source_digest
from oxide.codegen.checker.analysis import analyze, with_plain_spins_polling
from oxide.codegen.checker.lowering import CheckedLowering
from oxide.codegen.checker.routines import ROUTINES, run_routine
from oxide.codegen.checker.tracking import async_ops  # noqa: F401 (it imports every routine)
from oxide.codegen.cpu.emit import KernelLowering, assemble, assemble_kernel, host, identity
from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.evaluator import translate
from oxide.codegen.frontend.signature import Argument
from oxide.codegen.llvm import control, pipeline
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.plan import Plan, make_plan
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.target import Target
from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.abi.checking import Instrumentation
from oxide.runtime.abi.signature import Compound, Fixed

__all__ = ["emit", "identity", "instrumentation", "with_plain_spins_polling"]


def emit(plan: Plan) -> pipeline.Output:
    """Compile a kernel, with its scheduler and its calls to the checker, to an object file."""
    return assemble_kernel(CheckedLowering(plan).module())


def instrumentation(plan: Plan) -> Instrumentation:
    """What the host needs to run that object file and word its reports. Raises `CompileError`."""
    facts = analyze(plan)
    return Instrumentation(
        library=library(),
        sites=facts.lines,
        shared_arrays=facts.shared_arrays,
        shared_granule=math.gcd(VECTOR_BYTES, *facts.granules.values()),
        scopes=facts.scopes,
        has_acquire_fence=facts.has_acquire_fence,
    )


_rules = Rules()


@_rules("target.call")
def _call(lowering: "_RoutineLowering", op: ir.Op) -> Operand:
    return lowering.out.invoke("i64", f"@{op.attributes['routine']}", lowering.operands(op))


@_rules("target.host_pointer")
def _host_pointer(lowering: "_RoutineLowering", op: ir.Op) -> Operand:
    return lowering.out.convert("inttoptr", lowering.operand(op.operands[0]), "ptr")


@_rules("target.result")
def _result(lowering: "_RoutineLowering", op: ir.Op) -> None:
    lowering.out.do(f"store {lowering.operand(op.operands[0])}, {lowering.result}")


class _RoutineLowering(KernelLowering):
    """Lowers one routine to an ordinary LLVM function."""

    rules = {**KernelLowering.rules, **control.rules, **_rules}  # noqa: RUF012
    """A routine always runs to completion, so its loops need no safepoints."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert not plan.sites, f"{plan.kernel.name} can raise or wait, and a routine may not"
        self.result = self.out.alloca(8, 8)

    def end_thread(self) -> None:
        self.out.end(f"ret {self.out.value('i64', f'load i64, {self.result}')}")

    def function(self) -> str:
        kernel = self.plan.kernel
        self.values |= {parameter: self.out.fresh("i64") for parameter in kernel.parameters}
        parameters = ", ".join(map(str, self.values.values()))
        self.region(kernel.body)
        # Inlining routines would bloat the fast paths. Code to inline is a plain function.
        return (
            f"define i64 @{kernel.name}({parameters}) nounwind noinline {{\n{self.out.body()}\n}}"
        )


def _entry(function: Any, words: tuple[int, ...]) -> None:
    run_routine(function, words)


def _plan(name: str, function: FunctionType) -> Plan:
    count, target = function.__code__.co_argcount, Target.named("cpu")
    nodes = Fixed(function), Compound("tuple", None, tuple(range(count)), (int,) * count)
    arguments = [Argument("", inspect.Parameter.POSITIONAL_ONLY, node, "mut") for node in nodes]
    entry, options = cast(FunctionType, _entry), Options(checks=False)
    kernel = translate(entry, arguments, target, options, lambda value: None).kernel
    kernel.name = name
    return make_plan(kernel, target, [])


def _compile() -> bytes:
    lowerings = [_RoutineLowering(_plan(name, function)) for name, function in ROUTINES.items()]
    functions = [lowering.function() for lowering in lowerings]
    declarations = {text for lowering in lowerings for text in lowering.out.globals.values()}
    return assemble("\n".join([*sorted(declarations), *functions])).code


@functools.cache
def library() -> bytes:
    """The object file of all routines. It is cached by source, as making the IR is the cost."""
    translator = source_digest(Path(frontend.__file__).parent).hex()
    return cached(" ".join([__name__, translator, *host()]), _compile)
