"""Expressions over a traced function's variables, with their bounds and their values.

Integer arithmetic is kept as a polynomial, so equal lengths are one object however they were
computed, and most comparisons that planning makes follow from the bounds alone.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.abi.signature import constant_key
from oxide.runtime.bundles.program import OPERATIONS, look_up
from oxide.runtime.calls.numbers import number_type

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_UNBOUNDED = 2**1100
_LONGEST_SHIFT = 128
_FITS_I64 = 2**62

_Monomial = tuple["Expression", ...]
_Polynomial = dict[_Monomial, int]


class Expression:
    """One of a program's operations, or a `variable`, a `constant` or a `table`. It is interned.

    Attributes:
        detail: A constant's value, a variable's position, a cast's class, or a table's edges and
            cells.
        cls: The class of its value.
        low, high: Bounds on the value of an integer.
    """

    __slots__ = (
        *("cls", "detail", "high", "low", "op", "operands", "polynomial", "serial", "variables"),
    )

    def __init__(
        self, op: str, operands: tuple["Expression", ...], detail: Any, cls: type, serial: int
    ) -> None:
        self.op, self.operands, self.detail, self.cls = op, operands, detail, cls
        self.serial = serial
        self.variables: frozenset[Expression] = frozenset([self] if op == "variable" else ()).union(
            *(operand.variables for operand in operands)
        )
        self.low, self.high = _bounds(self)
        self.polynomial: _Polynomial = {(self,): 1}

    def operation(self) -> Callable[..., Any]:
        if self.op == "table":
            return lambda *sizes: look_up(*self.detail, sizes)  # type: ignore[call-arg]
        if self.op == "cast":
            return lambda value: OPERATIONS["cast"](self.detail, value)
        return OPERATIONS[self.op]


class Expressions:
    """Makes the expressions of one trace."""

    def __init__(self) -> None:
        self._known: dict[Any, Expression] = {}
        self.ranges: list[range | None] = []
        """The values of each variable; `None` for any of its class."""

    def _make(self, op: str, operands: Iterable[Expression], detail: Any, cls: type) -> Expression:
        operands = tuple(operands)
        key = op, operands, constant_key(detail) if op == "constant" else detail
        if (found := self._known.get(key)) is None:
            found = self._known[key] = Expression(op, operands, detail, cls, len(self._known))
            if op == "constant" and cls is int:
                found.polynomial = {(): detail} if detail else {}
        return found

    def constant(self, value: Any) -> Expression:
        return self._make("constant", (), value, type(value))

    def variable(self, cls: type, values: range | None) -> Expression:
        made = self._make("variable", (), len(self.ranges), cls)
        self.ranges.append(values)
        if values is not None:
            made.low, made.high = values[0], values[-1]
        return made

    def table(self, sizes: Iterable[Expression], edges: Any, cells: tuple[int, ...]) -> Expression:
        return self._make("table", sizes, (edges, cells), int)

    def opaque(self, op: str, operands: Iterable[Expression], cls: type) -> Expression:
        """An operation that is not simplified, and gives a number of class `cls`."""
        return self._make(op, operands, cls if op == "cast" else None, cls)

    def integer(self, op: str, *operands: Expression) -> Expression:
        """An operation on `int`s that gives an `int` or a `bool`, and does not raise."""
        if all(operand.op == "constant" for operand in operands):
            return self.constant(OPERATIONS[op](*(operand.detail for operand in operands)))
        first, last = operands[0], operands[-1]
        a, b = first.polynomial, last.polynomial
        number = last.detail if last.op == "constant" else None
        if op in ("add", "sub"):
            return self._of(_sum(a, b, 1 if op == "add" else -1))
        if op == "mul":
            return self._of(_product(a, b))
        if op in ("neg", "invert"):
            return self._of(_sum({(): -1} if op == "invert" else {}, a, -1))
        if op in COMPARISONS:
            return self._comparison(op, _sum(a, b, -1))
        if op in ("floordiv", "mod"):
            return self._division(op, first, last)
        if op in ("min", "max") and (order := self.integer("le", first, last)).op == "constant":
            return first if order.detail == (op == "min") else last
        if op in ("min", "max") and self.integer("ge", first, last).detail:
            return last if op == "min" else first
        if op in ("lshift", "rshift") and number is not None:
            power = self.constant(1 << number)
            return self.integer("mul" if op == "lshift" else "floordiv", first, power)
        return self._settled(self.opaque(op, operands, int))

    def _settled(self, expression: Expression) -> Expression:
        return self.constant(expression.low) if expression.low == expression.high else expression

    def _of(self, polynomial: _Polynomial) -> Expression:
        if (found := self._known.get(key := frozenset(polynomial.items()))) is not None:
            return found
        terms = []
        for monomial in sorted(polynomial, key=lambda m: [-atom.serial for atom in m]):
            factors = [*monomial]
            if polynomial[monomial] != 1 or not factors:
                factors.append(self.constant(polynomial[monomial]))
            terms.append(self._chain("mul", factors))
        found = self._known[key] = self._chain("add", terms or [self.constant(0)])
        found.polynomial = polynomial
        return found

    def _chain(self, op: str, operands: list[Expression]) -> Expression:
        result = operands[0]
        for operand in operands[1:]:
            result = self.opaque(op, (result, operand), int)
        return result

    def _comparison(self, op: str, difference: _Polynomial) -> Expression:
        if op in ("lt", "le"):
            difference = _sum({}, difference, -1)
        if op in ("lt", "gt"):
            difference = _sum(difference, {(): 1}, -1)
        offset = difference.pop((), 0)
        common = math.gcd(*difference.values()) or 1
        left = self._of({monomial: n // common for monomial, n in difference.items()})
        if op in ("eq", "ne"):
            wanted = -offset // common
            if offset % common or not left.low <= wanted <= left.high:
                return self.constant(op == "ne")
            if left.low == left.high:
                return self.constant(op == "eq")
            return self.opaque(op, (left, self.constant(wanted)), bool)
        least = -(offset // common)
        if left.low >= least or left.high < least:
            return self.constant(left.low >= least)
        return self.opaque("ge", (left, self.constant(least)), bool)

    def _division(self, op: str, dividend: Expression, divisor: Expression) -> Expression:
        """Terms that are multiples of the divisor are divided exactly."""
        quotient: _Polynomial = {}
        rest = dict(dividend.polynomial)
        if dividend is divisor:
            quotient, rest = {(): 1}, {}
        elif len(divisor.polynomial) == 1:
            ((atoms, factor),) = divisor.polynomial.items()
            for monomial, coefficient in dividend.polynomial.items():
                if coefficient % factor == 0 and (left := _without(monomial, atoms)) is not None:
                    quotient[left] = rest.pop(monomial) // factor
        remainder = self._of(rest)
        if not rest or 0 <= remainder.low <= remainder.high < divisor.low:
            return self._of(quotient) if op == "floordiv" else remainder
        if remainder.op == divisor.op == "constant":
            part = self.integer(op, remainder, divisor)
        else:
            part = self._settled(self.opaque(op, (remainder, divisor), int))
        return self._of(_sum(quotient, part.polynomial, 1)) if op == "floordiv" else part


def _sum(a: _Polynomial, b: _Polynomial, sign: int) -> _Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + sign * coefficient
    return {monomial: n for monomial, n in total.items() if n}


def _product(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    total: _Polynomial = {}
    for first, m in a.items():
        for second, n in b.items():
            monomial = tuple(sorted((*first, *second), key=lambda atom: atom.serial))
            total[monomial] = total.get(monomial, 0) + m * n
    return {monomial: n for monomial, n in total.items() if n}


def _without(monomial: _Monomial, atoms: _Monomial) -> _Monomial | None:
    left = list(monomial)
    for atom in atoms:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _bounds(expression: Expression) -> tuple[int, int]:
    op, operands, cls = expression.op, expression.operands, expression.cls
    if op == "constant" and isinstance(expression.detail, int | np.integer):
        return int(expression.detail), int(expression.detail)
    if op == "table":
        return min(expression.detail[1]), max(expression.detail[1])
    if op == "index":
        return operands[0].low, operands[0].high
    if cls is not int or op in ("variable", "cast"):
        number = number_type(cls)
        values = number and number.values
        return (values[0], values[-1]) if values else (-_UNBOUNDED, _UNBOUNDED)
    if any(operand.cls is not int for operand in operands):
        return -_UNBOUNDED, _UNBOUNDED
    a, b = operands[0], operands[-1]
    largest = max(-a.low, a.high)
    if op == "abs":
        return max(a.low, 0), largest
    if op == "bit_length":
        return max(a.low, 0).bit_length(), largest.bit_length()
    if op == "gcd":
        limits = [each.high for each in operands if each.low > 0]
        return (1, min(limits)) if limits else (0, max(largest, -b.low, b.high))
    if op == "mod":
        return (
            (0, min(b.high - 1, a.high if a.low >= 0 else b.high))
            if b.low >= 0
            else (b.low, max(b.high, 0))
        )
    if op in ("and", "or", "xor") and min(a.low, b.low) >= 0:
        return 0, (1 << max(a.high, b.high).bit_length()) - 1
    if op == "floordiv" and b.low < 0:
        return -largest, largest
    # A divisor is not 0, and a shift is not negative: the trace has tested that.
    least = {"floordiv": 1, "lshift": 0, "rshift": 0}.get(op, b.low)
    if op in ("add", "mul", "floordiv", "rshift", "min", "max") or (
        op == "lshift" and b.high <= _LONGEST_SHIFT
    ):
        seconds = max(b.low, least), max(b.high, least)
        corners = [OPERATIONS[op](x, y) for x in (a.low, a.high) for y in seconds]
        return min(corners), max(corners)
    return -_UNBOUNDED, _UNBOUNDED


def value_at(expression: Expression, values: dict[Expression, Any]) -> Any:
    """`values` has those of the variables, and gains all that are computed."""
    if expression.op == "constant":
        return expression.detail
    if expression not in values:
        operands = [value_at(operand, values) for operand in expression.operands]
        values[expression] = expression.operation()(*operands)
    return values[expression]


_VECTORIZED: Mapping[str, Callable[..., Any]] = {
    **{op: OPERATIONS[op] for op in COMPARISONS},
    **{
        op: OPERATIONS[op]
        for op in ["add", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor", "abs"]
    },
    **{"gcd": np.gcd, "min": np.minimum, "max": np.maximum},
}


def values_in(
    expression: Expression,
    columns: Mapping[Expression, NDArray[Any]],
    computed: dict[Expression, Any] | None = None,
) -> NDArray[Any]:
    """Its value in each row, or a NaN where it would raise. `computed` is kept for `columns`."""
    known = {} if computed is None else computed

    def compute(each: Expression) -> Any:
        if each.op == "constant":
            return each.detail
        if each not in known:
            known[each] = _column(each, columns, [*map(compute, each.operands)])
        return known[each]

    with np.errstate(all="ignore"):
        return np.asarray(compute(expression))


def _largest(numbers: Any) -> int | None:
    """The greatest magnitude among `int`s, if that leaves them room in 64 bits."""
    if type(numbers) is np.ndarray and numbers.dtype != np.int64:
        return None
    largest = max(-int(np.min(numbers)), int(np.max(numbers)))
    return largest if largest < _FITS_I64 else None


def _is_small(expression: Expression) -> bool:
    return expression.cls is int and max(-expression.low, expression.high) < _FITS_I64


def _stays_small(expression: Expression, operands: list[Any]) -> bool:
    """Whether NumPy's i64 computes it exactly: by the bounds, or else by these values."""
    if any(each.cls is not int for each in expression.operands):
        return False
    if all(map(_is_small, expression.operands)) and (
        expression.cls is bool or _is_small(expression)
    ):
        return all(type(each) is int or each.dtype == np.int64 for each in operands)
    sizes: Any = [*map(_largest, operands)]
    if None in sizes:
        return False
    if expression.op == "lshift":
        return bool(sizes[0].bit_length() + sizes[1] < 62)
    return expression.op != "mul" or bool(sizes[0] * sizes[1] < _FITS_I64)


