"""Indices and slices along one axis: conversion to `int`, bounds checks, and clipping."""

from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.kinds import INT, kind_of, number_kind
from oxide.codegen.frontend.numbers.arithmetic import add, binary
from oxide.codegen.frontend.numbers.comparison import compare, extreme, select
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Scalar, Union


def integer(cx: Context, value: Any, what: str, *, allow_bool: bool = False) -> Any:
    """`operator.index(value)`. `what` names the value in the error."""
    if isinstance(value, Union):
        return split_union(
            cx, value, lambda option: integer(cx, option, what, allow_bool=allow_bool)
        )
    kind = kind_of(value)
    if kind is None and (method := special_method(cx, value, "__index__")):
        return integer(cx, cx.call(method, value), what)
    if kind is None or not (kind.type.is_integer or (allow_bool and kind.type is ir.BOOL)):
        hint = "use `//` for whole division, or convert with `int(...)`" if kind else ""
        raise cx.python_error(TypeError, f"{what} must be an integer, not {describe(value)}", hint)
    return convert(cx, value, INT, "store")


def exact_position(cx: Context, value: Any, what: str) -> Any:
    """`value` as an `int`, with the check that an index gets: it must not have overflowed."""
    position = integer(cx, value, what, allow_bool=True)
    if isinstance(position, Scalar) and cx.options.checks:
        cx.emit("no_overflow", [position.value])
    return position


def checked_index(cx: Context, key: Any, length: Any, axis: int | None, *, wrap: bool) -> Any:
    """Bounds-check `key` against `length`. With `wrap`, a negative one counts from the end."""
    index = integer(cx, key, "an index", allow_bool=axis is None)
    if (
        not isinstance(index, Scalar)
        and not isinstance(length, Scalar)
        and -length * wrap <= index < length
    ):
        return index % length
    if isinstance(key, Scalar):
        wrap = wrap and key.owned is None and number_kind(key).type.kind == "signed"
    if not isinstance(index, Scalar):
        index = min(max(index, ir.I64.bounds[0]), ir.I64.bounds[1])
    operands = [to_ir(cx, index, INT), to_ir(cx, length, INT)]
    is_checked = cx.options.checks or cx.target.is_checked
    facts = {"axis": axis, "wrap": wrap} | ({} if is_checked else {"trusted": True})
    position = Scalar(cx.value("index", operands, ir.I64, **facts), weak=True)
    return index if index == 0 else position


def trusted_index(cx: Context, position: int, length: int) -> Scalar:
    """A constant position that is known to be in bounds, as an `index` with no check."""
    operands = [to_ir(cx, number, INT) for number in (position, length)]
    facts = {"axis": None, "wrap": False, "trusted": True}
    return Scalar(cx.value("index", operands, ir.I64, **facts), weak=True)


def slice_axis(cx: Context, bounds: dict[str, Any], length: Any) -> tuple[Any, Any, Any]:
    """The first position, the count and the step of a slice, clipped as Python clips them."""
    start, stop, step = (
        None if bound is None else exact_position(cx, bound, "a slice's bound")
        for bound in bounds.values()
    )
    step = 1 if step is None else step
    check(cx, compare(cx, "ne", step, 0), ValueError, "slice step cannot be zero")
    if start is None and stop is None and not isinstance(step, Scalar) and step == 1:
        return 0, length, 1
    rising = compare(cx, "gt", step, 0)
    low, high = select(cx, rising, 0, -1), select(cx, rising, length, add(cx, length, -1))

    def clip(bound: Any, if_rising: Any, if_falling: Any) -> Any:
        if bound is None:
            return select(cx, rising, if_rising, if_falling)
        from_end = extreme(cx, "max", add(cx, bound, length), low)
        return select(cx, compare(cx, "lt", bound, 0), from_end, extreme(cx, "min", bound, high))

    first, last = clip(start, low, high), clip(stop, high, low)
    count = range_length(cx, first, last, step)
    if isinstance(count, Scalar):
        cx.slices.setdefault(count.value, (start, stop, step, length))
    # An empty view keeps pointing at its array's start, which is always safe to touch.
    return select(cx, compare(cx, "gt", count, 0), first, 0), count, step


def range_length(cx: Context, start: Any, stop: Any, step: Any) -> Any:
    """`len(range(start, stop, step))`."""
    rising = compare(cx, "gt", step, 0)
    inclusive = add(cx, binary(cx, "sub", stop, start), select(cx, rising, -1, 1))
    count = add(cx, binary(cx, "floordiv", inclusive, step), 1)
    is_empty = select(cx, rising, compare(cx, "ge", start, stop), compare(cx, "le", start, stop))
    return select(cx, is_empty, 0, count)
