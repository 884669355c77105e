"""The results of the analysis of integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from oxide.ir.analysis.integers.linear import Interval
from oxide.ir.nodes import Constant, Op, Value

Quantity = int | tuple[str, int]
"""A parameter by its position, or a length of the launch such as `("block_dim", 0)`."""


class ShapeGuard(NamedTuple):
    """That a sum of multiples of a launch's quantities, and a constant, is not negative."""

    terms: tuple[tuple[Quantity, int], ...]
    constant: int

    def holds(self, launch: Mapping[Quantity, int]) -> bool:
        """False if `launch` lacks one of the quantities."""
        if any(quantity not in launch for quantity, _ in self.terms):
            return False
        return self.constant + sum(launch[quantity] * c for quantity, c in self.terms) >= 0


@dataclass(slots=True)
class Finding:
    """What holds whenever one operation runs."""

    operands: list[Interval | None]
    """The bounds of each integer operand, under the conditions that lead here."""
    same_as: Value | None = None
    """An operand, or a constant, that the result always equals."""
    exact: bool = False
    """The arithmetic does not wrap. For a `for`, neither does the step past the last value."""
    condition: bool | None = None
    """The value of the condition of an `if` or a `check`, if it is known."""
    shape_guards: tuple[ShapeGuard, ...] = ()
    """What the launch must satisfy, for this and later findings to be true."""


@dataclass
class Ranges:
    """An operation that can never run has no finding."""

    findings: dict[Op, Finding] = field(default_factory=dict)
    defined: dict[Value, Interval] = field(default_factory=dict)
    """The bounds of each integer where it is defined."""
    shape_guards: list[ShapeGuard] = field(default_factory=list)
    """All that the findings rely on."""

    def bounds(self, value: Value) -> Interval:
        """The bounds of an integer: at worst, those of its type."""
        if isinstance(value, Constant):
            return Interval(int(value.value), int(value.value))
        return self.defined.get(value) or Interval(*value.type.bounds)
