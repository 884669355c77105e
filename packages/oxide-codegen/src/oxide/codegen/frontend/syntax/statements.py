"""Executes statements."""

import ast
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from oxide.codegen.frontend import variables
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.syntax import loops, patterns, raising, with_statement
from oxide.codegen.frontend.syntax.assignment import assign, augment
from oxide.codegen.frontend.syntax.expressions import condition, make_closure
from oxide.codegen.frontend.values import UNBOUND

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
    for alias in node.names:
        try:
            if isinstance(node, ast.Import):
                _module(cx, alias.name)
                name = alias.asname or alias.name.partition(".")[0]
                value: Any = _module(cx, alias.name if alias.asname else name)
            else:
                module = _module(cx, "." * node.level + (node.module or ""))
                name, value = alias.asname or alias.name, cx.attribute(module, alias.name)
        except ImportError as error:
            raise cx.error(str(error)) from None
        variables.store(cx, name, value)


def _module(cx: Context, name: str) -> Any:
    name = importlib.util.resolve_name(name, cx.frame.function.namespace.get("__package__"))
    module = importlib.import_module(name)
    cx.guards.item(sys.modules, name)
    return module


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
    ast.Raise: raising.execute_raise,
    ast.Assert: raising.execute_assert,
    **dict.fromkeys((ast.Assign, ast.AnnAssign), _assign),
    **dict.fromkeys((ast.Import, ast.ImportFrom), _import),
    **dict.fromkeys((ast.Pass, ast.Global, ast.Nonlocal), _nothing),
}
