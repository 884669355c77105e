"""Phi placement for structured values.

Where paths meet, a variable may hold a tuple, an object or a closure, of which only some numbers
differ between the paths. A *template* is the structure that those values share, with a `Phi` for
each number that differs. `merge` finds it. `incoming_values` then gives each path's operands for
its jump, and `instantiate` builds the merged value from the IR values that arrive.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.kinds import BOOL, INT, Kind, kind_of
from oxide.codegen.frontend.numbers import complexes
from oxide.codegen.frontend.numbers.comparison import compare, select
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.mixed import Layout
from oxide.codegen.frontend.structure import (
    Parts,
    constant_key,
    describe,
    put_together,
    same,
    take_apart,
)
from oxide.codegen.frontend.values import (
    Array,
    Conflict,
    Ownership,
    Record,
    Scalar,
    Union,
    Value,
)

COMPLEX = (Record, complex, "real", "imag")


@dataclass(frozen=True, eq=False)
class Keep:
    """A value that is the same on every path, and so needs no phi."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Keep):
            return False
        both_conflict = isinstance(self.value, Conflict) and isinstance(other.value, Conflict)
        return both_conflict or same(self.value, other.value)


@dataclass(frozen=True)
class Phi:
    """A number or a pointer that differs between the paths."""

    layout: Layout
    owned: Ownership | None = None
    length: Any = None
    """For the length of a short axis, the `lengths.Expected` that every path has."""


@dataclass(frozen=True)
class Aggregate:
    """A value with the same structure on every path, and a template for each child."""

    key: tuple[Any, ...]
    parts: tuple["Template", ...]


@dataclass(frozen=True)
class Choice:
    """A `Union`: a phi for its tag, then a template for each group of options."""

    groups: tuple[Hashable, ...]
    parts: tuple["Template", ...]
    group_of: Callable[[Any], Hashable]


class Snapshot(ABC):
    """A new array or mutable object, whose contents are phis; see `aliases`."""

    @abstractmethod
    def phi_types(self) -> list[ir.Type]: ...

    @abstractmethod
    def incoming_values(self, value: Any) -> list[ir.Value]: ...

    @abstractmethod
    def instantiate(self, values: Iterator[ir.Value]) -> Any: ...

    @abstractmethod
    def stand_in(self, value: Any) -> Any:
        """Another object of its form, to be merged with `value` but never used."""


Template = Keep | Phi | Aggregate | Choice | Snapshot


def is_conflict(template: Template) -> bool:
    """Whether the paths' values have no common type."""
    return isinstance(template, Keep) and isinstance(template.value, Conflict)


def parts_of(cx: Context, value: Any) -> Parts | None:
    """`take_apart`, which also lifts a host constant's children: arrays in it become kernel
    parameters only once they are reached."""
    parts = take_apart(value)
    if parts is None or isinstance(value, Value) or type(value) is tuple:
        return parts
    return parts[0], [cx.lift(part, describe(value)) for part in parts[1]]


def group_of(value: Any) -> Hashable:
    """A key that is equal for values that can share one option of a `Choice`."""
    if kind_of(value) and not isinstance(value, Enum):
        return Kind
    if isinstance(value, Scalar):
        return value.type
    parts = take_apart(value)
    return constant_key(value) if parts is None else parts[0]


def group_in_any_memory(value: Any) -> Hashable:
    """As `group_of`, for a join that takes snapshots of arrays."""
    return (Array, value.dtype, len(value.shape)) if type(value) is Array else group_of(value)


def phi_types(template: Template) -> list[ir.Type]:
    """The IR types of the template's phis, in order."""
    if isinstance(template, Keep):
        return []
    if isinstance(template, Phi):
        return template.layout.types
    if isinstance(template, Snapshot):
        return template.phi_types()
    inner = [type for part in template.parts for type in phi_types(part)]
    return [INT.type, *inner] if isinstance(template, Choice) else inner


