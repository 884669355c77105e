"""Runs a kernel's body for all lanes of a tile at once, by if-conversion and unroll-and-jam.

Branches become masks, and their phis become selects. A check does not raise here: if it fails in an
active lane, the tile *bails out* to the scalar fallback, which runs each logical thread in turn.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from oxide.ir.analysis import OpFacts, Ranges
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS
from oxide.ir.nodes import Constant, Op, Parameter, Region, Value
from oxide.ir.passes.coarsening.accesses import Access, Pattern, RefusalError, weight
from oxide.ir.passes.coarsening.masks import Mask, Masks, shared
from oxide.ir.passes.coarsening.memory import Memory, may_overlap, schedule
from oxide.ir.passes.coarsening.numbering import BOUNDS, DATA, Lanes, Numbering
from oxide.ir.passes.coarsening.tiles import Tile, unroll_factor
from oxide.ir.types import I64

_PROMISES = ("exact", "nonnegative", "unbounded")
"""They were proved for the lanes that are active, and the others compute too."""
_MAX_UNROLLED = 3000
_MAX_OPS = 12000
_MAX_WASTED = 100
"""The most instructions that a lane may spend on branches that it does not take."""
_COUNTER_LIMIT = 2**56

Position = Callable[[str, int, Value], Value]
"""Gives a `gpu.position` from its name, its axis, and the logical thread's index along that."""


