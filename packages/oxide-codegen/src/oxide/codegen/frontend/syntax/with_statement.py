"""`with`. A jump out of its body is held back until the context manager has exited."""

import ast
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.attributes import special_method
from oxide.codegen.frontend.flow.join import Join, joined
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.inlining import drive
from oxide.codegen.frontend.natives import handles
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.syntax.assignment import assign
from oxide.codegen.frontend.values import Record

_GeneratorContext = contextlib._GeneratorContextManager


class _Jump:
    """The class of a record of how the body ended. Each way has a field of its own name."""


@handles(_GeneratorContext)
def _generator_context(cx: Context, function: Any, args: Any, kwargs: Any) -> Record:
    keywords = kwargs.contents.value.items
    return Record(_GeneratorContext, {"generator": cx.call(function, *args, **keywords)})


def execute_with(cx: Context, node: ast.With) -> None:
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
        cx.write(ending, _holding_jumps(cx, partial(_enter, cx, items[1:], body)))

    def resume(jump: Record | None) -> None:
        for kind, value in jump.fields.items() if jump is not None else ():
            frame.jumps[kind](value)

    each(cx, cx.evaluate(item.context_expr), lambda manager: _manage(cx, manager, inside))
    each(cx, cx.read(ending, "the value returned"), resume)


def _manage(cx: Context, manager: Any, inside: Callable[[Any], None]) -> None:
    if python_type(manager) is _GeneratorContext and isinstance(manager, Record):
        yields = cx.new_slots({"yields": 0})["yields"]

        def once(entered: Any) -> None:
            cx.write(yields, 1 if yields.value == 0 else 2)
            inside(entered)

        drive(cx, manager.fields["generator"], once, unroll=False, manages_context=True)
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


def _holding_jumps(cx: Context, body: Callable[[], None]) -> Any:
    """Evaluate `body`, and give a record of the jump that it ended with, or `None`."""
    frame = cx.frame

    def held(end: Join) -> None:
        def hold(kind: str, value: Any) -> NoReturn:
            end.jump(Record(_Jump, {kind: value}))

        outer = frame.jumps
        frame.jumps = {kind: partial(hold, kind) for kind in outer}
        try:
            body()
        finally:
            frame.jumps = outer

    return joined(cx, held)
