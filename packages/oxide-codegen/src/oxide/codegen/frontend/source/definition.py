"""`Definition`: a function's AST with its scope analysis, and liveness analysis for its loops.

A variable that is dead at a loop's head needs no phi there. Unbinding it lets the loop's types
converge sooner, and lets each iteration make mutable objects of its own.
"""

import ast
import functools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar, get_args

from oxide.codegen.cache import is_own_file

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp
Match = tuple[FunctionNode, str | None]
"""A function, with the name of the class around it."""
Node = TypeVar("Node", bound=ast.AST)

FIRST_ITERABLE = ".0"
"""The parameter of the generator function that a comprehension desugars to."""

_LEAVES = frozenset({ast.Name, ast.Constant})
_YIELDS = frozenset({ast.Yield, ast.YieldFrom})
_SCOPES = frozenset(get_args(FunctionNode | Comprehension))
_BINDERS = _SCOPES | {ast.MatchAs, ast.MatchStar, ast.MatchMapping, ast.alias}


class Definition:
    """One `def`, lambda or comprehension."""

    def __init__(
        self, node: FunctionNode | Comprehension, file: str, owner: str | None, internal: bool
    ) -> None:
        self.node, self.file, self.owner, self.internal = node, file, owner, internal
        self._nested: dict[ast.AST, Definition] = {}
        self._yielding: dict[ast.AST, bool] = {}
        self._jumping: dict[ast.AST, bool] = {}
        self._assigned: dict[ast.AST, list[str]] = {}
        self.body: list[ast.stmt]
        if isinstance(node, ast.Lambda):
            self.name, self.arguments = "<lambda>", node.args
            self.body = [ast.copy_location(ast.Return(node.body), node.body)]
        elif isinstance(node, Comprehension):
            self.name = "<comprehension>"
            self.arguments = ast.arguments([], [ast.arg(FIRST_ITERABLE)], None, [], [], None, [])
            self.body = _as_generator(node)
        else:
            self.name, self.arguments, self.body = node.name, node.args, node.body
        self.positional = [arg.arg for arg in (*self.arguments.posonlyargs, *self.arguments.args)]
        self.keyword_only = [arg.arg for arg in self.arguments.kwonlyargs]
        own = _own_nodes(self.body)
        statements = [node for node in own if isinstance(node, ast.stmt)]
        self.is_generator = not _YIELDS.isdisjoint(map(type, own))
        self.globals = {name for one in statements if type(one) is ast.Global for name in one.names}
        outer = {name for one in statements if type(one) is ast.Nonlocal for name in one.names}
        if isinstance(node, Comprehension):
            outer |= set(_walrus_targets(node))
        outer |= self.globals
        rest = [arg.arg for arg in (self.arguments.vararg, self.arguments.kwarg) if arg]
        bound = [*self.positional, *self.keyword_only, *rest, *_bound_names(own)]
        self.locals = [name for name in dict.fromkeys(bound) if name not in outer]
        self._own = own

        last = self.body[-1] if isinstance(self.body[-1], ast.Return) else None
        self.returns_early = any(type(one) is ast.Return and one is not last for one in statements)
        """If false, inlining needs no join: it runs `before_return`, then evaluates `result`."""
        self.before_return = self.body[:-1] if last else self.body
        self.result = last.value if last else None

    def nested(self, node: FunctionNode | Comprehension) -> "Definition":
        """The definition of a function that is written inside this one."""
        if node not in self._nested:
            self._nested[node] = Definition(node, self.file, self.owner, self.internal)
        return self._nested[node]

    @cached_property
    def is_own(self) -> bool:
        """Whether it is Oxide's. Unlike `internal`, that includes the kernel library."""
        return self.internal or is_own_file(self.file)

    @cached_property
    def free(self) -> list[str]:
        """The free variables of this function, including those of functions nested in it."""
        names = [node.id for node in self._own if isinstance(node, ast.Name)]
        names += [name for inner in self._inner() for name in inner.free]
        if "super" in names:
            names.append("__class__")
        own = {*self.locals, *self.globals}
        return [name for name in dict.fromkeys(names) if name not in own]

    @cached_property
    def dead(self) -> dict[ast.AST, list[str]]:
        """For each loop, the variables that it assigns and that are dead at its head."""
        return _dead_at_loop_heads(self.body, set(self.locals) - self._captured())

    def _captured(self) -> set[str]:
        """The variables that a nested function may read later. List comprehensions run at once."""
        return {
            name
            for inner in self._inner()
            for name in (inner._captured() if isinstance(inner.node, ast.ListComp) else inner.free)
        }

    def yields_in(self, statement: ast.stmt) -> bool:
        if statement not in self._yielding:
            self._yielding[statement] = not _YIELDS.isdisjoint(map(type, _own_nodes([statement])))
        return self._yielding[statement]

    def jumps_in(self, loop: ast.For | ast.While) -> bool:
        """Whether a loop's body has a `break` or a `continue`, even of an inner loop."""
        if loop not in self._jumping:
            kinds = map(type, _own_nodes(loop.body))
            self._jumping[loop] = not {ast.Break, ast.Continue}.isdisjoint(kinds)
        return self._jumping[loop]

    def assigned_in(self, loop: ast.For) -> list[str]:
        """The local variables that a loop's body assigns, in the order of the text."""
        if loop not in self._assigned:
            names = dict.fromkeys(_bound_names(_own_nodes(loop.body)))
            self._assigned[loop] = [name for name in names if name in self.locals]
        return self._assigned[loop]

    def read_in(self, loop: ast.For) -> list[str]:
        """The names that a loop's body reads."""
        return sorted({name for statement in loop.body for name in _reads(statement)})

    def mangle(self, name: str) -> str:
        """A private name as Python spells it inside a class."""
        if self.owner and name.startswith("__") and not name.endswith("__"):
            return f"_{self.owner.lstrip('_')}{name}"
        return name

    def _inner(self) -> list["Definition"]:
        return [self.nested(n) for n in self._own if type(n) in _SCOPES]  # type: ignore[arg-type]


