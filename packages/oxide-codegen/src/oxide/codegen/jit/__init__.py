"""Compiles a kernel when it is first launched with a new signature, and remembers the result."""

from oxide.codegen.jit.arguments import Spec, spec
from oxide.codegen.jit.kernel import Kernel, kernel
from oxide.codegen.jit.specialization import Specialization

__all__ = ["Kernel", "Spec", "Specialization", "kernel", "spec"]
