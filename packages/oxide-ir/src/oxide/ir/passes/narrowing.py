"""Narrows i64 arithmetic that provably fits to 32 bits, where a GPU needs fewer instructions."""

import math
from collections.abc import Callable
from typing import NamedTuple

from oxide.ir.analysis import Interval, OpFacts, Ranges
from oxide.ir.builder import Builder
from oxide.ir.dialects.control import RANGE_OPERANDS, carried
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.types import I32, I64, U32, U64, Type

_ARITHMETIC = ("add", "sub", "mul", "and", "or", "xor", "min", "max", "floordiv", "mod")
_MODULAR = ("add", "sub", "mul")
_SHIFTS = ("shl", "shr")


def narrow_integers(kernel: Kernel, ranges: Ranges) -> None:
    """Narrow arithmetic, comparisons, bounds checks, induction variables and address offsets."""
    _Narrower(ranges).region(kernel.body, Builder(Region()))


class _Narrower:
    """Every 64-bit value stays defined, if need be as a widening cast that DCE may remove."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.low_words: dict[Value, Value] = {}
        """For a 64-bit value, a 32-bit value with the same low bits."""
        self.addresses = _Addresses(lambda builder, value: self._cast(builder, value, I32))

    def region(self, region: Region, builder: Builder) -> None:
        """Rewrite `region` into `builder`, which may already hold operations to go at its start."""
        for op in region.ops:
            builder.location = op.location
            facts = self.ranges.op_facts.get(op)
            if op.name in ("for", "loop") and facts is not None:
                self._loop(builder, op, facts)
                continue
            if facts is not None:
                self.addresses.note(op, facts)
            if op.name in ("load", "store", "gpu.atomic"):
                op.operands[0] = self.addresses.flattened(builder, op.operands[0])
            if op.name == "continue" and op.target is not None:
                pairs = zip(op.operands, carried(op.target), strict=True)
                op.operands = [self._cast(builder, value, model.type) for value, model in pairs]
            for nested in op.regions:
                self.region(nested, Builder(Region()))
            if facts is None or not self._rewrite(builder, op, facts):
                builder.region.ops.append(op)
        region.ops = builder.region.ops

    def _cast(self, builder: Builder, value: Value, type: Type) -> Value:
        """Convert `value` to `type`, which must be able to hold it."""
        if value.type is type:
            return value
        if isinstance(value, Constant):
            # A constant that does not fit is in unreachable code.
            return Constant(type, value.value if type.holds(int(value.value)) else 0)
        value = self.low_words.get(value, value) if type.bits == 32 else value
        return value if value.type is type else builder.value("cast", [value], type)

    def _has_low_word(self, value: Value) -> bool:
        return value in self.low_words or self.ranges.bounds(value).fits(I32)

    def _widen(self, builder: Builder, narrow: Value, wide: Value) -> None:
        self.low_words[wide] = narrow
        cast = builder.emit("cast", [narrow])
        cast.results = [wide]
        if self.ranges.bounds(wide).low >= 0:
            cast.attributes["nonnegative"] = True

    def _rewrite(self, builder: Builder, op: Op, facts: OpFacts) -> bool:
        if op.name not in (*_ARITHMETIC, *_SHIFTS, "compare", "index", "clamp_index", "cast"):
            return False
        if op.operands[0].type is not I64:
            return False
        bounds = [interval for interval in facts.operands if interval is not None]
        fit = all(interval.fits(I32) for interval in bounds)
        if op.name in ("compare", "cast"):
            if fit:
                op.operands = [self._cast(builder, value, I32) for value in op.operands]
            return False
        fit = fit and self.ranges.bounds(op.result).fits(I32)
        if op.name in _SHIFTS:
            fit = fit and bounds[1].low >= 0 and bounds[1].high < I32.bits
        # Unsigned division needs no correction to floor.
        unsigned = op.name in ("floordiv", "mod") and bounds[0].low >= 0 and bounds[1].low > 0
        if not (fit or unsigned):
            if op.name in _MODULAR and all(map(self._has_low_word, op.operands)):
                # Compute the low word anyway: a later `if i < n` may prove that the result fits.
                words = [self._cast(builder, value, I32) for value in op.operands]
                self.low_words[op.result] = builder.value(op.name, words, I32, low_word=True)
            if op.name == "mul" and all(interval.fits(I32) for interval in bounds):
                self._widening_multiply(builder, op, bounds)
            return False
        type = (U32 if fit else U64) if unsigned else I32
        operands = [self._cast(builder, value, type) for value in op.operands]
        narrow = builder.value(op.name, operands, type, **op.attributes)
        if fit:
            self._widen(builder, narrow, op.result)
        else:
            builder.emit("cast", [narrow]).results = [op.result]
        return True

    def _widening_multiply(self, builder: Builder, op: Op, bounds: list[Interval]) -> None:
        """Rewrite both factors as widened 32-bit values, so that the GPU can use one `mul.wide`."""
        nonnegative = min(interval.low for interval in bounds) >= 0
        for at, factor in enumerate(op.operands):
            if not isinstance(factor, Constant):
                half = self._cast(builder, factor, I32)
                op.operands[at] = builder.value("cast", [half], I64, nonnegative=nonnegative)

    def _loop(self, builder: Builder, op: Op, facts: OpFacts) -> None:
        inside, after = Builder(Region()), Builder(Region())
        inside.location = after.location = op.location
        is_counted = op.name == "for"
        if is_counted and (type := self._induction_type(op, facts)):
            op.operands[:RANGE_OPERANDS] = [
                self._cast(builder, value, type) for value in op.operands[:RANGE_OPERANDS]
            ]
            op.attributes["exact"] = True
            self._replace(inside, op.body.arguments, 0, type)
        for at, value in enumerate(carried(op)):
            if value.type is I64 and self.ranges.bounds(value).fits(I32):
                position = at + RANGE_OPERANDS * is_counted
                op.operands[position] = self._cast(builder, op.operands[position], I32)
                self._replace(inside, op.body.arguments, at + is_counted, I32)
                if is_counted:
                    self._replace(after, op.results, at, I32)
        self.region(op.body, inside)
        builder.region.ops += [op, *after.region.ops]

    def _induction_type(self, op: Op, facts: OpFacts) -> Type | None:
        induction = op.body.arguments[0]
        start, stop, step = filter(None, facts.operands[:RANGE_OPERANDS])
        reach = self.ranges.bounds(induction)
        beyond = Interval(reach.low + step.low, reach.high + step.high)
        for type in (I32, U32) if induction.type is I64 else ():
            if all(interval.fits(type) for interval in (start, stop, step, beyond)):
                return type
        return None

    def _replace(self, builder: Builder, values: list[Value], position: int, type: Type) -> None:
        wide, values[position] = values[position], Value(type)
        self._widen(builder, values[position], wide)


_WIDEST_UNIT = 16


class _Term(NamedTuple):
    """One axis's share of an offset: `position * stride` bytes."""

    position: Value
    stride: Value
    divisor: int
    """A known divisor of the stride."""


