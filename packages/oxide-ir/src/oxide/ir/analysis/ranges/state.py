"""The state of range analysis, which maps SSA values to affine expressions, and its results."""

from dataclasses import dataclass, field
from typing import NamedTuple

from oxide.ir.analysis.ranges.constraints import (
    Affine,
    Constraints,
    Interval,
    Snapshot,
    affine_constant,
)
from oxide.ir.nodes import Constant, Op, Value
from oxide.ir.shape_guards import ShapeGuard


@dataclass(slots=True)
class OpFacts:
    """What is true every time that one operation runs."""

    operands: list[Interval | None]
    """The bounds of each integer operand, given the branch conditions that lead here."""
    same_as: Value | None = None
    """An operand, or a constant, that the result always equals."""
    exact: bool = False
    """The arithmetic does not wrap. For a `for`: nor does the increment past the last iteration."""
    is_near: bool = False
    """A remainder's operand is at most one divisor away from the result."""
    condition: bool | None = None
    """The value of the condition of an `if` or a `check`, if it is known."""
    shape_guards: tuple[ShapeGuard, ...] = ()
    """The assumptions about the launch that these facts, and later operations', depend on."""


@dataclass
class Ranges:
    """The result of range analysis. An unreachable operation has no entry in `op_facts`."""

    op_facts: dict[Op, OpFacts] = field(default_factory=dict)
    defined: dict[Value, Interval] = field(default_factory=dict)
    """The bounds of each integer where it is defined."""
    shape_guards: list[ShapeGuard] = field(default_factory=list)
    """Every assumption about the launch that the facts depend on."""

    def bounds(self, value: Value) -> Interval:
        """The bounds of an integer: at worst, those of its type."""
        if isinstance(value, Constant):
            return Interval(int(value.value), int(value.value))
        return self.defined.get(value) or Interval(*value.type.bounds)


_MAX_TERMS = 6
# A bool may depend on the whole kernel before it. These limit the work of assuming its value.
_MAX_IMPLIED = 32
_MAX_REPLAYED = 96
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}


class PhiInput(NamedTuple):
    """One incoming edge of a bool phi: the constraints gathered on that path, and the value."""

    start: Snapshot
    end: Snapshot
    value: Value
    truth: bool | None


class State(Constraints):
    """The constraint store, plus the affine expression of each SSA integer."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges = Ranges()
        self.sources: dict[Value, Op | list[PhiInput]] = {}
        """The operation, or the phi inputs, that define each bool."""
        self._forms: dict[Value, Affine] = {}

    def form(self, value: Value) -> Affine:
        return (
            affine_constant(int(value.value)) if isinstance(value, Constant) else self._forms[value]
        )

    def range(self, value: Value) -> Interval:
        return self.bounds(self.form(value)).intersect(value.type.bounds)

    def define(self, value: Value, bounds: Interval | None = None) -> Affine:
        """Define `value` as a new symbol, or as a constant if `bounds` allow only one."""
        whole = Interval(*value.type.bounds)
        bounds = self.ranges.defined[value] = whole.intersect(bounds or whole)
        form = affine_constant(bounds.low) if bounds.low == bounds.high else self.symbol(bounds)
        self._forms[value] = form
        return form

    def equate(self, value: Value, form: Affine, bounds: Interval | None = None) -> None:
        """Define `value` as `form`, which must be known to fit its type."""
        bounds = self.bounds(form).intersect(bounds or value.type.bounds)
        if len(form.terms) > _MAX_TERMS:
            self.define(value, bounds)
            return
        self.assume_in_range(form, *bounds)
        self._forms[value], self.ranges.defined[value] = form, bounds

    def proves_le(self, lesser: Affine, greater: Affine, gap: int = 0) -> bool:
        """Whether `lesser + gap <= greater` can be proved."""
        below, above = self.bounds(lesser), self.bounds(greater)
        if below.high + gap <= above.low or below.low + gap > above.high:
            return below.high + gap <= above.low
        return self.proves(greater.minus(lesser, gap))

    def decide(self, predicate: str, left: Affine, right: Affine) -> bool | None:
        """The outcome of a comparison, or `None` if neither outcome can be proved."""
        if predicate in ("eq", "ne"):
            if self.proves_le(left, right, 1) or self.proves_le(right, left, 1):
                return predicate == "ne"
            if self.proves_le(left, right) and self.proves_le(right, left):
                return predicate == "eq"
            return None
        if predicate in ("gt", "ge"):
            left, right = right, left
        gap = int(predicate in ("lt", "gt"))
        if self.proves_le(left, right, gap):
            return True
        return False if self.proves_le(right, left, 1 - gap) else None

    def assume(self, condition: Value, truth: bool) -> None:
        """Record a bool's value, and what that implies about the values it was computed from."""
        pending, start = [(condition, truth)], self.snapshot.depth
        for _ in range(_MAX_IMPLIED):
            if not pending or self.snapshot.depth - start > 2 * _MAX_REPLAYED:
                return
            condition, truth = pending.pop()
            if self.truth(condition) is not None:
                continue
            self.assume_bool(condition, truth)
            source = self.sources.get(condition)
            if isinstance(source, list):
                possible = [edge for edge in source if edge.truth in (truth, None)]
                if len(possible) == 1:
                    self.replay(possible[0].start, possible[0].end, _MAX_REPLAYED)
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

    def _relate(self, predicate: str, left: Affine, right: Affine) -> None:
        if predicate == "ne":
            if self.proves_le(left, right):
                self.assume_le(left, right, 1)
            elif self.proves_le(right, left):
                self.assume_le(right, left, 1)
        if predicate in ("lt", "le", "eq"):
            self.assume_le(left, right, int(predicate == "lt"))
        if predicate in ("gt", "ge", "eq"):
            self.assume_le(right, left, int(predicate == "gt"))
