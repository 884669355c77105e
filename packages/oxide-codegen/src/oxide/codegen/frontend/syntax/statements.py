"""Executes statements: loops, `raise` and `assert`, `with`, and the simple ones."""

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context, Frame, UnrollError
from oxide.codegen.frontend.data import text
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.faults import check, fail, literal
from oxide.codegen.frontend.flow.join import Join, branch, divert, joined
from oxide.codegen.frontend.flow.loops import (
    count_iteration,
    endless_loop,
    try_folding,
)
from oxide.codegen.frontend.flow.unions import split_union, split_unions
from oxide.codegen.frontend.inlining import inline_generator
from oxide.codegen.frontend.intrinsics import handles
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers.comparison import negate
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.syntax import assignment, expressions
from oxide.codegen.frontend.syntax.assignment import assign, augment
from oxide.codegen.frontend.syntax.expressions import condition, make_closure
from oxide.codegen.frontend.values import UNBOUND, Record, Scalar, Slot, Text, Union, is_constant
from oxide.runtime.abi.image import ReportedArgument, has_own_methods

_MAX_IMPLICIT_UNROLL = 1024
_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


def execute_for(cx: Context, node: ast.For) -> None:
    iterable, outer = cx.evaluate(node.iter), cx.iterating

    def iterations(after: Join, unroll: bool) -> None:
        def iteration(item: object) -> None:
            inner, cx.iterating = cx.iterating, outer
            try:
                assign(cx, node.target, item)
                _body(cx, node, after)
            finally:
                cx.iterating = inner

        cx.iterating = (*outer, (cx.frame, node))
        try:
            cx.iterate(iterable, iteration, unroll=unroll)
        finally:
            cx.iterating = outer

    too_long = isinstance(iterable, range) and iterable[_MAX_IMPLICIT_UNROLL:]
    is_run_time = isinstance(iterable, Record) and iterable.cls is range
    _loop(cx, node, iterations, can_unroll=not too_long and not is_run_time)


def execute_while(cx: Context, node: ast.While) -> None:
    def iterations(after: Join, unroll: bool) -> None:
        def until_false(finished: Join) -> None:
            def iteration() -> None:
                holds = condition(cx, node.test)
                if unroll and isinstance(holds, Scalar):
                    raise _NotUnrollable
                divert(cx, negate(cx, holds), finished.jump)
                _body(cx, node, after)

            def at_compile_time() -> None:
                while True:
                    count_iteration(cx)
                    iteration()

            for _ in range(_MAX_IMPLICIT_UNROLL * unroll):
                iteration()
            if unroll:
                raise _NotUnrollable
            try_folding(cx, at_compile_time)
            endless_loop(cx, iteration)

        joined(cx, until_false)

    _loop(cx, node, iterations, can_unroll=True)


class _NotUnrollable(Exception):
    pass


def _loop(
    cx: Context,
    node: ast.For | ast.While,
    iterations: Callable[[Join, bool], None],
    can_unroll: bool,
) -> None:
    """Compile a loop as a run-time loop, and unroll it if that raises `UnrollError`."""

    def attempt(unroll: bool) -> None:
        def whole(after: Join) -> None:
            iterations(after, unroll)
            cx.execute(node.orelse)

        joined(cx, whole)

    _forget_dead(cx, node)
    start, refusal = cx.checkpoint(), None
    if not (cx.frame.unrolled and cx.frame.function.definition.yields_in(node)):
        try:
            attempt(unroll=False)
            return
        except UnrollError as error:
            if not can_unroll:
                raise
            refusal = error
            cx.restore(start)
    try:
        attempt(unroll=True)
    except _NotUnrollable:
        if refusal is not None:
            raise refusal from None
        cx.restore(start)
        attempt(unroll=False)


def _body(cx: Context, node: ast.For | ast.While, after: Join) -> None:
    def body(next_iteration: Join) -> None:
        jumps = cx.frame.jumps | {"break": after.jump, "continue": next_iteration.jump}
        _with_jumps(cx.frame, jumps, lambda: cx.execute(node.body))

    if cx.frame.function.definition.jumps_in(node):
        joined(cx, body)
    else:
        cx.execute(node.body)
    _forget_dead(cx, node)


