"""The transfer functions of range analysis: the result of each pure integer or bool operation."""

from collections.abc import Callable

from oxide.ir.analysis.ranges.constraints import Affine, Interval, affine_constant
from oxide.ir.analysis.ranges.state import OpFacts, State
from oxide.ir.nodes import Op
from oxide.ir.types import BOOL

Rule = Callable[[State, Op, OpFacts], None]
INTEGER_RULES: dict[str, Rule] = {}
"""By operation name. A rule defines the operation's result in the `State`."""


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        INTEGER_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _exact_result(state: State, name: str, op: Op) -> tuple[Affine | None, Interval] | None:
    """The result's affine form (if any) and bounds, if it provably does not wrap; else `None`."""
    type = op.operands[0].type
    (left, right), (a, b) = map(state.form, op.operands), map(state.range, op.operands)
    if name == "shl":
        if not 0 <= b.low <= b.high < type.bits:
            return None
        b = Interval(1 << b.low, 1 << b.high)
    form: Affine | None
    if name == "add":
        form, bounds = left.plus(right), Interval(a.low + b.low, a.high + b.high)
    elif name == "sub":
        form, bounds = left.minus(right), Interval(a.low - b.high, a.high - b.low)
    else:
        bounds = Interval.hull(*[x * y for x in a for y in b])
        form = left.scaled(b.low) if b.low == b.high else None
        form = right.scaled(a.low) if a.low == a.high and name == "mul" else form
    if form is not None:
        bounds = bounds.intersect(state.bounds(form))
    return (form, bounds) if bounds.fits(type) else None


@_rule("add", "sub", "mul", "shl")
def _wrapping(state: State, op: Op, facts: OpFacts) -> None:
    result = _exact_result(state, op.name, op)
    facts.exact = result is not None
    form, bounds = result or (None, None)
    if form is None:
        state.define(op.result, bounds)
    else:
        state.equate(op.result, form, bounds)


