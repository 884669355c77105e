"""The values that a trace's variables can take on one path, as tables of sample points.

Variables are independent until a condition relates them, and each related group has one table. A
table is *complete* if it lists every point, so that the cases found in it are all that there are.
One that would be too large is a sample, to which each new condition adds points at its boundary.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oxide.codegen.aot.expressions import COMPARISONS, Expression, values_in
from oxide.runtime.bundles.program import case_key

MOST_POINTS = 2**20
"""In a complete table."""
_KEPT_VALUES = 2**25
_SAMPLE = 2**13
_PAIRS = 2**9
"""The segments along which a boundary is sought."""
_FLOATS = (0.0, -0.0, 1e-30, 1e-5, 0.25, 0.5, 1.0, 2.0, 1e3, 1e30, math.inf, math.nan)
_USUAL_FLOAT = 0.75

Key = int | str
Point = dict[Expression, Any]
Columns = dict[Expression, NDArray[Any]]


class Table(NamedTuple):
    """Points of some related variables, all of which meet the `conditions`."""

    columns: Columns
    is_complete: bool
    conditions: tuple[tuple[Expression, Key], ...] = ()

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))


class _Recent:
    """The expressions computed on the latest table, which the next conditions often build on."""

    def __init__(self) -> None:
        self._columns: Columns = {}
        self._computed: dict[Expression, Any] = {}

    def values(self, expression: Expression, table: Table) -> NDArray[Any]:
        if table.columns is not self._columns or len(self._computed) * table.rows > _KEPT_VALUES:
            self._columns, self._computed = table.columns, {}
        return values_in(expression, table.columns, self._computed)


class Domain:
    """A table for each variable. `ranges` has their values, by their positions."""

    def __init__(
        self, tables: Mapping[Expression, Table], ranges: Sequence[range | None], recent: _Recent
    ) -> None:
        self._tables, self._ranges, self._recent = tables, ranges, recent

    @classmethod
    def whole(cls, variables: Sequence[Expression], ranges: Sequence[range | None]) -> "Domain":
        return cls(
            {each: _table_of(each, ranges[each.detail]) for each in variables}, ranges, _Recent()
        )

    def witness(self) -> Point:
        """A point with large lengths, for which kernels are compiled as they would usually be."""
        point: Point = {}
        for variable, table in self._tables.items():
            if variable not in point:
                row = int(np.argmax(sum(map(self._appeal, table.columns.items()))))
                point |= {each: _item(column, row) for each, column in table.columns.items()}
        return point

    def _appeal(self, item: tuple[Expression, NDArray[Any]]) -> NDArray[Any]:
        numbers = np.nan_to_num(item[1].astype(float), nan=-1e9, posinf=1e9, neginf=-1e9)
        if self._ranges[item[0].detail] is None:
            return -np.log1p(abs(numbers - _USUAL_FLOAT))  # type: ignore[no-any-return]
        return np.log1p(np.maximum(numbers, 0))  # type: ignore[no-any-return]

    def values(self, expression: Expression, point: Point) -> tuple[NDArray[Any], bool]:
        """The distinct values that an integer takes, in order, and whether those are all."""
        table = self._joined(expression, point)
        return np.unique(values_in(expression, table.columns)), table.is_complete

    def split(
        self, expression: Expression, point: Point, most: int
    ) -> tuple[dict[Key, "Domain"], bool] | None:
        """The part for each value of `expression`, and whether it can have no other value.

        `point` is in the domain, and so in one of the parts. `None` for over `most` parts.
        """
        table = self._joined(expression, point)
        if not table.is_complete:
            table = self._refined(table, expression, point)
        keys, groups = _grouped(self._recent.values(expression, table))
        if len(keys) > most:
            return None
        parts = {}
        for at, key in enumerate(keys):
            columns = table.columns if len(keys) == 1 else _rows(table.columns, groups == at)
            is_complete, conditions = table.is_complete, table.conditions
            if not is_complete or len(keys) > 1:
                conditions = *conditions, (expression, key)
            part = Table(columns, is_complete, conditions)
            if not is_complete and len(keys) > 1:
                part = self._replenished(part)
            parts[key] = Domain(
                {**self._tables, **dict.fromkeys(columns, part)}, self._ranges, self._recent
            )
        return parts, table.is_complete or (expression.cls is bool and len(keys) == 2)

    def _joined(self, expression: Expression, point: Point) -> Table:
        """One table with all of the expression's variables."""
        ordered = sorted(expression.variables, key=lambda variable: variable.serial)
        tables = [*{id(self._tables[each]): self._tables[each] for each in ordered}.values()]
        if len(tables) == 1:
            return tables[0]
        sizes = [table.rows for table in tables]
        is_complete = all(t.is_complete for t in tables) and math.prod(sizes) <= MOST_POINTS
        picks: Any
        if is_complete:
            picks = np.indices(sizes, np.int32).reshape(len(sizes), -1)
        else:
            random = _random()
            picks = [_towards_ends(random, table, 4 * _SAMPLE) for table in tables]
        columns: Columns = {}
        for table, rows in zip(tables, picks, strict=True):
            columns |= _rows(table.columns, rows)
        conditions = tuple(each for table in tables for each in table.conditions)
        return Table(columns, is_complete, conditions)

    def _refined(self, table: Table, expression: Expression, point: Point) -> Table:
        """With `point`, and with points at which a comparison is about to change."""
        here = {each: _column([point[each]], c.dtype) for each, c in table.columns.items()}
        table, found = table._replace(columns=_both(table.columns, here)), list[Columns]()
        if expression.op in COMPARISONS:
            found += _near_constants(table, expression)
            if all(operand.cls is int for operand in expression.operands):
                found += _at_boundary(table, expression)
        return self._extended(table, found) if found else table

    def _replenished(self, table: Table) -> Table:
        """A part may have been left with few points, so look for more between and beside them."""
        integers = [each for each in table.columns if each.cls is int]
        if table.rows >= _SAMPLE // 4 or not integers:
            return table
        random = _random()
        first, second = (
            _rows(table.columns, random.integers(table.rows, size=_SAMPLE)) for _ in "ab"
        )
        share, shift = random.random(_SAMPLE), random.integers(-64, 65, _SAMPLE)
        between, beside, mixed = dict(first), dict(first), dict(first)
        for each in integers:
            a, b = first[each], second[each]
            between[each] = a + ((b.astype(float) - a) * share / 2).astype(np.int64)
            beside[each] = a + shift * (random.random(_SAMPLE) < 0.75)
            mixed[each] = np.where(random.random(_SAMPLE) < 0.5, a, b)
        return self._extended(table, [between, beside, mixed])

    def _extended(self, table: Table, found: Sequence[Columns]) -> Table:
        """With those of the points that are in range and meet the conditions."""
        new = {each: np.concatenate([part[each] for part in found]) for each in table.columns}
        for each in table.columns:
            if (values := self._ranges[each.detail]) is not None:
                column = np.clip(new[each], values[0], values[-1])
                new[each] = column - (column - values[0]) % values.step
        new = _distinct(new)
        for condition, key in table.conditions:
            keys, groups = _grouped(values_in(condition, new))
            if key not in keys:
                return table
            if len(keys) > 1:
                new = _rows(new, groups == keys.index(key))
        return table._replace(columns=_both(table.columns, new))


