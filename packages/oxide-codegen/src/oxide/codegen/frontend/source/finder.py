"""Finds the AST of a live function, and verifies that it is the right one.

A file can be edited under a running process, so each text must compile to the function's code.
"""

import contextlib
import functools
import hashlib
import itertools
import linecache
import os
import sys
from types import CodeType, FunctionType
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.guards import reader
from oxide.codegen.frontend.source.definition import Definition, Match
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.source.texts import (
    Text,
    is_copy,
    name_here,
    other_texts,
    typed_texts,
    versions,
)

_UNPICKLED = "<dynamic-code>"  # What cloudpickle puts in place of a file's name.
_INTERNAL_MODULES = ("oxide.lang", "oxide.codegen.frontend", "oxide.codegen.jit", "oxide.runtime")
_Key = tuple[str, str, CodeType]
_found: dict[_Key, tuple[Definition, Text]] = {}
_vouched: dict[_Key, Text] = {}
"""The texts that another process has matched, kept in case their files are edited."""


def remember_source(function: FunctionType) -> None:
    """Load the function's file into `linecache` now, before it can be edited."""
    function = unobserved(function)
    linecache.checkcache(function.__code__.co_filename)
    linecache.getlines(function.__code__.co_filename, function.__globals__)


def find_definition(code: CodeType, namespace: dict[str, Any]) -> Definition:
    """The definition that `code` was compiled from. Raises a `CompileError` with no location."""
    return _find(code, namespace)[0]


def find_text(code: CodeType, namespace: dict[str, Any]) -> Text:
    """The source text that holds that definition. Raises as `find_definition` does."""
    return _find(code, namespace)[1]


@functools.lru_cache(maxsize=16)
def text_digest(text: Text) -> str:
    return hashlib.sha256(text.content.encode(errors="surrogatepass")).hexdigest()


@reader
def source_name(code: CodeType, namespace: dict[str, Any], digest: str) -> str | None:
    """The file of the definition of `code`, or `None` unless its text has this digest.

    Such a text is known to compile to `code`, so if it is the first candidate it is not parsed.
    """
    if (key := _key(code, namespace)) not in _found:
        sent = other_texts(namespace) if is_copy(namespace) else ()
        first = _vouched.get(key) or next(
            itertools.chain(sent, versions(code.co_filename, namespace))
        )
        if text_digest(first) == digest:
            return name_here(_vouched.setdefault(key, first))
    definition, text = _find(code, namespace)
    return definition.file if text_digest(text) == digest else None


def _key(code: CodeType, namespace: dict[str, Any]) -> _Key:
    return code.co_filename, str(namespace.get("__file__")), code


def _find(code: CodeType, namespace: dict[str, Any]) -> tuple[Definition, Text]:
    if (key := _key(code, namespace)) not in _found:
        text, (node, owner) = _search(code, namespace)
        internal = str(namespace.get("__name__")).startswith(_INTERNAL_MODULES)
        _found[key] = Definition(node, name_here(text), owner, internal), text
    return _found[key]


def _search(code: CodeType, namespace: dict[str, Any]) -> tuple[Text, Match]:
    from oxide.codegen.frontend.source.matching import match  # A warm start needs none of it.

    has_text, text = False, _vouched.get(_key(code, namespace))
    if text and (found := match(text, code, namespace)):
        return text, found
    # Prefer the text sent with an unpickled function: the local file may have other comments.
    if is_copy(namespace):
        for text in other_texts(namespace):
            with contextlib.suppress(CompileError):
                if found := match(text, code, namespace):
                    return text, found
    for text in versions(code.co_filename, namespace):
        has_text |= bool(text.content)
        if found := match(text, code, namespace):
            return text, found
    # A name such as `<string>` is no file, and unrelated texts share it.
    is_file = not code.co_filename.startswith("<")
    for text in () if is_file else typed_texts(code):
        if found := match(text, code, namespace):
            return text, found
    if has_text and is_file:
        raise CompileError(
            f"{code.co_filename} no longer holds the `{code.co_name}` that is running"
            f" (it was at line {code.co_firstlineno})",
            "if the file has changed since it was imported, reload the module or restart Python;"
            " if a decorator or an import hook rewrites the function, leave it out of that",
        )
    raise _without_source(code, namespace, is_file)


def _without_source(code: CodeType, namespace: dict[str, Any], is_file: bool) -> CompileError:
    problem = f"the source of `{code.co_name}` is not available"
    if code.co_filename == _UNPICKLED:
        return CompileError(
            f"{problem}: it was pickled by value, from line {code.co_firstlineno} of"
            f" {namespace.get('__file__', 'a notebook or a prompt')}, and this process has no"
            " text that compiles to it",
            "define it in a module that this process imports, or send a kernel in the same task"
            " as a function from a script or a notebook, which brings their text",
        )
    hint = (
        "define it in a file or a notebook cell: Python keeps no text for `exec` or standard"
        " input, nor for its prompt before 3.13"
    )
    if is_file:
        hint = (
            "to ship kernels without their source, build them into a bundle with `ox.build`,"
            " and open that with `rt.load`"
        )
    if is_file and getattr(sys, "frozen", False):
        folder = os.path.dirname(code.co_filename) or "."
        hint += f"; or give PyInstaller the file, with `--add-data {code.co_filename}:{folder}`"
    return CompileError(f"{problem} ({code.co_filename})", hint)
