"""A template is a value with holes where the paths that meet differ.

Each path fills the holes with `leaves`, and after the merge `fill` builds the value from the IR
values that arrive.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.numbers import complexes
from oxide.codegen.frontend.numbers.comparison import compare, select
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import INT, Kind, kind_of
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
    """The same on every path."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Keep):
            return False
        both_conflict = isinstance(self.value, Conflict) and isinstance(other.value, Conflict)
        return both_conflict or same(self.value, other.value)


@dataclass(frozen=True)
class Hole:
    """A number or a pointer that differs."""

    layout: Layout
    owned: Ownership | None = None


@dataclass(frozen=True)
class Shape:
    """A value that `take_apart` gives one key on every path, with a template for each part."""

    key: tuple[Any, ...]
    parts: tuple["Template", ...]


@dataclass(frozen=True)
class Choice:
    """A `Union`: a hole for its tag, then a template for each group of options."""

    groups: tuple[Hashable, ...]
    parts: tuple["Template", ...]


Template = Keep | Hole | Shape | Choice


def is_conflict(template: Template) -> bool:
    """Whether the paths' values have no common type."""
    return isinstance(template, Keep) and isinstance(template.value, Conflict)


def parts_of(cx: Context, value: Any) -> Parts | None:
    """A constant of the host may have arrays inside, which become arguments only when reached."""
    parts = take_apart(value)
    if parts is None or isinstance(value, Value) or type(value) is tuple:
        return parts
    return parts[0], [cx.lift(part, describe(value)) for part in parts[1]]


def group_of(value: Any) -> Hashable:
    """A key that the values which one option of a `Choice` can stand for share."""
    if kind_of(value) and not isinstance(value, Enum):
        return Kind
    if isinstance(value, Scalar):
        return value.type
    parts = take_apart(value)
    return constant_key(value) if parts is None else parts[0]


def hole_types(template: Template) -> list[ir.Type]:
    if isinstance(template, Keep):
        return []
    if isinstance(template, Hole):
        return template.layout.types
    inner = [type for part in template.parts for type in hole_types(part)]
    return [INT.type, *inner] if isinstance(template, Choice) else inner


def leaves(cx: Context, template: Template, value: Any) -> list[ir.Value]:
    """What one path's `value` puts in the holes. Emits the conversions that this takes."""
    if isinstance(template, Keep):
        return []
    if isinstance(template, Hole):
        is_pointer = template.layout.kind.type.is_pointer
        return [value.value] if is_pointer else template.layout.flatten(cx, value)
    if isinstance(template, Shape):
        parts = (
            (COMPLEX, complexes.parts(value)) if template.key == COMPLEX else parts_of(cx, value)
        )
        assert parts is not None
        pairs = zip(template.parts, parts[1], strict=True)
        return [leaf for part, inner in pairs for leaf in leaves(cx, part, inner)]
    options = value.options if isinstance(value, Union) else (value,)
    numbers = [template.groups.index(group_of(option)) for option in options]
    tag: Any = numbers[0]
    if isinstance(value, Union) and numbers == list(range(len(numbers))):
        tag = value.tag
    else:
        for old, new in enumerate(numbers[1:], 1):
            tag = select(cx, compare(cx, "eq", value.tag, old), new, tag)
    result = [to_ir(cx, tag, INT)]
    for number, part in enumerate(template.parts):
        if number in numbers:
            result += leaves(cx, part, options[numbers.index(number)])
        else:
            result += blanks(part)
    return result


def blanks(template: Template) -> list[ir.Value]:
    """What a path puts in the holes of a value that it does not have."""
    return [ir.Constant(type, 0.0 if type.is_float else 0) for type in hole_types(template)]


def fill(template: Template, values: Iterator[ir.Value]) -> Any:
    """The value that has the next of `values` in its holes."""
    if isinstance(template, Keep):
        return template.value
    if isinstance(template, Hole):
        number = template.layout.assemble(values)
        number.owned = template.owned
        return number
    if isinstance(template, Shape):
        return put_together(template.key, [fill(part, values) for part in template.parts])
    tag = Scalar(next(values), weak=True)
    return Union(tag, tuple(fill(part, values) for part in template.parts))


def reopened(cx: Context, template: Template, value: Any) -> Any:
    """`value`, with an unknown number wherever the template of a like value has a hole."""
    if isinstance(template, Hole) and (isinstance(value, Scalar) or kind_of(value)):
        return fill(template, iter(cx.new_values(hole_types(template))))
    parts = parts_of(cx, value) if isinstance(template, Shape) else None
    if not isinstance(template, Shape) or parts is None or parts[0] != template.key:
        return value
    inner = [reopened(cx, *pair) for pair in zip(template.parts, parts[1], strict=True)]
    return put_together(template.key, inner)
