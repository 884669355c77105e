"""The results of the analysis of integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from oxide.ir.analysis.ranges.constraints import Interval, Knowledge, Linear, Point, number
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


_MAX_TERMS = 6
# A bool may be built up over a whole kernel, and each use of it must not go over all that again.
_MAX_IMPLIED = 32
_MAX_RELEARNED = 96
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}


class Arrival(NamedTuple):
    """One way in which a bool got to the end of its scope."""

    start: Point
    end: Point
    value: Value
    truth: bool | None


class State(Knowledge):
    """Knowledge about the values of one kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges = Ranges()
        self.sources: dict[Value, Op | list[Arrival]] = {}
        """Where each bool comes from."""
        self._forms: dict[Value, Linear] = {}

    def form(self, value: Value) -> Linear:
        return number(int(value.value)) if isinstance(value, Constant) else self._forms[value]

    def range(self, value: Value) -> Interval:
        return self.bounds(self.form(value)).meet(value.type.bounds)

    def define(self, value: Value, bounds: Interval | None = None) -> Linear:
        """Give `value` an unknown of its own."""
        whole = Interval(*value.type.bounds)
        bounds = self.ranges.defined[value] = whole.meet(bounds or whole)
        form = number(bounds.low) if bounds.low == bounds.high else self.unknown(bounds)
        self._forms[value] = form
        return form

    def equate(self, value: Value, form: Linear, bounds: Interval | None = None) -> None:
        """Define `value` as `form`, which its type can hold."""
        bounds = self.bounds(form).meet(bounds or value.type.bounds)
        if len(form.terms) > _MAX_TERMS:
            self.define(value, bounds)
            return
        self.restrict(form, *bounds)
        self._forms[value], self.ranges.defined[value] = form, bounds

    def at_most(self, lesser: Linear, greater: Linear, gap: int = 0) -> bool:
        """Whether `lesser + gap <= greater` is certain."""
        below, above = self.bounds(lesser), self.bounds(greater)
        if below.high + gap <= above.low or below.low + gap > above.high:
            return below.high + gap <= above.low
        return self.proves(greater.minus(lesser, gap))

    def decide(self, predicate: str, left: Linear, right: Linear) -> bool | None:
        """The outcome of a comparison, if it is certain."""
        if predicate in ("eq", "ne"):
            if self.at_most(left, right, 1) or self.at_most(right, left, 1):
                return predicate == "ne"
            if self.at_most(left, right) and self.at_most(right, left):
                return predicate == "eq"
            return None
        if predicate in ("gt", "ge"):
            left, right = right, left
        gap = int(predicate in ("lt", "gt"))
        if self.at_most(left, right, gap):
            return True
        return False if self.at_most(right, left, 1 - gap) else None

    def assume(self, condition: Value, truth: bool) -> None:
        """Learn the value of a bool, and what that implies."""
        pending, start = [(condition, truth)], self.point.depth
        for _ in range(_MAX_IMPLIED):
            if not pending or self.point.depth - start > 2 * _MAX_RELEARNED:
                return
            condition, truth = pending.pop()
            if self.truth(condition) is not None:
                continue
            self.settle(condition, truth)
            source = self.sources.get(condition)
            if isinstance(source, list):
                possible = [way for way in source if way.truth in (truth, None)]
                if len(possible) == 1:
                    self.learn_path(possible[0].start, possible[0].end, _MAX_RELEARNED)
                    pending.append((possible[0].value, truth))
            elif source is not None:
                pending += self._implied(source, truth)

    def _implied(self, op: Op, truth: bool) -> list[tuple[Value, bool]]:
        if op.name == "compare" and op.operands[0].type.is_integer:
            predicate = op.attributes["predicate"]
            self._relate(
                predicate if truth else _OPPOSITES[predicate], *map(self.form, op.operands)
            )
        elif op.name == ("and" if truth else "or"):
            return [(operand, truth) for operand in op.operands]
        elif op.name == "xor" and (flip := self.truth(op.operands[1])) is not None:
            return [(op.operands[0], truth != flip)]
        return []

    def _relate(self, predicate: str, left: Linear, right: Linear) -> None:
        if predicate == "ne":
            if self.at_most(left, right):
                self.order(left, right, 1)
            elif self.at_most(right, left):
                self.order(right, left, 1)
        if predicate in ("lt", "le", "eq"):
            self.order(left, right, int(predicate == "lt"))
        if predicate in ("gt", "ge", "eq"):
            self.order(right, left, int(predicate == "gt"))
