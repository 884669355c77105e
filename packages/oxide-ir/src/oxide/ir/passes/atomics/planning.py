"""Chooses what to do with each atomic, and finds the aliasing that would forbid it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from oxide.ir.analysis import Quantity, ShapeGuard, accessed_parameters, requirements
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import estimated_trip_count
from oxide.ir.dialects.definition import has_trait
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.passes.atomics.reductions import OPERATIONS, Reduction

_MAX_ACCUMULATORS = 24
_MAX_ACCUMULATORS_IN_ANY_BLOCK = 8
"""ptxas fits the registers only to a declared block, and one of 1,024 threads allows just 64."""
_MAX_SHARED_BYTES = 32 * 1024
_MIN_BINS_BYTES = 4 * 1024
"""Room to spare, so that one build serves arrays of most lengths."""
_FEW_BINS = 128
"""Threads collide in an array this small, even if each has an address of its own."""
_UPDATES_PER_BIN = 64
_UPDATES_PER_ACCUMULATOR = 16
"""What a persistent block aims for, if the launch is large enough."""
_ASSUMED_TRIP_COUNT = 16
_ASSUMED_BLOCK = 256


class Variation(IntEnum):
    """How an integer differs among a block's threads. Only `NONE` is a proof, and not a guess."""

    NONE = 0
    RUNS = 1
    """Runs of adjacent threads have the same one, as they do a row."""
    LINEAR = 2
    SCATTERED = 3


class Invariant(NamedTuple):
    """An integer that depends only on parameters and the thread's position."""

    number: int
    """Equal for two values that are computed in the same way."""
    variation: Variation = Variation.NONE
    uses_block_x: bool = False
    constant: float | None = None


class Site(NamedTuple):
    """An atomic that could be aggregated."""

    op: Op
    offsets: tuple[Value, ...]
    """Their sum is the element's distance in bytes from the array's address."""
    repeats: int
    """A guess at how often a thread runs it. It is 0 in a fallback, or at a tile's edge."""


@dataclass(eq=False)
class Accumulator:
    """A register for the atomics that a thread makes on one address."""

    reduction: Reduction
    address: tuple[Invariant, ...]
    sites: list[Site]

    @property
    def variation(self) -> Variation:
        return max((part.variation for part in self.address), default=Variation.NONE)


class Bins(NamedTuple):
    """A block's own partial result for each place in an array's range of addresses."""

    capacity: int
    """In bytes of shared memory."""
    used: int
    """The number of bins in the example launch."""
    sites: list[Site]


@dataclass
class Plan:
    """What `rewrite` is to do."""

    definitions: dict[Value, Op]
    accumulators: list[Accumulator] = field(default_factory=list)
    bins: dict[Reduction, Bins] = field(default_factory=dict)
    blocks: int = 1
    """How many of a coarsened kernel's blocks one persistent block runs."""
    distinct_arrays: list[tuple[Parameter, Parameter]] = field(default_factory=list)
    distinct_elements: list[tuple[Accumulator, Accumulator]] = field(default_factory=list)
    """Unless all these pairs are free of overlap, the kernel must run as it was written."""
    guards: list[ShapeGuard] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def axes_of(kernel: Kernel, array: Parameter) -> list[tuple[int, int]]:
    """For each axis, the positions among the parameters of its length and its stride."""
    first, ndim = kernel.parameters.index(array) + 1, array.attributes["ndim"]
    return [(first + axis, first + ndim + axis) for axis in range(ndim)]


def plan_aggregation(kernel: Kernel) -> Plan:
    """Plan for a plain kernel, in which every atomic is relaxed and has no used result."""
    return _Planner(kernel).finish()


_LINEAR = ("add", "sub", "mul", "shl", "cast", "index", "clamp_index", "min", "max")


