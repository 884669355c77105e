"""Analyses of a kernel. Each reads valid IR and changes nothing."""

from oxide.ir.analysis.memory import (
    SharedLayout,
    StackFrame,
    read_parameters,
    shared_layout,
    stack_frame,
    written_parameters,
)
from oxide.ir.analysis.ranges.constraints import Interval
from oxide.ir.analysis.ranges.interpreter import integer_ranges
from oxide.ir.analysis.ranges.state import OpFacts, Quantity, Ranges, ShapeGuard
from oxide.ir.analysis.summary import (
    Placement,
    Requirements,
    polling_loops,
    remaining_checks,
    requirements,
)
from oxide.ir.analysis.uniformity import block_uniformity, divergent_barriers, grid_uniformity

__all__ = [
    "Interval",
    "OpFacts",
    "Placement",
    "Quantity",
    "Ranges",
    "Requirements",
    "ShapeGuard",
    "SharedLayout",
    "StackFrame",
    "block_uniformity",
    "divergent_barriers",
    "grid_uniformity",
    "integer_ranges",
    "polling_loops",
    "read_parameters",
    "remaining_checks",
    "requirements",
    "shared_layout",
    "stack_frame",
    "written_parameters",
]
