"""Compiles a kernel for the checker."""

import math

from oxide.codegen.checker import hooks  # noqa: F401 (the library must have all the routines)
from oxide.codegen.checker.lowering import CheckedLowering
from oxide.codegen.checker.native.library import library
from oxide.codegen.checker.survey import survey
from oxide.codegen.cpu.emit import assemble_kernel
from oxide.codegen.llvm import pipeline
from oxide.codegen.llvm.plan import Plan
from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.abi.checking import Instrumentation


def emit(plan: Plan) -> pipeline.Output:
    """Compile a kernel, with its scheduler and its calls to the checker, to an object file."""
    return assemble_kernel(CheckedLowering(plan).module())


def instrumentation(plan: Plan) -> Instrumentation:
    """What the host needs besides that object file. Raises `CompileError`."""
    facts = survey(plan)
    return Instrumentation(
        library=library(),
        sites=facts.lines,
        shared_arrays=facts.shared_arrays,
        shared_granule=math.gcd(VECTOR_BYTES, *facts.steps.values()),
        scopes=facts.scopes,
        has_acquire_fence=facts.has_acquire_fence,
    )
