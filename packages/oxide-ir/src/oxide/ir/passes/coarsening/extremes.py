"""Makes a loop's running minimum or maximum of floats cheaper, by speculation.

Python's `min` is a comparison and a select, and `np.fmin` also tests for a NaN. The hardware's one
instruction differs from them only if the running value is a NaN, or if it gives -0.0 for a tie of
zeros. One test after the loop covers both, and the tile bails out if that fails.

A maximum loses only the test for a NaN. Its doubtful result would be 0.0, which is too common.
"""

from collections import Counter
from typing import Literal

from oxide.ir.dialects.control import carried
from oxide.ir.nodes import Op, Value
from oxide.ir.passes.coarsening.numbering import Numbering
from oxide.ir.types import F32, F64, U32, U64

Assumption = Literal["starts as a number", "does not end as -0.0"]


def holds(out: Numbering, assumption: Assumption, first: Value, last: Value) -> Value:
    """Emit the test of an assumption about a running value."""
    if assumption == "starts as a number":
        return out.compare("eq", first, first)
    bits = U32 if last.type is F32 else U64
    negative_zero = out.constant(1 << bits.bits - 1, bits)
    return out.compare("ne", out.pure("bitcast", (last,), bits), negative_zero)


def speculate_extremes(loop: Op) -> list[set[Assumption]]:
    """Rewrite a tile's loop. Gives what that assumes of each value that the loop carries."""
    sources = {value: op for op in loop.body.ops for value in op.results}
    # A comparison cannot tell the two zeros apart.
    uses = Counter(v for op in loop.body.walk() if op.name != "compare" for v in op.operands)
    pairs = zip(carried(loop), loop.body.ops[-1].operands, strict=True)
    return [_speculate(first, last, sources, uses) for first, last in pairs]


def _speculate(
    first: Value, last: Value, sources: dict[Value, Op], uses: Counter[Value]
) -> set[Assumption]:
    """`first` and `last` are a carried value at the two ends of the loop's body."""

    def choice(value: Value) -> tuple[str | None, list[Value], list[Value]]:
        """If `value` is a select with one use: its predicate, what that compares, and its sides."""
        select = sources.get(value)
        test = sources.get(select.operands[0]) if select and select.name == "select" else None
        if not (select and test and uses[value] == 1):
            return None, [], []
        return test.attributes.get("predicate"), test.operands, select.operands[1:]

    steps: dict[Op, Op] = {}
    value, predicates = last, set()
    while value is not first:
        outer, tested, sides = choice(value)
        inner = sides[1] if outer == "ne" else value
        predicate, compared, chosen = choice(inner)
        if predicate not in ("lt", "gt") or compared != chosen:
            return set()
        other, running = chosen
        if outer == "ne" and (*tested, sides[0]) != (running, running, other):
            return set()
        steps[sources[value]], value = sources[inner], running
        predicates.add(predicate)
    if first.type not in (F32, F64) or uses[first] != 1 or len(predicates) != 1:
        return set()
    is_minimum = predicates == {"lt"}
    for op, select in steps.items():
        op.operands = select.operands[is_minimum:]
        if is_minimum:
            op.name, op.attributes = "math", {"function": "fmin"}
    return {"starts as a number", "does not end as -0.0"} if is_minimum else {"starts as a number"}
