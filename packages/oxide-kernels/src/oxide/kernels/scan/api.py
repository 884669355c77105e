"""`cumsum`, `cumprod` and `scan`: NumPy's rules for axes and dtypes."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import oxide.runtime as rt
from oxide.kernels.collective.user_operators import accumulated, field_dtypes, is_float_product
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import one_axis
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.scan import heuristics as launching
from oxide.kernels.scan.problem import Problem
from oxide.kernels.scan.rules import Arithmetic, Custom, Product, Rule
from oxide.kernels.structures import structure_of
from oxide.kernels.user_operators import (
    arrays_of,
    like_identity,
    require_functions,
    require_one_shape,
)


def cumsum(
    x: Any,
    axis: int | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The running sum along `axis`, as `numpy.cumsum` gives it, with the same bits on every run.

    With no `axis`, `x` is flattened. Floats narrower than f32 accumulate in f32 and round once.
    The result is `out`, or a new array of the same kind as `x`.

    Raises:
        AxisError: The axis is out of range.
        ValueError: `out` has the wrong shape or cannot be written, or there is no such variant.
        TypeError: A dtype is not real, or the axis is not an integer.
    """
    options = operator.add, one_axis(axis), dtype
    return call(_plan_arithmetic, {"x": x}, out, variant, *options, cooperative=True)


def cumprod(
    x: Any,
    axis: int | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The running product along `axis`, with the dtypes of `numpy.cumprod`.

    A product of floats overflows or underflows only if the whole of it does, whatever the earlier
    ones did. The arguments and the result are those of `cumsum`, and it raises the same.
    """
    options = operator.mul, one_axis(axis), dtype
    return call(_plan_arithmetic, {"x": x}, out, variant, *options, cooperative=True)


def scan(
    op: Callable[[Any, Any], Any],
    x: Any,
    identity: Any,
    *,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    transform: Callable[[Any], Any] | None = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The running result of an associative `op(earlier, later)`, with the same bits on every run.

    `x` is an array, or a tuple of equal-shaped ones whose elements arrive as one tuple. Each goes
    through `transform` first. The result has the structure of `identity`, with an array for each
    number; `out` may stand for a single one. With no `axis`, `x` is flattened. An `exclusive` scan
    leaves each element out of its own result. In `reverse`, the last element is the earliest.

    Raises:
        AxisError: The axis is out of range.
        ValueError: The shapes differ, `out` cannot be written, or there is no such variant.
        TypeError: A dtype is not real, a function is not callable, or `identity` does not have the
            structure of the operands, or has several numbers where there is an `out`.
        OverflowError: `identity` does not fit its dtype.
        CompileError: `op` or `transform` cannot be compiled.
    """
    require_functions(op, transform)
    arrays, element = arrays_of(x)
    options = element, one_axis(axis), bool(exclusive), bool(reverse)
    custom = op, transform, identity
    result = call(_plan_custom, arrays, out, variant, *options, custom=custom, cooperative=True)
    return result if out is not None else like_identity(identity, result)


def _plan_arithmetic(
    device: rt.DeviceInfo, inputs: Any, out: DType | None, op: Any, axis: int | None, dtype: Any
) -> Candidates:
    result = dtypes.total_dtype(inputs[0].dtype, dtype, out)
    if op is operator.mul and dtypes.is_float(result):
        return _job(Product.of(result), inputs, [result], axis)
    return _job(Arithmetic(op, result, dtypes.accumulator_dtype(result)), inputs, [result], axis)


def _plan_custom(
    device: rt.DeviceInfo, inputs: Any, out: DType | None, *options: Any
) -> Candidates:
    element, axis, exclusive, reverse, op, transform, identity = options
    require_one_shape(inputs)
    value = structure_of(identity)
    if out is not None and value.size > 1:
        raise TypeError(f"`out` is one array, but `identity` has {value.size} numbers")
    results = field_dtypes(op, identity, element, [x.dtype for x in inputs], transform, out)
    state = accumulated(identity, results)
    rule: Rule = Custom(op, transform, state, element, value)
    if is_float_product(op, identity, results):
        rule = Product.of(state[0].dtype, transform, element)
    return _job(rule, inputs, results if out is None else [out], axis, exclusive, reverse)


def _job(
    rule: Rule,
    inputs: Sequence[rt.ArrayView],
    results: Sequence[DType],
    axis: int | None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Candidates:
    shape, count = inputs[0].shape, len(inputs)
    if axis is not None:
        axis = normalize_axis_index(axis, max(len(shape), 1))
    if axis is None or not shape:
        shape = (inputs[0].size,)

    def compute(way: str | None, plan: Plan, *views: rt.ArrayView) -> None:
        problem = Problem(rule, views[:count], views[count:], exclusive, reverse)
        launching.run(plan, problem.along(axis), way)

    # The best way depends on the results' strides too, which are not known yet.
    variants = {way or "auto": partial(compute, way) for way in (None, *launching.WAYS)}
    return Candidates(
        [(shape, np.dtype(dtype)) for dtype in results], variants, in_place=count == 1
    )
