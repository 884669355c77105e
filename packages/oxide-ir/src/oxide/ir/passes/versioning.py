"""Hoists checks out of innermost loops, by giving each loop an unchecked copy.

Tests before the loop choose the copy. If any fails, the original runs instead, and raises exactly
where it always did, if at all. So no error is invented or lost, and no write is.
"""

from collections.abc import Sequence

from oxide.ir.analysis import Ranges, requirements
from oxide.ir.builder import Builder
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.conditions import TRUE, compare, conjunction
from oxide.ir.passes.loop_tests import LoopTests, Motion
from oxide.ir.passes.speculation import can_speculate, defer_checks, is_deferrable
from oxide.ir.types import BOOL, I32, I64

_MAX_OPS = 600
_LONGEST_SPECULATION = 2**32
# Threads in two copies of a loop could not meet at a barrier, and would have two allocations.
_COPYABLE = {
    *("load", "store", "index", "check", "raise", "gpu.atomic", "gpu.position", "gpu.require"),
    *("if", "scope", "exit", "continue", "return", "gpu.prefetch"),
}


def version_loops(kernel: Kernel, ranges: Ranges) -> bool:
    """Say whether any loop got a copy. One may also get it so as to count in 32 bits."""
    loops = {op for op in kernel.body.walk() if op.name in ("for", "loop") and _can_copy(op)}
    # Where threads go on after a fault, a new branch could make a uniform check a partial one.
    if loops and not requirements(kernel).every_thread:
        _Versioner(kernel, loops, ranges).region(kernel.body)
    return any("fallback" in loop.attributes for loop in loops)


def _can_copy(loop: Op) -> bool:
    for count, op in enumerate(loop.body.walk()):
        is_pure = DEFINITIONS[op.name].pure or op.attributes.get("effects") is False
        if count > _MAX_OPS or not (op.name in _COPYABLE or is_pure):
            return False
        if op.name == "gpu.atomic" and loop.name == "loop":
            return False
    return loop.name == "loop" or loop.body.arguments[0].type is I64


