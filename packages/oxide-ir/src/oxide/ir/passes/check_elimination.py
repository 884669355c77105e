"""Removes run-time checks that cannot fail.

`optimize_checks` drives range analysis, loop versioning, the simplifier here, and narrowing.
`elide_participation_checks` does the like for collectives, using uniformity analysis.
"""

import functools
from collections.abc import Mapping

from oxide.ir.analysis import OpFacts, Quantity, Ranges, block_uniformity, integer_ranges
from oxide.ir.builder import Builder, wrapped
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, falls_through
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.narrowing import narrow_integers
from oxide.ir.passes.versioning import version_loops
from oxide.ir.types import BOOL


def optimize_checks(kernel: Kernel) -> None:
    """Hoist checks out of loops, remove those that cannot fail, and narrow integers to 32 bits.

    The kernel's `example` attribute, if it has one, holds the quantities of one launch. It is
    replaced by `shape_guards`: the `ShapeGuard`s that every launch of the result must satisfy.
    """
    example: Mapping[Quantity, int] = dict(kernel.attributes.pop("example", ()))
    ranges = integer_ranges(kernel, example)
    # In a coarsened kernel, only the fallback has checks.
    if "tile" not in kernel.attributes and version_loops(kernel, ranges):
        ranges = integer_ranges(kernel, example)
    simplify(kernel, ranges)
    narrow_integers(kernel, ranges)
    if ranges.shape_guards:
        earlier = kernel.attributes.get("shape_guards", ())
        kernel.attributes["shape_guards"] = (*earlier, *map(tuple, ranges.shape_guards))


def simplify(kernel: Kernel, ranges: Ranges) -> None:
    """Fold the checks, branches and arithmetic whose outcome `ranges` proves, and mark the
    arithmetic that cannot wrap. `ranges` stays valid for the result."""
    _Simplifier(ranges).region(kernel.body)


class _Simplifier:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.renamed: dict[Value, Value] = {}

    def region(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        self._append(Builder(region), ops)

    def _append(self, builder: Builder, ops: list[Op]) -> None:
        for position, op in enumerate(ops):
            facts = self.ranges.op_facts.get(op)
            if facts is None or not falls_through(builder.region):
                # Range analysis proved this code unreachable.
                _keep_requirements(builder, ops[position:])
                if falls_through(builder.region):
                    builder.emit("return", unreachable=True)
                return
            builder.location = op.location
            op.operands = [self.renamed.get(operand, operand) for operand in op.operands]
            if op.name == "if" and facts.condition is not None:
                taken, other = op.regions[:: 1 if facts.condition else -1]
                _keep_requirements(builder, other.ops)
                self._append(builder, taken.ops)
            elif (value := self._replacement(builder, op, facts)) is not None:
                self.renamed[op.result] = value
            elif not facts.condition:
                if facts.is_near:
                    op.attributes["near"] = True
                if facts.exact:
                    op.attributes["exact"] = True
                    numbers = facts.operands[:RANGE_OPERANDS]
                    if op.name != "sub" and all(bounds and bounds.low >= 0 for bounds in numbers):
                        op.attributes["nonnegative"] = True
                for nested in op.regions:
                    self.region(nested)
                builder.region.ops.append(op)

    def _replacement(self, builder: Builder, op: Op, facts: OpFacts) -> Value | None:
        if facts.same_as is not None:
            return self.renamed.get(facts.same_as, facts.same_as)
        is_plain = DEFINITIONS[op.name].pure or op.name == "gpu.position"
        if op.name == "index":
            given = facts.operands[0]
            if given is not None and given.low >= 0:
                op.attributes["wrap"] = False
            if op.attributes.get("trusted"):
                position = wrapped(builder, *op.operands)
                self.ranges.defined[position] = self.ranges.bounds(op.result)
                return position
        elif is_plain and op.result.type.is_integer:
            low, high = self.ranges.bounds(op.result)
            if low == high:
                return Constant(op.result.type, low)
        return None


def _keep_requirements(builder: Builder, dead: list[Op]) -> None:
    """Keep dead code's `index_dims` requirements, since range analysis relied on them."""
    needs = [op for op in Region(ops=dead).walk() if op.attributes.get("what") == "index_dims"]
    builder.region.ops[:0] = needs


def elide_participation_checks(kernel: Kernel) -> None:
    """Fold each `gpu.is_convergent` to a constant: true if the whole group provably reaches it.

    A collective then needs no participation check, which counts the threads that arrive.
    """
    ops = list(kernel.body.walk())
    uniformity = functools.cache(functools.partial(block_uniformity, kernel))
    answers: dict[Value, Value] = {
        op.result: Constant(BOOL, int(op not in uniformity(op.attributes.get("lanes")).divergent))
        for op in ops
        if op.name == "gpu.is_convergent"
    }
    for op in ops:
        op.operands = [answers.get(operand, operand) for operand in op.operands]
        # The hint is no longer needed, and would keep CSE from merging equal values.
        op.attributes.pop("uniform_across", None)
