"""Look-up tables: a run-time index into many constants loads from constant memory, unbranched."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.join import switch
from oxide.codegen.frontend.flow.merge import Merger
from oxide.codegen.frontend.flow.templates import (
    Template,
    incoming_values,
    instantiate,
    is_conflict,
)
from oxide.codegen.frontend.kinds import INT, kind_of, numpy_type
from oxide.codegen.frontend.numbers.arithmetic import add, multiply
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.structure import constant_key, take_apart
from oxide.codegen.frontend.values import Scalar, Union, is_constant

_MOST_BRANCHES = 32
"""Up to this many numbers, branches compile as well as a table, and range analysis learns more."""
_MOST_FORMS = 8
_NARROW_TYPES = (ir.U8, ir.I8, ir.U16, ir.I16, ir.U32, ir.I32)


def once(cx: Context, function: Callable[..., Any], constant: Any, *more: Any) -> Any:
    """Memoised `function(cx, constant, *more)`, for a long constant in an unrolled loop."""
    results, key = cx.memoized, (id(constant), function)
    if key not in results:
        results[key] = constant, function(cx, constant, *more)
    return results[key][1]


def has_over(items: Sequence[Any], count: int) -> bool:
    """Whether there are more than `count` items, counting those of nested tuples and lists."""
    pending = [items]
    while pending and (count := count - len(pending[-1])) >= 0:
        pending += [item for item in pending.pop() if isinstance(item, tuple | list)]
    return count < 0


def pick(cx: Context, items: Sequence[Any], position: Any) -> Any:
    """`items[position]`, for a position that is in range and not negative."""
    if not isinstance(position, Scalar):
        return items[position]
    if id(items) in cx.table_rows:
        _, rows, row = cx.table_rows[id(items)]
        flat = tuple(item for row in rows for item in row)
        return pick(cx, flat, add(cx, multiply(cx, row, len(items)), position))
    if has_over(items, _MOST_BRANCHES) and is_constant(tuple(items)):
        if len(items) > 1 and all(not (kind_of(item) or take_apart(item)) for item in items):
            return _one_of(cx, items, position)
        if table := once(cx, _lay_out, items):
            value = instantiate(cx, table.template, iter(_read(cx, table, position)))
            _note_rows(cx, value, items, position)
            return value
        if len(groups := group_by_form(items)) > 1:
            return with_item(cx, items, groups, position, lambda item: item)
    return switch(cx, position, {at: partial(items.__getitem__, at) for at in range(len(items))})


def _one_of(cx: Context, items: Sequence[Any], position: Scalar) -> Any:
    """Select among objects with no run-time representation, such as strings, as a `Union`."""
    options = {constant_key(item): item for item in items}
    if len(options) == 1:
        return items[0]
    tags = {key: tag for tag, key in enumerate(options)}
    if len(options) < len(items):
        position = pick(cx, [tags[constant_key(item)] for item in items], position)
    return Union(position, tuple(options.values()))


def _note_rows(cx: Context, value: Any, rows: Sequence[Any], position: Scalar) -> None:
    """Remember where a row came from, so that `table[i][j]` is one load, however long the row."""
    if type(value) is tuple:
        cx.table_rows[id(value)] = value, rows, position
        for at, part in enumerate(value):
            if type(part) is tuple:
                _note_rows(cx, part, [row[at] for row in rows], position)


def form_of(item: Any) -> Hashable:
    """A key for a constant's structure and number types. Items with one key can share a table."""
    if kind_of(item) or type(item) is list:
        return id(type(item))
    parts = take_apart(item)
    return constant_key(item) if parts is None else (parts[0], *map(form_of, parts[1]))


def group_by_form(items: Sequence[Any]) -> list[list[int]]:
    """The positions of the items of each form; empty if there are too many forms to compile."""
    groups: dict[Hashable, list[int]] = {}
    for position, item in enumerate(items):
        groups.setdefault(form_of(item), []).append(position)
    return list(groups.values()) if len(groups) <= min(_MOST_FORMS, len(items) - 1) else []


