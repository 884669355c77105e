"""What a kernel's integers can be: their bounds, and linear relations among them."""

from oxide.ir.analysis.ranges.constraints import Interval
from oxide.ir.analysis.ranges.interpreter import integer_ranges
from oxide.ir.analysis.ranges.state import Finding, Quantity, Ranges, ShapeGuard

__all__ = ["Finding", "Interval", "Quantity", "Ranges", "ShapeGuard", "integer_ranges"]
