"""NumPy's reductions, `reduce` and `segmented_reduce`.

Each gives `out`, or a new array of the same kind as `x`, with the same bits on every run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from oxide.kernels.collective.user_operators import arrays_of, like_identity, require_functions
from oxide.kernels.dispatch.dtypes import require_number
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import integer_axis, one_axis
from oxide.kernels.reduction.planners import (
    Axis,
    choose_extreme,
    choose_mean,
    choose_position,
    choose_product,
    choose_sum,
    choose_truth,
    choose_variance,
    plan_builtin,
    plan_custom,
    plan_segments,
)

_call = partial(call, require=require_number)
_builtin = partial(call, plan_builtin, require=require_number)


def sum(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The sum over `axis`, as `numpy.sum` gives it, with the same bits on every run.

    Floats narrower than f32 accumulate in f32 and round once. The result is `out`, or a new array
    of the same kind as `x`.

    Raises:
        AxisError: An axis is out of range.
        ValueError: An axis is repeated, or `out` has the wrong shape or cannot be written.
        TypeError: An axis is not an integer, or a real `dtype` or `out` would get complex numbers.
    """
    return _builtin({"x": x}, out, variant, _plain_axis(axis), keepdims, choose_sum, dtype)


def prod(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The product over `axis`, with the dtypes of `numpy.prod`. Raises as `sum` does.

    A product of floats overflows or underflows only if the whole of it does.
    """
    return _builtin({"x": x}, out, variant, _plain_axis(axis), keepdims, choose_product, dtype)


def mean(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The mean over `axis`: f64 for integers, and NaN for no elements. Raises as `sum` does."""
    return _builtin({"x": x}, out, variant, _plain_axis(axis), keepdims, choose_mean, dtype)


def var(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The sum of squared deviations from the mean over `axis`, divided by their number less `ddof`.

    It reads `x` once, and is as accurate far from zero as near it. Raises as `sum` does, and
    `TypeError` for a `dtype` of integers. The variance of complex numbers is real.
    """
    return _builtin(
        {"x": x}, out, variant, _plain_axis(axis), keepdims, choose_variance, dtype, ddof
    )


def min(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The least element over `axis`, or NaN if there is one.

    Raises as `sum` does, and `ValueError` if there are no elements to choose from.
    """
    return _builtin({"x": x}, out, variant, _plain_axis(axis), keepdims, choose_extreme, False)


def max(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The greatest element over `axis`, or NaN if there is one.

    Raises as `sum` does, and `ValueError` if there are no elements to choose from.
    """
    return _builtin({"x": x}, out, variant, _plain_axis(axis), keepdims, choose_extreme, True)


def any(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """Whether some element over `axis` is not zero. Raises as `sum` does."""
    return _builtin({"x": x}, out, variant, _plain_axis(axis), keepdims, choose_truth, False)


def all(
    x: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """Whether no element over `axis` is zero. Raises as `sum` does."""
    return _builtin({"x": x}, out, variant, _plain_axis(axis), keepdims, choose_truth, True)


def argmin(
    x: Any,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The i64 index of the first NaN or least element along `axis`, or in C order with none.

    Raises as `min` does, and `TypeError` for a tuple of axes or an `out` that is not of integers.
    """
    return _builtin({"x": x}, out, variant, _one_axis(axis), keepdims, choose_position, False)


def argmax(
    x: Any,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The i64 index of the first NaN or greatest element along `axis`, or in C order with none.

    Raises as `max` does, and `TypeError` for a tuple of axes or an `out` that is not of integers.
    """
    return _builtin({"x": x}, out, variant, _one_axis(axis), keepdims, choose_position, True)


def reduce(
    op: Callable[[Any, Any], Any],
    x: Any,
    identity: Any,
    *,
    axis: Axis = None,
    transform: Callable[[Any], Any] | None = None,
    variant: str | None = None,
) -> Any:
    """Combine `transform` of each element over `axis`, by an associative `op(earlier, later)`.

    `x` is an array, or a tuple of arrays of one shape, whose elements arrive as one tuple. The
    result has the structure of `identity`, with an array for each of its numbers.

    Raises:
        AxisError: An axis is out of range.
        ValueError: An axis is repeated, or the arrays differ in shape or there are none.
        TypeError: `op` or `transform` is not a function, or `identity` does not suit the elements.
        CompileError: `op` or `transform` cannot run in a kernel.
    """
    require_functions(op, transform)
    arrays, element = arrays_of(x)
    options = element, _plain_axis(axis)
    results = _call(plan_custom, arrays, None, variant, *options, custom=(op, transform, identity))
    return like_identity(identity, results)


def segmented_reduce(
    op: Callable[[Any, Any], Any],
    x: Any,
    offsets: Any,
    identity: Any,
    *,
    transform: Callable[[Any], Any] | None = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """`reduce` of each segment `x[offsets[i]:offsets[i + 1]]`. An empty one gives `identity`.

    `x` has one axis, or is a tuple of such arrays. Only the device reads `offsets`, which need not
    start at 0 or end at `len(x)`. `out` may stand for the result if `identity` is one number.

    Raises:
        ValueError: An array does not have one axis, `offsets` is empty, or `out` does not suit;
            or, as a kernel's fault, the offsets decrease or do not lie from 0 to `len(x)`.
        TypeError: The offsets are not integers, or as for `reduce`.
        CompileError: `op` or `transform` cannot run in a kernel.
    """
    require_functions(op, transform)
    arrays, element = arrays_of(x)
    arrays["offsets"], custom = offsets, (op, transform, identity)
    results = _call(plan_segments, arrays, out, variant, element, custom=custom)
    return results if out is not None else like_identity(identity, results)


def _plain_axis(axis: Any) -> Axis:
    return tuple(map(integer_axis, axis)) if isinstance(axis, tuple) else one_axis(axis)


def _one_axis(axis: Any) -> Axis:
    if isinstance(axis, tuple):
        raise TypeError("`argmin` and `argmax` take one axis or none, not a tuple")
    return _plain_axis(axis)
