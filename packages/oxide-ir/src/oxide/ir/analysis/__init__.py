"""Analyses of a kernel. Each reads valid IR and changes nothing."""

# ruff: noqa: F401
from oxide.ir.analysis.floats import never_subnormal
from oxide.ir.analysis.memory import (
    SharedLayout,
    StackFrame,
    accessed_parameters,
    read_parameters,
    shared_layout,
    stack_frame,
    written_parameters,
)
from oxide.ir.analysis.ranges.constraints import Interval
from oxide.ir.analysis.ranges.interpreter import integer_ranges
from oxide.ir.analysis.ranges.state import OpFacts, Ranges
from oxide.ir.analysis.summary import (
    BLOCK_OPERATIONS,
    Placement,
    Requirements,
    first_cooperation,
    polling_loops,
    remaining_checks,
    requirements,
)
from oxide.ir.analysis.uniformity import block_uniformity, divergent_barriers, grid_uniformity
from oxide.ir.shape_guards import Quantity, ShapeGuard