def _random() -> np.random.Generator:
    """Seeded, so that a build is repeatable."""
    return np.random.default_rng(0)


def _table_of(variable: Expression, values: range | None) -> Table:
    if values is not None and (count := (values[-1] - values[0]) // values.step + 1) <= MOST_POINTS:
        return Table({variable: _compact(values[0] + values.step * np.arange(count))}, True)
    cls: Any = variable.cls
    if not issubclass(cls, int | np.integer):
        with np.errstate(all="ignore"):
            floats = [cls(n) for n in (_USUAL_FLOAT, *_FLOATS, *(-n for n in _FLOATS))]
        return Table({variable: _column(floats, object)}, False)
    low, high, random = variable.low, variable.high, _random()
    spread = [int(2**e) for e in random.uniform(0, max(-low, high).bit_length(), _SAMPLE // 8)]
    round_numbers = [n << bits for n in range(1, 16, 2) for bits in range(64)]
    near = [n + shift for n in (low, high, *round_numbers) for shift in (-1, 0, 1)]
    numbers = {*range(256), *spread, *near, *(n & -256 for n in spread)}
    numbers |= (
        {-n for n in numbers} | {low + n for n in numbers} | {high - n for n in numbers if n < 256}
    )
    step = 1 if values is None else values.step
    kept = sorted({n - (n - low) % step for n in numbers if low <= n <= high})
    if variable.cls is int:
        return Table({variable: np.array(kept, np.int64)}, False)
    return Table({variable: _column([*map(cls, kept)], object)}, False)


def _compact(numbers: NDArray[Any]) -> NDArray[Any]:
    """Every case of a trace keeps its part of a table."""
    return numbers.astype(np.int32) if abs(numbers).max() < 2**31 else numbers


def _column(items: Sequence[Any], dtype: Any) -> NDArray[Any]:
    return np.fromiter(items, dtype, len(items))


def _item(column: NDArray[Any], row: int) -> Any:
    return column[row] if column.dtype == object else int(column[row])


def _rows(columns: Columns, chosen: Any) -> Columns:
    return {variable: column[chosen] for variable, column in columns.items()}


def _both(first: Columns, second: Columns) -> Columns:
    return {each: np.concatenate([column, second[each]]) for each, column in first.items()}


def _distinct(columns: Columns) -> Columns:
    if any(column.dtype == object for column in columns.values()):
        return columns
    ordered = _rows(columns, np.lexsort([*columns.values()]))
    changes = np.any([column[1:] != column[:-1] for column in ordered.values()], axis=0)
    return _rows(ordered, np.concatenate([[True], changes]))


def _grouped(values: NDArray[Any]) -> tuple[list[Key], NDArray[Any]]:
    """The distinct keys of the values, and the position among them of each value's."""
    if values.dtype == bool:
        trues = np.count_nonzero(values)
        return ([0, 1] if 0 < trues < len(values) else [int(trues > 0)]), values
    if values.dtype != object:
        distinct, groups = np.unique(values, return_inverse=True)
        return distinct.tolist(), groups
    places: dict[Key, int] = {}
    groups = np.array([places.setdefault(case_key(value), len(places)) for value in values])
    return [*places], groups


def _towards_ends(random: np.random.Generator, table: Table, count: int) -> NDArray[Any]:
    """Random rows, many with the least or the greatest values, where special cases gather."""
    size = sum(abs(column.astype(float)) for column in table.columns.values())
    ranks = (table.rows ** random.random(count)).astype(np.int64) - 1
    choices = ranks, table.rows - 1 - ranks, random.integers(table.rows, size=count)
    return np.argsort(size)[np.choose(random.integers(3, size=count), choices)]


def _near_constants(table: Table, comparison: Expression) -> Iterator[Columns]:
    """Points at which a variable that is no `int` is at or beside the comparison's constant."""
    rows = _rows(table.columns, slice(16))
    for variable in comparison.variables:
        for operand in comparison.operands:
            if variable.cls is not int and operand.op == "constant":
                for number in _beside(variable.cls, operand.detail):
                    yield rows | {variable: _column([number] * len(rows[variable]), object)}


def _beside(cls: Any, number: Any) -> list[Any]:
    if issubclass(cls, np.integer):
        whole = int(number) if math.isfinite(number) else 0
        return [
            cls(n)
            for n in range(whole - 1, whole + 2)
            if np.iinfo(cls).min <= n <= np.iinfo(cls).max
        ]
    with np.errstate(all="ignore"):
        return [cls(np.nextafter(cls(number), cls(end))) for end in (-math.inf, number, math.inf)]


def _at_boundary(table: Table, comparison: Expression) -> Iterator[Columns]:
    """Bisect segments on which the sides of a comparison change order, and give their ends.

    Some segments join two points of the table, and the others run along one variable's whole range.
    """
    integers = [each for each in table.columns if each.cls is int]
    left, right = comparison.operands

    def is_above(columns: Columns) -> NDArray[Any]:
        try:
            return np.asarray(values_in(left, columns) >= values_in(right, columns), bool)
        except (ArithmeticError, ValueError):  # A point is not on this path, and divides by 0.
            return np.zeros(len(columns[integers[0]]), bool)

    if not integers:
        return
    random = _random()
    start, end = (_rows(table.columns, random.integers(table.rows, size=_PAIRS)) for _ in "ab")
    end = start | {each: end[each] for each in integers}
    segments = [(start, end)]
    for each in comparison.variables.intersection(integers):
        column = table.columns[each]
        ends = (start | {each: np.full(_PAIRS, n)} for n in (column.min(), column.max()))
        segments += [(start, each_end) for each_end in ends]
    start, end = (
        {each: np.concatenate([pair[side][each] for pair in segments]) for each in table.columns}
        for side in (0, 1)
    )
    first = is_above(start)
    if not (crosses := first != is_above(end)).any():
        return
    start, end, first = _rows(start, crosses), _rows(end, crosses), first[crosses]
    while any((abs(start[each] // 2 - end[each] // 2) > 1).any() for each in integers):
        start, end = _halved(start, end, integers, lambda middle: is_above(middle) == first)
    for _ in range(2):
        start, end = _halved(start, end, integers, lambda middle: is_above(middle) == first)
    yield from (start, end)


def _halved(
    start: Columns, end: Columns, integers: Sequence[Expression], is_like_start: Any
) -> tuple[Columns, Columns]:
    middle = start | {e: (start[e] & end[e]) + ((start[e] ^ end[e]) >> 1) for e in integers}
    moves = is_like_start(middle)
    return (
        start | {each: np.where(moves, middle[each], start[each]) for each in integers},
        end | {each: np.where(moves, end[each], middle[each]) for each in integers},
    )
