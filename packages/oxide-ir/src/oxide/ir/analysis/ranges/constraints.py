"""Intervals and linear expressions, over the unbounded integers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from oxide.ir.nodes import Constant, Value
from oxide.ir.types import Type

Terms = tuple[tuple[int, int], ...]
"""Pairs of an unknown's number and its coefficient, the newest unknown first."""


class Interval(NamedTuple):
    """Both ends are included. It may be empty in code that cannot run."""

    low: int
    high: int

    def fits(self, type: Type) -> bool:
        """Whether an integer type holds both ends."""
        least, greatest = type.bounds
        return least <= self.low and self.high <= greatest

    def meet(self, other: tuple[int, int]) -> "Interval":
        """The part that is in both."""
        return Interval(max(self.low, other[0]), min(self.high, other[1]))

    @staticmethod
    def around(*numbers: int) -> "Interval":
        """The smallest that has all the numbers."""
        return Interval(min(numbers), max(numbers))


class Linear(NamedTuple):
    """A sum of multiples of unknowns, and a constant."""

    terms: Terms
    constant: int

    def plus(self, other: "Linear", times: int = 1) -> "Linear":
        constant = self.constant + times * other.constant
        if not other.terms:
            return Linear(self.terms, constant)
        total = dict(self.terms)
        for unknown, coefficient in other.terms:
            total[unknown] = total.get(unknown, 0) + times * coefficient
        return Linear(tuple(sorted([t for t in total.items() if t[1]], reverse=True)), constant)

    def minus(self, other: "Linear", amount: int = 0) -> "Linear":
        """`self - other - amount`."""
        return self.shifted(-amount).plus(other, -1)

    def shifted(self, amount: int) -> "Linear":
        return Linear(self.terms, self.constant + amount)

    def scaled(self, factor: int) -> "Linear":
        if factor == 1:
            return self
        terms = tuple([(unknown, factor * c) for unknown, c in self.terms]) if factor else ()
        return Linear(terms, factor * self.constant)


def number(value: int) -> Linear:
    return Linear((), value)


# A proof that takes longer is given up, which keeps the analysis linear in the kernel's size.
_STEPS_PER_PROOF = 16
_FACTS_PER_STEP = 6
_DEPTH = 4


@dataclass(eq=False, slots=True)
class Point:
    """A state of knowledge: its parent's, and one more entry of a table."""

    parent: "Point"
    depth: int
    table: dict[Any, Any]
    key: Any
    old: Any
    statement: tuple[Callable[..., None], tuple[Any, ...]]
    """The call that made the entry, with which it can be made again elsewhere."""


def common_ancestor(first: Point, second: Point) -> Point:
    """The latest point that both have passed through."""
    while first is not second:
        if first.depth < second.depth:
            first, second = second, first
        first = first.parent
    return first