class _Survey:
    """Finds the atomics on arrays that are known statically, and the invariants."""

    def __init__(self, kernel: Kernel) -> None:
        self.definitions: dict[Value, Op] = {}
        self.sites: dict[Reduction, list[Site]] = defaultdict(list)
        self._numbers: dict[Hashable, int] = {}
        self._invariants: dict[Value, Invariant] = {}
        self._region(kernel.body, 1)

    def invariant(self, value: Value) -> Invariant | None:
        if isinstance(value, Parameter):
            return Invariant(self._number(value))
        if isinstance(value, Constant):
            number = self._number((value.type, repr(value.value)))
            return Invariant(number, constant=value.value)
        return self._invariants.get(value)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _region(self, region: Region, repeats: int) -> None:
        for op in region.ops:
            if op.name == "gpu.logical_position":
                repeats = 0
            elif op.name == "gpu.atomic":
                self._atomic(op, repeats)
            elif DEFINITIONS[op.name].pure or op.name in ("index", "gpu.position"):
                self.definitions[op.result] = op
                self._classify(op)
            for nested in op.regions:
                is_rare = "likely" in op.attributes and nested is op.regions[1]
                self._region(nested, 0 if is_rare else repeats * _trip_count(op))

    def _atomic(self, op: Op, repeats: int) -> None:
        operation, scope = op.attributes["operation"], op.attributes["scope"]
        # The host or another GPU may be watching an atomic of the system's scope.
        if operation not in OPERATIONS or scope == "system":
            return
        pointer, offsets = op.operands[0], []
        while (step := self.definitions.get(pointer)) and step.name == "offset":
            pointer = step.operands[0]
            offsets.append(step.operands[1])
        if isinstance(pointer, Parameter):
            reduction = Reduction(pointer, operation, op.result.type, scope)
            self.sites[reduction].append(Site(op, tuple(offsets), repeats))

    def _classify(self, op: Op) -> None:
        operands = [found for value in op.operands if (found := self.invariant(value))]
        if len(operands) < len(op.operands) or op.result.type.is_float:
            return
        if same := self._simplified(op, operands):
            self._invariants[op.result] = same
            return
        facts = tuple(op.attributes[name] for name in DEFINITIONS[op.name].attributes)
        variation = max((operand.variation for operand in operands), default=Variation.NONE)
        uses_block_x = any(operand.uses_block_x for operand in operands)
        if op.name == "gpu.position":
            uses_block_x = facts == ("block_idx", 0)
            if op.attributes["name"] == "thread_idx":
                variation = Variation.RUNS if op.attributes["axis"] else Variation.LINEAR
        elif variation is Variation.LINEAR and op.name not in _LINEAR:
            divides = op.name in ("floordiv", "shr") and not operands[1].variation
            variation = Variation.RUNS if divides else Variation.SCATTERED
        number = self._number((op.name, op.result.type, facts, *operands))
        self._invariants[op.result] = Invariant(number, variation, uses_block_x)

    def _simplified(self, op: Op, operands: Sequence[Invariant]) -> Invariant | None:
        """Sees through an element's address, which a tile and its fallback compute differently."""
        if op.name not in ("index", "mul"):
            return None
        first, second = (operand.constant for operand in operands)
        if op.name == "index":
            may_wrap = op.attributes["wrap"] and (first is None or first < 0)
            return None if may_wrap else operands[0]
        if first is not None and second is not None and op.result.type.holds(int(first * second)):
            return self.invariant(Constant(op.result.type, first * second))
        return operands[int(first)] if first in (0, 1) else None


def _trip_count(op: Op) -> int:
    if op.name == "loop":
        return _ASSUMED_TRIP_COUNT
    return estimated_trip_count(op, _ASSUMED_TRIP_COUNT)


class _ProgramOrder:
    """For each reduction, the accesses that a logical thread may make after one of its atomics."""

    def __init__(self, kernel: Kernel, reductions: dict[Op, Reduction]) -> None:
        self.later: dict[Reduction, set[Op]] = defaultdict(set)
        self._reductions = reductions
        self._arrivals: dict[Op | None, set[Reduction]] = defaultdict(set)
        self._region(kernel.body, set())

    def _region(self, region: Region, begun: set[Reduction]) -> set[Reduction]:
        for op in region.ops:
            if op.name == "gpu.logical_position":
                begun = set()
            elif op.name == "if":
                begun = self._region(op.regions[0], begun) | self._region(op.regions[1], begun)
            elif op.regions:
                self._region(op.body, begun)
                if op.name != "scope" and not self._arrivals[op] <= begun:
                    self._region(op.body, begun | self._arrivals[op])
                begun = begun | self._arrivals[op]
            elif DEFINITIONS[op.name].terminator:
                self._arrivals[op.target] |= begun
                return set()
            elif has_trait(op, "memory"):
                for reduction in begun:
                    self.later[reduction].add(op)
                if op in self._reductions:
                    begun = begun | {self._reductions[op]}
        return begun


