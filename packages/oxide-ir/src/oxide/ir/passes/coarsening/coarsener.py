"""Emits a kernel's code for a tile, and for a plain kernel tries tiles until one fits."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from oxide.ir.analysis import Quantity, ShapeGuard, integer_ranges, requirements
from oxide.ir.builder import Builder
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS
from oxide.ir.dialects.gpu import WARP_SIZE
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.passes.check_elimination import simplify
from oxide.ir.passes.cleanup import eliminate_common_subexpressions, remove_dead_code
from oxide.ir.passes.coarsening.accesses import Pattern, RefusalError
from oxide.ir.passes.coarsening.loops import LoopingLockstep
from oxide.ir.passes.coarsening.numbering import BOUNDS, DATA, Numbering
from oxide.ir.passes.coarsening.prefetching import prefetch_ahead, streamed_loads
from oxide.ir.passes.coarsening.staging import Stager
from oxide.ir.passes.coarsening.tiles import STREAMING_LANES, Limits, Planner, Tile, shares_loads
from oxide.ir.passes.versioning import clone
from oxide.ir.types import BOOL, F64, I32, I64

_MAX_INDEX = 2**31 - 2**23
"""A launch has under 2^31 - 2^24 logical threads along an axis, and tiles overhang a little."""
_SECTOR = 32
_LEAST_THREADS = 384
"""That an SM must have registers for, which leaves each thread 168."""


class Coarsener(ABC):
    """Emits the code of one tile after another, and then makes the last one the kernel's body."""

    def __init__(self, kernel: Kernel, needs_block: bool = False) -> None:
        eliminate_common_subexpressions(kernel)
        remove_dead_code(kernel)
        self._kernel = kernel
        self._example: Mapping[Quantity, int] = dict(kernel.attributes.get("example", ()))
        self._ranges = integer_ranges(kernel, self._example)
        self._pattern = Pattern(kernel, self._ranges)
        self._axes = requirements(kernel).index_dims
        limits = {"grid": I32.bounds[1], "block": 1024}
        self._geometry = [
            Parameter(I64, {"name": f"{name}_{axis}", "range": (1, limit)})
            for name, limit in limits.items()
            for axis in "xyz"
        ]
        self._guards = list(self._ranges.shape_guards)
        self._block = kernel.attributes.get("block")
        if not self._block and (needs_block or self._pattern.reads_geometry):
            self._block = self._assumed_block()

    def _assumed_block(self) -> list[int] | None:
        """If the kernel reads its geometry, a constant block shows which accesses are aligned."""
        quantities = [("block_dim", axis) for axis in range(3)]
        if not self._example.keys() >= set(quantities):
            return None
        for quantity in quantities:
            length = self._example[quantity]
            self._guards += (ShapeGuard(((quantity, s),), -s * length) for s in (1, -1))
        return [self._example[quantity] for quantity in quantities]

    def _emit(self, tile: Tile) -> LoopingLockstep:
        self._body, self._tile = Region(), tile
        out = self._out = Numbering(self._body)
        out.location = self._location = self._kernel.body.ops[-1].location
        lengths = (p for p in self._kernel.parameters if "range" in p.attributes)
        out.dependence.update(dict.fromkeys(lengths, BOUNDS))
        self._origin = [self._first_index(tile, axis) for axis in range(3)]
        indices = [
            tuple(out.shifted(self._origin[axis], offset[axis]) for offset in tile.offsets)
            for axis in range(3)
        ]
        exists = [
            tuple(out.compare("lt", index, self._threads(axis)) for index in indices[axis])
            for axis in range(3)
            if tile.shape[axis] * tile.block[axis] > 1
        ]
        lockstep = self._lockstep(tile)
        self._scope = out.emit("scope", regions=[Region()])
        with out.inside(self._scope.body):
            lockstep.run(self._kernel.body, self._scope, indices, exists)
            lockstep.finish(self._unguarded(lockstep.memory.least_lengths))
        return lockstep

    @abstractmethod
    def _lockstep(self, tile: Tile) -> LoopingLockstep:
        """Emit whatever comes before the tile's code, and give the object that emits that."""

    def _emit_fallback(self, tile: Tile, resumed: Op | None) -> None:  # noqa: B027
        """Emit what a tile runs when it bails out."""

    def _unguarded(self, least_lengths: Mapping[Value, int]) -> dict[Value, int]:
        """Make shape guards of the lengths that speculative loads need. Returns the others.

        Were the kernel to test them, an unused dummy array would send every tile to the fallback.
        """
        positions: dict[Value, int] = {p: at for at, p in enumerate(self._kernel.parameters)}
        known = {n: least for n, least in least_lengths.items() if positions[n] in self._example}
        self._length_guards = [ShapeGuard(((positions[n], 1),), -known[n]) for n in known]
        if not all(guard.holds(self._example) for guard in self._length_guards):
            raise RefusalError("one of its arrays is too short to load ahead from", is_final=False)
        return {length: least for length, least in least_lengths.items() if length not in known}

    def _first_index(self, tile: Tile, axis: int) -> Value:
        """The logical index of the tile's first lane."""
        out = self._out
        if axis >= self._axes:
            return out.constant(0)
        steps = {"block_idx": tile.shape[axis] * tile.block[axis]}
        if tile.block[axis] > 1:
            steps["thread_idx"] = (tile.width, tile.rows, tile.planes)[axis]
        index: Value = out.constant(0)
        for name, step in steps.items():
            distance = out.pure("mul", (out.physical(name, axis), out.constant(step)), I64)
            index = out.pure("add", (index, distance), I64)
        return self._bounded(index)

    def _bounded(self, index: Value) -> Value:
        """The same value, with the promise that it fits 32 bits."""
        out = self._out
        operands = index, out.constant(_MAX_INDEX)
        result = out.pure("index", operands, I64, axis=None, wrap=False, trusted=True)
        out.multiples[result] = out.multiple(index)
        return result

    def _threads(self, axis: int) -> Value:
        lengths = self._geometry[axis], self._block_length(axis)
        return self._bounded(self._out.pure("mul", lengths, I64))

    def _block_length(self, axis: int) -> Value:
        return self._out.constant(self._block[axis]) if self._block else self._geometry[3 + axis]

    def _position(self, name: str, axis: int, index: Value) -> Value:
        """A `gpu.position` of the logical thread with that index along the axis."""
        if name in ("grid_dim", "block_dim"):
            return self._geometry[axis] if name == "grid_dim" else self._block_length(axis)
        operation = "floordiv" if name == "block_idx" else "mod"
        result = self._out.pure(operation, (index, self._block_length(axis)), I64)
        self._out.dependence[result] = self._out.dependence[
            self._out.split(result)[0] or result
        ] = BOUNDS
        return result

    def _registers(self) -> int:
        """About how many registers the tile's data need at once."""
        first: dict[Value, int] = {}
        last: dict[Value, int] = {}
        ops = list(self._scope.body.walk())
        for time, op in enumerate(ops):
            if op.name != "exit" or op.target is not self._scope:
                last.update(dict.fromkeys(op.operands, time))
            inner = sum(1 for region in op.regions for _ in region.walk())
            first.update(dict.fromkeys(op.results, time + inner))
            first.update({value: time for region in op.regions for value in region.arguments})
        packed = {v for op in ops if op.name == "load" and len(op.results) > 1 for v in op.results}
        changes = [0.0] * (len(ops) + 1)
        for value, start in first.items():
            # A base plus a constant becomes part of an address, or is needed only at an edge.
            is_own = value.type is not BOOL and self._out.split(value)[0] is value
            if is_own and self._out.dependence.get(value, 0) & DATA:
                # A vector's narrow elements stay packed, and most integers are narrowed to 32 bits.
                size = value.type.size / 4 if value in packed or value.type is F64 else 1
                changes[start] += size
                changes[max(last.get(value, start), start)] -= size
        return int(max(itertools.accumulate(changes)))

    def _install(self, tile: Tile, lockstep: LoopingLockstep, min_blocks: int | None) -> None:
        kernel, out = self._kernel, self._out
        simplify(kernel, self._ranges)
        self._guards += self._length_guards
        out.location = self._location
        self._emit_fallback(tile, lockstep.resumed)
        out.emit("return")
        kernel.body = self._body
        kernel.parameters += self._geometry
        remove_dead_code(kernel)
        self._sink_into_unlikely_paths()
        kernel.attributes |= {
            "tile": tile.shape,
            "block": tile.block,
            "min_blocks": min_blocks,
            "max_blocks": None,
            "coarsening": tuple(_describe(lockstep)),
            "shape_guards": (*kernel.attributes.get("shape_guards", ()), *map(tuple, self._guards)),
            # Later passes see the physical geometry, of which the example says nothing.
            "example": tuple(item for item in self._example.items() if isinstance(item[0], int)),
        }

    def _sink_into_unlikely_paths(self) -> None:
        """Recompute there the lanes' own indices and masks, if a whole tile has no use for them."""
        likely: list[Op] = []
        unlikely: list[Region] = []

        def divide(region: Region) -> None:
            for op in region.ops:
                likely.append(op)
                count = 1 if "likely" in op.attributes else None
                unlikely.extend(op.regions[1:] if count else ())
                for nested in op.regions[:count]:
                    divide(nested)

        divide(self._scope.body)
        needed: set[Value] = set()
        sunk: list[Op] = []
        for op in reversed(likely):
            if self._is_cheap_to_sink(op) and op.result not in needed:
                sunk.append(op)
            else:
                needed.update(op.operands)
        for region in unlikely:
            used, ops = {value for op in region.walk() for value in op.operands}, []
            for op in sunk:
                if op.result in used:
                    used.update(op.operands)
                    ops.append(op)
            copies: dict[Value, Value] = {}
            clones = [clone(op, copies, {}) for op in reversed(ops)]
            for op in region.walk():
                op.operands = [copies.get(value, value) for value in op.operands]
            region.ops[:0] = clones
        remove_dead_code(self._kernel)

    def _is_cheap_to_sink(self, op: Op) -> bool:
        """Whether that keeps none of the data alive, other than the base of an index."""
        out = self._out
        if not DEFINITIONS[op.name].pure or op.result.type.is_float:
            return False
        is_of_index = op.name in ("add", "compare") and op.operands[0].type is I64
        is_shifted = is_of_index and any(out.split(v)[1] for v in (op.result, op.operands[0]))
        return is_shifted or not out.dependence.get(op.result, 0) & DATA


