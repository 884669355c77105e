"""`histogram` and `bincount`: NumPy's rules for their arguments and dtypes."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective import ordering
from oxide.kernels.collective.heuristics import device_reduce
from oxide.kernels.collective.monoid import Total
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.data_dependent import read, trimmed, waiting
from oxide.kernels.dispatch.dtypes import (
    DType,
    accumulator_dtype,
    common_dtype,
    is_float,
    is_real,
)
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import maximum, round_up
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.histograms.binning import (
    MAX_BINS,
    EqualBins,
    Extremes,
    GivenEdges,
    OwnValue,
    Precision,
    Rule,
    for_range,
)
from oxide.kernels.histograms.heuristics import Problem, guessed_bins, launch_histogram, tables_for
from oxide.kernels.histograms.sums import MAX_WEIGHTS

_I64, _F64 = np.dtype(ox.i64), np.dtype(ox.f64)
_MAX_LENGTH = 2**60 - 1
"""Of an array of 8-byte numbers."""


def histogram(
    x: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Any = None,
    *,
    variant: str | None = None,
) -> Any:
    """`(counts, edges)` of all the elements of `x`, as `numpy.histogram` gives them.

    `bins` is a number of equal bins over `range`, which is by default from the least element to the
    greatest, or an array of ascending edges. Only the last bin includes its right edge. Counts are
    i64s. With `weights`, of the shape of `x`, each is an exact sum that is then rounded to their
    dtype. With `density`, they are scaled to integrate to 1, in f64. The call does not wait for
    the device.

    Raises:
        ValueError: `bins` is not positive, `range` descends or is not finite, the shapes differ, or
            there is no such variant. As a kernel's fault: there is no `range` and an element is not
            finite, the edges descend, or their dtype cannot tell those of equal bins apart.
        TypeError: A dtype is not real, or `bins` is neither an integer nor an array.
    """
    arrays = {"x": x} if weights is None else {"x": x, "weights": weights}
    is_weighted, density = weights is not None, bool(density)
    if type(bins) is not int:
        if isinstance(bins, str):
            raise TypeError(f"`bins` must be an integer or an array; {bins!r} is not supported")
        if isinstance(bins, Sequence) or getattr(bins, "ndim", 0) > 0:
            arrays["bins"] = [*bins] if isinstance(bins, Sequence) else bins
            return call(_plan_given_edges, arrays, None, variant, density, cooperative=is_weighted)
        bins = _integer(bins, "`bins` must be an integer or an array")
    ends = () if range is None else _ends(range)
    # Equal numbers of two types, and the two zeros, give different edges.
    kinds = ends and (type(ends[0]), type(ends[1]), not ends[1] and str(ends[1]))
    options = density, bins, ends, kinds
    return call(_plan_equal_bins, arrays, None, variant, *options, cooperative=is_weighted)


def bincount(x: Any, weights: Any = None, minlength: int = 0, *, variant: str | None = None) -> Any:
    """How often each of 0, 1, 2, ... occurs in the 1-d `x`, as `numpy.bincount` gives it.

    The result reaches the greatest element, and has at least `minlength` counts, so the call waits
    for the device. With `weights`, each is the exact sum of its weights, rounded once to f64.

    Raises:
        ValueError: An element or `minlength` is negative, an array is not 1-d, the lengths differ,
            or there is no such variant.
        TypeError: `x` holds neither integers nor bools, `weights` is not real, or `minlength` is
            not an integer.
        CaptureError: A graph is being captured.
    """
    minlength = _integer(minlength, "`minlength` must be an integer")
    if not 0 <= minlength <= _MAX_LENGTH:
        raise ValueError(f"`minlength` must not be negative, or too big for an array: {minlength}")
    if isinstance(x, list | tuple) and not x:
        x = np.zeros(0, _I64)
    arrays = {"x": x} if weights is None else {"x": x, "weights": weights}

    def steps(*given: Any) -> Any:
        named = dict(zip(arrays, given, strict=True))
        count = partial(call, _plan_bincount, named, None, variant, cooperative=len(given) > 1)
        counts, found = count(minlength, False)
        if not len(given[0]):
            return counts
        greatest = int(read(found, assumed=len(counts) - 1))
        if greatest >= 2**63:
            raise ValueError(f"`x` must have no negative elements, but has {greatest - 2**64}")
        if greatest >= _MAX_LENGTH:
            raise ValueError(f"`x` has the element {greatest}, so the result would be too big")
        length = max(greatest + 1, minlength)
        if length <= len(counts):
            return trimmed(counts, length)
        del counts
        # Lengths that are close share a plan.
        return count(round_up(length, 1 << max(length.bit_length() - 4, 0)), True, length=length)[0]

    return waiting("bincount", steps, arrays)


def _integer(number: Any, rule: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{rule}, not {type(number).__name__}") from None


def _ends(given: Any) -> tuple[Number, Number]:
    """Python's numbers stay so, since NumPy promotes them differently from its own."""
    rule = "`range` must be two real numbers, not {!r}"
    try:
        first, last = given
    except (TypeError, ValueError) as error:
        raise type(error)(rule.format(given)) from None
    if type(first) in (int, float) and type(last) in (int, float):
        return first, last
    ends = [end if type(end) in (int, float) else np.asarray(end)[()] for end in (first, last)]
    for end in ends:
        if type(end) not in (int, float) and not (
            isinstance(end, np.generic) and is_real(end.dtype)
        ):
            raise TypeError(rule.format(given))
    return ends[0], ends[1]