class Lockstep:
    """Emits one tile's code into a scope, which it exits only to bail out.

    Attributes:
        resumed: The loop that writes memory, if there is one. A tile may bail out after some of its
            iterations, so the scope gives: whether the loop has started, how far its counter has
            moved, and each carried value for each lane.
    """

    def __init__(
        self, out: Numbering, pattern: Pattern, ranges: Ranges, tile: Tile, position: Position
    ) -> None:
        self._out, self._pattern, self._facts = out, pattern, ranges.op_facts
        self._tile, self._count, self._position = tile, tile.lanes, position
        self.masks = Masks(out, tile.lanes)
        self.memory = Memory(out, self.masks)
        self.resumed: Op | None = None
        self.bailouts: list[Op] = []
        self._values: dict[Value, Lanes] = {}
        self._jumps: dict[Op | None, list[tuple[Mask, list[Lanes]]]] = {None: []}
        self._checks: list[tuple[Mask, Lanes]] = []
        self._bounds: dict[tuple[Mask, Lanes, tuple[Value | None, ...]], list[set[int]]] = {}
        self._state: list[Value] = []
        self._loops: list[Op] = []
        self._outside: set[Op | None] = set()
        """The jump targets beyond the innermost loop that is not unrolled."""
        self._rolled_loop: Op | None = None
        self._locals: dict[Value, tuple[Op | None, Mask, dict[int, Lanes]]] = {}
        """For each per-thread array: the loop and the mask it is made in, and its elements."""
        self._start = 0
        self._needed: list[Mask] = []
        """The mask of everything that has an effect, or can fail."""
        self._spent: Counter[int] = Counter()
        """For each condition, the instructions that run under it."""
        self._entered: Mask = frozenset()
        self._branches: dict[int, Op] = {}
        self._clamps = {_clamp(op) for op, facts in self._facts.items() if not facts.same_as}
        self._clamps.discard(None)
        """Where a stencil clamps some indices, it clamps all, so that its lanes share them."""

    def run(self, body: Region, scope: Op, indices: list[Lanes], exists: list[Lanes]) -> None:
        """`indices` has the lanes' logical index along each axis, and `exists` their conditions."""
        out, self._scope, self._indices = self._out, scope, indices
        mask: Mask | None = frozenset()
        for condition in exists:
            mask = self.masks.narrowed(mask or frozenset(), condition)
        self._region(body.ops, mask)
        self._checkpoint()
        self._limit_waste()
        self.memory.flush()
        self._guard_entry()
        out.emit("return")
        scope.results = [Value(value.type) for value in self._state]
        for jump in self.bailouts:
            jump.operands = jump.operands or [out.zero(value.type) for value in self._state]

    def _guard_entry(self) -> None:
        """Return at once if no lane has work, and bail out if an axis is too short to clamp to."""
        out, masks, count = self._out, self.masks, len(self._out.region.ops)
        common = shared(self._needed) if self._needed else frozenset()
        boundaries = frozenset(n for n in common if not masks.dependence(n) & DATA)
        with out.branch(masks.may_have_any(boundaries), is_taken=False):
            out.emit("return")
        lengths = self.memory.least_lengths.items()
        fit = out.conjunction(out.compare("ge", n, out.constant(least)) for n, least in lengths)
        with out.branch(fit, is_taken=False):
            self.bailouts.append(out.emit("exit", target=self._scope))
        guards = [op for op in out.region.ops[count:] if op.name == "if"]
        out.region.ops = schedule(out.region.ops, guards)

    def _limit_waste(self) -> None:
        for number, branch in self._branches.items():
            sides = self._spent[number], self._spent[~number]
            wasted = min(sides) if self.masks.is_boundary(number) else max(sides)
            if wasted > _MAX_WASTED:
                raise RefusalError("every thread would have to run this costly branch", branch)

    def _lanes(self, value: Value) -> Lanes:
        if isinstance(value, Constant):
            return (self._out.constant(value.value, value.type),) * self._count
        return (value,) * self._count if isinstance(value, Parameter) else self._values[value]

    def _each(self, function: Callable[..., Value], *columns: Lanes) -> Lanes:
        """Apply `function` in every lane, but only once to the same operands."""
        rows = list(zip(*columns, strict=True)) if columns else [()] * self._count
        results = {row: function(*row) for row in dict.fromkeys(rows)}
        return tuple(results[row] for row in rows)

    def _region(self, ops: Sequence[Op], mask: Mask | None) -> Mask | None:
        """Returns the lanes that reach the end."""
        for op in ops:
            facts = self._facts.get(op)
            if mask is None or facts is None:
                return None
            self._out.location = op.location
            if cost := weight(op):
                self._spent.update(dict.fromkeys(mask - self._entered, cost))
            mask = _HANDLERS.get(op.name, Lockstep._pure)(self, op, facts, mask)
        return mask

    def _operands(self, op: Op) -> list[Lanes]:
        if any(value.type.is_pointer for value in op.operands):
            raise RefusalError("it computes with an array's address", op)
        return list(map(self._lanes, op.operands))

    def _pure(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        out = self._out
        if not DEFINITIONS[op.name].pure:
            raise RefusalError(_OBSTACLES.get(op.name, f"it uses `{op.name}`"), op)
        if op.result in self._pattern.indices:
            lanes = self._indices[self._pattern.indices[op.result]]
        elif facts.same_as is not None and _clamp(op) not in self._clamps:
            lanes = self._lanes(facts.same_as)
        else:
            kept = {key: value for key, value in op.attributes.items() if key not in _PROMISES}
            operands = self._operands(op)
            lanes = self._each(
                lambda *row: out.pure(op.name, row, op.result.type, **kept), *operands
            )
            if _clamp(op) and op.result.type is I64:
                lanes = self._unclamped(op, lanes, mask)
        self._values[op.result] = lanes
        return mask

    def _unclamped(self, op: Op, results: Lanes, mask: Mask) -> Lanes:
        """Drop a stencil's `max(c + 1, 0)`, `min(c + 1, n - 1)` or `(c + 1) % n` where `c + 1` is
        the index of a lane that runs only if it is under `n`, so that the loads are adjacent."""
        out, name, lanes = self._out, op.name, list(results)
        holds: list[Value] = [out.true] * self._count
        owners = {index: lane for lane, index in enumerate(self._indices[0])}
        for lane, (index, limit) in enumerate(zip(*self._operands(op), strict=True)):
            if index not in owners or self._tile.width == 1:
                continue
            if name == "max":
                lanes[lane] = index if limit is out.constant(0) else lanes[lane]
                continue
            is_inside = out.compare("lt", index, out.shifted(limit, name == "min"))
            if self.masks.requires(mask, owners[index], is_inside):
                lanes[lane], holds[lane] = index, is_inside
        self._require(mask, tuple(holds))
        return tuple(lanes)

    def _require(self, mask: Mask, passes: Lanes) -> None:
        """Bail out, at the next checkpoint, unless each lane of `mask` passes."""
        if set(passes) != {self._out.true}:
            self._checks.append((mask, passes))
            self._needed.append(mask)

    def _assembly(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        """Inline PTX with no effects. `first_cooperation` has ruled out any other."""
        out, types = self._out, [value.type for value in op.results]
        rows = list(zip(*self._operands(op), strict=True)) or [()] * self._count
        copies = {
            row: out.emit(op.name, row, types, **op.attributes) for row in dict.fromkeys(rows)
        }
        for at, result in enumerate(op.results):
            self._values[result] = tuple(copies[row].results[at] for row in rows)
            out.dependence.update(dict.fromkeys(self._values[result], DATA))
        return mask

    def _gpu_position(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        name, axis = op.attributes["name"], op.attributes["axis"]
        self._values[op.result] = self._each(
            lambda index: self._position(name, axis, index), self._indices[axis]
        )
        return mask

    def _check(self, op: Op, facts: OpFacts, mask: Mask) -> Mask | None:
        if op.name == "raise" or not facts.condition:
            self._require(
                mask, self._lanes(op.operands[0] if op.name == "check" else self._out.false)
            )
        return mask if op.name == "check" else None

    def _index(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        out, (positions, lengths) = self._out, self._operands(op)

        def wrapped(index: Value, length: Value) -> Value:
            if any(index in indices for indices in self._indices):
                return index
            is_negative = out.compare("lt", index, out.constant(0))
            return out.select(is_negative, out.pure("add", (index, length), I64), index)

        given = facts.operands[0]
        if op.attributes["wrap"] and (given is None or given.low < 0):
            positions = self._each(wrapped, positions, lengths)
        self._values[op.result] = positions
        if facts.same_as is None and not op.attributes.get("trusted"):
            # Of the positions that one lane has at constant distances, the two ends are checked.
            bases, offsets = zip(*map(out.split, positions), strict=True)
            seen = self._bounds.setdefault((mask, lengths, bases), [set() for _ in bases])
            for constants, offset in zip(seen, offsets, strict=True):
                constants.add(offset)
            self._needed.append(mask)
        return mask

    def _access(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        if op in self._pattern.local_accesses:
            return self._local_access(self._pattern.local_accesses[op], mask)
        access, memory = self._pattern.accesses[op], self.memory
        array = self._lanes(access.array)[0]
        columns = [self._lanes(subscript.position) for subscript in access.subscripts]
        rows = list(zip(*columns, strict=True)) or [()] * self._count
        found = {row: memory.place(access, array, row) for row in dict.fromkeys(rows)}
        places = tuple(found[row] for row in rows)
        if op.name == "load":
            self._values[op.result] = memory.load(access, places, mask)
        else:
            memory.write(access, places, list(map(self._lanes, op.operands[1:])), mask)
            self._needed.append(mask)
        if len(self._out.sources) > _MAX_OPS:
            raise RefusalError("its code would be too long", op, is_final=False)
        return mask

    def _local(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        self._locals[op.result] = self._rolled_loop, mask, {}
        return mask

    def _local_access(self, access: Access, mask: Mask) -> Mask:
        """Each lane's copy of a per-thread array is kept in SSA values, one for each element."""
        out, op, offset = self._out, access.op, access.offset
        for position, _, stride in access.subscripts:
            first, *others = set(self._lanes(position))
            if others or not (isinstance(first, Constant) and isinstance(stride, Constant)):
                raise RefusalError("it indexes a per-thread array at run time", op, is_final=False)
            offset += int(first.value * stride.value)
        loop, alive, elements = self._locals[access.array]
        old = elements.get(offset) or (out.zero(access.type),) * self._count
        if op.name == "load":
            self._values[op.result] = old
        elif loop is self._rolled_loop:
            chosen = self.masks.lanes(mask - alive)
            elements[offset] = self._each(out.select, chosen, self._lanes(op.operands[1]), old)
        else:
            raise RefusalError("a long loop writes a per-thread array", op, is_final=False)
        return mask

    def _checkpoint(self) -> None:
        """End a stretch of straight-line code: emit its loads, and bail out if anything failed."""
        out, masks, memory = self._out, self.masks, self.memory
        location, first = out.location, memory.emit_loads()
        ops = out.region.ops[self._start :]
        # Finishing one lane's result before the next one's takes the fewest registers.
        used = {value for op in ops for value in op.operands}
        results = (op for op in ops if used.isdisjoint(op.results))
        out.region.ops[self._start :] = schedule(ops, [*first, *results])
        out.location = location
        checks = self._checks
        for (mask, lengths, bases), offsets in self._bounds.items():
            least, most = (tuple(map(out.shifted, bases, map(f, offsets))) for f in (min, max))
            for ends in dict.fromkeys((least, most)):
                checks.append((mask, self._compared("ge", ends, self._lanes(out.constant(0)))))
            checks.append((mask, self._compared("lt", most, lengths)))
        hazard = out.disjunction(memory.hazards)
        is_clear = out.conjunction([out.negation(hazard), *(masks.every(c) for _, c in checks)])
        if is_clear is not out.true:
            # At an array's edge, a check may well fail in a lane that is masked off.
            with out.branch(is_clear, is_taken=False):
                failures = [
                    out.conjunction((is_active, out.negation(passes)))
                    for mask, lanes in checks
                    for is_active, passes in zip(masks.lanes(mask), lanes, strict=True)
                ]
                with out.branch(out.negation(out.disjunction([hazard, *failures])), False):
                    self.bailouts.append(out.emit("exit", self._state, target=self._scope))
        self._checks, self._bounds, memory.hazards = [], {}, []
        self._start = len(out.region.ops)

    def _compared(self, predicate: str, left: Lanes, right: Lanes) -> Lanes:
        return self._each(lambda a, b: self._out.compare(predicate, a, b), left, right)

    def _if(self, op: Op, facts: OpFacts, mask: Mask) -> Mask | None:
        if facts.condition is not None:
            return self._region(op.regions[not facts.condition].ops, mask)
        lanes, ends = self._lanes(op.operands[0]), []
        for truth, region in zip((True, False), op.regions, strict=True):
            side = self.masks.narrowed(mask, lanes, truth)
            self._branches.update(dict.fromkeys((side or mask) - mask, op))
            ends.append(self._region(region.ops, side))
        return self.masks.union([end for end in ends if end is not None])

    def _jump(self, op: Op, facts: OpFacts, mask: Mask) -> None:
        if op.target in self._outside:
            raise RefusalError("its threads may leave a loop at different times", op)
        self._jumps[op.target].append((mask, self._operands(op)))

    def _joined(self, op: Op, mask: Mask) -> tuple[Mask | None, list[Lanes]]:
        """Run `op`'s body. Returns the lanes that jump to `op`, and the phis of their operands."""
        self._jumps[op] = []
        self._region(op.body.ops, mask)
        jumps = self._jumps.pop(op)
        if not jumps:
            return None, []
        later, values = jumps[-1]
        for taken, operands in reversed(jumps[:-1]):
            chosen = self.masks.lanes(taken - later)
            pairs = zip(operands, values, strict=True)
            values = [self._each(self._out.select, chosen, *pair) for pair in pairs]
            later &= taken
        return self.masks.union([taken for taken, _ in jumps]), values

    def _scope_op(self, op: Op, facts: OpFacts, mask: Mask) -> Mask | None:
        after, values = self._joined(op, mask)
        self._values.update(zip(op.results, values, strict=False))
        return after

    def _iteration(
        self, loop: Op, mask: Mask, counter: Lanes, values: list[Lanes]
    ) -> tuple[Mask | None, list[Lanes]]:
        self._values.update(zip(loop.body.arguments, (counter, *values), strict=True))
        self._loops.append(loop)
        after, results = self._joined(loop, mask)
        self._loops.pop()
        return after, results or values

    def _for(self, loop: Op, facts: OpFacts, mask: Mask) -> Mask | None:
        out = self._out
        starts, stops, steps, *values = self._operands(loop)
        ends = list(zip(map(out.split, starts), map(out.split, stops), strict=True))
        lengths = [stop - start for (_, start), (_, stop) in ends]
        bases = {(first, last) for (first, _), (last, _) in ends}
        is_bounded = all(
            bounds and max(map(abs, bounds)) < _COUNTER_LIMIT
            for bounds in facts.operands[:RANGE_OPERANDS]
        )
        if len(set(steps)) > 1 or not is_bounded or starts[0].type is not I64:
            raise RefusalError("this loop's bounds may differ between threads", loop)
        is_constant = isinstance(steps[0], Constant) and all(a is b for a, b in bases)
        if is_constant and len(set(lengths)) == 1 and (step := out.split(steps[0])[1]):
            trips = range(0, lengths[0], step)[: _MAX_UNROLLED + 1]
            size = len(trips) * max(_size(loop.body), 0.25) * self._count
            if size <= _MAX_UNROLLED:
                after: Mask | None = mask
                for offset in trips:
                    if after is not None:
                        counter = tuple(out.shifted(start, offset) for start in starts)
                        after, values = self._iteration(loop, after, counter, values)
                self._values.update(zip(loop.results, values, strict=True))
                return after
        if len(bases) > 1:
            raise RefusalError("this loop's bounds differ between threads", loop)
        by = facts.operands[2]
        if not by or not (by.low > 0 or (by.high < 0 and len(set(lengths)) == 1)):
            raise RefusalError("this loop may count either way", loop, is_final=False)
        self._rolled(loop, mask, lengths)
        return mask

    def _rolled(self, loop: Op, mask: Mask, lengths: list[int]) -> None:
        """One loop for all lanes, which runs only if some lane is active.

        It follows the lane with the longest range. An unrolled copy runs for as long as every
        lane is in range, and then a remainder loop masks off those that have finished.
        """
        out, masks, memory = self._out, self.masks, self.memory
        if self._count > 1 and any(masks.dependence(n) & DATA for n in mask):
            raise RefusalError("the data decide which threads run this loop", loop)
        accesses = [a for a in self._pattern.accesses.values() if loop in a.loops]
        if not accesses:
            raise RefusalError("this loop only computes, so its threads share nothing", loop)
        self._checkpoint()
        if written := [access.array for access in accesses if access.op.name != "load"]:
            is_stale = any(may_overlap(a, b) for a in written for b in memory.arrays_read)
            if self._loops or self.resumed or memory.writes or is_stale:
                reason = "this loop writes memory that other code may access"
                raise RefusalError(reason, loop, is_final=False)
            self.resumed = loop
        self._needed.append(mask)
        starts, stops, (step, *_), *values = self._operands(loop)
        leader = lengths.index(max(lengths))
        start, stop, spread = starts[leader], stops[leader], max(lengths) - min(lengths)
        shifts = [out.split(value)[1] - out.split(start)[1] for value in starts]
        factor = unroll_factor(loop, accesses, self._count, _size(loop.body))
        state = [start, *(value for lanes in values for value in lanes)]

        def iterate(counter: Value, flat: Sequence[Value], copies: int, is_masked: bool) -> Lanes:
            """Returns the next counter, and then the carried values."""
            given = self._grouped(flat)
            self._note_progress(loop, start, counter, flat)
            for _ in range(copies):
                counters = tuple(out.shifted(counter, shift) for shift in shifts)
                in_range = self._compared("lt", counters, stops) if is_masked else ()
                inner = masks.narrowed(mask, in_range) if is_masked else mask
                results = (
                    given if inner is None else self._iteration(loop, inner, counters, given)[1]
                )
                if is_masked:
                    pairs = zip(results, given, strict=True)
                    results = [self._each(out.select, in_range, *pair) for pair in pairs]
                given, counter = results, out.pure("add", (counter, step), I64)
            self._checkpoint()
            if written:
                memory.flush()
            return counter, *(value for lanes in given for value in lanes)

        is_needed = out.disjunction(masks.lanes(mask))
        guard = out.emit("scope", (), [value.type for value in state], regions=[Region()])
        outside = self._outside, self._rolled_loop
        self._outside, self._rolled_loop = set(self._jumps), loop
        saved, self._spent, self._entered = (self._spent, self._entered), Counter(), mask
        with out.inside(guard.body):
            with out.branch(is_needed, is_taken=False):
                out.emit("exit", state, target=guard)
            if factor > 1:
                reach = out.shifted(out.pure("mul", (step, out.constant(factor - 1)), I64), spread)
                bounds = out.pure("sub", (stop, reach), I64), step
                state = self._emit_loop(state, *bounds, factor, False, iterate)
            state = self._emit_loop(state, stop, step, 1, spread > 0, iterate)
            out.emit("exit", state, target=guard)
        self._limit_waste()
        (self._outside, self._rolled_loop), self._start = outside, len(out.region.ops)
        self._spent, self._entered = saved
        out.dependence.update(dict.fromkeys(guard.results, DATA))
        self._note_progress(loop, start, guard.results[0], guard.results[1:])
        self._values.update(zip(loop.results, self._grouped(guard.results[1:]), strict=True))

    def _emit_loop(
        self,
        state: list[Value],
        stop: Value,
        step: Value,
        copies: int,
        is_masked: bool,
        iterate: Callable[[Value, Sequence[Value], int, bool], Lanes],
    ) -> list[Value]:
        """`state` and the result are the counter, and then the carried values."""
        out, types = self._out, [value.type for value in state]
        stride = out.pure("mul", (step, out.constant(copies)), I64)
        body = Region([Value(type) for type in (I64, *types)])
        counter, _, *values = body.arguments
        op = out.emit("for", [state[0], stop, stride, *state], types, regions=[body], unrolled=True)
        for value in (counter, op.results[0]):
            out.multiples[value] = min(out.multiple(state[0]), out.multiple(stride))
            out.dependence[value] = out.dependence.get(state[0], 0) & (BOUNDS | DATA)
        out.dependence.update(dict.fromkeys((*values, *op.results[1:]), DATA))
        with out.inside(body):
            self._start = 0
            out.emit("continue", iterate(counter, values, copies, is_masked), target=op)
        return op.results

    def _grouped(self, flat: Sequence[Value]) -> list[Lanes]:
        return [tuple(flat[at : at + self._count]) for at in range(0, len(flat), self._count)]

    def _note_progress(self, loop: Op, start: Value, counter: Value, flat: Sequence[Value]) -> None:
        if loop is self.resumed:
            self._state = [self._out.true, self._out.pure("sub", (counter, start), I64), *flat]


_OBSTACLES = {
    "loop": "it has a `while` loop, in which threads diverge",
    "recursion": "it is recursive",
}
_HANDLERS: dict[str, Callable[[Lockstep, Op, OpFacts, Mask], Mask | None]] = {
    "target.asm": Lockstep._assembly,
    "gpu.position": Lockstep._gpu_position,
    # An access computes its own address, and the fallback keeps the requirements.
    **dict.fromkeys(("offset", "gpu.require"), lambda self, op, facts, mask: mask),
    "local": Lockstep._local,
    "index": Lockstep._index,
    "if": Lockstep._if,
    "scope": Lockstep._scope_op,
    "for": Lockstep._for,
    **dict.fromkeys(("check", "raise"), Lockstep._check),
    **dict.fromkeys(("load", "store", "gpu.atomic"), Lockstep._access),
    **dict.fromkeys(("exit", "continue", "return"), Lockstep._jump),
}


def _clamp(op: Op) -> Hashable:
    """What the clamps or remainders of a stencil's indices along one axis have in common."""
    if op.name not in ("min", "max", "mod"):
        return None
    limit = op.operands[1]
    return op.name, limit.value if isinstance(limit, Constant) else limit


def _size(region: Region) -> float:
    """The weight of a region's operations, with its loops of constant length unrolled."""
    total = 0.0
    for op in region.ops:
        bounds = [int(v.value) for v in op.operands[:RANGE_OPERANDS] if isinstance(v, Constant)]
        is_counted = op.name == "for" and len(bounds) == RANGE_OPERANDS and bounds[2]
        trips = len(range(*bounds)[:_MAX_UNROLLED]) if is_counted else 8 if op.name == "for" else 1
        total += weight(op) + trips * sum(map(_size, op.regions))
    return total
