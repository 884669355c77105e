"""The rules that give an element its bin: equal bins, given edges, or its own value.

A rule is a kernel argument. Its `binner` gives each element an unsigned *slot*, which is the bin's
index, or at least the number of bins for an element that is in none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.binary_search import partition_point
from oxide.kernels.collective.monoid import Element, Monoid, Partial
from oxide.kernels.collective.ordering import is_float, precedes
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType

MAX_BINS = 2**31 - 2
"""Of a histogram, whose slots are u32s."""
_OUTSIDE = ox.u32(2**32 - 1)


class Precision(NamedTuple):
    """A float type in which NumPy does a step, and the bounds of one rounding's error in it."""

    dtype: DType
    relative: float
    absolute: float

    @staticmethod
    def of(dtype: DType) -> "Precision":
        zero, one, two = map(dtype.type, (0, 1, 2))
        epsilon = float(np.nextafter(one, two)) - 1
        return Precision(dtype, epsilon / 2, float(np.nextafter(zero, one)))


class Interval(NamedTuple):
    """A histogram's range, in each of the types in which NumPy uses it."""

    least: Number
    greatest: Number
    """The elements that are counted lie between these two, which have the elements' type."""
    start: Number
    stop: Number
    """The ends of the `linspace`."""
    origin: Number
    width: Number
    """An element less `origin`, over `width`, is NumPy's estimate of its place in the range."""


class EqualBins(NamedTuple):
    """Bins of one width. The edges and the slots are NumPy's to the bit, so no sum may be fused."""

    given: Interval | None
    extremes: ox.Array | None
    """If no range is given, the least and the greatest element."""
    spacing: Precision
    """That of `linspace`."""
    edge: Precision
    quotient: Precision

    def binner(self, bins: int) -> "EqualBinner":
        return EqualBinner(self, self._interval(), bins)

    def write_edges(self, edges: ox.Mut) -> None:
        if self.extremes is not None:
            least, greatest = float(self.extremes[0]), float(self.extremes[1])
            if not (math.isfinite(least) and math.isfinite(greatest)):
                raise ValueError(f"autodetected range of [{least}, {greatest}] is not finite")
        bins = len(edges) - 1
        binner = self.binner(bins)
        for index in ox.grid.stride(bins + 1):
            edges[index] = edge = binner.edge(index)
            if index < bins and not edge < binner.edge(index + 1):
                raise ValueError(
                    f"Too many bins for data range. Cannot create {bins} finite-sized bins."
                )

    def _interval(self) -> Interval:
        if self.given is not None:
            return self.given
        assert self.extremes is not None
        least, greatest, real = self.extremes[0], self.extremes[1], self.edge.dtype.type
        start, stop = real(least), real(greatest)
        if least == greatest:
            start, stop = start - real(0.5), stop + real(0.5)
        width = stop - start
        if not is_float(least) and least != greatest:
            width = real(ox.u64(greatest) - ox.u64(least))
        return Interval(least, greatest, start, stop, start, width)


def for_range(dtype: DType, first: Number, last: Number) -> EqualBins:
    """The rule for a given range, whose types NumPy's promotion decides."""
    if first > last:
        raise ValueError("max must be larger than min in range parameter.")
    if not (np.isfinite(first) and np.isfinite(last)):
        raise ValueError(f"supplied range of [{first}, {last}] is not finite")
    if first == last:
        first, last = first - 0.5, last + 0.5
    with np.errstate(all="ignore"):
        own, edge = np.result_type(first, last), np.result_type(first, last, np.empty(0, dtype))
        spacing, edge = (
            each if dtypes.is_float(each) else np.dtype(ox.f64) for each in (own, edge)
        )
        if dtypes.is_float(own):
            width = own.type(last) - own.type(first)
        else:
            width = np.dtype(f"u{own.itemsize}").type(int(last) - int(first))
        quotient = dtypes.common_dtype(edge, width.dtype)
        interval = Interval(
            *_counted(dtype, first, last),
            *(spacing.type(first), spacing.type(last), edge.type(first), quotient.type(width)),
        )
    return EqualBins(interval, None, *map(Precision.of, (spacing, edge, quotient)))


def _counted(dtype: DType, first: Number, last: Number) -> tuple[Number, Number]:
    """The least and the greatest of the dtype that NumPy's comparisons find within the range."""
    kind = dtype.type
    if dtypes.is_float(dtype):
        if (top := kind(np.inf)) != np.inf:  # f8e4m3 has no infinity, and overflows to NaN.
            import ml_dtypes

            top = ml_dtypes.finfo(dtype).max  # type: ignore[no-untyped-call]
        least, greatest = (
            kind(end) if kind(end) == kind(end) else top if end > 0 else -top
            for end in (first, last)
        )
        return (
            np.nextafter(least, top) if least < first else least,
            np.nextafter(greatest, -top) if greatest > last else greatest,
        )

    def first_that(passes: Callable[[Number], bool]) -> int:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) + 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if passes(kind(middle)) else (middle + 1, high)
        return low

    begin, end = first_that(lambda x: x >= first), first_that(lambda x: x > last)
    return (kind(begin), kind(end - 1)) if begin < end else (kind(1), kind(0))