def _with_jumps(frame: Frame, jumps: dict[str, Any], body: Callable[[], None]) -> None:
    outer, frame.jumps = frame.jumps, jumps
    try:
        body()
    finally:
        frame.jumps = outer


def _forget_dead(cx: Context, node: ast.For | ast.While) -> None:
    for name in cx.frame.function.definition.dead.get(node, ()):
        slot = cx.frame.variables[name]
        if slot.value is not UNBOUND:
            cx.write(slot, UNBOUND)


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
    split_union(cx, cx.evaluate(node.exc), lambda exception: _throw(cx, exception))


def _throw(cx: Context, exception: Any) -> NoReturn:
    cls = exception if isinstance(exception, type) else python_type(exception)
    if not issubclass(cls, BaseException):
        raise cx.python_error(TypeError, f"cannot raise {describe(exception)}")
    keywords = dict(exception.fields) if isinstance(exception, Record) else {}
    args = keywords.pop("args", ())
    if isinstance(exception, BaseException):
        args = (str(exception),) if has_own_methods(cls) else exception.args
    if cls is CompileError:
        # Kernel-language code raises `CompileError` to reject its caller at compile time.
        raise cx.error(*(_message(cx, (arg,)).template.format(*"?" * 8) for arg in args))
    if has_own_methods(cls) and not isinstance(exception, BaseException):
        names, given = (*[None] * len(args), *keywords), (*args, *keywords.values())
        split_unions(cx, given, lambda *options: _throw_custom(cx, cls, names, options))
    if keywords:
        raise cx.python_error(TypeError, f"{cls.__name__}() takes no keyword arguments")
    message = _message(cx, args)
    fail(cx, cls, message.template, message.values)


def _throw_custom(
    cx: Context, cls: type[BaseException], names: tuple[str | None, ...], given: tuple[Any, ...]
) -> NoReturn:
    """Raise an exception class with methods, which may be any Python: the host constructs it."""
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

    # The message is evaluated only on failure. It is still a `check` and not a `raise`, since a
    # failed thread may have to keep running.
    def report() -> None:
        reason = message()
        check(cx, holds, AssertionError, reason.template, reason.values)

    if node.msg is None or isinstance(node.msg, ast.Constant):
        report()
    else:
        branch(cx, holds, lambda: None, report)


_GeneratorContext = contextlib._GeneratorContextManager


class _Jump:
    """The record class that says how a `with` body ended. Its one field names the kind of jump."""


@handles(_GeneratorContext)
def _generator_context(cx: Context, function: Any, args: Any, kwargs: Any) -> Record:
    keywords = kwargs.contents.value.items
    return Record(_GeneratorContext, {"generator": cx.call(function, *args, **keywords)})


def execute_with(cx: Context, node: ast.With) -> None:
    """Execute `with`. A jump out of the body is deferred until the context manager has exited."""
    if cx.frame.function.definition.yields_in(node) and not cx.frame.manages_context:
        raise cx.error(
            "a generator cannot yield inside `with`: a `break` in its consumer would skip the exit",
            "move the `with` to the loop that consumes it",
        )
    _enter(cx, node.items, node.body)


def _enter(cx: Context, items: Sequence[ast.withitem], body: list[ast.stmt]) -> None:
    if not items:
        cx.execute(body)
        return
    item, frame = items[0], cx.frame
    ending = cx.new_slots({"ending": None})["ending"]

    def inside(entered: Any) -> None:
        if item.optional_vars is not None:
            assign(cx, item.optional_vars, entered)
        cx.write(ending, _deferring_jumps(cx, partial(_enter, cx, items[1:], body)))

    def resume(jump: Record | None) -> None:
        for kind, value in jump.fields.items() if jump is not None else ():
            frame.jumps[kind](value)

    split_union(cx, cx.evaluate(item.context_expr), lambda manager: _manage(cx, manager, inside))
    split_union(cx, cx.read(ending, "the value returned"), resume)


