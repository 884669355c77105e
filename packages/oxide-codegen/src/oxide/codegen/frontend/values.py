"""What an expression evaluates to.

A value is a `Value` if any of it is known only at run time or was made by the kernel, a `tuple`
of values, or else any Python object, which is then a constant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oxide import ir
from oxide.codegen.frontend.source.definition import Definition
from oxide.runtime.abi import Access


class Value:
    """The base of all that is not a constant."""

    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise TypeError("the compiler took the truth of a run-time value")


@dataclass(eq=False, slots=True)
class Slot:
    """A place that assignment changes: a variable, or the contents of a list or an object."""

    value: Any
    born: float
    key: tuple["Slot", str] | None = None
    """Names the same place across the attempts at an enclosing loop."""


class _Unbound(Value):
    __slots__ = ()


UNBOUND = _Unbound()
"""What a variable holds before it is assigned."""


@dataclass(eq=False, slots=True)
class Conflict(Value):
    """What a slot holds after paths met with values that have no common type. Reading it fails."""

    problem: str
    hint: str
    location: ir.Location | None


class Ownership(NamedTuple):
    """How an index is unique to a thread: it is number `axis` of `axes` that together are."""

    way: str
    axis: int
    axes: int
    launch_dims: int
    """The launch must be 1 wide beyond this many axes, or the index would repeat."""


class Case(NamedTuple):
    """One of the types that a number may have after paths meet."""

    condition: ir.Value
    """Whether it has this one. That is true of exactly one case."""
    number: Any
    """A constant, or a `Scalar` that on the other cases' paths holds their values, converted."""


@dataclass(eq=False, slots=True)
class Scalar(Value):
    """A run-time number, bool or pointer."""

    value: ir.Value
    weak: bool = False
    """It is a Python `int`, `float` or `bool`, not a NumPy scalar."""
    owned: Ownership | None = None
    cases: tuple[Case, ...] = ()
    """If its type depends on the path taken. `value` is then in a type that holds them all."""

    @property
    def type(self) -> ir.Type:
        return self.value.type


@dataclass(eq=False, slots=True)
class Union(Value):
    """One of `options`, chosen at run time by the `int` in `tag`."""

    tag: Scalar
    options: tuple[Any, ...]


@dataclass(eq=False, slots=True)
class Record(Value):
    """An immutable object: a frozen dataclass, a named tuple, or a builtin such as `range`."""

    cls: type
    fields: dict[str, Any]


@dataclass(eq=False, slots=True)
class Mutable(Value):
    """A list, whose slot holds a tuple; or a dict or an object, whose slot holds `Fields`."""

    cls: type
    contents: Slot


@dataclass(eq=False, slots=True)
class Fields(Value):
    """The attributes of an object or the items of a dict, at one moment."""

    items: dict[Any, Any]


@dataclass(eq=False, slots=True)
class Closure(Value):
    """A Python function, ready to be inlined."""

    definition: Definition
    namespace: dict[str, Any]
    cells: dict[str, Slot | CellType]
    defaults: dict[str, Any]


@dataclass(eq=False, slots=True)
class Partial(Value):
    """A callable with leading arguments fixed. A bound method is one too."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(eq=False, slots=True)
class Generator(Value):
    """A call of a generator function. Its body is inlined around the loop that consumes it."""

    function: Closure
    arguments: dict[str, Any]
    state: Slot
    """Holds "new", "used" or "done"."""


@dataclass(eq=False, slots=True)
class Text(Value):
    """An f-string with run-time numbers, as a `str.format` template and its arguments."""

    template: str
    values: tuple[Any, ...]


class Provenance(NamedTuple):
    """Where an array's memory comes from, and so what may be done with it."""

    name: str
    access: Access
    born: float = 0
    """When the newest per-thread array that it may point into was made."""
    cache: tuple[str, str, str] | None = None
    """The `cache` attribute of its loads and stores."""
    restricted_by: str | None = None
    """What is annotated `ox.Array`, if that is why it is read-only. A `Disjoint` may be too."""


@dataclass(eq=False, slots=True)
class Array(Value):
    """A strided view of memory. Lengths and strides (in bytes) are `int`s, constant or not."""

    pointer: Scalar
    dtype: np.dtype[Any]
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    provenance: Provenance
    align: int
    """What the address of every element is a multiple of."""


Consumer = Callable[[Any], object]


def is_constant(value: Any) -> bool:
    """Whether Python itself can compute with `value`."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return not isinstance(value, Value)
