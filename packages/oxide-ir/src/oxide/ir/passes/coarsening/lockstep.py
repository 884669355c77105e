"""Runs a kernel's body for all lanes of a tile at once, by if-conversion.

Branches become masks, and their phis become selects. A check does not raise here: if it fails in an
active lane, the tile *bails out* to the scalar fallback, which runs each logical thread in turn.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from oxide.ir.analysis import OpFacts, Ranges
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import Constant, Op, Parameter, Region, Value
from oxide.ir.passes.coarsening.accesses import ACCESSES, Access, Pattern, RefusalError, weight
from oxide.ir.passes.coarsening.addressing import Place
from oxide.ir.passes.coarsening.edges import Interior, interior_of
from oxide.ir.passes.coarsening.masks import Mask, Masks, shared
from oxide.ir.passes.coarsening.memory import Memory, schedule
from oxide.ir.passes.coarsening.numbering import DATA, Lanes, Numbering
from oxide.ir.passes.coarsening.staging import Stager
from oxide.ir.passes.coarsening.tiles import Tile
from oxide.ir.types import I32, I64

PROMISES = ("exact", "nonnegative", "unbounded", "near")
"""They were proved for the lanes that are active, and the others compute too."""
_MAX_OPS = 12000
_MAX_WASTED = 100
"""The most instructions that a lane may spend on branches that it does not take."""
_OBSTACLES = {
    "loop": "it has a `while` loop, in which threads diverge",
    "recursion": "it is recursive",
}

Position = Callable[[str, int, Value], Value]
"""Gives a `gpu.position` from its name, its axis, and the logical thread's index along that."""


