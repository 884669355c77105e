"""Block coarsening: one block runs a tile of logical blocks that use shared memory and barriers.

A GPU thread's lanes are the threads at its own position in each of those blocks, so one barrier
serves them all. Each logical block has a copy of each shared array. Blocks that would fill an array
alike share one copy, as a row of a tiled product's blocks shares its left tile, and that is the
gain. The copies are interleaved, so the lanes' accesses to them are vectors.

No thread can leave for a scalar fallback while others wait for it, so every check must be proved.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from oxide.ir.analysis import BLOCK_OPERATIONS, OpFacts, Ranges, first_cooperation
from oxide.ir.dialects.control import RANGE_OPERANDS, flows
from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.coarsening.accesses import Access, Pattern, RefusalError, Subscript, size_of
from oxide.ir.passes.coarsening.addressing import Place
from oxide.ir.passes.coarsening.coarsener import Coarsener
from oxide.ir.passes.coarsening.lockstep import Position
from oxide.ir.passes.coarsening.loops import LoopingLockstep
from oxide.ir.passes.coarsening.masks import Mask
from oxide.ir.passes.coarsening.memory import may_overlap
from oxide.ir.passes.coarsening.numbering import Lanes, Numbering
from oxide.ir.passes.coarsening.tiles import Dim3, Limits, Tile
from oxide.ir.types import I64, SHARED

_MAX_LANES = 32
_MAX_SIDE = 8
_MAX_SHARED_BYTES = 48 * 1024
_REGISTERS = 2**15
"""For the data of one block: half of an SM's."""
_UNROLLED_SIZE = 600

Axes = Mapping[Value, set[int]]
"""For each shared array, the axes of the grid along which its contents differ between blocks."""


def coarsen_blocks(kernel: Kernel) -> None:
    """Coarsen a kernel that is not plain. Raises `RefusalError`."""
    if other := first_cooperation(kernel, BLOCK_OPERATIONS):
        raise RefusalError("its threads work together", other)
    contents = _Contents(kernel)
    if not contents.reused_axes:
        reason = "its threads work together, and its blocks have no shared memory in common"
        raise RefusalError(reason, first_cooperation(kernel))
    if kernel.attributes.get("coarsen"):
        _BlockCoarsener(kernel, contents).run()


