"""Guesses which numbers a loop carries, so that the first attempt at it can be the last.

A guess only adds a phi, which is never unsound. After the attempt, a phi that every iteration
leaves at its first value is replaced by that value, as in Braun et al.'s SSA construction.

A user's constant is never guessed to change, since later code may need a constant. In Oxide's own
code, NumPy scalars and flags are too, and so are the fields that its classes' methods assign.
"""

import ast
import functools
import opcode
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.cache import is_own_file
from oxide.codegen.frontend.context import Context, Frame
from oxide.codegen.frontend.flow.templates import Aggregate, Keep, Phi, Template, phi_types
from oxide.codegen.frontend.kinds import kind_of, number_kind
from oxide.codegen.frontend.structure import is_complex, put_together, same, take_apart
from oxide.codegen.frontend.values import Closure, Fields, Mutable, Partial, Record, Scalar, Slot

_STORE_ATTR = opcode.opmap["STORE_ATTR"]


def guess(cx: Context, loops: Sequence[tuple[Frame, ast.For]]) -> Iterator[tuple[Slot, Any]]:
    """Each slot that these loops' bodies may change, and its value with new numbers there."""
    for frame, loop in loops:
        definition = frame.function.definition
        is_own = definition.is_own
        for name in definition.assigned_in(loop):
            slot = frame.variables[name]
            yield slot, _renewed(cx, slot.value, is_own, (bool,) if is_own else ())
        if is_own:
            scope = frame.function.cells | frame.variables
            for found in _objects(map(scope.get, definition.read_in(loop)), set()):
                state, fields = _assigned_fields(found.cls), found.contents.value.items
                renewed = {n: _renewed(cx, fields[n], True, (int,)) for n in fields if n in state}
                if renewed:
                    yield found.contents, Fields(fields | renewed)


def _renewed(cx: Context, value: Any, is_own: bool, python_types: tuple[type, ...] = ()) -> Any:
    is_ours = is_own and isinstance(value, np.number) and kind_of(value)
    if _is_plain(value) or is_ours or type(value) in python_types:
        kind = number_kind(value)
        return Scalar(cx.new_values([kind.type])[0], kind.weak)
    if type(value) is tuple:
        return tuple(_renewed(cx, item, is_own) for item in value)
    if is_own and type(value) is Record and not is_complex(value):
        return Record(value.cls, {n: _renewed(cx, one, True) for n, one in value.fields.items()})
    return value


def _objects(values: Iterable[Any], seen: set[Slot]) -> Iterator[Mutable]:
    """The mutable objects that can be reached from `values`."""
    for value in values:
        slot = value.contents if type(value) is Mutable else value
        if type(slot) is Slot:
            if slot not in seen:
                seen.add(slot)
                if slot is not value and type(slot.value) is Fields:
                    yield value
                yield from _objects([slot.value], seen)
        elif type(value) in (tuple, Fields, Record, Closure, Partial):
            yield from _objects((take_apart(value) or ((), ()))[1], seen)


@functools.lru_cache(maxsize=256)
def _assigned_fields(cls: type) -> frozenset[str]:
    """The attributes that Oxide's own methods of the class assign, other than in `__init__`."""
    names: set[str] = set()
    for base in cls.__mro__:
        for name, member in vars(base).items():
            code = member.__code__ if type(member) is FunctionType else None
            if code and name != "__init__" and is_own_file(code.co_filename):
                pairs = zip(code.co_code[::2], code.co_code[1::2], strict=True)
                names.update(code.co_names[at] for op, at in pairs if op == _STORE_ATTR)
    return frozenset(names)


class Review(NamedTuple):
    """A guessed slot's template and values, had only the numbers that changed been guessed."""

    template: Template
    head: Any
    end: Any
    idle: list[ir.Value]
    """The phis that every iteration leaves at their first value."""


def is_reviewable(template: Template) -> bool:
    """Whether each phi is a plain number, and not the tag of a union or of a mixed number."""
    if isinstance(template, Aggregate):
        return all(map(is_reviewable, template.parts))
    return isinstance(template, Keep) or (type(template) is Phi and len(phi_types(template)) == 1)


def review(template: Template, entry: Any, head: Any, end: Any) -> Review | None:
    """Compare a guess with the values before the loop, and at an iteration's head and end.

    Gives `None` if a number has changed its kind, or the value its structure.
    """
    if isinstance(template, Phi):
        if same(end, head) or same(end, entry):
            return Review(Keep(entry), entry, entry, [head.value])
        is_right = kind_of(end) == kind_of(entry) and (type(end) is not Scalar or _is_plain(end))
        return Review(template, head, end, []) if is_right else None
    if not isinstance(template, Aggregate):
        return Review(template, head, end, [])
    taken = [parts for parts in map(take_apart, (entry, head, end)) if parts]
    if [key for key, _ in taken] != [template.key] * 3:
        return None
    triples = zip(template.parts, *(children for _, children in taken), strict=True)
    reviews = [found for triple in triples if (found := review(*triple))]
    if len(reviews) < len(template.parts):
        return None
    parts, heads, ends, idle = zip(*reviews, strict=True)
    end, phis = put_together(template.key, ends), [phi for some in idle for phi in some]
    if all(isinstance(part, Keep) for part in parts):
        return Review(Keep(entry), entry, end, phis)
    return Review(Aggregate(template.key, parts), put_together(template.key, heads), end, phis)


def _is_plain(number: Any) -> bool:
    return type(number) is Scalar and not (number.cases or number.owned or number.type.is_pointer)
