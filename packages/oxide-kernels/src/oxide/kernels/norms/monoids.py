"""In kernels: the arithmetic of each function, whichever way a row is read.

Any part of a row has a *summary*, and summaries merge, so a row's threads meet only once. A
*scaler* turns elements into results, given the summaries of their part and of the whole row. It
starts with the same steps as `summarise`, which the compiler then does once.

A norm's summary may be out of range. Its row then goes through `rescaling.py`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

import oxide.lang as ox

Run = Sequence[Any]
"""Adjacent elements of a row."""
Operator = Callable[[Any, Any], Any]
Among = Callable[[Operator, Any], Any]
"""Combines a number from each thread that takes part in a merge, and gives all of them that."""

_LOG2_E = math.log2(math.e)
_LOWEST: dict[type, Any] = {real: np.finfo(real).min for real in (ox.f32, ox.f64)}
_TINY: dict[type, Any] = {real: np.finfo(real).tiny for real in (ox.f32, ox.f64)}
_LEAST_SPREAD: dict[type, Any] = {real: 32 * np.finfo(real).eps for real in (ox.f32, ox.f64)}
"""Over the mean. Below this, the rounding of a centre is a large part of the deviations."""


def alone(op: Operator, number: Any) -> Any:
    """The `Among` of a thread that merges by itself."""
    return number


def _fold(op: Operator, numbers: Sequence[Any]) -> Any:
    half = len(numbers) // 2
    return op(_fold(op, numbers[:half]), _fold(op, numbers[half:])) if half else numbers[0]


def _sum(numbers: Sequence[Any], among: Among = alone) -> Any:
    return among(operator.add, _fold(operator.add, numbers))


def _sum_present(totals: Sequence[Any], present: Sequence[bool]) -> Any:
    return _sum([t if exists else type(t)(0) for t, exists in zip(totals, present, strict=True)])


def _total(runs: Sequence[Run], present: Sequence[bool]) -> Any:
    return _sum_present([_sum(run) for run in runs], present)


def _sum_squares(run: Run) -> Any:
    total = run[0] * run[0]
    for number in ox.unroll(run[1:]):
        total = ox.fma(number, number, total)
    return total


def _exp(number: Any) -> Any:
    return math.exp(number) if isinstance(number, ox.f64) else math.exp2(number * _LOG2_E)


class Exponentials(NamedTuple):
    top: Any
    """The greatest element, but never -inf, which could not be subtracted from itself."""
    total: Any
    """Of `exp(x - top)`."""


@dataclass(frozen=True)
class Softmax:
    real: Any
    """The type to compute in."""

    may_rescale: ClassVar[bool] = False

    def nothing(self) -> Exponentials:
        return Exponentials(_LOWEST[self.real], self.real(0))

    def summarise(self, runs: Sequence[Run], present: Sequence[bool]) -> Exponentials:
        """A run that is not `present` repeats one that is."""
        top = np.fmax(_fold(np.fmax, [x for run in runs for x in run]), _LOWEST[self.real])
        totals = [_sum([_exp(x - top) for x in run]) for run in runs]
        return Exponentials(top, _sum_present(totals, present))

    def merge(self, parts: Sequence[Exponentials], among: Among) -> Exponentials:
        top = among(np.fmax, _fold(np.fmax, [part.top for part in parts]))
        return Exponentials(top, _sum([p.total * _exp(p.top - top) for p in parts], among))

    def scaler(self, part: Exponentials, whole: Exponentials) -> Callable[[Any], Any]:
        factor = _exp(part.top - whole.top) / whole.total
        return lambda x: _exp(x - part.top) * factor


class Squares(NamedTuple):
    total: Any


@dataclass(frozen=True)
class Norm:
    real: Any
    length: Any
    eps: Any

    may_rescale: ClassVar[bool] = True

    def is_in_range(self, mean_square: Any) -> bool:
        """Whether no square has overflowed, and those that have underflowed do not matter."""
        return bool((mean_square >= _TINY[self.real] * 2**16) & (mean_square < math.inf))

    def scaled(self, scale: Any) -> Any:
        """The formula for a row times `scale`. A constant row still needs some of `eps`."""
        eps = np.fmax(self.eps * scale * scale, _TINY[self.real]) if self.eps else self.eps
        return type(self)(self.real, self.length, eps)


@dataclass(frozen=True)
class RmsNorm(Norm):
    rounds: ClassVar[int] = 1
    """How often a rescaled row is summarised, each time about the last one's `mean`."""

    def nothing(self) -> Squares:
        return Squares(self.real(0))

    def summarise(self, runs: Sequence[Run], present: Sequence[bool]) -> Squares:
        return Squares(_sum_present([_sum_squares(run) for run in runs], present))

    def merge(self, parts: Sequence[Squares], among: Among) -> Squares:
        return Squares(_sum([part.total for part in parts], among))

    def mean(self, whole: Squares) -> Any:
        return self.real(0)

    def is_reliable(self, whole: Squares) -> bool:
        return self.is_in_range(whole.total / self.length + self.eps)

    def scaler(self, part: Squares, whole: Squares) -> Callable[[Any], Any]:
        factor = ox.rsqrt(whole.total / self.length + self.eps)
        return lambda x: x * factor


