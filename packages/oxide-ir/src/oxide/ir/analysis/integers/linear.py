"""Intervals and linear expressions, over the unbounded integers."""

from typing import NamedTuple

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
