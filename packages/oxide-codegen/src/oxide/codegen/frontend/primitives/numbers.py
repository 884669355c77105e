"""Arithmetic that Python has no name for, and a walk over the numbers in a value."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_types
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import INT, UINT, kind_of, number_kind
from oxide.codegen.frontend.library import maths, scalars
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.mixed import cases_of, in_one_type
from oxide.codegen.frontend.structure import as_record, describe, put_together, take_apart
from oxide.codegen.frontend.values import Array, Scalar, Union, is_constant


@primitive
def map_numbers(cx: Context, function: Any, *structures: Any) -> Any:
    """Apply `function` to each number in a nest of tuples, small arrays and frozen records, and to
    whatever the other nests have in the same place. Each number of the first is given one type."""
    numbers: list[Any] = []
    result = _map_numbers(cx, function, structures, numbers)
    if cx.options.is_interpreted:
        # An operation, so that it is dropped with any attempt at a loop. The debugger removes it.
        cx.emit("gpu.require", what="types", value=tuple(map(_classes, numbers)))
    return result


def _classes(number: Any) -> tuple[type, frozenset[type]]:
    """The class that a number is converted to, and those that it may have."""
    kinds = (number_kind(case.number) for case in cases_of(number))
    return number_kind(number).python_type, frozenset(kind.python_type for kind in kinds)


def _map_numbers(cx: Context, function: Any, structures: Sequence[Any], numbers: list[Any]) -> Any:
    first = structures[0]
    if kind_of(first):
        numbers.append(first)
        return cx.call(function, in_one_type(cx, first), *structures[1:])
    if Array in map(type, first.options if isinstance(first, Union) else [first]):
        return _map_elements(cx, function, structures, numbers)
    if type(first) is not tuple and as_record(first) is None:
        if isinstance(first, Union) or not is_constant(first):
            raise cx.error(
                f"threads exchange numbers, arrays, tuples and records, not {describe(first)}"
            )
        return first
    keys, parts = zip(*(take_apart(structure) or ((), ()) for structure in structures), strict=True)
    if len(set(keys)) > 1:
        raise cx.error(f"these do not match: {' and '.join(map(describe, structures))}")
    return put_together(
        keys[0], [_map_numbers(cx, function, ps, numbers) for ps in zip(*parts, strict=True)]
    )


def _map_elements(cx: Context, function: Any, structures: Sequence[Any], numbers: list[Any]) -> Any:
    """Map a small array. Results that are not numbers make a flat tuple, as the other nests are."""
    from oxide.codegen.frontend.data import small_arrays

    items = small_arrays.read(cx, structures[0]).items
    results = _map_numbers(cx, function, [tuple(items.flat), *structures[1:]], numbers)
    parts = [part for one in results for part in (take_apart(one) or ((), [one]))[1]]
    if not all(map(kind_of, parts)):
        return results
    return small_arrays.make(cx, small_arrays.arranged(results, items.shape))


@primitive
def maths_function(cx: Context, function: str, *numbers: Any) -> Any:
    return cx.call(maths.library_function, function, *numbers, narrow=True)


@primitive
def count_bits(cx: Context, operation: str, number: Any) -> Any:
    return split_types(cx, partial(scalars.count_bits, cx, operation), number)


@primitive
def multiply_high(cx: Context, a: Any, b: Any) -> Any:
    return split_types(cx, partial(_high_half, cx), a, b, common=maths.promoted)


def _high_half(cx: Context, a: Any, b: Any) -> Any:
    kind = maths.common_kind(cx, "mulhi", (a, b))
    if not kind.type.is_integer:
        raise cx.python_error(
            TypeError, f"`mulhi` needs integers of one type, not {describe(a)} and {describe(b)}"
        )
    kind = INT if kind == UINT else kind
    return Scalar(cx.value("mulhi", [to_ir(cx, a, kind), to_ir(cx, b, kind)], kind.type), kind.weak)
