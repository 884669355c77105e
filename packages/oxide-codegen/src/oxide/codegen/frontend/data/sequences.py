"""Tuples, lists and dicts, of constant length: a run-time index selects among SSA values."""

import itertools
import operator
from functools import partial
from types import MappingProxyType
from typing import Any

from oxide.codegen.frontend import permissions
from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.data import comparisons, tables
from oxide.codegen.frontend.data.indices import checked_index, integer
from oxide.codegen.frontend.faults import fail
from oxide.codegen.frontend.flow.join import Join, branch, divert, joined
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers.arithmetic import add
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.suggestions import CONSTANT_LENGTH
from oxide.codegen.frontend.values import (
    Conflict,
    Fields,
    Mutable,
    Record,
    Scalar,
    Union,
    Value,
    is_constant,
)
from oxide.runtime.abi import from_torch
from oxide.runtime.abi.signature import is_named_tuple

RUN_TIME: Any = object()
_RUN_TIME_COUNT = "the number of items here must be a constant, and is known only at run time"

_WIDEST_RECORD = 32
"""A row of up to this many items may be a record, whose fields differ in type."""


def as_host(cx: Context, value: Any) -> Any:
    """`value` as a Python object, with copies of the kernel's lists; else `RUN_TIME`."""
    is_list = isinstance(value, Mutable) and value.cls is list
    if not is_list and type(value) is not tuple:
        return RUN_TIME if isinstance(value, Value) else value
    items = [as_host(cx, item) for item in collect(cx, value)]
    if any(item is RUN_TIME for item in items):
        return RUN_TIME
    return items if is_list else tuple(items)


def elements(cx: Context, value: Any) -> tuple[Any, ...] | None:
    """The elements of a tuple, a list or a string; `None` for anything else."""
    if isinstance(value, tuple):
        return value if type(value) is tuple else cx.lift(tuple(value), "item")
    if isinstance(value, Mutable) and value.cls is list:
        return cx.read(value.contents, "this list")  # type: ignore[no-any-return]
    if isinstance(value, Record) and is_named_tuple(value.cls):
        return tuple(value.fields.values())
    if isinstance(value, list):
        return tables.once(cx, _lifted_items, value)  # type: ignore[no-any-return]
    return tuple(value) if isinstance(value, str | bytes) else None


def entries(cx: Context, value: Any) -> dict[Any, Any] | None:
    """The items of a dict; `None` for anything else."""
    if isinstance(value, Mutable) and value.cls is dict:
        return cx.read(value.contents, "this dict").items  # type: ignore[no-any-return]
    if isinstance(value, dict | MappingProxyType):
        return tables.once(cx, _lifted_entries, value)  # type: ignore[no-any-return]
    return None


def _lifted_items(cx: Context, items: list[Any]) -> Any:
    return cx.lift(cx.guards.contents(items), "item")


def _lifted_entries(cx: Context, mapping: Any) -> dict[Any, Any]:
    return {from_torch(key): cx.lift(item, str(key)) for key, item in cx.guards.contents(mapping)}


class Rows:
    """A row of a nested host list, chosen at run time, as `grid[i]` gives.

    It is a `Union` of lists of constants. Any other union is compiled once for each option; this
    one is read as a single table.
    """

    def __init__(self, cx: Context, union: Union) -> None:
        self._cx, self._row = cx, union.tag
        self._rows: list[Any] = [elements(cx, option) for option in union.options]
        self._lengths = [len(row) for row in self._rows]
        self.items = tuple(itertools.chain.from_iterable(self._rows))
        """The items of all rows, concatenated."""
        self.width = self._lengths[0] if len(set(self._lengths)) == 1 else None

    @classmethod
    def of(cls, cx: Context, value: Any) -> "Rows | None":
        """`None` unless `value` is such a row, and one table can hold the items of all rows."""
        if not isinstance(value, Union) or not all(type(row) is list for row in value.options):
            return None
        if not tables.has_over(value.options, comparisons.MOST_COMPARISONS):
            return None
        rows = cls(cx, value)
        if not rows.items or not is_constant(rows.items):
            return None
        is_short = rows.width is not None and rows.width <= _WIDEST_RECORD
        is_alike = all(map(kind_of, rows.items)) or len(set(map(tables.form_of, rows.items))) == 1
        return rows if is_short or is_alike else None

    def length(self) -> Any:
        return self.width or tables.pick(self._cx, self._lengths, self._row)

    def at(self, position: Any) -> Any:
        """The item at a position that is in range and not negative."""
        cx = self._cx
        if self.width and not isinstance(position, Scalar):
            return tables.pick(cx, self.items[position :: self.width], self._row)
        starts = list(itertools.accumulate(self._lengths[:-1], initial=0))
        return tables.pick(cx, self.items, add(cx, tables.pick(cx, starts, self._row), position))

    def unpacked(self) -> tuple[Any, ...] | None:
        """All the items, if every list has the same small number of them."""
        if self.width is None or self.width > _WIDEST_RECORD:
            return None
        return tuple(map(self.at, range(self.width)))


