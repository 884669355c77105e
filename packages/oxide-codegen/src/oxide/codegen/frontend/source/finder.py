"""Finds the syntax of a running function, and proves that it is the right one.

A file can be edited under a running process, so the text is compiled again and the result
compared with the function's own code object.
"""

import __future__

import ast
import contextlib
import functools
import inspect
import linecache
import operator
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.source.definition import Definition, FunctionNode
from oxide.codegen.frontend.source.names import is_copy
from oxide.codegen.frontend.source.texts import Text, name_here, other_texts, versions

_Match = tuple[FunctionNode, str | None]
"""A function, with the name of the class around it."""

_UNPICKLED = "<dynamic-code>"  # What cloudpickle puts in place of a file's name.
_FUTURE_FLAGS = __future__.annotations.compiler_flag
_INTERNAL_MODULES = ("oxide.lang", "oxide.codegen.frontend", "oxide.codegen.jit", "oxide.runtime")
_found: dict[tuple[str, str, CodeType], tuple[Definition, Text]] = {}


def remember_source(code: CodeType, namespace: dict[str, Any]) -> None:
    """Read the function's file now, before anyone has had the time to edit it."""
    linecache.checkcache(code.co_filename)
    linecache.getlines(code.co_filename, namespace)


def find_definition(code: CodeType, namespace: dict[str, Any]) -> Definition:
    """The definition that `code` was compiled from. Raises a `CompileError` with no location."""
    return _find(code, namespace)[0]


def find_text(code: CodeType, namespace: dict[str, Any]) -> Text:
    """The text that holds that definition. Raises likewise."""
    return _find(code, namespace)[1]


def _find(code: CodeType, namespace: dict[str, Any]) -> tuple[Definition, Text]:
    key = (code.co_filename, str(namespace.get("__file__")), code)
    if key not in _found:
        text, (node, owner) = _search(code, namespace)
        internal = str(namespace.get("__name__")).startswith(_INTERNAL_MODULES)
        _found[key] = Definition(node, name_here(text), owner, internal), text
    return _found[key]


def _search(code: CodeType, namespace: dict[str, Any]) -> tuple[Text, _Match]:
    has_text = False
    # What was sent comes first: the file here may differ from it in its comments.
    if is_copy(namespace):
        for text in other_texts(namespace):
            with contextlib.suppress(CompileError):
                if found := _match(text, code, namespace):
                    return text, found
    for text in versions(code.co_filename, namespace):
        has_text |= bool(text.content)
        if found := _match(text, code, namespace):
            return text, found
    # A name such as `<string>` is no file, and unrelated texts share it.
    if has_text and not code.co_filename.startswith("<"):
        raise CompileError(
            f"{code.co_filename} no longer holds the `{code.co_name}` that is running"
            f" (it was at line {code.co_firstlineno})",
            "the file has changed since it was imported: reload the module, or restart Python",
        )
    if code.co_filename == _UNPICKLED:
        raise CompileError(
            f"the source of `{code.co_name}` is not available: it was pickled by value, from line"
            f" {code.co_firstlineno} of {namespace.get('__file__', 'a notebook or a prompt')},"
            " and this process has no text that compiles to it",
            "define it in a module that this process imports, or send a kernel in the same task"
            " as a function from a script or a notebook, which brings their text",
        )
    raise CompileError(
        f"the source of `{code.co_name}` is not available ({code.co_filename})",
        "define it in a file or a notebook cell: Python may keep no text for `exec`, `python -c`"
        " or the plain prompt",
    )


class _File:
    """One version of one file."""

    def __init__(self, text: str, name: str, tree: ast.Module) -> None:
        self.text, self.name, self.tree = text, name, tree
        self._functions: dict[ast.stmt, list[_Match]] = {}
        self._compiled: dict[tuple[object, ...], set[CodeType]] = {}

    def functions_at(self, line: int) -> Iterator[tuple[FunctionNode, str | None, ast.stmt]]:
        """Those that start on a line, each with its class's name and its top-level statement."""
        for statement in self.tree.body:
            if _first_line(statement) <= line <= (statement.end_lineno or line):
                if statement not in self._functions:
                    self._functions[statement] = list(_functions(statement))
                for node, owner in self._functions[statement]:
                    if _first_line(node) == line:
                        yield node, owner, statement

    def compiled(self, statement: ast.stmt | None, flags: int, pytest: Any) -> set[CodeType]:
        """The functions of the whole file, or of one statement as a notebook compiles it."""
        key = (statement, flags, pytest)
        if key not in self._compiled:
            tree = ast.Module([statement], []) if statement else self.tree
            if pytest is not None:
                tree = ast.parse(self.text)
                pytest.rewrite_asserts(tree, self.text.encode(), self.name)
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            with warnings.catch_warnings(action="ignore"):
                module = compile(tree, self.name, "exec", flags, dont_inherit=True)
            self._compiled[key] = set(_nested_code(module))
        return self._compiled[key]


@functools.lru_cache(maxsize=128)
def _parse(text: str, name: str) -> _File:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    return _File(text, name, tree)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))


def _functions(root: ast.AST) -> Iterator[_Match]:
    """Each function under `root`, with the name of the class around it."""
    pending: list[tuple[ast.AST, str | None]] = [(root, None)]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield node, owner
        inner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _match(text: Text, code: CodeType, namespace: dict[str, Any]) -> _Match | None:
    # Most of a notebook's cells are not worth parsing. Python normalises other names.
    word = code.co_name.strip("<>")
    if text.content.isascii() and word not in text.content:
        return None
    file = _parse(text.content, text.name)
    candidates = [
        candidate
        for candidate in file.functions_at(code.co_firstlineno)
        if getattr(candidate[0], "name", "<lambda>") == code.co_name
    ]
    if len(candidates) > 1:
        candidates = _by_position(candidates, code)
    if not candidates:
        return None
    node, owner, statement = candidates[0]
    flags = code.co_flags & _FUTURE_FLAGS
    # pytest rewrites the asserts of a test module, and leaves its rewriter under this name.
    ways = [(statement, None), (None, namespace.get("@pytest_ar"))]
    try:
        matches = any(code in file.compiled(part, flags, pytest) for part, pytest in ways)
    except SyntaxError:
        return None
    return (node, owner) if matches else None


def _returns_the_same(node: ast.Lambda, code: CodeType) -> bool:
    *_, alone = filter(inspect.iscode, compile(ast.Expression(node), "", "eval").co_consts)
    facts = operator.attrgetter("co_code", "co_names", "co_varnames", "co_freevars", "co_consts")
    return repr(facts(alone)) == repr(facts(code))


def _by_position(candidates: list[Any], code: CodeType) -> list[Any]:
    """Of several lambdas on a line, the one with the smallest body that spans all of `code`."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column and column is not None
    ]
    if not spans:
        # Python 3.12 gives no position to a lambda that returns a constant. Any twin will do.
        twins = [candidate for candidate in candidates if _returns_the_same(candidate[0], code)]
        if twins:
            return twins
        raise CompileError(
            f"cannot tell the lambdas on line {code.co_firstlineno} of {code.co_filename} apart",
            "put each on a line of its own",
        )

    def extent(node: Any) -> tuple[Any, Any]:
        return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)

    def spans_code(node: Any) -> bool:
        start, end = extent(node.body)
        return all(start <= first and last <= end for first, last in spans)

    fitting = [candidate for candidate in candidates if spans_code(candidate[0])]
    return sorted(fitting, key=lambda candidate: extent(candidate[0].body)[0], reverse=True)
