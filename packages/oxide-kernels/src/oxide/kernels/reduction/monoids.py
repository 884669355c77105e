"""What a reduction computes, apart from which thread computes it.

A monoid is an argument of the kernels, so its numbers are run-time values, and its dtypes and its
code are constants.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.products import FloatProduct
from oxide.kernels.reduction.batches import Batch, Element

State = tuple[Any, ...]
"""Numbers, of the identity's types, that stand for some of a line's elements."""

_HEADROOM = 2.0**64
"""More than a line's length, so terms that are divided by it add up without overflow."""
_ROOT_SCALE = _HEADROOM**-0.5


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
class Product(FloatProduct, Monoid):
    def fold(self, batch: Batch) -> State:
        """A batch has too few mantissas to overflow, so only `combine` has to rescale them."""
        high, exponent = self.factor(batch.elements[0])
        low = type(high)(0)
        for k in ox.unroll(range(1, len(batch.elements))):
            if batch.present[k]:
                mantissa, more = self.factor(batch.elements[k])
                rounded = high * mantissa
                low = ox.fma(low, mantissa, ox.fma(high, mantissa, -rounded))
                high, exponent = rounded, exponent + more
        return high, low, ox.i64(exponent)


@dataclass(frozen=True)
class Mean(Total):
    count: Any

    def finish(self, state: State) -> tuple[Any, ...]:
        total = self.term.type(state[0]) if self.term.kind in "biu" else state[0]
        return (total / self.count,)


@dataclass(frozen=True)
class WideMean(Monoid):
    """For elements whose sum can overflow. A state is that sum, and the same over `_HEADROOM`."""

    term: DType
    count: Any

    def lift(self, element: Element) -> State:
        number = type(self.count)(self.term.type(element[0]))
        return number, number * (1 / _HEADROOM)

    def combine(self, earlier: State, later: State) -> State:
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, state: State) -> tuple[Any, ...]:
        """The second sum loses tiny terms, so it is the last resort."""
        real, fits = type(self.count), math.isfinite(state[0])
        factor = real(1) if fits else real(_HEADROOM)
        return ((state[0] if fits else state[1]) / self.count * factor,)


@dataclass(frozen=True)
class Variance(Monoid):
    """A state is a count, a pivot, the mean less the pivot, and the sum of squared deviations.

    The pivot is one of the elements, so what they have in common cancels before any rounding. All
    are halved, so that no two differ by infinity. A sum that would overflow is kept negated, and
    over `_HEADROOM`. It is then infinite only if the variance is.
    """

    freedom: Any

    def fold(self, batch: Batch) -> State:
        real = type(self.freedom)
        pivot = real(batch.elements[0][0]) * 0.5
        shifted = [ox.fma(real(element[0]), real(0.5), -pivot) for element in batch.elements]
        count = total = squares = real(0)
        for k in ox.unroll(range(len(shifted))):
            if batch.present[k]:
                count, total = count + 1, total + shifted[k]
        mean = total / count
        for k in ox.unroll(range(len(shifted))):
            if batch.present[k]:
                squares += (shifted[k] - mean) * (shifted[k] - mean)
        if not math.isfinite(squares):
            # Where the total overflows, so does the variance about any mean.
            centre, squares = mean * _ROOT_SCALE if math.isfinite(mean) else real(0), real(0)
            for k in ox.unroll(range(len(shifted))):
                if batch.present[k]:
                    deviation = ox.fma(shifted[k], real(_ROOT_SCALE), -centre)
                    # The product with 0 is NaN if the element is infinite.
                    squares -= deviation * deviation + deviation * 0
        return count, pivot, mean, squares

    def combine(self, earlier: State, later: State) -> State:
        count, pivot, mean, squares = earlier
        more, its_pivot, its_mean, its_squares = later
        if count == 0 or more == 0:
            return later if count == 0 else earlier
        apart = (its_pivot - pivot) + (its_mean - mean)
        shift = apart * (more / (count + more))
        both = squares + its_squares + apart * shift * count
        if not (squares >= 0) & (its_squares >= 0) & (both < math.inf):
            # Means that have overflowed may have become NaN, which `fmin` makes infinite again.
            between = np.fmin(apart * (1 / _HEADROOM) * shift * count, math.inf)
            both = -(_scaled(squares) + _scaled(its_squares) + between)
        return count + more, pivot, mean + shift, both

    def finish(self, state: State) -> tuple[Any, ...]:
        real, squares = type(self.freedom), state[3]
        return (abs(squares) / self.freedom * (real(4 * _HEADROOM) if squares < 0 else real(4)),)


def _scaled(squares: Any) -> Any:
    """A variance's sum over `_HEADROOM`."""
    return -squares if squares < 0 else squares * (1 / _HEADROOM)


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
