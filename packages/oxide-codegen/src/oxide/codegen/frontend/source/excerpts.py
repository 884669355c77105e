"""Cuts one function out of a file's text, since parsing all of each file would slow compiling.

This goes by indentation alone, so an excerpt may be wrong. `matching` uses one only if it compiles
to exactly the running code, and otherwise parses the whole file.
"""

import functools
import re

_STATEMENT = re.compile(r" *(?=[^\s#)\]}])")
"""The indentation of a line that may start a statement."""
_CLASS = re.compile(r"class \w+")
_IMPORT = re.compile(r"^(?:from \S+ )?import (\([^)]*\)|.*)", re.M)
_NAME = re.compile(r"[^\W\d]\w*")
_OWNER = re.compile(r"(\w+)\.\w+\(")


def excerpt(content: str, line: int) -> str:
    """The top-level statement that holds `line`, at its own line numbers. Of a class it is only
    the member there. An import of the names whose methods it calls follows, as that affects the
    bytecode."""
    lines, imported = _outline(content)
    if not 0 < line <= len(lines):
        return ""
    start, head = _statement_start(lines, line - 1, 0), ""
    if (owner := _CLASS.match(lines[start])) and start < line - 1:
        indents = (_indent(lines[at]) for at in range(start + 1, line))
        start = _statement_start(lines, line - 1, next(filter(None, indents), 0))
        head = f"{owner[0]}:"
    indent, end, is_decorated = _indent(lines[start]) or 0, start, True
    for text in lines[start:]:
        if (found := _indent(text)) is not None and found <= indent:
            if not is_decorated:
                break
            is_decorated = text[found] == "@"
        end += 1
    body = "\n".join(lines[start:end])
    names = ", ".join(sorted(imported.intersection(_OWNER.findall(body))))
    return head + "\n" * start + body + (f"\nimport {names}\n" if names else "\n")


@functools.lru_cache(maxsize=64)
def _outline(content: str) -> tuple[list[str], frozenset[str]]:
    names = _NAME.findall(" ".join(_IMPORT.findall(content)))
    return content.split("\n"), frozenset(names)


def _indent(line: str) -> int | None:
    found = _STATEMENT.match(line)
    return None if found is None else found.end()


def _statement_start(lines: list[str], at: int, indent: int) -> int:
    while at and ((found := _indent(lines[at])) is None or found > indent):
        at -= 1
    return at
