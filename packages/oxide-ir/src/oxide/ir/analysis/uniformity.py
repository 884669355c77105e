"""Uniformity analysis: which values are the same in every thread of a group, and which operations
all of its threads reach together.

There are two analyses, which err in opposite directions:
- `grid_uniformity` and `block_uniformity` are conservative: what they cannot prove uniform counts
  as varying. Optimisations rely on them.
- `divergent_barriers` is optimistic: what it cannot tell counts as uniform. It feeds a warning,
  which must have few false alarms.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, falls_through, flows
from oxide.ir.dialects.gpu import WARP_SIZE
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value

_REPEATABLE = ("index", "gpu.dynamic_shared", "gpu.is_convergent", "gpu.named_barriers")


@dataclass
class Uniformity:
    """The result of the conservative analysis: a superset of what differs between threads."""

    within_block: bool = False
    lanes: int | None = None
    """If set, the group is this many consecutive, aligned threads of a block, such as a warp."""
    varying: set[Value] = field(default_factory=set)
    divergent: set[Op] = field(default_factory=set)
    """The operations that only some threads of the group may reach."""

    def is_uniform(self, op: Op) -> bool:
        """Whether all threads or none reach `op`, and with the same operands."""
        return op not in self.divergent and self.varying.isdisjoint(op.operands)


def grid_uniformity(kernel: Kernel) -> Uniformity:
    return _fixed_point(kernel, Uniformity())


def block_uniformity(kernel: Kernel, lanes: int | None = None) -> Uniformity:
    """Uniformity across one block, or across each aligned group of `lanes` threads in it.

    An operation with the attribute `uniform_across=n` gives one result in each group of `n`.
    """
    return _fixed_point(kernel, Uniformity(within_block=True, lanes=lanes))


def _fixed_point(kernel: Kernel, facts: Uniformity) -> Uniformity:
    """Iterate to a fixed point, starting from the assumption that everything is uniform."""
    while True:
        before = len(facts.varying), len(facts.divergent)
        _walk(kernel.body, facts, masked=False, skipping=set())
        if before == (len(facts.varying), len(facts.divergent)):
            return facts


def _walk(region: Region, facts: Uniformity, masked: bool, skipping: set[Op | None]) -> None:
    """One sweep over `region`.

    `masked` is true under a varying condition. `skipping` holds the jump targets that some threads
    have already left for, with `None` for the kernel's end.
    """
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
        else:
            if op.results and op.results[0] not in facts.varying and _varies(op, facts):
                facts.varying.update(op.results)
            continue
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
    # Threads that leave a loop in one iteration are missing from all of the next.
    masked = masked or not facts.divergent.isdisjoint(op.body.ops[:1])
    _walk(op.body, facts, masked, skipping)
    if op.name != "scope" and skipping:
        facts.divergent.update(op.body.ops[:1])
        facts.varying.update(carried(op))
    skipping.discard(op)


def _varies(op: Op, facts: Uniformity) -> bool:
    if (
        facts.lanes
        and "uniform_across" in op.attributes
        and op.attributes["uniform_across"] % facts.lanes == 0
    ):
        return False
    if op.name == "gpu.position":
        name = op.attributes["name"]
        return bool(name == "thread_idx" or (name == "block_idx" and not facts.within_block))
    if op.name == "gpu.barrier":
        return not facts.within_block
    is_repeatable = DEFINITIONS[op.name].pure or op.name in _REPEATABLE
    return not is_repeatable or not facts.varying.isdisjoint(op.operands)


_VARYING_COORDINATE = {"gpu.barrier": "thread_idx", "gpu.grid_barrier": "block_idx"}
"""For each kind of barrier, the coordinate that differs between its participants."""


def divergent_barriers(kernel: Kernel) -> dict[Op, Op]:
    """The barriers that only some threads skip, each with the `if` or `for` where they diverge.

    An exited thread counts as arrived, so skipping a barrier on the way out is not divergence.
    """
    nested = (inner for op in kernel.body.ops for region in op.regions for inner in region.walk())
    found: dict[Op, Op] = {}
    for barrier in sorted({op.name for op in nested if op.name in _VARYING_COORDINATE}):
        found |= _BarrierSearch(kernel, barrier).run()
    return found


class _Summary(NamedTuple):
    """What a sequence of operations may do: wait at the barrier, have side effects, or jump out."""

    waits: bool = False
    has_effects: bool = False
    jumps: frozenset[Op] = frozenset()
    """The enclosing operations that they jump to."""

    def __or__(self, other: "_Summary") -> "_Summary":
        jumps = self.jumps | other.jumps
        return _Summary(self.waits or other.waits, self.has_effects or other.has_effects, jumps)


class _BarrierSearch:
    """Finds the divergent barriers of one kind, by iterating to a fixed point."""

    def __init__(self, kernel: Kernel, barrier: str) -> None:
        self.kernel, self.barrier = kernel, barrier
        self.block = kernel.attributes.get("block") if barrier == "gpu.barrier" else None
        self.varying: set[Value] = set()
        self.limits: dict[Value, int] = {}
        """For a thread coordinate, its upper bound from the kernel's declared block shape."""
        self.found: dict[Op, Op] = {}
        self.final_scopes: set[Op] = set()
        """The scopes that no work follows, so that exiting one is like returning."""
        self.divergent_loops: dict[Op, Op] = {}
        """The loops whose trip count varies by thread, each with the operation that causes it."""
        self.suffixes = functools.cache(self._suffixes)

    def run(self) -> dict[Op, Op]:
        while True:
            before = len(self.varying), len(self.divergent_loops)
            self._walk(self.kernel.body, None, {}, is_last=True)
            if before == (len(self.varying), len(self.divergent_loops)):
                return self.found

    def _walk(self, region: Region, mask: Op | None, ahead: dict[Op, Op], is_last: bool) -> None:
        """One sweep over `region`.

        `mask` is any operation that kept some threads out. `ahead` maps each target that some
        threads have jumped to, to where they diverged. `is_last` says no work follows.
        """
        for at, op in enumerate(region.ops):
            cause = mask or next(iter(ahead.values()), None)
            if op.name == self.barrier and cause:
                self.found.setdefault(op, cause)
            if op.regions:
                self._enter(op, region, at + 1, mask, ahead, is_last)
            elif (
                op.target and cause and op.target not in self.final_scopes and op.name != "recurse"
            ):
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
        exits = self._exits_kernel(after) and (is_last or not falls_through(region))
        is_last = exits and not after.has_effects
        if op.name == "if":
            for mine, other in (op.regions, op.regions[::-1]):
                other_exits = is_last if falls_through(mine) else exits
                other_exits = other_exits or not falls_through(other)
                other_exits = other_exits and self._exits_kernel(self.suffixes(other)[0])
                diverges = op.operands[0] in self.varying and not other_exits
                self._walk(mine, mask or (op if diverges else None), ahead, is_last)
                if diverges and (path := self.suffixes(mine)[0]).waits:
                    # Even if about to exit, these threads first wait at a barrier of their own.
                    ahead |= dict.fromkeys(path.jumps - ahead.keys(), op)
            return
        if op.name == "scope" and is_last:
            self.final_scopes.add(op)
        if op.name == "for":
            if not self.varying.isdisjoint(op.operands[:RANGE_OPERANDS:2]):
                self.varying.add(op.body.arguments[0])
            if self._trip_count_varies(op.operands) and not is_last:
                self.divergent_loops.setdefault(op, op)
        known = set(ahead)
        self._walk(op.body, mask or self.divergent_loops.get(op), ahead, is_last=False)
        ahead.pop(op, None)
        if op.name != "scope":
            for target in ahead.keys() - known:
                self.divergent_loops.setdefault(op, ahead[target])

    def _exits_kernel(self, path: _Summary) -> bool:
        """Whether a thread on this path can reach the kernel's end without meeting a barrier."""
        return not path.waits and path.jumps <= self.final_scopes

    def _suffixes(self, region: Region) -> list[_Summary]:
        """For each position in `region`, the summary of the operations from there to its end."""
        summaries = [_Summary()]
        for op in reversed(region.ops):
            facts, summary = DEFINITIONS[op.name], summaries[-1]
            for nested in op.regions:
                summary |= self.suffixes(nested)[0]
                summary = summary._replace(jumps=summary.jumps - {op})
            if op.target:
                summary |= _Summary(jumps=frozenset([op.target]))
            elif op.name == self.barrier:
                summary |= _Summary(waits=True, has_effects=True)
            elif not (facts.pure or facts.removable or facts.terminator or op.regions):
                summary |= _Summary(has_effects=op.name != "gpu.require")
            summaries.append(summary)
        return summaries[::-1]

    def _varies(self, op: Op) -> bool:
        if op.name == "gpu.position":
            if self.block:
                self.limits[op.result] = self.block[op.attributes["axis"]]
            return bool(op.attributes["name"] == _VARYING_COORDINATE[self.barrier])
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
        return bool(size >= math.prod(self.block) if self.block else size > WARP_SIZE)

    def _trip_count_varies(self, bounds: Sequence[Value]) -> bool:
        """Whether a `for` has different trip counts in different threads. A strided loop up to a
        constant, such as over a tile, is assumed to divide evenly."""
        start, stop, step = bounds[:RANGE_OPERANDS]
        if isinstance(stop, Constant) and step not in self.varying:
            is_uneven = isinstance(step, Constant) and (
                abs(step.value) == 1 or stop.value % step.value
            )
            return start in self.varying and bool(is_uneven)
        # `range(i, i + 4)` has one length for every `i`.
        return (start in self.varying) != (stop in self.varying)
