"""The driver of range analysis: an abstract interpreter over structured control flow.

It starts from `LaunchFacts`, and adds constraints at branches, loops and checks. It assumes each
loop's candidate `Invariant`s, and drops those that one iteration can violate.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from oxide.ir.analysis.ranges.constraints import (
    Affine,
    Interval,
    Snapshot,
    affine_constant,
    common_ancestor,
)
from oxide.ir.analysis.ranges.state import OpFacts, PhiInput, Ranges, State
from oxide.ir.analysis.ranges.transfer import INTEGER_RULES, evaluate_bool
from oxide.ir.analysis.summary import requirements
from oxide.ir.analysis.uniformity import grid_uniformity
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, initial
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.shape_guards import Quantity, ShapeGuard
from oxide.ir.types import BOOL, I32, I64

_MAX_EXTENTS = {"block_dim": (1024, 1024, 64), "grid_dim": (2**31 - 1, 65535, 65535)}
_EXTENT_OF = {"thread_idx": "block_dim", "block_idx": "grid_dim"}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "min", "max")
_INDEX_USERS = ("compare", "index", "for")


class LaunchFacts:
    """The symbols for parameters and thread coordinates, and the shape guards about them.

    A launch has extent 1 in every axis from `index_dims` on, or it is refused. `example` holds the
    quantities of the launch being compiled for; only what is true of it may become a guard.
    """

    def __init__(
        self, kernel: Kernel, state: State, index_dims: int, example: Mapping[Quantity, int]
    ) -> None:
        self.state, self.example = state, example
        self.quantities: dict[int, Quantity] = {}
        """The quantity that each of these symbols stands for. They are the oldest symbols, so an
        expression whose newest symbol is one of them contains no others."""
        self.forms: dict[tuple[str, int], Affine] = {}
        self._define_parameters(kernel)
        index_dims = 1 if index_dims > 1 and self._assume_one_axis(kernel) else index_dims
        for length in _MAX_EXTENTS:
            for axis in range(3):
                size = Interval(1, _MAX_EXTENTS[length][axis] if axis < index_dims else 1)
                if length == "grid_dim":
                    size = size.intersect((1, kernel.attributes.get("max_blocks") or size.high))
                elif declared := kernel.attributes.get("block"):
                    size = Interval(declared[axis], declared[axis])
                self.forms[length, axis] = self._name(state.symbol(size), (length, axis))
        for index, length in _EXTENT_OF.items():
            for axis in range(3):
                count = self.forms[length, axis]
                position = state.symbol(Interval(0, state.bounds(count).high - 1))
                state.assume_le(position, count, 1)
                self.forms[index, axis] = position

    def _define_parameters(self, kernel: Kernel) -> None:
        index_like = _index_like_values(kernel) if self.example else set()
        for position, parameter in enumerate(kernel.parameters):
            if not parameter.type.is_integer:
                continue
            bounds = parameter.attributes.get("range")
            if bounds is None and parameter in index_like and parameter.type is I64:
                low, high = I32.bounds
                narrow = [ShapeGuard(((position, 1),), -low), ShapeGuard(((position, -1),), high)]
                if all(guard.holds(self.example) for guard in narrow):
                    self.state.ranges.shape_guards += narrow
                    bounds = low, high
            self._name(self.state.define(parameter, bounds and Interval(*bounds)), position)

    def _assume_one_axis(self, kernel: Kernel) -> bool:
        """Guard that the launch is 1-d, if the example is, so that a thread's rank is its x."""
        flat = ShapeGuard(tuple(((name, axis), -1) for name in _MAX_EXTENTS for axis in (1, 2)), 4)
        positions = (op for op in kernel.body.walk() if op.name == "gpu.position")
        if flat.holds(self.example) and any(op.attributes["axis"] == 2 for op in positions):
            self.state.ranges.shape_guards.append(flat)
            return True
        return False

    def _name(self, form: Affine, quantity: Quantity) -> Affine:
        self.quantities.update((symbol, quantity) for symbol, _ in form.terms)
        return form

    def define(self, op: Op) -> None:
        """Define the result of a `gpu.position`."""
        self.state.equate(op.result, self.forms[op.attributes["name"], op.attributes["axis"]])

    def assume(self, form: Affine, facts: OpFacts) -> bool:
        """Whether a new shape guard true of the example proves `form >= 0`. Adds it to `facts`."""

        def oracle(needed: Affine) -> bool:
            if needed.terms[0][0] not in self.quantities:
                return False
            terms = tuple((self.quantities[symbol], c) for symbol, c in needed.terms)
            guard = ShapeGuard(terms, needed.constant)
            if holds := guard.holds(self.example):
                facts.shape_guards += (guard,)
            return holds

        return bool(self.example) and self.state.proves(form, oracle)


