"""What a scan computes. To the kernels, a value is always a flat tuple of numbers."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.products import FloatProduct
from oxide.kernels.structures import Structure
from oxide.kernels.user_operators import UserOperator

Value = tuple[Any, ...]


class Rule:
    """An associative operator, its identity, and the way from elements to its operands."""

    identity: Any
    commutes: ClassVar[bool] = False
    takes_padding: ClassVar[bool] = False
    """Zeros from beyond the end may be treated as elements, if their results are dropped."""

    def lift(self, elements: Value) -> Value:
        """The operand for one element of each input."""
        raise NotImplementedError

    def combine(self, earlier: Value, later: Value) -> Value:
        raise NotImplementedError

    def finish(self, value: Value) -> Value:
        """A number for each result, which is then cast to its dtype."""
        return value

    def fold(self, values: Sequence[Value]) -> Value:
        return functools.reduce(self.combine, values)

    def warp_total(self, value: Value) -> Value:
        return ox.warp.reduce(self.combine, value)

    def rows_total(self, rows: Sequence[Value]) -> Value:
        """For a warp: all lanes' first value, combined with all their second, and so on."""
        if self.commutes:
            return self.warp_total(self.fold(rows))
        # The rows are reduced side by side, so that their shuffles overlap.
        return self.fold(ox.warp.reduce(self.combine_each, tuple(rows)))

    def combine_each(self, earlier: Sequence[Value], later: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self.combine(a, b) for a, b in zip(earlier, later, strict=True))


@dataclass(frozen=True)
class Arithmetic(Rule):
    """NumPy's sum, or its product of integers: each element is cast to the `result` dtype first."""

    op: Callable[[Any, Any], Any]
    result: DType
    accumulator: DType
    commutes: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True

    @property
    def identity(self) -> Value:
        # Adding -0.0 changes nothing, not even the sign of a zero.
        return (self.accumulator.type(-0.0 if self.op is operator.add else 1),)

    def lift(self, elements: Value) -> Value:
        return (self.accumulator.type(self.result.type(elements[0])),)

    def combine(self, earlier: Value, later: Value) -> Value:
        return (self.op(earlier[0], later[0]),)

    def warp_total(self, value: Value) -> Value:
        return (ox.warp.reduce(self.op, value[0]),)


@dataclass(frozen=True)
class Product(FloatProduct, Rule):
    commutes: ClassVar[bool] = True


@dataclass(frozen=True)
class Custom(UserOperator, Rule):
    op: Callable[[Any, Any], Any]
    transform: Callable[[Any], Any] | None
    identity: Value
    element: Structure
    value: Structure


@dataclass(frozen=True)
class Restarting(Rule):
    """Another rule's values, with a last field that says to forget all that came before."""

    inner: Rule

    @property
    def identity(self) -> Value:
        return (*self.inner.identity, np.False_)

    def combine(self, earlier: Value, later: Value) -> Value:
        fields = later[:-1] if later[-1] else self.inner.combine(earlier[:-1], later[:-1])
        return (*fields, earlier[-1] | later[-1])

    def finish(self, value: Value) -> Value:
        return self.inner.finish(value[:-1])
