"""Finds the function in a source text that compiles to a given code object.

The comparison of bytecode ignores line numbers, columns and padding instructions.
"""

import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import re
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.source import instrumentation
from oxide.codegen.frontend.source.definition import FunctionNode, Match, children
from oxide.codegen.frontend.source.excerpts import excerpt
from oxide.codegen.frontend.source.texts import Text, global_names, parsed

_FUTURE_FLAGS = __future__.annotations.compiler_flag
_CELL_PREFIX = re.compile(r"\A_cell_[^_]+(?=_)")
"""marimo puts this before each of a cell's global names that start with an underscore."""


def match(text: Text, code: CodeType, namespace: dict[str, Any]) -> Match | None:
    """The function that `code` was compiled from, if `text` has it.

    Raises a `CompileError` if an import hook made `code` from it, and changed what it does.
    """
    name = _CELL_PREFIX.sub("", code.co_name)
    # Most of a notebook's cells are not worth parsing. Python normalises other names.
    if text.content.isascii() and name.strip("<>") not in text.content:
        return None
    # The usual case, which is quick: the same statement gives an equal code object.
    for content in (excerpt(text.content, code.co_firstlineno), text.content):
        file = _parse(content)
        in_place = [one for one in file.functions_at(code.co_firstlineno) if _name(one[0]) == name]
        if len(in_place) > 1:
            in_place = _by_position(in_place, code)
        for node, owner, statement in in_place[:1]:
            if code in file.compiled(statement, code.co_flags & _FUTURE_FLAGS):
                return node, owner
    # Notebooks, magics and reloaders move code to other lines, and out of its scope.
    named = [one for one in _functions(file.tree) if _name(one[0]) == name]
    named.sort(key=lambda one: abs(_first_line(one[0]) - code.co_firstlineno))
    for node, owner in [*(one[:2] for one in in_place), *named]:
        node = _with_cell_prefixes(node, code)
        if any(
            same_instructions(code, one)
            for one in _compile_in_isolation(node, owner, text, code, namespace)
        ):
            return node, owner
    for node, owner, _ in in_place[:1]:
        if _is_instrumented(node, owner, text, code, namespace):
            return node, owner
    return None


class _File:
    """One version of one file."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self._compiled: dict[tuple[ast.stmt, int], set[CodeType]] = {}

    def functions_at(self, line: int) -> Iterator[tuple[FunctionNode, str | None, ast.stmt]]:
        """The functions that start on `line`, each with its class name and top-level statement."""
        for statement in self.tree.body:
            for node, owner in _functions(statement, line):
                if _first_line(node) <= line <= node.lineno:
                    yield node, owner, statement

    def compiled(self, statement: ast.stmt, flags: int) -> set[CodeType]:
        """The code objects of one top-level statement. It is compiled with the file's imports,
        which affect the bytecode of method calls."""
        key = (statement, flags)
        if key not in self._compiled:
            imports = [
                one for one in self.tree.body if isinstance(one, ast.Import | ast.ImportFrom)
            ]
            module = _compile(ast.Module([*imports, statement], []), flags)
            self._compiled[key] = set(nested_code(module)) if module else set()
        return self._compiled[key]


@functools.lru_cache(maxsize=128)
def _parse(text: str) -> _File:
    return _File(parsed(text))


def _compile(tree: ast.Module, flags: int) -> CodeType | None:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return compile(tree, "", "exec", flags, dont_inherit=True)  # type: ignore[no-any-return]
    return None


def _name(node: FunctionNode) -> str:
    return getattr(node, "name", "<lambda>")


def _first_line(node: ast.stmt | ast.expr) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return (decorators[0] if decorators else node).lineno


def _functions(root: ast.AST, line: int | None = None) -> Iterator[Match]:
    """Each function under `root`, with the name of the class around it. With a `line`, it skips
    the statements that do not span that."""
    pending: list[tuple[ast.AST, str | None]] = [(root, None)]
    while pending:
        node, owner = pending.pop()
        if line and isinstance(node, ast.stmt) and not _spans(node, line):
            continue
        if isinstance(node, FunctionNode):
            yield node, owner
        inner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, inner) for child in children(node)]


def _spans(statement: ast.stmt, line: int) -> bool:
    return line <= (statement.end_lineno or line) and _first_line(statement) <= line


def _by_position(candidates: list[Any], code: CodeType) -> list[Any]:
    """The lambdas on one line whose bodies span all of `code`'s positions, innermost first."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column and column is not None
    ]

    def extent(node: Any) -> tuple[Any, Any]:
        return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)

    def spans_code(node: Any) -> bool:
        start, end = extent(node.body)
        return all(start <= first and last <= end for first, last in spans)

    # Python 3.12 gives no position to a lambda that returns a constant.
    lambdas = [one for one in candidates if spans and isinstance(one[0], ast.Lambda)]
    fitting = [one for one in lambdas if spans_code(one[0])]
    return sorted(fitting, key=lambda one: extent(one[0].body)[0], reverse=True)


