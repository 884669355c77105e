"""A function's syntax, with its names sorted into local and free."""

import ast
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from oxide.codegen.frontend.source.liveness import dead_between_passes

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp
Node = TypeVar("Node", bound=ast.AST)

FIRST_ITERABLE = ".0"
"""The parameter of the generator function that a comprehension stands for."""


class Definition:
    """One `def`, lambda or comprehension."""

    def __init__(
        self, node: FunctionNode | Comprehension, file: str, owner: str | None, internal: bool
    ) -> None:
        self.node, self.file, self.owner, self.internal = node, file, owner, internal
        self._nested: dict[ast.AST, Definition] = {}
        self._yielding: dict[ast.AST, bool] = {}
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
        own = list(_own_nodes(self.body))
        self.is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own)
        self.globals = {name for node in own if isinstance(node, ast.Global) for name in node.names}
        outer = {name for node in own if isinstance(node, ast.Nonlocal) for name in node.names}
        if isinstance(node, Comprehension):
            outer |= set(_walrus_targets(node))
        rest = [arg.arg for arg in (self.arguments.vararg, self.arguments.kwarg) if arg]
        bound = [*self.positional, *self.keyword_only, *rest, *_bound_names(own)]
        self.locals = [name for name in dict.fromkeys(bound) if name not in outer | self.globals]
        self._own = own

        last = self.body[-1] if isinstance(self.body[-1], ast.Return) else None
        self.returns_early = any(isinstance(node, ast.Return) and node is not last for node in own)
        """If not, a call needs no join: it is `before_return`, and then `result`."""
        self.before_return = self.body[:-1] if last else self.body
        self.result = last.value if last else None

    def nested(self, node: FunctionNode | Comprehension) -> "Definition":
        """The definition of a function that is written inside this one."""
        if node not in self._nested:
            self._nested[node] = Definition(node, self.file, self.owner, self.internal)
        return self._nested[node]

    @cached_property
    def free(self) -> list[str]:
        """The names that it, or a function inside it, takes from outside."""
        names = [node.id for node in self._own if isinstance(node, ast.Name)]
        names += [name for inner in self._inner() for name in inner.free]
        if "super" in names:
            names.append("__class__")
        own = {*self.locals, *self.globals}
        return [name for name in dict.fromkeys(names) if name not in own]

    @cached_property
    def dead(self) -> dict[ast.AST, list[str]]:
        """For each loop, the variables that it assigns and no later pass or statement reads."""
        return dead_between_passes(self.body, set(self.locals) - self._captured())

    def _captured(self) -> set[str]:
        """The names that a function made here can read later. A list comprehension ends at once."""
        return {
            name
            for inner in self._inner()
            for name in (inner._captured() if isinstance(inner.node, ast.ListComp) else inner.free)
        }

    def yields_in(self, statement: ast.stmt) -> bool:
        if statement not in self._yielding:
            nodes = _own_nodes([statement])
            self._yielding[statement] = any(isinstance(n, ast.Yield | ast.YieldFrom) for n in nodes)
        return self._yielding[statement]

    def mangle(self, name: str) -> str:
        """A private name as Python spells it inside a class."""
        if self.owner and name.startswith("__") and not name.endswith("__"):
            return f"_{self.owner.lstrip('_')}{name}"
        return name

    def _inner(self) -> list["Definition"]:
        return [self.nested(n) for n in self._own if isinstance(n, FunctionNode | Comprehension)]


def _own_nodes(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that are evaluated in this scope, and not in a function inside it."""
    pending = list(body)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, FunctionNode):
            defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            pending += [*defaults, *getattr(node, "decorator_list", [])]
        elif isinstance(node, Comprehension):
            pending.append(node.generators[0].iter)
        else:
            pending += list(ast.iter_child_nodes(node))[::-1]


def _bound_names(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.FunctionDef | ast.MatchAs | ast.MatchStar) and node.name:
            yield node.name
        elif isinstance(node, ast.MatchMapping) and node.rest:
            yield node.rest
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, Comprehension):
            yield from _walrus_targets(node)


def _walrus_targets(node: ast.AST) -> Iterator[str]:
    return (inner.target.id for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr))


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
