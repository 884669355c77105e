"""Which values and operations are the same for every thread of the grid, or of a group."""

from dataclasses import dataclass, field

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, flows
from oxide.ir.nodes import Kernel, Op, Region, Value

_REPEATABLE = ("index", "gpu.dynamic_shared", "gpu.is_whole", "gpu.named_barriers")


@dataclass
class Uniformity:
    """An over-estimate of what differs between threads."""

    within_block: bool = False
    lanes: int | None = None
    """Only the threads of one aligned run of this many in a block are compared."""
    varying: set[Value] = field(default_factory=set)
    divergent: set[Op] = field(default_factory=set)
    """Operations that some threads may reach without the others."""

    def is_uniform(self, op: Op) -> bool:
        """Whether all threads or none reach `op`, and with the same operands."""
        return op not in self.divergent and self.varying.isdisjoint(op.operands)


def grid_uniformity(kernel: Kernel) -> Uniformity:
    """What differs between any two threads."""
    return _settled(kernel, Uniformity())


def block_uniformity(kernel: Kernel, lanes: int | None = None) -> Uniformity:
    """What differs between two threads of one block, or of one run of `lanes` in it.

    An operation with the attribute `alike` gives one result in each run of that many threads.
    """
    return _settled(kernel, Uniformity(within_block=True, lanes=lanes))


def _settled(kernel: Kernel, facts: Uniformity) -> Uniformity:
    """Start from everything being uniform, and correct that until nothing changes."""
    while True:
        before = len(facts.varying), len(facts.divergent)
        _walk(kernel.body, facts, masked=False, skipping=set())
        if before == (len(facts.varying), len(facts.divergent)):
            return facts


def _walk(region: Region, facts: Uniformity, masked: bool, skipping: set[Op | None]) -> None:
    """`masked` holds under a varying condition. `skipping` has the targets that some threads
    have jumped to ahead of the rest, with `None` for the kernel's end."""
    for op in region.ops:
        divergent = masked or bool(skipping)
        if divergent:
            facts.divergent.add(op)
        if op.name == "if":
            for branch in op.regions:
                _walk(branch, facts, masked or op.operands[0] in facts.varying, skipping)
        elif op.regions:
            _walk_labelled(op, facts, masked, skipping)
        elif op.target or op.name == "return":
            if divergent and "unreachable" not in op.attributes:
                skipping.add(op.target)
        elif _varies(op, facts):
            facts.varying.update(op.results)
        for source, receiver in flows(op):
            if source in facts.varying or (divergent and op.target):
                facts.varying.add(receiver)


def _walk_labelled(op: Op, facts: Uniformity, masked: bool, skipping: set[Op | None]) -> None:
    if op.name == "for" and not facts.varying.isdisjoint(op.operands[:RANGE_OPERANDS]):
        facts.varying.update(op.body.arguments)
        masked = True
    if op.name == "recursion":
        facts.varying.update(op.body.arguments, op.results)
        masked = True
    # Threads that left a loop on one pass are missing from the whole of the next.
    masked = masked or not facts.divergent.isdisjoint(op.body.ops[:1])
    _walk(op.body, facts, masked, skipping)
    if op.name != "scope" and skipping:
        facts.divergent.update(op.body.ops[:1])
        facts.varying.update(carried(op))
    skipping.discard(op)


def _varies(op: Op, facts: Uniformity) -> bool:
    if facts.lanes and "alike" in op.attributes and op.attributes["alike"] % facts.lanes == 0:
        return False
    if op.name == "gpu.position":
        name = op.attributes["name"]
        return bool(name == "thread_idx" or (name == "block_idx" and not facts.within_block))
    if op.name == "gpu.barrier":
        return not facts.within_block
    is_repeatable = DEFINITIONS[op.name].pure or op.name in _REPEATABLE
    return not is_repeatable or not facts.varying.isdisjoint(op.operands)