def _with_cell_prefixes(node: FunctionNode, code: CodeType) -> FunctionNode:
    renamed = {
        _CELL_PREFIX.sub("", one): one for one in global_names(code) if _CELL_PREFIX.match(one)
    }
    if renamed:
        node = copy.deepcopy(node)
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name):
                inner.id = renamed.get(inner.id, inner.id)
    return node


def _compile_in_isolation(
    node: FunctionNode, owner: str | None, text: Text, code: CodeType, namespace: dict[str, Any]
) -> Iterator[CodeType]:
    """The code objects that `node` may compile to, given exactly `code`'s free variables."""
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    tree: Any = ast.parse(f"def scope():\n global _\n class {owner or '_'}: pass")
    scope = tree.body[0]
    scope.args.args = [ast.copy_location(ast.arg(name), scope) for name in code.co_freevars]
    scope.body[0].names = list({"<none>", owner or "<none>", _name(node)} - {*code.co_freevars})
    (scope.body[1] if owner else scope).body[-1] = statement

    def trees() -> Iterator[ast.Module]:
        yield tree
        # pytest rewrites the asserts of a test module, and leaves its rewriter under this name.
        for hook in (False, True) if "@pytest_ar" in namespace else ():
            rewritten = copy.deepcopy(tree)
            instrumentation.rewrite_asserts(rewritten, text.content, namespace, hook)
            yield rewritten
        # `%autoreload` compiles unparsed text, and CPython's optimiser depends on line breaks.
        if code.co_firstlineno != _first_line(node):
            (scope.body[1] if owner else scope).body[-1:] = parsed(ast.unparse(statement)).body
            yield tree

    for one in trees():
        if found := _compile(one, code.co_flags & _FUTURE_FLAGS):
            # A function's code comes after that of its decorators, defaults and annotations.
            for _ in range(3 if owner else 2):
                *_, found = filter(inspect.iscode, found.co_consts)
            if getattr(node, "type_params", None):
                *_, found = filter(inspect.iscode, found.co_consts)
            yield found


def _is_instrumented(
    node: FunctionNode, owner: str | None, text: Text, code: CodeType, namespace: dict[str, Any]
) -> bool:
    """Whether `code` is the text plus a tool's added code, which cannot change its result."""
    for module, tool in instrumentation.recompiled(text.content, code, namespace):
        if not any(
            one.co_firstlineno == code.co_firstlineno and same_instructions(one, code)
            for one in nested_code(module)
        ):
            continue
        plain = _compile_in_isolation(node, owner, text, code, namespace)
        if instrumentation.is_observer(tool) or any(same_but_for_probes(p, code) for p in plain):
            return True
        raise CompileError(
            f"an import hook from `{tool}` has changed what `{code.co_name}` does, and a kernel"
            f" is compiled from the text in {code.co_filename}",
            "define it in a module that the hook leaves alone",
        )
    return False


