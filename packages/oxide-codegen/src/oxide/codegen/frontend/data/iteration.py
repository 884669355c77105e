"""Iteration, turned inside out: the iterable is given the loop's body to call for each item."""

from enum import EnumMeta
from typing import Any

from oxide.codegen.frontend.context import MAX_STEPS, Context
from oxide.codegen.frontend.data import arrays, sequences, views
from oxide.codegen.frontend.data.attributes import special_method
from oxide.codegen.frontend.data.ownership import require_whole
from oxide.codegen.frontend.flow.loops import (
    MAX_FOLDED_PASSES,
    count_pass,
    counted_loop,
    try_folding,
)
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.inlining import drive
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import INT
from oxide.codegen.frontend.structure import as_record, describe, python_type
from oxide.codegen.frontend.values import Array, Consumer, Generator, Record, Union


class Unrolled:
    """The class of what `unroll` returns."""


def iterate(cx: Context, iterable: Any, consume: Consumer, unroll: bool) -> None:
    """With `unroll`, a loop over constants is unrolled even though it emits code."""
    cls = python_type(iterable)
    if isinstance(iterable, Union):
        each(cx, iterable, lambda option: iterate(cx, option, consume, unroll))
    elif cls is range:
        _iterate_range(cx, iterable, consume, unroll)
    elif cls is Unrolled:
        iterate(cx, iterable.fields["iterable"], consume, unroll=True)
    elif isinstance(iterable, Generator):
        drive(cx, iterable, consume, unroll)
    elif isinstance(iterable, Array):
        _iterate_array(cx, iterable, consume, unroll)
    elif method := special_method(cx, iterable, "__iter__"):
        if special_method(cx, iterable, "__next__"):
            raise cx.error("a kernel cannot use `__next__`", "write `__iter__` as a generator")
        iterate(cx, cx.call(method, iterable), consume, unroll)
    elif cls is list:
        # A list may grow or shrink while it is iterated over.
        position = 0
        while position < len(items := sequences.elements(cx, iterable) or ()):
            consume(items[position])
            position += 1
    else:
        for item in _known_items(cx, iterable):
            consume(item)


def _known_items(cx: Context, iterable: Any) -> Any:
    for contents in (sequences.elements, sequences.entries):
        if (items := contents(cx, iterable)) is not None:
            return items
    if isinstance(iterable, set | frozenset):
        return cx.guards.contents(iterable)
    if isinstance(iterable, EnumMeta):
        return list(iterable)
    hint = "to count, write `range(n)`" if python_type(iterable) is int else ""
    raise cx.python_error(TypeError, f"cannot iterate over {describe(iterable)}", hint)


def _iterate_range(cx: Context, numbers: range | Record, consume: Consumer, unroll: bool) -> None:
    def at_compile_time() -> None:
        assert isinstance(numbers, range)
        for number in numbers:
            cx.step()
            if not unroll:
                count_pass(cx)
            consume(number)

    if isinstance(numbers, range):
        if unroll and numbers[MAX_STEPS:]:
            cx.step(MAX_STEPS)
        if unroll or not numbers:
            at_compile_time()
            return
        if not numbers[MAX_FOLDED_PASSES:] and try_folding(cx, at_compile_time):
            return
    bounds = as_record(numbers)
    assert bounds is not None
    counted_loop(cx, [to_ir(cx, bound, INT) for bound in bounds.fields.values()], consume)


def _iterate_array(cx: Context, array: Array, consume: Consumer, unroll: bool) -> None:
    require_whole(cx, array)
    if array.shape:
        views.for_each_row(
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
