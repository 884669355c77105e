"""Sees through wrappers and rewrites that only observe: type checkers, profilers and pytest.

A kernel compiles the function as written, without their checks. Any other wrapper is inlined.
"""

import ast
import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

_OBSERVERS = {
    "beartype": "__beartype_func",
    "jaxtyping": "fn",
    "line_profiler": "func",
    "typeguard": "func",
}
"""The variable in which each tool's wrapper keeps the function that it calls."""


def is_observer(module: object) -> bool:
    """Whether the module called `module` belongs to one of those tools."""
    return str(module).partition(".")[0] in _OBSERVERS


def unobserved(value: Any) -> Any:
    """The function inside such a tool's wrappers, or else `value` itself."""
    if type(value) is not FunctionType or "__wrapped__" not in value.__dict__:
        return value
    # `functools.wraps` changes names and attributes, `__wrapped__` too, so only the code can tell.
    code, tool = value.__code__, str(value.__globals__.get("__name__")).partition(".")[0]
    if code.co_filename.startswith("<@beartype("):
        inner = (value.__kwdefaults__ or {}).get(_OBSERVERS["beartype"])
    else:
        cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        inner = getattr(cells.get(_OBSERVERS.get(tool, "")), "cell_contents", None)
    return unobserved(inner) if type(inner) is FunctionType else value


def rewrite_asserts(tree: ast.Module, text: str, namespace: dict[str, Any], hook: bool) -> None:
    """Do what pytest does to a test module, with or without `enable_assertion_pass_hook`."""
    config = SimpleNamespace(getini=lambda name: hook)
    namespace["@pytest_ar"].rewrite_asserts(tree, text.encode(), None, config)


def recompiled(
    text: str, code: CodeType, namespace: dict[str, Any]
) -> Iterator[tuple[CodeType, str]]:
    """Yield a module's code as each tool that may have made `code` would, and the tool's module."""
    # These run other projects' code, and its failure only means that there is no match.
    if "typeguard" in code.co_names:
        with contextlib.suppress(Exception):
            path = [name for name in code.co_qualname.split(".") if name != "<locals>"]
            tree = ast.parse(text)
            instrumenter = sys.modules["typeguard._transformer"].TypeguardTransformer
            instrumenter(path, code.co_firstlineno).visit(tree)
            yield compile(tree, code.co_filename, "exec", dont_inherit=True), "typeguard"
    with contextlib.suppress(Exception):
        loader = namespace["__loader__"]
        yield loader.source_to_code(text.encode(), code.co_filename), type(loader).__module__
