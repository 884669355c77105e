"""Applies an operation to a value whose type is chosen at run time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oxide.codegen.frontend.context import Context, PythonError
from oxide.codegen.frontend.faults import check, literal
from oxide.codegen.frontend.flow.join import switch
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.values import Union


def each(cx: Context, value: Any, operation: Callable[[Any], Any]) -> Any:
    """`operation(value)`, compiled for each option if `value` is a `Union`.

    An option that Python would reject, such as `None` in a sum, becomes a run-time check.
    """
    if not isinstance(value, Union):
        return operation(value)
    remaining = dict(enumerate(value.options))
    trying, control = 0, None

    def attempt(number: int) -> Any:
        nonlocal trying, control
        trying, control = number, cx.control()
        return operation(remaining[number])

    while True:
        start = cx.checkpoint()
        try:
            return switch(cx, value.tag, {number: partial(attempt, number) for number in remaining})
        except PythonError as error:
            if error.control != control:
                raise  # Only some threads with this option would get there.
            del remaining[trying]
            cx.restore(start)
            if not remaining:
                error.control = cx.control()
                raise
            check(cx, compare(cx, "ne", value.tag, trying), error.exception, literal(error.problem))


def each_of(cx: Context, values: Sequence[Any], operation: Callable[..., Any]) -> Any:
    """`operation(*values)`, compiled for each combination of their options."""
    at = next((at for at, value in enumerate(values) if isinstance(value, Union)), None)
    if at is None:
        return operation(*values)
    before, after = values[:at], values[at + 1 :]
    return each(cx, values[at], lambda option: each_of(cx, [*before, option, *after], operation))


def without(
    cx: Context, value: Union, option: Any, exception: type[Exception], message: str
) -> Any:
    """`value`, after a check that it is not `option`."""
    number = next((n for n, candidate in enumerate(value.options) if candidate is option), None)
    if number is None:
        return value
    check(cx, compare(cx, "ne", value.tag, number), exception, literal(message))
    rest = {n: candidate for n, candidate in enumerate(value.options) if n != number}
    return switch(cx, value.tag, {n: partial(rest.__getitem__, n) for n in rest})
