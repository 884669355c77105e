"""Runs several iterations of a short arithmetic loop at a time, with one exit test for all.

In a loop such as an escape-time iteration, a third of the instructions count and branch. The loop
has no effects, so iterations can run speculatively, if-converted. If any of them would have left,
the original loop takes over from the values before them.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried
from oxide.ir.dialects.definition import types_of
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.coarsening.accesses import size_of
from oxide.ir.passes.coarsening.lockstep import PROMISES
from oxide.ir.passes.coarsening.masks import Masks
from oxide.ir.passes.coarsening.numbering import Numbering
from oxide.ir.passes.versioning import clone
from oxide.ir.types import I64

_COPIES = 8
_PEELED = 8
"""The iterations that run first, one by one, so that a loop which ends early wastes nothing."""
_LEAST_COUNT = 64
_MAX_SIZE = 16
_CONTROL = ("if", "scope", "exit", "continue", "return", "check")


def defer_exits(kernel: Kernel) -> None:
    """Rewrite the loops that gain, in a large launch of a kernel that has `hoist_loads`."""
    if not all(map(kernel.attributes.get, ("coarsen", "hoist_loads", "fixed_rounding"))):
        return
    ops = list(kernel.body.walk())
    before = {op: _leading_loops(op) for op in ops if op.name in ("loop", "for") and _gains(op)}
    if before:
        for region in (kernel.body, *(region for op in ops for region in op.regions)):
            region.ops = [new for op in region.ops for new in (*before.get(op, ()), op)]
        notes = kernel.attributes.get("coarsening", ())
        kernel.attributes["coarsening"] = (
            *notes,
            f"a loop tests its exit once in {_COPIES} iterations",
        )


def _gains(loop: Op) -> bool:
    """Whether it iterates floats up to a cap on its count. Other loops mostly end too soon."""
    ops = list(loop.body.walk())
    is_pure = all(op.name in _CONTROL or DEFINITIONS[op.name].pure for op in ops)
    if not is_pure or size_of(loop.body) > _MAX_SIZE:
        return False
    if loop.name == "for":
        start, stop, step = (
            v.value if isinstance(v, Constant) else None for v in loop.operands[:RANGE_OPERANDS]
        )
        is_long = start in (0, 1) and step == 1 and (stop is None or stop >= _LEAST_COUNT)
        own = {None, loop, *ops}
        leaves = any(op.name == "return" or op.target not in own for op in ops)
        is_capped = (
            is_long
            and leaves
            and loop.operands[0].type is I64
            and "fallback" not in loop.attributes
        )
    else:
        counts = {value for value in loop.body.arguments if value.type.is_integer}
        is_capped = any(op.name == "compare" and not counts.isdisjoint(op.operands) for op in ops)
    return (
        is_capped
        and any(value.type.is_float for value in loop.operands)
        and not any(value.type.is_pointer for op in ops for value in op.operands)
    )


def _leading_loops(loop: Op) -> list[Op]:
    """The peeled iterations and the speculative ones. `loop` is changed to go on from those."""
    out, is_counted = Numbering(Region()), loop.name == "for"
    out.location = loop.location
    peeled = clone(loop, {}, {})
    if is_counted:
        stop, resumed = loop.operands[1], out.shifted(loop.operands[0], _PEELED)
        peeled.operands[1] = out.value("min", (stop, resumed), I64)
        state = [resumed, *peeled.results]
    else:
        peeled.name, peeled.results = "for", [Value(value.type) for value in loop.operands]
        peeled.operands[:0] = [out.constant(number) for number in (0, _PEELED, 1)]
        peeled.body.arguments.insert(0, Value(I64))
        state = peeled.results
    out.region.ops.append(peeled)
    scope = out.emit("scope", (), types_of(state), regions=[Region()])
    with out.inside(scope.body):
        body = Region([Value(value.type) for value in state])
        main = out.emit("loop", state, regions=[body], unrolled=True)
        with out.inside(body):
            values, tests = body.arguments, list[Value]()
            for _ in range(_COPIES):
                counter = values[:is_counted]
                tests += (out.compare("lt", value, stop) for value in counter)
                goes_on, values = _Iteration(out, loop, values).joined(loop, out.true)
                values = [*(out.shifted(value, 1) for value in counter), *values]
                tests.append(goes_on)
            with out.branch(_all(out, tests), is_taken=False):
                out.emit("exit", body.arguments, target=scope)
            out.emit("continue", values, target=main)
    bounds = loop.operands[1:RANGE_OPERANDS] if is_counted else []
    loop.operands = [*scope.results[:is_counted], *bounds, *scope.results[is_counted:]]
    loop.attributes["unrolled"] = True
    return out.region.ops


def _all(out: Numbering, tests: Sequence[Value]) -> Value:
    """True only if all of `tests` are. Of a counter's comparisons, only the outermost are made."""
    terms, alike = list(tests), defaultdict[Hashable, list[Value]](list)
    for term in terms:
        op = out.sources.get(term)
        if op and op.name == "and":
            terms += op.operands
        elif op and op.name == "compare" and op.operands[0].type is I64:
            alike[tuple(out.split(value)[0] for value in op.operands)].append(term)
        else:
            alike[None].append(term)
    return out.conjunction(Masks(out, 1).every(tuple(group)) for group in alike.values())


class _Iteration:
    """Emits one iteration with no branches. `reached` says whether control gets there."""

    def __init__(self, out: Numbering, loop: Op, values: Sequence[Value]) -> None:
        self._out = out
        self._values = dict(zip(loop.body.arguments, values, strict=True))
        self._jumps: dict[Op | None, list[tuple[Value, list[Value]]]] = defaultdict(list)

    def joined(self, op: Op, reached: Value) -> tuple[Value, list[Value]]:
        """Run `op`'s body. Gives the condition that it jumps to `op`, and that jump's operands."""
        out = self._out
        self._region(op.body, reached)
        unset = [
            out.zero(value.type) for value in (op.results if op.name == "scope" else carried(op))
        ]
        *earlier, (_, values) = self._jumps[op] or [(out.false, list[Value](unset))]
        for taken, operands in earlier:
            values = [out.select(taken, *pair) for pair in zip(operands, values, strict=True)]
        return self._either([taken for taken, _ in self._jumps[op]]), values

    def _either(self, conditions: list[Value]) -> Value:
        is_exhaustive = len(conditions) == 2 and conditions[0] is self._out.negation(conditions[1])
        return self._out.true if is_exhaustive else self._out.disjunction(conditions)

    def _region(self, region: Region, reached: Value) -> Value:
        out = self._out
        for op in region.ops:
            operands = list(map(self._value, op.operands))
            out.location = op.location
            if op.name == "if":
                sides = zip(op.regions, (operands[0], out.negation(operands[0])), strict=True)
                ends = [
                    self._region(side, out.conjunction((reached, test))) for side, test in sides
                ]
                reached = self._either(ends)
            elif op.name == "scope":
                reached, results = self.joined(op, reached)
                self._values.update(zip(op.results, results, strict=True))
            elif op.name == "check":
                reached = out.conjunction((reached, operands[0]))
            elif DEFINITIONS[op.name].terminator:
                self._jumps[op.target].append((reached, operands))
                return out.false
            else:
                kept = {key: value for key, value in op.attributes.items() if key not in PROMISES}
                self._values[op.result] = out.pure(op.name, operands, op.result.type, **kept)
        return reached

    def _value(self, value: Value) -> Value:
        if isinstance(value, Constant):
            return self._out.constant(value.value, value.type)
        return self._values.get(value, value)
