"""Finds the template for the values that a slot has on several paths; see `templates`."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.aliases import roots_of, stale
from oxide.codegen.frontend.flow.templates import (
    COMPLEX,
    Aggregate,
    Choice,
    Keep,
    Phi,
    Snapshot,
    Template,
    group_in_any_memory,
    group_of,
    parts_of,
)
from oxide.codegen.frontend.kinds import Kind, kind_of
from oxide.codegen.frontend.numbers import complexes
from oxide.codegen.frontend.numbers.mixed import Layout
from oxide.codegen.frontend.structure import (
    describe,
    is_complex,
    same,
)
from oxide.codegen.frontend.values import (
    MAX_ELEMENTS,
    UNBOUND,
    Array,
    Conflict,
    Fields,
    Mutable,
    Provenance,
    Scalar,
    Slot,
    Union,
    Value,
)

_ONE_TYPE = "give it one type on every path: a number, an optional, or a union of frozen classes"
_IN_PLACE = "change the object in place, or use a tuple or a frozen dataclass"
_SWITCHING = "it would switch between mutable objects at run time", _IN_PLACE


PerPath = Mapping[int, Any]


class _Mismatch(Exception):
    pass


class _NoSnapshot(_Mismatch):
    """Arrays in different memories cannot share a snapshot, but may be options of a `Choice`."""


class Merger:
    """Finds templates for the values of paths that diverged at time `since`.

    `read` says what a slot holds on a path, and without it no two mutable objects are merged. At
    a join, those made after `since` become one new object, and their contents are added to
    `pending`, to be merged in turn. Any others get a snapshot.
    """

    def __init__(
        self, cx: Context, since: int, read: Callable[[int, Slot], Any] | None = None
    ) -> None:
        self.cx, self.since, self.read = cx, since, read
        self.is_join = read is not None
        self.pending: list[tuple[Slot, PerPath]] = []
        self.has_snapshots = False
        self._replacements: dict[tuple[int, Slot], Slot] = {}
        self._buffers: dict[Slot, Slot] = {}
        self._enclosing: list[set[Slot]] = []

    def roots(self, sources: Mapping[int, Iterable[Hashable]]) -> frozenset[Hashable]:
        """The roots of a snapshot of these objects."""
        return roots_of(self.cx, (one for some in sources.values() for one in some))

    def of_contents(self, slots: Mapping[int, Slot]) -> Template:
        """The template for what mutable objects hold."""
        assert self.read is not None
        if (merging := set(slots.values())) in self._enclosing:
            raise _Mismatch("it would switch between objects that refer to themselves", _IN_PLACE)
        contents = {path: self.read(path, slot) for path, slot in slots.items()}
        if len({len(items) for items in contents.values() if type(items) is tuple}) > 1:
            raise _Mismatch("it would switch between lists of different lengths", _IN_PLACE)
        self._enclosing.append(merging)
        try:
            return self._template(contents)
        finally:
            self._enclosing.pop()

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
            return Keep(self._provenance(values))
        if all(map(kind_of, values.values())) and not all(
            isinstance(v, Enum) for v in values.values()
        ):
            return self._within_group(values)
        if all(map(is_complex, values.values())):
            return self._complex(values)
        for value in values.values():
            if isinstance(value, Conflict):
                raise _Mismatch(value.problem, value.hint)
        if self.read is not None and any(map(_may_be_local, values.values())) and self._may_copy():
            with contextlib.suppress(_NoSnapshot):
                return self._grouped(values, group_in_any_memory)
        return self._grouped(values, group_of)

    def _may_copy(self) -> bool:
        """Whether to prefer snapshots of arrays."""
        cx = self.cx
        return not (cx.is_hand_tuned or cx.location in cx.exact_joins)

    def _grouped(self, values: PerPath, key: Callable[[Any], Hashable]) -> Template:
        groups: dict[Hashable, dict[int, Any]] = {}
        for path, value in values.items():
            for option in value.options if isinstance(value, Union) else (value,):
                group = groups.setdefault(key(option), {})
                if path in group and key is not group_of:
                    raise _NoSnapshot
                group[path] = option
        if len(groups) == 1:
            return self._within_group(values)
        _check_union(groups.values())
        is_array = [type(next(iter(group.values()))) is Array for group in groups.values()]
        merges = (self._within_group if one else self._template for one in is_array)
        parts = (merge(group) for merge, group in zip(merges, groups.values(), strict=True))
        return Choice(tuple(groups), tuple(parts), key)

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
        if type(first) in (Array, Mutable) and (snapshot := self._snapshot(values)):
            self.has_snapshots = True
            return snapshot
        parts = {path: parts_of(self.cx, value) for path, value in values.items()}
        key = next(iter(parts.values()))
        if key is None:
            return Keep(first)
        inner = tuple(
            self._template({path: taken[1][position] for path, taken in parts.items() if taken})
            for position in range(len(key[1]))
        )
        if type(first) is Array and isinstance(inner[1], Aggregate) and not self.cx.is_hand_tuned:
            inner = inner[0], self._with_lengths(inner[1], values), *inner[2:]
        kept = (
            isinstance(new, Keep) and new.value is old
            for new, old in zip(inner, key[1], strict=True)
        )
        return Keep(first) if all(kept) else Aggregate(key[0], inner)

    def _with_lengths(self, shape: Aggregate, arrays: PerPath) -> Aggregate:
        """The template for these arrays' shape, whose phis remember the length of a short axis."""
        axes = zip(
            shape.parts, zip(*(array.shape for array in arrays.values()), strict=True), strict=True
        )
        parts = (
            replace(part, length=self.cx.common_length(lengths)) if isinstance(part, Phi) else part
            for part, lengths in axes
        )
        return Aggregate(shape.key, tuple(parts))

    def _snapshot(self, values: PerPath) -> Snapshot | None:
        """The template for a snapshot of these arrays or mutable objects, if they get one."""
        cx, (first, *others) = self.cx, values.values()
        found: Snapshot | None = None
        if type(first) is Mutable:
            slots = {path: value.contents for path, value in values.items()}
            # Oxide's own code counts on its loops over lists being unrolled.
            is_ours = cx.frame.function.definition.is_own if self.read else True
            if not (is_ours or self._is_old(slots) or self._can_replace(slots)):
                found = cx.snapshot_template(self, values, True)
            return found
        is_mixed = len({*map(group_of, values.values())}) > 1
        made = max(array.provenance.created for array in values.values())
        is_needed = is_mixed or (made >= self.since and not self.is_join)
        if self.read and any(map(_may_be_local, values.values())):
            is_kept = self._dominates_join(first.pointer) and all(same(first, a) for a in others)
            if is_needed or (self._may_copy() and not is_kept):
                found = cx.snapshot_template(self, values, is_needed)
        if found is None and is_mixed:
            raise _NoSnapshot
        return found

    def _dominates_join(self, number: Any) -> bool:
        """Whether `number` was computed before the paths diverged, and so dominates the join."""
        if not isinstance(number, Scalar):
            return True
        values = [number.value, *(case.condition for case in number.cases)]
        return all(self.cx.creation_times.get(value, 0) < self.since for value in values) and all(
            self._dominates_join(case.number) for case in number.cases
        )

    def _is_old(self, slots: PerPath) -> bool:
        """Whether every path has the same slot, from before they diverged."""
        first = next(iter(slots.values()))
        return first.created < self.since and all(slot is first for slot in slots.values())

    def _can_replace(self, slots: PerPath) -> bool:
        """Whether one new slot can stand for these, wherever they are reached from."""
        is_fresh = all(
            isinstance(slot, Slot) and slot.created >= self.since for slot in slots.values()
        )
        return self.is_join and is_fresh and len({*map(self._replacements.get, slots.items())}) == 1

    def _slot(self, slots: PerPath) -> Slot:
        if self._is_old(slots):
            return next(iter(slots.values()))  # type: ignore[no-any-return]
        if self.read is None or not self._can_replace(slots):
            raise _Mismatch(*_SWITCHING)
        replacement = self._replacements.get(next(iter(slots.items())))
        if replacement is None:
            replacement = Slot(UNBOUND, self.cx.clock)
            self._replacements.update(dict.fromkeys(slots.items(), replacement))
            contents = {path: self.read(path, slot) for path, slot in slots.items()}
            self.pending.append((replacement, contents))
            self.cx.roots[replacement] = roots_of(self.cx, slots.values()) | {replacement}
        return replacement

    def _after_join(self, buffer: Any, paths: Iterable[int]) -> Any:
        """What stands for a buffer in a phi of pointers. One that a path made gets a new slot,
        which is stale if that was stale or outdated: its origin's phis end here."""
        if not isinstance(buffer, Slot) or buffer.created < self.since or self.read is None:
            return buffer
        after = self._buffers.setdefault(buffer, Slot(None, self.cx.clock))
        self.cx.roots[after] = roots_of(self.cx, [buffer]) | {after}
        origin = self.cx.origins.get(buffer)
        slots = [buffer, origin.outdated] if origin else [buffer]
        if any(self.read(path, slot) is not None for path in paths for slot in slots):
            after.value = stale()
        return after

    def _provenance(self, values: PerPath) -> Provenance:
        sources: list[Provenance] = list(values.values())
        first = sources[0]
        created = max(source.created for source in sources)
        if not self.is_join and created >= self.since:
            raise _Mismatch(
                "it would keep a per-thread array from an earlier iteration, which a recursion"
                f" cannot, and a loop can only for one shape of up to {MAX_ELEMENTS} numbers",
                "make the arrays before the loop or the recursion, and copy the elements",
            )
        buffers = frozenset().union(*(source.buffers for source in sources))
        if self.cx.snapshots:
            buffers = frozenset(self._after_join(buffer, values) for buffer in buffers)
        if all(source == first for source in sources):
            return first._replace(buffers=buffers) if buffers != first.buffers else first
        if any(source.access == "disjoint" for source in sources):
            raise _Mismatch(
                "a Disjoint cannot be swapped for another array", "index it in each branch"
            )
        read_only = next((source for source in sources if source.access == "read"), first)
        return Provenance(read_only.name, read_only.access, created, buffers=buffers)


def _may_be_local(value: Any) -> bool:
    if type(value) is Union:
        return any(map(_may_be_local, value.options))
    return type(value) is Array and value.pointer.type is ir.LOCAL


def _check_union(groups: Collection[PerPath]) -> None:
    options = [next(iter(group.values())) for group in groups]
    options = [option for option in options if option is not None and option is not UNBOUND]
    if len(options) < 2 or all(kind_of(option) or is_complex(option) for option in options):
        return
    if any(_may_be_local(value) for group in groups for value in group.values()) and all(
        type(option) is Array or kind_of(option) for option in options
    ):
        return  # As after `total = 0.0` and `total += v`, or `v = pos[i]` and `v = v * f64(2)`.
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
