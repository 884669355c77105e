"""The rules that every back end starts from, and LLVM's optimiser."""

import contextlib
import functools
from collections.abc import Iterator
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


@contextlib.contextmanager
def parse(text: str, machine: Any) -> Iterator[Any]:
    """A verified module for `machine`, in a context of its own so that its memory is returned.

    Every module must be closed by a `with`. An error's traceback would leave it to the garbage
    collector, which may free the context first, and then the module a second time.
    """
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        yield module


def optimize(module: Any, machine: Any, lightly: bool = False) -> None:
    """Level 3 takes a third longer, and ptxas optimises the result again in any case."""
    options = llvm.create_pipeline_tuning_options(speed_level=1 if lightly else 2)
    options.loop_vectorization = options.loop_interleaving = False
    options.loop_unrolling = not lightly  # Loops that ask for it are unrolled in any case.
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    run_passes(builder.getModulePassManager(), module, builder)


def run_passes(passes: Any, module: Any, builder: Any) -> None:
    """Run a pass manager once, and free it: llvmlite's first base class hides the destructor."""
    try:
        passes.run(module, builder)
    finally:
        llvm.newpassmanagers.NewPassManager._dispose(passes)
        passes.detach()
