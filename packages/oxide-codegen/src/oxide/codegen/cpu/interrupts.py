"""Lowers loops and recursion so that Ctrl-C can stop them.

A thread counts its operations in a register, and calls the scheduler's safepoint at a budget. A
small innermost `for` is strip-mined and counts once a strip, so LLVM still sees a counted loop.
"""

from oxide import ir
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.llvm import control, recursion
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand
from oxide.ir.dialects.control import constant_trip_count, estimated_trip_count

rules = Rules()

_BUDGET = 2**14
"""The operations between two safepoints."""
_SHORTEST_STRIP = 64
_ASSUMED_TRIP_COUNT = 32


def _is_short(loop: ir.Op) -> bool:
    """Whether the loop is so short that the enclosing code can count its operations for it."""
    trip_count = constant_trip_count(loop)
    return (
        trip_count is not None
        and not _counts(loop.body)
        and trip_count * _cost(loop.body) <= _BUDGET
    )


def _counts(region: ir.Region) -> bool:
    """Whether something in it counts its own operations."""
    return any(
        not _is_short(op)
        if op.name in ("for", "loop")
        else op.name == "recurse" or any(map(_counts, op.regions))
        for op in region.ops
    )


def _cost(region: ir.Region) -> int:
    """Roughly the operations in one iteration."""
    cost = sum(1 + _trip_count(op) * sum(map(_cost, op.regions)) for op in region.ops)
    return min(cost, _BUDGET + 1)


def _trip_count(op: ir.Op) -> int:
    """How often the enclosing code takes `op` to run its body.

    A strip-mined loop does not count its last strip, so the enclosing code adds a guess. The guess
    is far below a full strip, which keeps safepoints rare when such loops are short.
    """
    return estimated_trip_count(op, _ASSUMED_TRIP_COUNT)


def _count(lowering: CpuLowering, operations: int) -> None:
    """Add to the count. At the budget, call the safepoint, and exit if interrupted."""
    out, onwards = lowering.out, lowering.out.merge("onwards")
    total = out.binary("add", out.value("i64", f"load i64, {lowering.operations}"), operations)
    out.do(f"store {total}, {lowering.operations}")
    spent = out.branch(out.binary("icmp ult", total, _BUDGET), likely=True)
    out.jump(onwards)
    out.begin(spent)
    out.do(f"store i64 0, {lowering.operations}")
    run = lowering.scheduler("ptr", "run")
    keep_running = out.branch(out.invoke("i1", "@oxide.safepoint", [run, Operand("i64", "1")]))
    lowering.end_thread()
    out.begin(keep_running)
    out.jump(onwards)
    out.begin(onwards)


@rules("loop")
def _loop(lowering: CpuLowering, op: ir.Op) -> None:
    """A polling loop returns to the scheduler, which has a safepoint in each round."""
    if op in lowering.plan.polling:
        control.endless_loop(lowering, op)
    else:
        control.endless_loop(lowering, op, lambda: _count(lowering, _cost(op.body)))


@rules("recurse")
def _recurse(lowering: CpuLowering, op: ir.Op) -> list[Operand]:
    assert op.target is not None
    _count(lowering, _cost(op.target.body))
    return recursion.recurse(lowering, op)


@rules("for")
def _for(lowering: CpuLowering, op: ir.Op) -> list[Operand]:
    if _is_short(op):
        return control.counted_loop(lowering, op)
    cost = _cost(op.body)
    if _counts(op.body) or cost * _SHORTEST_STRIP > _BUDGET:
        return control.counted_loop(lowering, op, lambda: _count(lowering, cost))
    return _in_strips(lowering, op, cost)


def _in_strips(lowering: CpuLowering, op: ir.Op, cost: int) -> list[Operand]:
    out, trip_count = lowering.out, _BUDGET >> (cost - 1).bit_length()
    start, stop, step, *initial = lowering.operands(op)
    head = out.merge("strip", [start.type, *lowering.types(op.results)])
    end = out.merge("end", lowering.types(op.results))
    empty = out.branch(control.is_entered(lowering, op, start, stop, step))
    out.jump(head, [start, *initial])
    out.begin(empty)
    out.jump(end, initial)

    out.begin(head)
    first, *carried = head.phis
    distance, size = control.distance_and_step(lowering, op, first, stop, step)
    is_last = out.binary(
        "icmp ult", out.binary("udiv", out.binary("sub", distance, 1), trip_count), size
    )
    limit = out.select(is_last, stop, out.binary("add", first, out.binary("mul", step, trip_count)))
    results = control.counted_loop(lowering, op, strip=[first, limit, step, *carried])
    more = out.branch(is_last, likely=True)
    out.jump(end, results)
    out.begin(more)
    _count(lowering, _BUDGET)
    out.jump(head, [limit, *results])
    out.begin(end)
    return end.phis
