"""Which variables a loop need not carry from one pass to the next.

Forgetting them lets a loop's types settle sooner, and lets each pass make objects of its own.
"""

import ast
import functools
from typing import NamedTuple


class _Jumps(NamedTuple):
    """What is live where `break` and `continue` land."""

    after_loop: set[str]
    next_pass: set[str]


def dead_between_passes(body: list[ast.stmt], candidates: set[str]) -> dict[ast.AST, list[str]]:
    """For each loop in `body`, the candidates that it assigns and that are dead at its head."""
    heads: dict[ast.AST, set[str]] = {}
    _live_before(body, set(), _Jumps(set(), set()), heads)
    return {
        loop: sorted(_names(loop, ast.Store) & candidates - live) for loop, live in heads.items()
    }


# A nested loop's statements are asked about twice for each loop around them.
@functools.lru_cache(maxsize=256)
def _names(node: ast.AST, context: type[ast.AST] | tuple[type[ast.AST], ...]) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _reads(node: ast.AST) -> set[str]:
    return _names(node, (ast.Load, ast.Del))


def _after_binding(target: ast.expr, live: set[str]) -> set[str]:
    """What is live before `target` is assigned."""
    if isinstance(target, ast.Name):
        return live - {target.id}
    if isinstance(target, ast.Tuple | ast.List):
        for element in reversed(target.elts):
            live = _after_binding(element, live)
        return live
    return live | _reads(target)


def _live_before(
    body: list[ast.stmt], live: set[str], jumps: _Jumps, heads: dict[ast.AST, set[str]] | None
) -> set[str]:
    for statement in reversed(body):
        match statement:
            case ast.Assign(targets, value):
                for target in reversed(targets):
                    live = _after_binding(target, live)
                live = live | _reads(value)
            case ast.If(test, then, otherwise):
                branches = [
                    _live_before(branch, live, jumps, heads) for branch in (then, otherwise)
                ]
                live = _reads(test).union(*branches)
            case ast.For() | ast.While():
                live = _live_before_loop(statement, live, jumps, heads)
            case ast.With(items, inner):
                live = _live_before(inner, live, jumps, heads)
                for item in reversed(items):
                    live = _after_binding(item.optional_vars, live) if item.optional_vars else live
                    live = live | _reads(item.context_expr)
            case ast.Match(subject, cases):
                branches = [_live_before(case.body, live, jumps, heads) for case in cases]
                tests = [
                    _reads(part) for case in cases for part in (case.pattern, case.guard) if part
                ]
                live = live.union(_reads(subject), *tests, *branches)
            case ast.Break():
                live = jumps.after_loop
            case ast.Continue():
                live = jumps.next_pass
            case ast.AugAssign(target):
                live = live | _reads(statement) | _names(target, ast.Store)
            case _:
                live = live | _reads(statement)
    return live


def _live_before_loop(
    loop: ast.For | ast.While, after: set[str], jumps: _Jumps, heads: dict[ast.AST, set[str]] | None
) -> set[str]:
    # One pass finds all that is live at the head; a second tells the inner loops about it.
    head = _live_before(loop.body, set(), _Jumps(after, set()), None)
    head = (
        _after_binding(loop.target, head) if isinstance(loop, ast.For) else head | _reads(loop.test)
    )
    head = head | _live_before(loop.orelse, after, jumps, heads)
    if heads is not None:
        heads[loop] = head
        _live_before(loop.body, head, _Jumps(after, head), heads)
    return head | _reads(loop.iter) if isinstance(loop, ast.For) else head
