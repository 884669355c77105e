"""A tile's addresses: which are adjacent and aligned, and how they are kept inside an array."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.nodes import Constant, Parameter, Value
from oxide.ir.passes.coarsening.accesses import Access, RefusalError, Subscript
from oxide.ir.passes.coarsening.numbering import Numbering
from oxide.ir.types import I64, U64


class Row(NamedTuple):
    """Addresses that differ by constants: `base + n` is their subscript along the last axis."""

    array: Value
    outer: tuple[Subscript, ...]
    base: Value | None = None
    length: Value | None = None
    stride: int = 0
    boundary: int = 0
    """If not 0, that holds only away from the edges. Each boundary condition has its own number."""


class Place(NamedTuple):
    """An address: `steps` positions along a row, and then `offset` bytes further."""

    row: Row
    steps: int
    offset: int

    @property
    def distance(self) -> int:
        return self.steps * self.row.stride + self.offset


class Addressing:
    """Groups places into vectors, and emits their addresses.

    Attributes:
        hazards: Conditions under which the tile's results would be wrong, so that it must bail out.
        least_lengths: What each length must be at least, for speculative loads to be in bounds.
        can_bail_out: If not, no vector spans two positions, since only one might be in bounds.
    """

    def __init__(self, out: Numbering) -> None:
        self._out = out
        self.can_bail_out = True
        self.hazards: list[Value] = []
        self.least_lengths: dict[Value, int] = {}

    def _is_within(self, position: int, length: Value) -> bool:
        """Whether an axis has that position, which the tile then requires of it."""
        if isinstance(length, Constant) or position < 0:
            return isinstance(length, Constant) and 0 <= position < length.value
        self.least_lengths[length] = max(self.least_lengths.get(length, 0), position + 1)
        return True

    def _start(self, row: Row) -> Value:
        """The address of a row's base, as an integer."""
        out = self._out
        address = out.pure("cast", (out.pure("address", (row.array,), U64),), I64)
        terms = [(position, stride) for position, _, stride in row.outer]
        for term in (*terms, (row.base or out.constant(0), out.constant(row.stride))):
            address = out.pure("add", (address, out.pure("mul", term, I64)), I64)
        return address

    def _alignment(self, row: Row) -> int:
        """Of the row's base."""
        return math.gcd(self._row_alignment(row), self._out.multiple(row.base) * row.stride)

    def _row_alignment(self, row: Row) -> int:
        """Of its position 0."""
        out = self._out
        array = row.array
        align = array.attributes["align"] if isinstance(array, Parameter) else out.multiple(array)
        strides = (out.multiple(stride) for _, _, stride in row.outer)
        return math.gcd(VECTOR_BYTES, align, *strides)

    def _periods(self, row: Row, places: Iterable[Place]) -> Iterator[tuple[int, list[Place]]]:
        """Split places at the positions whose address is as aligned as the base's. No vector
        crosses one of those, so each part can be clamped as a whole. Gives each part's first."""
        align = self._alignment(row)
        period = align // math.gcd(align, row.stride) if self.can_bail_out else 1
        parts: dict[int, list[Place]] = defaultdict(list)
        for place in sorted(places, key=lambda place: (place.distance, place.steps)):
            parts[place.steps - place.steps % period].append(place)
        return iter(parts.items())

    def _runs(
        self, row: Row, access: Access, places: list[Place]
    ) -> Iterator[tuple[list[Place], int]]:
        """Cover exactly these sorted places with the fewest aligned vectors."""
        size, align = access.type.size, self._alignment(row)
        while places:
            start = places[0].distance
            count = max(math.gcd(align, start) // size, 1)
            while [p.distance for p in places[:count]] != [start + n * size for n in range(count)]:
                count //= 2
            yield places[:count], count * size if count > 1 else access.op.attributes["align"]
            places = places[count:]

    def _widened(self, row: Row, access: Access, first: int, places: list[Place]) -> list[Place]:
        """The whole vector from `first`, if `places` would take several loads from it."""
        size, runs = access.type.size, list(self._runs(row, access, places))
        is_dense = row.stride == size and len({place.offset for place in places}) == 1
        if len(runs) == 1 or not is_dense:
            return places
        count = self._alignment(row) // size
        return [Place(row, first + step, places[0].offset) for step in range(count)]

    def _clamped(self, row: Row, first: int, steps: list[int]) -> Value:
        """The address of position `base + first`, or of position 0 if any of `steps` beyond that
        is out of bounds. A vector that is only partly in bounds is a hazard."""
        out = self._out

        def clamp(position: Value, length: Value, reach: int = 0) -> Value:
            if isinstance(position, Constant) and self._is_within(int(position.value), length):
                return position
            if not self._is_within(reach, length):
                raise RefusalError("an axis is shorter than a vector", is_final=False)
            return out.pure("clamp_index", (position, out.shifted(length, -reach)), I64)

        pointer = self._pointer(row, clamp)
        if row.length is None:
            return pointer
        position = out.shifted(row.base, first)
        clamped = clamp(position, row.length, max(steps))
        if min(steps) < max(steps):
            begins = out.compare("lt", position, out.shifted(row.length, -min(steps)))
            was_moved = out.compare("gt", position, clamped)
            self.hazards.append(out.conjunction((was_moved, begins)))
        return self._along(pointer, clamped, out.constant(row.stride))

    def _exact(self, row: Row, first: int) -> Value:
        """The address of position `base + first`, where that is known to be in bounds."""
        out = self._out

        def trust(position: Value, length: Value) -> Value:
            return out.pure("index", (position, length), I64, axis=None, wrap=False, trusted=True)

        pointer = self._pointer(row, trust)
        if row.length is None:
            return pointer
        position = trust(out.shifted(row.base, first), row.length)
        return self._along(pointer, position, out.constant(row.stride))

    def _pointer(self, row: Row, bound: Callable[[Value, Value], Value]) -> Value:
        pointer = row.array
        for position, length, stride in row.outer:
            pointer = self._along(pointer, bound(position, length), stride)
        return pointer

    def _along(self, pointer: Value, position: Value, stride: Value) -> Value:
        step = self._out.pure("mul", (position, stride), I64)
        return self._out.pure("offset", (pointer, step), pointer.type)

    def _moved(self, pointer: Value, distance: int) -> Value:
        return self._along(pointer, self._out.constant(distance), self._out.constant(1))
