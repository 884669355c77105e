"""A builder with value numbering, through which a tile's lanes share whatever they have in common.

Every i64 is kept as a base plus a constant. So `c + 1` in one lane is the same value as `c` in the
next, and two addresses are adjacent if they have one base and their constants differ by a size.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from oxide.ir.builder import Builder
from oxide.ir.nodes import Constant, Op, Parameter, Region, Value
from oxide.ir.types import BOOL, I64, Type

Lanes = tuple[Value, ...]
"""One value for each logical thread of the tile."""

BOUNDS, DATA = 1, 2
"""Bits for what a value depends on: a thread's position or a length; and memory or a remainder."""

_MAX_MULTIPLE = 1 << 16
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    **{name: getattr(operator, name) for name in _OPPOSITES},
}


class Numbering(Builder):
    """Emits each pure operation once, and simplifies affine arithmetic and boolean logic."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.known: dict[Hashable, Any] = {}
        """What has been computed where the builder stands. It is cut back on leaving a region."""
        self.dependence: dict[Value, int] = {}
        self.multiples: dict[Value, int] = {}
        """For a base, a power of two that divides it."""
        self.sources: dict[Value, Op] = {}
        self._constants: dict[tuple[Type, str], Constant] = {}
        self._affine: dict[Value, tuple[Value, int]] = {}
        self.true, self.false = self.constant(1, BOOL), self.constant(0, BOOL)

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        count = len(self.known)
        with super().inside(region):
            yield
        while len(self.known) > count:
            self.known.popitem()

    @contextmanager
    def branch(self, condition: Value, is_taken: bool = True) -> Iterator[None]:
        """Emit into one side of a new `if`. The other side is empty; the true one is likely."""
        regions = [Region(), Region()]
        self.emit("if", [condition], regions=regions, likely=True)
        with self.inside(regions[not is_taken]):
            yield

    def constant(self, value: int | float, type: Type = I64) -> Constant:
        """The one constant of this value. Floats are keyed by text, since `0.0 == -0.0`."""
        sign = "-" * (type.is_float and math.copysign(1, value) < 0)
        key = type, sign + repr(value) if type.is_float else str(int(value))
        return self._constants.get(key) or self._constants.setdefault(key, Constant(type, value))

    def zero(self, type: Type) -> Constant:
        return self.constant(0.0 if type.is_float else 0, type)

    def physical(self, name: str, axis: int) -> Value:
        """The GPU thread's own `gpu.position`."""
        if (name, axis) not in self.known:
            self.known[name, axis] = self.value("gpu.position", (), I64, name=name, axis=axis)
            self.dependence[self.known[name, axis]] = BOUNDS
        position: Value = self.known[name, axis]
        return position

    def split(self, value: Value) -> tuple[Value | None, int]:
        """An i64 as a base and a constant, whose sum may wrap. A constant has no base."""
        if isinstance(value, Constant):
            return None, int(value.value)
        return self._affine.get(value) or (value, 0)

    def shifted(self, base: Value | None, amount: int) -> Value:
        """`base + amount`, which is the inverse of `split`."""
        base, offset = (None, 0) if base is None else self.split(base)
        offset = (offset + amount + 2**63) % 2**64 - 2**63
        if base is None or not offset:
            return base or self.constant(offset)
        result = self._numbered("add", (base, self.constant(offset)), I64, {})
        self._affine[result] = base, offset
        return result

    def multiple(self, value: Value | None) -> int:
        """A power of two that divides `value`."""
        base, offset = (None, 0) if value is None else self.split(value)
        if isinstance(base, Parameter):
            return math.gcd(_MAX_MULTIPLE, base.attributes.get("multiple_of", 1), offset)
        return math.gcd(_MAX_MULTIPLE if base is None else self.multiples.get(base, 1), offset)

    def pure(self, name: str, operands: Sequence[Value], type: Type, **attributes: Any) -> Value:
        """The result of a pure operation, which is emitted only if nothing simpler gives it."""
        simpler = None
        if name == "select":
            simpler = self._select(*operands)
        elif type is BOOL and name in ("and", "or", "xor"):
            simpler = self._logic(name, *operands)
        elif type is I64 and name in ("add", "sub", "mul", "shl", "shr", "floordiv", "mod"):
            simpler = self._arithmetic(name, *operands)
        elif all(isinstance(v, Constant) and not v.type.is_float for v in operands):
            simpler = self._fold(attributes.get("predicate", name), operands, type)
        return simpler or self._numbered(name, operands, type, attributes)

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        return self.pure("compare", (left, right), BOOL, predicate=predicate)

    def select(self, condition: Value, first: Value, second: Value) -> Value:
        return self.pure("select", (condition, first, second), first.type)

    def conjunction(self, values: Iterable[Value]) -> Value:
        top: Value = self.true
        return reduce(lambda a, b: self.pure("and", (a, b), BOOL), dict.fromkeys(values), top)

    def disjunction(self, values: Iterable[Value]) -> Value:
        bottom: Value = self.false
        return reduce(lambda a, b: self.pure("or", (a, b), BOOL), dict.fromkeys(values), bottom)

    def negation(self, value: Value) -> Value:
        """`not value`, pushed down to the comparisons, so that a conjunction shows as one."""
        if isinstance(value, Constant):
            return self.false if value.value else self.true
        key = "not", value
        if key not in self.known:
            self.known[key] = result = self._negated(value)
            self.known.setdefault(("not", result), value)
        found: Value = self.known[key]
        return found

    def _negated(self, value: Value) -> Value:
        op = self.sources.get(value)
        if op and op.name == "compare" and not op.operands[0].type.is_float:
            return self.compare(_OPPOSITES[op.attributes["predicate"]], *op.operands)
        if op and op.name in ("and", "or"):
            combine = self.disjunction if op.name == "and" else self.conjunction
            return combine(map(self.negation, op.operands))
        return self._numbered("xor", (value, self.true), BOOL, {})

    def _numbered(
        self, name: str, operands: Sequence[Value], type: Type, attributes: Mapping[str, Any]
    ) -> Value:
        key = name, type, *operands, *attributes.items()
        result: Value | None = self.known.get(key)
        if result is None:
            op = self.emit(name, operands, (type,), **attributes)
            result = self.known[key] = op.results[0]
            self.sources[result] = op
            dependence = DATA * (type.is_integer and name in ("mod", "and"))
            for operand in operands:
                dependence |= self.dependence.get(operand, 0)
            self.dependence[result] = dependence
        return result

    def _fold(self, name: str, operands: Sequence[Value], type: Type) -> Value | None:
        numbers = [self.split(operand)[1] for operand in operands]
        if name in _FOLDS:
            return self.constant(int(_FOLDS[name](*numbers)), type)
        is_exact = name == "cast" and type.is_integer and type.holds(numbers[0])
        return self.constant(numbers[0], type) if is_exact else None

    def _select(self, condition: Value, first: Value, second: Value) -> Value | None:
        if isinstance(condition, Constant) or first is second:
            return second if condition is self.false else first
        if first.type is not BOOL:
            return None
        # These are how `and` and `or` arrive, as the phis of their short circuits.
        opposite = self.negation(condition)
        if second in (self.false, condition):
            return self.conjunction((condition, first))
        if first in (self.false, opposite):
            return self.conjunction((opposite, second))
        if first in (self.true, condition):
            return self.disjunction((condition, second))
        return self.disjunction((opposite, first)) if second in (self.true, opposite) else None

    def _logic(self, name: str, left: Value, right: Value) -> Value | None:
        if isinstance(left, Constant):
            left, right = right, left
        if not isinstance(right, Constant):
            return left if left is right and name != "xor" else None
        if name == "xor":
            return self.negation(left) if right.value else left
        return left if bool(right.value) == (name == "and") else right

    def _arithmetic(self, name: str, left: Value, right: Value) -> Value | None:
        (a, i), (b, j) = self.split(left), self.split(right)
        if name in ("shl", "shr") and b is None and 0 <= j < 62:
            name, j = "mul" if name == "shl" else "floordiv", 1 << j
        if name == "add" or (name == "sub" and b is None):
            base = self._of_bases("add", a, b) if a and b else a or b
            return self.shifted(base, i + j if name == "add" else i - j)
        if name == "sub" and b is not None:
            base = None if a is b else self._of_bases("sub", a or self.constant(0), b)
            return self.shifted(base, i - j)
        if name == "mul" and a and b:
            return self._of_bases("mul", left, right)
        if name == "mul":
            base, factor = (a, j) if a else (b, i)
            if base and factor != 1:
                base = self._of_bases("mul", base, self.constant(factor)) if factor else None
            return self.shifted(base, i * j)
        if name in ("floordiv", "mod") and b is None and j > 0:
            return self._divided(name, a, i, j)
        return None

    def _of_bases(self, name: str, left: Value, right: Value) -> Value:
        result = self._numbered(name, (left, right), I64, {})
        first, second = self.multiple(left), self.multiple(right)
        whole = first * second if name == "mul" else math.gcd(first, second)
        self.multiples[result] = min(whole, _MAX_MULTIPLE)
        return result

    def _divided(self, name: str, base: Value | None, offset: int, divisor: int) -> Value:
        """The lanes of an aligned vector have one quotient, and consecutive remainders."""
        if base is None:
            return self.constant(offset % divisor if name == "mod" else offset // divisor)
        # Only the part of the constant that is under the base's alignment is sure not to wrap.
        multiple = self.multiple(base)
        common, inner = math.gcd(multiple, divisor), offset % multiple
        if common == divisor and name == "mod":
            return self.constant(inner % divisor)
        rest = inner if common == divisor else inner % common
        operands = self.shifted(base, offset - rest), self.constant(divisor)
        result = self._numbered(name, operands, I64, {})
        if name == "mod":
            self.multiples[result] = common
        elif common == divisor:
            self.multiples[result] = multiple // divisor
        return self.shifted(result, rest if name == "mod" else rest // divisor)
