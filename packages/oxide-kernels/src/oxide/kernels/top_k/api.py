"""`topk`, and the checks of its arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType, require_out
from oxide.kernels.dispatch.frame import Outputs, call
from oxide.kernels.dispatch.operands import integer_axis
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.top_k.heuristics import Method, Problem, variants_for


def topk(
    x: Any,
    k: int,
    axis: int = -1,
    *,
    largest: bool = True,
    out: tuple[Any, Any] | None = None,
    variant: str | None = None,
) -> tuple[Any, Any]:
    """The `k` largest or smallest elements along `axis`, best first, and their i64 indices.

    A tie goes to the lower index. NaN is greater than any number, and -0.0 ties with 0.0.

    Raises:
        TypeError: `x` is not real, `k` or `axis` is not an integer, or `out` is not a pair of
            arrays with the results' dtypes.
        ValueError: There is no such axis, `k` is negative or more than its length, or `out` has
            another shape.
    """
    if isinstance(k, bool | np.bool_) or not hasattr(k, "__index__"):
        raise TypeError(f"`k` must be an integer, not {type(k).__name__}")
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("`out` must be a pair of arrays, for the values and the indices")
    options = rt.symbolic.index(k), integer_axis(axis), bool(largest)
    outputs = None if out is None else Outputs(out)
    values, indices = call(_plan, {"x": x}, outputs, variant, *options, cooperative=True)
    return values, indices


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: tuple[DType, DType] | None,
    k: int,
    axis: int,
    largest: bool,
) -> Candidates:
    (x,) = inputs
    axis = normalize_axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"`k` must be from 0 to the axis's length of {x.shape[axis]}, not {k}")
    if out is not None:
        require_out(out[0], x.dtype, "`x`")
        require_out(out[1], np.dtype(ox.i64), "an index")

    def variant(method: Method, plan: Plan, *views: rt.ArrayView) -> None:
        method(plan, Problem.along(axis, largest, *views))

    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    methods = variants_for(x, x.shape[axis], rt.symbolic.maximum(k, 1))
    variants = {name: partial(variant, method) for name, method in methods.items()}
    return Candidates([(shape, x.dtype), (shape, np.dtype(ox.i64))], variants)
