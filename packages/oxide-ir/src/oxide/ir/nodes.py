"""The IR's data structures: values, operations, regions, kernels and source locations.

There are no basic blocks: an `if` or a `for` owns nested regions, which a value leaves only as the
operand of a jump to an enclosing operation. Its results or region arguments are the phi nodes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oxide.ir.types import Type


class InvalidIRError(Exception):
    """The IR breaks one of its rules, or its text does not parse."""


class Location(NamedTuple):
    """A source position, with the chain of inlined calls that led to it."""

    file: str
    line: int
    column: int
    function: str
    caller: "Location | None" = None
    internal: bool = False
    """True inside Oxide's own library code, which error messages skip."""

    def chain(self) -> Iterator["Location"]:
        """This position, then each caller's, from the innermost outwards."""
        location: Location | None = self
        while location is not None:
            yield location
            location = location.caller

    def for_user(self) -> "Location":
        """The innermost position that the kernel's author wrote."""
        location: Location | None = self
        while location is not None and location.internal:
            location = location.caller
        return location or self


Attributes = dict[str, Any]
"""Values are `None`, bools, ints, strings, and tuples of those."""


class Value:
    """An SSA value: a parameter, a region's argument, or an operation's result."""

    __slots__ = ("type",)

    def __init__(self, type: Type) -> None:
        self.type = type


class Constant(Value):
    """An immediate operand. No operation defines it, so it is visible everywhere."""

    __slots__ = ("value",)

    def __init__(self, type: Type, value: int | float) -> None:
        self.type = type
        self.value = value


class Parameter(Value):
    """A kernel parameter. Its `name`, `align`, `noalias` and `range` hold in every launch."""

    __slots__ = ("attributes",)

    def __init__(self, type: Type, attributes: Attributes | None = None) -> None:
        self.type = type
        self.attributes = attributes or {}


@dataclass(eq=False, slots=True)
class Region:
    """A sequence of operations. Values defined in it are not visible after it."""

    arguments: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)

    def walk(self) -> Iterator["Op"]:
        """Every operation in pre-order: each comes before the operations nested in it."""
        stack = [iter(self.ops)]
        while stack:
            for op in stack[-1]:
                yield op
                if op.regions:
                    stack += [iter(region.ops) for region in reversed(op.regions)]
                    break
            else:
                stack.pop()


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """One operation. Its `name` selects a definition from the dialects."""

    name: str
    operands: list[Value]
    results: list[Value]
    attributes: Attributes
    regions: Sequence[Region] = ()
    target: "Op | None" = None
    """For a jump, the enclosing operation that it exits or continues."""
    location: Location | None = None

    @property
    def result(self) -> Value:
        """The only result. Raises `ValueError` if there are more, or none."""
        (result,) = self.results
        return result

    @property
    def body(self) -> Region:
        """The only region. Raises `ValueError` if there are more, or none."""
        (body,) = self.regions
        return body


@dataclass(eq=False, repr=False)
class Kernel:
    """A whole kernel, with every call inlined."""

    name: str
    parameters: list[Parameter] = field(default_factory=list)
    attributes: Attributes = field(default_factory=dict)
    body: Region = field(default_factory=Region)


def reachable(start: Iterable[Value], edges: Mapping[Value, Sequence[Value]]) -> set[Value]:
    """The values in `start`, and all that can be reached from them by following `edges`."""
    seen: set[Value] = set()
    pending = list(start)
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            pending += edges.get(value, ())
    return seen
