"""What a reduction computes, apart from which thread computes it.

A monoid is an argument of the kernels, so its numbers are run-time values, and its dtypes and its
code are constants.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import oxide.lang as ox
from oxide.kernels.dtypes import DType
from oxide.kernels.reduction.batches import Batch, Element

State = tuple[Any, ...]
"""Numbers, of the identity's types, that stand for some of a line's elements."""


@dataclass(frozen=True)
class Monoid:
    """An associative way to combine states, and the ways into and out of them."""

    identity: State

    counts_positions: ClassVar[bool] = False

    @property
    def is_commutative(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return sum(number.itemsize for number in self.identity)

    def lift(self, element: Element) -> State:
        return element

    def combine(self, earlier: State, later: State) -> State:
        raise NotImplementedError

    def padding(self, inputs: Sequence[Any]) -> Element:
        """What a batch holds where an element is not present."""
        return tuple(array.dtype.type(0) for array in inputs)

    def fold(self, batch: Batch) -> State:
        state = self.lift(batch.elements[0])
        for k in ox.unroll(range(1, len(batch.elements))):
            if batch.present[k]:
                state = self.combine(state, self.lift(batch.elements[k]))
        return state

    def finish(self, state: State) -> tuple[Any, ...]:
        """A number for each result, which is then cast to its dtype."""
        return state


@dataclass(frozen=True)
class Total(Monoid):
    """A commutative `op` on single numbers, each of which is first cast to `term`."""

    op: Callable[[Any, Any], Any]
    term: DType

    def lift(self, element: Element) -> State:
        return (type(self.identity[0])(self.term.type(element[0])),)

    def combine(self, earlier: State, later: State) -> State:
        return (self.op(earlier[0], later[0]),)


@dataclass(frozen=True)
class Mean(Total):
    count: Any

    def finish(self, state: State) -> tuple[Any, ...]:
        total = self.term.type(state[0]) if self.term.kind in "biu" else state[0]
        return (total / self.count,)


@dataclass(frozen=True)
class Variance(Monoid):
    """A state is a count, a pivot, the mean less the pivot, and the sum of squared deviations.

    The pivot is one of the elements, so what they have in common cancels before any rounding.
    """

    freedom: Any

    def fold(self, batch: Batch) -> State:
        real = type(self.freedom)
        pivot = real(batch.elements[0][0])
        shifted = [real(element[0]) - pivot for element in batch.elements]
        count = total = squares = real(0)
        for k in ox.unroll(range(len(shifted))):
            if batch.present[k]:
                count, total = count + 1, total + shifted[k]
        mean = total / count
        for k in ox.unroll(range(len(shifted))):
            if batch.present[k]:
                squares += (shifted[k] - mean) * (shifted[k] - mean)
        return count, pivot, mean, squares

    def combine(self, earlier: State, later: State) -> State:
        count, pivot, mean, squares = earlier
        more, its_pivot, its_mean, its_squares = later
        if count == 0 or more == 0:
            return later if count == 0 else earlier
        apart = (its_pivot - pivot) + (its_mean - mean)
        shift = apart * (more / (count + more))
        return count + more, pivot, mean + shift, squares + its_squares + apart * shift * count

    def finish(self, state: State) -> tuple[Any, ...]:
        return (state[3] / self.freedom,)


@dataclass(frozen=True)
class Extreme(Monoid):
    """A state is the best value and its position. A NaN is best, and a tie goes to the first."""

    is_no_better: Callable[[Any, Any], Any]

    counts_positions: ClassVar[bool] = True

    def padding(self, inputs: Sequence[Any]) -> Element:
        return (inputs[0].dtype.type(self.identity[0]),)

    def beats(self, value: Any, best: Any) -> bool:
        return (not self.is_no_better(value, best)) & bool(best == best)

    def fold(self, batch: Batch) -> State:
        values = [type(self.identity[0])(element[0]) for element in batch.elements]
        best, winner = values[0], ox.i32(0)
        for k in ox.unroll(range(1, len(values))):
            if self.beats(values[k], best):  # Padding never does.
                best, winner = values[k], ox.i32(k)
        return best, ox.i64(batch.position(int(winner)))

    def combine(self, earlier: State, later: State) -> State:
        is_first = bool(later[1] < earlier[1])
        wins = self.beats(later[0], earlier[0]) | (
            is_first & (not self.beats(earlier[0], later[0]))
        )
        return later if wins else earlier

    def finish(self, state: State) -> tuple[Any, ...]:
        return (state[1],)


@dataclass(frozen=True)
class Resumed(Monoid):
    """Its elements are the states that another monoid left for the pieces of a line."""

    inner: Monoid

    @property
    def is_commutative(self) -> bool:
        return self.inner.is_commutative

    def combine(self, earlier: State, later: State) -> State:
        return self.inner.combine(earlier, later)

    def finish(self, state: State) -> tuple[Any, ...]:
        return self.inner.finish(state)
