"""Makes a kernel's checks cost as little as the ranges of its integers allow."""

import functools
from collections.abc import Mapping

from oxide.ir.analysis import Finding, Quantity, Ranges, block_uniformity, integer_ranges
from oxide.ir.builder import Builder, wrapped
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, falls_through
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.narrowing import narrow_integers
from oxide.ir.passes.versioning import version_loops
from oxide.ir.types import BOOL


def optimize_checks(kernel: Kernel) -> None:
    """Hoist checks out of loops, remove those that cannot fail, and narrow integers.

    If the kernel has the attribute `example`, with the quantities of one launch, that is replaced
    by `shape_guards`: the `ShapeGuard`s that any launch of the result must satisfy.
    """
    example: Mapping[Quantity, int] = dict(kernel.attributes.pop("example", ()))
    ranges = integer_ranges(kernel, example)
    if version_loops(kernel, ranges):
        ranges = integer_ranges(kernel, example)
    simplify(kernel, ranges)
    narrow_integers(kernel, ranges)
    if ranges.shape_guards:
        earlier = kernel.attributes.get("shape_guards", ())
        kernel.attributes["shape_guards"] = (*earlier, *map(tuple, ranges.shape_guards))


def simplify(kernel: Kernel, ranges: Ranges) -> None:
    """Also mark the arithmetic that cannot wrap. `ranges` stay true of the result."""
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
            finding = self.ranges.findings.get(op)
            if finding is None or not falls_through(builder.region):
                # The analysis found that control never gets here.
                _keep_requirements(builder, ops[position:])
                if falls_through(builder.region):
                    builder.emit("return", unreachable=True)
                return
            builder.location = op.location
            op.operands = [self.renamed.get(operand, operand) for operand in op.operands]
            if op.name == "if" and finding.condition is not None:
                taken, other = op.regions[:: 1 if finding.condition else -1]
                _keep_requirements(builder, other.ops)
                self._append(builder, taken.ops)
            elif (value := self._replacement(builder, op, finding)) is not None:
                self.renamed[op.result] = value
            elif not finding.condition:
                if finding.exact:
                    op.attributes["exact"] = True
                    numbers = finding.operands[:RANGE_OPERANDS]
                    if op.name != "sub" and all(bounds and bounds.low >= 0 for bounds in numbers):
                        op.attributes["nonnegative"] = True
                for nested in op.regions:
                    self.region(nested)
                builder.region.ops.append(op)

    def _replacement(self, builder: Builder, op: Op, finding: Finding) -> Value | None:
        if finding.same_as is not None:
            return self.renamed.get(finding.same_as, finding.same_as)
        is_plain = DEFINITIONS[op.name].pure or op.name == "gpu.position"
        if op.name == "index":
            given = finding.operands[0]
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
    """The analysis relied on them, so the launch must still meet them."""
    needs = [op for op in Region(ops=dead).walk() if op.attributes.get("what") == "index_dims"]
    builder.region.ops[:0] = needs


def decide_presence(kernel: Kernel) -> None:
    """Put a constant in place of each use of a `gpu.is_whole`."""
    ops = list(kernel.body.walk())
    uniformity = functools.cache(functools.partial(block_uniformity, kernel))
    answers: dict[Value, Value] = {
        op.result: Constant(BOOL, int(op not in uniformity(op.attributes.get("lanes")).divergent))
        for op in ops
        if op.name == "gpu.is_whole"
    }
    for op in ops:
        op.operands = [answers.get(operand, operand) for operand in op.operands]
        # It has served its purpose, and would keep equal values from being merged.
        op.attributes.pop("alike", None)
