"""The structural key: a digest of a live value that is the same in every process.

It covers what the frontend may read of an object with no guard: a constant's value, a function's
code, the shape of a class, the fields of an immutable record, and which objects are the same one.
What can change, such as a global, an attribute or a list's contents, is left to the readings in
`frontend/guards.py`. So the key of a list is only that it is a list, and which one.
"""

import collections
import dataclasses
import functools
import hashlib
import marshal
import operator
import sys
import typing
from enum import Enum, EnumMeta
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from oxide.codegen.cache import is_own_file
from oxide.codegen.frontend.guards import (
    BASE_CLASS_MODULES,
    MISSING,
    cell_contents,
    is_immutable,
    is_trusted,
    ml_dtypes_name,
    set_order,
)
from oxide.codegen.frontend.intrinsics import HANDLERS
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.source.texts import is_copy
from oxide.runtime.abi import from_torch
from oxide.runtime.abi.signature import ByIdentity, Fixed, dataclass_fields, is_frozen_dataclass
from oxide.runtime.calls.parts import slots_of
from oxide.runtime.host import try_view


class UnstorableError(Exception):
    """Something has no form that is safe to store."""


_ATOMS = frozenset({NoneType, bool, int, str, bytes, type(...)})
_HAVE_IDENTITY = frozenset({FunctionType, CodeType, type, dict, ModuleType})
"""The commonest classes that are not keyed by value."""
_NUMPY_NUMBERS = (np.number, np.bool_)
_VALUES: tuple[Any, ...] = (int, float, complex, str, bytes)
_GUARDED = {object, list, dict, set, collections.deque, collections.OrderedDict, np.ndarray}
_GUARDED |= {SimpleNamespace, MappingProxyType, CellType}
"""The classes written in C of which the frontend reads nothing but through a guard."""

