"""A compilation's readings and notes as JSON, and their replay on other objects.

A stored guard names a reader and its arguments, and has the structural key of what it gave. An
argument is a constant, or the number of an object that the kernel's key or an earlier guard has
reached. The frontend is deterministic, so while the guards hold, each is the very reading that it
would take next. The replay stops at the first that fails, so it does nothing that compiling would
not do.
"""

import ast
import dataclasses
import functools
import importlib
import operator
import re
import sys
from enum import EnumMeta
from types import BuiltinFunctionType, FunctionType, ModuleType, UnionType
from typing import Any

import numpy as np

from oxide.codegen.cache import stamp
from oxide.codegen.frontend.calls import is_pure
from oxide.codegen.frontend.data.text import shown
from oxide.codegen.frontend.guards import (
    BASE_CLASS_MODULES,
    READERS,
    Guards,
    is_trusted,
    outcome,
    reader,
)
from oxide.codegen.frontend.numbers.arithmetic import SYMBOLS
from oxide.codegen.jit.structural_key import Keys, UnstorableError, find
from oxide.runtime.abi.signature import dataclass_fields
from oxide.runtime.bundles.values import Field, read_constant, write_constant

_OPERATORS = (getattr(operator, f"__{name}__") for name in (*SYMBOLS, "contains", "getitem"))
_HOST_CALLS = frozenset(map(id, (isinstance, shown, *_OPERATORS)))
_IMPORTED_ON_USE = re.compile(r"ml_dtypes(\._[fi]info)?|oxide\.codegen\.(checker|frontend)\.[\w.]+")

reader(stamp)


def store(guards: Guards, keys: Keys) -> list[Any]:
    """Raises `UnstorableError`."""
    if guards.pinned:
        raise UnstorableError("a string's identity means nothing in another process")
    stored = []
    for read, args, value, is_note in guards.readings.values():
        if read is len and args == ({},) and id(args[0]) not in keys.numbers:
            continue  # The keywords of a `partial` in one of the compiler's own tables.
        name = getattr(read, "__name__", "")
        if READERS.get(name) is not read:
            raise UnstorableError(f"{name} is not a reader")
        operands = [write_operand(arg, keys) for arg in args]
        stored.append((name, operands, _key(read, args, value, keys), is_note))
    return stored


def replay(stored: list[Any], keys: Keys) -> Guards | None:
    """Live guards, equal to those that compiling would give; or `None` if a stored guard fails.

    It raises whatever a reader does.
    """
    guards = Guards()
    for name, operands, key, is_note in stored:
        read, args = READERS[name], [read_operand(one, keys) for one in operands]
        if read is outcome and not _may_call(args[0]):
            return None
        value = read(*args) if is_note else guards.read(read, *args)
        if _key(read, args, value, keys) != key:
            return None
    return guards


def _key(read: object, args: Any, value: Any, keys: Keys) -> str:
    # No guard reads a list that a call has made, such as `text.split()`.
    return keys.of((list, *value) if read is outcome and type(value) is list else value)


def _may_call(function: Any) -> bool:
    return is_pure(function) or id(function) in _HOST_CALLS or isinstance(function, EnumMeta)


def write_operand(value: Any, keys: Keys, *, copy: bool = False) -> Any:
    """JSON that finds the counterpart of `value`. Raises `UnstorableError`.

    With `copy`, a list or a record that no key has reached is written by value.
    """
    cls: Any = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if id(value) in keys.numbers:
        return [keys.numbers[id(value)]]
    if cls in (tuple, frozenset) or (copy and cls is list):
        return [cls.__name__, *(write_operand(item, keys, copy=copy) for item in value)]
    if cls is UnionType:
        return ["union", *(write_operand(member, keys) for member in value.__args__)]
    if cls is range:
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, ast.expr):  # An annotation, which means the same as a string.
        return ast.unparse(value)
    if cls is dict and _namespace(name := str(value.get("__name__"))) is value:
        return ["namespace", name]
    if cls is ModuleType and _namespace(value.__name__) is vars(value):
        return ["module", value.__name__]
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        place = str(value.__module__), value.__qualname__
        if _named(*place) is value:
            return ["named", *place]
    if copy and issubclass(cls, tuple) and not cls.__dictoffset__:
        return ["items", write_operand(cls, keys), write_operand(tuple(value), keys, copy=True)]
    if copy and dataclasses.is_dataclass(cls):
        fields = tuple(dataclass_fields(value).items())
        return ["fields", write_operand(cls, keys), write_operand(fields, keys, copy=True)]
    if isinstance(value, np.dtype) and value.base.names is not None:
        raise UnstorableError("the constant form of a dtype has no titles")
    try:
        return ["constant", write_constant(value, objects=False)]
    except TypeError:
        raise UnstorableError(f"nothing leads to this {cls.__name__}") from None


def read_operand(operand: Any, keys: Keys) -> Any:
    """The inverse of `write_operand`. It imports and runs none of the user's code."""
    if type(operand) is not list:
        return operand
    match operand:
        case [int(number)]:
            return keys.objects[number]
        case ["namespace", name]:
            return _namespace(name)
        case ["module", name]:
            return _namespace(name) and sys.modules[name]
        case ["named", module, qualname]:
            return _named(module, qualname)
        case ["constant", constant]:
            return read_constant(Field(constant))
    parts = [read_operand(part, keys) for part in operand[1:]]
    if operand[0] == "union":
        return functools.reduce(operator.or_, parts)
    if operand[0] == "range":
        return range(*parts)
    if operand[0] == "items":
        return tuple.__new__(*parts)
    if operand[0] == "fields":
        instance = object.__new__(parts[0])
        for name, value in parts[1]:
            object.__setattr__(instance, name, value)
        return instance
    return {"tuple": tuple, "frozenset": frozenset, "list": list}[operand[0]](parts)


def _namespace(name: str) -> dict[str, Any] | None:
    """The compiler reaches its own code, and its libraries', with no reading to lead there."""
    _import_on_use(name)
    module = sys.modules.get(name)
    return vars(module) if type(module) is ModuleType and is_trusted(name) else None


def _named(module: str, qualname: str) -> Any:
    _import_on_use(module)
    is_library = is_trusted(module) or module in ("_operator", *BASE_CLASS_MODULES)
    return find(module, qualname) if is_library else None


def _import_on_use(module: str) -> None:
    """Compiling would have imported these as it needed them, with no reading to say so."""
    if module not in sys.modules and _IMPORTED_ON_USE.fullmatch(module):
        importlib.import_module(module)
