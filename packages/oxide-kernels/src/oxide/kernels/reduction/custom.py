"""`reduce`: a reduction with the caller's operator."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import oxide.runtime as rt
from oxide.kernels.calling import Job, call
from oxide.kernels.identities import accumulated, field_dtypes, require_functions, require_one_shape
from oxide.kernels.reduction.axes import Axis, axes_of, plain_axis
from oxide.kernels.reduction.batches import Element
from oxide.kernels.reduction.dispatch import job
from oxide.kernels.reduction.monoids import Monoid, State
from oxide.kernels.structures import Structure, structure_of

_NUMBER = Structure()
_COMMUTATIVE = (
    *(operator.add, operator.mul, operator.and_, operator.or_, operator.xor),
    *(np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax),
)


@dataclass(frozen=True)
class Custom(Monoid):
    """`op` works on values that are built as `value` says, and a state is the numbers of one."""

    op: Callable[[Any, Any], Any]
    transform: Callable[[Any], Any] | None
    element: Structure
    value: Structure

    @property
    def is_commutative(self) -> bool:
        """Only on numbers: a class of the user's may give these operators any meaning."""
        return self.value.kind is None and any(self.op is known for known in _COMMUTATIVE)

    def lift(self, element: Element) -> State:
        value = self.element.build(element)
        return self._state(value if self.transform is None else self.transform(value))

    def combine(self, earlier: State, later: State) -> State:
        return self._state(self.op(self.value.build(earlier), self.value.build(later)))

    def _state(self, value: Any) -> State:
        pairs = zip(self.identity, self.value.numbers(value), strict=True)
        return tuple(type(model)(number) for model, number in pairs)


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
    if isinstance(x, tuple):
        element = structure_of(x)
        arrays = {f"x[{n}]": array for n, array in enumerate(element.numbers(x))}
    else:
        element, arrays = _NUMBER, {"x": x}
    if not arrays:
        raise ValueError("`x` must hold at least one array")
    options = element, plain_axis(axis)
    results = call(_plan, arrays, None, variant, *options, custom=(op, transform, identity))
    if type(results) is not tuple:
        results = (results,)
    elif isinstance(results[0], str):  # These are the names of the variants.
        return results
    return structure_of(identity).build(results)


def _plan(device: rt.Device, inputs: list[rt.ArrayView], out: None, *options: Any) -> Job:
    element, axis, op, transform, identity = options
    require_one_shape(inputs)
    axes, value = axes_of(inputs[0].shape, axis, keepdims=False), structure_of(identity)
    dtypes = field_dtypes(identity, element, [x.dtype for x in inputs], transform)
    state = accumulated(identity, dtypes)
    return job(Custom(state, op, transform, element, value), inputs, axes, dtypes)
