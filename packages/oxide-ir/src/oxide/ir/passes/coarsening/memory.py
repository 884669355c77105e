"""A tile's accesses to memory: loads are shared and merged, and stores are delayed and merged.

A load is speculative. It runs whether or not its lane is masked off, at subscripts that are clamped
into the array. A store waits until `flush`, by which time every check before it has passed. So up
to that point the tile has changed nothing, and the scalar fallback can start again from the top.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oxide.ir.dialects.definition import types_of
from oxide.ir.nodes import Attributes, Constant, Op, Parameter, Region, Value, reachable
from oxide.ir.passes.coarsening.accesses import Access, RefusalError, Subscript
from oxide.ir.passes.coarsening.addressing import Addressing, Place, Row
from oxide.ir.passes.coarsening.edges import Interior
from oxide.ir.passes.coarsening.masks import Mask, Masks, shared, simplified
from oxide.ir.passes.coarsening.numbering import DATA, Lanes, Numbering
from oxide.ir.passes.coarsening.staging import Segment, Stager
from oxide.ir.types import BOOL, I64, U64, Type

_HOISTED_BYTES = 256
"""Loads of up to this many bytes all start before anything waits for one of them."""
_MANY_CLAMPS = 8
_WHOLE_LINE = ".L2::128B", "", ""
"""The cache hint by which a miss in L2 fetches the whole line, where it would fetch half."""


class _Vector(NamedTuple):
    pointer: Value
    values: list[Value]
    attributes: Attributes


@dataclass(eq=False)
class _Load:
    """The elements of one row that have been asked for, and the conditions that all askers had."""

    row: Row
    access: Access
    mask: Mask
    values: dict[Place, Value] = field(default_factory=dict)
    parts: list[tuple[int, list[Place]]] = field(default_factory=list)
    """Once all have been asked for: the places that are clamped as one, after their first step."""


@dataclass
class _Write:
    access: Access
    places: tuple[Place, ...]
    operands: list[Lanes]
    masks: list[Mask]


_Rows = dict[tuple[Row, Type, object], tuple[Access, dict[Place, Value]]]
"""The values to store, by their row, type and cache hint."""


class Traffic(Counter[tuple[Value, str]]):
    """For each array: the elements that the lanes `read`, those `loaded` (some of them
    `alone`) and `stored`, and the `loads` and `stores` that move them."""


def may_overlap(first: Value, second: Value) -> bool:
    """Whether two arrays may share memory. The launch proves that a `Disjoint` shares none."""
    if not (isinstance(first, Parameter) and isinstance(second, Parameter)):
        return first is second
    return first is second or all(p.attributes["access"] != "disjoint" for p in (first, second))


class Memory(Addressing):
    """Collects the accesses of a stretch of straight-line code, and then emits them.

    Attributes:
        counters: The counters of an unrolled loop's copies, which are known to differ.
        is_scattered: Whether some store is made by a data-dependent subset of the lanes.
    """

    def __init__(
        self,
        out: Numbering,
        masks: Masks,
        interior: Callable[[Value, Mask], Interior | None],
        fetches_lines: bool,
    ) -> None:
        super().__init__(out)
        self._masks, self._interior, self._fetches_lines = masks, interior, fetches_lines
        self._versions: Counter[Value] = Counter()
        """For each array, how often what was loaded from it has been forgotten."""
        self._loads: dict[tuple[Row, Type, object], _Load] = {}
        self.writes: list[_Write] = []
        self.counters: set[Value | None] = set()
        self._edges: dict[Place, tuple[Value, Interior]] = {}
        """For a place with a boundary condition: its real subscript, and when the two agree."""
        self.arrays_read: set[Value] = set()
        self.traffic = Traffic()
        self.is_scattered = False

    def place(self, access: Access, array: Value, positions: Sequence[Value], mask: Mask) -> Place:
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
        row = Row(array, tuple(outer), base, inner.length, strides[inner])
        may_differ = self._only_reads(access) and not self._gates(mask)
        if not (interior := may_differ and self._interior(inner.position, mask)):
            return Place(row, steps, offset)
        rows = (row._replace(base=interior.base, boundary=n) for n in itertools.count(1))
        places = (Place(each, interior.steps, offset) for each in rows)
        edge = inner.position, interior
        return next(place for place in places if self._edges.setdefault(place, edge) == edge)

    def _only_reads(self, access: Access) -> bool:
        """Whether it is a load that no delayed store can affect."""
        overlaps = (may_overlap(access.array, write.access.array) for write in self.writes)
        return access.op.name == "load" and not any(overlaps)

    def _gates(self, mask: Mask) -> Mask:
        """The conditions that may spare a whole tile its loads, even away from the edges."""
        return frozenset(n for n in mask if not self._masks.is_boundary(n))

    def _own(self, value: Value) -> Value:
        return self._out.constant(value.value) if isinstance(value, Constant) else value

    def load(self, access: Access, places: tuple[Place, ...], mask: Mask) -> Lanes:
        """The values at `places`, as each lane's own delayed stores would have left them."""
        self.arrays_read.add(access.array)
        earlier = self._last_write(access, places)
        written = self._masks.union(earlier.masks) if earlier else None
        if earlier and written is not None and written <= mask:
            return earlier.operands[0]
        gates = self._gates(mask)
        found = {place: self._element(access, place, gates) for place in dict.fromkeys(places)}
        values = tuple(found[place] for place in places)
        self.traffic[access.array, "read"] += len(found)
        if not earlier or written is None:
            return values
        chosen = self._masks.lanes(written - mask)
        return tuple(map(self._out.select, chosen, earlier.operands[0], values))

    def _element(self, access: Access, place: Place, gates: Mask) -> Value:
        loaded: tuple[Value, Mask] | None = self._out.known.get(self._key(access, place))
        if loaded and loaded[1] <= gates:
            return loaded[0]
        key = place.row, access.type, access.op.attributes.get("cache")
        load = self._loads.get(key) or self._loads.setdefault(key, _Load(place.row, access, gates))
        load.mask &= gates
        if place not in load.values:
            load.values[place] = Value(access.type)
            self._out.dependence[load.values[place]] = DATA
        return load.values[place]

    def _key(self, access: Access, place: Place) -> Hashable:
        return place, access.type, self._versions[access.array]

    def forget(self, written: Sequence[Value]) -> None:
        """Load again from now on, whatever may overlap an array in `written`."""
        self._versions.update(
            a for a in self.arrays_read if any(may_overlap(a, b) for b in written)
        )

    def requested(self) -> list[Value]:
        """The values that the next `emit_loads` will give."""
        return [value for load in self._loads.values() for value in load.values.values()]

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

    def emit_loads(self, is_in_loop: bool) -> list[Op]:
        """Emit the loads that have been asked for, after their uses: the caller must reorder them.

        Returns those to start first.
        """
        out, size = self._out, 0
        for load in self._loads.values():
            load.parts = [
                (first, self._widened(load.row, load.access, first, places))
                for first, places in self._periods(load.row, load.values)
            ]
        groups = self._groups(is_in_loop)
        ops = list(map(self._emit_both_ways, groups))
        for (row, type, _), load in self._loads.items():
            if not any(load in group for group in groups):
                ops += self._emit_vectors(load, self._vectors(load))
            runs = [run for _, part in load.parts for run, _ in self._runs(row, load.access, part)]
            for place, value in load.values.items():
                # A key is never overwritten, since leaving a region could not undo that.
                out.known.setdefault(self._key(load.access, place), (value, load.mask))
            self.traffic[row.array, "loaded"] += len(load.values)
            self.traffic[row.array, "loads"] += len(runs)
            self.traffic[row.array, "alone"] += sum(len(run) == 1 for run in runs)
            size += len(load.values) * type.size
        self._loads = {}
        return ops if size <= _HOISTED_BYTES else []

    def _vectors(self, load: _Load, is_exact: bool = False) -> list[_Vector]:
        """Emit the addresses of a row's loads."""
        row, vectors = load.row, []
        self._out.location = load.access.op.location
        if row.boundary and not is_exact:
            return [self._at_edge(load, place) for place in load.values]
        is_hinted = self._fetches_lines and load.access.uses_own_line
        hints = {"cache": _WHOLE_LINE} if is_hinted else {}
        for first, places in load.parts:
            if is_exact:
                first = load.parts[0][0]
                start = self._exact(row, first)
            else:
                start = self._clamped(row, first, [place.steps - first for place in places])
            for run, align in self._runs(row, load.access, places):
                pointer = self._moved(start, run[0].distance - first * row.stride)
                values = [load.values.get(place) or Value(load.access.type) for place in run]
                vectors.append(_Vector(pointer, values, hints | _aligned(load.access, align)))
        return vectors

    def _at_edge(self, load: _Load, place: Place) -> _Vector:
        pointer = self._clamped(place.row._replace(base=self._edges[place][0]), 0, [0])
        attributes = load.access.op.attributes
        return _Vector(self._moved(pointer, place.offset), [load.values[place]], attributes)

    def _loaded(self, vectors: Iterable[_Vector], **hints: Any) -> list[Value]:
        """Emit loads whose results are new values."""
        loads = (
            self._out.emit("load", [pointer], types_of(values), **attributes, **hints)
            for pointer, values, attributes in vectors
        )
        return [value for op in loads for value in op.results]

    def _emit_vectors(self, load: _Load, vectors: list[_Vector]) -> list[Op]:
        """If the data decide whether the row is needed, it is loaded only if some lane needs it."""
        out = self._out
        if not load.mask:
            ops = [out.emit("load", [vector.pointer], **vector.attributes) for vector in vectors]
            for op, vector in zip(ops, vectors, strict=True):
                op.results = vector.values
            return ops
        is_needed = self._masks.may_have_any(load.mask)
        scope = out.emit("scope", regions=[Region()])
        scope.results = [value for vector in vectors for value in vector.values]
        with out.inside(scope.body):
            with out.branch(is_needed):
                out.emit("exit", self._loaded(vectors), target=scope)
            out.emit("exit", [out.zero(value.type) for value in scope.results], target=scope)
        return [scope]

    def _spans(self, loads: Iterable[_Load]) -> dict[tuple[Value | None, Value], set[int]]:
        """For each base and length among the subscripts, the constants that are added to it."""
        spans = defaultdict(set)
        for load in loads:
            for position, length, _ in load.row.outer:
                base, offset = self._out.split(position)
                spans[base, length].add(offset)
            if load.row.length is not None:
                for first, places in load.parts:
                    ends = first, max(place.steps for place in places)
                    spans[load.row.base, load.row.length].update(ends)
            if load.row.boundary:
                for place in load.values:
                    _, interior = self._edges[place]
                    spans[interior.base, interior.length] |= interior.reach
        return spans

    def _groups(self, is_in_loop: bool) -> list[list[_Load]]:
        """The sets of loads whose clamps a test of the tile's corners should replace: those with a
        boundary condition, and others if they have many. In a loop, most clamps are invariant."""
        groups = []
        for level, loads in enumerate(self._levels()):
            # Behind an index from the data, only `x[i + delays[k]]` and the like have a span.
            group = [
                load
                for load in loads
                if not load.mask and self._bases(load)
                if (len(load.parts) > 1 if level else not is_in_loop)
            ]
            if not self._has_many_clamps(group):
                group = []
            groups.append([load for load in loads if load in group or load.row.boundary])
        return list(filter(None, groups))

    def _bases(self, load: _Load) -> list[Value]:
        return [base for base, _ in self._spans([load]) if base is not None]

    def _levels(self) -> list[list[_Load]]:
        """The loads, in sets of which each needs only the values of earlier sets."""
        out, levels = self._out, defaultdict[int, list[_Load]](list)
        inputs = {value: op.operands for op in out.region.ops for value in op.results}
        level_of: dict[Value, int] = {}
        for load in self._loads.values():
            roots = [*self._bases(load), *self._masks.terms(load.mask)]
            roots += (self._edges[place][0] for place in load.values if load.row.boundary)
            needed = reachable((v for v in roots if out.dependence.get(v, 0) & DATA), inputs)
            level = max((level_of.get(value, -1) for value in needed), default=-1) + 1
            level_of.update(dict.fromkeys(load.values.values(), level))
            levels[level].append(load)
        return list(levels.values())

    def _has_many_clamps(self, loads: list[_Load]) -> bool:
        size = sum(len(load.values) * load.access.type.size for load in loads)
        saved = sum(len(load.parts) - 1 for load in loads)
        saved += sum(max(len(offsets) - 2, 0) for offsets in self._spans(loads).values())
        return saved >= _MANY_CLAMPS and size <= _HOISTED_BYTES

    def _emit_both_ways(self, loads: list[_Load]) -> Op:
        """Load with no clamps if every subscript is in bounds, as it is away from the edges."""
        out, tests = self._out, list[Value]()
        for (base, length), offsets in self._spans(loads).items():
            least, most = (out.shifted(base, end(offsets)) for end in (min, max))
            tests += out.compare("ge", least, out.constant(0)), out.compare("le", least, most)
            tests.append(out.compare("lt", most, length))
        is_inside = out.conjunction(tests)
        scope = out.emit("scope", regions=[Region()])
        scope.results = [*(value for load in loads for value in load.values.values()), Value(BOOL)]
        hazards, self.hazards = self.hazards, []

        def give(vectors: list[_Vector], **hints: bool) -> None:
            wanted = (value for vector in vectors for value in vector.values)
            found = dict(zip(wanted, self._loaded(vectors, **hints), strict=True))
            values = [found[value] for value in scope.results[:-1]]
            out.emit("exit", [*values, out.disjunction(self.hazards)], target=scope)

        with out.inside(scope.body):
            with out.branch(is_inside, is_taken=False):
                give([vector for load in loads for vector in self._vectors(load)])
            if self.hazards:
                hazards.append(scope.results[-1])
            self.hazards = []
            # Unless they are pinned, LLVM joins each pair of loads, behind a phi of the addresses.
            give([v for load in loads for v in self._vectors(load, is_exact=True)], pinned=True)
        self.hazards = hazards
        return scope

    def flush(self, stager: Stager | None = None) -> None:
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
            rows = {} if is_atomic else _rows(writes)
            is_whole, whole, partial = masks.has_all(mask), Region(), Region()
            branch = out.region
            if stager and not any(map(masks.is_scattered, mask)):
                branch = self._stage(stager, rows, is_whole) or out.region
            with out.inside(branch):
                out.emit("if", [is_whole], regions=[whole, partial], likely=True)
            with out.inside(whole):
                if is_atomic:
                    self._write_each(frozenset(), writes)
                else:
                    self._store_vectors(rows)
            with out.inside(partial):
                self._write_each(mask, writes)
        self.writes = []

    def _stage(self, stager: Stager, rows: _Rows, is_whole: Value) -> Region | None:
        """Emit the stores of a warp of whole tiles, if any gain. Gives the others' region."""
        out, direct, segments = self._out, _Rows(), list[Segment]()
        for key, (access, values) in rows.items():
            row, _, hint = key
            parts = self._periods(row, values)
            widest = max(len(run) for _, part in parts for run, _ in self._runs(row, access, part))
            is_split = widest * access.type.size < stager.width * row.stride and hint is None
            found = stager.segments(row, values, self._row_alignment(row)) if is_split else []
            segments += found
            if not found:
                direct[key] = access, values
        if not segments:
            return None
        sources = list(map(stager.stage, segments))
        branch = out.emit("if", [stager.vote(is_whole)], regions=[Region(), Region()], likely=True)
        traffic = self.traffic.copy()  # The other warps' stores are the ones that are counted.
        with out.inside(branch.regions[0]):
            self._store_vectors(direct)
            for segment, source in zip(segments, sources, strict=True):
                row, steps, offset = segment.first
                stager.drain(segment, source, self._moved(self._exact(row, steps), offset))
        self.traffic = traffic
        return branch.regions[1]

    def _store_vectors(self, rows: _Rows) -> None:
        out = self._out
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


def _rows(writes: list[_Write]) -> _Rows:
    """Lanes that store to one address would have raced, so any of them may win."""
    rows = _Rows()
    for write in writes:
        access = write.access
        for place, value in zip(write.places, write.operands[0], strict=True):
            key = place.row, access.type, access.op.attributes.get("cache")
            rows.setdefault(key, (access, {}))[1][place] = value
    return rows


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
