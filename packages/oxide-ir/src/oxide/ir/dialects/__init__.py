"""The operations: `core` for any program, `gpu` for threads, `target` for one back end."""

from oxide.ir.dialects import control, core, gpu, hints, linking, target
from oxide.ir.dialects.definition import DEFINITIONS, Definition

__all__ = ["DEFINITIONS", "Definition", "control", "core", "gpu", "hints", "linking", "target"]
