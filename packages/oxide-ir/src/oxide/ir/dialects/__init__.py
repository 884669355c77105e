"""The operations: `core` for any program, `gpu` for threads, `target` for one back end."""

# Importing a dialect registers its operations.
from oxide.ir.dialects import control, core, gpu, target  # noqa: F401
from oxide.ir.dialects.definition import DEFINITIONS, Definition

__all__ = ["DEFINITIONS", "Definition"]
