"""Compiles a kernel when it is first launched with a new signature, and caches the result."""

# ruff: noqa: F401
from oxide.codegen.jit.arguments import fingerprint, spec
from oxide.codegen.jit.dispatcher import Kernel, kernel
from oxide.codegen.jit.externs import Extern, extern
from oxide.codegen.jit.result_types import result_type
from oxide.codegen.jit.specialization import Specialization