def _index_like_values(kernel: Kernel) -> set[Value]:
    """The values that flow into indices, comparisons and loop bounds, unlike data such as seeds."""
    index_like: set[Value] = set()
    for op in reversed(list(kernel.body.walk())):
        if op.name in _INDEX_USERS or (op.name in _ARITHMETIC and op.result in index_like):
            index_like.update(op.operands)
    return index_like


class Invariant(NamedTuple):
    """A candidate loop invariant: a loop-carried integer stays >= `bound` (or <= it, unless
    `is_lower`), or a loop-carried bool stays true."""

    name: str
    bound: Affine = affine_constant(0)
    is_lower: bool = True

    def holds(self, state: State, value: Value) -> bool:
        if value.type is BOOL:
            return state.truth(value) is True
        return state.proves_le(*self._ordered(state.form(value)))

    def assume(self, state: State, value: Value) -> None:
        if value.type is BOOL:
            state.assume_bool(value, True)
        else:
            state.assume_le(*self._ordered(state.form(value)))

    def _ordered(self, form: Affine) -> tuple[Affine, Affine]:
        return (self.bound, form) if self.is_lower else (form, self.bound)


def candidate_invariants(state: State, initial: Value) -> list[Invariant]:
    """The candidate invariants that hold for a loop-carried value that starts as `initial`."""
    if initial.type is BOOL:
        return [Invariant("stays true")] if state.truth(initial) else []
    if initial.type.kind != "signed":
        return []
    start, narrow = state.form(initial), Interval(*I32.bounds)
    candidates = [
        Invariant("increasing", start),
        Invariant("decreasing", start, is_lower=False),
        Invariant("not negative"),
        Invariant("narrow below", affine_constant(narrow.low)),
        Invariant("narrow above", affine_constant(narrow.high), is_lower=False),
    ]
    return [invariant for invariant in candidates if invariant.holds(state, initial)]


# A loop nest is analysed at most this often. The last round assumes no invariants.
_MAX_ROUNDS = 5


def integer_ranges(kernel: Kernel, example: Mapping[Quantity, int] | None = None) -> Ranges:
    """Run range analysis. The facts at an operation assume that every check before it has passed.

    `example` holds one launch's quantities. The analysis may then add shape guards that it
    satisfies, such as equal lengths, and the facts hold for every launch that satisfies those.
    """
    interpreter = _Interpreter(kernel, example or {})
    interpreter.region(kernel.body)
    ranges = interpreter.state.ranges
    guards = [p for facts in ranges.op_facts.values() for p in facts.shape_guards]
    # Of guards that differ only in their constant, the smallest implies the others.
    strongest: dict[object, ShapeGuard] = {}
    for new in ranges.shape_guards + guards:
        strongest[new.terms] = min(new, strongest.get(new.terms, new), key=lambda p: p.constant)
    ranges.shape_guards = list(strongest.values())
    return ranges


class _Exit(NamedTuple):
    op: Op
    snapshot: Snapshot
    truths: list[bool | None]


