"""The IR's data structures: values, operations, regions and kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from oxide.ir.location import Location
from oxide.ir.types import Type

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
    """A kernel's parameter, with what is known of it (`name`, `align`, `noalias`, `range`)."""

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
        """Every operation in program order, each before those nested in it."""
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
    """The enclosing operation that a jump leaves or repeats."""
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
