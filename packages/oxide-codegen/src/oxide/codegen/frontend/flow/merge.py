"""Phi placement for structured values.

Where paths meet, a variable may hold a tuple, an object or a closure, of which only some numbers
differ between the paths. A *template* is the structure that those values share, with a `Phi` for
each number that differs. `Merger` finds it. `incoming_values` then gives each path's operands for
its jump, and `instantiate` builds the merged value from the IR values that arrive.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.kinds import INT, Kind, kind_of
from oxide.codegen.frontend.numbers import complexes
from oxide.codegen.frontend.numbers.comparison import compare, select
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.mixed import Layout
from oxide.codegen.frontend.structure import (
    Parts,
    constant_key,
    describe,
    is_complex,
    put_together,
    same,
    take_apart,
)
from oxide.codegen.frontend.values import (
    UNBOUND,
    Array,
    Conflict,
    Fields,
    Mutable,
    Ownership,
    Provenance,
    Record,
    Scalar,
    Slot,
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


Template = Keep | Phi | Aggregate | Choice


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


def phi_types(template: Template) -> list[ir.Type]:
    """The IR types of the template's phis, in order."""
    if isinstance(template, Keep):
        return []
    if isinstance(template, Phi):
        return template.layout.types
    inner = [type for part in template.parts for type in phi_types(part)]
    return [INT.type, *inner] if isinstance(template, Choice) else inner


def incoming_values(cx: Context, template: Template, value: Any) -> list[ir.Value]:
    """The phi operands for one path's `value`. Emits the conversions that they need."""
    if isinstance(template, Keep):
        return []
    if isinstance(template, Phi):
        is_pointer = template.layout.kind.type.is_pointer
        return [value.value] if is_pointer else template.layout.flatten(cx, value)
    if isinstance(template, Aggregate):
        parts = (
            (COMPLEX, complexes.parts(value)) if template.key == COMPLEX else parts_of(cx, value)
        )
        assert parts is not None
        pairs = zip(template.parts, parts[1], strict=True)
        return [leaf for part, inner in pairs for leaf in incoming_values(cx, part, inner)]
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
            result += incoming_values(cx, part, options[numbers.index(number)])
        else:
            result += undef_values(part)
    return result


def undef_values(template: Template) -> list[ir.Value]:
    """Placeholder operands, for a path that does not have the value."""
    return [ir.Constant(type, 0.0 if type.is_float else 0) for type in phi_types(template)]


def instantiate(template: Template, values: Iterator[ir.Value]) -> Any:
    """Build the template's value, taking its phis from the next of `values`."""
    if isinstance(template, Keep):
        return template.value
    if isinstance(template, Phi):
        number = template.layout.assemble(values)
        number.owned = template.owned
        return number
    if isinstance(template, Aggregate):
        return put_together(template.key, [instantiate(part, values) for part in template.parts])
    tag = Scalar(next(values), weak=True)
    return Union(tag, tuple(instantiate(part, values) for part in template.parts))


def with_fresh_phis(cx: Context, template: Template, value: Any) -> Any:
    """`value`, with a fresh IR value wherever `template`, made for a similar value, has a phi."""
    if isinstance(template, Phi) and (isinstance(value, Scalar) or kind_of(value)):
        return instantiate(template, iter(cx.new_values(phi_types(template))))
    parts = parts_of(cx, value) if isinstance(template, Aggregate) else None
    if not isinstance(template, Aggregate) or parts is None or parts[0] != template.key:
        return value
    inner = [with_fresh_phis(cx, *pair) for pair in zip(template.parts, parts[1], strict=True)]
    return put_together(template.key, inner)


_ONE_TYPE = "give it one type on every path: a number, an optional, or a union of frozen classes"
_SWITCHING = (
    "it would switch between mutable objects at run time",
    "change the object in place, or use a tuple or a frozen dataclass",
)


PerPath = Mapping[int, Any]


class _Mismatch(Exception):
    pass