class EqualBinner:
    """It computes each edge where it needs one, which takes no memory however many there are.

    Attributes:
        is_regular: The bins are so much wider than all rounding errors that `quick_slot` is `slot`.
    """

    def __init__(self, rule: EqualBins, interval: Interval, bins: int) -> None:
        self.interval, self.bins, self.real = interval, bins, rule.edge.dtype.type
        self.step = (interval.stop - interval.start) / rule.spacing.dtype.type(bins)
        self.wide = ox.f64 if self.real is ox.f64 else ox.f32
        self.first, last = (self.wide(self.real(end)) for end in (interval.start, interval.stop))
        self.scale = self.wide(bins) / (last - self.first)

        # Each error is a share of the range, counting every rounding on the way.
        span = float(last) - float(self.first)
        offset = max(abs(float(self.first)), abs(float(last))) / span
        underflow = (rule.spacing.absolute * bins + 2 * rule.edge.absolute) / span
        both = (
            rule.spacing.relative * (4 + 3 * offset) + rule.edge.relative * 2 * offset + underflow
        )
        ours = both + 4 * (2.0**-53 if self.wide is ox.f64 else 2.0**-24)
        numpys = both + rule.edge.relative + 3 * rule.quotient.relative
        is_finite = math.isfinite(self.real(last - self.first)) and 0 < self.scale < math.inf
        self.is_regular = bool(is_finite and ours * bins < 0.49 and numpys * bins < 0.98)

    def edge(self, index: int) -> Number:
        is_last = index == self.bins
        return self.real(self.interval.stop) if is_last else self._inner(type(self.step)(index))

    def slot(self, x: Number) -> ox.u32:
        """NumPy's way: an estimate, which the edges then correct by at most one bin."""
        if not self._is_counted(x):
            return _OUTSIDE
        value, width = self.real(x), self.interval.width
        quotient = type(width)
        estimate = quotient(value - self.interval.origin) / width * quotient(self.bins)
        if not -1 < float(estimate) < self.bins + 1:  # NumPy fails here.
            return _search(self.edge, self.bins, value)
        index = min(int(ox.i32(estimate)), self.bins - 1)
        index -= int(value < self.edge(index))
        if index < self.bins - 1 and value >= self.edge(index + 1):
            index += 1
        return ox.u32(ox.i64(index))

    def quick_slot(self, x: Number) -> ox.u32:
        """The element's side of the nearest edge, with no branch, division or integer cast."""
        value, wide = self.real(x), self.wide
        # Adding this leaves the nearest integer in the low bits.
        shifter = wide(1.5 * 2.0**52 if wide is ox.f64 else 1.5 * 2.0**23)
        shifted = ox.fma(wide(value) - self.first, self.scale, shifter)
        if wide is ox.f64:
            nearest = ox.i32(shifted.view(ox.i64))
        else:
            nearest = ox.i32(shifted.view(ox.u32) - shifter.view(ox.u32))
        index = shifted - shifter
        if type(self.step) is ox.f64 and wide is ox.f32:
            # Widening by bits spares the conversion unit, which has an eighth of the rate.
            index = (ox.u64(ox.u32(nearest)) | ox.f64(2.0**52).view(ox.u64)).view(ox.f64) - 2.0**52
        below = ox.i32(value < self._inner(type(self.step)(index)))
        slot = ox.u32(min(nearest - below, ox.i32(ox.i64(self.bins - 1))))
        return slot if self._is_counted(x) else _OUTSIDE

    def _inner(self, index: Number) -> Number:
        return self.real(index * self.step + self.interval.start)

    def _is_counted(self, x: Number) -> bool:
        return bool((x >= self.interval.least) & (x <= self.interval.greatest))


class GivenEdges(NamedTuple):
    """Bins between ascending edges, which are compared with the elements in a `common` dtype."""

    edges: ox.Array
    common: DType

    def binner(self, bins: int) -> "GivenEdges":
        return self

    def write_edges(self, edges: ox.Mut) -> None:
        for index in ox.grid.stride(len(edges)):
            edges[index] = edge = self.edges[index]
            if index and precedes(edge, self.edges[index - 1]):
                raise ValueError("`bins` must increase monotonically, when an array")

    def slot(self, x: Number) -> ox.u32:
        kind = self.common.type
        return _search(lambda index: kind(self.edges[index]), len(self.edges) - 1, kind(x))


class OwnValue(NamedTuple):
    """`bincount`'s rule. A negative element gets a slot whose top bit is set."""

    word: DType

    def binner(self, bins: int) -> "OwnValue":
        return self

    def write_edges(self, edges: ox.Mut) -> None:
        """There are none."""

    def slot(self, x: Number) -> Number:
        return self.word.type(x)


Rule = EqualBins | GivenEdges | OwnValue


def _search(edge: Callable[[int], Number], bins: int, value: Number) -> ox.u32:
    """The slot among ascending edges. The last bin is closed."""
    passed = partition_point(lambda index: not precedes(value, edge(index)), 0, bins)
    return _OUTSIDE if precedes(edge(bins), value) else ox.u32(ox.i64(passed - 1))


@dataclass(frozen=True)
class Extremes(Monoid):
    """The least and the greatest element, in one read. A NaN is both."""

    identity: Partial

    is_commutative = True

    def lift(self, element: Element) -> Partial:
        return (type(self.identity[0])(element[0]),) * 2

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return np.minimum(earlier[0], later[0]), np.maximum(earlier[1], later[1])