class Knowledge:
    """Bounds, inequalities and the truth of bools. It can go back to any earlier `point`."""

    def __init__(self) -> None:
        self._bounds: dict[Terms, Interval] = {}
        """For sums whose first coefficient is positive."""
        self._facts: dict[tuple[int, bool], tuple[Linear, ...]] = defaultdict(tuple)
        """What is not negative, by its newest unknown and whether that has a plus sign."""
        self._truths: dict[Value, bool] = {}
        self._unknowns = 0
        self._steps = 0
        self._grant: Callable[[Linear], bool] | None = None
        self.point: Point = Point.__new__(Point)
        self.point.depth = 0

    def unknown(self, bounds: Interval) -> Linear:
        """A new unknown."""
        self._unknowns += 1
        terms = ((self._unknowns, 1),)
        self._bounds[terms] = bounds
        return Linear(terms, 0)

    def bounds(self, form: Linear) -> Interval:
        terms, constant = form
        low = high = constant
        for unknown, coefficient in terms:
            least, greatest = self._bounds[(unknown, 1),]
            low += coefficient * (least if coefficient > 0 else greatest)
            high += coefficient * (greatest if coefficient > 0 else least)
        if len(terms) > 1:
            if terms[0][1] > 0:
                if known := self._bounds.get(terms):
                    low, high = max(low, constant + known.low), min(high, constant + known.high)
            elif known := self._bounds.get(form.scaled(-1).terms):
                low, high = max(low, constant - known.high), min(high, constant - known.low)
        return Interval(low, high)

    def truth(self, value: Value) -> bool | None:
        return bool(value.value) if isinstance(value, Constant) else self._truths.get(value)

    def proves(self, form: Linear, grant: Callable[[Linear], bool] | None = None) -> bool:
        """Whether `form` is certainly not negative, given any one form that `grant` says is not."""
        self._steps, self._grant = _STEPS_PER_PROOF, grant
        return self._proves(form, _DEPTH)

    def _proves(self, form: Linear, depth: int) -> bool:
        """Cancel the newest unknown against a fact or its bound, as in Fourier-Motzkin."""
        low, high = self.bounds(form)
        if low >= 0 or high < 0:
            return low >= 0
        if self._grant is not None and self._grant(form):
            return True
        self._steps -= 1
        if self._steps < 0:
            return False
        unknown, coefficient = form.terms[0]
        facts = self._facts[unknown, coefficient > 0] if depth else ()
        for fact in facts[: -_FACTS_PER_STEP - 1 : -1]:
            weight = abs(fact.terms[0][1])
            # A multiple of `weight` that is above `-weight` is not negative.
            rest = form.scaled(weight).plus(fact, -abs(coefficient)).shifted(weight - 1)
            if self._proves(rest, depth - 1):
                return True
        worst = coefficient * self._bounds[(unknown, 1),][coefficient < 0]
        return self._proves(Linear(form.terms[1:], form.constant + worst), depth)

    def restrict(self, form: Linear, low: int, high: int) -> None:
        """Learn that `form` lies from `low` to `high`."""
        known = self.bounds(form)
        if not form.terms or (low <= known.low and known.high <= high):
            return
        statement = self.restrict, (form, low, high)
        low, high = known.meet((low, high))
        if form.terms[0][1] < 0:
            form, low, high = form.scaled(-1), -high, -low
        terms, low, high = form.terms, low - form.constant, high - form.constant
        if len(terms) == 1:
            ((unknown, size),) = terms
            terms, low, high = ((unknown, 1),), -(-low // size), high // size
        self._enter(self._bounds, terms, Interval(low, high), statement)

    def order(self, lesser: Linear, greater: Linear, gap: int = 0) -> None:
        """Learn that `lesser + gap <= greater`."""
        below, above = self.bounds(lesser), self.bounds(greater)
        if below.high + gap <= above.low:
            return
        self.restrict(lesser, below.low, above.high - gap)
        self.restrict(greater, below.low + gap, above.high)
        self._add_fact(greater.minus(lesser, gap))

    def _add_fact(self, form: Linear) -> None:
        self.restrict(form, 0, self.bounds(form).high)
        if len(form.terms) > 1:
            key = form.terms[0][0], form.terms[0][1] > 0
            recent = self._facts[key][-_FACTS_PER_STEP:]
            # Only the strongest of a kind stays, or `x[i]`, `x[i + 1]`... would push out all else.
            if not any(old.terms == form.terms and old.constant <= form.constant for old in recent):
                others = (old for old in recent if old.terms != form.terms)
                self._enter(self._facts, key, (*others, form), (self._add_fact, (form,)))

    def settle(self, value: Value, truth: bool) -> None:
        """Learn the value of a bool."""
        self._enter(self._truths, value, truth, (self.settle, (value, truth)))

    def _enter(self, table: dict[Any, Any], key: Any, new: Any, statement: Any) -> None:
        self.point = Point(self.point, self.point.depth + 1, table, key, table.get(key), statement)
        table[key] = new

    def go_to(self, point: Point) -> None:
        """Know just what was known at `point`."""
        fork = common_ancestor(self.point, point)
        while (last := self.point) is not fork:
            if last.old is None:
                del last.table[last.key]
            else:
                last.table[last.key] = last.old
            self.point = last.parent
        self.learn_path(fork, point)

    def learn_path(self, start: Point, end: Point, limit: int | None = None) -> None:
        """Also know what was learned from `start` to `end`, or the last `limit` entries of it."""
        statements: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        while end is not start and len(statements) != limit:
            statements.append(end.statement)
            end = end.parent
        for learn, arguments in reversed(statements):
            learn(*arguments)
