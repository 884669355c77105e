"""Guards: the Python state that a kernel was specialised on, which every launch checks again.

Whenever the frontend reads a global, a closure cell, an attribute or a container, it records a
*reading*: a reader, its arguments, and the value that it gave. If a reading later gives another
value, the kernel is compiled again.

A *note* is a reading of what is assumed not to change within a process, such as a library's global
or a function's source. No launch checks it. Another process does, before it uses the stored code
(`jit/stored_guards.py`). So whatever the frontend reads of a host object must be a reading, a note,
or part of that object's structural key (`jit/structural_key.py`).
"""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, MutableSequence, MutableSet, Sequence
from enum import Enum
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
from typing import Any, NamedTuple, TypeVar

import numpy as np

MISSING = object()

Reader = Callable[..., Any]
R = TypeVar("R", bound=Reader)

READERS: dict[str, Reader] = {cls.__name__: cls for cls in (bool, len, tuple, type)}
"""The readers that a stored guard may name. A kernel that needed any other is not stored."""

_TRUSTED = {"oxide", "numpy", "ml_dtypes", "math", "cmath", "operator", "builtins", "functools"}
BASE_CLASS_MODULES = ("abc", "enum", "typing")
_IMMUTABLE_TYPE = 1 << 8  # CPython's Py_TPFLAGS_IMMUTABLETYPE.
_EXACT = frozenset({int, str, bytes})
_ATOMS = _EXACT | {NoneType, type(...), bool, float, complex, range, np.ufunc, MethodDescriptorType}
_NUMPY_FACTS = (np.dtype, np.finfo, np.iinfo)
_CONTAINERS = (tuple, MutableSequence, MutableSet, Mapping)


@functools.cache
def is_trusted(module: object) -> bool:
    """Whether the module named `module` is assumed never to change state that its code reads."""
    return isinstance(module, str) and module.partition(".")[0] in _TRUSTED


def is_ours(cls: type) -> bool:
    return str(cls.__module__).startswith("oxide.")


def ml_dtypes_name(cls: type) -> str:
    """The name under which ml_dtypes has this very class, or "". It does not import ml_dtypes."""
    library = sys.modules.get("ml_dtypes")
    return cls.__name__ if library and vars(library).get(cls.__name__) is cls else ""


def is_immutable(cls: type) -> bool:
    """Whether Python refuses to change the class, as it does most that are written in C."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_settled(value: Any) -> bool:
    """Whether `value` is deeply immutable, so that reading from it needs no guard."""
    cls = type(value)
    if cls in _ATOMS:
        return True
    if issubclass(cls, type):
        is_library = is_ours(value) or value.__module__ in BASE_CLASS_MODULES
        return is_library or is_immutable(value) or _is_numpy_number(value) or _is_limits(value)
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
    return is_ours(cls) or issubclass(cls, _NUMPY_FACTS) or _is_numpy_number(cls) or _is_limits(cls)


def _is_limits(cls: type) -> bool:
    return cls is np.finfo or cls is np.iinfo or ml_dtypes_name(cls) in ("finfo", "iinfo")


def _is_numpy_number(cls: type) -> bool:
    """A structured scalar is a view of an array, and a user's subclass may have attributes."""
    return issubclass(cls, np.generic) and cls is not np.void and is_trusted(cls.__module__)


def reader(function: R) -> R:
    """Let stored guards name `function`. It must only read, and give no new mutable object."""
    READERS[function.__name__] = function
    return function


@reader
def item(namespace: Any, name: str) -> Any:
    return namespace.get(name, MISSING)


@reader
def attribute(owner: object, name: str) -> Any:
    return getattr(owner, name, MISSING)


@reader
def member_of(cls: type, name: str) -> Any:
    return vars(cls).get(name, MISSING)


