"""The abstract domain of range analysis: intervals, affine expressions, and a constraint store.

All arithmetic here is on unbounded integers. An affine expression is a sum of multiples of
*symbols*, each of which stands for a value that the analysis cannot express in older symbols.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from oxide.ir.nodes import Constant, Value
from oxide.ir.types import Type

Terms = tuple[tuple[int, int], ...]
"""Pairs of a symbol's number and its coefficient, with the newest symbol first."""


class Interval(NamedTuple):
    """A closed interval. It may be empty in unreachable code."""

    low: int
    high: int

    def fits(self, type: Type) -> bool:
        """Whether the integer `type` can represent every value in it."""
        least, greatest = type.bounds
        return least <= self.low and self.high <= greatest

    def intersect(self, other: tuple[int, int]) -> "Interval":
        (low, high), (least, most) = self, other
        if least <= low and high <= most:
            return self
        return Interval(max(low, least), min(high, most))

    @staticmethod
    def hull(*numbers: int) -> "Interval":
        """The smallest interval that contains all of `numbers`."""
        return Interval(min(numbers), max(numbers))


class Affine(NamedTuple):
    """An affine expression: a sum of multiples of symbols, plus a constant."""

    terms: Terms
    constant: int

    def plus(self, other: "Affine", times: int = 1) -> "Affine":
        constant = self.constant + times * other.constant
        if not other.terms:
            return Affine(self.terms, constant)
        total = dict(self.terms)
        for symbol, coefficient in other.terms:
            total[symbol] = total.get(symbol, 0) + times * coefficient
        return Affine(tuple(sorted([t for t in total.items() if t[1]], reverse=True)), constant)

    def minus(self, other: "Affine", amount: int = 0) -> "Affine":
        """`self - other - amount`."""
        return self.shifted(-amount).plus(other, -1)

    def shifted(self, amount: int) -> "Affine":
        return Affine(self.terms, self.constant + amount)

    def scaled(self, factor: int) -> "Affine":
        if factor == 1:
            return self
        terms = tuple([(symbol, factor * c) for symbol, c in self.terms]) if factor else ()
        return Affine(terms, factor * self.constant)


def affine_constant(value: int) -> Affine:
    return Affine((), value)


# The prover gives up beyond these limits, which keeps the analysis linear in the kernel's size.
_STEPS_PER_PROOF = 16
_INEQUALITIES_PER_STEP = 6
_DEPTH = 4


@dataclass(eq=False, slots=True)
class Snapshot:
    """A state of the constraint store: its parent state plus one table entry.

    Snapshots form a tree that mirrors the control flow, and serve as the undo log.
    """

    parent: "Snapshot"
    depth: int
    table: dict[Any, Any]
    key: Any
    old: Any
    statement: tuple[Callable[..., None], tuple[Any, ...]]
    """The call that made the entry, so that it can be replayed on another branch."""


def common_ancestor(first: Snapshot, second: Snapshot) -> Snapshot:
    """The latest snapshot that both descend from."""
    while first is not second:
        if first.depth < second.depth:
            first, second = second, first
        first = first.parent
    return first