def _quotient(state: State, op: Op, divisor: int) -> None:
    dividend, bounds = state.form(op.operands[0]), state.range(op.operands[0])
    quotient = state.define(op.result, Interval(bounds.low // divisor, bounds.high // divisor))
    state.assume_le(quotient.scaled(divisor), dividend)
    state.assume_le(dividend, quotient.scaled(divisor), 1 - divisor)


@_rule("floordiv")
def _divide(state: State, op: Op, facts: OpFacts) -> None:
    a, b = map(state.range, op.operands)
    if not 0 < b.low <= b.high:
        state.define(op.result)
    elif b.low == b.high:
        _quotient(state, op, b.low)
    else:
        quotient = state.define(op.result, Interval.hull(*[x // y for x in a for y in b]))
        if a.low >= 0:
            state.assume_le(quotient, state.form(op.operands[0]))


@_rule("shr")
def _shift_right(state: State, op: Op, facts: OpFacts) -> None:
    a, b = map(state.range, op.operands)
    if 0 <= b.low == b.high < op.result.type.bits:
        _quotient(state, op, 1 << b.low)
    else:
        state.define(op.result, Interval.hull(0, *a))


@_rule("mod")
def _modulo(state: State, op: Op, facts: OpFacts) -> None:
    (left, right), (a, b) = map(state.form, op.operands), map(state.range, op.operands)
    if b.low <= 0:
        state.define(op.result)
    elif b.low == b.high and all(coefficient % b.low == 0 for _, coefficient in left.terms):
        state.define(op.result, Interval.hull(left.constant % b.low))
    elif a.low >= 0 and state.proves_le(left, right, 1):
        _forward_operand(state, op, facts, 0)
    else:
        is_above = b.low < b.high and state.proves(left.plus(right))
        facts.is_near = is_above and state.proves_le(left, right.plus(right), 1)
        remainder = state.define(op.result, Interval(0, b.high - 1))
        state.assume_le(remainder, right, 1)
        if a.low >= 0:
            state.assume_le(remainder, left)


@_rule("min", "max")
def _min_max(state: State, op: Op, facts: OpFacts) -> None:
    (left, right), (a, b) = map(state.form, op.operands), map(state.range, op.operands)
    is_min = op.name == "min"
    if state.proves_le(left, right):
        _forward_operand(state, op, facts, int(not is_min))
    elif state.proves_le(right, left):
        _forward_operand(state, op, facts, int(is_min))
    else:
        pick = min if is_min else max
        result = state.define(op.result, Interval(pick(a.low, b.low), pick(a.high, b.high)))
        for operand in (left, right):
            state.assume_le(*((result, operand) if is_min else (operand, result)))


@_rule("and")
def _mask(state: State, op: Op, facts: OpFacts) -> None:
    masks = [operand for operand in op.operands if state.range(operand).low >= 0]
    highest = min((state.range(mask).high for mask in masks), default=None)
    result = state.define(op.result, None if highest is None else Interval(0, highest))
    for mask in masks:
        state.assume_le(result, state.form(mask))


@_rule("or", "xor")
def _or_xor(state: State, op: Op, facts: OpFacts) -> None:
    a, b = map(state.range, op.operands)
    # A non-negative operand cannot change the other's bits above its own highest bit.
    other, changes = (a, b) if b.low >= 0 and (a.low < 0 or b.high <= a.high) else (b, a)
    ones = (1 << changes.high.bit_length()) - 1
    bounds = Interval(other.low & ~ones, other.high | ones)
    state.define(op.result, bounds if changes.low >= 0 else None)


@_rule("popcount", "clz")
def _count_bits(state: State, op: Op, facts: OpFacts) -> None:
    state.define(op.result, Interval(0, op.result.type.bits))


@_rule("select")
def _select(state: State, op: Op, facts: OpFacts) -> None:
    condition = state.truth(op.operands[0])
    if condition is not None:
        _forward_operand(state, op, facts, 1 if condition else 2)
        return
    here, ends = state.snapshot, []
    for truth, operand in zip((True, False), op.operands[1:], strict=True):
        state.assume(op.operands[0], truth)
        ends.append(state.range(operand))
        state.restore(here)
    state.define(op.result, Interval.hull(*ends[0], *ends[1]))


@_rule("cast", "bitcast")
def _convert(state: State, op: Op, facts: OpFacts) -> None:
    (source,) = op.operands
    if source.type.is_integer and state.range(source).fits(op.result.type):
        state.equate(op.result, state.form(source))
    else:
        state.define(op.result, Interval(0, 1) if source.type is BOOL else None)


def _forward_operand(state: State, op: Op, facts: OpFacts, position: int) -> None:
    """Record that the result always equals the operand at `position`."""
    facts.same_as = op.operands[position]
    state.equate(op.result, state.form(facts.same_as))


def evaluate_bool(state: State, op: Op, facts: OpFacts) -> bool | None:
    """The result of a pure operation that gives a bool, or `None` if it is not known."""
    if op.name == "fits":
        return True if _exact_result(state, op.attributes["operation"], op) else None
    if op.name == "compare" and op.operands[0].type.is_integer:
        return state.decide(op.attributes["predicate"], *map(state.form, op.operands))
    if op.name == "cast" and op.operands[0].type.is_integer:
        return state.decide("ne", state.form(op.operands[0]), affine_constant(0))
    if op.name not in ("and", "or", "xor", "select"):
        return None
    first, second, *third = map(state.truth, op.operands)
    if op.name == "select":
        if first is None:
            return second if second == third[0] else None
        facts.same_as = op.operands[1 if first else 2]
    elif op.name == "xor":
        return None if first is None or second is None else first != second
    elif (decisive := op.name == "or") in (first, second):
        return decisive
    elif (first, second) != (None, None):
        facts.same_as = op.operands[first is not None]
    return None if facts.same_as is None else state.truth(facts.same_as)