class _Contents:
    """Estimates which `block_idx` each shared array's contents depend on. The lockstep verifies it.

    Attributes:
        reused_axes: Those along which blocks fill alike an array that a loop reads.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.axes: dict[Value, set[int]] = defaultdict(set)
        self._arrays: dict[Value, Value] = {}
        self._read_in_loops: set[Value] = set()
        self._stored: set[int] = set()
        before = None
        while before != (total := sum(map(len, self.axes.values()))):
            before = total
            self._region(kernel.body, set(), False)
        reused = (self._stored - self.axes[array] for array in self._read_in_loops)
        self.reused_axes = sorted(set[int]().union(*reused))

    def _region(self, region: Region, control: set[int], is_in_loop: bool) -> None:
        axes, arrays = self.axes, self._arrays
        for op in region.ops:
            given = op.operands[: RANGE_OPERANDS if op.name == "for" else None]
            inputs = set[int]().union(*(axes[value] for value in given))
            array = arrays.get(op.operands[0]) if op.operands else None
            if op.name == "gpu.shared" or (op.name == "offset" and array):
                arrays[op.result] = array or op.result
            elif op.name == "gpu.position" and op.attributes["name"] == "block_idx":
                inputs = {op.attributes["axis"]}
            elif op.name == "load" and array and is_in_loop:
                self._read_in_loops.add(array)
            elif op.name in ("store", "gpu.atomic"):
                (axes[array] if array else self._stored).update(inputs, control)
            for source, receiver in flows(op):
                axes[receiver] |= axes[source] | control
            for value in op.body.arguments[:1] if op.name == "for" else op.results:
                axes[value] |= inputs
            for nested in op.regions:
                self._region(nested, control | inputs, is_in_loop or op.name == "for")


class _BlockCoarsener(Coarsener):
    def __init__(self, kernel: Kernel, contents: _Contents) -> None:
        super().__init__(kernel, needs_block=True)
        self._contents = contents

    def run(self) -> None:
        limits = Limits(*self._kernel.attributes["coarsen"])
        if not self._block:
            raise RefusalError("the shape of its block is not known", is_final=False)
        x, y, z = self._block
        shape = [1, 1, 1]
        growing = [axis for axis in self._contents.reused_axes if axis < self._axes] * 3
        history = []
        for axis in reversed(growing):
            shape[axis] *= 2
            fits = shape[axis] * self._block[axis] <= limits[1 + axis]
            if (
                not fits
                or shape[axis] > _MAX_SIDE
                or math.prod(shape) > min(limits.lanes, _MAX_LANES)
            ):
                shape[axis] //= 2
            else:
                history.append(Tile(1, shape[0], shape[1], shape[2], (x, y, z), of_blocks=True))
        reason = "its launch is too small to gain"
        for tile in reversed(history):
            reason = "its blocks are too large to merge"
            if self._shared_bytes(tile.shape) <= _MAX_SHARED_BYTES:
                lockstep = self._emit(tile)
                if self._registers() <= min(_REGISTERS // (x * y * z), 144):
                    # Left to itself, ptxas saves registers by loading later.
                    registers = (3 * tile.lanes + 32) * x * y * z
                    self._install(tile, lockstep, min(max(2 * _REGISTERS // registers, 1), 8))
                    return
        raise RefusalError(reason, is_final=False)

    def _shared_bytes(self, shape: Dim3) -> int:
        return sum(
            op.attributes["bytes"] * math.prod(shape[n] for n in self._contents.axes[op.result])
            for op in self._kernel.body.walk()
            if op.name == "gpu.shared"
        )

    def _lockstep(self, tile: Tile) -> LoopingLockstep:
        parts = self._out, self._pattern, self._ranges, tile, self._position
        return _BlockLockstep(*parts, self._contents.axes)

    def _first_index(self, tile: Tile, axis: int) -> Value:
        out, length = self._out, tile.block[axis]
        block, thread = (self._out.physical(name, axis) for name in ("block_idx", "thread_idx"))
        start = out.pure("mul", (block, out.constant(tile.shape[axis] * length)), I64)
        return self._bounded(out.pure("add", (start, thread), I64))

    def _position(self, name: str, axis: int, index: Value) -> Value:
        if name == "thread_idx":
            return self._out.physical(name, axis)
        if name != "block_idx":
            return super()._position(name, axis, index)
        out, tile = self._out, self._tile
        first = out.pure(
            "mul", (self._out.physical(name, axis), out.constant(tile.shape[axis])), I64
        )
        return out.shifted(first, out.split(index)[1] // tile.block[axis])


class _BlockLockstep(LoopingLockstep):
    """A block beyond the grid's end runs too, and only its writes to global memory are masked off.

    Stores wait only until something could see them, since the tile never starts again.
    """

    def __init__(
        self,
        out: Numbering,
        pattern: Pattern,
        ranges: Ranges,
        tile: Tile,
        position: Position,
        axes: Axes,
    ) -> None:
        super().__init__(out, pattern, ranges, tile, position)
        self.memory.can_bail_out = False
        accesses = pattern.accesses.values()
        self._written = [access.array for access in accesses if access.op.name != "load"]
        self._copies: dict[Value, tuple[Value, list[int]]] = {}
        """For each shared array: the allocation of all its copies, and each lane's copy."""
        self._axes = axes
        self._handlers |= {"gpu.shared": lambda op, facts, mask: mask, "gpu.barrier": self._barrier}
        self._handlers["fits"] = self._pure

    def run(self, body: Region, scope: Op, indices: list[Lanes], exists: list[Lanes]) -> None:
        self._exists = self._each(lambda *row: self._out.conjunction(row), *exists)
        for access in self._pattern.accesses.values():
            if access.array.type is SHARED:
                self._allocate(self._pattern.sources[access.array])
        super().run(body, scope, indices, [])

    def finish(self, least_lengths: Mapping[Value, int]) -> None:
        if least_lengths or self.bailouts:
            raise RefusalError("its threads work together, and may fail a check", is_final=False)
        self._out.emit("return")

    def _check(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        if op.name == "raise" or not facts.condition:
            raise RefusalError("its threads work together, and this check may fail", op, False)
        return mask

    def _index(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        super()._index(op, facts, mask)
        if self._bounds:
            raise RefusalError("its threads work together, and this check may fail", op, False)
        return mask

    def _allocate(self, op: Op) -> None:
        out, axes = self._out, sorted(self._axes[op.result])
        if "pool" in op.attributes:
            raise RefusalError("its threads work together", op)
        if op.result not in self._copies:
            keys = [tuple(offset[axis] for axis in axes) for offset in self._tile.offsets]
            numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
            size, align = (
                op.attributes["bytes"] * len(numbers),
                max(op.attributes["align"], VECTOR_BYTES),
            )
            array = out.value("gpu.shared", (), SHARED, bytes=size, align=align)
            out.multiples[array] = VECTOR_BYTES
            self._copies[op.result] = array, [numbers[key] for key in keys]

    def _barrier(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        """A lane that is masked off is in a block that skips this, and loses nothing by waiting."""
        if op.operands or not op.attributes.get("aligned"):
            raise RefusalError("its threads may not all reach this barrier, or they vote", op)
        self._settle()
        self._out.emit("gpu.barrier", aligned=True)
        self._start = len(self._out.region.ops)
        return mask

    def _settle(self) -> None:
        """Make the loads and the stores so far, and forget what was loaded from written arrays."""
        self._checkpoint()
        self.memory.flush()
        self._start = len(self._out.region.ops)
        self.memory.forget(self._written)

    def _access(self, op: Op, facts: OpFacts, mask: Mask) -> Mask:
        if not (access := self._pattern.accesses.get(op)):
            return super()._access(op, facts, mask)
        if any(may_overlap(access.array, write.access.array) for write in self.memory.writes):
            self._settle()
        if access.array.type is SHARED:
            self._check_copies(access, mask)
        elif op.name != "load":
            if (existing := self.masks.narrowed(mask, self._exists)) is not None:
                super()._access(op, facts, existing)
            return mask
        elif self._is_pipelined(access):
            super()._access(op, facts, mask)
            self._early.update(self._values[op.result])
            return mask
        return super()._access(op, facts, mask)

    def _is_pipelined(self, access: Access) -> bool:
        """Whether it is a load that every warp would otherwise wait for, at a loop's barrier."""
        ops = self._rolled_loop.body.walk() if self._rolled_loop else ()
        is_constant = not any(may_overlap(access.array, array) for array in self._written)
        return is_constant and any(op.name == "gpu.barrier" for op in ops)

    def _check_copies(self, access: Access, mask: Mask) -> None:
        """The lanes that share a copy must do the same to it."""
        op, others = access.op, self._pattern.accesses.values()
        if op.name == "gpu.atomic":
            raise RefusalError("it has atomics on shared memory", op)
        if any(other.array is access.array and other.type is not access.type for other in others):
            raise RefusalError("it has a shared array of mixed types", op)
        if op.name == "store":
            values = [op.operands[1], *(subscript.position for subscript in access.subscripts)]
            _, copies = self._copies[access.array]
            rows = zip(copies, self.masks.lanes(mask), *map(self._lanes, values), strict=True)
            if len(set(rows)) > len(set(copies)):
                raise RefusalError("its blocks may store different values here", op)

    def _places(self, access: Access, mask: Mask) -> tuple[Place, ...]:
        if access.array.type is not SHARED:
            return super()._places(access, mask)
        out, size = self._out, access.type.size
        array, copies = self._copies[access.array]
        # As many copies are interleaved as make a vector. More would conflict in the banks.
        group = min(len(set(copies)), max(VECTOR_BYTES // size, 1))
        plane = self._pattern.sources[access.array].attributes["bytes"] * group
        subscripts, columns = [], []
        for position, length, stride in access.subscripts:
            if not (isinstance(length, Constant) and isinstance(stride, Constant)):
                raise RefusalError("it indexes a slice of an array", access.op)
            subscripts.append(Subscript(position, length, out.constant(stride.value * group)))
            lanes, end = self._lanes(position), out.constant(length.value)
            if access.op.name == "store":
                # The subscript was proved in range only for the blocks that exist.
                lanes = self._each(
                    lambda at, end=end: out.pure("clamp_index", (at, end), I64), lanes
                )
            columns.append(lanes)
        places = []
        for copy, *positions in zip(copies, *columns, strict=True):
            offset = access.offset * group + copy // group * plane + copy % group * size
            own = dataclasses.replace(access, subscripts=tuple(subscripts), offset=offset)
            places.append(self.memory.place(own, array, positions, mask))
        return tuple(places)

    def _iteration(
        self, loop: Op, mask: Mask, counter: Lanes, values: list[Lanes]
    ) -> tuple[Mask | None, list[Lanes]]:
        """Shared memory is quick to load, so iterations keep their order, to save registers."""
        result = super()._iteration(loop, mask, counter, values)
        accesses = self._pattern.accesses.values()
        if any(access.array.type is SHARED and access.loops[-1:] == (loop,) for access in accesses):
            self._checkpoint()
        return result

    def _enter_loop(self, loop: Op, accesses: Sequence[Access]) -> bool:
        self._settle()
        return True

    def _end_iteration(self, writes: bool) -> None:
        self._settle()

    def _unroll_factors(self, loop: Op, accesses: Sequence[Access]) -> list[int]:
        if any(op.name in ("for", "gpu.barrier") for op in loop.body.walk()):
            return []
        factor = min(int(_UNROLLED_SIZE / max(size_of(loop.body) * self._count, 1)), 8)
        return [1 << factor.bit_length() - 1] if factor > 1 else []
