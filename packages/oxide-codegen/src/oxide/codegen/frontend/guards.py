"""Guards: the Python state that a kernel was specialised on, which every launch checks again.

Whenever the frontend reads a global, a closure cell, an attribute or a container, it records a
*reading*: a function that reads it, and the value that it gave. If a reading later gives another
value, the kernel is compiled again.
"""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, MutableSequence, MutableSet, Sequence
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
    UnionType,
)
from typing import Any

import ml_dtypes
import numpy as np

MISSING = object()

_TRUSTED = {"oxide", "numpy", "ml_dtypes", "math", "cmath", "operator", "builtins", "functools"}
_BASE_CLASS_MODULES = ("abc", "enum", "typing")
_IMMUTABLE_TYPE = 1 << 8  # CPython's Py_TPFLAGS_IMMUTABLETYPE.
_EXACT = frozenset({int, str, bytes})
_ATOMS = _EXACT | {NoneType, type(...), bool, float, complex, range, np.ufunc, MethodDescriptorType}
_NUMPY_FACTS = (np.dtype, np.finfo, np.iinfo, ml_dtypes.iinfo)
_CONTAINERS = (tuple, MutableSequence, MutableSet, Mapping)


@functools.cache
def is_trusted(module: object) -> bool:
    """Whether the module named `module` is assumed never to change state that its code reads."""
    return isinstance(module, str) and module.partition(".")[0] in _TRUSTED


def is_ours(cls: type) -> bool:
    return str(cls.__module__).startswith("oxide.")


def is_settled(value: Any) -> bool:
    """Whether `value` is deeply immutable, so that reading from it needs no guard."""
    cls = type(value)
    if cls in _ATOMS:
        return True
    if issubclass(cls, type):
        is_library = is_ours(value) or value.__module__ in _BASE_CLASS_MODULES
        return is_library or bool(value.__flags__ & _IMMUTABLE_TYPE) or _is_numpy_number(value)
    if cls is tuple or cls is frozenset:
        return all(map(is_settled, value))
    if cls is slice:
        return is_settled((value.start, value.stop, value.step))
    if cls is UnionType:
        return is_settled(value.__args__)
    if cls is BuiltinMethodType:
        return isinstance(value.__self__, ModuleType) or is_settled(value.__self__)
    if cls is FunctionType:
        return is_trusted(value.__globals__.get("__name__"))
    return _is_numpy_number(cls) or issubclass(cls, _NUMPY_FACTS) or is_ours(cls)


def _is_numpy_number(cls: type) -> bool:
    """A structured scalar is a view of an array, and a user's subclass may have attributes."""
    return issubclass(cls, np.generic) and cls is not np.void and is_trusted(cls.__module__)


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def equivalent(old: Any, new: Any) -> bool:
    """Whether a kernel compiled for the value `old` is also right for `new`."""
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new):
        return False
    if cls in _EXACT or cls in (MethodType, BuiltinMethodType, MethodWrapperType):
        return bool(old == new)
    if isinstance(old, tuple) and not cls.__dictoffset__:
        return len(old) == len(new) and (
            all(map(operator.is_, old, new)) or all(map(equivalent, old, new))
        )
    if cls in (float, complex, range) or _is_numpy_number(cls) or isinstance(old, np.dtype):
        # The repr tells 0.0 from -0.0. Only the very same NaN will do, since `in` tells NaNs apart.
        return bool(old == new) and repr(old) == repr(new)
    return False


def places_of(texts: Sequence[str], value: Any) -> tuple[bool, ...]:
    """For each leaf of some nested tuples, whether it is one of `texts`, by identity."""
    if isinstance(value, tuple):
        return tuple(found for item in value for found in places_of(texts, item))
    return (any(value is text for text in texts),)


