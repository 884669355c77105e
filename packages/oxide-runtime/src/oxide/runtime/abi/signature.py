"""The signature: the structural key of a call, and what a kernel is compiled for.

It has one node for each parameter:

- an `ArraySpec`, for an array;
- a `ListSpec`, for a list of like arrays that is passed as a table;
- the class of a number;
- `Fixed`, for a constant;
- `Compound`, for a tuple, an object or a function, with a node for each of its parts.

The arrays and numbers are the call's *leaves*. In order, they are the kernel's parameters.
`oxide.runtime.calls.reader` makes signatures, and `oxide.runtime.bundles.signatures` stores them.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any, Literal, NamedTuple

import numpy as np

Node = Hashable
Signature = tuple[Node, ...]
Form = Literal["tuple", "record", "mutable", "partial", "function", "number"]

TIME_CLASSES = (np.datetime64, np.timedelta64)
_COMPLEX = (complex, np.complex64, np.complex128)
_NUMBA_WRAPPERS = frozenset({"CPUDispatcher", "CUDADispatcher", "DUFunc"})


class Fixed:
    """An argument whose value the kernel is compiled for."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.key = value, constant_key(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)


class Compound(NamedTuple):
    """An argument with others inside."""

    form: Form
    """Records are immutable, and other objects mutable. A partial may also be a bound method.
    A number is the element of its one part, a 0-d array, converted to the class `facts`."""
    facts: Any
    """The class of a record or a mutable. For a function: its code, its globals, and how many of
    its parts are captured variables, which precede its defaults."""
    names: tuple[Any, ...]
    parts: tuple[Node, ...]


class ByIdentity:
    """Makes any object a key that is equal only to itself."""

    __slots__ = ("object",)

    def __init__(self, object: Any) -> None:
        self.object = object

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, ByIdentity) and other.object is self.object

    def __hash__(self) -> int:
        return id(self.object)


class Unreadable:
    """Stands for an object's attribute that no kernel can take. Only reading it is an error."""


def registries_of(cls: type) -> tuple[str, ...]:
    """The dicts in which a `torch.nn.Module` keeps attributes, in the order of its search."""
    home = getattr(getattr(cls, "__getattr__", None), "__module__", None)
    return ("_parameters", "_buffers", "_modules") if home == "torch.nn.modules.module" else ()


def numba_source(value: Any) -> FunctionType | None:
    """The Python function of which Numba's `jit`, `cuda.jit` or `vectorize` made `value`."""
    cls = type(value)
    if cls.__name__ not in _NUMBA_WRAPPERS or not cls.__module__.startswith("numba."):
        return None
    function = vars(value).get("__wrapped__")
    return function if type(function) is FunctionType else None


def is_frozen_dataclass(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def record_fields(value: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and the fields of an immutable object, or `None` for any other value."""
    cls: Any = type(value)
    if cls in (range, slice):
        return cls, {"start": value.start, "stop": value.stop, "step": value.step}
    if cls in _COMPLEX:
        return complex, {"real": value.real, "imag": value.imag}
    if cls in TIME_CLASSES:  # Named by the dtype, so that times of two units differ in structure.
        return cls, {str(value.dtype): value.view(np.int64)}
    if is_named_tuple(cls):
        return cls, dict(zip(cls._fields, value, strict=True))
    return (cls, dataclass_fields(value)) if is_frozen_dataclass(cls) else None


def dataclass_fields(value: Any) -> dict[str, Any]:
    """The fields in declared order, then any attributes that `__post_init__` has added."""
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _immutable_parts(value: Any) -> tuple[Hashable, Iterable[Any]] | None:
    if type(value) is tuple:
        return tuple, value
    record = record_fields(value)
    return record and ((record[0], *record[1]), record[1].values())


def constant_key(
    value: Any,
    parts_of: Callable[[Any], tuple[Hashable, Iterable[Any]] | None] = _immutable_parts,
) -> Hashable:
    """A key that two constants share only if no kernel could tell them apart.

    `parts_of` gives the shape and the parts of a value that is compared by what it holds.
    """
    cls: Any = type(value)
    if cls in (int, bool, str, bytes) or isinstance(value, np.dtype):
        return cls, value
    if cls in (float, complex) or (isinstance(value, np.generic) and cls not in TIME_CLASSES):
        return cls, np.array(value).tobytes()
    if cls is frozenset:
        return cls, frozenset(constant_key(item, parts_of) for item in value)
    if (parts := parts_of(value)) is None:
        return ByIdentity(value)
    return parts[0], *[constant_key(part, parts_of) for part in parts[1]]
