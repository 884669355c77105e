"""The static facts about a kernel that its instrumented code and the host both rely on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from oxide import ir
from oxide.codegen.checker.tracking.state import BLOCK, CLUSTER, DEVICE
from oxide.codegen.errors import CompileError
from oxide.codegen.llvm.plan import Plan
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import flows
from oxide.runtime.abi.checking import SITE_BITS, SharedArray, SourceLine

SCOPES = {"block": BLOCK, "cluster": CLUSTER, "device": DEVICE, "system": DEVICE}
ACQUIRING, RELEASING = ("acquire", "acq_rel", "seq_cst"), ("release", "acq_rel", "seq_cst")

_ACCESSES = ("load", "store", "gpu.atomic", "target.touch")
_SHARED = (ir.SHARED, ir.CLUSTER)
_EVENTS = ("gpu.barrier", "gpu.fence", "target.call", "return")

_Chain = tuple[tuple[SourceLine, int], ...]
"""The user's source lines that lead to an operation, innermost first, each with its column."""


@dataclass(frozen=True)
class KernelFacts:
    """What the checker needs to know about one kernel."""

    sites: dict[ir.Op, int]
    """The site number of each instrumented operation. Unrolled copies of one share it."""
    lines: tuple[tuple[SourceLine, ...], ...]
    granules: dict[ir.Op, int]
    """For each shared-memory access, the size of its array's shadow cells: the gcd of the sizes and
    alignments of all accesses to that array."""
    overwritten: set[ir.Op]
    """The global loads that need no race check, because a store to the same address follows:
    whatever races with the load also races with the store."""
    shared_arrays: tuple[SharedArray, ...]
    scopes: int
    has_acquire_fence: bool
    has_barriers: bool
    """Whether the kernel has a barrier of any kind, or starts asynchronous hardware."""


_cache = WeakKeyDictionary[ir.Kernel, KernelFacts]()


def is_watched(op: ir.Op) -> bool:
    return op.name in _ACCESSES and op.operands[0].type in (ir.GLOBAL, *_SHARED)


def access_bytes(op: ir.Op) -> int:
    if op.name == "target.touch":
        return int(op.attributes["bytes"])
    values = op.results or op.operands[1:]
    return sum(value.type.size for value in values)


def analyze(plan: Plan) -> KernelFacts:
    """Analyse a kernel, once. Raises `CompileError` if it has too many sites to be checked."""
    if plan.kernel not in _cache:
        _cache[plan.kernel] = _analyze(plan)
    return _cache[plan.kernel]


def _analyze(plan: Plan) -> KernelFacts:
    ops = list(plan.kernel.body.walk())
    numbers: dict[_Chain, int] = {}
    sites = {
        op: numbers.setdefault(_chain(op), len(numbers))
        for op in ops
        if is_watched(op) or op.name in _EVENTS
    }
    if len(numbers) > 1 << SITE_BITS:
        raise CompileError(
            f"the kernel accesses memory in {len(numbers)} places of its source,"
            f" and the checker tells {1 << SITE_BITS} apart"
        )
    ordering = [op for op in ops if op.name in ("gpu.atomic", "gpu.fence")]
    acquiring = [op for op in ordering if op.attributes["order"] in ACQUIRING]
    is_ordering = acquiring and any(op.name == "gpu.atomic" for op in ordering)
    return KernelFacts(
        sites=sites,
        lines=tuple(tuple(line for line, _ in chain) for chain in numbers),
        granules=_granules(ops),
        overwritten={
            load
            for region in (plan.kernel.body, *(region for op in ops for region in op.regions))
            for load in _overwritten(region)
        },
        shared_arrays=tuple(_shared_array(plan, op) for op in ops if "itemsize" in op.attributes),
        scopes=sum({1 << SCOPES[op.attributes["scope"]] for op in ordering if is_ordering}),
        has_acquire_fence=any(op.name == "gpu.fence" for op in acquiring),
        has_barriers=any(op.name in ("gpu.barrier", "target.call") for op in ops),
    )


def with_plain_spins_polling(plan: Plan) -> Plan:
    """Make loops that spin on a non-atomic load yield, so the writer runs and the race shows."""
    loops = (op for op in plan.kernel.body.walk() if op.name == "loop")
    spins = [loop for loop in loops if loop not in plan.polling and _has_invariant_load(loop)]
    sites = {op: number for number, op in enumerate([*plan.sites, *spins])}
    return replace(plan, polling=plan.polling | set(spins), sites=sites)


def _has_invariant_load(loop: ir.Op) -> bool:
    """Whether the loop has a load whose address does not depend on any loop-carried value."""
    changing = set(loop.body.arguments)
    for op in loop.body.walk():
        if not changing.isdisjoint(op.operands):
            changing.update(op.results)
            changing.update(receiver for source, receiver in flows(op) if source in changing)
        elif op.name == "load" and is_watched(op):
            return True
    return False


def _chain(op: ir.Op) -> _Chain:
    assert op.location is not None
    places = [place for place in op.location.chain() if not place.internal] or [op.location]
    return tuple((SourceLine(at.file, at.line, at.function), at.column) for at in places)


def _shared_array(plan: Plan, op: ir.Op) -> SharedArray:
    facts, offset = op.attributes, plan.shared.offsets.get(op, plan.shared.size)
    made_at = _chain(op)[0][0]
    return SharedArray(
        facts["name"], made_at, offset, facts["itemsize"], facts["shape"], facts["tile_order"]
    )


def _overwritten(region: ir.Region) -> Iterator[ir.Op]:
    """Loads followed by a store to their address, with no wait or jump between: `x[i] += 1`."""
    loads: dict[tuple[ir.Value, int], ir.Op] = {}
    for op in region.ops:
        if op.name in ("load", "store"):
            place = op.operands[0], access_bytes(op)
            if op.name == "load" and place[0].type is ir.GLOBAL:
                loads[place] = op
            elif place in loads:
                yield loads.pop(place)
        elif not _is_unobservable(op):
            loads.clear()


def _is_unobservable(op: ir.Op) -> bool:
    facts = DEFINITIONS[op.name]
    return facts.pure or facts.removable or facts.faults or op.name == "gpu.require"


def _granules(ops: list[ir.Op]) -> dict[ir.Op, int]:
    """`KernelFacts.granules`, by union-find over the pointers that may point into one array."""
    parents: dict[object, object] = {}

    def root(pointer: object) -> object:
        while pointer in parents:
            pointer = parents[pointer]
        return pointer

    for op in ops:
        pairs: list[tuple[object, ir.Value]] = list(flows(op))
        if op.name == "gpu.dynamic_shared":
            pairs = [(op.name, op.results[0])]
        elif op.name == "gpu.shared" and "pool" in op.attributes:
            pairs = [(op.attributes["pool"], op.result)]
        elif not pairs and op.results:
            pairs = [(value, op.results[0]) for value in op.operands if value.type in _SHARED]
        for source, receiver in pairs:
            if receiver.type in _SHARED and root(source) != root(receiver):
                parents[root(receiver)] = root(source)

    accesses = [op for op in ops if is_watched(op) and op.operands[0].type in _SHARED]
    granules: dict[object, int] = {}
    for op in accesses:
        size, array = access_bytes(op), root(op.operands[0])
        granules[array] = math.gcd(granules.get(array, 0), size, op.attributes.get("align", size))
    return {op: granules[root(op.operands[0])] for op in accesses}