class _Offset(NamedTuple):
    """A byte offset. The constant becomes an immediate, so the `+ 1` of `a[i, j + 1]` is free."""

    terms: tuple[_Term, ...] = ()
    constant: int = 0


class _Addresses:
    """Computes a multi-dimensional array's offset in 32 bits, and widens only the total.

    A pointer parameter's `span` attribute bounds the distance in bytes to any of its elements. So
    non-negative offsets that lead to an element are each below `span`, and so is every partial sum.
    """

    def __init__(self, narrow: Callable[[Builder, Value], Value]) -> None:
        self._narrow = narrow
        self._constant_shifts: dict[Value, tuple[Value, int]] = {}
        self._offsets: dict[Value, _Offset] = {}
        self._pointers: dict[Value, tuple[Parameter, _Offset]] = {}

    def note(self, op: Op, facts: OpFacts) -> None:
        """Record `op` if it is part of an address computation. Call this before rewriting it."""
        if op.name != "offset" and not (op.name in ("add", "sub", "mul") and facts.exact):
            return
        if any(bounds is not None and bounds.low < 0 for bounds in facts.operands):
            return
        first, second = op.operands
        number = int(second.value) if isinstance(second, Constant) else None
        if op.name == "offset":
            self._move(op, self._offsets.get(second) if number is None else _Offset((), number))
        elif op.name != "mul":
            if number is not None:
                self._constant_shifts[op.result] = first, number if op.name == "add" else -number
        elif number is not None and I32.holds(number):
            position, shift = self._constant_shifts.get(first, (first, 0))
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
        """Recompute `pointer` with a 32-bit offset if possible, for the access emitted next."""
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
