"""Which values and operations are the same for every thread of the grid, or of a group."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, falls_through, flows
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value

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


_SOURCES = {"gpu.barrier": "thread_idx", "gpu.grid_barrier": "block_idx"}
"""For each kind of barrier, the position in which those who meet at it differ."""
_WARP_SIZE = 32


def divergent_barriers(kernel: Kernel) -> dict[Op, Op]:
    """Each such barrier, with the `if` or the `for` at which the threads part."""
    nested = (inner for op in kernel.body.ops for region in op.regions for inner in region.walk())
    found: dict[Op, Op] = {}
    for barrier in sorted({op.name for op in nested if op.name in _SOURCES}):
        found |= _Search(kernel, barrier).run()
    return found


class _Summary(NamedTuple):
    """What some operations may do."""

    waits: bool = False
    works: bool = False
    jumps: frozenset[Op] = frozenset()
    """The enclosing operations that they jump to."""

    def __or__(self, other: "_Summary") -> "_Summary":
        jumps = self.jumps | other.jumps
        return _Summary(self.waits or other.waits, self.works or other.works, jumps)


class _Search:
    def __init__(self, kernel: Kernel, barrier: str) -> None:
        self.kernel, self.barrier = kernel, barrier
        self.block = kernel.attributes.get("block") if barrier == "gpu.barrier" else None
        self.varying: set[Value] = set()
        self.limits: dict[Value, int] = {}
        """For a thread's coordinate, the declared block's length."""
        self.found: dict[Op, Op] = {}
        self.ends: set[Op] = set()
        """The scopes after which a thread has nothing left to do."""
        self.parted: dict[Op, Op] = {}
        """The loops that threads leave on different passes."""
        self.suffixes = functools.cache(self._suffixes)

    def run(self) -> dict[Op, Op]:
        while True:
            before = len(self.varying), len(self.parted)
            self._walk(self.kernel.body, None, {}, is_last=True)
            if before == (len(self.varying), len(self.parted)):
                return self.found

    def _walk(self, region: Region, mask: Op | None, ahead: dict[Op, Op], is_last: bool) -> None:
        """`mask` has left some threads out of the region. `ahead` has the targets that some have
        jumped to, and where they parted. With `is_last`, there is nothing to do after it."""
        for at, op in enumerate(region.ops):
            cause = mask or next(iter(ahead.values()), None)
            if op.name == self.barrier and cause:
                self.found.setdefault(op, cause)
            if op.regions:
                self._enter(op, region, at + 1, mask, ahead, is_last)
            elif op.target and cause and op.target not in self.ends and op.name != "recurse":
                ahead.setdefault(op.target, cause)
                if op.name == "exit":
                    self.varying.update(op.target.results)
            elif op.results and self._varies(op):
                self.varying.update(op.results)
            if op.regions or op.target:
                self.varying.update(to for source, to in flows(op) if source in self.varying)

    def _enter(
        self, op: Op, region: Region, rest: int, mask: Op | None, ahead: dict[Op, Op], is_last: bool
    ) -> None:
        after = self.suffixes(region)[rest]
        leaves = self._leaves(after) and (is_last or not falls_through(region))
        is_last = leaves and not after.works
        if op.name == "if":
            for mine, other in (op.regions, op.regions[::-1]):
                goes_out = is_last if falls_through(mine) else leaves
                goes_out = goes_out or not falls_through(other)
                goes_out = goes_out and self._leaves(self.suffixes(other)[0])
                parts = op.operands[0] in self.varying and not goes_out
                self._walk(mine, mask or (op if parts else None), ahead, is_last)
                if parts and (path := self.suffixes(mine)[0]).waits:
                    # Even on their way out, these threads wait at a barrier of their own first.
                    ahead |= dict.fromkeys(path.jumps - ahead.keys(), op)
            return
        if op.name == "scope" and is_last:
            self.ends.add(op)
        if op.name == "for":
            if not self.varying.isdisjoint(op.operands[:RANGE_OPERANDS:2]):
                self.varying.add(op.body.arguments[0])
            if self._lengths_vary(op.operands) and not is_last:
                self.parted.setdefault(op, op)
        known = set(ahead)
        self._walk(op.body, mask or self.parted.get(op), ahead, is_last=False)
        ahead.pop(op, None)
        if op.name != "scope":
            for target in ahead.keys() - known:
                self.parted.setdefault(op, ahead[target])

    def _leaves(self, path: _Summary) -> bool:
        return not path.waits and path.jumps <= self.ends

    def _suffixes(self, region: Region) -> list[_Summary]:
        """What is left of `region` from each position on."""
        summaries = [_Summary()]
        for op in reversed(region.ops):
            facts, summary = DEFINITIONS[op.name], summaries[-1]
            for nested in op.regions:
                summary |= self.suffixes(nested)[0]
                summary = summary._replace(jumps=summary.jumps - {op})
            if op.target:
                summary |= _Summary(jumps=frozenset([op.target]))
            elif op.name == self.barrier:
                summary |= _Summary(waits=True, works=True)
            elif not (facts.pure or facts.removable or facts.terminator or op.regions):
                summary |= _Summary(works=op.name != "gpu.require")
            summaries.append(summary)
        return summaries[::-1]

    def _varies(self, op: Op) -> bool:
        if op.name == "gpu.position":
            if self.block:
                self.limits[op.result] = self.block[op.attributes["axis"]]
            return bool(op.attributes["name"] == _SOURCES[self.barrier])
        if op.name == "gpu.atomic" and op.attributes["operation"] != "load":
            return True
        if self.varying.isdisjoint(op.operands):
            return False
        if op.name in ("floordiv", "shr") and op.operands[1] not in self.varying:
            return not self._may_span_block(op)
        if op.name == "compare" and op.attributes["predicate"] in ("lt", "ge"):
            index, bound = op.operands
            return not (
                isinstance(bound, Constant) and bound.value >= self.limits.get(index, math.inf)
            )
        return DEFINITIONS[op.name].pure or op.name in ("index", "load", "gpu.atomic")

    def _may_span_block(self, division: Op) -> bool:
        """Whether the quotient may be the same throughout a block, as `ox.index() // 256` is."""
        divisor = division.operands[1]
        if not isinstance(divisor, Constant):
            return True
        size = 2 ** min(divisor.value, 63) if division.name == "shr" else divisor.value
        return bool(size >= math.prod(self.block) if self.block else size > _WARP_SIZE)

    def _lengths_vary(self, bounds: Sequence[Value]) -> bool:
        """A constant range, such as a tile's, may be shared out evenly."""
        start, stop, step = bounds[:RANGE_OPERANDS]
        if isinstance(stop, Constant) and step not in self.varying:
            is_uneven = isinstance(step, Constant) and (
                abs(step.value) == 1 or stop.value % step.value
            )
            return start in self.varying and bool(is_uneven)
        # `range(i, i + 4)` has one length for every `i`.
        return (start in self.varying) != (stop in self.varying)