_DESCRIPTOR = ("__objclass__", "__name__")
_PARTS: dict[Any, tuple[str, ...]] = {
    Fixed: ("value",),
    ModuleType: ("__name__",),
    MethodType: ("__func__", "__self__"),
    MethodWrapperType: ("__name__", "__self__"),
    BuiltinFunctionType: ("__module__", "__qualname__", "__self__"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    dataclasses.Field: ("name", "default", "default_factory", "init", "repr", "compare"),
    typing.TypeVar: ("__name__",),
    np.ufunc: ("__name__", "types"),
    type(np.clip): ("__module__", "__name__"),
    **dict.fromkeys((np.finfo, np.iinfo), ("dtype",)),
    **dict.fromkeys((MemberDescriptorType, GetSetDescriptorType), _DESCRIPTOR),
    **dict.fromkeys((MethodDescriptorType, ClassMethodDescriptorType), _DESCRIPTOR),
    WrapperDescriptorType: _DESCRIPTOR,
}
"""The attributes that describe an instance of each of these classes."""
_REDUCED = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_TUPLE_GETTER = type(vars(collections.namedtuple("Pair", "first"))["first"])

_CODE = operator.attrgetter(
    "co_filename", "co_qualname", "co_firstlineno", "co_linetable", "co_code"
)
_OTHERS_CODE = (
    *("co_name", "co_flags", "co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
    *("co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
)
_CLASS_FACTS = ("_fields", "__dataclass_fields__", "__abstractmethods__", "_member_map_")
_MADE_ON_USE = ("__annotations__", "__annotations_cache__", "__slotnames__")


class Keys:
    """Makes the keys of a series of values, and numbers the objects in them as it meets them.

    If two series have equal keys, their objects correspond by number.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = [MISSING, sys.modules, sys.stdout, sys.stderr]
        self.objects += [NoneType, FunctionType, GeneratorType]
        self.numbers = {id(one): number for number, one in enumerate(self.objects)}
        self.has_copies = False
        """Whether a function belongs to no imported module, as one unpickled by value."""
        self._namespaces: set[int] = set()
        """The `id`s of the functions' globals that have been met."""
        self._of_operators: Keys | None = None

    def copy(self) -> "Keys":
        other = Keys()
        other.objects, other.numbers = self.objects.copy(), self.numbers.copy()
        other.has_copies, other._namespaces = self.has_copies, self._namespaces.copy()
        other._of_operators = self._of_operators and self._of_operators.copy()
        return other

    def of(self, value: Any) -> str:
        """Raises `UnstorableError`."""
        try:
            # Version 2 writes equal forms alike, whatever they share. Nothing reads it back.
            written = marshal.dumps(self._form(value), 2)
        except (RecursionError, ValueError) as error:
            raise UnstorableError(error) from None
        return hashlib.blake2b(written, digest_size=16).hexdigest()

    def _form(self, value: Any) -> Any:
        """An atom as itself, a tuple as a tuple, and anything else as a list."""
        cls = type(value)
        if cls in _ATOMS or (cls is float and value == value):
            return value
        if cls is tuple:
            return tuple([item if type(item) in _ATOMS else self._form(item) for item in value])
        if cls not in _HAVE_IDENTITY:
            if cls is range or value is NotImplemented:
                return [repr(value)]
            # No kernel can ask whether two equal ones of these are the same object.
            if issubclass(cls, tuple) and not cls.__dictoffset__:
                self._number(value)
                return [self._form(cls), self._form(tuple.__getitem__(value, slice(None)))]
            if issubclass(cls, _NUMPY_NUMBERS) and is_immutable(cls) and value == value:
                return [self._form(cls), value.dtype.str, value.tobytes()]
        if id(value) in self.numbers:
            return [self.numbers[id(value)]]
        self._number(value)
        if (intrinsic := HANDLERS.get(id(value))) is None:
            return [None, *self._object(value)]
        home = getattr(intrinsic[1], "__globals__", None)
        if home is not None and not is_trusted(home.get("__name__")):
            raise UnstorableError("a handler that is not Oxide's may read anything")
        return [intrinsic[2], *self._object(value)]

    def _number(self, value: Any) -> None:
        self.numbers[id(value)] = len(self.objects)
        self.objects.append(value)

    def _object(self, value: Any) -> tuple[Any, ...]:
        cls = type(value)
        if cls is FunctionType:
            return "function", self._function(value)
        if cls is CodeType:
            return "code", self._code(value)
        if issubclass(cls, type):
            return "class", self._class(value)
        if str(cls.__module__).startswith("numba."):
            from oxide.codegen.frontend.numba_helpers import facts_of

            if (facts := facts_of(value)) is not None:
                return self._form(cls), self._form(facts)
        if cls is ByIdentity:
            inner = value.object
            return "same", self._namespace(inner) if type(inner) is dict else self._form(inner)
        return self._form(cls), self._instance(value)

    def _instance(self, value: Any) -> Any:
        cls: Any = type(value)
        for base in cls.__mro__:
            if base in _PARTS:
                return self._form(tuple(getattr(value, name) for name in _PARTS[base]))
        if any(ml_dtypes_name(base) == "iinfo" for base in cls.__mro__):
            return self._form((value.dtype,))
        if issubclass(cls, np.dtype):
            fields = value.fields and [value.fields[name] for name in value.names]
            layout = (
                value.subdtype,
                value.names,
                fields,
                value.isalignedstruct,
                dict(value.metadata or {}),
            )
            return value.str, self._contents((value.type, *layout))
        if cls in _REDUCED or cls is _TUPLE_GETTER:
            maker, made_from = value.__reduce__()[:2]
            return self._contents((made_from, getattr(maker, "keywords", None), maker))
        if issubclass(cls, PurePath):
            return str(value)
        if (dtype := from_torch(value)) is not value:
            return self._form(dtype)
        if (origin := typing.get_origin(value)) is not None:
            return self._contents((origin, typing.get_args(value)))
        native = next(base for base in cls.__mro__ if is_immutable(base))
        return self._native(value, native), self._contents(_fixed_fields(value, native))

    def _native(self, value: Any, native: Any) -> Any:
        """What the part of an object that is written in C holds."""
        if issubclass(native, np.generic) and native is not np.void:
            return value.dtype.str, native.tobytes(value)
        if native in (float, complex):
            return np.array(native.__getnewargs__(value)).tobytes()
        if native in _VALUES or native is tuple:
            return self._form(native.__getnewargs__(value))
        if native is frozenset:
            return self._form(tuple(sorted(frozenset.__iter__(value), key=set_order)))
        if native in _GUARDED or _is_array(value):
            return None
        raise UnstorableError(f"a {native.__name__} has no key")

    def _contents(self, value: Any) -> Any:
        """The form of a value, with what its lists and dicts hold now."""
        if type(value) in (tuple, list):
            return type(value).__name__, *map(self._contents, value)
        if type(value) is dict:
            return "dict", *map(self._contents, value.items())
        return self._form(value)

    def _function(self, function: FunctionType) -> Any:
        if (inner := unobserved(function)) is not function:
            return "observed", self._form(inner)
        namespace, cells = function.__globals__, function.__closure__ or ()
        facts = function.__module__, function.__name__, function.__qualname__, function.__code__
        form = [self._namespace(namespace), self._form(facts)]
        if (wrapped := vars(function).get("__wrapped__")) is not None or cells:
            form.append(self._form(("wraps", wrapped, cells)))
        has_state = cells or function.__defaults__ is not None or function.__kwdefaults__
        if has_state and is_trusted(namespace.get("__name__")):  # No guard reads these.
            keywords = tuple((function.__kwdefaults__ or {}).items())
            form.append(self._form((function.__defaults__, keywords, *map(cell_contents, cells))))
        return form

    def _namespace(self, namespace: dict[str, Any]) -> Any:
        if id(namespace) in self._namespaces:
            return self.numbers[id(namespace)]
        self.has_copies |= "__package__" in namespace and is_copy(namespace)
        form = self._form((namespace, namespace.get("__name__"), namespace.get("__package__")))
        self._namespaces.add(id(namespace))
        return form

    def _code(self, code: CodeType) -> Any:
        place = _CODE(code)
        if is_own_file(code.co_filename):
            return place
        return place, operator.attrgetter(*_OTHERS_CODE)(code), self._form(code.co_consts)

    def _class(self, cls: type) -> Any:
        name = self._form((cls.__module__, cls.__qualname__, cls.__name__))
        if is_immutable(cls) or (_is_installed(cls) and not isinstance(cls, EnumMeta)):
            return name
        members = vars(cls)
        # Only an operator's method is ever compared with another, unguarded.
        shape = [
            (key, self._operator(one) if _is_operator(key, one) else type(one).__name__)
            for key, one in sorted(members.items(), key=lambda pair: set_order(pair[0]))
            if key not in _MADE_ON_USE
        ]
        stored = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else ()
        facts = is_frozen_dataclass(cls), stored, *map(members.get, _CLASS_FACTS)
        return name, self._form((type(cls), cls.__mro__)), shape, self._contents(facts)

    def _operator(self, method: Any) -> Any:
        """Numbered apart, so that a guard's key is the same if the method has since been replaced
        by a copy. Unpickling a class again does that, perhaps while another thread compiles."""
        keys = self._of_operators = self._of_operators or Keys()
        form = keys._form(method)
        self.has_copies |= keys.has_copies
        return form


def find(module: str, qualname: str) -> Any:
    """What a module that is already imported has under this name, or `None`. Runs no code."""
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = vars(found).get(name) if isinstance(found, ModuleType | type) else None
    return found


def _is_installed(cls: type) -> bool:
    """Whether the class's name identifies it, given the versions of Oxide and its dependencies."""
    module = str(cls.__module__)
    if find(module, cls.__qualname__) is not cls:
        return False
    if module.startswith("oxide."):
        return is_own_file(str(vars(sys.modules[module]).get("__file__")))
    # The frontend knows Numba's classes only by name.
    return is_trusted(module) or module in BASE_CLASS_MODULES or module.startswith("numba.")


def _fixed_fields(value: Any, native: type) -> dict[str, Any] | None:
    """The attributes that the frontend, a handler or a dict's lookup may read with no guard."""
    cls: Any = type(value)
    if issubclass(cls, Enum):
        return {name: vars(value).get(name) for name in ("_name_", "_value_")}
    if is_frozen_dataclass(cls):
        return dataclass_fields(value)
    is_key = cls.__hash__ is not None and cls.__eq__ is not object.__eq__
    is_ours = str(cls.__module__).startswith(("oxide.lang", "oxide.kernels", "oxide.ir"))
    if native is not object or not (is_key or is_ours) or _is_array(value):
        return None
    slots = {name: getattr(value, name, MISSING) for name in slots_of(cls)}
    return slots | getattr(value, "__dict__", {})


def _is_array(value: Any) -> bool:
    try:
        return try_view(value) is not None
    except TypeError:
        return False


def _is_operator(name: object, member: object) -> bool:
    return type(member) is FunctionType and str(name).endswith("__")
