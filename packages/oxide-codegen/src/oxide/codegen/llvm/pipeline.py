"""The rules that every back end starts from, and LLVM's optimiser."""

import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from oxide.codegen.llvm import arithmetic, checks, control, memory, recursion

SHARED_RULES = {
    **arithmetic.rules,
    **checks.rules,
    **control.rules,
    **memory.rules,
    **recursion.rules,
}


class Output(NamedTuple):
    """What a back end makes of a kernel."""

    llvm: str
    """LLVM's IR after optimisation."""
    code: bytes


@functools.cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def parse(text: str, machine: Any) -> Any:
    """A verified module for `machine`, in a context of its own so that its memory is returned."""
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(header + text, context=llvm.create_context())
    module.verify()
    return module


def optimize(module: Any, machine: Any, lightly: bool = False) -> None:
    """Level 3 takes a third longer, and ptxas optimises the result again in any case."""
    options = llvm.create_pipeline_tuning_options(speed_level=1 if lightly else 2)
    options.loop_vectorization = options.loop_interleaving = False
    options.loop_unrolling = not lightly  # Loops that ask for it are unrolled in any case.
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
