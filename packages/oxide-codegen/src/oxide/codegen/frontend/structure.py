"""The generic structure of values: taking any value apart into children, and rebuilding it.

Joins, loops and constant keys use this to treat tuples, records, arrays and closures alike, much as
JAX's pytrees do.
"""

from collections.abc import Hashable, Sequence
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np

from oxide.codegen.frontend.kinds import COMPLEX_TYPES, kind_of, number_kind
from oxide.codegen.frontend.values import (
    UNBOUND,
    Array,
    Closure,
    Fields,
    Generator,
    Mutable,
    Partial,
    Record,
    Scalar,
    Text,
    Union,
    Value,
)
from oxide.runtime.abi import signature
from oxide.runtime.abi.signature import TIME_CLASSES, ByIdentity, record_fields

Parts = tuple[tuple[Any, ...], Sequence[Any]]
"""A key that describes a value's structure, and its children."""


def is_complex(value: Any) -> bool:
    """Whether `value` is complex. A run-time one is a `Record` of two floats of its precision."""
    return (
        value.cls is complex if isinstance(value, Record) else type(value) in COMPLEX_TYPES.values()
    )


def is_time(value: Any) -> bool:
    """Whether `value` is a `datetime64` or a `timedelta64`, or is a union that has one."""
    if isinstance(value, Union):
        return any(map(is_time, value.options))
    return (value.cls if isinstance(value, Record) else type(value)) in TIME_CLASSES


def as_record(value: Any) -> Record | None:
    """`value` as a `Record`, if it is one or is a constant of an immutable class."""
    if type(value) is Record:
        return value
    found = record_fields(value)
    return found and Record(*found)


def take_apart(value: Any) -> Parts | None:
    """The inverse of `put_together`; `None` for a value with no children."""
    match value:
        case Array():
            parts = (value.pointer, value.shape, value.strides, value.provenance)
            return (Array, value.dtype, len(value.shape), value.align, value.pointer.type), parts
        case Mutable():
            return (Mutable, value.cls), (value.contents,)
        case Fields():
            return (Fields, *value.items), list(value.items.values())
        case Closure():
            names = tuple(value.cells), tuple(value.defaults)
            key = (Closure, value.definition, ByIdentity(value.namespace), *names)
            return key, (*value.cells.values(), *value.defaults.values())
        case Partial():
            return (Partial, id(code_of(value))), (value.function, value.args, Fields(value.kwargs))
        case Generator():
            parts = (value.function, Fields(value.arguments), value.state)  # type: ignore[assignment]
            return (Generator, value.function.definition), parts
        case Text():
            return (Text, value.template, *map(_field_kind, value.values)), value.values
    if type(value) is tuple:
        return (tuple, len(value)), value
    record = as_record(value)
    if record is None:
        return None
    return (Record, record.cls, *record.fields), list(record.fields.values())


def _field_kind(value: Any) -> object:
    """Fields of a `Text` can be merged if both are real, both complex, or both an array's text."""
    return is_complex(value) or (value.cls if isinstance(value, Record) else False)


def put_together(key: tuple[Any, ...], parts: Sequence[Any]) -> Any:
    form, *facts = key
    if form is Array:
        return Array(parts[0], facts[0], parts[1], parts[2], parts[3], facts[2])
    if form is Mutable:
        return Mutable(facts[0], parts[0])
    if form is Fields:
        return Fields(dict(zip(facts, parts, strict=True)))
    if form is Closure:
        definition, namespace, cells, defaults = facts
        captured = dict(zip(cells, parts, strict=False))
        given = dict(zip(defaults, parts[len(cells) :], strict=True))
        return Closure(definition, namespace.object, captured, given)
    if form is Partial:
        return Partial(parts[0], parts[1], parts[2].items)
    if form is Generator:
        return Generator(parts[0], parts[1].items, parts[2])
    if form is Text:
        return Text(facts[0], tuple(parts))
    if form is Record:
        return Record(facts[0], dict(zip(facts[1:], parts, strict=True)))
    return tuple(parts)


def code_of(function: Any) -> Any:
    """The code that a callable runs, without the values that it has captured."""
    while isinstance(function, Partial):
        function = function.function
    return function.definition if isinstance(function, Closure) else function


def constant_key(value: Any) -> Hashable:
    """A key that two constants share only if they are interchangeable in any kernel."""
    return signature.constant_key(value, _constant_parts)


def _constant_parts(value: Any) -> Parts | None:
    return None if isinstance(value, Value) else take_apart(value)


def same(a: Any, b: Any) -> bool:
    """Whether two values are known, at compile time, to be identical."""
    if a is b:
        return True
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return a.value is b.value and (a.weak, a.owned) == (b.weak, b.owned) and a.cases is b.cases
    if isinstance(a, Union) and isinstance(b, Union):
        return same(a.tag, b.tag) and same(a.options, b.options)
    left, right = take_apart(a), take_apart(b)
    if left is not None and right is not None:
        return left[0] == right[0] and all(map(same, left[1], right[1]))
    return constant_key(a) == constant_key(b)


def python_type(value: Any) -> type:
    """What `type(value)` would be in Python. A `Union` must be split first."""
    if isinstance(value, Record) and value.cls is complex:
        return COMPLEX_TYPES[number_kind(value.fields["real"])]
    if isinstance(value, Record | Mutable):
        return value.cls
    if isinstance(value, Scalar):
        kind = kind_of(value)
        return kind.python_type if kind else object
    return _STAND_INS.get(type(value), type(value))


def visible_type(value: Any) -> type:
    """As `python_type`, but the user's own class where one of the compiler's stands for it."""
    cls = python_type(value)
    return vars(cls).get("_stands_for", cls) if type(value) is Record else cls


_STAND_INS: dict[type, type] = {
    Array: np.ndarray,
    Text: str,
    Closure: FunctionType,
    Partial: FunctionType,
    Generator: GeneratorType,
}


def describe(value: Any) -> str:
    """A value's type, for a message."""
    if value is None or value is UNBOUND:
        return "None" if value is None else "nothing"
    if isinstance(value, Union):
        return " or ".join(map(describe, value.options))
    if isinstance(value, Array):
        return f"a {len(value.shape)}-d array of {value.dtype}"
    if type(value) is tuple:
        return f"a tuple of {len(value)}"
    return str(kind_of(value) or visible_type(value).__name__)
