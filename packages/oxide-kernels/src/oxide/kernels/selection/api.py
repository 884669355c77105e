"""`select`, `nonzero`, `unique`, `take` and `searchsorted`: NumPy's rules, and the host's steps."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.data_dependent import read, trimmed, waiting
from oxide.kernels.dispatch.dtypes import DType, common_dtype, require_number, require_out
from oxide.kernels.dispatch.frame import call, chosen
from oxide.kernels.dispatch.indexing import FastUnravel
from oxide.kernels.dispatch.operands import one_axis
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.selection import heuristics
from oxide.kernels.selection.compaction import SAMPLE_THREADS, Criterion, Nonzero, Passing, RunHeads
from oxide.kernels.selection.search import insertion_point
from oxide.kernels.sorting.api import sort

Predicate = Callable[[Any], Any]
Kind = Literal["select", "nonzero", "unique", "unique with counts"]

_INDEX = np.dtype(ox.i64)
_WHOLE_FIRST = {"whole": False, "sampled": True}
_SAMPLED_FIRST = {"sampled": True, "whole": False}


def select(predicate: Predicate, x: Any, *, variant: str | None = None) -> Any:
    """The elements of `x` for which `predicate` is true, flat and in C order.

    The call waits for the device, since the result's length depends on the data. `predicate` may
    be called more than once for an element.

    Raises:
        TypeError: `predicate` is not a function that gives one number, or `x` holds no numbers.
        CompileError: `predicate` cannot be compiled, or the call is being compiled ahead of time.
        CaptureError: A graph is being captured.
    """
    if not callable(predicate):
        raise TypeError(f"`predicate` must be a function, not {type(predicate).__name__}")

    def steps(x: Any) -> Any:
        return _compacted("select", x, _is_sampled("select", x, variant), predicate)[0]

    return waiting("select", steps, {"x": x}, require_number)


def nonzero(x: Any, *, variant: str | None = None) -> tuple[Any, ...]:
    """For each axis, the i64 indices of the elements that are not zero, in C order.

    It waits and raises as `select` does, and raises `ValueError` if `x` has no axes.
    """

    def steps(x: Any) -> tuple[Any, ...]:
        if not x.shape:
            raise ValueError("`x` must have at least one axis")
        return _compacted("nonzero", x, _is_sampled("nonzero", x, variant))

    found: tuple[Any, ...] = waiting("nonzero", steps, {"x": x}, require_number)
    return found


def unique(x: Any, return_counts: bool = False, *, variant: str | None = None) -> Any:
    """The distinct elements of `x` in rising order, or those and the i64 count of each.

    All NaNs count as one value, which comes last, and -0.0 and 0.0 as one. Of equal elements, the
    first in C order is given. It waits and raises as `select` does, and takes only real dtypes.
    """
    kind: Kind = "unique with counts" if return_counts else "unique"

    def steps(x: Any) -> Any:
        is_sampled = _is_sampled(kind, x, variant)
        found = _compacted(kind, sort(x, None), is_sampled)
        return found if return_counts else found[0]

    return waiting("unique", steps, {"x": x})


def take(
    x: Any, indices: Any, axis: int | None = None, *, out: Any = None, variant: str | None = None
) -> Any:
    """The elements at `indices` along `axis`, or in the flattened `x`, as `numpy.take` gives them.

    A negative index counts from the end. `x` may hold numbers or records.

    Raises:
        IndexError: An index is out of range. That is a kernel's fault, so for device arrays it may
            be raised only by the next wait, and the result is then unspecified.
        AxisError: The axis is out of range.
        TypeError: `indices` does not hold integers, or `out` has another dtype than `x`.
        ValueError: `out` has the wrong shape or cannot be written.
    """
    if isinstance(indices, list | tuple) and not np.size(indices):
        indices = np.asarray(indices, _INDEX)
    arrays = {"x": x, "indices": indices}
    return call(_plan_take, arrays, out, variant, one_axis(axis), require=_require_element)


def searchsorted(
    sorted: Any, values: Any, side: str = "left", *, out: Any = None, variant: str | None = None
) -> Any:
    """For each of `values`, the i64 index in the 1-d `sorted` at which it keeps the order.

    That is the first such index, or with `side="right"` the last. Both arrays are compared in their
    promoted dtype, and a NaN is greater than any number.

    Raises:
        ValueError: `sorted` is not 1-d, `side` is neither, or `out` has the wrong shape.
        TypeError: A dtype is not real, or `out` is not of i64.
    """
    if side not in ("left", "right"):
        raise ValueError(f"`side` must be 'left' or 'right', not {side!r}")
    return call(_plan_search, {"sorted": sorted, "values": values}, out, variant, side == "right")


def _is_sampled(kind: Kind, x: Any, variant: str | None) -> bool:
    view = rt.view(x)
    most = view.size * sum(dtype.itemsize for dtype in _result_dtypes(kind, view))
    return chosen(_SAMPLED_FIRST if most >= heuristics.MIN_SAMPLED_BYTES else _WHOLE_FIRST, variant)


def _compacted(kind: Kind, x: Any, is_sampled: bool, *custom: Predicate) -> tuple[Any, ...]:
    """Each output of a compaction, with room from a sample or else for every element."""
    capacity = size = math.prod(x.shape)
    if is_sampled and size:
        counted = call(
            _plan_sample, {"x": x}, None, None, kind, custom=custom, require=require_number
        )
        hits = read(counted, assumed=SAMPLE_THREADS // 2).tolist()
        capacity = heuristics.capacity(size, sum(hits), len(hits) * SAMPLE_THREADS)
    is_first = True
    while True:
        *outputs, counted = compact_once(kind, x, capacity, *custom)
        count = int(read(counted, assumed=capacity))
        if count <= capacity:
            return tuple([trimmed(output, count) for output in outputs])
        del outputs
        # Only a predicate that changes its answers can overflow twice.
        capacity, is_first = count if is_first else size, False


def compact_once(kind: Kind, x: Any, capacity: int, *custom: Predicate) -> Any:
    """The outputs, with room for `capacity` results, and the count of all. It does not wait."""
    options: dict[str, Any] = {"custom": custom, "require": require_number, "length": capacity}
    return call(_plan_compaction, {"x": x}, None, None, kind, cooperative=True, **options)


def _result_dtypes(kind: Kind, x: rt.ArrayView) -> list[DType]:
    if kind == "nonzero":
        return [_INDEX] * x.ndim
    return [x.dtype, _INDEX] if kind == "unique with counts" else [x.dtype]


def _criterion(kind: Kind, x: rt.ArrayView, predicate: Predicate | None) -> Criterion:
    if predicate is None:
        shape = tuple(max(length, 1) for length in x.shape)
        return Nonzero(FastUnravel.of(shape)) if kind == "nonzero" else RunHeads()
    # With no result, it always raises, as the launch will report.
    if not isinstance(ox.result_type(predicate, x.dtype), np.dtype | None):
        raise TypeError("`predicate` must give one bool or number")
    return Passing(predicate)


def _plan_sample(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: None,
    kind: Kind,
    predicate: Predicate | None = None,
) -> Candidates:
    criterion = _criterion(kind, inputs[0], predicate)

    def variant(plan: Plan, x: rt.ArrayView, hits: rt.ArrayView) -> None:
        heuristics.launch_sample(plan, criterion, x, hits)

    hits = (heuristics.sample_ctas(inputs[0].size),), np.dtype(ox.i32)
    return Candidates([hits], {"strata": variant})


def _plan_compaction(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: None,
    kind: Kind,
    predicate: Predicate | None = None,
) -> Candidates:
    criterion = _criterion(kind, inputs[0], predicate)

    def variant(plan: Plan, x: rt.ArrayView, *outputs: rt.ArrayView) -> None:
        *results, count = outputs
        if not x.size:
            plan.map(_zero, [], [count])
            return
        heuristics.launch_compaction(plan, criterion, x, results, count)
        if kind == "unique with counts":
            heuristics.launch_run_lengths(plan, x, results[1], count)

    results = [((inputs[0].size,), dtype) for dtype in _result_dtypes(kind, inputs[0])]
    return Candidates([*results, ((), _INDEX)], {"waves": variant})


def _zero() -> tuple[int]:
    return (0,)


def _require_element(dtype: DType, name: str) -> None:
    if dtype.fields is None:
        require_number(dtype, name)


def _plan_take(
    device: rt.DeviceInfo, inputs: Sequence[rt.ArrayView], out: DType | None, axis: int | None
) -> Candidates:
    x, indices = inputs
    if indices.dtype.kind not in "biu":
        raise TypeError(f"`indices` must hold integers, not {indices.dtype}")
    require_out(out, x.dtype, "`x`")
    shape, length, along = indices.shape, x.size, None
    if axis is not None:
        axis = normalize_axis_index(axis, max(x.ndim, 1))
        if x.ndim > 1:
            shape, length, along = (
                (*x.shape[:axis], *shape, *x.shape[axis + 1 :]),
                x.shape[axis],
                axis,
            )
    if not length and all(shape):
        raise IndexError("cannot take an element from an axis of length 0")
    variant = partial(heuristics.launch_gather, axis=along)
    return Candidates([(shape, x.dtype)], {"vectors": variant})


def _plan_search(
    device: rt.DeviceInfo, inputs: Sequence[rt.ArrayView], out: DType | None, after_ties: bool
) -> Candidates:
    x, values = inputs
    if x.ndim != 1:
        raise ValueError(f"`sorted` must have one axis, not {x.ndim}")
    require_out(out, _INDEX, "an index")
    promoted = common_dtype(x.dtype, values.dtype)

    def variant(plan: Plan, x: rt.ArrayView, values: rt.ArrayView, out: rt.ArrayView) -> None:
        search = _after_ties if after_ties else _before_ties
        plan.map(partial(search, x, promoted), [values], [out])

    return Candidates([(values.shape, _INDEX)], {"elements": variant})


def _before_ties(x: ox.Array, promoted: DType, value: Number) -> tuple[int]:
    return (insertion_point(x, promoted.type(value), False, 0, len(x)),)


def _after_ties(x: ox.Array, promoted: DType, value: Number) -> tuple[int]:
    return (insertion_point(x, promoted.type(value), True, 0, len(x)),)