_KINDS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
) | inspect.CO_ASYNC_GENERATOR
# Padding, and instructions that differ in `a.b()` depending on whether the module imports `a`.
_IGNORED = frozenset({"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL", "PRECALL"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_FUSED = re.compile(r"(?:LOAD|STORE)_FAST")
_LEAVES = re.compile(r"RETURN|RAISE|RERAISE|YIELD")
_ENDS_STATEMENT = re.compile(r"POP_TOP|STORE_")


class _Instruction(NamedTuple):
    """An instruction, or one half of a superinstruction."""

    name: str
    argument: Any
    opcode: int
    offset: int
    stack_effect: int


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code of each function and class inside `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def same_instructions(a: CodeType, b: CodeType) -> bool:
    """Whether two code objects have the same parameters and equivalent bytecode."""
    return a == b or (_header(a) == _header(b) and _listing(a, None) == _listing(b, None))


def same_but_for_probes(plain: CodeType, probed: CodeType) -> bool:
    """Whether `probed` is `plain` plus probes, as tracers and coverage tools insert.

    A probe is a statement that has no branch and uses none of `plain`'s variables.
    """
    names = {
        step.argument
        for code in (plain, *nested_code(plain))
        for step in _instructions(code)
        if _is_variable(step)
    }
    names.update(_header(plain)[0])
    return _listing(plain, names) == _listing(probed, names)


def _header(code: CodeType) -> tuple[Any, ...]:
    rest = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + rest]
    return parameters, code.co_posonlyargcount, code.co_argcount, code.co_flags & _KINDS


def _listing(code: CodeType, names: set[str] | None) -> list[Any]:
    """The normalised instructions of `code`. With `names`, without probes that use none of them."""
    steps = list(_instructions(code))
    if names is not None:
        steps = list(_without_probes(steps, names))
    steps = [step for step in steps if step.name not in _IGNORED]
    offsets = [step.offset for step in steps]

    def spelled(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _listing(value, names)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [_header(code)] + [
        (name, bisect_left(offsets, argument) if opcode in _JUMPS else spelled(argument))
        for name, argument, opcode, *_ in steps
    ]


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    for one in dis.get_instructions(code):
        if len(halves := _FUSED.findall(one.opname)) == 2:
            for name, variable in zip(halves, one.argval, strict=True):
                yield _Instruction(
                    name, variable, one.opcode, one.offset, 1 if "LOAD" in name else -1
                )
            continue
        name = one.opname.replace("LOAD_METHOD", "LOAD_ATTR").removesuffix("_BORROW")
        # `dis` does not look up the constant of Python 3.11's `KW_NAMES`.
        argument = code.co_consts[one.arg or 0] if one.opcode in dis.hasconst else one.argval
        yield _Instruction(
            name, argument, one.opcode, one.offset, dis.stack_effect(one.opcode, one.arg)
        )


def _is_variable(step: _Instruction) -> bool:
    return step.opcode in _VARIABLES or step.name.endswith("_GLOBAL")


def _without_probes(steps: list[_Instruction], names: set[str]) -> Iterator[_Instruction]:
    at = 0
    while at < len(steps):
        if (end := _end_of_probe(steps, at, names)) is None:
            yield steps[at]
        at = at + 1 if end is None else end


def _end_of_probe(steps: list[_Instruction], start: int, names: set[str]) -> int | None:
    depth = 0
    for at in range(start, len(steps)):
        step = steps[at]
        if (
            step.opcode in _JUMPS
            or _LEAVES.match(step.name)
            or (step.name in ("COPY", "SWAP") and step.argument > depth)
            or (_is_variable(step) and step.argument in names)
        ):
            return None
        depth += step.stack_effect
        if depth <= 0:
            return at + 1 if depth == 0 and _ENDS_STATEMENT.match(step.name) else None
    return None
