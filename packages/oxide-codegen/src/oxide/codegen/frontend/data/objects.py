"""Python's object model: attributes, and constructing instances of the user's classes."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from enum import Enum, Flag
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from oxide.codegen.frontend import permissions
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.records import names_field
from oxide.codegen.frontend.faults import fail, literal
from oxide.codegen.frontend.flow.join import Join, divert, joined
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.guards import (
    MISSING,
    is_immutable,
    is_ours,
    is_settled,
    is_trusted,
    member_of,
)
from oxide.codegen.frontend.inlining import guard_function
from oxide.codegen.frontend.intrinsics import METHODS, PROPERTIES
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.structure import describe, python_type, visible_type
from oxide.codegen.frontend.suggestions import suggest
from oxide.codegen.frontend.values import (
    Array,
    Fields,
    Mutable,
    Partial,
    Record,
    Scalar,
    Union,
    Value,
    is_constant,
)
from oxide.runtime.abi.signature import (
    Unreadable,
    is_frozen_dataclass,
    is_named_tuple,
    record_fields,
    registries_of,
)

_ALWAYS_INTRINSIC = ("view", "astype", "format", "join", "index", "count")
"""Methods that are intrinsics even on a constant, since their arguments may be run-time values."""


def class_attribute(cx: Context, cls: type, name: str, after: type | None = None) -> Any:
    """What `cls` or a base defines under `name`, or `MISSING`. `after` is as for `super`."""
    if after:
        return _search(cx, cls, cls.__mro__[cls.__mro__.index(after) + 1 :], name)
    if (known := cx.class_attributes.get((id(cls), name))) is None:
        known = cx.class_attributes[id(cls), name] = cls, _search(cx, cls, cls.__mro__, name)
    return known[1]


def _search(cx: Context, cls: type, classes: Sequence[type], name: str) -> Any:
    for base in classes:
        if is_immutable(base):
            found = member_of(base, name)
        else:
            if not (as_note := is_settled(base)):
                cx.guards.attribute(cls, "__mro__")
            found = cx.guards.named(member_of, base, name, as_note)
        if found is not MISSING:
            return unobserved(found)
    return MISSING


def special_method(cx: Context, owner: Any, name: str) -> FunctionType | None:
    """The method that the class of `owner` defines in Python under `name`, if it does.

    For one of NumPy's classes, that is the intrinsic of that name.
    """
    cls = python_type(owner)
    if cls.__module__ == "numpy":
        return METHODS.get((cls, name))  # type: ignore[return-value]
    if cls.__module__ in ("builtins", "enum", "ml_dtypes"):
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
    known += owner.dtype.names or () if isinstance(owner, Array) else ()
    hint = suggest(f"{getattr(owner, '__name__', '')}.{name}", ()) or suggest(name, known)
    raise cx.python_error(AttributeError, f"{what} has no attribute `{name}`", hint)


def find_attribute(cx: Context, owner: Any, name: str) -> Any:
    """The attribute, or `MISSING`."""
    if type(owner) is ModuleType and name != "__class__":
        return _host_attribute(cx, owner, name)
    if names_field(cx, owner, name):
        return cx.call(operator.getitem, owner, name)
    cls = python_type(owner)
    if cls is super:
        after, owner = owner.fields["after"], owner.fields["self"]
        cls = owner if isinstance(owner, type) else python_type(owner)
        if after not in cls.__mro__:
            raise cx.python_error(TypeError, f"{cls.__name__} is not of the class given to `super`")
        return _bound(cx, class_attribute(cx, cls, name, after), owner, cls, name)
    if name == "__class__" and (isinstance(owner, Value) or is_settled(owner)):
        return visible_type(owner)
    if isinstance(owner, ModuleType | type):
        return _host_attribute(cx, owner, name)
    found = class_attribute(cx, cls, name)
    is_builtin = cls.__module__ in ("builtins", "numpy", "ml_dtypes")
    if not is_builtin and (isinstance(found, property) or _descriptor_method(cx, found, "__set__")):
        return _bound(cx, found, owner, cls, name)
    if name in (fields := fields_of(cx, owner)):
        return _field(cx, cls, fields, name)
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
    if registries := registries_of(cls):
        for registry in (_field(cx, cls, fields, each) for each in registries if each in fields):
            if name in (items := cx.read(registry.contents, f"this {cls.__name__}").items):
                return items[name]
        return MISSING
    fallback = special_method(cx, owner, "__getattr__")
    return cx.call(fallback, owner, name) if fallback else MISSING


def _field(cx: Context, cls: type, fields: dict[str, Any], name: str) -> Any:
    if fields[name] is Unreadable:
        raise cx.error(
            f"`.{name}` of this {cls.__name__} is not of a type that can be passed to a kernel",
            "keep a number, an array, a tuple, a list, a dict or a plain object there",
        )
    return fields[name]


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
        # Cache only on an object that the kernel can change. Any other recomputes the same value.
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
    has_state = isinstance(owner, ModuleType | type | FunctionType) or (
        is_ours(type(owner)) and record_fields(owner) is None
    )
    if (may_change := _may_change(cx, owner, name)) or has_state:
        value = cx.guards.attribute(owner, name, as_note=not may_change)
    else:
        value = getattr(owner, name, MISSING)
    return value if value is MISSING else cx.lift(value, name)


def set_attribute(cx: Context, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Union):
        split_union(cx, owner, lambda option: set_attribute(cx, option, name, value))
        return
    cls = python_type(owner)
    found = class_attribute(cx, cls, name)
    if names_field(cx, owner, name):
        cx.call(operator.setitem, owner, name, value)
    elif isinstance(owner, Array) and name in ("real", "imag"):
        cx.call(operator.setitem, cx.attribute(owner, name), ..., value)
    elif isinstance(found, property) and found.fset is not None:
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


_NO_DEFAULT = type(dataclasses.MISSING)  # An unpickled class has its own instances of it.


def is_generated(method: Any) -> bool:
    """Whether `dataclasses` wrote this method, which then has no source."""
    return type(method) is FunctionType and method.__code__.co_qualname.startswith("__create_fn__.")


def construct(cx: Context, cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if issubclass(cls, BaseException):
        return Record(cls, {"args": tuple(args), **kwargs})
    if issubclass(cls, Enum):
        return _member(cx, cls, *_bind(cx, cls, lambda value: None, args, kwargs).values())
    new = getattr(class_attribute(cx, cls, "__new__"), "__func__", None)
    if is_named_tuple(cls) and new and new.__globals__["__name__"].startswith("namedtuple_"):
        given = _bind(cx, cls, partial(new, cls), args, kwargs)
        defaults = _defaults(cx, cls, new)
        names = cls._fields  # type: ignore[attr-defined]
        items = {n: given[n] if n in given else cx.lift(defaults[n], n) for n in names}
        return Record(cls, permissions.restrict_fields(cx, cls, items))
    if new or cls.__new__ is not object.__new__ or inspect.isabstract(cls):
        raise cx.error(
            f"a kernel cannot make a {cls.__name__}: it is abstract, or has its own `__new__`",
            "make it before the launch, or use a dataclass",
        )
    instance = cx.new_mutable(cls, Fields({}))
    initialize(cx, class_attribute(cx, cls, "__init__"), instance, args, kwargs)
    if not is_frozen_dataclass(cls):
        return instance
    fields = fields_of(cx, instance)
    order = [name for name in getattr(cls, "__dataclass_fields__", ()) if name in fields]
    return Record(cls, dict.fromkeys(order) | fields)


def initialize(
    cx: Context, init: Any, instance: Mutable, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Run `init`. One that `dataclasses` generated has no source, so it is emulated here."""
    if not is_generated(init):
        cx.call(init, instance, *args, **kwargs)
        return
    cls = next(
        base for base in instance.cls.__mro__ if unobserved(vars(base).get("__init__")) is init
    )
    defaults = _defaults(cx, cls, init)
    given = _bind(cx, cls, partial(init, None), args, kwargs)
    stored = dataclasses.fields(cls)
    extra = []
    for field in cls.__dataclass_fields__.values():  # type: ignore[attr-defined]
        if field.name in given:
            value = given[field.name]
        elif not isinstance(field.default_factory, _NO_DEFAULT):
            value = cx.call(field.default_factory)
        elif field.name in defaults or not isinstance(field.default, _NO_DEFAULT):
            value = cx.lift(defaults.get(field.name, field.default), field.name)
        else:
            continue
        if field in stored:
            # The `__init__` of a frozen dataclass bypasses its `__setattr__`.
            store = set_field if is_frozen_dataclass(cls) else set_attribute
            value = permissions.restrict_fields(cx, instance.cls, {field.name: value})[field.name]
            store(cx, instance, field.name, value)
        elif field.name in init.__code__.co_varnames:
            extra.append(value)
    if finish := special_method(cx, instance, "__post_init__"):
        cx.call(finish, instance, *extra)


def _defaults(cx: Context, cls: type, method: FunctionType) -> dict[str, Any]:
    """The default arguments of a generated method, by name."""
    if not is_settled(cls):
        guard_function(cx, method)
    parameters = inspect.signature(method).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def _bind(
    cx: Context, cls: type, like: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    try:
        return dict(inspect.signature(like).bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise cx.python_error(TypeError, f"{cls.__name__}(): {error}") from None


def _member(cx: Context, cls: type[Enum], value: Any) -> Any:
    if not isinstance(value, Scalar):
        return cx.call_on_host(cls, value)

    if issubclass(cls, Flag) or cls._missing_.__module__ != "enum":
        raise cx.error(
            f"a kernel can make a {cls.__name__} only from a constant",
            "keep the number, and compare it or its bits with each member's `.value`",
        )

    def search(found: Join) -> None:
        for member in cls:
            if kind_of(member.value):
                divert(cx, compare(cx, "eq", value, member.value), partial(found.jump, member))
        fail(cx, ValueError, f"{{}} is not a valid {literal(cls.__name__)}", [value])

    return joined(cx, search)
