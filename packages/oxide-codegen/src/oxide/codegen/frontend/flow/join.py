"""Control-flow joins. Every `if`, `break`, `return` and `and` is compiled as a jump to a `Join`.

The paths are evaluated one after another, and each is rolled back once it has jumped. The join then
wraps their IR in a `scope`, whose results are the phis of the slots that differ between the paths.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from oxide import ir
from oxide.codegen.frontend.context import Context, PathEnded, UnrollError
from oxide.codegen.frontend.flow.merge import Merger, PerPath
from oxide.codegen.frontend.flow.templates import (
    Template,
    incoming_values,
    instantiate,
    phi_types,
    undef_values,
)
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.values import UNBOUND, Conflict, Scalar, Slot

Path = Callable[[], Any]


@dataclass(eq=False, repr=False)
class _Edge:
    """One incoming path of a join, with the slots that it wrote."""

    region: ir.Region
    """The region that ends with the jump."""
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
        cx = self.cx
        inner = cx.joins[cx.joins.index(self) :]
        if cx.builder.region is self.start.region and not any(join.edges for join in inner):
            # No run-time branch lies between the join's start and here, so no IR is needed.
            self.result.value, self.reached_directly = value, True
        else:
            written = cx.written_since(self.start.writes)
            written[self.result] = value
            self.edges.append(_Edge(cx.builder.region, cx.emit("exit", target=self.scope), written))
            cx.jump_log.append(self.edges)
        raise PathEnded

    def merge(self) -> Any:
        """Wrap the IR since the start in a `scope`, put its phis in the slots, give the value."""
        cx, start = self.cx, self.start
        cx.undo(start.writes)
        body = ir.Region(ops=start.region.ops[start.ops :])
        self.scope.regions = [body]
        start.region.ops[start.ops :] = [self.scope]
        for join in (*cx.joins, self):
            join._follow(body)

        merged, has_snapshots = self._templates()
        for path, edge in enumerate(self.edges):
            edge.region.ops.pop()
            # A snapshot takes its operands from what an object holds on this path.
            for slot, value in edge.written.items() if has_snapshots else ():
                cx.write(slot, value)
            with cx.builder.inside(edge.region):
                for _, template, values in merged:
                    present = path in values
                    edge.jump.operands += (
                        incoming_values(cx, template, values[path])
                        if present
                        else undef_values(template)
                    )
            edge.region.ops.append(edge.jump)
            cx.undo(start.writes)
        self.scope.results = cx.new_values(
            [t for _, template, _ in merged for t in phi_types(template)]
        )
        arriving = iter(self.scope.results)
        for slot, template, _ in merged:
            if slot is self.result or slot.created >= self.since:
                slot.value = instantiate(cx, template, arriving)
            else:
                cx.write(slot, instantiate(cx, template, arriving))
        if isinstance(self.result.value, Conflict):
            conflict = self.result.value
            problem = f"this value has no single type: {conflict.problem}"
            raise UnrollError(problem, conflict.hint, cx.location)
        return self.result.value

    def _follow(self, body: ir.Region) -> None:
        """If the last jump was among the operations just moved into `body`, update its edge."""
        if self.edges and body.ops[-1] is self.edges[-1].jump:
            self.edges[-1].region = body

    def _templates(self) -> tuple[list[tuple[Slot, Template, PerPath]], bool]:
        def read(path: int, slot: Slot) -> Any:
            return self.edges[path].written.get(slot, slot.value)

        older = (slot for edge in self.edges for slot in edge.written if slot.created < self.since)
        paths = range(len(self.edges))
        roots = [
            (slot, {path: read(path, slot) for path in paths}) for slot in dict.fromkeys(older)
        ]
        # A variable that only some paths bind is probably dead, so it is merged last: the others
        # get first claim on the objects that were made on those paths.
        roots.sort(key=lambda root: any(value is UNBOUND for value in root[1].values()))
        merger = Merger(self.cx, self.since, read)
        merger.pending += roots
        merged = [(slot, merger.template(values), values) for slot, values in merger.pending]
        return merged, merger.has_snapshots


def joined(cx: Context, body: Callable[[Join], Any]) -> Any:
    """Evaluate `body` with a new join for its paths to end at, and return their merged value."""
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
    """If the bool `condition` is true, take `path`, which must end by jumping or raising."""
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
    """An if-else on the bool `condition`. Returns the merged value of the two paths."""
    if not isinstance(condition, Scalar):
        return if_true() if condition else if_false()

    def paths(join: Join) -> Any:
        divert(cx, condition, lambda: join.jump(if_true()))
        return if_false()

    return joined(cx, paths)


def switch(cx: Context, selector: Any, paths: Mapping[int, Path]) -> Any:
    """Take the path whose key equals the `int` `selector`, which must be one of the keys."""
    *tested, (_, last) = paths.items()

    def chain(join: Join) -> Any:
        for key, path in tested:
            divert(cx, compare(cx, "eq", selector, key), lambda path=path: join.jump(path()))  # type: ignore[misc]
        return last()

    return joined(cx, chain)
