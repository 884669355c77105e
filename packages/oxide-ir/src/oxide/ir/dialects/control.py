"""The `core` dialect's structured control flow.

A value leaves a region only as an operand of a jump. So control flow merges only at the end of a
`scope` or at a loop's head, whose results and arguments take the place of phis.
"""

import sys

from oxide.ir.dialects.definition import (
    DEFINITIONS,
    define,
    leading_type,
    require,
    require_types,
    signature,
    types_of,
)
from oxide.ir.nodes import Constant, Op, Region, Value
from oxide.ir.types import BOOL, I32, I64, U32

RANGE_OPERANDS = 3
"""A `for` takes start, stop and step before the values that it carries."""


def falls_through(region: Region) -> bool:
    """Whether control can reach the end of `region`."""
    return not region.ops or _continues(region.ops[-1])


def _continues(op: Op) -> bool:
    if op.name == "if":
        return any(map(falls_through, op.regions))
    return op.name != "loop" and not DEFINITIONS[op.name].terminator


def carried(loop: Op) -> list[Value]:
    """A loop's loop-carried values: the arguments of its body that `continue` sets."""
    return loop.body.arguments[loop.name == "for" :]


def initial(loop: Op) -> list[Value]:
    """The values of `carried(loop)` in the first iteration."""
    return loop.operands[RANGE_OPERANDS if loop.name == "for" else 0 :]


def constant_trip_count(op: Op) -> int | None:
    """The trip count of a `for` with constant bounds; `None` for any other operation."""
    operands = op.operands[:RANGE_OPERANDS] if op.name == "for" else ()
    bounds = [int(value.value) for value in operands if isinstance(value, Constant)]
    if len(bounds) < RANGE_OPERANDS:
        return None
    # Constant folding can leave a zero step, in a loop that follows the failed check for one.
    return len(range(*bounds)[: sys.maxsize]) if bounds[2] else 0


def estimated_trip_count(op: Op, assumed: int) -> int:
    """The trip count of a `for`, `assumed` unless it is constant; 1 for any other operation."""
    trips = constant_trip_count(op)
    return trips if trips is not None else assumed if op.name == "for" else 1


def flows(op: Op) -> list[tuple[Value, Value]]:
    """The (source, destination) pairs of values that a control-flow operation forwards as is."""
    if op.name in ("loop", "for"):
        pairs = list(zip(initial(op), carried(op), strict=True))
        return pairs + list(zip(carried(op), op.results, strict=False))
    if op.name == "recursion":
        return list(zip(op.operands, op.body.arguments, strict=True))
    if op.name == "recurse" and op.target is not None:
        given, taken = op.operands + op.target.results, op.target.body.arguments + op.results
        return list(zip(given, taken, strict=True))
    if op.target is not None:
        receivers = carried(op.target) if op.name == "continue" else op.target.results
        return list(zip(op.operands, receivers, strict=True))
    return []


def _closed_body(op: Op) -> None:
    require(not falls_through(op.body), "the body must end with a jump")


@define("if", regions=2)
def _if(op: Op) -> None:
    """Runs the first region if the operand is true, else the second. `likely` is a hint."""
    signature(op, [BOOL], [])
    require(not any(region.arguments for region in op.regions), "its regions take no arguments")


@define("scope", regions=1)
def _scope(op: Op) -> None:
    """Runs its body until an `exit` names it, and gives that jump's operands."""
    require(not op.operands and not op.body.arguments, "takes no operands or arguments")
    _closed_body(op)


@define("loop", regions=1)
def _loop(op: Op) -> None:
    """Runs its body again on each `continue`, until a jump leaves it."""
    signature(op, types_of(op.body.arguments), [])
    _closed_body(op)


@define("for", regions=1)
def _for(op: Op) -> None:
    """Runs its body for each value of Python's `range`, and gives the final carried values.

    The step is never 0. `exact` promises that the counter does not wrap. Any loop may be marked
    `fallback`: it is the fully checked version of a loop that has a faster copy. One marked
    `unrolled` has been unrolled already, or does the iterations that such a loop leaves.
    """
    counter = leading_type(op.body.arguments, "the counter and carried values")
    require(counter in (I64, I32, U32), f"the counter must be i64, i32 or u32, not {counter}")
    require(counter is not U32 or "exact" in op.attributes, "a u32 counter must be `exact`")
    types = types_of(carried(op))
    signature(op, [counter] * RANGE_OPERANDS + types, types)
    _closed_body(op)


@define("exit", terminator=True, jumps_to=("scope",))
def _exit(op: Op) -> None:
    """Jumps to the end of an enclosing `scope`."""
    assert op.target is not None
    signature(op, types_of(op.target.results), [])


@define("continue", terminator=True, jumps_to=("loop", "for"))
def _continue(op: Op) -> None:
    """Starts the next iteration of an enclosing loop."""
    assert op.target is not None
    signature(op, types_of(carried(op.target)), [])


@define("return", terminator=True)
def _return(op: Op) -> None:
    """Ends the thread. With `unreachable` it never runs, and only terminates its region."""
    signature(op, [], [])


@define("recursion", attributes=("depth",), regions=1)
def _recursion(op: Op) -> None:
    """A recursive function and the first call of it, nested at most `depth` deep. Its results are
    the operands of the `unwind` that ends that first call."""
    require_types(op.operands, types_of(op.body.arguments), "operands")
    _closed_body(op)


@define("recurse", jumps_to=("recursion",))
def _recurse(op: Op) -> None:
    """Calls the body of an enclosing `recursion`."""
    assert op.target is not None
    signature(op, types_of(op.target.operands), types_of(op.target.results))


@define("unwind", terminator=True, jumps_to=("recursion",))
def _unwind(op: Op) -> None:
    """Returns from the current call of an enclosing `recursion`."""
    _exit(op)
