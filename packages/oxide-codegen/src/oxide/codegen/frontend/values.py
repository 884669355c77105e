"""The partial evaluator's values: what an expression evaluates to.

A *constant* is represented by the Python object itself. Anything that is known only at run time,
even in part, or that the kernel made, is an instance of `Value`. A `tuple` may hold both.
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


@dataclass(eq=False, repr=False, slots=True)
class Slot:
    """A mutable location: a variable, or the contents of a list, a dict or an object."""

    value: Any
    created: float
    """The `Context.clock` when it was made."""
    key: tuple["Slot", str] | None = None
    """Identifies the same location in each attempt at an enclosing loop."""


class _Unbound(Value):
    __slots__ = ()


UNBOUND = _Unbound()
"""What a variable holds before it is assigned."""


@dataclass(eq=False, repr=False, slots=True)
class Conflict(Value):
    """A slot's value after a join of values with no common type. Only reading it is an error."""

    problem: str
    hint: str
    location: ir.Location | None


class Ownership(NamedTuple):
    """Marks an owned index: coordinate `axis` of `axes` that together are unique to a thread."""

    way: str
    axis: int
    axes: int
    launch_dims: int
    """The launch must have extent 1 beyond this many axes, or two threads would share the index."""


class Case(NamedTuple):
    """One of the types that a mixed number may have; see `numbers.mixed`."""

    condition: ir.Value
    """Whether the number has this type. Exactly one case's condition is true."""
    number: Any
    """A constant, or a `Scalar`. Where another case applies, it has that value, converted."""


@dataclass(eq=False, repr=False, slots=True)
class Scalar(Value):
    """A run-time number, bool or pointer."""

    value: ir.Value
    weak: bool = False
    """It is a Python `int`, `float` or `bool`, which NumPy's promotion rules call weak."""
    owned: Ownership | None = None
    cases: tuple[Case, ...] = ()
    """Set if its type depends on the path taken. `value` then has a type that holds every case."""

    @property
    def type(self) -> ir.Type:
        return self.value.type


@dataclass(eq=False, repr=False, slots=True)
class Union(Value):
    """A tagged union: the option at the position that the run-time `int` `tag` gives."""

    tag: Scalar
    options: tuple[Any, ...]


@dataclass(eq=False, repr=False, slots=True)
class Record(Value):
    """An immutable object: a frozen dataclass, a named tuple, or a builtin such as `range`."""

    cls: type
    fields: dict[str, Any]


@dataclass(eq=False, repr=False, slots=True)
class Mutable(Value):
    """A list, whose slot holds a tuple; or a dict or an object, whose slot holds `Fields`."""

    cls: type
    contents: Slot


@dataclass(eq=False, repr=False, slots=True)
class Fields(Value):
    """An immutable snapshot of an object's attributes, or of a dict's items."""

    items: dict[Any, Any]


@dataclass(eq=False, repr=False, slots=True)
class Closure(Value):
    """A Python function, ready to be inlined."""

    definition: Definition
    namespace: dict[str, Any]
    cells: dict[str, Slot | CellType]
    defaults: dict[str, Any]


@dataclass(eq=False, repr=False, slots=True)
class Partial(Value):
    """A callable with some arguments fixed: a `functools.partial`, or a bound method."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(eq=False, repr=False, slots=True)
class Generator(Value):
    """A call of a generator function. Its body is inlined around the loop that consumes it."""

    function: Closure
    arguments: dict[str, Any]
    state: Slot
    """Holds "new", "used" or "done"."""


@dataclass(eq=False, repr=False, slots=True)
class Text(Value):
    """An f-string with run-time numbers, as a `str.format` template and its arguments."""

    template: str
    values: tuple[Any, ...]


class Provenance(NamedTuple):
    """Where an array's memory comes from, and so what may be done with it."""

    name: str
    access: Access
    created: float = 0
    """The creation time of the newest per-thread array that it may point into."""
    cache: tuple[str, str, str] | None = None
    """The `cache` attribute of its loads and stores."""
    restricted_by: str | None = None
    """Names the `ox.Array` annotation inside the kernel that made it read-only, if one did. That
    can apply to a `Disjoint` too."""
    buffers: frozenset[Slot | str | None] = frozenset({None})
    """What it may point into: per-thread arrays, each as a slot that holds `None` unless the array
    is stale; `Disjoint`s, by name; or `None`, for any other memory. See `flow.aliases`."""
    chosen_by: Ownership | None = None
    """For a `Disjoint` from a list, the owned index of its position, if it had one."""


@dataclass(eq=False, repr=False, slots=True)
class Array(Value):
    """A strided view of memory. Lengths and strides (in bytes) are `int`s, constant or not."""

    pointer: Scalar
    dtype: np.dtype[Any]
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    provenance: Provenance
    align: int
    """The alignment of every element's address, in bytes."""


MAX_ELEMENTS = 64
"""The most elements of an array that a thread computes with as a value."""

Consumer = Callable[[Any], object]


def is_constant(value: Any) -> bool:
    """Whether `value` is wholly known at compile time, so that Python can compute with it."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return not isinstance(value, Value)
