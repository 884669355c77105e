"""Computes in 32 bits what is known to fit them. A GPU needs two or more instructions for 64."""

import math
from collections.abc import Callable
from typing import NamedTuple

from oxide.ir.analysis import Finding, Interval, Ranges
from oxide.ir.builder import Builder
from oxide.ir.dialects.control import RANGE_OPERANDS, carried
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.types import I32, I64, U32, U64, Type

_ARITHMETIC = ("add", "sub", "mul", "and", "or", "xor", "min", "max", "floordiv", "mod")
_MODULAR = ("add", "sub", "mul")
_SHIFTS = ("shl", "shr")


def narrow_integers(kernel: Kernel, ranges: Ranges) -> None:
    """Narrow arithmetic, comparisons, checks, counters and offsets."""
    _Narrower(ranges).region(kernel.body, Builder(Region()))


class _Narrower:
    """Every 64-bit value stays defined, as a widening cast if need be. Unused ones go later."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.twins: dict[Value, Value] = {}
        """The low 32 bits of a wide value."""
        self.addresses = Addresses(lambda builder, value: self._cast(builder, value, I32))

    def region(self, region: Region, builder: Builder) -> None:
        """`builder` may already hold operations for the region's start."""
        for op in region.ops:
            builder.location = op.location
            finding = self.ranges.findings.get(op)
            if op.name in ("for", "loop") and finding is not None:
                self._loop(builder, op, finding)
                continue
            if finding is not None:
                self.addresses.note(op, finding)
            if op.name in ("load", "store", "gpu.atomic"):
                op.operands[0] = self.addresses.flattened(builder, op.operands[0])
            if op.name == "continue" and op.target is not None:
                pairs = zip(op.operands, carried(op.target), strict=True)
                op.operands = [self._cast(builder, value, model.type) for value, model in pairs]
            for nested in op.regions:
                self.region(nested, Builder(Region()))
            if finding is None or not self._rewrite(builder, op, finding):
                builder.region.ops.append(op)
        region.ops = builder.region.ops

    def _cast(self, builder: Builder, value: Value, type: Type) -> Value:
        """`value` as a type that can hold it."""
        if value.type is type:
            return value
        if isinstance(value, Constant):
            # One that does not fit is in code that cannot run.
            return Constant(type, value.value if type.holds(int(value.value)) else 0)
        value = self.twins.get(value, value) if type.bits == 32 else value
        return value if value.type is type else builder.value("cast", [value], type)

    def _has_twin(self, value: Value) -> bool:
        return value in self.twins or self.ranges.bounds(value).fits(I32)

    def _widen(self, builder: Builder, twin: Value, wide: Value) -> None:
        self.twins[wide] = twin
        cast = builder.emit("cast", [twin])
        cast.results = [wide]
        if self.ranges.bounds(wide).low >= 0:
            cast.attributes["nonnegative"] = True

    def _rewrite(self, builder: Builder, op: Op, finding: Finding) -> bool:
        if op.name not in (*_ARITHMETIC, *_SHIFTS, "compare", "index", "cast"):
            return False
        if op.operands[0].type is not I64:
            return False
        bounds = [interval for interval in finding.operands if interval is not None]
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
            if op.name in _MODULAR and all(map(self._has_twin, op.operands)):
                # A later guard may show that the result fits, as it does for a thread's index.
                words = [self._cast(builder, value, I32) for value in op.operands]
                self.twins[op.result] = builder.value(op.name, words, I32)
            if op.name == "mul" and all(interval.fits(I32) for interval in bounds):
                self._multiply_halves(builder, op, bounds)
            return False
        type = (U32 if fit else U64) if unsigned else I32
        operands = [self._cast(builder, value, type) for value in op.operands]
        twin = builder.value(op.name, operands, type, **op.attributes)
        if fit:
            self._widen(builder, twin, op.result)
        else:
            builder.emit("cast", [twin]).results = [op.result]
        return True

    def _multiply_halves(self, builder: Builder, op: Op, bounds: list[Interval]) -> None:
        """Show that both factors are widened, for which the GPU has one instruction."""
        nonnegative = min(interval.low for interval in bounds) >= 0
        for at, factor in enumerate(op.operands):
            if not isinstance(factor, Constant):
                half = self._cast(builder, factor, I32)
                op.operands[at] = builder.value("cast", [half], I64, nonnegative=nonnegative)

    def _loop(self, builder: Builder, op: Op, finding: Finding) -> None:
        inside, after = Builder(Region()), Builder(Region())
        inside.location = after.location = op.location
        is_counted = op.name == "for"
        if is_counted and (type := self._counter_type(op, finding)):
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

    def _counter_type(self, op: Op, finding: Finding) -> Type | None:
        counter = op.body.arguments[0]
        start, stop, step = filter(None, finding.operands[:RANGE_OPERANDS])
        reach = self.ranges.bounds(counter)
        beyond = Interval(reach.low + step.low, reach.high + step.high)
        for type in (I32, U32) if counter.type is I64 else ():
            if all(interval.fits(type) for interval in (start, stop, step, beyond)):
                return type
        return None

    def _replace(self, builder: Builder, values: list[Value], position: int, type: Type) -> None:
        wide, values[position] = values[position], Value(type)
        self._widen(builder, values[position], wide)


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