def _plan_equal_bins(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: None,
    density: bool,
    bins: int,
    ends: tuple[Number, ...],
    kinds: tuple[object, ...],
) -> Candidates:
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    dtype = np.dtype(ox.u8) if inputs[0].dtype.kind == "b" else inputs[0].dtype
    if ends or not inputs[0].size:
        given = for_range(dtype, *(ends or (0, 1)))
        return _candidates(device, inputs, density, bins, given.edge.dtype, lambda *_: given)
    real = Precision.of(dtype if is_float(dtype) else _F64)

    def measured(plan: Plan, x: rt.ArrayView, *rest: rt.ArrayView) -> Rule:
        found, wide = plan.workspace((2,), dtype), accumulator_dtype(dtype)
        worst = (np.inf, -np.inf) if is_float(dtype) else (np.iinfo(wide).max, np.iinfo(wide).min)
        monoid = Extremes(tuple(map(wide.type, worst)))
        device_reduce(plan, monoid, x, tuple(range(x.ndim)), found[0, ...], found[1, ...])
        return EqualBins(None, found, real, real, real)

    return _candidates(device, inputs, density, bins, real.dtype, measured)


def _plan_given_edges(
    device: rt.DeviceInfo, inputs: Sequence[rt.ArrayView], out: None, density: bool
) -> Candidates:
    *data, edges = inputs
    if edges.ndim != 1:
        raise ValueError("`bins` must be 1d, when an array")
    common = common_dtype(data[0].dtype, edges.dtype)

    def searched(plan: Plan, *views: rt.ArrayView) -> Rule:
        return GivenEdges(views[-1], common)

    return _candidates(device, data, density, edges.size - 1, edges.dtype, searched)


def _candidates(
    device: rt.DeviceInfo,
    data: Sequence[rt.ArrayView],
    density: bool,
    bins: int,
    edge: DType,
    make_rule: Callable[..., Rule],
) -> Candidates:
    """A histogram's. `make_rule(plan, *inputs)` may add launches. With no edges, `bins` is -1."""
    if bins > MAX_BINS:
        raise ValueError(f"a histogram can have at most {MAX_BINS} bins, not {bins}")
    _check_weights(data)
    shape, dtype = (maximum(bins, 0),), data[1].dtype if len(data) > 1 else _I64

    def variant(table: str, plan: Plan, *views: rt.ArrayView) -> None:
        *inputs, out, edges = views
        counts = plan.workspace(shape, dtype) if density else out
        problem = Problem(views[: len(data)], *shape)
        launch_histogram(plan, table, problem, make_rule(plan, *inputs), counts, edges)
        if density:
            total = plan.workspace((), _F64)
            device_reduce(plan, Total(operator.add, _F64, (ox.f64(0),)), counts, (0,), total)
            plan.map(_density, [counts, edges[:-1], edges[1:], total], [out])

    outputs = [(shape, _F64 if density else dtype), ((bins + 1,), edge)]
    tables = tables_for(device, Problem(tuple(data), *shape))
    return Candidates(outputs, {table: partial(variant, table) for table in tables})


def _density(count: Number, left: Number, right: Number, total: ox.f64) -> tuple[ox.f64]:
    # Subtracting integers as u64s cannot overflow, since they ascend.
    width = right - left if ordering.is_float(left) else ox.u64(right) - ox.u64(left)
    return (ox.f64(count) / ox.f64(width) / total,)


def _plan_bincount(
    device: rt.DeviceInfo, inputs: Sequence[rt.ArrayView], out: None, bins: int, is_known: bool
) -> Candidates:
    """The counts in `bins` bins, or in a guess if that says little, and the greatest element."""
    x = inputs[0]
    if x.dtype.kind not in "biu":
        raise TypeError(f"`x` must hold bools or integers, not {x.dtype}")
    if x.ndim != 1:
        raise ValueError(f"`x` must be 1-d, but has shape {x.shape}")
    _check_weights(inputs)
    if x.size and bins <= 1 and not is_known:
        bins = guessed_bins(device, Problem(tuple(inputs), 0))
    rule = OwnValue(np.dtype(ox.u64 if x.dtype.itemsize == 8 or bins > MAX_BINS else ox.u32))

    def variant(table: str, plan: Plan, *views: rt.ArrayView) -> None:
        launch_histogram(plan, table, Problem(views[:-2], bins), rule, *views[-2:])

    outputs = [((bins,), _F64 if len(inputs) > 1 and x.size else _I64), ((), np.dtype(ox.u64))]
    tables = tables_for(device, Problem(tuple(inputs), bins))
    return Candidates(outputs, {table: partial(variant, table) for table in tables})


def _check_weights(data: Sequence[rt.ArrayView]) -> None:
    x, *weights = data
    if weights and weights[0].shape != x.shape:
        raise ValueError(f"`weights` has shape {weights[0].shape}, but `x` has shape {x.shape}")
    if weights and x.size > MAX_WEIGHTS:
        raise ValueError(f"at most {MAX_WEIGHTS} elements can have weights, not {x.size}")
