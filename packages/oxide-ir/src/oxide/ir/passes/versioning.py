"""Loop versioning: hoists checks out of an innermost loop by giving it an unchecked clone.

Guards before the loop choose the clone. A value that is monotonic in the induction variable is in
range throughout if it is in range at both ends, so the guards test the first and last iteration. If
any fails, the original loop runs instead, and raises exactly where it always did, if at all. So no
error is invented or lost, and neither is any write.

A check that cannot be hoisted, such as that of `x[at[i]]`, may still be *speculated* if the loop
only reads. The clone then uses index 0 in place of a bad one and clears a flag, so that its loads
need not wait for a branch. If the flag ends up cleared, the clone's results are discarded and the
original loop runs from the start.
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

_MAX_CHAIN = 64


class Evolution(IntEnum):
    """How a value changes with the induction variable, provided that nothing wraps."""

    INVARIANT = 0
    AFFINE = 1
    MONOTONIC = 2
    """For a bool, this means that it is true throughout if it is true at both ends."""
    UNKNOWN = 3


class LoopGuards:
    """Emits the guards for one innermost loop, and collects their results in `conditions`."""

    def __init__(self, loop: Op, builder: Builder) -> None:
        self.loop, self.builder = loop, builder
        self.conditions: list[Value] = []
        self._sources: dict[Value, Op] = {}
        self._endpoints: dict[Value, tuple[Value, Value]] = {}
        self._chains: dict[Value, int] = {}
        self._evolutions = dict.fromkeys(loop.body.arguments, Evolution.UNKNOWN)
        if loop.name == "for":
            self._evolutions[loop.body.arguments[0]] = Evolution.AFFINE
        for op in loop.body.walk():
            chain = 1 + max((self._chains.get(value, 0) for value in op.operands), default=0)
            evolution = self._evolution_of(op) if chain <= _MAX_CHAIN else Evolution.UNKNOWN
            for result in op.results:
                self._sources[result], self._evolutions[result] = op, evolution
                self._chains[result] = chain * (evolution != Evolution.UNKNOWN)

    def evolution(self, value: Value) -> Evolution:
        return self._evolutions.get(value, Evolution.INVARIANT)

    def _evolution_of(self, op: Op) -> Evolution:
        if not DEFINITIONS[op.name].pure and op.name not in ("index", "gpu.position"):
            return Evolution.UNKNOWN
        if op.result.type.is_float:
            # Recomputed before the loop, a float might be fused into FMAs differently.
            return Evolution.UNKNOWN
        evolutions = list(map(self.evolution, op.operands))
        worst = max(evolutions, default=Evolution.INVARIANT)
        if worst in (Evolution.INVARIANT, Evolution.UNKNOWN):
            return worst
        if op.operands[0].type is BOOL:
            return Evolution.MONOTONIC if op.name == "and" else Evolution.UNKNOWN
        name = op.attributes["operation"] if op.name == "fits" else op.name
        is_single = sum(evolution != Evolution.INVARIANT for evolution in evolutions) == 1
        by_constant = isinstance(op.operands[-1], Constant) and op.operands[-1].value > 0
        if name in ("add", "sub") and (is_single or worst == Evolution.AFFINE):
            return worst
        if not is_single:
            return Evolution.UNKNOWN
        if name == "mul" or (name == "shl" and by_constant):
            return worst
        if name == "cast" and op.result.type.is_integer:
            return worst
        if name == "index" and evolutions[1] == Evolution.INVARIANT:
            return worst
        if name in ("min", "max") or (name in ("floordiv", "shr") and by_constant):
            return Evolution.MONOTONIC
        is_order = name == "compare" and op.attributes["predicate"] != "ne"
        return Evolution.MONOTONIC if is_order else Evolution.UNKNOWN

    def can_hoist(self, check: Op) -> bool:
        return (
            self.evolution(check.result if check.results else check.operands[0])
            != Evolution.UNKNOWN
        )

    def hoist(self, check: Op) -> None:
        """Add the guards under which a `check` or an `index` passes in every iteration."""
        if check.name == "index":
            self.endpoints(check.result)
        else:
            self.conditions += self.endpoints(check.operands[0])

    def is_guarded(self, index: Op) -> bool:
        return index.result in self._endpoints

    def endpoints(self, value: Value) -> tuple[Value, Value]:
        """Emit `value` as it is in the first iteration and in the last."""
        if value not in self._evolutions:
            return value, value
        if value not in self._endpoints:
            op = self._sources.get(value)
            if op is None:
                self._endpoints[value] = self._induction_endpoints()
            else:
                self._endpoints[value] = self._evaluate_twice(op)
        return self._endpoints[value]

    def _evaluate_twice(self, op: Op) -> tuple[Value, Value]:
        pairs = list(map(self.endpoints, op.operands))
        first = self._evaluate(op, [pair[0] for pair in pairs])
        if self.evolution(op.result) == Evolution.INVARIANT:
            return first, first
        return first, self._evaluate(op, [pair[1] for pair in pairs])

    def _evaluate(self, op: Op, operands: list[Value]) -> Value:
        builder, type = self.builder, op.result.type
        varies = self.evolution(op.result) != Evolution.INVARIANT
        if op.name == "index":
            index, length = operands
            if op.attributes["wrap"] and not varies:
                index = wrapped(builder, index, length)
            self.conditions += (
                compare(builder, "ge", index, 0),
                compare(builder, "lt", index, length),
            )
            return index
        if varies and op.name in WRAPPING:
            self.conditions.append(builder.value("fits", operands, BOOL, operation=op.name))
        elif varies and op.name == "cast":
            for predicate, bound in zip(("ge", "le"), type.bounds, strict=True):
                if operands[0].type.holds(bound):
                    self.conditions.append(compare(builder, predicate, operands[0], bound))
        attributes = {key: op.attributes[key] for key in DEFINITIONS[op.name].attributes}
        return builder.value(op.name, operands, type, **attributes)

    def _induction_endpoints(self) -> tuple[Value, Value]:
        """The first and last value of the induction variable. They are meaningless for an empty
        loop, but then either version of the loop will do."""
        builder = self.builder
        start, stop, step = self.loop.operands[:RANGE_OPERANDS]
        is_falling = isinstance(step, Constant) and step.value < 0
        last = builder.value("add", [stop, Constant(I64, 1 if is_falling else -1)], I64)
        if not isinstance(step, Constant):
            self.conditions.append(compare(builder, "gt", step, 0))
        elif abs(step.value) != 1:
            self.conditions.append(builder.value("fits", [last, start], BOOL, operation="sub"))
            beyond = builder.value("mod", [builder.value("sub", [last, start], I64), step], I64)
            last = builder.value("sub", [last, beyond], I64)
        return start, last


# Memory safety never depends on these checks, as it does on that of a `reshape`.
_DEFERRABLE = ("AssertionError", "OverflowError", "ZeroDivisionError")
_READ_ONLY = ("load", "gpu.position", "gpu.require", "scope", "exit", "continue")


def is_deferrable(check: Op) -> bool:
    return check.attributes["exception"] in _DEFERRABLE or "deferrable" in check.attributes


def can_speculate(loop: Op, guards: LoopGuards) -> bool:
    """Whether the loop has no effects or early exit, and is safe with 0 in place of any index."""
    ops = list(loop.body.walk())
    own = {None, loop, *ops}

    def is_speculatable(op: Op) -> bool:
        if op.name == "if":
            # The flag, like any value, can leave a region only on a jump.
            return not any(branch.ops and falls_through(branch) for branch in op.regions)
        if op.name == "index":
            return guards.evolution(op.operands[1]) == Evolution.INVARIANT
        if op.name == "check":
            return is_deferrable(op) or guards.can_hoist(op)
        return DEFINITIONS[op.name].pure or (op.name in _READ_ONLY and op.target in own)

    return loop.name == "for" and all(map(is_speculatable, ops))


def defer_checks(loop: Op) -> Value:
    """Replace the loop's checks by a carried flag, and return it: true if they all passed."""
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
_MAX_SPECULATED_TRIPS = 2**32
# Barriers and allocations are left out: threads in different versions of a loop could not meet at a
# barrier, and would not share an allocation.
_CLONABLE = {
    *("load", "store", "index", "check", "raise", "gpu.atomic", "gpu.position", "gpu.require"),
    *("if", "scope", "exit", "continue", "return", "gpu.prefetch"),
}