def children(node: ast.AST) -> list[ast.AST]:
    """As `ast.iter_child_nodes`, in a third of the time, and without `Load`, `Store` and `Del`."""
    found: list[ast.AST] = []
    if type(node) not in _LEAVES:
        for name in node._fields:
            value = getattr(node, name, None)
            if type(value) is list:
                found += [item for item in value if isinstance(item, ast.AST)]
            elif name != "ctx" and isinstance(value, ast.AST):
                found.append(value)
    return found


def _walk(root: ast.AST) -> list[ast.AST]:
    nodes = [root]
    for node in nodes:
        nodes += children(node)
    return nodes


def _own_nodes(body: Iterable[ast.AST]) -> list[ast.AST]:
    """The nodes that are evaluated in this scope, and not in a function inside it."""
    nodes, pending = [], list(body)[::-1]
    while pending:
        nodes.append(node := pending.pop())
        if type(node) not in _SCOPES:
            pending += reversed(children(node))
        elif isinstance(node, FunctionNode):
            defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            pending += [*defaults, *getattr(node, "decorator_list", [])]
        elif isinstance(node, Comprehension):
            pending.append(node.generators[0].iter)
    return nodes


def _bound_names(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if type(node) is ast.Name:
            if type(node.ctx) is not ast.Load:
                yield node.id
        elif type(node) not in _BINDERS:
            continue
        elif isinstance(node, ast.FunctionDef | ast.MatchAs | ast.MatchStar) and node.name:
            yield node.name
        elif isinstance(node, ast.MatchMapping) and node.rest:
            yield node.rest
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, Comprehension):
            yield from _walrus_targets(node)


def _walrus_targets(node: ast.AST) -> Iterator[str]:
    return (inner.target.id for inner in _walk(node) if type(inner) is ast.NamedExpr)


def _as_generator(node: Comprehension) -> list[ast.stmt]:
    def placed(new: Node) -> Node:
        return ast.copy_location(new, node)

    is_dict = isinstance(node, ast.DictComp)
    item = placed(ast.Tuple([node.key, node.value], ast.Load())) if is_dict else node.elt  # type: ignore[union-attr]
    body: list[ast.stmt] = [placed(ast.Expr(placed(ast.Yield(item))))]
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = [placed(ast.If(test, body, []))]
        is_first = clause is node.generators[0]
        iterable = placed(ast.Name(FIRST_ITERABLE, ast.Load())) if is_first else clause.iter
        body = [placed(ast.For(clause.target, iterable, body, []))]
    return body


class _Jumps(NamedTuple):
    """What is live where `break` and `continue` land."""

    after_loop: set[str]
    next_iteration: set[str]


def _dead_at_loop_heads(body: list[ast.stmt], candidates: set[str]) -> dict[ast.AST, list[str]]:
    """For each loop in `body`, the candidates that it assigns and that are dead at its head."""
    heads: dict[ast.AST, set[str]] = {}
    _live_before(body, set(), _Jumps(set(), set()), heads)
    return {
        loop: sorted(_names(loop, ast.Store) & candidates - live) for loop, live in heads.items()
    }


# Cached, since a statement is visited twice for each loop around it.
@functools.lru_cache(maxsize=256)
def _names(node: ast.AST, context: type[ast.AST] | tuple[type[ast.AST], ...]) -> set[str]:
    return {n.id for n in _walk(node) if type(n) is ast.Name and isinstance(n.ctx, context)}


def _reads(node: ast.AST) -> set[str]:
    return _names(node, (ast.Load, ast.Del))


def _live_before_binding(target: ast.expr, live: set[str]) -> set[str]:
    """What is live before `target` is assigned."""
    if isinstance(target, ast.Name):
        return live - {target.id}
    if isinstance(target, ast.Tuple | ast.List):
        for element in reversed(target.elts):
            live = _live_before_binding(element, live)
        return live
    return live | _reads(target)


def _live_before(
    body: list[ast.stmt], live: set[str], jumps: _Jumps, heads: dict[ast.AST, set[str]] | None
) -> set[str]:
    for statement in reversed(body):
        match statement:
            case ast.Assign(targets, value):
                for target in reversed(targets):
                    live = _live_before_binding(target, live)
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
                    live = (
                        _live_before_binding(item.optional_vars, live)
                        if item.optional_vars
                        else live
                    )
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
                live = jumps.next_iteration
            case ast.AugAssign(target):
                live = live | _reads(statement) | _names(target, ast.Store)
            case _:
                live = live | _reads(statement)
    return live


def _live_before_loop(
    loop: ast.For | ast.While, after: set[str], jumps: _Jumps, heads: dict[ast.AST, set[str]] | None
) -> set[str]:
    # One sweep finds what is live at the head, and a second passes that to the inner loops.
    head = _live_before(loop.body, set(), _Jumps(after, set()), None)
    head = (
        _live_before_binding(loop.target, head)
        if isinstance(loop, ast.For)
        else head | _reads(loop.test)
    )
    head = head | _live_before(loop.orelse, after, jumps, heads)
    if heads is not None:
        heads[loop] = head
        _live_before(loop.body, head, _Jumps(after, head), heads)
    return head | _reads(loop.iter) if isinstance(loop, ast.For) else head
