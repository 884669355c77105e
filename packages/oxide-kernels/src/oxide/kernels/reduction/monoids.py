"""The monoids of `mean`, `var`, `argmin` and `argmax`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.monoid import Element, Fragment, Monoid, Operator, Partial, Total
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.dtypes import DType

_HEADROOM = 2.0**64
"""More than any row's length, so terms that are divided by it add up without overflow."""
_ROOT_SCALE = _HEADROOM**-0.5


@dataclass(frozen=True)
class Mean(Total):
    count: Number

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        total = self.term.type(partial[0]) if self.term.kind in "biu" else partial[0]
        return (total / self.count,)


@dataclass(frozen=True)
class WideMean(Monoid):
    """For elements whose sum can overflow. A partial is that sum, and it divided by `_HEADROOM`."""

    identity: Partial
    term: DType
    count: Number

    is_commutative = True

    def lift(self, element: Element) -> Partial:
        number = type(self.count)(self.term.type(element[0]))
        return number, number * (1 / _HEADROOM)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        """The second sum loses tiny terms, so it is the last resort."""
        real, fits = type(self.count), math.isfinite(partial[0])
        factor = real(1) if fits else real(_HEADROOM)
        return ((partial[0] if fits else partial[1]) / self.count * factor,)


@dataclass(frozen=True)
class Variance(Monoid):
    """Two passes over each fragment, and Chan's parallel form of Welford's update between them.

    A partial is a count, a pivot, the mean less the pivot, and the sum of squared deviations (M2).
    The pivot is one of the elements, so what they have in common cancels before any rounding. All
    elements are halved, so that no difference of two overflows. An M2 that would overflow is
    divided by `_HEADROOM`, and negated to show that. It is then infinite only if the variance is.
    """

    identity: Partial
    freedom: Number
    """The degrees of freedom."""

    is_commutative = True

    def fold(self, fragment: Fragment) -> Partial:
        real = type(self.freedom)
        elements, valid = zip(*fragment.elements(), strict=True)
        pivot = real(elements[0][0]) * 0.5
        shifted = [ox.fma(real(element[0]), real(0.5), -pivot) for element in elements]
        count = total = squares = real(0)
        for k in ox.unroll(range(len(shifted))):
            if valid[k]:
                count, total = count + 1, total + shifted[k]
        mean = total / count
        for k in ox.unroll(range(len(shifted))):
            if valid[k]:
                squares += (shifted[k] - mean) * (shifted[k] - mean)
        if not math.isfinite(squares):
            # Where the total overflows, so does the variance about any mean.
            centre, squares = mean * _ROOT_SCALE if math.isfinite(mean) else real(0), real(0)
            for k in ox.unroll(range(len(shifted))):
                if valid[k]:
                    deviation = ox.fma(shifted[k], real(_ROOT_SCALE), -centre)
                    # The product with 0 is NaN if the element is infinite.
                    squares -= deviation * deviation + deviation * 0
        return count, pivot, mean, squares

    def combine(self, earlier: Partial, later: Partial) -> Partial:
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

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        real, squares = type(self.freedom), partial[3]
        return (abs(squares) / self.freedom * (real(4 * _HEADROOM) if squares < 0 else real(4)),)


def _scaled(squares: Number) -> Number:
    """An M2 in either form, divided by `_HEADROOM`."""
    return -squares if squares < 0 else squares * (1 / _HEADROOM)


@dataclass(frozen=True)
class ComplexParts(Monoid):
    """A monoid of real numbers, on each part of complex ones. A partial is the two, joined."""

    identity: Partial
    inner: Monoid
    result: Operator
    """Makes the result of the two parts' results."""

    @property
    def is_commutative(self) -> bool:
        return self.inner.is_commutative

    def fold(self, fragment: Fragment) -> Partial:
        (vectors,), (_, valid, first, stride) = fragment.inputs, fragment
        reals = [[z.real for z in vector] for vector in vectors]
        imaginaries = [[z.imag for z in vector] for vector in vectors]
        real, imaginary = (Fragment([part], valid, first, stride) for part in (reals, imaginaries))
        return (*self.inner.fold(real), *self.inner.fold(imaginary))

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        real, imaginary = map(self.inner.combine, self._halves(earlier), self._halves(later))
        return (*real, *imaginary)

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        (real,), (imaginary,) = map(self.inner.finish, self._halves(partial))
        return (self.result(real, imaginary),)

    def _halves(self, partial: Partial) -> tuple[Partial, Partial]:
        return partial[: len(partial) // 2], partial[len(partial) // 2 :]


@dataclass(frozen=True)
class ArgExtreme(Monoid):
    """A partial is the best value and its position. A NaN is best, and a tie goes to the first."""

    identity: Partial
    is_no_better: Callable[[Number, Number], Number]

    is_commutative = True
    uses_positions = True

    def padding(self, array: ox.Array) -> Number:
        return array.dtype.type(self.identity[0])

    def beats(self, value: Number, best: Number) -> bool:
        return (not self.is_no_better(value, best)) & bool(best == best)

    def fold(self, fragment: Fragment) -> Partial:
        values = [type(self.identity[0])(element[0]) for element, _ in fragment.elements()]
        best, winner = values[0], ox.i32(0)
        for k in ox.unroll(range(1, len(values))):
            if self.beats(values[k], best):  # Padding never does.
                best, winner = values[k], ox.i32(k)
        return best, ox.i64(fragment.position(int(winner)))

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        is_first = bool(later[1] < earlier[1])
        wins = self.beats(later[0], earlier[0]) | (
            is_first & (not self.beats(earlier[0], later[0]))
        )
        return later if wins else earlier

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        return (partial[1],)