class Guards:
    """The readings of one compilation."""

    def __init__(self) -> None:
        self._readings: dict[tuple[int, object], tuple[Callable[[], Any], Any]] = {}
        self._settled: set[int] = set()
        self.pinned: list[str] = []
        """The strings whose identity, and not just whose value, the kernel depends on."""
        self._test: Callable[[], bool] | None = None

    def trust(self, value: Any) -> None:
        """Assume that the contents of `value`, which belongs to a trusted module, never change."""
        self._settled.add(id(value))

    def is_trusting(self, value: Any) -> bool:
        return id(value) in self._settled

    def read(self, owner: object, what: object, reading: Callable[[], Any]) -> Any:
        """Take a reading and record it. `owner` and `what` form the key that removes duplicates."""
        value = reading()
        self._readings.setdefault((id(owner), what), (reading, value))
        self._test = None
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
        if not container:
            self.read(container, len, functools.partial(len, container))
            return ()
        return self.read(container, None, functools.partial(tuple, view))

    def watch(self, value: Any) -> bool:
        """Guard the contents of every container in `value`, which host code is about to read.

        Returns whether that covers all of `value` that can change.
        """
        pending, seen, is_all = [value], {}, True
        while pending:
            value = pending.pop()
            if type(value) not in (tuple, list, set, dict):
                is_all = is_all and is_settled(value)
            if isinstance(value, _CONTAINERS) and id(value) not in seen:
                seen[id(value)] = value
                pending += value if isinstance(value, tuple) else self.contents(value)
        return is_all

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a pure host function, and guard its result or its exception.

        If an argument is not plain data, there is no telling what the function reads of it, so
        every launch repeats the call.
        """
        if not self.watch((function, *args, *kwargs.values())):
            reading = functools.partial(_outcome, function, args, kwargs)
            if not equivalent(reading(), reading()):
                reading = functools.partial(_shown_outcome, function, args, kwargs)
            self.read(None, _key((function, *args, *kwargs.items())), reading)
        return function(*args, **kwargs)

    def pin(self, text: str) -> None:
        """Require every reading that gave the string `text` to keep giving that very object."""
        if not any(places_of(self.pinned, text)):
            self.pinned.append(text)
        for (owner, what), (reading, value) in list(self._readings.items()):
            if any(places_of([text], value)):
                places = functools.partial(_places_in_reading, text, reading)
                self._readings.setdefault((owner, (what, id(text))), (places, places()))
                self._test = None

    def include(self, other: "Guards") -> None:
        self._readings = other._readings | self._readings
        self._test = None

    def readings(self) -> list[tuple[Callable[[], Any], Any]]:
        """Each reading, with what it gave."""
        return list(self._readings.values())

    def hold(self) -> bool:
        """Whether every reading still gives an equivalent value."""
        return (self._test or self.compiled())()

    def compiled(self) -> Callable[[], bool]:
        """`hold` for the readings so far, as a function that saves a launch one call."""
        test = self._test = self._test or _unrolled(self.readings())
        return test

    def __len__(self) -> int:
        return len(self._readings)


def _key(value: Any) -> object:
    """A key for a call's arguments that stays equal when an unrolled loop makes them anew."""
    if type(value) is tuple:
        return tuple(map(_key, value))
    if type(value) is BuiltinMethodType:
        return value.__name__, _key(value.__self__)
    return repr(value) if type(value) in (int, float, str, range) else id(value)


def _places_in_reading(text: str, reading: Callable[[], Any]) -> tuple[bool, ...]:
    return places_of([text], reading())


def _outcome(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def _shown_outcome(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """The outcome as its `repr`, for a call that returns a new object each time."""
    return repr(_outcome(function, args, kwargs))


def _unrolled(readings: list[tuple[Callable[[], Any], Any]]) -> Callable[[], bool]:
    """A function that takes the readings without calls, since every launch runs it."""
    names: dict[str, Any] = {"equivalent": equivalent, "Gone": (AttributeError, KeyError)}
    attributes: dict[str, str] = {}

    def name(value: Any) -> str:
        names[new := f"v{len(names)}"] = value
        return new

    def has_changed(reading: Any, value: Any) -> str:
        args: Any
        is_partial = type(reading) is functools.partial and not reading.keywords
        function, args = (reading.func, reading.args) if is_partial else (reading, ())
        mapping = getattr(function, "__self__", None)
        if type(mapping) in (dict, MappingProxyType) and function == mapping.get:  # type: ignore[union-attr]
            if value is MISSING:
                return f"{name(args[0])} in {name(mapping)}"
            now = f"{name(mapping)}[{name(args[0])}]"
        elif function is getattr and value is not MISSING:
            attributes[placeholder := f"a{len(attributes)}"] = sys.intern(str(args[1]))
            now = f"{name(args[0])}.{placeholder}"
        else:
            now = f"{name(function)}({', '.join(map(name, args))})"
        old = name(value)
        return f"(now := {now}) is not {old} and not equivalent({old}, now)"

    tests = "".join(f"  if {has_changed(*one)}: return False\n" for one in readings)
    source = f"def test():\n try:\n{tests}  return True\n except Gone:\n  return False"
    # Only numbered names go into the source, never any text of the user's.
    code = compile(source, "<oxide guards>", "exec").co_consts[0]
    spelled = tuple(attributes.get(one, one) for one in code.co_names)
    return FunctionType(code.replace(co_names=spelled), names)
