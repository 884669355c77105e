"""`for` and `while`."""

import ast
from collections.abc import Callable

from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.flow.join import Join, divert, joined
from oxide.codegen.frontend.flow.loops import count_pass, endless_loop, try_folding
from oxide.codegen.frontend.numbers.comparison import negate
from oxide.codegen.frontend.syntax.assignment import assign
from oxide.codegen.frontend.syntax.expressions import condition
from oxide.codegen.frontend.values import UNBOUND, Record, Scalar

_MAX_UNASKED_UNROLL = 1024


def execute_for(cx: Context, node: ast.For) -> None:
    iterable = cx.evaluate(node.iter)

    def passes(after: Join, unroll: bool) -> None:
        def one_pass(item: object) -> None:
            assign(cx, node.target, item)
            _body(cx, node, after)

        cx.iterate(iterable, one_pass, unroll=unroll)

    too_long = isinstance(iterable, range) and iterable[_MAX_UNASKED_UNROLL:]
    is_run_time = isinstance(iterable, Record) and iterable.cls is range
    _loop(cx, node, passes, can_unroll=not too_long and not is_run_time)


def execute_while(cx: Context, node: ast.While) -> None:
    def passes(after: Join, unroll: bool) -> None:
        def until_false(finished: Join) -> None:
            def one_pass() -> None:
                holds = condition(cx, node.test)
                if unroll and isinstance(holds, Scalar):
                    raise _NotUnrollable
                divert(cx, negate(cx, holds), finished.jump)
                _body(cx, node, after)

            def at_compile_time() -> None:
                while True:
                    count_pass(cx)
                    one_pass()

            for _ in range(_MAX_UNASKED_UNROLL * unroll):
                one_pass()
            if unroll:
                raise _NotUnrollable
            try_folding(cx, at_compile_time)
            endless_loop(cx, one_pass)

        joined(cx, until_false)

    _loop(cx, node, passes, can_unroll=True)


class _NotUnrollable(Exception):
    pass


def _loop(
    cx: Context, node: ast.For | ast.While, passes: Callable[[Join, bool], None], can_unroll: bool
) -> None:
    """Try the loop as a loop, and unrolled if its body needs that."""

    def attempt(unroll: bool) -> None:
        def whole(after: Join) -> None:
            passes(after, unroll)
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
    frame = cx.frame

    def body(next_pass: Join) -> None:
        outer = frame.jumps
        frame.jumps = outer | {"break": after.jump, "continue": next_pass.jump}
        try:
            cx.execute(node.body)
        finally:
            frame.jumps = outer

    joined(cx, body)
    _forget_dead(cx, node)


def _forget_dead(cx: Context, node: ast.For | ast.While) -> None:
    for name in cx.frame.function.definition.dead.get(node, ()):
        slot = cx.frame.variables[name]
        if slot.value is not UNBOUND:
            cx.write(slot, UNBOUND)