class _Interpreter:
    """Each handler of an operation returns whether control can continue past it."""

    def __init__(self, kernel: Kernel, example: Mapping[Quantity, int]) -> None:
        needs = requirements(kernel)
        self.state = State()
        self.launch = LaunchFacts(kernel, self.state, needs.index_dims, example)
        self.uniformity = grid_uniformity(kernel) if needs.every_thread else None
        self.exits: list[_Exit] = []
        self.invariants: dict[Op, list[list[Invariant]]] = {}
        """For each loop being analysed, the invariants assumed for each loop-carried value."""
        self.refuted: set[tuple[Value, str]] = set()
        self.uses_invariants = True
        self.handlers = {
            "if": self._if,
            "scope": self._scope,
            "exit": self._exit,
            "for": self._loop_nest,
            "loop": self._loop_nest,
            "continue": self._continue,
            "index": self._index,
            "clamp_index": self._clamp_index,
            "check": self._check,
        }

    def region(self, region: Region) -> bool:
        state = self.state
        for op in region.ops:
            facts = state.ranges.op_facts[op] = OpFacts(
                [state.range(value) if value.type.is_integer else None for value in op.operands]
            )
            if not self.handlers.get(op.name, self._other)(op, facts):
                return False
        return True

    def _other(self, op: Op, facts: OpFacts) -> bool:
        state, definition = self.state, DEFINITIONS[op.name]
        if op.name == "gpu.position":
            self.launch.define(op)
        elif op.name == "gpu.named_barriers":
            state.define(op.result, Interval(*I32.bounds))
        elif op.name in INTEGER_RULES and op.result.type.is_integer:
            INTEGER_RULES[op.name](state, op, facts)
        elif definition.pure and op.result.type is BOOL:
            state.sources[op.result] = op
            if (truth := evaluate_bool(state, op, facts)) is not None:
                state.assume_bool(op.result, truth)
                facts.same_as = Constant(BOOL, int(truth))
        else:
            for nested in op.regions:
                before = state.snapshot
                self._define(nested.arguments)
                self.region(nested)
                state.restore(before)
            self._define(op.results)
        return not definition.terminator

    def _define(self, values: list[Value]) -> None:
        for value in values:
            if value.type.is_integer:
                self.state.define(value)

    def _stops_on_failure(self, op: Op) -> bool:
        """Whether code after a check may assume that it passed. In a kernel where failed threads
        keep running, that is so only if all threads fail together."""
        return self.uniformity is None or self.uniformity.is_uniform(op)

    def _check(self, op: Op, facts: OpFacts) -> bool:
        facts.condition = self.state.truth(op.operands[0])
        if self._stops_on_failure(op):
            self.state.assume(op.operands[0], True)
        return True

    def _index(self, op: Op, facts: OpFacts) -> bool:
        state = self.state
        index, length = map(state.form, op.operands)
        given, longest = state.range(op.operands[0]), state.range(op.operands[1]).high
        is_trusted = op.attributes.get("trusted", False)

        def holds(form: Affine) -> bool:
            return state.proves(form) or (not is_trusted and self.launch.assume(form, facts))

        if given.low < 0 and holds(index):
            given = facts.operands[0] = Interval(0, given.high)
        counts_up = given.low >= 0 or not op.attributes["wrap"]
        is_short = given.high < state.range(op.operands[1]).low
        if (is_trusted and counts_up) or (
            given.low >= 0 and (is_short or holds(length.minus(index, 1)))
        ):
            facts.same_as = op.operands[0]
        elif not (is_trusted or self._stops_on_failure(op)):
            state.define(op.result, Interval(0, max(longest - 1, 0)))
            return True
        if counts_up:
            position = index
        elif given.high < 0:
            position = index.plus(length)
        else:
            state.assume_le(index, length, 1)
            state.assume_le(length.scaled(-1), index)
            position = state.symbol(Interval(0, longest))
        state.assume_le(affine_constant(0), position)
        state.assume_le(position, length, 1)
        state.equate(op.result, position)
        return True

    def _clamp_index(self, op: Op, facts: OpFacts) -> bool:
        state = self.state
        index, length = map(state.form, op.operands)
        room = length.minus(index, 1)
        if state.proves(index) and (state.proves(room) or self.launch.assume(room, facts)):
            facts.same_as = op.operands[0]
            state.equate(op.result, index)
        else:
            state.define(op.result, Interval(0, max(state.range(op.operands[1]).high - 1, 0)))
        return True

    def _if(self, op: Op, facts: OpFacts) -> bool:
        state, before, ends = self.state, self.state.snapshot, []
        known = facts.condition = state.truth(op.operands[0])
        for truth, branch in zip((True, False), op.regions, strict=True):
            if known in (truth, None):
                state.restore(before)
                state.assume(op.operands[0], truth)
                if self.region(branch):
                    ends.append(state.snapshot)
        if ends:
            state.restore(functools.reduce(common_ancestor, ends))
        return bool(ends)

    def _exit(self, op: Op, facts: OpFacts) -> bool:
        self.exits.append(_Exit(op, self.state.snapshot, list(map(self.state.truth, op.operands))))
        return False

    def _scope(self, op: Op, facts: OpFacts) -> bool:
        state, first = self.state, len(self.exits)
        self.region(op.body)
        exits = [exit for exit in self.exits[first:] if exit.op.target is op]
        self.exits[first:] = [exit for exit in self.exits[first:] if exit.op.target is not op]
        if not exits:
            return False
        # Latest first, so that each step climbs only a little further up the snapshot tree.
        fork = functools.reduce(common_ancestor, [exit.snapshot for exit in reversed(exits)])
        state.restore(fork)
        for at, result in enumerate(op.results):
            if result.type is BOOL:
                inputs = [
                    PhiInput(fork, e.snapshot, e.op.operands[at], e.truths[at]) for e in exits
                ]
                state.sources[result] = inputs
                if inputs[0].truth is not None and len({edge.truth for edge in inputs}) == 1:
                    state.assume_bool(result, inputs[0].truth)
            elif result.type.is_integer:
                self._define_phi(result, at, [exit.op for exit in exits])
        return True

    def _define_phi(self, result: Value, position: int, jumps: list[Op]) -> None:
        state = self.state
        given = [state.ranges.op_facts[jump].operands[position] for jump in jumps]
        bounds = Interval.hull(*[end for interval in given if interval for end in interval])
        forms: set[Affine] = {state.form(jump.operands[position]) for jump in jumps}
        if len(forms) == 1:
            state.equate(result, forms.pop(), bounds)
        else:
            state.define(result, bounds)

    def _loop_nest(self, op: Op, facts: OpFacts) -> bool:
        """Analyse a loop nest until no invariant is refuted. Only the outermost loop repeats, since
        repeating at every level would take exponential time."""
        if self.invariants:
            return self._loop(op, facts)
        before, exits = self.state.snapshot, len(self.exits)
        for attempt in range(1, _MAX_ROUNDS + 1):
            self.state.restore(before)
            del self.exits[exits:]
            self.uses_invariants, refuted = attempt < _MAX_ROUNDS, len(self.refuted)
            continues = self._loop(op, facts)
            if refuted == len(self.refuted):
                break
        return continues

    def _loop(self, op: Op, facts: OpFacts) -> bool:
        state, before = self.state, self.state.snapshot
        self.invariants[op] = [
            [g for g in candidate_invariants(state, start) if (value, g.name) not in self.refuted]
            if self.uses_invariants
            else []
            for start, value in zip(initial(op), carried(op), strict=True)
        ]
        self._assume_invariants(op, carried(op))
        if op.name == "for":
            self._define_induction_variable(op, facts)
        self.region(op.body)
        state.restore(before)
        self._assume_invariants(op, op.results)
        del self.invariants[op]
        return op.name == "for"

    def _assume_invariants(self, loop: Op, values: list[Value]) -> None:
        self._define(values)
        for value, assumed in zip(values, self.invariants[loop], strict=False):
            for invariant in assumed:
                invariant.assume(self.state, value)
            if value.type.is_integer:
                self.state.ranges.defined[value] = self.state.range(value)

    def _define_induction_variable(self, loop: Op, facts: OpFacts) -> None:
        state, induction = self.state, loop.body.arguments[0]
        start, stop, _ = map(state.form, loop.operands[:RANGE_OPERANDS])
        first, last, step = map(state.range, loop.operands[:RANGE_OPERANDS])
        if step.low >= 0:
            form = state.define(induction, Interval(first.low, last.high - 1))
            state.assume_le(start, form)
            state.assume_le(form, stop, 1)
        elif step.high <= 0:
            form = state.define(induction, Interval(last.low + 1, first.high))
            state.assume_le(form, start)
            state.assume_le(stop, form, 1)
        else:
            state.define(induction, Interval.hull(*first, *last))
        reach = state.range(induction)
        facts.exact = Interval(reach.low + step.low, reach.high + step.high).fits(induction.type)

    def _continue(self, op: Op, facts: OpFacts) -> bool:
        assert op.target is not None
        passed = zip(op.operands, carried(op.target), self.invariants[op.target], strict=True)
        for operand, value, assumed in passed:
            self.refuted.update(
                (value, invariant.name)
                for invariant in assumed
                if not invariant.holds(self.state, operand)
            )
        return False