class Constraints:
    """The bounds, inequalities and boolean values that are known at one program point.

    `restore` moves it to any earlier `snapshot`, at a cost proportional to the entries between.
    """

    def __init__(self) -> None:
        self._bounds: dict[Terms, Interval] = {}
        """The bounds of sums of terms, normalised so that the first coefficient is positive."""
        self._inequalities: dict[tuple[int, bool], tuple[Affine, ...]] = defaultdict(tuple)
        """Expressions known to be >= 0, by their newest symbol and the sign of its coefficient."""
        self._truths: dict[Value, bool] = {}
        self._symbols = 0
        self._steps = 0
        self._oracle: Callable[[Affine], bool] | None = None
        self.snapshot: Snapshot = Snapshot.__new__(Snapshot)
        self.snapshot.depth = 0

    def symbol(self, bounds: Interval) -> Affine:
        self._symbols += 1
        terms = ((self._symbols, 1),)
        self._bounds[terms] = bounds
        return Affine(terms, 0)

    def bounds(self, form: Affine) -> Interval:
        terms, constant = form
        if not constant and len(terms) == 1 and terms[0][1] == 1:
            return self._bounds[terms]
        low = high = constant
        for symbol, coefficient in terms:
            least, greatest = self._bounds[(symbol, 1),]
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

    def proves(self, form: Affine, oracle: Callable[[Affine], bool] | None = None) -> bool:
        """Whether `form >= 0` can be proved. `oracle` may vouch for one subgoal of the proof."""
        self._steps, self._oracle = _STEPS_PER_PROOF, oracle
        return self._proves(form, _DEPTH)

    def _proves(self, form: Affine, depth: int) -> bool:
        """Fourier-Motzkin: eliminate the newest symbol by a known inequality, or else its bound."""
        low, high = self.bounds(form)
        if low >= 0 or high < 0:
            return low >= 0
        if self._oracle is not None and self._oracle(form):
            return True
        self._steps -= 1
        if self._steps < 0:
            return False
        symbol, coefficient = form.terms[0]
        facts = self._inequalities[symbol, coefficient > 0] if depth else ()
        for fact in facts[: -_INEQUALITIES_PER_STEP - 1 : -1]:
            weight = abs(fact.terms[0][1])
            # For integers, `weight * form > -weight` already implies `form >= 0`.
            rest = form.scaled(weight).plus(fact, -abs(coefficient)).shifted(weight - 1)
            if self._proves(rest, depth - 1):
                return True
        worst = coefficient * self._bounds[(symbol, 1),][coefficient < 0]
        return self._proves(Affine(form.terms[1:], form.constant + worst), depth)

    def assume_in_range(self, form: Affine, low: int, high: int) -> None:
        """Record that `low <= form <= high`."""
        known = self.bounds(form)
        if not form.terms or (low <= known.low and known.high <= high):
            return
        statement = self.assume_in_range, (form, low, high)
        low, high = known.intersect((low, high))
        if form.terms[0][1] < 0:
            form, low, high = form.scaled(-1), -high, -low
        terms, low, high = form.terms, low - form.constant, high - form.constant
        if len(terms) == 1:
            ((symbol, size),) = terms
            terms, low, high = ((symbol, 1),), -(-low // size), high // size
        self._enter(self._bounds, terms, Interval(low, high), statement)

    def assume_le(self, lesser: Affine, greater: Affine, gap: int = 0) -> None:
        """Record that `lesser + gap <= greater`."""
        below, above = self.bounds(lesser), self.bounds(greater)
        if below.high + gap <= above.low:
            return
        self.assume_in_range(lesser, below.low, above.high - gap)
        self.assume_in_range(greater, below.low + gap, above.high)
        self._add_inequality(greater.minus(lesser, gap))

    def _add_inequality(self, form: Affine) -> None:
        self.assume_in_range(form, 0, self.bounds(form).high)
        if len(form.terms) > 1:
            key = form.terms[0][0], form.terms[0][1] > 0
            recent = self._inequalities[key][-_INEQUALITIES_PER_STEP:]
            # Of inequalities that differ only in their constant, keep the strongest. Otherwise
            # `x[i]`, `x[i + 1]`, ... would evict all the others.
            if not any(old.terms == form.terms and old.constant <= form.constant for old in recent):
                others = (old for old in recent if old.terms != form.terms)
                self._enter(
                    self._inequalities, key, (*others, form), (self._add_inequality, (form,))
                )

    def assume_bool(self, value: Value, truth: bool) -> None:
        self._enter(self._truths, value, truth, (self.assume_bool, (value, truth)))

    def _enter(self, table: dict[Any, Any], key: Any, new: Any, statement: Any) -> None:
        self.snapshot = Snapshot(
            self.snapshot, self.snapshot.depth + 1, table, key, table.get(key), statement
        )
        table[key] = new

    def restore(self, snapshot: Snapshot) -> None:
        """Return to exactly what was known at `snapshot`."""
        fork = common_ancestor(self.snapshot, snapshot)
        while (last := self.snapshot) is not fork:
            if last.old is None:
                del last.table[last.key]
            else:
                last.table[last.key] = last.old
            self.snapshot = last.parent
        self.replay(fork, snapshot)

    def replay(self, start: Snapshot, end: Snapshot, limit: int | None = None) -> None:
        """Add the constraints recorded between `start` and `end`, or the last `limit` of them."""
        statements: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        while end is not start and len(statements) != limit:
            statements.append(end.statement)
            end = end.parent
        for learn, arguments in reversed(statements):
            learn(*arguments)
