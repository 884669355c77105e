"""Emits the exceptions that a kernel raises at run time."""

from collections.abc import Sequence
from typing import Any, NoReturn

from oxide import ir
from oxide.codegen.frontend.context import Context, PathEnded
from oxide.codegen.frontend.values import Scalar
from oxide.runtime.abi.fault_record import MAX_VALUES


def literal(text: str) -> str:
    """`text` as a message template with no fields."""
    return text.replace("{", "{{").replace("}", "}}")


def fail(
    cx: Context, exception: type[BaseException], message: str, values: Sequence[Scalar] = ()
) -> NoReturn:
    """Raise `exception` in the thread. `message` is a `str.format` template for `values`."""
    cx.emit("raise", _operands(cx, values), exception=_name(cx, exception), message=message)
    raise PathEnded


def check(
    cx: Context,
    condition: Any,
    exception: type[BaseException],
    message: str,
    values: Sequence[Scalar] = (),
) -> None:
    """Raise `exception` in the thread unless `condition` holds."""
    if isinstance(condition, Scalar):
        if cx.options.checks:
            operands = [condition.value, *_operands(cx, values)]
            cx.emit("check", operands, exception=_name(cx, exception), message=message)
    elif not condition:
        fail(cx, exception, message, values)


def _operands(cx: Context, values: Sequence[Scalar]) -> list[ir.Value]:
    if len(values) > MAX_VALUES:
        raise cx.error(f"a message can hold {MAX_VALUES} run-time values, not {len(values)}")
    if not all(isinstance(value, Scalar) for value in values):
        raise cx.error("a message can hold only real numbers", "show `z.real` and `z.imag`")
    return [value.value for value in values]


def _name(cx: Context, exception: type[BaseException]) -> str:
    name = exception.__name__
    while cx.exceptions.setdefault(name, exception) is not exception:
        name += "'"
    return name