def version_loops(kernel: Kernel, ranges: Ranges) -> bool:
    """Version the loops that gain, if only a 32-bit induction variable; say whether any did."""
    loops = {op for op in kernel.body.walk() if op.name in ("for", "loop") and _can_clone(op)}
    # If failed threads keep running, a new branch could make a uniform check divergent.
    if loops and not requirements(kernel).every_thread:
        _Versioner(kernel, loops, ranges).region(kernel.body)
    return any("fallback" in loop.attributes for loop in loops)


def _can_clone(loop: Op) -> bool:
    for count, op in enumerate(loop.body.walk()):
        is_pure = DEFINITIONS[op.name].pure or op.attributes.get("effects") is False
        if count > _MAX_OPS or not (op.name in _CLONABLE or is_pure):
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
            if op in self.loops and op in self.ranges.op_facts:
                region.ops += self._versions(op)
                continue
            for nested in op.regions:
                self.region(nested)
            region.ops.append(op)

    def _may_fail(self, op: Op) -> bool:
        facts = self.ranges.op_facts.get(op)
        if facts is None or op.name not in ("index", "check") or op.attributes.get("trusted"):
            return False
        return not facts.condition and facts.same_as is None

    def _versions(self, loop: Op) -> list[Op]:
        builder = Builder(Region())
        builder.location = loop.location
        guards, ops = LoopGuards(loop, builder), list(loop.body.walk())
        checks = list(filter(self._may_fail, ops))
        hoisted = set(filter(guards.can_hoist, checks))
        speculates = len(hoisted) < len(checks) and can_speculate(loop, guards)
        if speculates:
            hoisted |= self._prepare_to_speculate(guards, ops)
        for check in ops:
            if check in hoisted:
                guards.hoist(check)
        # A 64-bit induction variable is cheap in an unrolled loop, but not with an early exit.
        own = {None, loop, *ops}
        may_leave = any(op.target not in own for op in ops)
        if self.expects_narrow and (guards.conditions or speculates or may_leave):
            self._guard_32_bit_limits(guards, ops)
        if speculates:
            self._guard_trip_count(guards)
        if not guards.conditions and not speculates:
            return [loop]

        clones: dict[Op, Op] = {}
        fast = clone(loop, {}, clones)
        for op in ops:
            if op.name == "index" and guards.is_guarded(op):
                clones[op].attributes["trusted"] = True
                clones[op].attributes["wrap"] &= guards.evolution(op.result) == Evolution.INVARIANT
            elif op in hoisted:
                clones[op].operands[0] = TRUE
        loop.attributes["fallback"] = True
        return _select_version(
            builder, conjunction(builder, guards.conditions), fast, loop, speculates
        )

    def _prepare_to_speculate(self, guards: LoopGuards, ops: list[Op]) -> set[Op]:
        """Guard that no indexed axis is empty, so that index 0 is safe. Returns the checks that
        cannot be deferred, and so must be hoisted."""
        for op in ops:
            if op.name == "index":
                guards.conditions.append(
                    compare(guards.builder, "gt", guards.endpoints(op.operands[1])[0], 0)
                )
        return {op for op in ops if op.name == "check" and not is_deferrable(op)}

    def _guard_trip_count(self, guards: LoopGuards) -> None:
        """Guard the trip count: a deferred error is raised only once the loop has ended."""
        start, stop = limits = guards.loop.operands[:2]
        constants = [int(limit.value) for limit in limits if isinstance(limit, Constant)]
        if self.expects_narrow and all(map(I32.holds, constants)):
            return
        builder = guards.builder
        length = builder.value("sub", [stop, start], I64)
        guards.conditions += [
            builder.value("fits", [stop, start], BOOL, operation="sub"),
            compare(builder, "le", length, _MAX_SPECULATED_TRIPS),
            compare(builder, "ge", length, -_MAX_SPECULATED_TRIPS),
        ]

    def _guard_32_bit_limits(self, guards: LoopGuards, ops: list[Op]) -> None:
        """Guard that the loop's start, step and limit fit in 32 bits."""
        loop = guards.loop
        counted = loop.name == "for"
        limits = loop.operands[:RANGE_OPERANDS] if counted else []
        starts = dict(zip(carried(loop), loop.operands[len(limits) :], strict=True))
        for op in ops:
            if op.name == "compare" and op.attributes["predicate"] not in ("eq", "ne"):
                for moving, limit in (op.operands, op.operands[::-1]):
                    if moving in starts and guards.evolution(limit) == Evolution.INVARIANT:
                        limits += starts[moving], limit
        for limit in dict.fromkeys(limits):
            if limit.type is I64 and not isinstance(limit, Constant):
                low, high = self.ranges.bounds(limit)
                value = guards.endpoints(limit)[0]
                if not I32.holds(low):
                    guards.conditions.append(compare(guards.builder, "ge", value, I32.bounds[0]))
                if not I32.holds(high):
                    guards.conditions.append(compare(guards.builder, "le", value, I32.bounds[1]))


def clone(op: Op, values: dict[Value, Value], ops: dict[Op, Op]) -> Op:
    """Deep-copy `op`, with operands mapped by `values`. Adds the copies to `values` and `ops`."""

    def fresh(originals: Sequence[Value]) -> list[Value]:
        copies = [Value(original.type) for original in originals]
        values.update(zip(originals, copies, strict=True))
        return copies

    operands = [values.get(operand, operand) for operand in op.operands]
    target = op.target and ops.get(op.target, op.target)
    copy = ops[op] = Op(op.name, operands, [], dict(op.attributes), (), target, op.location)
    copy.regions = [
        Region(fresh(region.arguments), [clone(nested, values, ops) for nested in region.ops])
        for region in op.regions
    ]
    copy.results = fresh(op.results)
    return copy


def _select_version(
    builder: Builder, test: Value, fast: Op, slow: Op, speculates: bool
) -> list[Op]:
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