class _Versioner:
    def __init__(self, kernel: Kernel, loops: set[Op], ranges: Ranges) -> None:
        self.loops, self.ranges = loops, ranges
        limits = [p.attributes["range"][1] for p in kernel.parameters if "range" in p.attributes]
        self.expects_narrow = all(map(I32.holds, limits))

    def region(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            if op in self.loops and op in self.ranges.findings:
                region.ops += self._versions(op)
                continue
            for nested in op.regions:
                self.region(nested)
            region.ops.append(op)

    def _may_fail(self, op: Op) -> bool:
        finding = self.ranges.findings.get(op)
        if finding is None or op.name not in ("index", "check") or op.attributes.get("trusted"):
            return False
        return not finding.condition and finding.same_as is None

    def _versions(self, loop: Op) -> list[Op]:
        builder = Builder(Region())
        builder.location = loop.location
        tests, ops = LoopTests(loop, builder), list(loop.body.walk())
        checks = list(filter(self._may_fail, ops))
        hoisted = set(filter(tests.can_hoist, checks))
        speculates = len(hoisted) < len(checks) and can_speculate(loop, tests)
        if speculates:
            hoisted |= self._prepare_to_speculate(tests, ops)
        for check in ops:
            if check in hoisted:
                tests.hoist(check)
        # An unrolled loop hardly feels a wide counter, but one that may end early does.
        own = {None, loop, *ops}
        may_leave = any(op.target not in own for op in ops)
        if self.expects_narrow and (tests.tests or speculates or may_leave):
            self._test_limits(tests, ops)
        if speculates:
            self._test_length(tests)
        if not tests.tests and not speculates:
            return [loop]

        twins: dict[Op, Op] = {}
        fast = _copy(loop, {}, twins)
        for op in ops:
            if op.name == "index" and tests.is_tested(op):
                twins[op].attributes["trusted"] = True
                twins[op].attributes["wrap"] &= tests.motion(op.result) == Motion.FIXED
            elif op in hoisted:
                twins[op].operands[0] = TRUE
        loop.attributes["fallback"] = True
        return _choose(builder, conjunction(builder, tests.tests), fast, loop, speculates)

    def _prepare_to_speculate(self, tests: LoopTests, ops: list[Op]) -> set[Op]:
        """Test that each index 0 exists, and give the further checks that must be hoisted."""
        for op in ops:
            if op.name == "index":
                tests.tests.append(compare(tests.builder, "gt", tests.ends(op.operands[1])[0], 0))
        return {op for op in ops if op.name == "check" and not is_deferrable(op)}

    def _test_length(self, tests: LoopTests) -> None:
        """A deferred error waits for the loop's end, so there must be one in sight."""
        start, stop = limits = tests.loop.operands[:2]
        constants = [int(limit.value) for limit in limits if isinstance(limit, Constant)]
        if self.expects_narrow and all(map(I32.holds, constants)):
            return
        builder = tests.builder
        length = builder.value("sub", [stop, start], I64)
        tests.tests += [
            builder.value("fits", [stop, start], BOOL, operation="sub"),
            compare(builder, "le", length, _LONGEST_SPECULATION),
            compare(builder, "ge", length, -_LONGEST_SPECULATION),
        ]

    def _test_limits(self, tests: LoopTests, ops: list[Op]) -> None:
        """Test that what the loop counts from, by and up to fits 32 bits."""
        loop = tests.loop
        counted = loop.name == "for"
        limits = loop.operands[:RANGE_OPERANDS] if counted else []
        starts = dict(zip(carried(loop), loop.operands[len(limits) :], strict=True))
        for op in ops:
            if op.name == "compare" and op.attributes["predicate"] not in ("eq", "ne"):
                for moving, limit in (op.operands, op.operands[::-1]):
                    if moving in starts and tests.motion(limit) == Motion.FIXED:
                        limits += starts[moving], limit
        for limit in dict.fromkeys(limits):
            if limit.type is I64 and not isinstance(limit, Constant):
                low, high = self.ranges.bounds(limit)
                value = tests.ends(limit)[0]
                if not I32.holds(low):
                    tests.tests.append(compare(tests.builder, "ge", value, I32.bounds[0]))
                if not I32.holds(high):
                    tests.tests.append(compare(tests.builder, "le", value, I32.bounds[1]))


def _copy(op: Op, values: dict[Value, Value], ops: dict[Op, Op]) -> Op:
    """A deep copy, whose operands are renamed by `values`. Both maps gain what was copied."""

    def fresh(originals: Sequence[Value]) -> list[Value]:
        copies = [Value(original.type) for original in originals]
        values.update(zip(originals, copies, strict=True))
        return copies

    operands = [values.get(operand, operand) for operand in op.operands]
    target = op.target and ops.get(op.target, op.target)
    twin = ops[op] = Op(op.name, operands, [], dict(op.attributes), (), target, op.location)
    twin.regions = [
        Region(fresh(region.arguments), [_copy(nested, values, ops) for nested in region.ops])
        for region in op.regions
    ]
    twin.results = fresh(op.results)
    return twin


def _choose(builder: Builder, test: Value, fast: Op, slow: Op, speculates: bool) -> list[Op]:
    """The operations that run `fast` if `test` holds, and otherwise `slow`."""
    branch = Region(ops=[fast])
    if slow.name == "loop":
        builder.emit("if", [test], regions=[branch, Region()], likely=True)
        return [*builder.region.ops, slow]
    scope = builder.emit("scope", regions=[Region()])
    scope.results, slow.results = slow.results, [Value(value.type) for value in slow.results]
    results, finish = list(fast.results), branch
    if speculates:
        passed, finish = defer_checks(fast), Region()
        with builder.inside(branch):
            builder.emit("if", [passed], regions=[finish, Region()], likely=True)
    with builder.inside(finish):
        builder.emit("exit", results, target=scope)
    with builder.inside(scope.body):
        builder.emit("if", [test], regions=[branch, Region()], likely=True)
        scope.body.ops.append(slow)
        builder.emit("exit", slow.results, target=scope)
    return builder.region.ops