def _column(
    expression: Expression, columns: Mapping[Expression, NDArray[Any]], operands: list[Any]
) -> Any:
    op = expression.op
    if op == "variable":
        return columns[expression].astype(np.int64 if expression.cls in (int, bool) else object)
    if _stays_small(expression, operands):
        if op in _VECTORIZED:
            return _VECTORIZED[op](*operands)
        if op == "bit_length":
            return np.searchsorted(1 << np.arange(63), abs(operands[0]), "right")
        if op == "table":
            edges, cells = expression.detail
            pairs = zip(edges, operands, strict=True)
            places = [np.searchsorted(axis[:-1], sizes) for axis, sizes in pairs]
            return np.reshape(cells, [*map(len, edges)])[*places]
    operation = expression.operation()

    def guarded(*numbers: Any) -> Any:
        try:
            return operation(*numbers)
        except (ArithmeticError, ValueError, TypeError):
            return math.nan

    boxed = [each.astype(object) if type(each) is np.ndarray else _box(each) for each in operands]
    is_total = op in _VECTORIZED and all(each.cls is int for each in expression.operands)
    result = np.frompyfunc(operation if is_total else guarded, len(boxed), 1)(*boxed)
    if is_total or op in ("table", "bit_length"):
        with contextlib.suppress(OverflowError):
            return result.astype(np.int64 if expression.cls is int else bool)
    return result


def _box(number: Any) -> NDArray[Any]:
    """NumPy would convert a scalar of its own to Python's."""
    box = np.empty(1, object)
    box[0] = number
    return box
