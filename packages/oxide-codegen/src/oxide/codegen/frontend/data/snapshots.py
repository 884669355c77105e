"""The templates for snapshots of arrays and of mutable objects; see `flow.aliases`."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, lengths, records
from oxide.codegen.frontend.flow import aliases
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.merge import Merger, PerPath
from oxide.codegen.frontend.flow.templates import (
    Snapshot,
    Template,
    incoming_values,
    instantiate,
    phi_types,
    with_fresh_phis,
)
from oxide.codegen.frontend.kinds import INT, type_of_dtype
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.structure import same
from oxide.codegen.frontend.values import MAX_ELEMENTS, Array, Mutable, Provenance, Scalar, Slot

_MOST_BY_CHOICE = 16
"""A longer array is not copied if a phi of pointers would do."""


@dataclass(frozen=True)
class _Registered(Snapshot):
    cx: Context = field(compare=False)
    site: ir.Location | None = field(compare=False)
    roots: frozenset[Hashable]

    def _register(self, slot: Slot) -> None:
        self.cx.roots[slot] = self.roots | {slot}
        self.cx.snapshots.append((slot, self.site))


class _Origins(NamedTuple):
    """What is common to the views of arguments that a snapshot may be; see `aliases.Origin`."""

    space: ir.Type
    is_outdated: bool


@dataclass(frozen=True)
class _OfArray(_Registered):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read_only: Provenance | None
    is_stale: bool
    origins: _Origins | None

    def phi_types(self) -> list[ir.Type]:
        types = [type_of_dtype(dtype) for _, dtype in records.layout(self.dtype)]
        return [*filter(None, types)] * math.prod(self.shape) + self._origin_types()

    def _origin_types(self) -> list[ir.Type]:
        return [ir.BOOL, self.origins.space, *[ir.I64] * len(self.shape)] if self.origins else []

    def incoming_values(self, value: Any) -> list[ir.Value]:
        cx, source = self.cx, arrays.short_view(self.cx, value)
        phis: list[ir.Value] = [ir.Constant(type, 0) for type in self._origin_types()]
        if self.origins and source.pointer.type is not ir.LOCAL:
            strides = (to_ir(cx, stride, INT) for stride in source.strides)
            phis = [ir.Constant(ir.BOOL, 1), source.pointer.value, *strides]
        elif self.origins and (origin := _origin_of(cx, value)):
            phis = origin.phis
        return [*self._load(source), *phis]

    def _load(self, array: Array) -> list[ir.Value]:
        # With no buffers it is never stale here. The snapshot is, and may never be read.
        source = replace(array, provenance=array.provenance._replace(buffers=frozenset()))
        return [arrays.load(self.cx, one).value for one in arrays.each_number(self.cx, source)]

    def _store(self, array: Array, values: Iterator[ir.Value]) -> None:
        for number in arrays.each_number(self.cx, array):
            self.cx.emit("store", [number.pointer.value, next(values)], align=number.align)

    def instantiate(self, values: Iterator[ir.Value]) -> Array:
        cx = self.cx
        array = arrays.allocate(cx, "local", self.shape, self.dtype)
        self._store(array, values)
        (buffer,) = array.provenance.buffers
        assert isinstance(buffer, Slot)
        buffer.value = aliases.stale() if self.is_stale else None
        self._register(buffer)
        cx.snapshot_sites.add(self.site)
        if source := self.read_only:
            array.provenance = array.provenance._replace(
                name=source.name, access="read", restricted_by=source.restricted_by
            )
        if self.origins:
            phis = [next(values) for _ in self._origin_types()]
            outdated = Slot(aliases.stale() if self.origins.is_outdated else None, cx.clock)
            reload = partial(self._reload, array, phis)
            cx.origins[buffer] = aliases.Origin(array, phis, outdated, reload)
        return array

    def _reload(self, array: Array, phis: list[ir.Value]) -> None:
        is_view, pointer, *strides = (Scalar(phi, weak=not phi.type.is_pointer) for phi in phis)
        view = replace(array, pointer=pointer, strides=tuple(strides))
        branch(self.cx, is_view, lambda: self._store(array, iter(self._load(view))), lambda: None)

    def stand_in(self, value: Any) -> Array:
        cx = self.cx
        provenance = Provenance("", "mut", cx.clock, buffers=frozenset())
        strides = arrays.contiguous_strides(cx, self.shape, self.dtype.itemsize)
        pointer = Scalar(*cx.new_values([ir.LOCAL]))  # type: ignore[arg-type]
        return Array(pointer, self.dtype, self.shape, strides, provenance, self.dtype.alignment)


@dataclass(frozen=True)
class _OfObject(_Registered):
    cls: type
    contents: Template

    def phi_types(self) -> list[ir.Type]:
        return phi_types(self.contents)

    def incoming_values(self, value: Any) -> list[ir.Value]:
        return incoming_values(self.cx, self.contents, value.contents.value)

    def instantiate(self, values: Iterator[ir.Value]) -> Mutable:
        slot = Slot(instantiate(self.cx, self.contents, values), self.cx.clock)
        self._register(slot)
        return Mutable(self.cls, slot)

    def stand_in(self, value: Any) -> Any:
        if not isinstance(value, Mutable):
            return value
        contents = with_fresh_phis(self.cx, self.contents, value.contents.value)
        return Mutable(value.cls, Slot(contents, self.cx.clock))


def template_for(merger: Merger, values: PerPath, is_needed: bool) -> Snapshot | None:
    """The template for mutable objects of one class, or arrays of one dtype and rank.

    Gives `None` if they are arrays that are too long, or have no common shape.
    """
    cx, first, read = merger.cx, next(iter(values.values())), merger.read
    assert read is not None
    if isinstance(first, Mutable):
        contents = merger.of_contents({path: one.contents for path, one in values.items()})
        roots = merger.roots({path: [one.contents] for path, one in values.items()})
        return _OfObject(cx, cx.location, roots, first.cls, contents)
    shape, *others = {lengths.expected_shape(cx, array.shape) for array in values.values()}
    known = tuple(length for length in shape if length is not None)
    most = MAX_ELEMENTS if is_needed else _MOST_BY_CHOICE
    if others or known != shape or math.prod(max(length, 1) for length in known) > most:
        return None
    sources = [array.provenance for array in values.values()]
    has_numbers = all(type_of_dtype(dtype) for _, dtype in records.layout(first.dtype))
    if not has_numbers or any(source.access == "disjoint" for source in sources):
        return None
    buffers = {path: aliases.memories(array) for path, array in values.items()}
    origins = _origins(merger, values)
    slots = [(path, one) for path, some in buffers.items() for one in some if isinstance(one, Slot)]
    if origins is None:  # What is outdated can no longer be loaded again.
        slots += [(path, cx.origins[one].outdated) for path, one in slots if one in cx.origins]
    is_stale = any(read(path, slot) is not None for path, slot in slots)
    read_only = next((source for source in sources if source.access == "read"), None)
    if read_only is not None:
        read_only = Provenance(read_only.name, "read", restricted_by=read_only.restricted_by)
    return _OfArray(
        cx, cx.location, merger.roots(buffers), first.dtype, known, read_only, is_stale, origins
    )


def _origin_of(cx: Context, array: Array) -> aliases.Origin | None:
    """The origin of a snapshot, but not of any other view of one."""
    origin = cx.origins.get(next(iter(array.provenance.buffers), None))
    views = (array, origin.snapshot) if origin else ()
    layouts = [(one.pointer, one.dtype, one.shape, one.strides) for one in views]
    return origin if origin and same(*layouts) else None


def _origins(merger: Merger, values: PerPath) -> _Origins | None:
    """Gives `None` unless some are views of arguments, and phis can hold every such view."""
    assert merger.read is not None
    spaces, is_outdated = set(), False
    for path, array in values.items():
        roots = aliases.roots_of(merger.cx, aliases.memories(array))
        if origin := _origin_of(merger.cx, array):
            spaces.add(origin.phis[1].type)
            is_outdated |= merger.read(path, origin.outdated) is not None
        elif array.pointer.type is not ir.LOCAL and array.align >= array.dtype.alignment:
            spaces.add(array.pointer.type)
        elif not all(isinstance(root, Slot) for root in roots):
            return None
    return _Origins(spaces.pop(), is_outdated) if len(spaces) == 1 else None
