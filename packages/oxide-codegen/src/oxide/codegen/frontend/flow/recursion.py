"""Recursion to a run-time depth, as a `recursion` operation with an explicit stack.

As with a loop, the body is evaluated repeatedly until the templates of its arguments and its result
reach a fixed point. At first no result is known, so only the base cases return.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context, PathEnded
from oxide.codegen.frontend.faults import fail
from oxide.codegen.frontend.flow.join import divert
from oxide.codegen.frontend.flow.merge import Merger
from oxide.codegen.frontend.flow.templates import (
    Keep,
    Template,
    incoming_values,
    instantiate,
    phi_types,
)
from oxide.codegen.frontend.numbers.arithmetic import add
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.structure import same
from oxide.codegen.frontend.values import Conflict, Fields, Scalar, Slot

MAX_DEPTH = 200


class _Widened(Exception):
    """A template has changed, so the body must be evaluated again."""


class Recursion:
    """A recursive function. Outer variables that it assigns go in and out with each call."""

    def __init__(self, cx: Context, arguments: dict[str, Any]) -> None:
        self.cx, self.arguments = cx, Fields(arguments)
        self.start = cx.checkpoint()
        self.merger = Merger(cx, cx.now())
        self.outside: dict[Slot, Any] = {}
        """The outer variables that it assigns, with their values before the outermost call."""
        self.argument_template: Template = Keep((self.arguments,))
        self.result_template: Template | None = None

    def evaluate(self, body: Callable[[dict[str, Any]], Any]) -> Any:
        """The result of the outermost call."""
        while True:
            try:
                return self._attempt(body)
            except _Widened:
                self.cx.restore(self.start)

    def recurse(self, arguments: dict[str, Any]) -> Any:
        cx, state = self.cx, self._state(Fields(arguments))
        argument_template = self._widen(self.argument_template, state)
        if argument_template != self.argument_template:
            self.argument_template = argument_template
            raise _Widened
        depth = add(cx, self.depth, 1)
        message = f"calls are nested over {MAX_DEPTH} deep"
        divert(cx, compare(cx, "ge", depth, MAX_DEPTH), lambda: fail(cx, RecursionError, message))
        operands = [depth.value, *incoming_values(cx, self.argument_template, state)]
        return self._receive(cx.emit("recurse", operands, self._result_types(), target=self.op))

    def _attempt(self, body: Callable[[dict[str, Any]], Any]) -> Any:
        cx = self.cx
        operands = [
            ir.Constant(ir.I64, 0),
            *incoming_values(cx, self.argument_template, self._state(self.arguments)),
        ]
        region = ir.Region(cx.new_values([operand.type for operand in operands]))
        self.op = cx.emit(
            "recursion", operands, self._result_types(), regions=[region], depth=MAX_DEPTH
        )
        self.depth = Scalar(region.arguments[0], weak=True)
        with cx.builder.inside(region), contextlib.suppress(PathEnded):
            state = self._state(
                body(self._unpack(self.argument_template, region.arguments[1:]).items)
            )
            result_template = self._widen(self.result_template, state)
            if result_template != self.result_template:
                self.result_template = result_template
                raise _Widened
            cx.emit("unwind", incoming_values(cx, result_template, state), target=self.op)
        cx.undo(self.start.writes)
        return self._receive(self.op)

    def _result_types(self) -> list[ir.Type]:
        return [] if self.result_template is None else phi_types(self.result_template)

    def _receive(self, op: ir.Op) -> Any:
        if self.result_template is None:
            self.cx.emit("return")  # No call is known to return yet, so this is unreachable.
            raise PathEnded
        return self._unpack(self.result_template, op.results)

    def _unpack(self, template: Template, values: list[ir.Value]) -> Any:
        first, *assigned = instantiate(self.cx, template, iter(values))
        for slot, value in zip(self.outside, assigned, strict=True):
            self.cx.write(slot, value)
        return first

    def _state(self, first: Any) -> tuple[Any, ...]:
        before = dict(reversed(self.cx.undo_log[self.start.writes :]))
        changed = {
            slot: old
            for slot, old in before.items()
            if slot.created < self.merger.since
            and slot not in self.outside
            and not same(old, slot.value)
        }
        if changed:
            self.outside |= changed
            self.argument_template, self.result_template = (
                Keep((self.arguments, *self.outside.values())),
                None,
            )
            raise _Widened
        return (first, *(slot.value for slot in self.outside))

    def _widen(self, template: Template | None, state: tuple[Any, ...]) -> Template:
        values = [state]
        if template is not None:
            values.insert(
                0, instantiate(self.cx, template, iter(self.cx.new_values(phi_types(template))))
            )
        wider = self.merger.template(dict(enumerate(values)))
        if isinstance(wider, Keep) and isinstance(wider.value, Conflict):
            problem = "what this recursive function takes or returns has no single type"
            raise self.cx.error(f"{problem}: {wider.value.problem}", wider.value.hint)
        return wider
