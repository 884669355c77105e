"""Questions about a kernel. An analysis reads valid IR and changes nothing."""

from oxide.ir.analysis.accesses import read_parameters, written_parameters
from oxide.ir.analysis.divergence import divergent_barriers
from oxide.ir.analysis.integers import (
    Finding,
    Interval,
    Quantity,
    Ranges,
    ShapeGuard,
    integer_ranges,
)
from oxide.ir.analysis.polling import polling_loops
from oxide.ir.analysis.remaining_checks import Placement, remaining_checks
from oxide.ir.analysis.requirements import Requirements, requirements
from oxide.ir.analysis.shared_layout import SharedLayout, shared_layout
from oxide.ir.analysis.stack_frame import StackFrame, stack_frame
from oxide.ir.analysis.uniformity import Uniformity, block_uniformity, grid_uniformity

__all__ = [
    "Finding",
    "Interval",
    "Placement",
    "Quantity",
    "Ranges",
    "Requirements",
    "ShapeGuard",
    "SharedLayout",
    "StackFrame",
    "Uniformity",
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
