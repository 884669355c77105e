"""The names that a kernel read, kept so that a launch can tell whether any has changed."""

import functools
from collections.abc import Callable, Mapping, MutableSequence, MutableSet
from types import BuiltinMethodType, CellType, MethodType
from typing import Any

import numpy as np

MISSING = object()

_TRUSTED = {"oxide", "numpy", "ml_dtypes", "math", "cmath", "operator", "builtins", "functools"}
_BY_VALUE = (int, float, complex, str, bytes, np.number, np.dtype)
_CONTAINERS = (tuple, MutableSequence, MutableSet, Mapping)


@functools.cache
def is_trusted(module: object) -> bool:
    """Whether names in the module called `module` are taken never to change."""
    return isinstance(module, str) and module.partition(".")[0] in _TRUSTED


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def equivalent(old: Any, new: Any) -> bool:
    """Whether no kernel could tell two readings apart."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) in (int, str):
        return bool(old == new)
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(equivalent, old, new))
    if isinstance(old, MethodType | BuiltinMethodType):
        return bool(old == new)
    # The repr tells 0.0 from -0.0, and finds a NaN equal to itself.
    return isinstance(old, _BY_VALUE) and repr(old) == repr(new)


class Guards:
    """A set of readings of Python's state, each of which can be taken again."""

    def __init__(self) -> None:
        self._readings: dict[tuple[int, object], tuple[Callable[[], Any], Any]] = {}
        self._settled: set[int] = set()

    def trust(self, value: Any) -> None:
        """Take the contents of a container in a trusted module never to change."""
        self._settled.add(id(value))

    def read(self, owner: object, what: object, reading: Callable[[], Any]) -> Any:
        """Take a reading and remember it. `owner` and `what` only serve to skip repeats."""
        value = reading()
        self._readings.setdefault((id(owner), what), (reading, value))
        return value

    def item(self, namespace: Any, name: str) -> Any:
        return self.read(namespace, name, functools.partial(namespace.get, name, MISSING))

    def attribute(self, owner: object, name: str) -> Any:
        return self.read(
            owner, ("attribute", name), functools.partial(getattr, owner, name, MISSING)
        )

    def cell(self, cell: CellType) -> Any:
        return self.read(cell, None, functools.partial(cell_contents, cell))

    def contents(self, container: Any) -> Any:
        """The elements of a list or a set, or the items of a dict, as a tuple."""
        view = container.items() if isinstance(container, Mapping) else container
        if isinstance(container, frozenset) or id(container) in self._settled:
            return tuple(view)
        return self.read(container, None, functools.partial(tuple, view))

    def watch(self, value: Any) -> None:
        """Remember what the containers in `value` hold, at any depth: host code will read it."""
        pending, seen = [value], {}
        while pending:
            value = pending.pop()
            if isinstance(value, _CONTAINERS) and id(value) not in seen:
                seen[id(value)] = value
                pending += value if isinstance(value, tuple) else self.contents(value)

    def include(self, other: "Guards") -> None:
        """Also hold only while `other` does."""
        self._readings = other._readings | self._readings

    def readings(self) -> list[tuple[Callable[[], Any], Any]]:
        """Each reading, with what it gave."""
        return list(self._readings.values())

    def hold(self) -> bool:
        """Whether every reading would still give the same."""
        for reading, value in self._readings.values():
            current = reading()
            if current is not value and not equivalent(value, current):
                return False
        return True

    def __len__(self) -> int:
        return len(self._readings)