def with_item(
    cx: Context,
    items: Sequence[Any],
    groups: list[list[int]],
    position: Scalar,
    use: Callable[[Any], Any],
) -> Any:
    """`use(items[position])`, compiled once for each of `groups`."""
    if len(groups) == 1:
        return use(pick(cx, items, position))
    places = {at: (tag, rank) for tag, group in enumerate(groups) for rank, at in enumerate(group)}
    tag, rank = pick(cx, [places[at] for at in range(len(items))], position)

    def take(group: list[int]) -> Any:
        return use(pick(cx, [items[at] for at in group], rank))

    return switch(cx, tag, {number: partial(take, group) for number, group in enumerate(groups)})


class _Table(NamedTuple):
    """A record for each item, with a field for each phi that a join of all the items would need."""

    template: Template
    types: list[ir.Type]
    stored: list[ir.Type]
    layout: np.dtype[Any]
    text: str


def _lay_out(cx: Context, items: Sequence[Any]) -> _Table | None:
    start = cx.checkpoint()
    template = Merger(cx, cx.now()).template(dict(enumerate(items)))
    rows = [] if is_conflict(template) else [incoming_values(cx, template, item) for item in items]
    nans = {
        op.result: np.array(bits.value, numpy_type(bits.type)).view(numpy_type(op.result.type))
        for op in start.region.ops[start.ops :]
        if op.name == "bitcast" and isinstance(bits := op.operands[0], ir.Constant)
    }
    cx.restore(start)
    if not rows or not all(type(x) is ir.Constant or x in nans for row in rows for x in row):
        return None
    types = [leaf.type for leaf in rows[0]]
    columns = [
        [leaf.value if isinstance(leaf, ir.Constant) else nans[leaf][()] for leaf in column]
        for column in zip(*rows, strict=True)
    ]
    stored = list(map(_narrowest, types, columns))
    layout = np.dtype([("", numpy_type(type)) for type in stored], align=True)
    records = np.zeros(len(items), layout)
    for name, column in zip(layout.names or (), columns, strict=True):
        records[name] = np.array(column, layout[name])
    return _Table(template, types, stored, layout, records.tobytes().hex())


def _narrowest(type: ir.Type, numbers: list[Any]) -> ir.Type:
    if type is not ir.I64:
        return type
    low, high = min(numbers), max(numbers)
    return next((t for t in _NARROW_TYPES if t.bounds[0] <= low and high <= t.bounds[1]), type)


def _read(cx: Context, table: _Table, position: Scalar) -> list[ir.Value]:
    if not table.types:
        return []
    size = ir.Constant(ir.I64, table.layout.itemsize)
    distance = cx.value("mul", [to_ir(cx, position, INT), size], ir.I64)
    record = cx.value("offset", [place(cx, table.text, scattered=True), distance], ir.CONSTANT)
    values, fields = [], (table.layout.fields or {}).values()
    for type, stored, (_, offset, *_) in zip(table.types, table.stored, fields, strict=True):
        address = cx.value("offset", [record, ir.Constant(ir.I64, offset)], ir.CONSTANT)
        value = cx.value("load", [address], stored, align=stored.size)
        values.append(value if stored is type else cx.value("cast", [value], type))
    return values


def place(cx: Context, text: str, **facts: bool) -> ir.Value:
    """Embed some bytes, given in hexadecimal, in the kernel, and return their address.

    Pass `scattered=True` if the lanes of a warp are likely to read different parts of the table.
    """
    tables = cx.kernel.attributes.get("tables", ())
    tables += (text,) * (text not in tables)
    pointer = cx.value("constant_table", [], ir.CONSTANT, number=tables.index(text), **facts)
    cx.kernel.attributes["tables"] = tables
    return pointer
