"""Emits a kernel's run-time exceptions: unconditional (`fail`) and conditional (`check`)."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from oxide import ir
from oxide.codegen.frontend.context import Context, PathEnded, Raised
from oxide.codegen.frontend.values import Scalar
from oxide.runtime.abi.fault_record import MAX_VALUES


def literal(text: str) -> str:
    """Escape `text` for use as a message template."""
    return text.replace("{", "{{").replace("}", "}}")


def fail(
    cx: Context,
    exception: type[BaseException],
    message: str,
    values: Sequence[Scalar] = (),
    arguments: tuple[tuple[str | None, Any], ...] | None = None,
) -> NoReturn:
    """Raise `exception` in the thread. `message` is a `str.format` template for `values`."""
    name = _name(cx, Raised(exception, arguments))
    cx.emit("raise", _operands(cx, values), exception=name, message=message)
    raise PathEnded


def check(
    cx: Context,
    condition: Any,
    exception: type[BaseException],
    message: str,
    values: Sequence[Scalar] = (),
    **attributes: bool,
) -> None:
    """Raise `exception` in the thread unless `condition` holds."""
    if isinstance(condition, Scalar):
        if cx.options.checks:
            operands = [condition.value, *_operands(cx, values)]
            name = _name(cx, Raised(exception))
            cx.emit("check", operands, exception=name, message=message, **attributes)
    elif not condition:
        fail(cx, exception, message, values)


def _operands(cx: Context, values: Sequence[Scalar]) -> list[ir.Value]:
    if len(values) > MAX_VALUES:
        raise cx.error(f"a message can hold {MAX_VALUES} run-time values, not {len(values)}")
    if not all(isinstance(value, Scalar) for value in values):
        hint = "show an array's elements, or `z.real` and `z.imag`; or `print` the value first"
        raise cx.error("a message can hold only real numbers", hint)
    return [value.value for value in values]


def _name(cx: Context, raised: Raised) -> str:
    """The exception's name in the IR. Arguments are compared by identity, since `1 == True` and a
    constant may define any `__eq__`."""
    name = raised.cls.__name__
    while not all(map(operator.is_, cx.exceptions.setdefault(name, raised), raised)):
        name += "'"
    return name
