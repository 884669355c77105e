"""`cumsum`, `cumprod` and `scan`: NumPy's rules for axes and dtypes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

import oxide.runtime as rt
from oxide.kernels.collective.exponents import float_product
from oxide.kernels.collective.monoid import Arithmetic, Monoid, Operator, Partial
from oxide.kernels.collective.user_operators import (
    Structure,
    arrays_of,
    like_identity,
    require_functions,
    user_monoid,
)
from oxide.kernels.dispatch.dtypes import (
    DType,
    accumulator_dtype,
    is_inexact,
    require_imaginary_part,
    require_number,
    total_dtype,
)
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import one_axis
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.scan.heuristics import VARIANTS, launch_scan
from oxide.kernels.scan.problem import Problem

_call = partial(call, cooperative=True, require=require_number)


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
        TypeError: A real `dtype` or `out` would get complex numbers, or the axis is no integer.
    """
    options = operator.add, one_axis(axis), dtype
    return _call(_plan_arithmetic, {"x": x}, out, variant, *options)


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
    return _call(_plan_arithmetic, {"x": x}, out, variant, *options)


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
        TypeError: A function is not callable, `identity` does not have the structure of the
            operands, or `out` cannot hold the result: it is several arrays, or complex.
        OverflowError: `identity` does not fit its dtype.
        CompileError: `op` or `transform` cannot be compiled.
    """
    require_functions(op, transform)
    arrays, element = arrays_of(x)
    options = element, one_axis(axis), bool(exclusive), bool(reverse)
    custom = op, transform, identity
    result = _call(_plan_custom, arrays, out, variant, *options, custom=custom)
    return result if out is not None else like_identity(identity, result)


@dataclass(frozen=True)
class _RunningTotal(Arithmetic):
    """A sum or a product whose identity is a constant, so that the compiler folds it away."""

    accumulator: DType

    @property
    def identity(self) -> Partial:
        # Adding -0.0 changes nothing, not even the sign of a zero.
        zero = complex(-0.0, -0.0) if self.accumulator.kind == "c" else -0.0
        return (self.accumulator.type(zero if self.op is operator.add else 1),)


def _plan_arithmetic(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    op: Operator,
    axis: int | None,
    asked: Any,
) -> Candidates:
    dtype = total_dtype(inputs[0].dtype, asked, out)
    require_imaginary_part(dtype, out, "out")
    if op is operator.mul and is_inexact(dtype):
        return _candidates(float_product(device, dtype), inputs, [dtype], axis)
    return _candidates(_RunningTotal(op, dtype, accumulator_dtype(dtype)), inputs, [dtype], axis)


def _plan_custom(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    element: Structure,
    axis: int | None,
    exclusive: bool,
    reverse: bool,
    *custom: Any,
) -> Candidates:
    monoid, dtypes = user_monoid(device, custom, element, inputs, out, keeps_order=True)
    return _candidates(monoid, inputs, dtypes if out is None else [out], axis, exclusive, reverse)


def _candidates(
    monoid: Monoid,
    inputs: Sequence[rt.ArrayView],
    dtypes: Sequence[DType],
    axis: int | None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Candidates:
    shape, count = inputs[0].shape, len(inputs)
    if axis is not None:
        axis = normalize_axis_index(axis, max(len(shape), 1))
    if axis is None or not shape:
        shape = (inputs[0].size,)

    def variant(name: str, plan: Plan, *views: rt.ArrayView) -> None:
        problem = Problem(monoid, views[:count], views[count:], exclusive, reverse)
        launch_scan(plan, problem.along(axis), name)

    variants = {name: partial(variant, name) for name in VARIANTS}
    return Candidates([(shape, dtype) for dtype in dtypes], variants, in_place=count == 1)
