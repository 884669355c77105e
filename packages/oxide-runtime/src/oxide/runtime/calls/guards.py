"""Argument guards: tests, as data, that a later call has the same signature as an earlier one.

They follow the objects that the caller passed, so the fast path can run them without building a
signature. They say nothing of array layouts, which a plan guards separately.
"""

import inspect
import keyword
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import numpy as np

from oxide.runtime.abi import ListSpec
from oxide.runtime.abi.signature import (
    TIME_CLASSES,
    ByIdentity,
    Compound,
    Fixed,
    Node,
    Unreadable,
    constant_key,
)
from oxide.runtime.calls.parts import Excerpt, excerpt, slots_of
from oxide.runtime.calls.reader import CallReader


class Guard(NamedTuple):
    """A test of one value, and of the values inside it.

    | Kind | Passes if the value |
    |---|---|
    | `leaf` | passes `parts` itself. It becomes the plan's leaf number `expected` |
    | `identity` | is `expected` |
    | `equal` | equals `expected` |
    | `key` | has the `constant_key` `expected` |
    | `items` | is a sequence whose items pass `parts` |
    | `dict` | is a dict whose keys, and then whose values, pass `parts` |
    | `fields` | has `record_fields` that pass its one part, as a dict |
    | `attributes` | has the attributes that `expected` names, and they pass `parts` |
    """

    kind: Literal["leaf", "identity", "equal", "key", "items", "dict", "fields", "attributes"]
    cls: type | None = None
    """The exact class that the value must have, if that needs a test."""
    expected: Any = None
    parts: tuple["Guard", ...] = ()


FIRST_MEMBER = 1 << 20
"""The members of a call's tables are numbered from here, apart from its other leaves."""

_ANYTHING = Guard("attributes", expected=())


class ArgumentGuards(NamedTuple):
    args: Guard
    kwargs: Guard
    leaves: Sequence[Any]
    """This call's arrays and numbers, as the caller passed them."""
    defaults: Sequence[tuple[Any, Guard]] = ()
    """Each default value that the call used, with its guard, since it may be mutable."""
    conditions: Sequence[Callable[[], bool]] = ()
    """Each must also give `True`."""
    members: Sequence[Any] = ()
    """The arrays of the lists that are passed as tables, as the caller passed them."""


def guard_call(
    reader: CallReader,
    parameters: inspect.Signature,
    nodes: Iterable[Node],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    pinned: Container[int] = (),
) -> ArgumentGuards | None:
    """The guards of a call that `reader` has described, or `None` if no guard can express it.

    `nodes` has the node of each parameter, and `pinned` the positions of the leaves that are
    numbers and must keep their values.
    """
    builder, defaults = _GuardBuilder(reader, pinned), []
    guards: dict[int | str, Guard] = {}
    given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    # Binding each argument's position or keyword in its place shows which parameter takes it.
    places = parameters.bind(*range(len(args)), **{name: name for name in kwargs}).arguments
    try:
        for (name, parameter), node in zip(parameters.parameters.items(), nodes, strict=False):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                assert isinstance(node, Compound)
                for place, part in zip(places.get(name, ()), node.parts, strict=True):
                    guards[place] = builder.guard(given[place], part)
            elif name in places:
                value = excerpt(given[places[name]], reader.uses.get(name))
                guards[places[name]] = builder.guard(value, node)
            else:
                defaults.append((parameter.default, builder.guard(parameter.default, node)))
    except _UnguardableError:
        return None
    positional = Guard("items", parts=tuple(guards[at] for at in range(len(args))))
    named = _dict_guard(None, kwargs, [guards[name] for name in kwargs])
    return ArgumentGuards(positional, named, builder.leaves, defaults, members=builder.members)


class _UnguardableError(Exception):
    pass


