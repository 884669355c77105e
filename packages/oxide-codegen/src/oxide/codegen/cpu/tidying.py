"""A short list of LLVM's passes, for long kernels on the CPU device.

Such a kernel mostly runs on the little data of a test, so compiling it takes longer than running
it. LLVM's standard pipelines optimise a coroutine in full both before and after they split it.
"""

from typing import Any

import llvmlite.binding as llvm

from oxide.codegen.llvm.pipeline import run_passes

_STAYS_A_CALL = frozenset({b"noinline", b"presplitcoroutine"})
_SIMPLIFY = ("sroa", "simplify_cfg", "instruction_combine", "simplify_cfg")


def tidy(module: Any, machine: Any) -> None:
    for function in module.functions:
        attributes = b" ".join(function.attributes).split()
        if not function.is_declaration and _STAYS_A_CALL.isdisjoint(attributes):
            function.add_function_attribute("alwaysinline")
    _run(module, machine, "always_inliner", *_SIMPLIFY, "global_dead_code_eliminate")
    builder = _builder(machine)
    run_passes(builder.getModulePassManager(), module, builder)  # Level 0 only splits coroutines.
    _run(module, machine, "simplify_cfg", *_SIMPLIFY)


def _run(module: Any, machine: Any, *names: str) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    run_passes(passes, module, _builder(machine))


def _builder(machine: Any) -> Any:
    return llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
