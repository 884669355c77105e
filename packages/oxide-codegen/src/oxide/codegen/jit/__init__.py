"""Compiles a kernel when it is first launched with a new signature, and remembers the result."""

from oxide.codegen.jit.arguments import Spec, spec
from oxide.codegen.jit.decorator import kernel
from oxide.codegen.jit.specialization import Specialization
from oxide.codegen.jit.variants import Kernel

__all__ = ["Kernel", "Spec", "Specialization", "kernel", "spec"]
