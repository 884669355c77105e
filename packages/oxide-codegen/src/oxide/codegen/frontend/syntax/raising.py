"""Executes `raise` and `assert`."""

import ast
from typing import Any, NoReturn

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import text
from oxide.codegen.frontend.faults import check, fail, literal
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.unions import each, each_of
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.syntax.expressions import condition
from oxide.codegen.frontend.values import Record, Scalar, Text, Union, is_constant
from oxide.runtime.abi.image import ReportedArgument, has_own_methods


def _message(cx: Context, args: tuple[Any, ...]) -> Text:
    if not args:
        return Text("", ())
    message = text.formatted(cx, args[0] if len(args) == 1 else args, "s")
    if isinstance(message, Union):
        raise cx.error("an exception's message cannot depend on the type of an optional or a union")
    return text.as_text(message)


def execute_raise(cx: Context, node: ast.Raise) -> None:
    if node.exc is None:
        raise cx.error("a bare `raise` has nothing to raise again: a kernel has no `try`")
    each(cx, cx.evaluate(node.exc), lambda exception: _throw(cx, exception))


def _throw(cx: Context, exception: Any) -> NoReturn:
    cls = exception if isinstance(exception, type) else python_type(exception)
    if not issubclass(cls, BaseException):
        raise cx.python_error(TypeError, f"cannot raise {describe(exception)}")
    keywords = dict(exception.fields) if isinstance(exception, Record) else {}
    args = keywords.pop("args", ())
    if isinstance(exception, BaseException):
        args = (str(exception),) if has_own_methods(cls) else exception.args
    if cls is CompileError:
        # How code in the kernel language refuses its caller.
        raise cx.error(*(_message(cx, (arg,)).template.format(*"?" * 8) for arg in args))
    if has_own_methods(cls) and not isinstance(exception, BaseException):
        names, given = (*[None] * len(args), *keywords), (*args, *keywords.values())
        each_of(cx, given, lambda *options: _throw_own(cx, cls, names, options))
    if keywords:
        raise cx.python_error(TypeError, f"{cls.__name__}() takes no keyword arguments")
    message = _message(cx, args)
    fail(cx, cls, message.template, message.values)


def _throw_own(
    cx: Context, cls: type[BaseException], names: tuple[str | None, ...], given: tuple[Any, ...]
) -> NoReturn:
    """The host calls the class with the same arguments, so its methods may be any Python."""
    values: list[Any] = []

    def reported(argument: Any) -> Any:
        if is_constant(argument):
            return argument
        if type(argument) is tuple:
            return tuple(map(reported, argument))
        shown, first = _message(cx, (argument,)), len(values)
        values.extend(shown.values)
        if isinstance(argument, Scalar):
            return ReportedArgument(range(first, len(values)), is_python=argument.weak)
        return ReportedArgument(range(first, len(values)), shown.template)

    arguments = tuple(zip(names, map(reported, given), strict=True))
    fallback = ", ".join(_message(cx, (argument,)).template for argument in given)
    fail(cx, cls, fallback, values, arguments)


def execute_assert(cx: Context, node: ast.Assert) -> None:
    holds = condition(cx, node.test)
    if not isinstance(holds, Scalar) and holds:
        return

    def message() -> Text:
        if node.msg is None:
            return Text(literal(f"assert {ast.unparse(node.test)}"), ())
        return _message(cx, (cx.evaluate(node.msg),))

    # The message is evaluated only on failure, yet the thread may have to go on after the check.
    def report() -> None:
        reason = message()
        check(cx, holds, AssertionError, reason.template, reason.values)

    if node.msg is None or isinstance(node.msg, ast.Constant):
        report()
    else:
        branch(cx, holds, lambda: None, report)