class Moments(NamedTuple):
    size: Any
    centre: Any
    """Near the mean. Rounding it costs nothing, since `first` has the rest."""
    first: Any
    """The sum of `x - centre`."""
    second: Any
    """The sum of their squares."""


@dataclass(frozen=True)
class LayerNorm(Norm):
    rounds: ClassVar[int] = 2

    def nothing(self) -> Moments:
        zero = self.real(0)
        return Moments(zero, zero, zero, zero)

    def summarise(self, runs: Sequence[Run], present: Sequence[bool]) -> Moments:
        size = _sum_present([self.real(len(run)) for run in runs], present)
        centre = _total(runs, present) / size
        centred = [[x - centre for x in run] for run in runs]
        second = _sum_present([_sum_squares(run) for run in centred], present)
        return Moments(size, centre, _total(centred, present), second)

    def merge(self, parts: Sequence[Moments], among: Among) -> Moments:
        size = _sum([part.size for part in parts], among)
        centre = _sum([part.size * part.centre for part in parts], among) / np.fmax(size, 1)
        firsts = [p.first + p.size * (p.centre - centre) for p in parts]
        seconds = [
            p.second + (p.first + first) * (p.centre - centre)
            for p, first in zip(parts, firsts, strict=True)
        ]
        return Moments(size, centre, _sum(firsts, among), _sum(seconds, among))

    def mean(self, whole: Moments) -> Any:
        return whole.centre + whole.first / self.length

    def is_reliable(self, whole: Moments) -> bool:
        square = whole.second / self.length + self.eps
        least = whole.centre * _LEAST_SPREAD[self.real]
        return self.is_in_range(square) & bool(square >= least * least)

    def scaler(self, part: Moments, whole: Moments) -> Callable[[Any], Any]:
        rest = whole.first / self.length
        factor = ox.rsqrt(max(whole.second / self.length - rest * rest, 0) + self.eps)
        offset = (part.centre - whole.centre - rest) * factor
        return lambda x: ox.fma(x - part.centre, factor, offset)


@dataclass(frozen=True)
class NarrowLayerNorm(LayerNorm):
    """For 16-bit elements, which need not be added up again once they are centred.

    Their sum in f32 is exact unless their sizes differ, and then its error is far below the spread.
    """

    def summarise(self, runs: Sequence[Run], present: Sequence[bool]) -> Moments:
        size, centre, _, second = LayerNorm.summarise(self, runs, present)
        return Moments(size, centre, ox.fma(-size, centre, _total(runs, present)), second)


Formula = Any
"""A `Softmax`, an `RmsNorm` or a `LayerNorm`, each of which takes only its own summaries."""
