"""The arithmetic of softmax and the norms, whichever way a kernel reads a row.

Each is a monoid over a row's statistics, so the row's threads need only one all-reduce: online
softmax, a sum of squares, and Chan's parallel form of Welford's update.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.monoid import (
    AllReduce,
    Element,
    Fragment,
    Monoid,
    Operator,
    Partial,
    single_thread,
)
from oxide.kernels.collective.tiles import Number, Vector

Scaler = Callable[[Number], Number]

_LOG2_E = math.log2(math.e)
_LOWEST: dict[type, Number] = {real: np.finfo(real).min for real in (ox.f32, ox.f64)}
_TINY: dict[type, Number] = {real: np.finfo(real).tiny for real in (ox.f32, ox.f64)}
_LEAST_SPREAD: dict[type, Number] = {real: 32 * np.finfo(real).eps for real in (ox.f32, ox.f64)}
"""Relative to the mean. Below this, the rounding of a centre is a large part of the deviations."""


@dataclass(frozen=True)
class RowStatistics(Monoid):
    """A subclass gives `fold` and `all_reduce`, which round less often than pairwise steps would.

    A fragment's elements have the type `real`. A vector that is not valid repeats a valid one.
    """

    real: type
    """The type to compute in."""

    is_commutative = True

    def lift(self, element: Element) -> Partial:
        return self.fold(Fragment([[element]], [True]))

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self.all_reduce([earlier, later])

    def scaler(self, partial: Partial, total: Partial) -> Scaler:
        """What turns an element into its result, given its fragment's partial and the row's total.

        It starts with the same steps as `fold`, which the compiler then does only once.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class OnlineSoftmax(RowStatistics):
    """A partial is the maximum, and the sum of `exp(x - maximum)`.

    The maximum is never -inf, which could not be subtracted from itself.
    """

    @property
    def identity(self) -> Partial:
        return _LOWEST[self.real], self.real(0)

    def fold(self, fragment: Fragment) -> Partial:
        (vectors,) = fragment.inputs
        top = np.fmax(_tree(np.fmax, [x for vector in vectors for x in vector]), _LOWEST[self.real])
        sums = [_sum([_exp(x - top) for x in vector]) for vector in vectors]
        return top, _sum_valid(sums, fragment.valid)

    def all_reduce(self, partials: Sequence[Partial], group: AllReduce = single_thread) -> Partial:
        top = group(np.fmax, _tree(np.fmax, [its_top for its_top, _ in partials]))
        return top, _sum([its_sum * _exp(its_top - top) for its_top, its_sum in partials], group)

    def scaler(self, partial: Partial, total: Partial) -> Scaler:
        (own_top, _), (top, whole_sum) = partial, total
        factor = _exp(own_top - top) / whole_sum
        return lambda x: _exp(x - own_top) * factor


@dataclass(frozen=True)
class Norm(RowStatistics):
    """Its total may overflow or underflow. The kernel then computes that row again, rescaled."""

    length: Number
    eps: Number

    fallback_passes: ClassVar[int] = 1
    """How often a rescaled row is reduced, each time about the `mean` that the last time gave."""

    def mean(self, total: Partial) -> Number:
        """What is subtracted from each element."""
        return self.real(0)

    def is_reliable(self, total: Partial) -> bool:
        raise NotImplementedError

    def scaled(self, scale: Number) -> "Norm":
        """The norm for a row times `scale`. A constant row still needs some of `eps`."""
        eps = np.fmax(self.eps * scale * scale, _TINY[self.real]) if self.eps else self.eps
        return type(self)(self.real, self.length, eps)

    def _is_in_range(self, mean_square: Number) -> bool:
        """Whether no square has overflowed, and those that have underflowed do not matter."""
        return bool((mean_square >= _TINY[self.real] * 2**16) & (mean_square < math.inf))