def collect(cx: Context, iterable: Any) -> tuple[Any, ...]:
    """All the items of `iterable`, whose count must be known at compile time."""
    known = elements(cx, iterable)
    if known is not None:
        return known
    if type(iterable) in (set, frozenset):
        return cx.guards.contents(iterable)  # type: ignore[no-any-return]
    if python_type(iterable) is dict and (keys := entries(cx, iterable)) is not None:
        return tuple(keys)
    bag = cx.new_mutable(list, ())

    site, is_looping = cx.loop_site, False

    def so_far() -> tuple[Any, ...]:
        if isinstance(bag.contents.value, Conflict):
            raise UnrollError(_RUN_TIME_COUNT, CONSTANT_LENGTH, cx.location)
        return bag.contents.value  # type: ignore[no-any-return]

    def append(item: Any) -> None:
        nonlocal is_looping
        is_looping = cx.loop_site is not site
        cx.write(bag.contents, (*so_far(), item))

    try:
        cx.iterate(iterable, append, unroll=True)
    except UnrollError:
        if is_looping:  # The loop's own error would be about a list that the user never wrote.
            raise UnrollError(_RUN_TIME_COUNT, CONSTANT_LENGTH, cx.location) from None
        raise
    return so_far()


def replace_contents(cx: Context, container: Any, contents: tuple[Any, ...] | Fields) -> None:
    if not isinstance(container, Mutable):
        if isinstance(container, list | dict):
            problem = f"a kernel cannot change a {describe(container)} that lives on the host"
            raise cx.error(problem, "copy it first, with `list(...)` or `dict(...)`")
        raise cx.python_error(TypeError, f"{describe(container)} does not support item assignment")
    cx.mutate(container.contents, permissions.restrict_contents(cx, container.contents, contents))


def bounded(cls: type, *bounds: Any) -> Any:
    """Make a `range` or a `slice` from a start, stop and step that may be run-time values."""
    if is_constant(bounds):
        return cls(*bounds)
    return Record(cls, dict(zip(("start", "stop", "step"), bounds, strict=True)))


def constant_slice(cx: Context, key: Any) -> slice:
    if not isinstance(key, slice):
        problem = "the bounds of a slice of a tuple or a list must be constants"
        raise UnrollError(problem, "loop with `ox.unroll`, or use an array", cx.location)
    for bound in (key.start, key.stop, key.step):
        if bound is not None:
            integer(cx, bound, "a slice's bound", allow_bool=True)
    if key.step == 0:
        fail(cx, ValueError, "slice step cannot be zero")
    return key


def _position(cx: Context, key: Any, length: int) -> Any:
    index = integer(cx, key, "an index", allow_bool=True)
    if length == 0 or not (isinstance(index, Scalar) or -length <= index < length):
        values = [index] if isinstance(index, Scalar) else []
        shown = "{}" if values else index
        fail(cx, IndexError, f"index {shown} is out of range for length {length}", values)
    return checked_index(cx, key if isinstance(key, Scalar) else index, length, None, wrap=True)


def get_element(cx: Context, sequence: Any, items: tuple[Any, ...], key: Any) -> Any:
    if python_type(key) is slice:
        bounds = constant_slice(cx, key)
        if python_type(sequence) is list:
            return cx.new_mutable(list, items[bounds])
        return (sequence if isinstance(sequence, str | bytes) else items)[bounds]
    return tables.pick(cx, items, _position(cx, key, len(items)))


def set_element(cx: Context, sequence: Any, items: tuple[Any, ...], key: Any, value: Any) -> None:
    changed = list(items)
    if python_type(key) is slice:
        try:
            changed[constant_slice(cx, key)] = collect(cx, value)
        except ValueError as error:
            raise cx.python_error(ValueError, str(error)) from None
    elif isinstance(index := _position(cx, key, len(items)), Scalar):
        for at in range(len(items)):
            changed[at] = branch(
                cx, compare(cx, "eq", index, at), lambda: value, partial(items.__getitem__, at)
            )
    else:
        changed[index] = value
    replace_contents(cx, sequence, tuple(changed))


def constant_dict_key(cx: Context, key: Any) -> Any:
    if not is_constant(key) or not _is_hashable(key):
        raise UnrollError("the keys of a dict must be hashable constants", "", cx.location)
    return key


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def look_up(cx: Context, items: dict[Any, Any], key: Any, otherwise: Any) -> Any:
    """`items[key]`, or `otherwise()` if the key is missing."""
    if is_constant(key) or not (kind_of(key) or isinstance(key, tuple | Record)):
        key = constant_dict_key(cx, key)
        return items[key] if key in items else otherwise()

    if len(items) > comparisons.MOST_COMPARISONS:
        position = comparisons.position_of(cx, list(items), key)
        value_there = partial(tables.pick, cx, list(items.values()), position)
        return branch(cx, compare(cx, "ge", position, 0), value_there, otherwise)

    def search(found: Join) -> Any:
        for candidate, value in items.items():
            if bool(kind_of(candidate)) == bool(kind_of(key)):
                equal = cx.truth(cx.call(operator.eq, key, candidate))
                divert(cx, equal, partial(found.jump, value))
        return otherwise()

    return joined(cx, search)
