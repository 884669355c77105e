"""Attribute access, with Python's look-up order: descriptors, instance fields, then the class."""

import functools
from types import FunctionType, ModuleType
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.guards import MISSING, is_ours, is_settled, is_trusted
from oxide.codegen.frontend.intrinsics import METHODS, PROPERTIES
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.suggestions import suggest
from oxide.codegen.frontend.values import (
    Array,
    Fields,
    Mutable,
    Partial,
    Record,
    Union,
    Value,
    is_constant,
)
from oxide.runtime.abi.signature import is_frozen_dataclass

_ALWAYS_INTRINSIC = ("view", "astype", "format", "join", "index", "count")
"""Methods that are intrinsics even on a constant, since their arguments may be run-time values."""


def class_attribute(cx: Context, cls: type, name: str, after: type | None = None) -> Any:
    """What `cls` or a base defines under `name`, or `MISSING`. `after` is as for `super`."""
    classes = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    for base in classes:
        members = vars(base)
        if not is_settled(base):
            cx.guards.attribute(cls, "__mro__")
            cx.guards.read(base, name, functools.partial(members.get, name, MISSING))
        if name in members:
            return unobserved(members[name])
    return MISSING


def special_method(cx: Context, owner: Any, name: str) -> FunctionType | None:
    """The method that the class of `owner` defines in Python under `name`, if it does."""
    cls = python_type(owner)
    if cls.__module__ in ("builtins", "numpy", "enum", "ml_dtypes"):
        return None
    found = class_attribute(cx, cls, name)
    is_own = type(found) is FunctionType and found.__module__ != "enum"
    return found if is_own else None


def fields_of(cx: Context, owner: Any) -> dict[str, Any]:
    """The instance attributes of a `Record` or a `Mutable` object; empty for anything else."""
    if isinstance(owner, Record):
        return owner.fields
    if isinstance(owner, Mutable) and owner.cls not in (list, dict):
        return cx.read(owner.contents, f"this {owner.cls.__name__}").items  # type: ignore[no-any-return]
    return {}


def get_attribute(cx: Context, owner: Any, name: str) -> Any:
    if isinstance(owner, Union):
        return split_union(cx, owner, lambda option: get_attribute(cx, option, name))
    value = find_attribute(cx, owner, name)
    if value is not MISSING:
        return value
    is_namespace = isinstance(owner, ModuleType | type)
    what = f"`{owner.__name__}`" if is_namespace else describe(owner)
    known = [*dir(python_type(owner) if isinstance(owner, Value) else owner), *fields_of(cx, owner)]
    if name in known:
        raise cx.error(f"`.{name}` of {what} is not available in a kernel", suggest(name, ()))
    hint = suggest(f"{getattr(owner, '__name__', '')}.{name}", ()) or suggest(name, known)
    if isinstance(owner, Array) and name in (owner.dtype.names or ()):
        hint = f"a field is read as `[{name!r}]`"
    raise cx.python_error(AttributeError, f"{what} has no attribute `{name}`", hint)


def find_attribute(cx: Context, owner: Any, name: str) -> Any:
    """The attribute, or `MISSING`."""
    cls = python_type(owner)
    if cls is super:
        after, owner = owner.fields["after"], owner.fields["self"]
        cls = owner if isinstance(owner, type) else python_type(owner)
        if after not in cls.__mro__:
            raise cx.python_error(TypeError, f"{cls.__name__} is not of the class given to `super`")
        return _bound(cx, class_attribute(cx, cls, name, after), owner, cls, name)
    if name == "__class__" and (isinstance(owner, Value) or is_settled(owner)):
        return cls
    if isinstance(owner, ModuleType | type):
        return _host_attribute(cx, owner, name)
    found = class_attribute(cx, cls, name)
    is_builtin = cls.__module__ in ("builtins", "numpy", "ml_dtypes")
    if not is_builtin and (isinstance(found, property) or _descriptor_method(cx, found, "__set__")):
        return _bound(cx, found, owner, cls, name)
    if name in fields_of(cx, owner):
        return fields_of(cx, owner)[name]
    if not is_constant(owner) or isinstance(owner, list | dict) or name in _ALWAYS_INTRINSIC:
        for base in cls.__mro__:
            if (base, name) in PROPERTIES:
                return PROPERTIES[base, name](cx, owner)
            if (base, name) in METHODS:
                return Partial(METHODS[base, name], (owner,), {})
    if not isinstance(owner, Value) and not (type(owner) is tuple and not is_constant(owner)):
        return _host_attribute(cx, owner, name)
    if found is not MISSING and not is_builtin:
        return _bound(cx, found, owner, cls, name)
    fallback = special_method(cx, owner, "__getattr__")
    return cx.call(fallback, owner, name) if fallback else MISSING


