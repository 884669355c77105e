"""What `reduce` and `scan` share: a user's functions, over arrays and values of any structure."""

import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from oxide.kernels.structures import Structure, structure_of

Numbers = tuple[Any, ...]


class UserOperator:
    """In kernels: shows flat tuples of numbers to a user's functions in their own structures."""

    op: Callable[[Any, Any], Any]
    transform: Callable[[Any], Any] | None
    identity: Numbers
    element: Structure
    value: Structure

    def lift(self, numbers: Numbers) -> Numbers:
        element = self.element.build(numbers)
        return self._flat(element if self.transform is None else self.transform(element))

    def combine(self, earlier: Numbers, later: Numbers) -> Numbers:
        return self._flat(self.op(self.value.build(earlier), self.value.build(later)))

    def _flat(self, value: Any) -> Numbers:
        pairs = zip(self.identity, self.value.numbers(value), strict=True)
        return tuple(type(model)(number) for model, number in pairs)


_NUMBER = Structure()

_SUMS = operator.add, np.add, lambda a, b: a + b, lambda a, b: b + a
_PRODUCTS = operator.mul, np.multiply, lambda a, b: a * b, lambda a, b: b * a


def is_sum(op: Any) -> bool:
    """Whether `op` does nothing but add its two arguments."""
    return _is_one_of(op, _SUMS)


def is_product(op: Any) -> bool:
    """Whether `op` does nothing but multiply its two arguments."""
    return _is_one_of(op, _PRODUCTS)


def _is_one_of(op: Any, models: Sequence[Any]) -> bool:
    """The models read no name or constant, so a function with the same bytecode does the same."""
    if type(op) is not FunctionType:
        return any(op is model for model in models)
    codes = [model.__code__.co_code for model in models if type(model) is FunctionType]
    return op.__code__.co_argcount == 2 and op.__code__.co_code in codes


def require_functions(op: Any, transform: Any) -> None:
    if not callable(op) or not (transform is None or callable(transform)):
        raise TypeError("`op` and `transform` must be functions")


def arrays_of(x: Any) -> tuple[dict[str, Any], Structure]:
    """The one array or the tuple's several, by name, and how their elements make up one."""
    if not isinstance(x, tuple):
        return {"x": x}, _NUMBER
    element = structure_of(x)
    if not element.size:
        raise ValueError("`x` is an empty tuple, and must hold at least one array")
    return {f"x[{n}]": array for n, array in enumerate(element.numbers(x))}, element


def require_one_shape(inputs: Sequence[Any]) -> None:
    if any(x.shape != inputs[0].shape for x in inputs):
        raise ValueError(f"the arrays of `x` differ in shape: {[x.shape for x in inputs]}")


def like_identity(identity: Any, results: Any) -> Any:
    """A call's one result or several, in the structure of `identity`."""
    return structure_of(identity).build(results if type(results) is tuple else (results,))
