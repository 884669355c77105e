"""What a kernel's integers can be: their bounds, and linear relations among them."""

from oxide.ir.analysis.integers.findings import Finding, Quantity, Ranges, ShapeGuard
from oxide.ir.analysis.integers.linear import Interval
from oxide.ir.analysis.integers.walk import integer_ranges

__all__ = ["Finding", "Interval", "Quantity", "Ranges", "ShapeGuard", "integer_ranges"]