def _descriptor_method(cx: Context, found: Any, name: str) -> FunctionType | None:
    """A method of the descriptor protocol, if `found` is a descriptor written in Python."""
    return None if found is MISSING else special_method(cx, found, name)


def _bound(cx: Context, found: Any, owner: Any, cls: type, name: str) -> Any:
    """Bind the class attribute `found` to `owner`, as the descriptor protocol does."""
    if isinstance(found, property):
        if type(found).__get__ is not property.__get__ and (
            get := _descriptor_method(cx, found, "__get__")
        ):
            return cx.call(get, found, owner, cls)
        return cx.call(found.fget, owner)
    if isinstance(found, functools.cached_property):
        value = cx.call(found.func, owner)
        # Cache only on an object that the kernel can change. For any other, recomputing gives the
        # same.
        if isinstance(owner, Mutable) and owner.contents not in cx.copies:
            set_field(cx, owner, name, value)
        return value
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, classmethod):
        return Partial(found.__func__, (cls,), {})
    if not is_trusted(type(found).__module__) and (get := _descriptor_method(cx, found, "__get__")):
        return cx.call(get, found, owner, cls)
    if callable(found) and hasattr(type(found), "__get__"):
        return Partial(found, (owner,), {})
    if hasattr(type(found), "__get__"):
        return MISSING
    return found if found is MISSING else cx.lift(found, name)


def _may_change(cx: Context, owner: Any, name: str) -> bool:
    cls = type(owner)
    if isinstance(owner, ModuleType):
        # A user may monkeypatch a library's module, but library code need not notice.
        reader = cx.frame.function.namespace.get("__name__")
        return not (is_trusted(owner.__name__) and is_trusted(reader))
    if is_ours(cls):
        is_field = name in getattr(owner, "__dict__", ()) or name in getattr(cls, "__slots__", ())
        return is_field and not is_frozen_dataclass(cls) and not cx.guards.is_trusting(owner)
    return not is_settled(owner)


def _host_attribute(cx: Context, owner: Any, name: str) -> Any:
    may_change = _may_change(cx, owner, name)
    value = cx.guards.attribute(owner, name) if may_change else getattr(owner, name, MISSING)
    return value if value is MISSING else cx.lift(value, name)


def set_attribute(cx: Context, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Union):
        split_union(cx, owner, lambda option: set_attribute(cx, option, name, value))
        return
    cls = python_type(owner)
    found = class_attribute(cx, cls, name)
    if isinstance(found, property) and found.fset is not None:
        cx.call(found.fset, owner, value)
    elif isinstance(found, property) or is_frozen_dataclass(cls):
        hint = "make a changed copy with `dataclasses.replace`" * is_frozen_dataclass(cls)
        raise cx.python_error(
            AttributeError, f"`.{name}` of {cls.__name__} cannot be assigned", hint
        )
    elif method := special_method(cx, owner, "__setattr__"):
        cx.call(method, owner, name, value)
    elif method := _descriptor_method(cx, found, "__set__"):
        cx.call(method, found, owner, value)
    else:
        set_field(cx, owner, name, value)


def set_field(cx: Context, owner: Any, name: str, value: Any) -> None:
    """What `object.__setattr__` does."""
    if not isinstance(owner, Value | tuple) and owner is not None:
        raise cx.error(
            f"a kernel cannot assign `.{name}` of an object that lives on the host",
            "write results to an array argument",
        )
    if (
        not isinstance(owner, Mutable)
        or not (owner.cls.__dictoffset__ or hasattr(owner.cls, name))
        or owner.cls in (list, dict)
    ):
        raise cx.python_error(AttributeError, f"`.{name}` of {describe(owner)} cannot be assigned")
    cx.mutate(owner.contents, Fields(fields_of(cx, owner) | {name: value}))
