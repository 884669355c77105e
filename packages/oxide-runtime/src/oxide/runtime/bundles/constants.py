"""The values that a bundle holds as data: `Const`s, defaults and the arguments of exceptions.

Each is written as nested tuples, which are equal only if no kernel could tell the values apart.
"""

import dataclasses
from enum import Enum
from typing import Any

import numpy as np

from oxide.runtime.abi.dtypes import from_torch
from oxide.runtime.abi.signature import dataclass_fields, is_named_tuple
from oxide.runtime.bundles.dtypes import read_dtype, read_number_type, write_dtype
from oxide.runtime.bundles.fields import Field
from oxide.runtime.calls.numbers import number_type

_TAGS = (
    *("none", "int", "number", "str", "bytes", "type", "dtype"),
    *("tuple", "frozenset", "object", "member"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class StoredObject:
    """Stands for a dataclass or a named tuple, whose class the loading process may lack."""

    name: str
    fields: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.fields)})"


@dataclasses.dataclass(frozen=True, repr=False)
class StoredMember:
    """Likewise, for a member of an enum."""

    enum: str
    name: str
    value: Any

    def __repr__(self) -> str:
        return f"{self.enum}.{self.name}"


def as_object(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The class's name and the fields of a dataclass or a named tuple."""
    cls: Any = type(value)
    if cls is StoredObject:
        return value.name, dict(value.fields)
    if is_named_tuple(cls):
        return cls.__name__, dict(zip(cls._fields, value, strict=True))
    return (cls.__name__, dataclass_fields(value)) if dataclasses.is_dataclass(cls) else None


def write_constant(value: Any, *, objects: bool = True) -> tuple[Any, ...]:
    """Raises `TypeError` for a value that is not data, and without `objects` for a user's class."""
    value = from_torch(value)
    cls = type(value)
    if value is None:
        return ("none",)
    if cls in (int, str):
        return cls.__name__, value
    if cls is bytes:
        return "bytes", value.hex()
    if number := number_type(cls):
        return "number", number.name, np.array(value).tobytes().hex()
    if cls is type and (number := number_type(value)):
        return "type", number.name
    if isinstance(value, np.dtype):
        return "dtype", write_dtype(value)
    if cls in (tuple, frozenset):
        items = [write_constant(item, objects=objects) for item in value]
        return cls.__name__, tuple(items if cls is tuple else sorted(items, key=repr))
    if objects and isinstance(value, Enum | StoredMember):
        enum = value.enum if isinstance(value, StoredMember) else cls.__name__
        return "member", enum, str(value.name), write_constant(value.value)
    if objects and cls.__hash__ is not None and (found := as_object(value)):
        return "object", found[0], tuple((n, write_constant(v)) for n, v in found[1].items())
    what = f"the class {value.__name__}" if isinstance(value, type) else f"a {cls.__name__}"
    raise TypeError(f"a bundle cannot hold {what}")


def read_constant(field: Field) -> Any:
    tag = field.items(1)[0].choice(_TAGS)
    if tag == "none":
        return None
    if tag == "number":
        _, name, digits = field.row(3)
        number, data = read_number_type(name), _read_bytes(digits)
        digits.require(len(data) == number.dtype.itemsize, f"must hold one {number}")
        return number.cls(np.frombuffer(data, number.dtype)[0])
    if tag == "member":
        _, enum, name, value = field.row(4)
        return StoredMember(enum.text(), name.text(), read_constant(value))
    if tag == "object":
        _, name, fields = field.row(3)
        rows = (item.row(2) for item in fields.items())
        return StoredObject(name.text(), tuple((n.text(), read_constant(v)) for n, v in rows))
    _, content = field.row(2)
    match tag:
        case "int":
            content.require(type(content.value) is int, "must be an integer")
            return content.value
        case "str":
            return content.text()
        case "bytes":
            return _read_bytes(content)
        case "type":
            return read_number_type(content).cls
        case "dtype":
            return read_dtype(content)
    return (tuple if tag == "tuple" else frozenset)(map(read_constant, content.items()))


def _read_bytes(field: Field) -> bytes:
    try:
        return bytes.fromhex(field.text())
    except ValueError:
        raise field.error("must be hexadecimal") from None
