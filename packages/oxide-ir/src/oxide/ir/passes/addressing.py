"""Sums the offsets along an array's axes in 32 bits, and widens only the total.

A pointer parameter's `span` bounds the bytes from it to any element. Offsets that are not negative
and lead to an element are therefore each below that, and so is every partial sum.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from oxide.ir.analysis import Finding
from oxide.ir.builder import Builder
from oxide.ir.nodes import Constant, Op, Parameter, Value
from oxide.ir.types import I32, I64

_WIDEST_UNIT = 16


class _Term(NamedTuple):
    position: Value
    stride: Value
    divisor: int
    """What the stride is a multiple of."""


class _Offset(NamedTuple):
    """A number of bytes. The constant goes into the instruction, so `a[i, j + 1]` costs nothing."""

    terms: tuple[_Term, ...] = ()
    constant: int = 0


class Addresses:
    """Takes note of the operations that build pointers, before anything rewrites them."""

    def __init__(self, narrow: Callable[[Builder, Value], Value]) -> None:
        self._narrow = narrow
        self._neighbours: dict[Value, tuple[Value, int]] = {}
        self._offsets: dict[Value, _Offset] = {}
        self._pointers: dict[Value, tuple[Parameter, _Offset]] = {}

    def note(self, op: Op, finding: Finding) -> None:
        if op.name != "offset" and not (op.name in ("add", "sub", "mul") and finding.exact):
            return
        if any(bounds is not None and bounds.low < 0 for bounds in finding.operands):
            return
        first, second = op.operands
        number = int(second.value) if isinstance(second, Constant) else None
        if op.name == "offset":
            self._move(op, self._offsets.get(second) if number is None else _Offset((), number))
        elif op.name != "mul":
            if number is not None:
                self._neighbours[op.result] = first, number if op.name == "add" else -number
        elif number is not None and I32.holds(number):
            position, shift = self._neighbours.get(first, (first, 0))
            self._offsets[op.result] = _Offset((_Term(position, second, number),), shift * number)
        elif isinstance(second, Parameter) and {"multiple_of", "range"} <= {*second.attributes}:
            term = _Term(first, second, second.attributes["multiple_of"])
            self._offsets[op.result] = _Offset((term,))

    def _move(self, op: Op, step: _Offset | None) -> None:
        start = op.operands[0]
        if isinstance(start, Parameter) and "span" in start.attributes:
            self._pointers[start] = start, _Offset()
        if step is not None and start in self._pointers:
            array, (terms, constant) = self._pointers[start]
            self._pointers[op.result] = array, _Offset(terms + step.terms, constant + step.constant)

    def flattened(self, builder: Builder, pointer: Value) -> Value:
        """The same pointer, for an access that is about to be made through it."""
        if pointer not in self._pointers:
            return pointer
        array, (terms, constant) = self._pointers[pointer]
        unit = math.gcd(_WIDEST_UNIT, *(term.divisor for term in terms))
        if len(terms) < 2 or not I32.holds((array.attributes["span"] + abs(constant)) // unit):
            return pointer
        total, *others = [self._in_units(builder, term, unit) for term in terms]
        for part in others:
            total = builder.value("add", [total, part], I32, exact=True, nonnegative=True)
        wide = builder.value("cast", [total], I64, nonnegative=True)
        nbytes = builder.value(
            "mul", [wide, Constant(I64, unit)], I64, exact=True, nonnegative=True
        )
        pointer = builder.value("offset", [array, nbytes], array.type)
        if constant:
            pointer = builder.value("offset", [pointer, Constant(I64, constant)], array.type)
        return pointer

    def _in_units(self, builder: Builder, term: _Term, unit: int) -> Value:
        position = self._narrow(builder, term.position)
        stride: Value = Constant(I32, term.divisor // unit)
        if not isinstance(term.stride, Constant):
            shift = Constant(I32, unit.bit_length() - 1)
            stride = builder.value("shr", [self._narrow(builder, term.stride), shift], I32)
        elif term.divisor == unit:
            return position
        return builder.value("mul", [position, stride], I32, exact=True, nonnegative=True)
