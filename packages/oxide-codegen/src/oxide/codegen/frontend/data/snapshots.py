"""The templates for snapshots of arrays and of mutable objects; see `flow.aliases`."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, lengths, records
from oxide.codegen.frontend.flow import aliases
from oxide.codegen.frontend.flow.merge import Merger, PerPath
from oxide.codegen.frontend.flow.templates import (
    Snapshot,
    Template,
    incoming_values,
    instantiate,
    phi_types,
    with_fresh_phis,
)
from oxide.codegen.frontend.kinds import type_of_dtype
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


@dataclass(frozen=True)
class _OfArray(_Registered):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read_only: Provenance | None
    is_stale: bool

    def phi_types(self) -> list[ir.Type]:
        types = [type_of_dtype(dtype) for _, dtype in records.layout(self.dtype)]
        return [*filter(None, types)] * math.prod(self.shape)

    def incoming_values(self, value: Any) -> list[ir.Value]:
        # With no buffers it is never stale here: the snapshot is, and may never be read.
        source = replace(value, provenance=value.provenance._replace(buffers=frozenset()))
        numbers = arrays.each_number(self.cx, arrays.short_view(self.cx, source))
        return [arrays.load(self.cx, number).value for number in numbers]

    def instantiate(self, values: Iterator[ir.Value]) -> Array:
        cx = self.cx
        array = arrays.allocate(cx, "local", self.shape, self.dtype)
        for number in arrays.each_number(cx, array):
            cx.emit("store", [number.pointer.value, next(values)], align=number.align)
        (buffer,) = array.provenance.buffers
        assert isinstance(buffer, Slot)
        buffer.value = aliases.stale() if self.is_stale else None
        self._register(buffer)
        cx.snapshot_sites.add(self.site)
        if source := self.read_only:
            array.provenance = array.provenance._replace(
                name=source.name, access="read", restricted_by=source.restricted_by
            )
        return array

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
    is_stale = any(
        isinstance(buffer, Slot) and read(path, buffer) is not None
        for path, some in buffers.items()
        for buffer in some
    )
    read_only = next((source for source in sources if source.access == "read"), None)
    if read_only is not None:
        read_only = Provenance(read_only.name, "read", restricted_by=read_only.restricted_by)
    return _OfArray(cx, cx.location, merger.roots(buffers), first.dtype, known, read_only, is_stale)
