"""Hoists checks out of innermost loops, by giving each loop an unchecked copy.

Tests before the loop choose the copy. If any fails, the original runs instead, and raises exactly
where it always did, if at all. So no error is invented or lost, and no write is.
"""

from collections.abc import Sequence
from enum import IntEnum

from oxide.ir.analysis import Ranges, requirements
from oxide.ir.builder import TRUE, Builder, compare, conjunction, wrapped
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, falls_through
from oxide.ir.dialects.core import WRAPPING
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.types import BOOL, I32, I64, U64

_LONGEST_CHAIN = 64


class Motion(IntEnum):
    """How a value depends on the counter, provided that nothing wraps on the way."""

    FIXED = 0
    LINEAR = 1
    ONE_WAY = 2
    """For a bool: true throughout if it is true at both ends."""
    ANY = 3


class LoopTests:
    """Emits the tests for one loop that has none nested in it, and gathers them in `tests`."""

    def __init__(self, loop: Op, builder: Builder) -> None:
        self.loop, self.builder = loop, builder
        self.tests: list[Value] = []
        self._sources: dict[Value, Op] = {}
        self._ends: dict[Value, tuple[Value, Value]] = {}
        self._chains: dict[Value, int] = {}
        self._motions = dict.fromkeys(loop.body.arguments, Motion.ANY)
        if loop.name == "for":
            self._motions[loop.body.arguments[0]] = Motion.LINEAR
        for op in loop.body.walk():
            chain = 1 + max((self._chains.get(value, 0) for value in op.operands), default=0)
            motion = self._motion_of(op) if chain <= _LONGEST_CHAIN else Motion.ANY
            for result in op.results:
                self._sources[result], self._motions[result] = op, motion
                self._chains[result] = chain * (motion != Motion.ANY)

    def motion(self, value: Value) -> Motion:
        return self._motions.get(value, Motion.FIXED)

    def _motion_of(self, op: Op) -> Motion:
        if not DEFINITIONS[op.name].pure and op.name not in ("index", "gpu.position"):
            return Motion.ANY
        if op.result.type.is_float:
            # Computed twice, it might be fused differently.
            return Motion.ANY
        motions = list(map(self.motion, op.operands))
        worst = max(motions, default=Motion.FIXED)
        if worst in (Motion.FIXED, Motion.ANY):
            return worst
        if op.operands[0].type is BOOL:
            return Motion.ONE_WAY if op.name == "and" else Motion.ANY
        name = op.attributes["operation"] if op.name == "fits" else op.name
        is_single = sum(motion != Motion.FIXED for motion in motions) == 1
        by_constant = isinstance(op.operands[-1], Constant) and op.operands[-1].value > 0
        if name in ("add", "sub") and (is_single or worst == Motion.LINEAR):
            return worst
        if not is_single:
            return Motion.ANY
        if name == "mul" or (name == "shl" and by_constant):
            return worst
        if name == "cast" and op.result.type.is_integer:
            return worst
        if name == "index" and motions[1] == Motion.FIXED:
            return worst
        if name in ("min", "max") or (name in ("floordiv", "shr") and by_constant):
            return Motion.ONE_WAY
        is_order = name == "compare" and op.attributes["predicate"] != "ne"
        return Motion.ONE_WAY if is_order else Motion.ANY

    def can_hoist(self, check: Op) -> bool:
        return self.motion(check.result if check.results else check.operands[0]) != Motion.ANY

    def hoist(self, check: Op) -> None:
        """Add the tests under which a `check` or an `index` always passes."""
        if check.name == "index":
            self.ends(check.result)
        else:
            self.tests += self.ends(check.operands[0])

    def is_tested(self, index: Op) -> bool:
        return index.result in self._ends

    def ends(self, value: Value) -> tuple[Value, Value]:
        """What `value` is at the least and the most that the counter can be."""
        if value not in self._motions:
            return value, value
        if value not in self._ends:
            op = self._sources.get(value)
            if op is None:
                self._ends[value] = self._counter_ends()
            else:
                self._ends[value] = self._evaluate_twice(op)
        return self._ends[value]

    def _evaluate_twice(self, op: Op) -> tuple[Value, Value]:
        pairs = list(map(self.ends, op.operands))
        first = self._evaluate(op, [pair[0] for pair in pairs])
        if self.motion(op.result) == Motion.FIXED:
            return first, first
        return first, self._evaluate(op, [pair[1] for pair in pairs])

    def _evaluate(self, op: Op, operands: list[Value]) -> Value:
        builder, type = self.builder, op.result.type
        moves = self.motion(op.result) != Motion.FIXED
        if op.name == "index":
            index, length = operands
            if op.attributes["wrap"] and not moves:
                index = wrapped(builder, index, length)
            self.tests += compare(builder, "ge", index, 0), compare(builder, "lt", index, length)
            return index
        if moves and op.name in WRAPPING:
            self.tests.append(builder.value("fits", operands, BOOL, operation=op.name))
        elif moves and op.name == "cast":
            for predicate, bound in zip(("ge", "le"), type.bounds, strict=True):
                if operands[0].type.holds(bound):
                    self.tests.append(compare(builder, predicate, operands[0], bound))
        attributes = {key: op.attributes[key] for key in DEFINITIONS[op.name].attributes}
        return builder.value(op.name, operands, type, **attributes)

    def _counter_ends(self) -> tuple[Value, Value]:
        """If the loop is empty these mean nothing, and either copy of it will do."""
        builder = self.builder
        start, stop, step = self.loop.operands[:RANGE_OPERANDS]
        is_falling = isinstance(step, Constant) and step.value < 0
        last = builder.value("add", [stop, Constant(I64, 1 if is_falling else -1)], I64)
        if not isinstance(step, Constant):
            self.tests.append(compare(builder, "gt", step, 0))
        elif abs(step.value) != 1:
            self.tests.append(builder.value("fits", [last, start], BOOL, operation="sub"))
            beyond = builder.value("mod", [builder.value("sub", [last, start], I64), step], I64)
            last = builder.value("sub", [last, beyond], I64)
        return start, last


