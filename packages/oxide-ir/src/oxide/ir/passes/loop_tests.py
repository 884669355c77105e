"""Tests, made before a loop, which show that checks inside it will pass every time.

A value that moves one way with the counter is in range throughout if it is at both ends.
"""

from enum import IntEnum

from oxide.ir.builder import Builder
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS
from oxide.ir.dialects.core import WRAPPING
from oxide.ir.nodes import Constant, Op, Value
from oxide.ir.passes.conditions import compare, wrapped
from oxide.ir.types import BOOL, I64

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
