"""What the coarsening reads from the scalar kernel: its coordinates, accesses and their strides."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oxide.ir.analysis import Ranges
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, estimated_trip_count, flows
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.types import LOCAL, Type

ACCESSES = ("load", "store", "gpu.atomic")

_ALLOCATIONS = ("constant_table", "local", "gpu.shared")
ASSUMED_TRIP_COUNT = 8
_LONGEST = 3000

NEAR = 64
"""Threads whose addresses are at most this many bytes apart share cache lines."""
FAR = 1 << 20
"""The slope of an address that moves by a row, or by more than is worth telling apart."""

Variable = int | Op | None
"""What a value may vary with: an axis of the launch, a loop's counter, or (`None`) memory."""
Slopes = dict[Variable, float]
"""About how much a value grows with each variable. They guide the choice of tile, and no more."""


class RefusalError(Exception):
    """The kernel is left as it is. With `is_final`, no other tile or launch would fare better."""

    def __init__(self, reason: str, op: Op | None = None, is_final: bool = True) -> None:
        self.reason, self.op, self.is_final = reason, op, is_final


class Subscript(NamedTuple):
    """One axis's share of an address: `position * stride`, where `0 <= position < length`."""

    position: Value
    length: Value
    stride: Value


@dataclass(frozen=True)
class Access:
    """A load, a store or an atomic, as the subscripts of an array and a constant offset."""

    op: Op
    array: Value
    subscripts: tuple[Subscript, ...]
    offset: int
    slopes: Slopes
    """Of the address, in bytes."""
    loops: tuple[Op, ...]
    """The loops around it, from the outermost."""
    indices: tuple[Value, ...]
    """Its subscripts before their bounds checks, which two branches would each make."""

    @property
    def is_shifted(self) -> bool:
        """Whether adjacent threads take adjacent elements, from a place that the data give."""
        return None in self.slopes and self.slopes.get(0) == self.type.size

    @property
    def is_across(self) -> bool:
        """Whether each thread along x has a cache line of its own."""
        return self.slopes.get(0, 0) > NEAR and None not in self.slopes

    @property
    def uses_own_line(self) -> bool:
        """Whether it `is_across`, and a loop or other threads use the rest of the line."""
        return self.is_across and any(slope <= NEAR for slope in self.slopes.values())

    @property
    def is_invariant_load(self) -> bool:
        """Whether it is in one loop, and loads the same element in each iteration."""
        is_invariant = self.slopes.keys().isdisjoint((None, *self.loops))
        return self.op.name == "load" and len(self.loops) == 1 and is_invariant

    @property
    def type(self) -> Type:
        return (self.op.results or self.op.operands[1:])[0].type