class Merger:
    """Finds templates for the values of paths that diverged at time `since`.

    Mutable objects made after `since` are merged into a new object, provided that `read` is given,
    to say what a slot holds on a path. Their contents are added to `pending`, to be merged in turn.
    """

    def __init__(
        self, cx: Context, since: int, read: Callable[[int, Slot], Any] | None = None
    ) -> None:
        self.cx, self.since, self.read = cx, since, read
        self.pending: list[tuple[Slot, PerPath]] = []
        self._replacements: dict[tuple[int, Slot], Slot] = {}

    def template(self, values: PerPath) -> Template:
        """The template for `values`: a `Keep` of a `Conflict` if they have no common type."""
        try:
            return self._template(values)
        except _Mismatch as mismatch:
            return Keep(Conflict(mismatch.args[0], mismatch.args[1], self.cx.location))

    def _template(self, values: PerPath) -> Template:
        first = next(iter(values.values()))
        if not isinstance(first, Value | tuple | Slot) and all(v is first for v in values.values()):
            return Keep(first)
        if isinstance(first, Slot):
            return Keep(self._slot(values))
        if isinstance(first, Provenance):
            return Keep(self._provenance(list(values.values())))
        if all(map(kind_of, values.values())) and not all(
            isinstance(v, Enum) for v in values.values()
        ):
            return self._within_group(values)
        if all(map(is_complex, values.values())):
            return self._complex(values)
        groups: dict[Hashable, dict[int, Any]] = {}
        for path, value in values.items():
            if isinstance(value, Conflict):
                raise _Mismatch(value.problem, value.hint)
            for option in value.options if isinstance(value, Union) else (value,):
                groups.setdefault(group_of(option), {})[path] = option
        if len(groups) > 1:
            _check_union([next(iter(group.values())) for group in groups.values()])
            return Choice(tuple(groups), tuple(map(self._template, groups.values())))
        return self._within_group(values)

    def _complex(self, values: PerPath) -> Template:
        """The template for complex numbers, whose parts must have one type on each path."""
        first = next(iter(values.values()))
        parts = [complexes.parts(value) for value in values.values()]
        if all(same(first, value) for value in values.values()) and all(
            isinstance(self._within_group({0: part}), Keep) for part in parts[0]
        ):
            return Keep(first)
        phi = _phi([part for pair in parts for part in pair])
        return Aggregate(COMPLEX, (phi, phi))

    def _within_group(self, values: PerPath) -> Template:
        """The template for values of one group."""
        first, *others = values.values()
        if isinstance(first, Scalar) or kind_of(first):
            if self._dominates_join(first) and all(same(first, other) for other in others):
                return Keep(first)
            return _phi([first, *others])
        parts = {path: parts_of(self.cx, value) for path, value in values.items()}
        key = next(iter(parts.values()))
        if key is None:
            return Keep(first)
        inner = tuple(
            self._template({path: taken[1][position] for path, taken in parts.items() if taken})
            for position in range(len(key[1]))
        )
        kept = (
            isinstance(new, Keep) and new.value is old
            for new, old in zip(inner, key[1], strict=True)
        )
        return Keep(first) if all(kept) else Aggregate(key[0], inner)

    def _dominates_join(self, number: Any) -> bool:
        """Whether `number` was computed before the paths diverged, and so dominates the join."""
        if not isinstance(number, Scalar):
            return True
        values = [number.value, *(case.condition for case in number.cases)]
        return all(self.cx.creation_times.get(value, 0) < self.since for value in values) and all(
            self._dominates_join(case.number) for case in number.cases
        )

    def _slot(self, slots: PerPath) -> Slot:
        first = next(iter(slots.values()))
        if first.created < self.since and all(slot is first for slot in slots.values()):
            return first  # type: ignore[no-any-return]
        known = {self._replacements.get(pair) for pair in slots.items()}
        is_fresh = all(
            isinstance(slot, Slot) and slot.created >= self.since for slot in slots.values()
        )
        if self.read is None or not is_fresh or len(known) > 1:
            raise _Mismatch(*_SWITCHING)
        replacement = known.pop()
        if replacement is None:
            replacement = Slot(UNBOUND, self.cx.clock)
            self._replacements.update(dict.fromkeys(slots.items(), replacement))
            contents = {path: self.read(path, slot) for path, slot in slots.items()}
            self.pending.append((replacement, contents))
        return replacement

    def _provenance(self, sources: list[Provenance]) -> Provenance:
        first = sources[0]
        created = max(source.created for source in sources)
        if self.read is None and created >= self.since:
            raise _Mismatch(
                "it would keep a per-thread array from an earlier iteration of the loop",
                "make the arrays before the loop or the recursion, and copy the elements",
            )
        if all(source == first for source in sources):
            return first
        if any(source.access == "disjoint" for source in sources):
            raise _Mismatch(
                "a Disjoint cannot be swapped for another array", "index it in each branch"
            )
        read_only = next((source for source in sources if source.access == "read"), first)
        return Provenance(read_only.name, read_only.access, created)


def _check_union(options: list[Any]) -> None:
    options = [option for option in options if option is not None and option is not UNBOUND]
    if len(options) < 2 or all(kind_of(option) or is_complex(option) for option in options):
        return
    if all(isinstance(option, Fields) for option in options):
        raise _Mismatch("its attributes or keys differ", "set them all before the paths part")
    if any(type(option) is Mutable for option in options) and len({*map(describe, options)}) == 1:
        raise _Mismatch(*_SWITCHING)
    if all(type(option) is Array for option in options) and len({*map(describe, options)}) == 1:
        names = " or ".join(f"`{option.provenance.name}`" for option in options)
        raise _Mismatch(
            f"it is {names}, which differ in memory space or alignment",
            "index each in a branch of its own",
        )
    for option in options:
        if group_of(option) is Kind or type(option) in (tuple, Array, Mutable, Scalar):
            listed = " or ".join(dict.fromkeys(map(describe, options)))
            raise _Mismatch(f"it is {listed}", _ONE_TYPE)


def _phi(numbers: list[Any]) -> Phi:
    first = numbers[0]
    if isinstance(first, Scalar) and first.type.is_pointer:
        return Phi(Layout(Kind(first.type)))
    layout = Layout.of(numbers)
    if layout is None:
        raise _Mismatch("it is a float, or a constant too large for one", _ONE_TYPE)
    owners = {getattr(number, "owned", None) for number in numbers}
    return Phi(layout, owners.pop() if len(owners) == 1 else None)
