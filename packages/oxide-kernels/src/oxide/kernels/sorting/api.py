"""`sort` and `argsort`: NumPy's rules for axes, and the dtype of a user's key."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType, is_real
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import one_axis
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.sorting.heuristics import Method, Problem, methods
from oxide.kernels.sorting.keys import Order

Key = Callable[[Any], Any]


def sort(
    x: Any,
    axis: int | None = -1,
    *,
    descending: bool = False,
    key: Key | None = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """`x` sorted along `axis`, or flattened first if that is `None`.

    Elements that tie keep their order, also when `descending`. A NaN is greater than any number,
    and -0.0 ties with 0.0. With a `key`, elements are ordered by the number `key(element)`.

    Raises:
        AxisError: The axis is out of range.
        ValueError: `out` has the wrong shape or cannot be written, or there is no such variant.
        TypeError: A dtype is not real, the axis is not an integer, or `key` is not a function that
            gives a real number.
        CompileError: `key` cannot be compiled.
    """
    return _sort(x, False, axis, descending, key, out, variant)


def argsort(
    x: Any,
    axis: int | None = -1,
    *,
    descending: bool = False,
    key: Key | None = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The i64 indices along `axis` of what `sort` gives for the same arguments.

    Raises as `sort` does, and `ValueError` for more than 2**32 elements along the axis, or for an
    `out` that cannot hold every index.
    """
    return _sort(x, True, axis, descending, key, out, variant)


def launch_argsort(
    plan: Plan, x: rt.ArrayView, out: rt.ArrayView, descending: bool = False
) -> None:
    """Add an `argsort` along the last axis to another family's plan, whose call is cooperative."""
    if out.size:
        found = _plan(plan.device, [x], out.dtype, True, -1, descending).variants
        next(iter(found.values()))(plan, x, out)


def _sort(
    x: Any, indices: bool, axis: Any, descending: Any, key: Any, out: Any, variant: str | None
) -> Any:
    if key is not None and not callable(key):
        raise TypeError(f"`key` must be a function, not {type(key).__name__}")
    options, custom = (indices, one_axis(axis), bool(descending)), () if key is None else (key,)
    return call(_plan, {"x": x}, out, variant, *options, custom=custom, cooperative=True)


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    indices: bool,
    axis: int | None,
    descending: bool,
    key: Key | None = None,
) -> Candidates:
    (x,) = inputs
    if indices and not x.ndim and axis in (0, -1):  # As in NumPy, whose `sort` refuses it.
        axis = None
    along = None if axis is None else normalize_axis_index(axis, x.ndim)
    shape = (x.size,) if along is None else x.shape
    length = shape[along or 0]
    if indices and out is not None and (out.kind not in "iu" or np.iinfo(out).max < length - 1):
        raise ValueError(f"an `out` of {out} cannot hold every index")
    order = Order.of(x.dtype if key is None else _key_dtype(key, x.dtype), descending, key)

    def variant(method: Method, plan: Plan, x: rt.ArrayView, out: rt.ArrayView) -> None:
        method(plan, Problem(order, indices, x, out).along(along))

    found = methods(device, order, indices, length)
    variants = {name: partial(variant, method) for name, method in found.items()}
    return Candidates([(shape, np.dtype(ox.i64) if indices else x.dtype)], variants)


def _key_dtype(key: Key, element: DType) -> DType:
    found = ox.result_type(key, element)
    if found is None:  # It always raises, as the launch will report.
        return element
    if not isinstance(found, np.dtype) or not is_real(found):
        raise TypeError("`key` must give one real number")
    return found