class _Planner:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.survey = kernel, _Survey(kernel)
        self.example: dict[Quantity, int] = dict(kernel.attributes.get("example", ()))
        self.plan = Plan(self.survey.definitions)
        self.reductions = {site.op: r for r, sites in self.survey.sites.items() for site in sites}

    def finish(self) -> Plan:
        plan, sites = self.plan, self.survey.sites
        others = self._arrays({op for op in self.kernel.body.walk() if op not in self.reductions})
        eligible = []
        for array in dict.fromkeys(reduction.array for reduction in sites):
            kinds = [reduction for reduction in sites if reduction.array is array]
            if array in others:
                self._note(kinds[0], "are not combined: the kernel also reads or writes it")
            elif self._plan_accumulators(kinds):
                eligible += kinds
            else:
                self._note(kinds[0], "are not combined: it has atomics of another kind too")
        most_blocks = self._most_blocks()
        for reduction in eligible:
            self._plan_bins(reduction, most_blocks)
        plan.blocks = self._blocks(most_blocks)
        self._find_aliases()
        return plan

    def _arrays(self, ops: set[Op]) -> set[Parameter]:
        """The arrays that any of `ops` may access."""
        return accessed_parameters(
            self.kernel, lambda op: op.operands if op in ops and has_trait(op, "memory") else ()
        )

    def _note(self, reduction: Reduction, outcome: str) -> None:
        location, name = self.survey.sites[reduction][0].op.location, reduction.array.attributes
        line = f"line {location.for_user().line}: " if location else ""
        self.plan.notes.append(
            f"{line}the `{reduction.operation}` atomics on `{name['name']}` {outcome}"
        )

    def _candidates(self, reduction: Reduction) -> Iterator[Accumulator]:
        found: dict[tuple[Invariant, ...], list[Site]] = defaultdict(list)
        for site in self.survey.sites[reduction]:
            address = tuple(filter(None, map(self.survey.invariant, site.offsets)))
            if len(address) == len(site.offsets):
                found[tuple(part for part in address if part.constant != 0)].append(site)
        for address, sites in found.items():
            accumulator = Accumulator(reduction, address, sites)
            is_repeated = sum(site.repeats for site in sites) > 1
            if accumulator.variation <= (Variation.LINEAR if is_repeated else Variation.RUNS):
                yield accumulator

    def _plan_accumulators(self, kinds: Sequence[Reduction]) -> bool:
        """Plan for all the kinds of atomic on one array. False if they may share an element."""
        found = [accumulator for kind in kinds for accumulator in self._candidates(kind)]
        has_block = self.kernel.attributes.get("block")
        most = _MAX_ACCUMULATORS if has_block else _MAX_ACCUMULATORS_IN_ANY_BLOCK
        found = found[: most - len(self.plan.accumulators)]
        if len(kinds) > 1:
            # Such as a minimum in `out[0]` and a maximum in `out[1]`.
            uniform = [site for each in found if not each.variation for site in each.sites]
            if len(uniform) < sum(len(self.survey.sites[kind]) for kind in kinds):
                return False
            if len({each.address for each in found}) < len(found):
                return False
            self.plan.distinct_elements += [
                (first, second)
                for at, first in enumerate(found)
                for second in found[:at]
                if first.reduction != second.reduction
            ]
        self.plan.accumulators += found
        return True

    def _plan_bins(self, reduction: Reduction, most_blocks: int) -> None:
        own = [each for each in self.plan.accumulators if each.reduction == reduction]
        accumulated = {site.op for each in own for site in each.sites}
        rest = [site for site in self.survey.sites[reduction] if site.op not in accumulated]
        scattered = sum(site.repeats for site in rest if self._is_scattered(site))
        variation = max((each.variation for each in own), default=Variation.NONE)
        refusal = None
        if variation or any(site.repeats for site in rest):
            updates = scattered * self._threads() * min(most_blocks, self._blocks_along_x())
            refusal = self._privatise(reduction, rest, updates or _FEW_BINS)
        if reduction in self.plan.bins:
            self._note(reduction, "go to each block's own bins in shared memory")
        elif own:
            group = ("block", "run of a warp's threads with one address", "thread")[variation]
            self._note(reduction, f"are combined into one for each {group}")
        elif refusal:
            self._note(reduction, f"are not combined: {refusal}")

    def _is_scattered(self, site: Site) -> bool:
        address = map(self.survey.invariant, site.offsets)
        return any(part is None or part.variation is Variation.SCATTERED for part in address)

    def _privatise(self, reduction: Reduction, sites: list[Site], most_bins: int) -> str | None:
        """Plan bins for the example's array, with the guards that it fits, or else say why not."""
        array, axes = reduction.array, axes_of(self.kernel, reduction.array)
        if any(quantity not in self.example for axis in axes for quantity in axis):
            return "its size is not known when the kernel is compiled"
        if array.attributes["align"] % reduction.type.size:
            return "its address may not be a multiple of the number's size"
        if any(self.example[stride] < 0 for _, stride in axes):
            return "it has a negative stride"
        itemsize, size = array.attributes["itemsize"], reduction.partial_type.size
        lengths = [max(self.example[length], 1) for length, _ in axes]
        strides = [max(self.example[stride], itemsize) for _, stride in axes]
        span = itemsize + sum((n - 1) * step for n, step in zip(lengths, strides, strict=True))
        room = _MAX_SHARED_BYTES - sum(bins.capacity for bins in self.plan.bins.values())
        used, most_bins = span // reduction.type.size, min(most_bins, room // size)
        if used > most_bins:
            if len(axes) == 1:
                # So that a much shorter array gets a build of its own.
                shortest = min(lengths[0], most_bins * reduction.type.size // strides[0] // 2)
                self.plan.guards.append(ShapeGuard(((axes[0][0], 1),), -shortest))
            return "it has too many elements for a block to gain from bins of its own"
        capacity = min(room, max(_MIN_BINS_BYTES, 1 << (used * size - 1).bit_length()))
        if axes:
            outermost = strides.index(max(strides))
            spare = capacity // size * reduction.type.size - span
            lengths[outermost] += max(spare, 0) // strides[outermost]
        for (length, stride), longest, widest in zip(axes, lengths, strides, strict=True):
            self.plan.guards += [
                ShapeGuard(((length, -1),), longest),
                ShapeGuard(((stride, -1),), widest),
                ShapeGuard(((stride, 1),), 0),
            ]
        self.plan.bins[reduction] = Bins(capacity, used, sites)
        return None

    def _threads(self) -> int:
        """The size of a block, or a guess at it."""
        block = [self.example.get(("block_dim", axis), 0) for axis in range(3)]
        return math.prod(self.kernel.attributes.get("block") or block) or _ASSUMED_BLOCK

    def _blocks_along_x(self) -> int:
        """A guess at how many blocks a coarsened kernel has along x, from its size class."""
        attributes = self.kernel.attributes
        if "tile" not in attributes:
            return 1
        _, x, y, z = attributes["coarsen"]
        is_flat = y * z == 1 or requirements(self.kernel).index_dims == 1
        threads = 2**31 if is_flat else int(x)
        return math.ceil(threads / int(attributes["tile"][0] * attributes["block"][0]))

    def _most_blocks(self) -> int:
        """How many blocks one could run, and leave enough of them to fill a GPU."""
        attributes = self.kernel.attributes
        moves = any(part.uses_block_x for each in self.plan.accumulators for part in each.address)
        reads_grid = any(op.attributes.get("name") == "grid_dim" for op in self.kernel.body.walk())
        if "tile" not in attributes or moves or reads_grid:
            return 1
        return max(1, int(attributes["coarsen"][0] // math.prod(attributes["tile"])))

    def _blocks(self, most: int) -> int:
        """How many blocks one should run, so that its flush is a small part of its work."""
        wanted = [1]
        for each in self.plan.accumulators:
            if updates := sum(site.repeats for site in each.sites):
                # Its flush is cheap, and so is not worth the last of the launch's parallelism.
                wanted.append(min(_UPDATES_PER_ACCUMULATOR // updates, most // 4))
        for bins in self.plan.bins.values():
            if updates := sum(site.repeats for site in bins.sites) * self._threads():
                wanted.append(_UPDATES_PER_BIN * bins.used // updates)
        return min(most, max(wanted))

    def _find_aliases(self) -> None:
        """A `Mut` may overlap any array but a `Disjoint`, and a thread sees its own atomics."""
        plan, later = self.plan, _ProgramOrder(self.kernel, self.reductions).later
        pairs: dict[frozenset[Parameter], tuple[Parameter, Parameter]] = {}
        for reduction in dict.fromkeys([*(one.reduction for one in plan.accumulators), *plan.bins]):
            kind = reduction.operation, reduction.type
            commuting = {op for op, r in self.reductions.items() if (r.operation, r.type) == kind}
            accessed = self._arrays(later[reduction] - commuting) - {reduction.array}
            for other in self.kernel.parameters:
                is_array = other.type.is_pointer and other.attributes["access"] != "disjoint"
                if is_array and other in accessed:
                    pairs[frozenset([reduction.array, other])] = reduction.array, other
        plan.distinct_arrays = list(pairs.values())