class Lockstep(ABC):
    """Emits one tile's code into a scope, which it exits only to bail out.

    Attributes:
        resumed: The loop that writes memory, if there is one. A tile may bail out after some of its
            iterations, so the scope gives: whether the loop has started, how far its counter has
            moved, and each carried value for each lane.
        has_reading_loop: Whether some loop that only reads memory is not unrolled in full.
        is_pipelined: Whether some loop loads an iteration early.
        stager: What may stage the stores at the tile's end.
    """

    def __init__(
        self, out: Numbering, pattern: Pattern, ranges: Ranges, tile: Tile, position: Position
    ) -> None:
        self._out, self._pattern, self._facts = out, pattern, ranges.op_facts
        self._tile, self._count, self._position = tile, tile.lanes, position
        self.masks = Masks(out, tile.lanes)
        self.memory = Memory(out, self.masks, self._interior, tile.fetches_lines)
        self.resumed: Op | None = None
        self.has_reading_loop = self.is_pipelined = False
        self.stager: Stager | None = None
        self.bailouts: list[Op] = []
        self._values: dict[Value, Lanes] = {}
        self._jumps: dict[Op | None, list[tuple[Mask, list[Lanes]]]] = {None: []}
        self._checks: list[tuple[Mask, Lanes]] = []
        self._bounds: dict[tuple[Mask, Lanes, tuple[Value | None, ...]], list[set[int]]] = {}
        self._state: list[Value] = []
        self._early: set[Value] = set()
        """The values that their loop should load an iteration early."""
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
        self._handlers: dict[str, Callable[[Op, OpFacts, Mask], Mask | None]] = {
            "target.asm": self._assembly,
            "gpu.position": self._gpu_position,
            # An access computes its own address, and the fallback keeps the requirements.
            **dict.fromkeys(("offset", "gpu.require"), lambda op, facts, mask: mask),
            "local": self._local,
            "index": self._index,
            "fits": self._fits,
            "if": self._if,
            "scope": self._scope_op,
            "for": self._for,
            **dict.fromkeys(("check", "raise"), self._check),
            **dict.fromkeys(ACCESSES, self._access),
            **dict.fromkeys(("exit", "continue", "return"), self._jump),
        }
        self._clamps = {_clamp(op) for op, facts in self._facts.items() if not facts.same_as}
        self._clamps.discard(None)
        """Where a stencil clamps some indices, it clamps all, so that its lanes share them."""

    def run(self, body: Region, scope: Op, indices: list[Lanes], exists: list[Lanes]) -> None:
        """`indices` has the lanes' logical index along each axis, and `exists` their conditions."""
        self._scope, self._indices = scope, indices
        mask: Mask | None = frozenset()
        for condition in exists:
            mask = self.masks.narrowed(mask or frozenset(), condition)
        self._region(body.ops, mask)
        self._checkpoint()
        self._limit_waste()
        self.memory.flush(self.stager)

    def finish(self, least_lengths: Mapping[Value, int]) -> None:
        """Add the entry's tests: return if no lane has work, and bail out if an axis is short."""
        out, masks, count = self._out, self.masks, len(self._out.region.ops)
        common = shared(self._needed) if self._needed else frozenset()
        boundaries = frozenset(n for n in common if not masks.dependence(n) & DATA)
        with out.branch(masks.may_have_any(boundaries), is_taken=False):
            out.emit("return")
        lengths = least_lengths.items()
        fit = out.conjunction(out.compare("ge", n, out.constant(least)) for n, least in lengths)
        with out.branch(fit, is_taken=False):
            self.bailouts.append(out.emit("exit", target=self._scope))
        guards = [op for op in out.region.ops[count:] if op.name == "if"]
        out.region.ops = schedule(out.region.ops, guards)
        out.emit("return")
        self._scope.results = [Value(value.type) for value in self._state]
        for jump in self.bailouts:
            jump.operands = jump.operands or [out.zero(value.type) for value in self._state]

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
            mask = self._handlers.get(op.name, self._pure)(op, facts, mask)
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
            kept = {key: value for key, value in op.attributes.items() if key not in PROMISES}
            operands = self._operands(op)
            lanes = self._each(
                lambda *row: out.pure(op.name, row, op.result.type, **kept), *operands
            )
        self._values[op.result] = lanes
        return mask

    def _interior(self, subscript: Value, mask: Mask) -> Interior | None:
        """What a subscript with a boundary condition is away from the edges."""
        column = self._indices[0][0]
        if self._tile.width == 1 or (base := self._out.split(column)[0]) is None:
            return None
        found = (
            interior_of(self._out, subscript, base, n) for n in self.masks.limits(mask, column)
        )
        return next(filter(None, found), None)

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
            # An index from the data is seldom negative. If it is, the tile bails out.
            is_data = out.dependence.get(index, 0) & DATA and not op.attributes.get("trusted")
            if is_data or any(index in indices for indices in self._indices):
                return index
            is_negative = out.compare("lt", index, out.constant(0))
            return out.select(is_negative, out.pure("add", (index, length), I64), index)

        given, length = facts.operands
        is_checked = facts.same_as is None and not op.attributes.get("trusted")
        cast = self._pattern.sources.get(op.operands[0])
        is_widened = cast and cast.name == "cast" and cast.operands[0].type is I32
        if is_checked and cast and is_widened and length and I32.holds(length.high):
            # If this passes the check, then so does the i32, and the two are equal.
            positions = self._in_64_bits(cast.operands[0])
        elif op.attributes["wrap"] and (given is None or given.low < 0):
            positions = self._each(wrapped, positions, lengths)
        self._values[op.result] = positions
        if is_checked:
            # Of the positions that one lane has at constant distances, the two ends are checked.
            bases, offsets = zip(*map(out.split, positions), strict=True)
            seen = self._bounds.setdefault((mask, lengths, bases), [set() for _ in bases])
            for constants, offset in zip(seen, offsets, strict=True):
                constants.add(offset)
            self._needed.append(mask)
        return mask

    def _in_64_bits(self, value: Value) -> Lanes:
        """An i32 that is a sum, added up with no wrapping, so that adjacent lanes have one base."""
        out, op = self._out, self._pattern.sources.get(value)
        if op and op.name in ("add", "sub"):
            terms = map(self._in_64_bits, op.operands)
            return self._each(lambda *row: out.pure(op.name, row, I64), *terms)
        if op and op.name == "cast" and op.operands[0].type is I64:
            return self._lanes(op.operands[0])
        return self._each(lambda lane: out.pure("cast", (lane,), I64), self._lanes(value))

    def _fits(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        """Speculate that a sum of i32s does not overflow, which the tile tests at its corners."""
        out, name = self._out, op.attributes["operation"]
        if op.operands[0].type is not I32 or name not in ("add", "sub") or self._count < 3:
            return self._pure(op, facts, mask)
        terms = list(map(self._in_64_bits, op.operands))
        total = self._each(lambda *row: out.pure(name, row, I64), *terms)
        for lanes in (*terms, total):
            for predicate, bound in zip(("ge", "le"), I32.bounds, strict=True):
                limit = self._lanes(out.constant(bound))
                self._require(mask, self._compared(predicate, lanes, limit))
        self._values[op.result] = self._lanes(out.true)
        return mask

    def _access(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        if op in self._pattern.local_accesses:
            return self._local_access(self._pattern.local_accesses[op], mask)
        access, memory = self._pattern.accesses[op], self.memory
        places = self._places(access, mask)
        if op.name == "load":
            self._values[op.result] = memory.load(access, places, mask)
        else:
            memory.write(access, places, list(map(self._lanes, op.operands[1:])), mask)
            self._needed.append(mask)
        if len(self._out.sources) > _MAX_OPS:
            raise RefusalError("its code would be too long", op, is_final=False)
        return mask

    def _places(self, access: Access, mask: Mask) -> tuple[Place, ...]:
        array = self._lanes(access.array)[0]
        columns = [self._lanes(subscript.position) for subscript in access.subscripts]
        rows = list(zip(*columns, strict=True)) or [()] * self._count
        found = {row: self.memory.place(access, array, row, mask) for row in dict.fromkeys(rows)}
        return tuple(found[row] for row in rows)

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
        location, first = out.location, memory.emit_loads(self._rolled_loop is not None)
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

    @abstractmethod
    def _for(self, loop: Op, facts: OpFacts, mask: Mask) -> Mask | None:
        """Returns the lanes that go on after the loop."""

    def _scope_op(self, op: Op, facts: OpFacts, mask: Mask) -> Mask | None:
        after, values = self._joined(op, mask)
        self._values.update(zip(op.results, values, strict=False))
        return after


def _clamp(op: Op) -> Hashable:
    """What the clamps or remainders of a stencil's indices along one axis have in common."""
    if op.name not in ("min", "max", "mod"):
        return None
    limit = op.operands[1]
    return op.name, limit.value if isinstance(limit, Constant) else limit