# No access to memory relies on these, as it does on the check of a `reshape`.
_HARMLESS = ("AssertionError", "OverflowError", "ZeroDivisionError")
_READING = ("load", "gpu.position", "gpu.require", "scope", "exit", "continue")


def is_deferrable(check: Op) -> bool:
    return check.attributes["exception"] in _HARMLESS or "deferrable" in check.attributes


def can_speculate(loop: Op, tests: LoopTests) -> bool:
    """Whether the loop has no effect, always runs to its end, and is safe with any index 0."""
    ops = list(loop.body.walk())
    own = {None, loop, *ops}

    def is_harmless(op: Op) -> bool:
        if op.name == "if":
            # A value leaves a region only on a jump, and so does the news of a failed check.
            return not any(branch.ops and falls_through(branch) for branch in op.regions)
        if op.name == "index":
            return tests.motion(op.operands[1]) == Motion.FIXED
        if op.name == "check":
            return is_deferrable(op) or tests.can_hoist(op)
        return DEFINITIONS[op.name].pure or (op.name in _READING and op.target in own)

    return loop.name == "for" and all(map(is_harmless, ops))


def defer_checks(loop: Op) -> Value:
    """Turn the checks into one more result of the loop, which says whether they all passed."""
    passed, result = Value(BOOL), Value(BOOL)
    loop.operands.append(TRUE)
    loop.body.arguments.append(passed)
    loop.results.append(result)
    _defer(loop.body, passed)
    return result


def _defer(region: Region, passed: Value) -> None:
    ops, region.ops = region.ops, []
    builder = Builder(region)
    for op in ops:
        builder.location = op.location
        if op.name == "check":
            passed = conjunction(builder, [passed, op.operands[0]])
        elif op.name == "index" and not op.attributes.get("trusted"):
            index, length = (builder.value("cast", [value], U64) for value in op.operands)
            inside = compare(builder, "lt", index, length)
            choices = [inside, op.operands[0], Constant(op.result.type, 0)]
            op.operands[0] = builder.value("select", choices, op.result.type)
            op.attributes |= {"trusted": True, "wrap": False}
            passed = conjunction(builder, [passed, inside])
            region.ops.append(op)
        else:
            for nested in op.regions:
                _defer(nested, passed)
            if op.target is not None:
                op.operands.append(passed)
            elif op.name == "scope":
                passed = Value(BOOL)
                op.results.append(passed)
            region.ops.append(op)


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
