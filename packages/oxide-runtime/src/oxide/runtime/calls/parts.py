"""Takes a container, an object or a function apart, into what a kernel needs of it."""

import dataclasses
import functools
import operator
from enum import Enum
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from oxide.runtime.abi import from_torch
from oxide.runtime.abi.signature import (
    ByIdentity,
    Form,
    Unreadable,
    is_frozen_dataclass,
    numba_source,
    record_fields,
)
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.calls.attributes import (
    Uses,
    attribute_uses,
    first_parameter_uses,
    used_attributes,
)
from oxide.runtime.interop.adapters import try_view

Parts = tuple[Form, Any, dict[Any, Any]]
"""A `Compound`'s form and facts, and its parts by name."""

CONSTANT_TYPES: tuple[type, ...] = (
    *(NoneType, type(...), str, bytes, frozenset, type, Enum, np.dtype, np.ufunc),
    *(ModuleType, BuiltinFunctionType, type(functools.cache(len)), type(np.clip)),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)


class Excerpt:
    """Stands for an object of which a function can read only these `fields`."""

    __slots__ = ("fields", "whole")

    def __init__(self, whole: Any, fields: dict[str, Any]) -> None:
        self.whole, self.fields = whole, fields


def take_apart(value: Any) -> Parts:
    """The parts of a container, an object or a function. Raises `TypeError` if it hides them."""
    cls: Any = type(value)
    if cls is FunctionType:
        parts, code = function_parts(value), value.__code__
        captured = sum(name in parts for name in code.co_freevars)
        return "function", (ByIdentity(code), ByIdentity(value.__globals__), captured), parts
    if cls is tuple:
        return "tuple", None, dict(enumerate(value))
    if cls in (list, dict):
        return "mutable", cls, dict(enumerate(value)) if cls is list else value
    if cls is Excerpt:
        cls = type(value.whole)
        return "record" if is_frozen_dataclass(cls) else "mutable", cls, value.fields
    if cls is MethodType:
        owner = excerpt(value.__self__, first_parameter_uses(value.__func__))
        return "partial", None, {0: value.__func__, 1: owner}
    if cls is partial:
        return "partial", None, _partial_parts(value)
    if (record := record_fields(value)) is not None:
        return "record", *record
    if _hides_its_state(cls):
        raise TypeError(f"a {cls.__name__} cannot be passed to a kernel")
    fields = {name: getattr(value, name) for name in slots_of(cls) if hasattr(value, name)}
    fields |= getattr(value, "__dict__", {})
    if not dataclasses.is_dataclass(cls):  # Its generated methods read every field.
        fields = {name: _readable(field) for name, field in fields.items()}
    return "mutable", cls, fields


def _hides_its_state(cls: Any) -> bool:
    is_native = cls.__new__ is not object.__new__ and cls is not SimpleNamespace
    return is_native or cls in (object, GeneratorType)


_KNOWN_KINDS = (
    *CONSTANT_TYPES,
    *(int, float, complex, np.generic, tuple, range, slice, FunctionType, MethodType, partial),
)


def _is_of_known_kind(value: Any) -> bool:
    """Whether a kernel takes it as something other than an object with attributes."""
    cls: Any = type(value)
    if isinstance(value, _KNOWN_KINDS) or cls in (list, dict) or numba_source(value):
        return True
    return from_torch(value) is not value or try_view(value) is not None or _is_ours(cls)


@functools.lru_cache(1024)
def _is_ours(cls: type) -> bool:
    """The compiler may read such an object's fields where no bytecode shows it."""
    return any(str(base.__module__).startswith("oxide.") for base in cls.__mro__)


_readable_classes = BoundedCache[type, None](256)


def _readable(value: Any) -> Any:
    """An attribute's value, or `Unreadable` if `take_apart` would refuse it."""
    if (cls := type(value)) not in _readable_classes:
        if _hides_its_state(cls) and not (_is_of_known_kind(value) or is_frozen_dataclass(cls)):
            return Unreadable
        _readable_classes.put(cls, None)
    return value


def excerpt(value: Any, uses: Uses | None) -> Any:
    """What a kernel needs of `value`, for a function that makes only these `uses` of it."""
    if uses is None or _is_of_known_kind(value):
        return value
    if (found := used_attributes(value, uses)) is None:
        return value
    return Excerpt(value, {name: _readable(excerpt(*each)) for name, each in found.items()})


def _partial_parts(value: partial[Any]) -> dict[Any, Any]:
    parts: dict[Any, Any] = dict(enumerate((value.func, *value.args))) | value.keywords
    if type(value.func) is FunctionType and (uses := attribute_uses(code := value.func.__code__)):
        names: dict[Any, str] = dict(enumerate(code.co_varnames[: code.co_argcount], 1))
        keywords = code.co_varnames[code.co_posonlyargcount :]
        names |= {name: name for name in value.keywords if name in keywords}
        parts |= {at: excerpt(parts[at], uses.get(names[at])) for at in names.keys() & parts}
    return parts


def slots_of(cls: type) -> list[str]:
    """The names in the `__slots__` of a class and of its bases."""
    return [
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and name != "__dict__"
    ]


def function_parts(function: FunctionType) -> dict[str, Any]:
    """What a kernel needs of a function's captured variables, and then of its defaults."""
    code, parts = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        try:
            parts[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    if defaults := function.__defaults__:
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        parts.update(zip(names, defaults, strict=True))
    if function.__kwdefaults__:
        parts |= function.__kwdefaults__
    if parts:
        for name, uses in attribute_uses(code).items():
            if name in parts:
                parts[name] = excerpt(parts[name], uses)
    return parts
