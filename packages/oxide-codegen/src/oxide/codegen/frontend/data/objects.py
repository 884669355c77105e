"""Constructs instances of the user's classes: dataclasses, named tuples, enums and plain
classes."""

import dataclasses
import inspect
from collections.abc import Sequence
from enum import Enum, Flag
from functools import partial
from types import FunctionType
from typing import Any

from oxide.codegen.frontend import permissions
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.attributes import (
    class_attribute,
    fields_of,
    set_attribute,
    set_field,
    special_method,
)
from oxide.codegen.frontend.faults import fail, literal
from oxide.codegen.frontend.flow.join import Join, divert, joined
from oxide.codegen.frontend.guards import is_settled
from oxide.codegen.frontend.inlining import guard_function
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.values import Fields, Mutable, Record, Scalar
from oxide.runtime.abi.signature import is_frozen_dataclass, is_named_tuple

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
    """Run `init`. One that `dataclasses` generated has no source, so its effect is reproduced
    here."""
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
