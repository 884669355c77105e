"""Iteration, by inversion of control: the iterable calls `consume`, the loop's body, for each item.

Depending on the iterable, that runs the loop at compile time, unrolls it, or emits a run-time loop.
"""

from collections.abc import Callable
from enum import EnumMeta
from functools import partial
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import markers
from oxide.codegen.frontend.context import MAX_STEPS, Context, UnrollError
from oxide.codegen.frontend.data import arrays, sequences, tables
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.flow.loops import (
    MAX_FOLDED_ITERATIONS,
    count_iteration,
    counted_loop,
    try_folding,
)
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.inlining import inline_generator
from oxide.codegen.frontend.intrinsics import handles
from oxide.codegen.frontend.kinds import INT, kind_of
from oxide.codegen.frontend.markers import Unrolled
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import require_whole
from oxide.codegen.frontend.structure import as_record, describe, python_type
from oxide.codegen.frontend.values import (
    Array,
    Consumer,
    Generator,
    Record,
    Union,
    Value,
    is_constant,
)

_MOST_UNROLLED = 256
"""A longer tuple or list of constants becomes a table, unless the body needs constant items."""
_MOST_FOLDED = 2**14


def iterate(cx: Context, iterable: Any, consume: Consumer, unroll: bool) -> None:
    """Call `consume` for each item. `unroll` unrolls a constant `range` even if that emits IR."""
    cls = python_type(iterable)
    if rows := sequences.Rows.of(cx, iterable):
        _iterate_row(cx, rows, consume, unroll)
    elif isinstance(iterable, Union):
        split_union(cx, iterable, lambda option: iterate(cx, option, consume, unroll))
    elif cls is range:
        _iterate_range(cx, iterable, consume, unroll)
    elif cls is Unrolled:
        iterate(cx, iterable.fields["iterable"], consume, unroll=True)
    elif isinstance(iterable, Generator):
        inline_generator(cx, iterable, consume, unroll)
    elif isinstance(iterable, Array):
        _iterate_array(cx, iterable, consume, unroll)
    elif method := special_method(cx, iterable, "__iter__"):
        if special_method(cx, iterable, "__next__"):
            raise cx.error("a kernel cannot use `__next__`", "write `__iter__` as a generator")
        iterate(cx, cx.call(method, iterable), consume, unroll)
    elif cls is list:
        # A list may change while it is iterated over.
        _iterate_items(cx, partial(sequences.collect, cx, iterable), consume, unroll)
    else:
        items = tuple(_known_items(cx, iterable))
        _iterate_items(cx, lambda: items, consume, unroll)


@handles(markers.unroll)
def _unroll(cx: Context, iterable: Any) -> Record:
    is_run_time = python_type(iterable) is range and not isinstance(iterable, range)
    if is_run_time and (iterable := _short_range(cx, iterable)) is None:
        raise cx.error(
            "`unroll` needs a range whose bounds are constants",
            "annotate the parameter that they come from as `ox.Const[int]`, or drop `unroll`",
        )
    return Record(Unrolled, {"iterable": iterable})


def _short_range(cx: Context, numbers: Record) -> range | None:
    """The range as a constant, if its bounds come from the lengths of short axes."""
    from oxide.codegen.frontend.data import lengths

    return lengths.short_range(cx, *numbers.fields.values())


def _iterate_row(cx: Context, rows: sequences.Rows, consume: Consumer, unroll: bool) -> None:
    if fields := rows.unpacked():
        iterate(cx, fields, consume, unroll)
    else:
        positions = sequences.bounded(range, 0, rows.length(), 1)
        _iterate_range(cx, positions, lambda position: consume(rows.at(position)), unroll)


def _iterate_items(
    cx: Context, read: Callable[[], tuple[Any, ...]], consume: Consumer, unroll: bool
) -> None:
    """Unroll over known items. Many constants become a run-time loop over a table, if the body
    compiles with a run-time item."""

    def unrolled() -> None:
        position = 0
        while position < len(current := read()):
            consume(current[position])
            position += 1

    items = read()
    is_long = not unroll and tables.has_over(items, _MOST_UNROLLED) and is_constant(items)
    if not is_long or not (groups := tables.group_by_form(items)):
        unrolled()
    elif len(items) > _MOST_FOLDED or not try_folding(cx, unrolled):
        start, bounds = cx.checkpoint(), [to_ir(cx, bound, INT) for bound in (0, len(items), 1)]

        def take(item: Any) -> None:
            consume(item)
            if read() is not items:
                raise UnrollError("the list changes in the loop", "", cx.location)

        try:
            counted_loop(cx, bounds, partial(tables.with_item, cx, items, groups, use=take))
        except CompileError:
            cx.restore(start)
            unrolled()


def _known_items(cx: Context, iterable: Any) -> Any:
    for contents in (sequences.elements, sequences.entries):
        if (items := contents(cx, iterable)) is not None:
            return items
    if isinstance(iterable, set | frozenset):
        return cx.lift(cx.guards.contents(iterable), "item")
    if isinstance(iterable, EnumMeta):
        return list(iterable)
    cls = python_type(iterable)
    if hasattr(cls, "__next__") and not isinstance(iterable, Value):
        raise cx.error(
            f"a kernel cannot advance a {cls.__name__}, which lives on the host",
            "take its items before the launch, as in `tuple(iterator)`",
        )
    methods = ("__iter__", "__next__", "__getitem__")
    if any(hasattr(cls, name) for name in methods) and not kind_of(iterable):
        is_own = any(special_method(cx, iterable, name) for name in methods)
        raise cx.error(
            f"a kernel cannot iterate over {describe(iterable)}",
            "write `__iter__` as a generator" if is_own else "make it a tuple before the launch",
        )
    hint = "to count, write `range(n)`" if python_type(iterable) is int else ""
    raise cx.python_error(TypeError, f"cannot iterate over {describe(iterable)}", hint)


def _iterate_range(cx: Context, numbers: range | Record, consume: Consumer, unroll: bool) -> None:
    def at_compile_time() -> None:
        assert isinstance(numbers, range)
        for number in numbers:
            cx.step()
            if not unroll:
                count_iteration(cx)
            consume(number)

    if isinstance(numbers, range):
        if unroll and numbers[MAX_STEPS:]:
            cx.step(MAX_STEPS)
        if unroll or not numbers:
            at_compile_time()
            return
        if not numbers[MAX_FOLDED_ITERATIONS:] and try_folding(cx, at_compile_time):
            return
    bounds = as_record(numbers)
    assert bounds is not None
    start = cx.checkpoint()
    try:
        counted_loop(cx, [to_ir(cx, bound, INT) for bound in bounds.fields.values()], consume)
    except UnrollError:
        if isinstance(numbers, range) or cx.is_hand_tuned:
            raise
        cx.restore(start)
        if (known := _short_range(cx, bounds)) is None:
            raise
        _iterate_range(cx, known, consume, unroll=True)


def _iterate_array(cx: Context, array: Array, consume: Consumer, unroll: bool) -> None:
    require_whole(cx, array)
    if array.shape:
        arrays.for_each_row(
            cx,
            array,
            lambda row: consume(row if row.shape else arrays.load(cx, row)),
            unroll=unroll,
        )
    elif array.dtype.names:
        for name in array.dtype.names:
            consume(arrays.get_item(cx, array, name))
    else:
        raise cx.python_error(TypeError, "cannot iterate over a 0-d array", "read it with `a[()]`")
