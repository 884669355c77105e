"""`reduce`: a reduction with the caller's operator."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import oxide.runtime as rt
from oxide.kernels.collective.heuristics import job
from oxide.kernels.collective.user_operators import accumulated, field_dtypes, is_float_product
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.plan import Candidates
from oxide.kernels.reduction.axes import Axis, axes_of, plain_axis
from oxide.kernels.reduction.monoids import Monoid, Product
from oxide.kernels.structures import Structure, structure_of
from oxide.kernels.user_operators import (
    UserOperator,
    arrays_of,
    like_identity,
    require_functions,
    require_one_shape,
)

_COMMUTATIVE = (
    *(operator.add, operator.mul, operator.and_, operator.or_, operator.xor),
    *(np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax),
)


@dataclass(frozen=True)
class Custom(UserOperator, Monoid):
    """`op` works on values that are built as `value` says, and a state is the numbers of one."""

    op: Callable[[Any, Any], Any]
    transform: Callable[[Any], Any] | None
    element: Structure
    value: Structure

    @property
    def is_commutative(self) -> bool:
        """Only on numbers: a class of the user's may give these operators any meaning."""
        return self.value.kind is None and any(self.op is known for known in _COMMUTATIVE)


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
    options = element, plain_axis(axis)
    results = call(_plan, arrays, None, variant, *options, custom=(op, transform, identity))
    return like_identity(identity, results)


def _plan(
    device: rt.DeviceInfo, inputs: list[rt.ArrayView], out: None, *options: Any
) -> Candidates:
    element, axis, op, transform, identity = options
    require_one_shape(inputs)
    axes, value = axes_of(inputs[0].shape, axis, keepdims=False), structure_of(identity)
    dtypes = field_dtypes(op, identity, element, [x.dtype for x in inputs], transform)
    state = accumulated(identity, dtypes)
    if is_float_product(op, identity, dtypes):
        return job(Product.of(state[0].dtype, transform, element), inputs, axes, dtypes)
    return job(Custom(state, op, transform, element, value), inputs, axes, dtypes)
