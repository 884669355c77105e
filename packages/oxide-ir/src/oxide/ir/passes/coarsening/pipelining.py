"""Software pipelining: a tile's loop starts some of its loads an iteration early.

A tile's loads are at clamped subscripts, so they are safe for any value of the counter, even the
one after the last.
"""

from collections.abc import Collection

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried
from oxide.ir.nodes import Op, Region, Value, reachable
from oxide.ir.passes.coarsening.memory import schedule
from oxide.ir.passes.coarsening.numbering import DATA, Numbering
from oxide.ir.passes.versioning import clone

_LARGE_TILE = 16


def pipeline_loads(
    out: Numbering, loop: Op, region: Region, wanted: Collection[Value], midway: Collection[Value]
) -> bool:
    """Make `loop`, which is in `region`, carry the results of the loads that give any of `wanted`.

    The loop must not write their arrays. A load stays as it is if its address depends on the data,
    or not on the counter.
    If the loop has no effects, `midway` may be the results that those loads are for, which can then
    be computed first. Returns whether anything changed.
    """
    body, counter = loop.body, loop.body.arguments[0]
    unknown, varying, loads = set(carried(loop)), {counter}, []
    for op in body.ops:
        is_known = unknown.isdisjoint(op.operands)
        if not varying.isdisjoint(op.operands):
            varying.update(op.results)
            if is_known and op.name == "load" and any(value in wanted for value in op.results):
                loads.append(op)
        if not (is_known and DEFINITIONS[op.name].pure):
            unknown.update(op.results)
    if not loads:
        return False
    values = [value for load in loads for value in load.results]
    needed = reachable(values, {value: op.operands for op in body.ops for value in op.results})
    steps = [op for op in body.ops if not needed.isdisjoint(op.results)]

    def loaded_at(position: Value) -> tuple[list[Op], list[Value]]:
        copies = {counter: position}
        ops = [clone(op, copies, {}) for op in steps]
        out.dependence.update({copies[value]: DATA for value in values})
        return ops, [copies[value] for value in values]

    start, _, step = loop.operands[:RANGE_OPERANDS]
    prologue, first = loaded_at(start)
    at = region.ops.index(loop)
    region.ops[at:at] = prologue
    following = Op("add", [counter, step], [Value(counter.type)], {}, location=loop.location)
    early, later = loaded_at(following.result)
    # They take the registers of the values that they replace, and so follow those values' uses.
    used = set(values)
    at = max((n for n, op in enumerate(body.ops[:-1]) if _uses(op, used)), default=-1) + 1
    body.ops[at:at] = following, *early
    body.ops = [op for op in body.ops if op not in loads]
    # ptxas places the vectors of a large tile well by itself. Other loads need a fixed order.
    if midway and (len(midway) < _LARGE_TILE or 2 * len(loads) > len(values)):
        for op in (op for op in early if op.name == "load"):
            # LLVM would sink a load with no hint past the exit test, into the next iteration.
            op.attributes.setdefault("cache", ("", "", ""))
        late = (op for op in body.ops if op.name == "load" and op not in early)
        ends = (op for op in body.ops if any(value in midway for value in op.results))
        body.ops = schedule(body.ops, [*late, *ends, *early])
    body.ops[-1].operands += later
    body.arguments += values
    loop.operands += first
    loop.results = [*loop.results, *(Value(value.type) for value in values)]
    return True


def _uses(op: Op, values: set[Value]) -> bool:
    return any(not values.isdisjoint(user.operands) for user in Region(ops=[op]).walk())
