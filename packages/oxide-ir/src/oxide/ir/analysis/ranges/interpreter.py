"""What every launch guarantees about positions and parameters, and what one may be held to."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from oxide.ir.analysis.ranges.constraints import Interval, Linear, Point, common_ancestor, number
from oxide.ir.analysis.ranges.state import Arrival, Finding, Quantity, Ranges, ShapeGuard, State
from oxide.ir.analysis.ranges.transfer import INTEGER_RULES, evaluate_bool
from oxide.ir.analysis.summary import requirements
from oxide.ir.analysis.uniformity import grid_uniformity
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, initial
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.types import BOOL, I32, I64

_LONGEST = {"block_dim": (1024, 1024, 64), "grid_dim": (2**31 - 1, 65535, 65535)}
_LENGTHS = {"thread_idx": "block_dim", "block_idx": "grid_dim"}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "min", "max")
_COUNTING = ("compare", "index", "for")


class LaunchFacts:
    """Beyond `index_dims` axes, the launch is refused unless it is 1 wide."""

    def __init__(
        self, kernel: Kernel, state: State, index_dims: int, example: Mapping[Quantity, int]
    ) -> None:
        self.state, self.example = state, example
        self.quantities: dict[int, Quantity] = {}
        """By the numbers of their unknowns, which are the oldest."""
        self.forms: dict[tuple[str, int], Linear] = {}
        self._define_parameters(kernel)
        index_dims = 1 if index_dims > 1 and self._assume_one_axis(kernel) else index_dims
        for length in _LONGEST:
            for axis in range(3):
                size = Interval(1, _LONGEST[length][axis] if axis < index_dims else 1)
                if length == "grid_dim":
                    size = size.meet((1, kernel.attributes.get("max_blocks") or size.high))
                elif declared := kernel.attributes.get("block"):
                    size = Interval(declared[axis], declared[axis])
                self.forms[length, axis] = self._name(state.unknown(size), (length, axis))
        for index, length in _LENGTHS.items():
            for axis in range(3):
                count = self.forms[length, axis]
                position = state.unknown(Interval(0, state.bounds(count).high - 1))
                state.order(position, count, 1)
                self.forms[index, axis] = position

    def _define_parameters(self, kernel: Kernel) -> None:
        counts = _counts(kernel) if self.example else set()
        for position, parameter in enumerate(kernel.parameters):
            if not parameter.type.is_integer:
                continue
            bounds = parameter.attributes.get("range")
            if bounds is None and parameter in counts and parameter.type is I64:
                low, high = I32.bounds
                narrow = [ShapeGuard(((position, 1),), -low), ShapeGuard(((position, -1),), high)]
                if all(guard.holds(self.example) for guard in narrow):
                    self.state.ranges.shape_guards += narrow
                    bounds = low, high
            self._name(self.state.define(parameter, bounds and Interval(*bounds)), position)

    def _assume_one_axis(self, kernel: Kernel) -> bool:
        """That makes a rank in the block or in the grid a single coordinate."""
        flat = ShapeGuard(tuple(((name, axis), -1) for name in _LONGEST for axis in (1, 2)), 4)
        positions = (op for op in kernel.body.walk() if op.name == "gpu.position")
        if flat.holds(self.example) and any(op.attributes["axis"] == 2 for op in positions):
            self.state.ranges.shape_guards.append(flat)
            return True
        return False

    def _name(self, form: Linear, quantity: Quantity) -> Linear:
        self.quantities.update((unknown, quantity) for unknown, _ in form.terms)
        return form

    def define(self, op: Op) -> None:
        """Define the result of a `gpu.position`."""
        self.state.equate(op.result, self.forms[op.attributes["name"], op.attributes["axis"]])

    def assume(self, form: Linear, finding: Finding) -> bool:
        """Whether `form` is not negative, given something that is true of the example."""

        def grant(needed: Linear) -> bool:
            if needed.terms[0][0] not in self.quantities:
                return False
            terms = tuple((self.quantities[unknown], c) for unknown, c in needed.terms)
            guard = ShapeGuard(terms, needed.constant)
            if guard.holds(self.example):
                finding.shape_guards += (guard,)
            return guard.holds(self.example)

        return bool(self.example) and self.state.proves(form, grant)


def _counts(kernel: Kernel) -> set[Value]:
    """The values that indices and limits are made of, as opposed to data such as a seed."""
    counts: set[Value] = set()
    for op in reversed(list(kernel.body.walk())):
        if op.name in _COUNTING or (op.name in _ARITHMETIC and op.result in counts):
            counts.update(op.operands)
    return counts


class Guess(NamedTuple):
    """A carried integer stays at or above `bound`, or else at or below; a bool stays true."""

    name: str
    bound: Linear = number(0)
    is_lower: bool = True

    def holds(self, state: State, value: Value) -> bool:
        if value.type is BOOL:
            return state.truth(value) is True
        return state.at_most(*self._ordered(state.form(value)))

    def assume(self, state: State, value: Value) -> None:
        if value.type is BOOL:
            state.settle(value, True)
        else:
            state.order(*self._ordered(state.form(value)))

    def _ordered(self, form: Linear) -> tuple[Linear, Linear]:
        return (self.bound, form) if self.is_lower else (form, self.bound)


def guesses(state: State, initial: Value) -> list[Guess]:
    """Those that hold for the value that a loop starts with."""
    if initial.type is BOOL:
        return [Guess("stays true")] if state.truth(initial) else []
    if initial.type.kind != "signed":
        return []
    start, narrow = state.form(initial), Interval(*I32.bounds)
    candidates = [
        Guess("rises", start),
        Guess("falls", start, is_lower=False),
        Guess("not negative"),
        Guess("narrow below", number(narrow.low)),
        Guess("narrow above", number(narrow.high), is_lower=False),
    ]
    return [guess for guess in candidates if guess.holds(state, initial)]


# After this many walks of a nest of loops, all guesses about it are dropped.
_MAX_ROUNDS = 5


def integer_ranges(kernel: Kernel, example: Mapping[Quantity, int] | None = None) -> Ranges:
    """Find what holds at each operation, given that every check before it has passed.

    With the `example` of one launch, it may assume things that are true of that, such as that
    two arrays are equally long. The findings then hold for every launch that meets those.
    """
    walk = _Walk(kernel, example or {})
    walk.region(kernel.body)
    ranges = walk.state.ranges
    guards = [p for finding in ranges.findings.values() for p in finding.shape_guards]
    # Of those that differ only in their constant, the least implies the others.
    strongest: dict[object, ShapeGuard] = {}
    for new in ranges.shape_guards + guards:
        strongest[new.terms] = min(new, strongest.get(new.terms, new), key=lambda p: p.constant)
    ranges.shape_guards = list(strongest.values())
    return ranges


class _Exit(NamedTuple):
    op: Op
    point: Point
    truths: list[bool | None]


class _Walk:
    """Each method that takes an operation says whether control can get past it."""

    def __init__(self, kernel: Kernel, example: Mapping[Quantity, int]) -> None:
        needs = requirements(kernel)
        self.state = State()
        self.launch = LaunchFacts(kernel, self.state, needs.index_dims, example)
        self.uniformity = grid_uniformity(kernel) if needs.every_thread else None
        self.exits: list[_Exit] = []
        self.guesses: dict[Op, list[list[Guess]]] = {}
        """For each loop being walked, and each value that it carries."""
        self.refuted: set[tuple[Value, str]] = set()
        self.is_guessing = True
        self.handlers = {
            "if": self._if,
            "scope": self._scope,
            "exit": self._exit,
            "for": self._nest,
            "loop": self._nest,
            "continue": self._continue,
            "index": self._index,
            "check": self._check,
        }

    def region(self, region: Region) -> bool:
        state = self.state
        for op in region.ops:
            finding = state.ranges.findings[op] = Finding(
                [state.range(value) if value.type.is_integer else None for value in op.operands]
            )
            if not self.handlers.get(op.name, self._other)(op, finding):
                return False
        return True

    def _other(self, op: Op, finding: Finding) -> bool:
        state, definition = self.state, DEFINITIONS[op.name]
        if op.name == "gpu.position":
            self.launch.define(op)
        elif op.name == "gpu.named_barriers":
            state.define(op.result, Interval(*I32.bounds))
        elif op.name in INTEGER_RULES and op.result.type.is_integer:
            INTEGER_RULES[op.name](state, op, finding)
        elif definition.pure and op.result.type is BOOL:
            state.sources[op.result] = op
            if (truth := evaluate_bool(state, op, finding)) is not None:
                state.settle(op.result, truth)
                finding.same_as = Constant(BOOL, int(truth))
        else:
            for nested in op.regions:
                before = state.point
                self._define(nested.arguments)
                self.region(nested)
                state.go_to(before)
            self._define(op.results)
        return not definition.terminator

    def _define(self, values: list[Value]) -> None:
        for value in values:
            if value.type.is_integer:
                self.state.define(value)

    def _stops_on_failure(self, op: Op) -> bool:
        return self.uniformity is None or self.uniformity.is_uniform(op)

    def _check(self, op: Op, finding: Finding) -> bool:
        finding.condition = self.state.truth(op.operands[0])
        if self._stops_on_failure(op):
            self.state.assume(op.operands[0], True)
        return True

    def _index(self, op: Op, finding: Finding) -> bool:
        state = self.state
        index, length = map(state.form, op.operands)
        given, longest = state.range(op.operands[0]), state.range(op.operands[1]).high
        is_trusted = op.attributes.get("trusted", False)

        def holds(form: Linear) -> bool:
            return state.proves(form) or (not is_trusted and self.launch.assume(form, finding))

        if given.low < 0 and holds(index):
            given = finding.operands[0] = Interval(0, given.high)
        counts_up = given.low >= 0 or not op.attributes["wrap"]
        is_short = given.high < state.range(op.operands[1]).low
        if (is_trusted and counts_up) or (
            given.low >= 0 and (is_short or holds(length.minus(index, 1)))
        ):
            finding.same_as = op.operands[0]
        elif not (is_trusted or self._stops_on_failure(op)):
            state.define(op.result, Interval(0, max(longest - 1, 0)))
            return True
        if counts_up:
            position = index
        elif given.high < 0:
            position = index.plus(length)
        else:
            state.order(index, length, 1)
            state.order(length.scaled(-1), index)
            position = state.unknown(Interval(0, longest))
        state.order(number(0), position)
        state.order(position, length, 1)
        state.equate(op.result, position)
        return True

    def _if(self, op: Op, finding: Finding) -> bool:
        state, before, ends = self.state, self.state.point, []
        known = finding.condition = state.truth(op.operands[0])
        for truth, branch in zip((True, False), op.regions, strict=True):
            if known in (truth, None):
                state.go_to(before)
                state.assume(op.operands[0], truth)
                if self.region(branch):
                    ends.append(state.point)
        if ends:
            state.go_to(functools.reduce(common_ancestor, ends))
        return bool(ends)

    def _exit(self, op: Op, finding: Finding) -> bool:
        self.exits.append(_Exit(op, self.state.point, list(map(self.state.truth, op.operands))))
        return False

    def _scope(self, op: Op, finding: Finding) -> bool:
        state, first = self.state, len(self.exits)
        self.region(op.body)
        exits = [exit for exit in self.exits[first:] if exit.op.target is op]
        self.exits[first:] = [exit for exit in self.exits[first:] if exit.op.target is not op]
        if not exits:
            return False
        # Latest first, so that each step climbs only a little further.
        fork = functools.reduce(common_ancestor, [exit.point for exit in reversed(exits)])
        state.go_to(fork)
        for at, result in enumerate(op.results):
            if result.type is BOOL:
                ways = [Arrival(fork, e.point, e.op.operands[at], e.truths[at]) for e in exits]
                state.sources[result] = ways
                if ways[0].truth is not None and len({way.truth for way in ways}) == 1:
                    state.settle(result, ways[0].truth)
            elif result.type.is_integer:
                self._merge(result, at, [exit.op for exit in exits])
        return True

    def _merge(self, result: Value, position: int, jumps: list[Op]) -> None:
        state = self.state
        given = [state.ranges.findings[jump].operands[position] for jump in jumps]
        bounds = Interval.around(*[end for interval in given if interval for end in interval])
        forms: set[Linear] = {state.form(jump.operands[position]) for jump in jumps}
        if len(forms) == 1:
            state.equate(result, forms.pop(), bounds)
        else:
            state.define(result, bounds)

    def _nest(self, op: Op, finding: Finding) -> bool:
        """Only the outermost loop is walked again, or else the work would be exponential."""
        if self.guesses:
            return self._loop(op, finding)
        before, exits = self.state.point, len(self.exits)
        for attempt in range(1, _MAX_ROUNDS + 1):
            self.state.go_to(before)
            del self.exits[exits:]
            self.is_guessing, refuted = attempt < _MAX_ROUNDS, len(self.refuted)
            goes_on = self._loop(op, finding)
            if refuted == len(self.refuted):
                break
        return goes_on

    def _loop(self, op: Op, finding: Finding) -> bool:
        state, before = self.state, self.state.point
        self.guesses[op] = [
            [g for g in guesses(state, start) if (value, g.name) not in self.refuted]
            if self.is_guessing
            else []
            for start, value in zip(initial(op), carried(op), strict=True)
        ]
        self._assume_guesses(op, carried(op))
        if op.name == "for":
            self._count(op, finding)
        self.region(op.body)
        state.go_to(before)
        self._assume_guesses(op, op.results)
        del self.guesses[op]
        return op.name == "for"

    def _assume_guesses(self, loop: Op, values: list[Value]) -> None:
        self._define(values)
        for value, standing in zip(values, self.guesses[loop], strict=False):
            for guess in standing:
                guess.assume(self.state, value)
            if value.type.is_integer:
                self.state.ranges.defined[value] = self.state.range(value)

    def _count(self, loop: Op, finding: Finding) -> None:
        state, counter = self.state, loop.body.arguments[0]
        start, stop, _ = map(state.form, loop.operands[:RANGE_OPERANDS])
        first, last, step = map(state.range, loop.operands[:RANGE_OPERANDS])
        if step.low >= 0:
            form = state.define(counter, Interval(first.low, last.high - 1))
            state.order(start, form)
            state.order(form, stop, 1)
        elif step.high <= 0:
            form = state.define(counter, Interval(last.low + 1, first.high))
            state.order(form, start)
            state.order(stop, form, 1)
        else:
            state.define(counter, Interval.around(*first, *last))
        reach = state.range(counter)
        finding.exact = Interval(reach.low + step.low, reach.high + step.high).fits(counter.type)

    def _continue(self, op: Op, finding: Finding) -> bool:
        assert op.target is not None
        passed = zip(op.operands, carried(op.target), self.guesses[op.target], strict=True)
        for operand, value, standing in passed:
            self.refuted.update(
                (value, guess.name) for guess in standing if not guess.holds(self.state, operand)
            )
        return False