class ThreadCoarsener(Coarsener):
    """Coarsens a plain kernel."""

    def run(self) -> None:
        accesses = list(self._pattern.accesses.values())
        planner = Planner(accesses, Limits(*self._kernel.attributes["coarsen"]), self._axes)
        while True:
            tile = planner.tile()
            try:
                lockstep = self._emit(tile)
            except RefusalError as refusal:
                if refusal.is_final or not planner.shrink(tile):
                    raise
                continue
            memory = lockstep.memory
            if planner.reshape(tile, memory.traffic, memory.is_scattered):
                continue
            is_large = planner.is_oversized(tile, memory.traffic)
            if not ((is_large or self._registers() > planner.registers) and planner.shrink(tile)):
                break
        traffic = memory.traffic
        moved = [
            sum(count for (_, kind), count in traffic.items() if kind in kinds)
            for kinds in (("loaded", "stored"), ("loads", "stores"))
        ]
        # Unrolling lets loads overlap. But stores that are a sector apart are slower back to back.
        looped = [access for access in accesses if access.loops]
        is_sparse = any(a.op.name == "store" and a.slopes.get(0, 0) > _SECTOR for a in looped)
        is_unrolled = (
            bool(looped) and not lockstep.resumed and (tile.is_latency_bound or not is_sparse)
        )
        is_staged = lockstep.stager and lockstep.stager.arrays
        if tile.lanes == 1 and moved[0] == moved[1] and not (is_unrolled or is_staged):
            raise RefusalError("its threads have no accesses to merge or share", is_final=False)
        # Left to itself, ptxas saves registers by starting a loop's loads one at a time.
        has_reuse = shares_loads(accesses) and not any(access.is_shifted for access in accesses)
        is_greedy = tile.lanes == 1 or (lockstep.has_reading_loop and has_reuse)
        threads = 0 if tile.is_latency_bound else _LEAST_THREADS
        min_blocks = max(threads // math.prod(tile.block), 1) if is_greedy else None
        self._install(tile, lockstep, min_blocks)

    def _lockstep(self, tile: Tile) -> LoopingLockstep:
        out, pattern, options = self._out, self._pattern, self._kernel.attributes
        lockstep = LoopingLockstep(out, pattern, self._ranges, tile, self._position)
        if Limits(*options["coarsen"]).lanes >= STREAMING_LANES:
            for access in streamed_loads(pattern, self._axes):
                prefetch_ahead(out, access, tile, self._origin)
            # Aggregated atomics have votes of their own, which the fallback's threads reach too.
            has_atomics = any(op.name == "gpu.atomic" for op in pattern.accesses)
            if options.get("stage_stores") and tile.block[0] % WARP_SIZE == 0 and not has_atomics:
                lockstep.stager = Stager(out, self._origin, tile.width, tile.block)
        return lockstep

    def _emit_fallback(self, tile: Tile, resumed: Op | None) -> None:
        """A loop that runs the scalar kernel for each lane, and so raises exactly as that does."""
        out, lane = self._out, Value(I64)
        bounds = [out.constant(number) for number in (0, tile.lanes, 1)]
        loop = out.emit("for", bounds, regions=[Region([lane])], fallback=True)
        with out.inside(loop.body):
            rest, digits = lane, []
            for length in map(out.constant, (tile.width, tile.repeats, tile.rows, tile.planes)):
                digits.append(out.pure("mod", (rest, length), I64))
                rest = out.pure("floordiv", (rest, length), I64)
            gap = out.pure("mul", (digits[1], out.constant(tile.block[0] * tile.width)), I64)
            offsets = out.pure("add", (gap, digits[0]), I64), *digits[2:]
            indices = [
                out.pure("add", pair, I64) for pair in zip(self._origin, offsets, strict=True)
            ]
            exists = (out.compare("lt", indices[axis], self._threads(axis)) for axis in range(3))
            with out.branch(out.conjunction(exists), is_taken=False):
                out.emit("continue", target=loop)
            out.emit("gpu.logical_position", [*indices, *map(self._block_length, range(3))])
            renamed = {value: indices[axis] for value, axis in self._pattern.indices.items()}
            for op in self._kernel.body.walk():
                if op.name == "gpu.position":
                    name, axis = op.attributes["name"], op.attributes["axis"]
                    renamed[op.result] = self._position(name, axis, indices[axis])
            self._move(self._kernel.body.ops, renamed, loop, resumed)

    def _move(
        self, ops: Sequence[Op], renamed: Mapping[Value, Value], loop: Op, resumed: Op | None
    ) -> None:
        """Move the scalar kernel's operations into the fallback's `loop`."""
        out = self._out
        for op in ops:
            op.operands = [renamed.get(value, value) for value in op.operands]
            if op.name == "return":
                op.name, op.target, op.attributes = "continue", loop, {}
            elif op.name == "for":
                op.attributes["fallback"] = True
            if op is resumed:
                _resume(out, op, loop, self._scope.results)
            for region in op.regions:
                inner, region.ops = region.ops, []
                with out.inside(region):
                    self._move(inner, renamed, loop, resumed)
            out.region.ops.append(op)


def _resume(out: Builder, loop: Op, lanes: Op, state: Sequence[Value]) -> None:
    """Start `loop` where the tile left it, with this lane's carried values."""
    has_started, progress, *values = state
    lane, count = lanes.body.arguments[0], len(values) // max(len(loop.results), 1)
    loop.operands[0] = out.value("add", (loop.operands[0], progress), I64)
    for at, value in enumerate(values):
        position, number = RANGE_OPERANDS + at // count, Constant(I64, at % count)
        is_mine = out.value("compare", (lane, number), BOOL, predicate="eq")
        is_taken = out.value("and", (has_started, is_mine), BOOL)
        choices = is_taken, value, loop.operands[position]
        loop.operands[position] = out.value("select", choices, value.type)


def _describe(lockstep: LoopingLockstep) -> Iterator[str]:
    traffic = lockstep.memory.traffic
    for array, kind in traffic:
        if kind in ("loaded", "stored") and isinstance(array, Parameter):
            noun = "load" if kind == "loaded" else "store"
            elements, count = traffic[array, kind], traffic[array, f"{noun}s"]
            if count < elements:
                name, plural = array.attributes["name"], "s" * (count > 1)
                yield f"{elements} elements of {name} are {kind} by {count} {noun}{plural}"
    if lockstep.is_pipelined:
        yield "a loop starts some of its loads an iteration early"
    for array in lockstep.stager.arrays if lockstep.stager else ():
        assert isinstance(array, Parameter)
        yield f"each warp's stores to {array.attributes['name']} are staged through shared memory"