@dataclass(frozen=True)
class RmsNorm(Norm):
    """A partial is the sum of squares."""

    @property
    def identity(self) -> Partial:
        return (self.real(0),)

    def fold(self, fragment: Fragment) -> Partial:
        return (_sum_valid([*map(_sum_squares, fragment.inputs[0])], fragment.valid),)

    def all_reduce(self, partials: Sequence[Partial], group: AllReduce = single_thread) -> Partial:
        return (_sum([squares for (squares,) in partials], group),)

    def is_reliable(self, total: Partial) -> bool:
        return self._is_in_range(total[0] / self.length + self.eps)

    def scaler(self, partial: Partial, total: Partial) -> Scaler:
        factor = ox.rsqrt(total[0] / self.length + self.eps)
        return lambda x: x * factor


@dataclass(frozen=True)
class LayerNorm(Norm):
    """A partial is a count, a centre, the sum of `x - centre`, and the sum of their squares (M2).

    The centre is near the mean. Its rounding costs nothing, since the first sum has the rest.
    """

    fallback_passes: ClassVar[int] = 2
    has_exact_sum: ClassVar[bool] = False

    @property
    def identity(self) -> Partial:
        return (self.real(0),) * 4

    def fold(self, fragment: Fragment) -> Partial:
        (vectors,), valid = fragment.inputs, fragment.valid
        count = _sum_valid([self.real(len(vector)) for vector in vectors], valid)
        whole = _sum_valid([*map(_sum, vectors)], valid)
        centre = whole / count
        centred = [[x - centre for x in vector] for vector in vectors]
        m2 = _sum_valid([*map(_sum_squares, centred)], valid)
        if self.has_exact_sum:
            return count, centre, ox.fma(-count, centre, whole), m2
        return count, centre, _sum_valid([*map(_sum, centred)], valid), m2

    def all_reduce(self, partials: Sequence[Partial], group: AllReduce = single_thread) -> Partial:
        """Chan's update, for any number of partials: each is moved to their common centre."""
        count = _sum([n for n, _, _, _ in partials], group)
        centre = _sum([n * own for n, own, _, _ in partials], group) / np.fmax(count, 1)
        residuals = [residual + n * (own - centre) for n, own, residual, _ in partials]
        m2s = [
            m2 + (residual + moved) * (own - centre)
            for (_, own, residual, m2), moved in zip(partials, residuals, strict=True)
        ]
        return count, centre, _sum(residuals, group), _sum(m2s, group)

    def mean(self, total: Partial) -> Number:
        _, centre, residual, _ = total
        return centre + residual / self.length

    def is_reliable(self, total: Partial) -> bool:
        _, centre, _, m2 = total
        square, least = m2 / self.length + self.eps, centre * _LEAST_SPREAD[self.real]
        return self._is_in_range(square) & bool(square >= least * least)

    def scaler(self, partial: Partial, total: Partial) -> Scaler:
        own, (_, centre, residual, m2) = partial[1], total
        rest = residual / self.length
        factor = ox.rsqrt(max(m2 / self.length - rest * rest, 0) + self.eps)
        offset = (own - centre - rest) * factor
        return lambda x: ox.fma(x - own, factor, offset)


@dataclass(frozen=True)
class HalfLayerNorm(LayerNorm):
    """For 16-bit elements, which need not be added up again once they are centred.

    Their sum in f32 is exact unless their sizes differ, and then its error is far below the spread.
    """

    has_exact_sum: ClassVar[bool] = True


def _tree(op: Operator, numbers: Sequence[Number]) -> Number:
    half = len(numbers) // 2
    return op(_tree(op, numbers[:half]), _tree(op, numbers[half:])) if half else numbers[0]


def _sum(numbers: Sequence[Number], group: AllReduce = single_thread) -> Number:
    return group(operator.add, _tree(operator.add, numbers))


def _sum_valid(numbers: Sequence[Number], valid: Sequence[bool]) -> Number:
    return _sum([x if is_valid else type(x)(0) for x, is_valid in zip(numbers, valid, strict=True)])


def _sum_squares(vector: Vector) -> Number:
    total = vector[0] * vector[0]
    for number in ox.unroll(vector[1:]):
        total = ox.fma(number, number, total)
    return total


def _exp(number: Number) -> Number:
    return math.exp(number) if isinstance(number, ox.f64) else math.exp2(number * _LOG2_E)