def incoming_values(cx: Context, template: Template, value: Any) -> list[ir.Value]:
    """The phi operands for one path's `value`. Emits the conversions that they need."""
    if isinstance(template, Keep):
        return []
    if isinstance(template, Phi):
        is_pointer = template.layout.kind.type.is_pointer
        return [value.value] if is_pointer else template.layout.flatten(cx, value)
    if isinstance(template, Snapshot):
        return template.incoming_values(value)
    if isinstance(template, Aggregate):
        parts = (
            (COMPLEX, complexes.parts(value)) if template.key == COMPLEX else parts_of(cx, value)
        )
        assert parts is not None
        pairs = zip(template.parts, parts[1], strict=True)
        return [leaf for part, inner in pairs for leaf in incoming_values(cx, part, inner)]
    options = value.options if isinstance(value, Union) else (value,)
    numbers = [template.groups.index(template.group_of(option)) for option in options]
    tag: Any = numbers[0]
    if isinstance(value, Union) and numbers == list(range(len(numbers))):
        tag = value.tag
    else:
        for old, new in enumerate(numbers[1:], 1):
            tag = select(cx, compare(cx, "eq", value.tag, old), new, tag)
    result = [to_ir(cx, tag, INT)]
    for number, part in enumerate(template.parts):
        if number in numbers:
            option = numbers.index(number)
            if isinstance(value, Union):
                result += _incoming_option(cx, part, value, option)
            else:
                result += incoming_values(cx, part, value)
        else:
            result += undef_values(part)
    return result


def _incoming_option(cx: Context, template: Template, union: Union, option: int) -> list[ir.Value]:
    """The operands for one option. While it is not the union's, its pointers are placeholders, so
    a snapshot must not load through them."""
    ops = cx.builder.region.ops
    first = len(ops)
    values = incoming_values(cx, template, union.options[option])
    added = ops[first:]
    made = {result for op in added for result in op.results}
    pointers = (one for op in added for one in op.operands if one.type.is_pointer)
    if all(one in made or one in cx.allocations for one in pointers):
        return values
    del ops[first:]
    scope = cx.emit("scope", [], phi_types(template), regions=[ir.Region()])
    with cx.builder.inside(scope.body):
        is_held, taken = compare(cx, "eq", union.tag, option), ir.Region(ops=added)
        cx.emit("if", [to_ir(cx, is_held, BOOL)], regions=[taken, ir.Region()])
        cx.emit("exit", undef_values(template), target=scope)
    with cx.builder.inside(taken):
        cx.emit("exit", values, target=scope)
    return scope.results


def undef_values(template: Template) -> list[ir.Value]:
    """Placeholder operands, for a path that does not have the value."""
    return [ir.Constant(type, 0.0 if type.is_float else 0) for type in phi_types(template)]


def instantiate(cx: Context, template: Template, values: Iterator[ir.Value]) -> Any:
    """Build the template's value, taking its phis from the next of `values`."""
    if isinstance(template, Keep):
        return template.value
    if isinstance(template, Phi):
        number = template.layout.assemble(values)
        number.owned = template.owned
        if template.length is not None:
            cx.merged_lengths[number.value] = template.length
        return number
    if isinstance(template, Snapshot):
        return template.instantiate(values)
    if isinstance(template, Aggregate):
        return put_together(
            template.key, [instantiate(cx, part, values) for part in template.parts]
        )
    tag = Scalar(next(values), weak=True)
    return Union(tag, tuple(instantiate(cx, part, values) for part in template.parts))


def with_fresh_phis(cx: Context, template: Template, value: Any) -> Any:
    """`value`, with a fresh IR value wherever `template`, made for a similar value, has a phi."""
    if isinstance(template, Phi) and (isinstance(value, Scalar) or kind_of(value)):
        return instantiate(cx, template, iter(cx.new_values(phi_types(template))))
    if isinstance(template, Snapshot):
        return template.stand_in(value)
    parts = parts_of(cx, value) if isinstance(template, Aggregate) else None
    if not isinstance(template, Aggregate) or parts is None or parts[0] != template.key:
        return value
    inner = [with_fresh_phis(cx, *pair) for pair in zip(template.parts, parts[1], strict=True)]
    return put_together(template.key, inner)
