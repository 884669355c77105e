"""Values in a manifest: validated access to untrusted JSON, and the forms of dtypes and constants.

A constant is a `Const` argument, a default, or an argument of an exception. It is written as nested
tuples, which are equal only if no kernel could tell the values apart.
"""

import dataclasses
import importlib
import re
from collections.abc import Callable, Collection
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from oxide.runtime.abi.dtypes import dtype_named, from_torch
from oxide.runtime.abi.signature import dataclass_fields, is_named_tuple
from oxide.runtime.calls.numbers import NumberType, number_named, number_type
from oxide.runtime.errors import BundleError

T = TypeVar("T")

_TIME_NAME = re.compile(r"(datetime|timedelta)64(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?")
_PACKED = "int4"
"""A dtype that no array has, but that a constant may name."""
_MAX_DEPTH = 100
_MAX_COUNT = 2**31 - 1


class Field:
    """A value in the manifest. Each accessor raises `BundleError` if it has another type."""

    __slots__ = ("_depth", "_key", "_parent", "value")

    def __init__(
        self, value: Any, parent: "Field | None" = None, key: str | int = "manifest"
    ) -> None:
        self.value, self._parent, self._key = value, parent, key
        self._depth: int = 0 if parent is None else parent._depth + 1
        if self._depth > _MAX_DEPTH:
            raise self.error("is nested too deeply")

    def error(self, problem: str) -> BundleError:
        """An error that says where in the manifest this is."""
        path, field = "", self
        while field._parent is not None:
            path = (f".{field._key}" if isinstance(field._key, str) else f"[{field._key}]") + path
            field = field._parent
        return BundleError(f"{field._key}{path} {problem}")

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.error(problem)

    def __getitem__(self, key: str) -> "Field":
        if type(self.value) is not dict or key not in self.value:
            raise self.error(f"must be an object with {key!r}")
        return Field(self.value[key], self, key)

    def get(self, key: str, default: Any) -> "Field":
        """For a key that version 1 of the format lacks."""
        is_absent = type(self.value) is dict and key not in self.value
        return Field(default, self, key) if is_absent else self[key]

    def items(self, least: int = 0, most: int = _MAX_COUNT) -> list["Field"]:
        self.require(type(self.value) in (list, tuple), "must be a list")
        if not least <= len(self.value) <= most:
            raise self.error(f"has {len(self.value)} items; the limit is {least} to {most}")
        return [Field(item, self, at) for at, item in enumerate(self.value)]

    def row(self, length: int) -> list["Field"]:
        return self.items(length, length)

    def integer(self, least: int = 0, most: int = _MAX_COUNT) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.error(f"must be an integer from {least} to {most}")
        return self.value

    def flag(self) -> bool:
        self.require(type(self.value) is bool, "must be true or false")
        return bool(self.value)

    def text(self) -> str:
        self.require(type(self.value) is str, "must be a string")
        return str(self.value)

    def choice(self, options: Collection[str]) -> Any:
        if self.text() not in options:
            raise self.error(f"must be one of {', '.join(options)}")
        return self.value

    def optional(self, read: Callable[["Field"], T]) -> T | None:
        return None if self.value is None else read(self)


MAX_AXES = 64


def write_dtype(dtype: np.dtype[Any]) -> Any:
    """A name, or nested tuples. Raises `TypeError` unless it holds native numbers or times."""
    if dtype.subdtype is not None:
        return "subarray", write_dtype(dtype.base), dtype.shape
    if dtype.names is not None:
        layout: Any = dtype.fields
        fields = tuple((n, write_dtype(layout[n][0]), layout[n][1]) for n in dtype.names)
        return "struct", fields, dtype.itemsize, dtype.isalignedstruct
    if not dtype.isnative or (dtype_named(dtype.name) is None and dtype.kind not in "mM"):
        raise TypeError(f"a bundle cannot hold the dtype {dtype}")
    return dtype.name


def read_dtype(field: Field) -> np.dtype[Any]:
    description: Any = field.value
    if isinstance(description, str):
        if not _TIME_NAME.fullmatch(description):
            number = read_number_type(field)
            field.require(number.name == number.dtype.name, "must name a dtype")
            return number.dtype
    elif field.items(1)[0].choice(("subarray", "struct")) == "subarray":
        _, base, shape = field.row(3)
        description = read_dtype(base), read_shape(shape)
    else:
        _, fields, itemsize, aligned = field.row(4)
        rows = [item.row(3) for item in fields.items()]
        description = {
            "names": [name.text() for name, _, _ in rows],
            "formats": [read_dtype(dtype) for _, dtype, _ in rows],
            "offsets": [offset.integer() for _, _, offset in rows],
            "itemsize": itemsize.integer(1),
            "aligned": aligned.flag(),
        }
    try:
        dtype: np.dtype[Any] = np.dtype(description)
    except (TypeError, ValueError, OverflowError) as error:
        raise field.error(f"is not a dtype: {error}") from None
    return dtype


def read_shape(field: Field) -> tuple[int, ...]:
    return tuple(length.integer() for length in field.items(most=MAX_AXES))


def read_number_type(field: Field, *, real: bool = False) -> NumberType:
    number = number_named(field.text())
    if number is None or (real and number.family == "complex"):
        raise field.error(f"must name a type of {'real ' * real}number")
    return number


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
    """Stands for a member of an enum, whose class the loading process may lack."""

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
    is_dataclass = dataclasses.is_dataclass(type(value))
    return (cls.__name__, dataclass_fields(value)) if is_dataclass else None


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
        return "dtype", _PACKED if value.name == _PACKED else write_dtype(value)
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
        case "dtype" if content.value == _PACKED:
            return np.dtype(importlib.import_module("ml_dtypes").int4)
        case "dtype":
            return read_dtype(content)
    return (tuple if tag == "tuple" else frozenset)(map(read_constant, content.items()))


def _read_bytes(field: Field) -> bytes:
    try:
        return bytes.fromhex(field.text())
    except ValueError:
        raise field.error("must be hexadecimal") from None
