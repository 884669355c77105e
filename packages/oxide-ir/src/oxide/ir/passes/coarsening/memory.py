"""A tile's accesses to memory: loads are shared and merged, and stores are delayed and merged.

A load is speculative. It runs whether or not its lane is masked off, at subscripts that are clamped
into the array. A store waits until `flush`, by which time every check before it has passed. So up
to that point the tile has changed nothing, and the scalar fallback can start again from the top.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.nodes import Attributes, Constant, Op, Parameter, Region, Value
from oxide.ir.passes.coarsening.accesses import Access, RefusalError, Subscript
from oxide.ir.passes.coarsening.masks import Mask, Masks, shared, simplified
from oxide.ir.passes.coarsening.numbering import DATA, Lanes, Numbering
from oxide.ir.types import I64, U64, Type

_HOISTED_BYTES = 256
"""Loads of up to this many bytes all start before anything waits for one of them."""


class Row(NamedTuple):
    """Addresses that differ by constants: `base + n` is their subscript along the last axis."""

    array: Value
    outer: tuple[Subscript, ...]
    base: Value | None = None
    length: Value | None = None
    stride: int = 0


class Place(NamedTuple):
    """An address: `steps` positions along a row, and then `offset` bytes further."""

    row: Row
    steps: int
    offset: int

    @property
    def distance(self) -> int:
        return self.steps * self.row.stride + self.offset


@dataclass
class _Load:
    """The elements of one row that have been asked for, and the conditions that all askers had."""

    access: Access
    mask: Mask
    values: dict[Place, Value] = field(default_factory=dict)


@dataclass
class _Write:
    access: Access
    places: tuple[Place, ...]
    operands: list[Lanes]
    masks: list[Mask]


class Traffic(Counter[tuple[Value, str]]):
    """For each array: the elements that the lanes `read`, those `loaded` (some of them
    `alone`) and `stored`, and the `loads` and `stores` that move them."""


def may_overlap(first: Value, second: Value) -> bool:
    """Whether two arrays may share memory. The launch proves that a `Disjoint` shares none."""
    if not (isinstance(first, Parameter) and isinstance(second, Parameter)):
        return False
    return first is second or all(p.attributes["access"] != "disjoint" for p in (first, second))


class Memory:
    """Collects the accesses of a stretch of straight-line code, and then emits them.

    Attributes:
        hazards: Conditions under which the tile's results would be wrong, so that it must bail out.
        counters: The counters of an unrolled loop's copies, which are known to differ.
        least_lengths: What each length must be at least, for speculative loads to be in bounds.
        is_scattered: Whether some store is made by a data-dependent subset of the lanes.
    """

    def __init__(self, out: Numbering, masks: Masks) -> None:
        self._out, self._masks = out, masks
        self._loads: dict[tuple[Row, Type, object], _Load] = {}
        self.writes: list[_Write] = []
        self.hazards: list[Value] = []
        self.counters: set[Value | None] = set()
        self.least_lengths: dict[Value, int] = {}
        self.arrays_read: set[Value] = set()
        self.traffic = Traffic()
        self.is_scattered = False

    def place(self, access: Access, array: Value, positions: Sequence[Value]) -> Place:
        """Where one lane's access is, given its subscripts' positions."""
        outer, offset = [], access.offset
        for (_, length, stride), position in zip(access.subscripts, positions, strict=True):
            if isinstance(position, Constant) and self._is_within(int(position.value), length):
                if isinstance(stride, Constant):
                    offset += int(position.value * stride.value)
                    continue
                if not position.value:
                    continue
            outer.append(Subscript(position, self._own(length), self._own(stride)))
        strides = {s: int(s.stride.value) for s in outer if isinstance(s.stride, Constant)}
        inner = min((s for s in strides if strides[s] > 0), key=strides.__getitem__, default=None)
        if inner is None or isinstance(inner.position, Constant):
            return Place(Row(array, tuple(outer)), 0, offset)
        outer.remove(inner)
        base, steps = self._out.split(inner.position)
        return Place(Row(array, tuple(outer), base, inner.length, strides[inner]), steps, offset)

    def _own(self, value: Value) -> Value:
        return self._out.constant(value.value) if isinstance(value, Constant) else value

    def _is_within(self, position: int, length: Value) -> bool:
        """Whether an axis has that position, which the tile then requires of it."""
        if isinstance(length, Constant) or position < 0:
            return isinstance(length, Constant) and 0 <= position < length.value
        self.least_lengths[length] = max(self.least_lengths.get(length, 0), position + 1)
        return True

    def load(self, access: Access, places: tuple[Place, ...], mask: Mask) -> Lanes:
        """The values at `places`, as each lane's own delayed stores would have left them."""
        self.arrays_read.add(access.array)
        earlier = self._last_write(access, places)
        written = self._masks.union(earlier.masks) if earlier else None
        if earlier and written is not None and written <= mask:
            return earlier.operands[0]
        gates = frozenset(n for n in mask if not self._masks.is_boundary(n))
        found = {place: self._element(access, place, gates) for place in dict.fromkeys(places)}
        values = tuple(found[place] for place in places)
        self.traffic[access.array, "read"] += len(found)
        if not earlier or written is None:
            return values
        chosen = self._masks.lanes(written - mask)
        return tuple(map(self._out.select, chosen, earlier.operands[0], values))

    def _element(self, access: Access, place: Place, gates: Mask) -> Value:
        loaded: tuple[Value, Mask] | None = self._out.known.get((place, access.type))
        if loaded and loaded[1] <= gates:
            return loaded[0]
        key = place.row, access.type, access.op.attributes.get("cache")
        load = self._loads.get(key) or self._loads.setdefault(key, _Load(access, gates))
        load.mask &= gates
        if place not in load.values:
            load.values[place] = Value(access.type)
            self._out.dependence[load.values[place]] = DATA
        return load.values[place]

    def write(
        self, access: Access, places: tuple[Place, ...], operands: list[Lanes], mask: Mask
    ) -> None:
        """Delay a store or an atomic. A store replaces its lane's earlier one to the same place."""
        earlier = self._last_write(access, places)
        if earlier is None:
            self.writes.append(_Write(access, places, operands, [mask]))
            return
        chosen = self._masks.lanes(mask - shared(earlier.masks))
        earlier.operands = [tuple(map(self._out.select, chosen, *operands, *earlier.operands))]
        earlier.masks = simplified([*earlier.masks, mask])

    def _last_write(self, access: Access, places: tuple[Place, ...]) -> _Write | None:
        """The delayed store to the same places, if any. Overlap with any other is a hazard."""
        same, is_atomic = None, access.op.name == "gpu.atomic"
        for write in self.writes:
            was_atomic = write.access.op.name == "gpu.atomic"
            if (is_atomic and was_atomic) or not may_overlap(access.array, write.access.array):
                continue
            is_alike = write.access.type is access.type and not (is_atomic or was_atomic)
            if is_alike and write.places == places:
                same = write
                continue
            for pair in dict.fromkeys(zip(places, write.places, strict=True)):
                self._require_apart(access, write.access, *pair)
        return same

    def _require_apart(self, access: Access, earlier: Access, place: Place, other: Place) -> None:
        out, size, other_size = self._out, access.type.size, earlier.type.size
        distance = place.distance - other.distance
        if place.row == other.row:
            if -size < distance < other_size:
                raise RefusalError("it accesses one element in two ways", access.op)
            return
        if (
            {place.row.base, other.row.base} <= self.counters
            and place._replace(row=place.row._replace(base=other.row.base)) == other
            and max(size, other_size) <= place.row.stride
        ):
            return
        is_in_step = access.slopes == earlier.slopes and None not in access.slopes
        if access.array is earlier.array and not is_in_step:
            first, second = (
                [row.base, *(out.split(subscript.position)[0] for subscript in row.outer)]
                for row in (place.row, other.row)
            )
            # As in `x[i, k] = 0` and then `x[i, label] = 1`, where every tile would bail out.
            if {*first, None} != {*second, None}:
                raise RefusalError("it may access an element that it has just written", access.op)
        rows = out.pure("sub", (self._start(place.row), self._start(other.row)), I64)
        gap = out.pure("cast", (out.shifted(rows, distance + size - 1),), U64)
        self.hazards.append(out.compare("lt", gap, out.constant(size + other_size - 1, U64)))

    def _start(self, row: Row) -> Value:
        """The address of a row's base, as an integer."""
        out = self._out
        address = out.pure("cast", (out.pure("address", (row.array,), U64),), I64)
        terms = [(position, stride) for position, _, stride in row.outer]
        for term in (*terms, (row.base or out.constant(0), out.constant(row.stride))):
            address = out.pure("add", (address, out.pure("mul", term, I64)), I64)
        return address

    def emit_loads(self) -> list[Op]:
        """Emit the loads that have been asked for, after their uses: the caller must reorder them.

        Returns those to start first.
        """
        out, ops, size = self._out, [], 0
        for (row, type, _), load in self._loads.items():
            out.location = load.access.op.location
            vectors = []
            for first, needed in self._periods(row, load.values):
                places = self._widened(row, load.access, first, needed)
                start = self._clamped(row, first, [place.steps - first for place in places])
                for run, align in self._runs(row, load.access, places):
                    pointer = self._moved(start, run[0].distance - first * row.stride)
                    vectors.append(
                        (pointer, [load.values.get(p) or Value(type) for p in run], align)
                    )
            ops += self._emit_vectors(load, vectors)
            for place, value in load.values.items():
                # A key is never overwritten, since leaving a region could not undo that.
                out.known.setdefault((place, type), (value, load.mask))
            self.traffic[row.array, "loaded"] += len(load.values)
            self.traffic[row.array, "loads"] += len(vectors)
            self.traffic[row.array, "alone"] += sum(len(values) == 1 for _, values, _ in vectors)
            size += len(load.values) * type.size
        self._loads = {}
        return ops if size <= _HOISTED_BYTES else []

    def _emit_vectors(self, load: _Load, vectors: list[tuple[Value, list[Value], int]]) -> list[Op]:
        """If the data decide whether the row is needed, it is loaded only if some lane needs it."""
        out = self._out

        def emit(results: Callable[[list[Value]], list[Value]]) -> list[Op]:
            ops = [out.emit("load", [at], **_aligned(load.access, a)) for at, _, a in vectors]
            for op, (_, values, _) in zip(ops, vectors, strict=True):
                op.results = results(values)
            return ops

        if not load.mask:
            return emit(list)
        is_needed = self._masks.may_have_any(load.mask)
        scope = out.emit("scope", regions=[Region()])
        scope.results = [value for _, values, _ in vectors for value in values]
        with out.inside(scope.body):
            with out.branch(is_needed):
                loads = emit(lambda values: [Value(value.type) for value in values])
                out.emit("exit", [value for op in loads for value in op.results], target=scope)
            out.emit("exit", [out.zero(value.type) for value in scope.results], target=scope)
        return [scope]

    def _alignment(self, row: Row) -> int:
        """Of the row's base."""
        out = self._out
        align = row.array.attributes["align"] if isinstance(row.array, Parameter) else 1
        strides = (out.multiple(stride) for _, _, stride in row.outer)
        return math.gcd(VECTOR_BYTES, align, *strides, out.multiple(row.base) * row.stride)

    def _periods(self, row: Row, places: Iterable[Place]) -> Iterator[tuple[int, list[Place]]]:
        """Split places at the positions whose address is as aligned as the base's. No vector
        crosses one of those, so each part can be clamped as a whole. Gives each part's first."""
        align = self._alignment(row)
        period = align // math.gcd(align, row.stride)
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
        if len(runs) == 1 or row.stride != size or len({place.offset for place in places}) > 1:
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

    def flush(self) -> None:
        """Emit the delayed stores, and then the atomics in their order."""
        out, masks = self._out, self._masks
        by_mask: dict[Mask, list[_Write]] = defaultdict(list)
        atomics = []
        for write in self.writes:
            if (mask := masks.union(write.masks)) is None:
                continue
            if write.access.op.name == "store":
                by_mask[mask].append(write)
                self.is_scattered |= any(map(masks.is_scattered, mask))
            else:
                atomics.append((mask, write))
        for mask, writes in [*by_mask.items(), *((mask, [write]) for mask, write in atomics)]:
            is_atomic = writes[0].access.op.name == "gpu.atomic"
            if is_atomic and any(map(masks.is_scattered, mask)):
                self._write_each(mask, writes)
                continue
            whole, partial = Region(), Region()
            out.emit("if", [masks.has_all(mask)], regions=[whole, partial], likely=True)
            with out.inside(whole):
                if is_atomic:
                    self._write_each(frozenset(), writes)
                else:
                    self._store_vectors(writes)
            with out.inside(partial):
                self._write_each(mask, writes)
        self.writes = []

    def _store_vectors(self, writes: list[_Write]) -> None:
        """Lanes that store to one address would have raced, so any of them may win."""
        out = self._out
        rows: dict[tuple[Row, Type, object], tuple[Access, dict[Place, Value]]] = {}
        for write in writes:
            access = write.access
            for place, value in zip(write.places, write.operands[0], strict=True):
                key = place.row, access.type, access.op.attributes.get("cache")
                rows.setdefault(key, (access, {}))[1][place] = value
        for (row, _, _), (access, values) in rows.items():
            out.location = access.op.location
            for first, places in self._periods(row, values):
                start = self._exact(row, first)
                for run, align in self._runs(row, access, places):
                    pointer = self._moved(start, run[0].distance - first * row.stride)
                    operands = [pointer, *(values[place] for place in run)]
                    out.emit("store", operands, **_aligned(access, align))
                    self.traffic.update({(row.array, "stored"): len(run), (row.array, "stores"): 1})

    def _write_each(self, mask: Mask, writes: list[_Write]) -> None:
        out = self._out
        for lane, is_active in enumerate(self._masks.lanes(mask)):
            with out.branch(is_active) if mask else nullcontext():
                for write in writes:
                    op, place = write.access.op, write.places[lane]
                    out.location = op.location
                    pointer = self._moved(self._exact(place.row, place.steps), place.offset)
                    operands = [pointer, *(lanes[lane] for lanes in write.operands)]
                    out.emit(op.name, operands, [v.type for v in op.results], **op.attributes)


def _aligned(access: Access, align: int) -> Attributes:
    return access.op.attributes | {"align": align}


def schedule(ops: Sequence[Op], first: Sequence[Op]) -> list[Op]:
    """Order `ops` so that `first` lead, and each follows those whose results it uses."""
    defining = {value: op for op in ops for value in op.results}
    ordered: dict[Op, None] = {}
    pending = [*reversed(ops), *reversed(first)]
    while pending:
        op = pending[-1]
        if op not in ordered:
            users = Region(ops=[op]).walk() if op.regions else (op,)
            inputs = (defining.get(value) for user in users for value in user.operands)
            if missing := [source for source in inputs if source and source not in ordered]:
                pending += reversed(missing)
                continue
            ordered[op] = None
        pending.pop()
    return list(ordered)
