"""Executes statements."""

import ast
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import variables
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import text
from oxide.codegen.frontend.faults import check, fail, literal
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.syntax import loops, patterns, with_statement
from oxide.codegen.frontend.syntax.assignment import assign, augment
from oxide.codegen.frontend.syntax.expressions import condition, make_closure
from oxide.codegen.frontend.values import UNBOUND, Record, Scalar, Text, Union

REFUSALS: dict[type[ast.AST], tuple[str, str]] = {
    **dict.fromkeys(
        (ast.Try, ast.TryStar), ("`try`", "test the condition first: an exception ends the launch")
    ),
    ast.ClassDef: ("`class`", "define the class outside the kernel"),
    **dict.fromkeys(
        (ast.AsyncFunctionDef, ast.AsyncFor, ast.AsyncWith, ast.Await),
        ("`async` or `await`", "use a plain function or a generator"),
    ),
}
"""Syntax that has no meaning in a kernel, and what to write instead."""


def _assign(cx: Context, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is not None:
        value = cx.evaluate(node.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            assign(cx, target, value)


def _if(cx: Context, node: ast.If) -> None:
    holds = condition(cx, node.test)
    branch(cx, holds, lambda: cx.execute(node.body), lambda: cx.execute(node.orelse))


def _define(cx: Context, node: ast.FunctionDef) -> None:
    decorators = [cx.evaluate(decorator) for decorator in node.decorator_list]
    function = make_closure(cx, node)
    for decorator in reversed(decorators):
        function = cx.call(decorator, function)
    variables.store(cx, node.name, function)


def _delete(cx: Context, node: ast.Delete) -> None:
    for target in node.targets:
        if not isinstance(target, ast.Name):
            raise cx.error("a kernel can `del` only names", "use the list's or the dict's `pop`")
        variables.load(cx, target.id)
        variables.store(cx, target.id, UNBOUND)


def _import(cx: Context, node: ast.Import | ast.ImportFrom) -> None:
    package = cx.frame.function.namespace.get("__package__")
    for alias in node.names:
        try:
            if isinstance(node, ast.Import):
                importlib.import_module(alias.name)
                name = alias.asname or alias.name.partition(".")[0]
                value: Any = importlib.import_module(alias.name if alias.asname else name)
            else:
                module = importlib.import_module("." * node.level + (node.module or ""), package)
                name, value = alias.asname or alias.name, cx.attribute(module, alias.name)
        except ImportError as error:
            raise cx.error(str(error)) from None
        variables.store(cx, name, value)


def _message(cx: Context, args: tuple[Any, ...]) -> Text:
    if not args:
        return Text("", ())
    message = text.formatted(cx, args[0] if len(args) == 1 else args, "s")
    if isinstance(message, Union):
        raise cx.error("an exception's message cannot depend on the type of an optional or a union")
    return text.as_text(message)


def _raise(cx: Context, node: ast.Raise) -> None:
    if node.exc is None:
        raise cx.error("a bare `raise` has nothing to raise again: a kernel has no `try`")
    each(cx, cx.evaluate(node.exc), lambda exception: _throw(cx, exception))


def _throw(cx: Context, exception: Any) -> NoReturn:
    cls = exception if isinstance(exception, type) else python_type(exception)
    if not issubclass(cls, BaseException):
        raise cx.python_error(TypeError, f"cannot raise {describe(exception)}")
    args = exception.fields["args"] if isinstance(exception, Record) else ()
    args = exception.args if isinstance(exception, BaseException) else args
    if cls is CompileError:
        # How code in the kernel language refuses its caller.
        raise cx.error(*(_message(cx, (arg,)).template.format(*"?" * 8) for arg in args))
    message = _message(cx, args)
    fail(cx, cls, message.template, message.values)


def _assert(cx: Context, node: ast.Assert) -> None:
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


def _nothing(cx: Context, node: ast.stmt) -> None:
    pass


STATEMENTS: dict[type[ast.AST], Callable[[Context, Any], object]] = {
    ast.Expr: lambda cx, node: cx.evaluate(node.value),
    ast.Return: lambda cx, node: cx.frame.jumps["return"](node.value and cx.evaluate(node.value)),
    ast.Break: lambda cx, node: cx.frame.jumps["break"](None),
    ast.Continue: lambda cx, node: cx.frame.jumps["continue"](None),
    ast.AugAssign: augment,
    ast.If: _if,
    ast.For: loops.execute_for,
    ast.While: loops.execute_while,
    ast.Match: patterns.execute_match,
    ast.With: with_statement.execute_with,
    ast.FunctionDef: _define,
    ast.Delete: _delete,
    ast.Raise: _raise,
    ast.Assert: _assert,
    **dict.fromkeys((ast.Assign, ast.AnnAssign), _assign),
    **dict.fromkeys((ast.Import, ast.ImportFrom), _import),
    **dict.fromkeys((ast.Pass, ast.Global, ast.Nonlocal), _nothing),
}