class _GuardBuilder:
    """Visits values in the order of `CallReader.split`, and so numbers the leaves alike."""

    def __init__(self, reader: CallReader, pinned: Container[int]) -> None:
        self._reader, self._pinned = reader, pinned
        self.leaves: list[Any] = []
        self.members: list[Any] = []

    def guard(self, value: Any, node: Node) -> Guard:
        if isinstance(node, Fixed):
            return _ANYTHING if value is Unreadable else _constant_guard(value)
        if isinstance(node, Compound):
            return self._compound(value, node)
        if isinstance(node, ListSpec):
            numbered = enumerate(value, FIRST_MEMBER + len(self.members))
            parts = tuple(Guard("leaf", type(member), number) for number, member in numbered)
            self.leaves += None, None, len(value)
            self.members += value
            return Guard("items", node.cls, parts=parts)
        position = len(self.leaves)
        self.leaves.append(value)
        same_value = (_constant_guard(value),) if position in self._pinned else ()
        return Guard("leaf", type(value), position, same_value)

    def _compound(self, value: Any, node: Compound) -> Guard:
        found = self._reader.take_apart(value) if self._reader.unwrap(value) is value else None
        if found is None or len(found[2]) != len(node.parts):
            raise _UnguardableError
        cls, parts = type(value), [*map(self.guard, found[2].values(), node.parts)]
        if cls is FunctionType:
            return _function_guard(value, parts)
        if cls is MethodType:
            return _attribute_guard(cls, __func__=parts[0], __self__=parts[1])
        if cls is partial:
            end = 1 + len(value.args)
            args = Guard("items", parts=tuple(parts[1:end]))
            keywords = _dict_guard(None, value.keywords, parts[end:])
            return _attribute_guard(cls, func=parts[0], args=args, keywords=keywords)
        if cls is dict:
            return _dict_guard(cls, value, parts)
        if cls is list or isinstance(value, tuple):
            return Guard("items", cls, parts=tuple(parts))
        if cls in TIME_CLASSES:
            return Guard("fields", cls, parts=(_dict_guard(None, found[2], parts),))
        fields = dict(zip(found[2], parts, strict=True))
        return _object_guard(value.whole if cls is Excerpt else value, fields)


def _constant_guard(value: Any) -> Guard:
    cls = type(value)
    if isinstance(value, np.ndarray):  # Under `torch.compile`, it stands for the scalar inside.
        raise _UnguardableError
    if cls is tuple:
        return Guard("items", cls, parts=tuple(map(_constant_guard, value)))
    # `==` cannot tell 0.0 from -0.0, and never matches a NaN.
    is_exact = cls in (int, bool, str, bytes) or (cls is float and abs(value) > 0)
    if is_exact or isinstance(value, np.dtype):
        return Guard("equal", cls, value)
    key = constant_key(value)
    return Guard("identity", None, value) if type(key) is ByIdentity else Guard("key", cls, key)


def _dict_guard(cls: type | None, keys: Iterable[Any], values: Sequence[Guard]) -> Guard:
    return Guard("dict", cls, parts=(*map(_constant_guard, keys), *values))


def _attribute_guard(cls: type, /, **attributes: Guard) -> Guard:
    # The names go into generated source.
    if not all(n.isascii() and n.isidentifier() and not keyword.iskeyword(n) for n in attributes):
        raise _UnguardableError
    return Guard("attributes", cls, tuple(attributes), tuple(attributes.values()))


def _function_guard(function: FunctionType, parts: list[Guard]) -> Guard:
    """`parts` are the captured variables, then the positional and the keyword-only defaults."""
    defaults, keywords = function.__defaults__, function.__kwdefaults__
    captured = len(function.__closure__ or ())
    end = captured + len(defaults or ())
    if len(parts) != end + len(keywords or ()):  # A captured variable has no value yet.
        raise _UnguardableError
    absent = Guard("identity")
    attributes = {
        "__code__": Guard("identity", None, function.__code__),
        "__globals__": Guard("identity", None, function.__globals__),
        "__defaults__": Guard("items", tuple, parts=tuple(parts[captured:end])),
        "__kwdefaults__": _dict_guard(dict, keywords or (), parts[end:]),
    }
    attributes |= {name: absent for name in attributes if getattr(function, name) is None}
    if captured:
        cells = (_attribute_guard(CellType, cell_contents=part) for part in parts[:captured])
        attributes["__closure__"] = Guard("items", parts=tuple(cells))
    return _attribute_guard(FunctionType, **attributes)


def _object_guard(value: Any, fields: dict[str, Guard]) -> Guard:
    """An attribute that `fields` lacks may be anything. A new one could hide one of the class."""
    if not all(hasattr(value, name) for name in slots_of(type(value))):
        raise _UnguardableError  # A later call could have set that slot.
    if (own := getattr(value, "__dict__", None)) is not None:
        fields["__dict__"] = _dict_guard(None, own, [fields.pop(name, _ANYTHING) for name in own])
    return _attribute_guard(type(value), **fields)
