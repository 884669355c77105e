"""Starts the loads of several iterations of a loop at once, in a kernel that is not coarsened.

A loop such as a grid stride has one load in flight in each thread, and so waits for memory. LLVM
cannot unroll it if its step is not a constant, or move a load above a check. This pass unrolls it,
and puts a copy of each load at the top. The copy runs under the branches and checks that the load
has in its own iteration, so it accesses nothing out of bounds. Everything else keeps its order.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

from oxide.ir.builder import TRUE, Builder, compare, conjunction, wrapped
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, constant_trip_count, initial
from oxide.ir.dialects.definition import types_of
from oxide.ir.nodes import Attributes, Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.passes.cleanup import remove_dead_code
from oxide.ir.passes.coarsening.memory import may_overlap
from oxide.ir.passes.unrolling import CHECKS, Rounding, emit_iteration
from oxide.ir.passes.versioning import clone
from oxide.ir.types import BOOL, GLOBAL, LOCAL

_COPIES = 4
"""Iterations at once. If one load waits for another, up to as many again join them."""
_MAX_OPS = 160
_MAX_BYTES = 32
"""An iteration that loads more has enough in flight."""
_FEW_TRIPS = 32
"""A constant count up to this is left for LLVM to unroll in full."""
_ALLOWED = {"load", "store", "gpu.position", "gpu.require", "if", "scope", *CHECKS}


def hoist_loads(kernel: Kernel) -> None:
    """Unroll the innermost loops that gain, in a kernel that has the attribute `hoist_loads`."""
    if not kernel.attributes.pop("hoist_loads", False) or "tile" in kernel.attributes:
        return
    ops = list(kernel.body.walk())
    arrays: dict[Value, Value] = {}
    for op in ops:
        if op.name == "offset":
            arrays[op.result] = arrays.get(op.operands[0], op.operands[0])
    loops = [_Loop(op, arrays) for op in ops if _can_unroll(op)]
    loops = [loop for loop in loops if 0 < loop.size <= _MAX_BYTES]
    if not loops:
        return
    rounding = Rounding(kernel)
    unrolled = {loop.op: loop.unrolled() for loop in loops if rounding.allows_unrolling(loop.op)}
    for region in (kernel.body, *(region for op in ops for region in op.regions)):
        region.ops = [new for op in region.ops for new in unrolled.get(op, [op])]
    remove_dead_code(kernel)


def _can_unroll(loop: Op) -> bool:
    """Whether it is long, runs to its end, and never synchronises."""
    facts = loop.attributes
    if loop.name != "for" or "fallback" in facts or "unrolled" in facts:
        return False
    trips, ops = constant_trip_count(loop), list(loop.body.walk())
    if len(ops) > _MAX_OPS or (trips or math.inf) <= _FEW_TRIPS:
        return False
    own = {loop, *ops}
    return all(
        (
            op.name in _ALLOWED
            or DEFINITIONS[op.name].pure
            or op.target in own
            or (op.name == "gpu.atomic" and op.attributes["order"] == "relaxed")
        )
        and not any(value.type is LOCAL for value in op.operands)
        and not (op.name == "scope" and any(value.type.is_pointer for value in op.results))
        for op in ops
    )


class _Loop:
    """Finds the loads that can be hoisted, and emits the unrolled loop.

    A value's *level* counts the hoisted loads that it waits for, one after another. It is infinite
    if the value cannot be had ahead of its iteration.
    """

    def __init__(self, op: Op, arrays: dict[Value, Value]) -> None:
        self.op, self._arrays = op, arrays
        writes = (w.operands[0] for w in op.body.walk() if w.name in ("store", "gpu.atomic"))
        self._written = [arrays.get(at, at) for at in writes if at.type is GLOBAL]
        self._levels: dict[Value | Op, float] = defaultdict(int)
        """For an `if` or a `scope`, the highest level among the conditions in it."""
        self._levels.update(dict.fromkeys(carried(op), math.inf))
        self._groups: dict[tuple[float, Region], list[Op]] = defaultdict(list)
        """The loads to hoist, by their level and their region."""
        self._analyse(op.body, 0)
        self._copies = _COPIES * (2 if any(level > 1 for level, _ in self._groups) else 1)
        loads = (load for group in self._groups.values() for load in group)
        self.size = sum(value.type.size for load in loads for value in load.results)

    def _analyse(self, region: Region, reached: float) -> float:
        """`reached` is the level that decides whether the region runs. Returns the highest level
        among its conditions."""
        levels, highest = self._levels, 0.0
        for op in region.ops:
            level = max((levels[value] for value in op.operands), default=0)
            if op.regions:
                inner = [self._analyse(nested, max(reached, level)) for nested in op.regions]
                level = levels[op] = max(level, *inner)
                highest = max(highest, level)
                reached = max(reached, level) if _may_leave(op) else reached
            elif op.name in CHECKS:
                highest, reached = max(highest, level), max(reached, level)
            elif op.name == "load" and self._is_unchanged(op) and max(level, reached) < math.inf:
                level = max(level, reached) + 1
                self._groups[level, region].append(op)
            elif op.target is not None and op.name == "exit":
                for result, value in zip(op.target.results, op.operands, strict=True):
                    levels[result] = max(levels[result], levels[value])
            elif not _is_repeatable(op):
                level = math.inf
            levels.update({result: max(levels[result], level) for result in op.results})
        return highest

    def _is_unchanged(self, load: Op) -> bool:
        array = self._arrays.get(load.operands[0], load.operands[0])
        if not all(isinstance(each, Parameter) for each in (array, *self._written)):
            return False
        return array.type is GLOBAL and not any(may_overlap(array, w) for w in self._written)

    def unrolled(self) -> list[Op]:
        """A loop that runs while `_COPIES` iterations are left, and then the original one."""
        loop, builder = self.op, Builder(Region())
        builder.location, type = loop.location, loop.operands[0].type
        start, stop, step = loop.operands[:RANGE_OPERANDS]

        def compute(name: str, left: Value, right: Value | int) -> Value:
            right = Constant(type, right) if isinstance(right, int) else right
            return builder.value(name, [left, right], type)

        # It is skipped if the loop counts down, or if the counter could wrap.
        (least, most), copies = type.bounds, self._copies
        is_signed = "nonnegative" not in loop.attributes
        room = compute("sub", Constant(type, most), compute("max", stop, 0) if is_signed else stop)
        tests = [compare(builder, "le", step, compute("floordiv", room, copies))]
        usable = compute("min", step, most // copies)
        if is_signed:
            tests.append(compare(builder, "gt", step, 0))
            usable = compute("max", usable, 1)
        reach, stride = (compute("mul", usable, count) for count in (_COPIES - 1, copies))
        lowest = compute("add", reach, least) if is_signed else reach
        limit = compute("sub", compute("max", stop, lowest), reach)
        limit = builder.value("select", [conjunction(builder, tests), limit, start], type)
        state = [start, *initial(loop)]
        body = Region([Value(value.type) for value in (start, *state)])
        facts: Attributes = loop.attributes | {"exact": True, "unrolled": True}
        operands = [start, limit, stride, *state]
        main = builder.emit("for", operands, types_of(state), regions=[body], **facts)
        with builder.inside(body):
            self._emit_body(builder, main, stop, step)
        loop.operands[0], *loop.operands[RANGE_OPERANDS:] = main.results
        loop.attributes["unrolled"] = True
        return [*builder.region.ops, loop]

    def _emit_body(self, builder: Builder, main: Op, stop: Value, step: Value) -> None:
        loop, (first, _, *values) = self.op, main.body.arguments
        counters = [first]
        for _ in range(self._copies):
            counters.append(
                builder.value("add", [counters[-1], step], first.type, **loop.attributes)
            )
        following = counters.pop()
        guards: list[list[Value]] = [[]] * _COPIES
        guards += ([compare(builder, "lt", at, stop)] for at in counters[_COPIES:])
        iterations = [(*each, dict[Value, Value]()) for each in zip(counters, guards, strict=True)]
        for (level, _), loads in sorted(self._groups.items(), key=lambda item: item[0][0]):
            for counter, exists, known in iterations:
                copies = known | {loop.body.arguments[0]: counter}
                known.update(_Slice(builder, self._levels, level, loads, copies).emit(loop, exists))
        for counter, exists, known in iterations:
            for guard in exists:
                with _unless(builder, guard):
                    builder.emit("continue", [following, *values], target=main)
            values = self._iteration(builder, [counter, *values], known)
        builder.emit("continue", [following, *values], target=main)

    def _iteration(
        self, builder: Builder, arguments: list[Value], loaded: dict[Value, Value]
    ) -> list[Value]:
        """Emit a copy of the body that uses the hoisted loads, which leaves its own unused."""
        copies, region = dict(zip(self.op.body.arguments, arguments, strict=True)), Region()
        with builder.inside(region):
            values = emit_iteration(builder, self.op, copies)
        hoisted = {copies[value]: early for value, early in loaded.items()}
        for op in region.walk():
            op.operands = [hoisted.get(value, value) for value in op.operands]
        builder.region.ops += region.ops
        return [hoisted.get(value, value) for value in values]


def _is_repeatable(op: Op) -> bool:
    """Computed in another place, a float might be fused into FMAs differently."""
    return op.name == "gpu.position" or (DEFINITIONS[op.name].pure and not op.result.type.is_float)


def _may_leave(op: Op) -> bool:
    """Whether control may enter `op` and not go on after it."""
    ops = set(Region(ops=[op]).walk())
    return any(each.name in CHECKS or (each.target and each.target not in ops) for each in ops)


def _unless(builder: Builder, condition: Value) -> AbstractContextManager[None]:
    return builder.inside(builder.emit("if", [condition], regions=[Region(), Region()]).regions[1])


class _Slice:
    """Copies as much of one iteration as some loads need. Where they would not run, they give 0."""

    def __init__(
        self,
        builder: Builder,
        levels: dict[Value | Op, float],
        level: float,
        loads: Sequence[Op],
        copies: dict[Value, Value],
    ) -> None:
        self._builder, self._levels, self._level = builder, levels, level
        self._loads, self._copies = loads, copies
        self._results = [value for load in loads for value in load.results]
        # LLVM would not merge early loads, of which a vector's first has the wider alignment.
        self._are_single = len(self._results) == len(loads) and all(
            op.attributes["align"] == op.result.type.size for op in loads
        )
        self._scopes: dict[Op, Op] = {}

    def emit(self, loop: Op, guards: Sequence[Value]) -> dict[Value, Value]:
        """Gives the hoisted value for each result of the loads."""
        self._scope = self._builder.emit("scope", (), types_of(self._results), regions=[Region()])
        with self._builder.inside(self._scope.body):
            self._require(*guards)
            self._region(loop.body)
        return dict(zip(self._results, self._scope.results, strict=True))

    def _values(self, values: Sequence[Value]) -> list[Value]:
        return [
            self._copies.get(value, value if self._levels[value] < self._level else _zero(value))
            for value in values
        ]

    def _leave(self) -> None:
        loaded = [self._copies.get(value) or _zero(value) for value in self._results]
        self._builder.emit("exit", loaded, target=self._scope)

    def _require(self, *conditions: Value) -> None:
        if conditions:
            with _unless(self._builder, conjunction(self._builder, conditions)):
                self._leave()

    def _region(self, region: Region) -> None:
        builder, copies = self._builder, self._copies
        for op in region.ops:
            builder.location = op.location
            if op in self._loads:
                builder.region.ops.append(copy := clone(op, copies, {}))
                copy.attributes["early"] = self._are_single
                if op is self._loads[-1]:
                    self._leave()
                    return
            elif op.regions and self._loads[0] in Region(ops=[op]).walk():
                self._enter(op)
                return
            elif op.target in self._scopes:
                builder.emit("exit", self._values(op.operands), target=self._scopes[op.target])
            elif op.target is not None:
                self._leave()
            elif op.name == "check":
                self._require(*self._values(op.operands[:1]))
            elif op.name == "index":
                self._index(op)
            elif op.regions and self._levels[op] < self._level:
                self._compound(op)
            elif _is_repeatable(op) and self._levels[op.result] < self._level:
                builder.region.ops.append(clone(op, copies, {}))

    def _enter(self, op: Op) -> None:
        """Follow an `if` or a `scope` that holds the loads."""
        region = next(nested for nested in op.regions if self._loads[0] in nested.walk())
        if op.name == "if":
            (condition,) = self._values(op.operands)
            if region is op.regions[1]:
                condition = self._builder.value("xor", [condition, TRUE], BOOL)
            self._require(condition)
        self._region(region)

    def _compound(self, op: Op) -> None:
        regions, types = [Region() for _ in op.regions], types_of(op.results)
        copy = self._builder.emit(op.name, self._values(op.operands), types, regions=regions)
        self._scopes[op] = copy
        for nested, region in zip(op.regions, regions, strict=True):
            with self._builder.inside(region):
                self._region(nested)
        self._copies.update(zip(op.results, copy.results, strict=True))

    def _index(self, op: Op) -> None:
        builder, (index, length) = self._builder, self._values(op.operands)
        index = wrapped(builder, index, length) if op.attributes["wrap"] else index
        self._require(compare(builder, "ge", index, 0), compare(builder, "lt", index, length))
        self._copies[op.result] = index


def _zero(value: Value) -> Constant:
    return Constant(value.type, 0.0 if value.type.is_float else 0)