@reader
def items(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return tuple(mapping.items())


@reader
def outcome(function: Any, args: Sequence[Any], keywords: Sequence[tuple[str, Any]]) -> Any:
    try:
        return function(*args, **dict(keywords))
    except Exception as error:
        return type(error), str(error)


@reader
def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@reader
def is_scipys(ufunc: np.ufunc) -> bool:
    """Whether `scipy.special` has this very ufunc. It does not import SciPy."""
    library = sys.modules.get("scipy.special")
    return library is not None and vars(library).get(ufunc.__name__) is ufunc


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


def set_order(value: Any) -> str:
    """Sorts a set's elements alike in every process, as their hashes do not. Some may tie."""
    if type(value) is tuple:
        return repr([*map(set_order, value)])
    if isinstance(value, type | Enum):
        return value.__name__ if isinstance(value, type) else str(value._name_)
    return repr(value) if type(value) in _ATOMS or isinstance(value, np.dtype) else ""


def places_of(texts: Sequence[str], value: Any) -> tuple[bool, ...]:
    """For each leaf of some nested tuples, whether it is one of `texts`, by identity."""
    if isinstance(value, tuple):
        return tuple(found for item in value for found in places_of(texts, item))
    return (any(value is text for text in texts),)


class Reading(NamedTuple):
    reader: Reader
    args: tuple[Any, ...]
    value: Any
    is_note: bool


class Guards:
    """The readings and the notes of one compilation, in the order in which they were taken."""

    def __init__(self) -> None:
        self.readings: dict[object, Reading] = {}
        self._settled: set[int] = set()
        self.pinned: list[str] = []
        """The strings whose identity, and not just whose value, the kernel depends on."""
        self._test: Callable[[], bool] | None = None

    def trust(self, value: Any) -> None:
        """Assume that the contents of `value`, which belongs to a trusted module, never change."""
        self._settled.add(id(value))

    def is_trusting(self, value: Any) -> bool:
        return id(value) in self._settled

    def read(self, reader: Reader, *args: Any, as_note: bool = False) -> Any:
        """Take a reading and record it."""
        return self._take((reader, _key(args), as_note), reader, args, as_note)

    def note(self, reader: Reader, *args: Any) -> Any:
        return self.read(reader, *args, as_note=True)

    def named(self, reader: Reader, owner: object, name: str, as_note: bool = False) -> Any:
        """As `read`, but quicker, for `item`, `attribute` and `member_of`."""
        return self._take((reader, id(owner), name, as_note), reader, (owner, name), as_note)

    def _take(self, key: object, reader: Reader, args: tuple[Any, ...], as_note: bool) -> Any:
        value = reader(*args)
        if key not in self.readings:
            self.readings[key], self._test = Reading(reader, args, value, as_note), None
        return value

    def item(self, namespace: Any, name: str, as_note: bool = False) -> Any:
        return self.named(item, namespace, name, as_note)

    def attribute(self, owner: object, name: str, as_note: bool = False) -> Any:
        return self.named(attribute, owner, name, as_note)

    def contents(self, container: Any) -> Any:
        """The elements of a list or a set, or the items of a dict, as a tuple."""
        # Even a frozenset needs a note, since the order of its strings varies between processes.
        as_note = isinstance(container, frozenset) or id(container) in self._settled
        if not as_note and not container:
            self.read(len, container)
            return ()
        elements: Reader = items if isinstance(container, Mapping) else tuple
        return self.read(elements, container, as_note=as_note)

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
        inputs, call = (function, *args, *kwargs.values()), (function, (*args,), (*kwargs.items(),))
        if not self.watch(inputs):
            is_stable = equivalent(outcome(*call), outcome(*call))
            self.read(outcome if is_stable else _shown_outcome, *call)
        elif not _is_portable(inputs[1:] if type(function) is FunctionType else inputs):
            self.note(outcome, *call)
        return function(*args, **kwargs)

    def pin(self, text: str) -> None:
        """Require every reading that gave the string `text` to keep giving that very object."""
        if not any(places_of(self.pinned, text)):
            self.pinned.append(text)
        for key, reading in list(self.readings.items()):
            if not reading.is_note and any(places_of([text], reading.value)):
                self._take((key, id(text)), _places_in_reading, (text, reading), False)

    def include(self, other: "Guards") -> None:
        self.readings = other.readings | self.readings
        self.drop_notes()

    def drop_notes(self) -> None:
        self.readings = {key: one for key, one in self.readings.items() if not one.is_note}
        self._test = None

    def hold(self) -> bool:
        """Whether every reading still gives an equivalent value."""
        return (self._test or self.compiled())()

    def compiled(self) -> Callable[[], bool]:
        """`hold` for the readings so far, as a function that saves a launch one call."""
        test = self._test = self._test or _unrolled(self._checked())
        return test

    def _checked(self) -> list[Reading]:
        return [reading for reading in self.readings.values() if not reading.is_note]

    def __len__(self) -> int:
        return len(self._checked())


def _key(value: Any) -> object:
    """A key for a call's arguments that stays equal when an unrolled loop makes them anew."""
    if type(value) is tuple:
        return tuple(map(_key, value))
    if type(value) is BuiltinMethodType:
        return value.__name__, _key(value.__self__)
    return repr(value) if type(value) in (int, float, str, range) else id(value)


def _is_portable(value: Any) -> bool:
    """Whether pure code that is given this settled value does the same in every process.

    It may not if the value shows an address or a hash, or is a function of some other library.
    """
    cls = type(value)
    if cls is tuple or cls is list:
        return all(map(_is_portable, value))
    if cls is BuiltinMethodType:
        if isinstance(value.__self__, ModuleType):
            return value is not hash
        return _is_portable(value.__self__)
    if cls is slice:
        return _is_portable((value.start, value.stop, value.step))
    if cls is np.ufunc:
        return vars(np).get(value.__name__) is value
    if isinstance(value, np.dtype):
        return value.base.names is None
    return cls in _ATOMS or isinstance(value, type | UnionType | np.generic)


def _places_in_reading(text: str, reading: Reading) -> tuple[bool, ...]:
    return places_of([text], reading.reader(*reading.args))


def _shown_outcome(*call: Any) -> str:
    """The outcome as its `repr`, for a call that returns a new object each time."""
    return repr(outcome(*call))


def _unrolled(readings: list[Reading]) -> Callable[[], bool]:
    """A function that takes the readings without calls, since every launch runs it."""
    names: dict[str, Any] = {"equivalent": equivalent, "Gone": (AttributeError, KeyError)}
    attributes: dict[str, str] = {}

    def name(value: Any) -> str:
        names[new := f"v{len(names)}"] = value
        return new

    def has_changed(reader: Reader, args: tuple[Any, ...], value: Any) -> str:
        if reader is member_of:
            reader, args = item, (vars(args[0]), args[1])
        if reader is item and type(args[0]) in (dict, MappingProxyType):
            if value is MISSING:
                return f"{name(args[1])} in {name(args[0])}"
            now = f"{name(args[0])}[{name(args[1])}]"
        elif reader is attribute and value is not MISSING:
            attributes[placeholder := f"a{len(attributes)}"] = sys.intern(str(args[1]))
            now = f"{name(args[0])}.{placeholder}"
        else:
            if reader is attribute:
                reader, args = getattr, (*args, MISSING)
            elif reader is items:
                reader, args = tuple, (args[0].items(),)
            now = f"{name(reader)}({', '.join(map(name, args))})"
        old = name(value)
        return f"(now := {now}) is not {old} and not equivalent({old}, now)"

    tests = "".join(f"  if {has_changed(*one[:3])}: return False\n" for one in readings)
    source = f"def test():\n try:\n{tests}  return True\n except Gone:\n  return False"
    # Only numbered names go into the source, never any text of the user's.
    code = compile(source, "<oxide guards>", "exec").co_consts[0]
    spelled = tuple(attributes.get(one, one) for one in code.co_names)
    return FunctionType(code.replace(co_names=spelled), names)
