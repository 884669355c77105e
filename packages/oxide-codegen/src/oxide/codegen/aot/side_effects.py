"""Undoes what tracing does to the user's own state, such as a cache's `self.position += 1`.

Only what the function's code assigns by name is put back, and containers that have come to hold a
traced value. So other threads' changes to the same objects are kept.
"""

import contextlib
import dis
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from oxide.codegen.aot.exploring import Symbol
from oxide.codegen.aot.traced_arrays import TracedArray
from oxide.codegen.frontend.guards import MISSING, cell_contents, is_trusted
from oxide.runtime.calls.reader import slots_of

_MOST_OBJECTS = 100_000
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR")


class SavedState:
    """The state that some functions and objects can reach through the names in their code."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._read, self._stored = {"__call__", "forward"}, set[str]()
        roots, count = [*roots], -1
        while count < len(self._read):  # A name can lead to more code, with more names.
            count, objects = len(self._read), self._reachable(roots)
        self._undo = [undo for each in objects for undo in self._undoers(each)]

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _reachable(self, roots: list[Any]) -> list[Any]:
        found, waiting = dict[int, Any](), deque(roots)
        while waiting and len(found) < _MOST_OBJECTS:
            if id(each := waiting.popleft()) not in found:
                found[id(each)] = each
                waiting += self._parts(each)
        return [*found.values()]

    def _parts(self, value: Any) -> list[Any]:
        cls = type(value)
        if cls is FunctionType:
            if _is_library(value.__module__):
                return []
            read, stored = _names(value.__code__)
            self._read |= read
            self._stored |= stored
            named = [value.__globals__[name] for name in read if name in value.__globals__]
            cells = [cell_contents(cell) for cell in value.__closure__ or ()]
            return [*named, *cells, value.__defaults__, value.__kwdefaults__]
        if cls is MethodType:
            return [value.__func__, value.__self__]
        if cls is functools.partial:
            return [value.func, value.args, value.keywords]
        if cls in (staticmethod, classmethod, property):
            return [value.fget if cls is property else value.__func__]
        if issubclass(cls, dict):
            return [*dict.values(value)]
        if issubclass(cls, list | tuple | deque):
            return [*value]
        if not _is_users(value):
            return []
        classes = value.__mro__ if issubclass(cls, type) else cls.__mro__
        members = [m for c in classes for name, m in [*vars(c).items()] if name in self._read]
        fields = _fields(value)
        # A container such as PyTorch's module keeps its children under a name of its own.
        is_named = cls is ModuleType or issubclass(cls, type)
        return [*members, *(x for name, x in fields.items() if name in self._read or not is_named)]

    def _undoers(self, value: Any) -> Iterator[Callable[[], None]]:
        cls = type(value)
        if cls is FunctionType and not _is_library(value.__module__):
            stored = _names(value.__code__)[1]
            for name in stored:
                yield functools.partial(
                    _put, value.__globals__, name, value.__globals__.get(name, MISSING)
                )
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if name in stored:
                    yield functools.partial(_put_cell, cell, cell_contents(cell))
        elif issubclass(cls, dict | list | deque):
            yield functools.partial(
                _untraced, value, dict(value) if isinstance(value, dict) else [*value]
            )
        elif _is_users(value):
            fields = _fields(value)
            for name in self._stored:
                yield functools.partial(_put_field, value, name, fields.get(name, MISSING))


def _is_library(module: Any) -> bool:
    return is_trusted(module) or str(module).partition(".")[0] in (
        *sys.stdlib_module_names,
        "torch",
    )


def _is_users(value: Any) -> bool:
    cls = type(value)
    if cls is ModuleType:
        return not _is_library(value.__name__)
    is_namespace = cls.__name__ == "SimpleNamespace" or cls.__module__.startswith(
        "torch.nn.modules"
    )
    return is_namespace or not _is_library((value if issubclass(cls, type) else cls).__module__)


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and attributes that the code names; and those, or variables, that it assigns."""
    read = set(code.co_names)
    stored = {each.argval for each in dis.get_instructions(code) if each.opname in _STORES}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            read, stored = read | _names(inner)[0], stored | _names(inner)[1]
    return frozenset(read), frozenset(stored)


def _fields(value: Any) -> dict[str, Any]:
    """None of the object's own code runs."""
    fields: dict[str, Any] = {}
    for name in ("__dict__", *slots_of(type(value))):
        with contextlib.suppress(AttributeError):
            found = object.__getattribute__(value, name)
            fields.update(found if name == "__dict__" else {name: found})
    return fields


def _put(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _put_cell(cell: CellType, value: Any) -> None:
    if value is not MISSING:
        cell.cell_contents = value


def _put_field(owner: Any, name: str, value: Any) -> None:
    if _fields(owner).get(name, MISSING) is not value:
        base: Any = type if isinstance(owner, type) else object
        if value is MISSING:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, value)


def _untraced(container: Any, saved: Any) -> None:
    items = [*container, *container.values()] if isinstance(container, dict) else [*container]
    if _holds_traced(items):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(saved)


def _holds_traced(items: Iterable[Any]) -> bool:
    return any(
        type(item) in (Symbol, TracedArray)
        or (issubclass(type(item), tuple) and _holds_traced(item))
        for item in items
    )