class Pattern:
    """The access pattern of a kernel. Raises `RefusalError` if an address is not of that form.

    Attributes:
        sources: The operation that gives each value.
        slopes: Those of each value, with their signs.
        indices: The values that are `block_idx * block_dim + thread_idx`, each with its axis.
        local_accesses: Those of per-thread arrays, which are not among `accesses`.
        reads_geometry: Whether the kernel otherwise uses its position or the grid's length.
    """

    def __init__(self, kernel: Kernel, ranges: Ranges) -> None:
        self._ranges, self._block = ranges, kernel.attributes.get("block")
        self.body = kernel.body
        self.sources: dict[Value, Op] = {}
        self.slopes: dict[Value, Slopes] = defaultdict(dict)
        self._geometric: set[Value] = set()
        self.indices: dict[Value, int] = {}
        self.accesses: dict[Op, Access] = {}
        self.local_accesses: dict[Op, Access] = {}
        self.reads_geometry = False
        self._region(kernel.body, ())

    def _region(self, region: Region, loops: tuple[Op, ...]) -> None:
        for op in region.ops:
            if op not in self._ranges.op_facts:
                return
            self.sources.update(dict.fromkeys(op.results, op))
            if op.name == "for":
                counter = op.body.arguments[0]
                self.sources[counter] = op
                step = _number(op.operands[2])
                self.slopes[counter] = self.slopes[op.operands[0]] | {op: step or FAR}
                self.slopes.update({value: {None: FAR} for value in carried(op)})
            elif op.name in ACCESSES:
                found = self.local_accesses if op.operands[0].type is LOCAL else self.accesses
                found[op] = self._access(op, loops)
            elif op.results and not op.regions:
                self.slopes[op.results[0]] = self._slopes_of(op)
            if op.name == "load" or op.name == "for":
                self.slopes.update({value: {None: FAR} for value in op.results})
            for source, receiver in flows(op) if op.name == "exit" else ():
                self.slopes[receiver] = self.slopes[source] | self.slopes[receiver]
            if op.name != "fits" and not self._geometric.isdisjoint(op.operands):
                self.reads_geometry |= not op.results or op.results[0] not in self.indices
            for nested in op.regions:
                self._region(nested, (*loops, op) if op.name == "for" else loops)

    def _slopes_of(self, op: Op) -> Slopes:
        if op.name == "gpu.position":
            name, axis = op.attributes["name"], op.attributes["axis"]
            if name in ("thread_idx", "grid_dim"):
                self._geometric.add(op.result)
            return {axis: 1} if name == "thread_idx" else {}
        if op.name == "add":
            for pair in (op.operands, op.operands[::-1]):
                if (axis := self._index_axis(*pair)) is not None:
                    self.indices[op.result] = axis
        parts = [self.slopes[value] for value in op.operands]
        factors = [v.value if isinstance(v, Constant) else 0 for v in op.operands]
        if op.name in ("add", "sub", "offset"):
            sign = -1 if op.name == "sub" else 1
            return {v: parts[0].get(v, 0) + sign * parts[1].get(v, 0) for v in parts[0] | parts[1]}
        if op.name == "mul":
            return _scaled(parts[0], factors[1] or FAR) | _scaled(parts[1], factors[0] or FAR)
        if op.name in ("shl", "shr") and 0 <= factors[1] < 64:
            return _scaled(parts[0], 2.0 ** (factors[1] if op.name == "shl" else -factors[1]))
        if op.name in ("floordiv", "div"):
            return _scaled(parts[0], 1 / (factors[1] or FAR))
        # A clamp, a remainder or a bounds check mostly passes its operand on.
        return {v: slope for part in parts[op.name == "select" :] for v, slope in part.items()}

    def _index_axis(self, product: Value, thread: Value) -> int | None:
        multiply = self.sources.get(product)
        name, axis = self._position(thread)
        if name != "thread_idx" or multiply is None or multiply.name != "mul":
            return None
        for block, length in (multiply.operands, multiply.operands[::-1]):
            is_declared = self._block and _number(length) == self._block[axis]
            is_length = is_declared or self._position(length) == ("block_dim", axis)
            if is_length and self._position(block) == ("block_idx", axis):
                return axis
        return None

    def _position(self, value: Value) -> tuple[str, int]:
        op = self.sources.get(value)
        if op is None or op.name != "gpu.position":
            return "", 0
        return op.attributes["name"], op.attributes["axis"]

    def _access(self, op: Op, loops: tuple[Op, ...]) -> Access:
        if "vector" in op.attributes or (op.name == "store" and len(op.operands) > 2):
            raise RefusalError("it loads or stores vectors itself", op)
        pointer, offset, subscripts = op.operands[0], 0, []
        while (source := self.sources.get(pointer)) and source.name == "offset":
            pointer, step = source.operands
            if isinstance(step, Constant):
                offset += int(step.value)
            elif not self._is_zero(step):
                subscripts.append(self._subscript(step, op))
        if not isinstance(pointer, Parameter) and not (source and source.name in _ALLOCATIONS):
            raise RefusalError("it chooses an array at run time", op)
        slopes = {v: abs(slope) for v, slope in self.slopes[op.operands[0]].items() if slope}
        subscripts.reverse()
        checks = ((s.position, self.sources[s.position]) for s in subscripts)
        indices = tuple(check.operands[0] if check.name == "index" else at for at, check in checks)
        return Access(op, pointer, tuple(subscripts), offset, slopes, loops, indices)

    def _is_zero(self, step: Value) -> bool:
        product = self.sources.get(step)
        factors = product.operands if product and product.name == "mul" else ()
        return any(isinstance(factor, Constant) and not factor.value for factor in factors)

    def _subscript(self, step: Value, access: Op) -> Subscript:
        """A lane that is masked off may load any element of a whole axis. It could not safely load
        from a slice, whose bounds are themselves computed under the mask."""
        product = self.sources.get(step)
        pairs: list[Sequence[Value]] = [(step, Constant(step.type, 1))]
        if product and product.name == "mul":
            pairs = [product.operands, product.operands[::-1]]
        for position, stride in pairs:
            source = self.sources.get(position)
            if source and source.name == "for" and position is source.body.arguments[0]:
                start, _, by = source.operands[:RANGE_OPERANDS]
                is_whole = isinstance(start, Constant) and (start.value, _number(by)) == (0, 1)
            else:
                is_whole = source is not None and source.name == "index"
            if source and is_whole and _is_fixed(source.operands[1]) and _is_fixed(stride):
                return Subscript(position, source.operands[1], stride)
        raise RefusalError("it indexes a slice of an array", access)


def _number(value: Value) -> int:
    """An integer constant's value, and otherwise 0."""
    return int(value.value) if isinstance(value, Constant) and value.type.is_integer else 0


def _is_fixed(value: Value) -> bool:
    return isinstance(value, Constant | Parameter)


def _scaled(slopes: Slopes, factor: float) -> Slopes:
    return {v: max(-FAR, min(slope * factor, FAR)) for v, slope in slopes.items()}


_CHEAP_MATH = ("abs", "fma", "fmin", "fmax", "copysign", "floor", "ceil", "trunc", "rint")
_FREE = ("fits", "index", "check", "offset", "bitcast", "gpu.require", "gpu.position")


def weight(op: Op) -> float:
    """About how many instructions a copy of `op` takes in each lane, apart from its regions."""
    if op.name in ACCESSES:
        return 1
    if op.name in _FREE or op.regions or not op.results:
        return 0
    if op.name == "math" and op.attributes["function"] not in _CHEAP_MATH:
        return op.result.type.bits * 0.75
    if op.name == "div" or (op.name in ("floordiv", "mod") and not _number(op.operands[1])):
        return 12
    # Most integer and boolean operations are on indices, and are shared or folded away.
    return 1 if op.results[0].type.is_float else 0.25


def size_of(region: Region) -> float:
    """The weight of a region's operations, with its loops of constant length unrolled."""
    total = 0.0
    for op in region.ops:
        trips = estimated_trip_count(op, ASSUMED_TRIP_COUNT)
        total += weight(op) + min(trips, _LONGEST) * sum(map(size_of, op.regions))
    return total
