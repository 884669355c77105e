"""Introspection builtins (`type`, `getattr`, ...), `operator`, `functools` and `dataclasses`."""

import dataclasses
import functools
import operator
import typing
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import objects, operators, text
from oxide.codegen.frontend.flow.unions import split_types, split_union
from oxide.codegen.frontend.guards import MISSING
from oxide.codegen.frontend.intrinsics import handles, substitute
from oxide.codegen.frontend.numbers.arithmetic import SYMBOLS
from oxide.codegen.frontend.numbers.comparison import negate
from oxide.codegen.frontend.structure import describe, python_type, visible_type
from oxide.codegen.frontend.syntax import expressions
from oxide.codegen.frontend.values import Closure, Partial, Record, Value

_UNARY = ("neg", "pos", "invert", "abs")
_PLAIN_METACLASSES = ("type", "ABCMeta", "_ProtocolMeta")
"""The metaclasses for which `isinstance` depends only on the object's class."""

for _name in SYMBOLS:
    _function = getattr(operator, f"__{_name}__")
    if _name in _UNARY:
        handles(_function)(lambda cx, a, /, *, name=_name: operators.unary(cx, name, a))
        continue
    handles(_function)(lambda cx, a, b, /, *, name=_name: operators.binary(cx, name, a, b))
    if _in_place := getattr(operator, f"i{_name}", None):
        handles(_in_place)(
            lambda cx, a, b, /, *, name=_name: operators.binary(cx, name, a, b, in_place=True)
        )

handles(abs)(lambda cx, value, /: operators.unary(cx, "abs", value))
handles(bool, operator.truth)(lambda cx, value=False, /: cx.truth(value))
handles(operator.not_)(lambda cx, value, /: negate(cx, cx.truth(value)))
handles(operator.is_)(operators.identical)
handles(operator.is_not)(lambda cx, a, b, /: negate(cx, operators.identical(cx, a, b)))
handles(operator.contains)(operators.contains)
handles(operator.getitem)(operators.get_item)
handles(operator.setitem)(operators.set_item)
handles(operator.call)(lambda cx, function, /, *args, **kwargs: cx.call(function, *args, **kwargs))
handles(functools.partial)(lambda cx, function, /, *args, **kwargs: Partial(function, args, kwargs))
handles(functools.update_wrapper)(lambda cx, wrapper, wrapped, **copied: wrapper)
handles(typing.cast)(lambda cx, annotation, value, /: value)
handles(str)(lambda cx, value="", /: text.formatted(cx, value, "s"))
handles(repr)(lambda cx, value, /: text.formatted(cx, value, "r"))
handles(format)(lambda cx, value, spec="", /: text.formatted(cx, value, "", spec))
handles(object.__init__)(lambda cx, instance, /: None)
handles(object.__setattr__)(objects.set_field)


def _getter(get: Any, *keys: Any) -> Any:
    return lambda owner: (
        get(owner, keys[0]) if len(keys) == 1 else tuple(get(owner, key) for key in keys)
    )


def _dotted(owner: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), owner)


def _method_caller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return lambda owner: getattr(owner, name)(*args, **kwargs)


_GETTERS: dict[Any, Any] = {
    operator.itemgetter: functools.partial(_getter, operator.getitem),
    operator.attrgetter: functools.partial(_getter, _dotted),
    operator.methodcaller: _method_caller,
}
for _cls, _maker in _GETTERS.items():
    substitute(_cls, _maker)


@handles(type)
def _type(cx: Context, value: Any, /) -> Any:
    return split_union(cx, value, functools.partial(split_types, cx, visible_type))


@handles(isinstance)
def _isinstance(cx: Context, value: Any, classes: Any, /) -> Any:
    def test(option: Any) -> Any:
        if not isinstance(option, Value | tuple | list | dict | set):
            return cx.call_on_host(isinstance, option, classes)
        for cls in _classes_in(classes):
            if type(cls).__instancecheck__.__qualname__.partition(".")[0] not in _PLAIN_METACLASSES:
                raise cx.error(
                    f"{cls.__name__} has an `__instancecheck__`, which works only on constants",
                    "test `type(x)`, or the value itself",
                )
        return cx.call_on_host(issubclass, python_type(option), classes)

    return split_union(cx, value, functools.partial(split_types, cx, test))


def _classes_in(classes: Any) -> list[type]:
    if members := classes if isinstance(classes, tuple) else typing.get_args(classes):
        return [cls for one in members for cls in _classes_in(one)]
    return [classes] if isinstance(classes, type) else []


@handles(callable)
def _callable(cx: Context, value: Any, /) -> Any:
    def test(option: Any) -> bool:
        if isinstance(option, Closure | Partial):
            return True
        return objects.class_attribute(cx, python_type(option), "__call__") is not MISSING

    return split_union(cx, value, test)


def _attribute_name(cx: Context, name: Any) -> str:
    if not isinstance(name, str):
        raise cx.error(f"an attribute's name must be a constant string, not {describe(name)}")
    return name


@handles(getattr)
def _getattr(cx: Context, owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    def find(option: Any) -> Any:
        found = objects.find_attribute(cx, option, _attribute_name(cx, name))
        return default if found is MISSING else found

    return (
        cx.attribute(owner, _attribute_name(cx, name))
        if default is MISSING
        else split_union(cx, owner, find)
    )


@handles(hasattr)
def _hasattr(cx: Context, owner: Any, name: Any, /) -> Any:
    name = _attribute_name(cx, name)
    return split_union(
        cx, owner, lambda option: objects.find_attribute(cx, option, name) is not MISSING
    )


@handles(setattr)
def _setattr(cx: Context, owner: Any, name: Any, value: Any, /) -> None:
    objects.set_attribute(cx, owner, _attribute_name(cx, name), value)


@handles(super)
def _super(cx: Context, after: Any = None, instance: Any = None, /) -> Record:
    if after is None:
        parameters = cx.frame.function.definition.positional
        if not parameters or expressions.place_of(cx, "__class__") is None:
            raise cx.error("`super()` needs arguments outside a method")
        after, instance = (
            expressions.load_variable(cx, "__class__"),
            expressions.load_variable(cx, parameters[0]),
        )
    return Record(super, {"after": after, "self": instance})


@handles(dataclasses.replace)
def _replace(cx: Context, instance: Any, /, **changes: Any) -> Any:
    def copy(option: Any) -> Any:
        cls = python_type(option)
        if not dataclasses.is_dataclass(cls):
            raise cx.python_error(TypeError, f"`replace` needs a dataclass, not {describe(option)}")
        kept = {f.name: cx.attribute(option, f.name) for f in dataclasses.fields(cls) if f.init}
        return cx.call(cls, **kept | changes)

    return split_union(cx, instance, copy)
