"""The facts about a kernel that its instrumented code and the host must agree on."""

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
"""The user's lines that lead to an operation, each with its column."""


@dataclass(frozen=True)
class Survey:
    """A kernel, analysed for the checker."""

    sites: dict[ir.Op, int]
    """A number for each operation that the checker hears of. Copies of one share it."""
    lines: tuple[tuple[SourceLine, ...], ...]
    steps: dict[ir.Op, int]
    """For each access to shared memory, what divides all accesses to its array."""
    overwritten: set[ir.Op]
    """The global loads that need no check, since whatever races with one races with a store."""
    shared_arrays: tuple[SharedArray, ...]
    scopes: int
    has_acquire_fence: bool
    has_meetings: bool
    """Whether it has barriers of any kind, or starts hardware."""


_surveys = WeakKeyDictionary[ir.Kernel, Survey]()


def is_watched(op: ir.Op) -> bool:
    return op.name in _ACCESSES and op.operands[0].type in (ir.GLOBAL, *_SHARED)


def access_bytes(op: ir.Op) -> int:
    if op.name == "target.touch":
        return int(op.attributes["bytes"])
    values = op.results or op.operands[1:]
    return sum(value.type.size for value in values)


def survey(plan: Plan) -> Survey:
    """Raises `CompileError` if the kernel is too large to be checked."""
    if plan.kernel not in _surveys:
        _surveys[plan.kernel] = _survey(plan)
    return _surveys[plan.kernel]


def _survey(plan: Plan) -> Survey:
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
    return Survey(
        sites=sites,
        lines=tuple(tuple(line for line, _ in chain) for chain in numbers),
        steps=_steps(ops),
        overwritten={
            load
            for region in (plan.kernel.body, *(region for op in ops for region in op.regions))
            for load in _overwritten(region)
        },
        shared_arrays=tuple(_shared_array(plan, op) for op in ops if "itemsize" in op.attributes),
        scopes=sum({1 << SCOPES[op.attributes["scope"]] for op in ordering if is_ordering}),
        has_acquire_fence=any(op.name == "gpu.fence" for op in acquiring),
        has_meetings=any(op.name in ("gpu.barrier", "target.call") for op in ops),
    )


def with_plain_spins_polling(plan: Plan) -> Plan:
    """A loop that spins on a plain read must let the writer run, or its race is never seen."""
    loops = (op for op in plan.kernel.body.walk() if op.name == "loop")
    spins = [loop for loop in loops if loop not in plan.polling and _reads_again(loop)]
    sites = {op: number for number, op in enumerate([*plan.sites, *spins])}
    return replace(plan, polling=plan.polling | set(spins), sites=sites)


def _reads_again(loop: ir.Op) -> bool:
    """Whether a load's address owes nothing to the values that the loop carries."""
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
    """As in `x[i] += 1`: a store to the same place follows, with no wait or jump between."""
    loads: dict[tuple[ir.Value, int], ir.Op] = {}
    for op in region.ops:
        if op.name in ("load", "store"):
            place = op.operands[0], access_bytes(op)
            if op.name == "load" and place[0].type is ir.GLOBAL:
                loads[place] = op
            elif place in loads:
                yield loads.pop(place)
        elif not _is_silent(op):
            loads.clear()


def _is_silent(op: ir.Op) -> bool:
    facts = DEFINITIONS[op.name]
    return facts.pure or facts.removable or facts.faults or op.name == "gpu.require"


def _steps(ops: list[ir.Op]) -> dict[ir.Op, int]:
    """Pointers that may be into one array form a set, by union and find."""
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
    steps: dict[object, int] = {}
    for op in accesses:
        size, array = access_bytes(op), root(op.operands[0])
        steps[array] = math.gcd(steps.get(array, 0), size, op.attributes.get("align", size))
    return {op: steps[root(op.operands[0])] for op in accesses}
