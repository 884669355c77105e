"""Guesses at what holds on every pass of a loop. The walk drops each one that a pass may break."""

from typing import NamedTuple

from oxide.ir.analysis.integers.linear import Interval, Linear, number
from oxide.ir.analysis.integers.state import State
from oxide.ir.nodes import Value
from oxide.ir.types import BOOL, I32


class Guess(NamedTuple):
    """A carried integer stays at or above `bound`, or else at or below; a bool stays true."""

    name: str
    bound: Linear = number(0)
    is_lower: bool = True

    def holds(self, state: State, value: Value) -> bool:
        if value.type is BOOL:
            return state.truth(value) is True
        return state.at_most(*self._ordered(state.form(value)))

    def assume(self, state: State, value: Value) -> None:
        if value.type is BOOL:
            state.settle(value, True)
        else:
            state.order(*self._ordered(state.form(value)))

    def _ordered(self, form: Linear) -> tuple[Linear, Linear]:
        return (self.bound, form) if self.is_lower else (form, self.bound)


def guesses(state: State, initial: Value) -> list[Guess]:
    """Those that hold for the value that a loop starts with."""
    if initial.type is BOOL:
        return [Guess("stays true")] if state.truth(initial) else []
    if initial.type.kind != "signed":
        return []
    start, narrow = state.form(initial), Interval(*I32.bounds)
    candidates = [
        Guess("rises", start),
        Guess("falls", start, is_lower=False),
        Guess("not negative"),
        Guess("narrow below", number(narrow.low)),
        Guess("narrow above", number(narrow.high), is_lower=False),
    ]
    return [guess for guess in candidates if guess.holds(state, initial)]
