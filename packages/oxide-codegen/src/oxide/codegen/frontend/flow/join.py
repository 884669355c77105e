"""Paths that part and meet again. Every `if`, `break`, `return` and `and` goes through here."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from oxide import ir
from oxide.codegen.frontend.context import Context, PathEnded, UnrollError
from oxide.codegen.frontend.flow.merge import (
    Merger,
    PerPath,
    Template,
    blanks,
    fill,
    hole_types,
    leaves,
)
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.values import UNBOUND, Conflict, Scalar, Slot

Path = Callable[[], Any]


@dataclass
class _Edge:
    region: ir.Region
    """Where the jump is the last operation."""
    jump: ir.Op
    written: dict[Slot, Any]


class Join:
    """A point ahead that any number of paths can jump to, each with a value."""

    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self.start = cx.checkpoint()
        self.since = cx.now()
        self.scope = ir.Op("scope", [], [], {}, location=cx.location)
        self.edges: list[_Edge] = []
        self.result = Slot(UNBOUND, 0)
        self.reached_directly = False

    def jump(self, value: Any = None) -> NoReturn:
        """End the current path here."""
        cx = self.cx
        inner = cx.joins[cx.joins.index(self) :]
        if cx.builder.region is self.start.region and not any(join.edges for join in inner):
            # No run-time control flow lies between, so evaluation simply goes on from this state.
            self.result.value, self.reached_directly = value, True
        else:
            written = cx.written_since(self.start.writes)
            written[self.result] = value
            self.edges.append(_Edge(cx.builder.region, cx.emit("exit", target=self.scope), written))
            cx.jump_log.append(self.edges)
        raise PathEnded

    def merge(self) -> Any:
        """Wrap what was emitted since the start in a scope, and go on after it."""
        cx, start = self.cx, self.start
        cx.undo(start.writes)
        body = ir.Region(ops=start.region.ops[start.ops :])
        self.scope.regions = [body]
        start.region.ops[start.ops :] = [self.scope]
        for join in (*cx.joins, self):
            join._follow(body)

        merged = self._templates()
        for path, edge in enumerate(self.edges):
            edge.region.ops.pop()
            with cx.builder.inside(edge.region):
                for _, template, values in merged:
                    present = path in values
                    edge.jump.operands += (
                        leaves(cx, template, values[path]) if present else blanks(template)
                    )
            edge.region.ops.append(edge.jump)
        self.scope.results = cx.new_values(
            [t for _, template, _ in merged for t in hole_types(template)]
        )
        arriving = iter(self.scope.results)
        for slot, template, _ in merged:
            if slot is self.result or slot.created >= self.since:
                slot.value = fill(template, arriving)
            else:
                cx.write(slot, fill(template, arriving))
        if isinstance(self.result.value, Conflict):
            conflict = self.result.value
            problem = f"this value has no single type: {conflict.problem}"
            raise UnrollError(problem, conflict.hint, cx.location)
        return self.result.value

    def _follow(self, body: ir.Region) -> None:
        """The last jump, if it ended the region that was just wrapped, has moved with it."""
        if self.edges and body.ops[-1] is self.edges[-1].jump:
            self.edges[-1].region = body

    def _templates(self) -> list[tuple[Slot, Template, PerPath]]:
        def read(path: int, slot: Slot) -> Any:
            return self.edges[path].written.get(slot, slot.value)

        older = (slot for edge in self.edges for slot in edge.written if slot.created < self.since)
        paths = range(len(self.edges))
        roots = [
            (slot, {path: read(path, slot) for path in paths}) for slot in dict.fromkeys(older)
        ]
        # A variable that only some paths bind is likely dead, so it gets the last pick of objects.
        roots.sort(key=lambda root: any(value is UNBOUND for value in root[1].values()))
        merger = Merger(self.cx, self.since, read)
        merger.pending += roots
        return [(slot, merger.template(values), values) for slot, values in merger.pending]


def joined(cx: Context, body: Callable[[Join], Any]) -> Any:
    """Evaluate `body`, whose paths jump to the join or run off its end, and give their value."""
    join = Join(cx)
    cx.joins.append(join)
    try:
        value = body(join)
        if not join.edges:
            return value
        join.jump(value)
    except PathEnded:
        if join.reached_directly:
            return join.result.value
        if not join.edges:
            raise
    finally:
        cx.joins.pop()
    return join.merge()


def divert(cx: Context, condition: Any, path: Callable[[], NoReturn]) -> None:
    """Take a path that never comes back, if the bool `condition` is true."""
    if not isinstance(condition, Scalar):
        if condition:
            path()
        return
    writes = len(cx.undo_log)
    op = cx.emit("if", [condition.value], regions=[ir.Region(), ir.Region()])
    with cx.builder.inside(op.regions[0]), contextlib.suppress(PathEnded):
        path()
    cx.undo(writes)


def branch(cx: Context, condition: Any, if_true: Path, if_false: Path) -> Any:
    """Evaluate one path or the other, as the bool `condition` decides, and give its value."""
    if not isinstance(condition, Scalar):
        return if_true() if condition else if_false()

    def paths(join: Join) -> Any:
        divert(cx, condition, lambda: join.jump(if_true()))
        return if_false()

    return joined(cx, paths)


def switch(cx: Context, selector: Any, paths: Mapping[int, Path]) -> Any:
    """Evaluate the path whose key is the `int` `selector`. There must be one."""
    *tested, (_, last) = paths.items()

    def chain(join: Join) -> Any:
        for key, path in tested:
            divert(cx, compare(cx, "eq", selector, key), lambda path=path: join.jump(path()))  # type: ignore[misc]
        return last()

    return joined(cx, chain)