def _manage(cx: Context, manager: Any, inside: Callable[[Any], None]) -> None:
    if python_type(manager) is _GeneratorContext and isinstance(manager, Record):
        yields = cx.new_slots({"yields": 0})["yields"]

        def once(entered: Any) -> None:
            cx.write(yields, 1 if yields.value == 0 else 2)
            inside(entered)

        inline_generator(cx, manager.fields["generator"], once, unroll=False, manages_context=True)
        if yields.value != 1:
            raise cx.error("a context manager's generator must yield exactly once on every path")
        return
    enter, leave = (special_method(cx, manager, name) for name in ("__enter__", "__exit__"))
    if enter is None or leave is None:
        raise cx.python_error(TypeError, f"{describe(manager)} is not a context manager")
    inside(cx.call(enter, manager))
    if cx.truth(cx.call(leave, manager, None, None, None)) is not False:
        raise cx.error(
            "a context manager cannot swallow exceptions in a kernel",
            "return nothing from `__exit__`",
        )


def _deferring_jumps(cx: Context, body: Callable[[], None]) -> Any:
    """Evaluate `body`, and return a record of its final jump, or `None`, without taking it."""

    def held(end: Join) -> None:
        def hold(kind: str, value: Any) -> NoReturn:
            end.jump(Record(_Jump, {kind: value}))

        _with_jumps(cx.frame, {kind: partial(hold, kind) for kind in cx.frame.jumps}, body)

    return joined(cx, held)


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
    optional, is_set = _tested_optional(cx, node.test)

    def take(body: list[ast.stmt], other: list[ast.stmt], is_narrowed: bool) -> None:
        if optional is None or not is_narrowed:
            cx.execute(body)
            return
        # `a[k]` needs to know that `k` is a number, since `a[None]` has a meaning too.
        union = optional.value
        cx.write(optional, number := next(one for one in union.options if one is not None))
        cx.execute(body)
        if optional.value is number and not (other and isinstance(other[-1], _JUMPS)):
            cx.write(optional, union)

    if_true = partial(take, node.body, node.orelse, is_set)
    branch(cx, holds, if_true, partial(take, node.orelse, node.body, not is_set))


def _tested_optional(cx: Context, test: ast.expr) -> tuple[Slot | None, bool]:
    """The variable in `k is None` or `k is not None` if it is an optional integer, and whether
    the test is true for an integer."""
    if type(test) is not ast.Compare or cx.frame.function.definition.is_own:
        return None, False
    match test:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            slot = cx.frame.variables.get(name)
            options = slot.value.options if slot and isinstance(slot.value, Union) else ()
            kinds = [kind_of(one) for one in options if one is not None]
            if len(options) == 2 and len(kinds) == 1 and kinds[0] and kinds[0].type.is_integer:
                return slot, isinstance(op, ast.IsNot)
    return None, False


def _define(cx: Context, node: ast.FunctionDef) -> None:
    decorators = [cx.evaluate(decorator) for decorator in node.decorator_list]
    function = make_closure(cx, node)
    for decorator in reversed(decorators):
        function = cx.call(decorator, function)
    expressions.store_variable(cx, node.name, function)


def _delete(cx: Context, node: ast.Delete) -> None:
    for target in node.targets:
        if not isinstance(target, ast.Name):
            raise cx.error("a kernel can `del` only names", "use the list's or the dict's `pop`")
        expressions.load_variable(cx, target.id)
        expressions.store_variable(cx, target.id, UNBOUND)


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
        expressions.store_variable(cx, name, value)


def _module(cx: Context, name: str) -> Any:
    name = importlib.util.resolve_name(name, cx.frame.function.namespace.get("__package__"))
    module = importlib.import_module(name)
    if not name.startswith("oxide."):  # A warm start may not have imported one of ours yet.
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
    ast.For: execute_for,
    ast.While: execute_while,
    ast.Match: assignment.execute_match,
    ast.With: execute_with,
    ast.FunctionDef: _define,
    ast.Delete: _delete,
    ast.Raise: execute_raise,
    ast.Assert: execute_assert,
    **dict.fromkeys((ast.Assign, ast.AnnAssign), _assign),
    **dict.fromkeys((ast.Import, ast.ImportFrom), _import),
    **dict.fromkeys((ast.Pass, ast.Global, ast.Nonlocal), _nothing),
}
