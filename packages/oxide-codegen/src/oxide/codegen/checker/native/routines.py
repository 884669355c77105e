"""Functions in the kernel language that are compiled once and called, rather than inlined."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from oxide import ir
from oxide.codegen.checker.native.structs import address_in, wrapped
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.natives import primitive
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import INT
from oxide.codegen.frontend.values import Array, Scalar

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

ROUTINES: dict[str, FunctionType] = {}
"""The source of each routine, by its symbol."""


def symbol(function: Callable[..., Any]) -> str:
    return f"oxide.checker.{function.__module__.rpartition('.')[2]}.{function.__name__}"


def routine(function: F) -> F:
    """Make a routine, which may call itself. It takes and gives only `int`s and structs."""
    ROUTINES[symbol(function)] = cast(FunctionType, function)

    @functools.wraps(function)
    def call(cx: Context, *arguments: Any) -> Any:
        return _call(cx, function, arguments, from_kernel=False)

    return cast(F, primitive(call))


def hook(function: Callable[Concatenate[Any, int, P], Any]) -> Callable[P, Any]:
    """Make a routine for kernels to call, which does nothing unless they are being checked.

    It gets the calling `Thread` and the site first, and an array arrives as its address.
    """
    ROUTINES[symbol(function)] = cast(FunctionType, function)

    @functools.wraps(function)
    def call(cx: Context, *arguments: Any) -> Any:
        return _call(cx, function, arguments, from_kernel=True) if cx.target.is_checked else 0

    return cast(Callable[P, Any], primitive(call))


def _call(
    cx: Context, function: Callable[..., Any], arguments: Sequence[Any], from_kernel: bool
) -> Any:
    signature = inspect.signature(function)
    assert len(arguments) + 2 * from_kernel == len(signature.parameters), function.__name__
    operands = [
        value.pointer.value if isinstance(value, Array) else _word(cx, value) for value in arguments
    ]
    word = cx.value(
        "target.call", operands, ir.I64, routine=symbol(function), from_kernel=from_kernel
    )
    gives = signature.return_annotation
    return gives and wrapped(gives, Scalar(word, weak=True))


def _word(cx: Context, value: Any) -> ir.Value:
    return to_ir(cx, int(value) if isinstance(value, int) else address_in(cx, value), INT)


@primitive
def run_routine(cx: Context, function: FunctionType, words: tuple[Any, ...]) -> None:
    """Inline a routine's source, with its arguments and its result as words."""
    classes = [p.annotation for p in inspect.signature(function).parameters.values()]
    result = cx.call(function, *map(wrapped, classes, words))
    if result is not None:
        cx.emit("target.result", [_word(cx, result)])
