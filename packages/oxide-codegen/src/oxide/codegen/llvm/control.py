"""Lowers structured control flow to basic blocks and phis, and decides which loops to unroll."""

from collections.abc import Callable, Sequence

from oxide import ir
from oxide.codegen.llvm.arithmetic import no_wrap
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.packing import Packing
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand
from oxide.ir.dialects.control import constant_trip_count

rules = Rules()


@rules("if")
def _if(lowering: Lowering, op: ir.Op) -> None:
    out = lowering.out
    end = out.merge("endif")
    otherwise = out.branch(lowering.operand(op.operands[0]), likely="likely" in op.attributes)
    lowering.region(op.regions[0])
    out.jump(end)
    out.begin(otherwise)
    lowering.region(op.regions[1])
    out.jump(end)
    if end.incoming:
        out.begin(end)


@rules("scope")
def _scope(lowering: Lowering, op: ir.Op) -> list[Operand]:
    out, packing = lowering.out, Packing(lowering, op)
    end = lowering.merges[op] = out.merge("end", packing.types)
    lowering.region(op.body)
    out.begin(end)
    return packing.unpack(end.phis)


@rules("exit")
def _exit(lowering: Lowering, op: ir.Op) -> None:
    assert op.target is not None
    values = Packing(lowering, op.target).pack(lowering.operands(op))
    lowering.out.jump(lowering.merges[op.target], values)


@rules("continue")
def _continue(lowering: Lowering, op: ir.Op) -> None:
    assert op.target is not None
    lowering.out.jump(lowering.merges[op.target], lowering.operands(op))


@rules("return")
def _return(lowering: Lowering, op: ir.Op) -> None:
    lowering.end_thread()


@rules("loop")
def endless_loop(
    lowering: Lowering, op: ir.Op, after_iteration: Callable[[], None] = lambda: None
) -> None:
    out, types = lowering.out, lowering.types(op.operands)
    head, latch = out.merge("loop", types), out.merge("again", types)
    lowering.merges[op] = latch
    if op in lowering.plan.polling:
        lowering.begin_polling(op)
    out.jump(head, lowering.operands(op))
    out.begin(head)
    lowering.region(op.body, head.phis)
    out.begin(latch)
    after_iteration()
    if op in lowering.plan.polling:
        lowering.poll(op, [lowering.operand(value) for value in op.body.arguments], latch.phis)
    out.jump(head, latch.phis, _hints(lowering, op))


@rules("for")
def counted_loop(
    lowering: Lowering,
    op: ir.Op,
    after_iteration: Callable[[], None] = lambda: None,
    strip: Sequence[Operand] = (),
) -> list[Operand]:
    """Lower a `for`; or, given `strip`'s operands, one non-empty strip of a strip-mined loop."""
    out, types = lowering.out, lowering.types(op.results)
    start, stop, step, *initial = strip or lowering.operands(op)
    head, latch, end = (
        out.merge("for", [start.type, *types]),
        out.merge("next", types),
        out.merge("end", types),
    )
    lowering.merges[op] = latch
    empty = None if strip else out.branch(is_entered(lowering, op, start, stop, step))
    out.jump(head, [start, *initial])
    if empty:
        out.begin(empty)
        out.jump(end, initial)

    out.begin(head)
    lowering.region(op.body, head.phis)
    out.begin(latch)
    after_iteration()
    # Read again, since a recursive call in the body moves them to its frame.
    counter = lowering.operand(op.body.arguments[0])
    stop, step = strip[1:3] or map(lowering.operand, op.operands[1:3])
    advance = "add" + (no_wrap(op, op.body.arguments[0].type) or " nsw")
    if strip and _is_single(op.operands[2]):
        # LLVM cannot prove a strip non-empty, and finds the trip count cheap only with `ne`.
        more = out.binary("icmp ne", out.binary(advance, counter, step), stop)
    elif op.attributes.get("exact") or _is_single(op.operands[2]):
        more = _is_before(lowering, op, out.binary(advance, counter, step), stop, step)
    else:
        # The step past the last value could wrap, so compare it with the distance that is left.
        more = out.binary("icmp ugt", *distance_and_step(lowering, op, counter, stop, step))
    finished = out.branch(more)
    out.jump(head, [out.binary(advance, counter, step), *latch.phis], _hints(lowering, op))
    out.begin(finished)
    out.jump(end, latch.phis)
    out.begin(end)
    return end.phis


def is_entered(
    lowering: Lowering, loop: ir.Op, start: Operand, stop: Operand, step: Operand
) -> Operand:
    """Whether a `for` runs at least once."""
    out, enters = lowering.out, _is_before(lowering, loop, start, stop, step)
    if lowering.plan.nonfatal_faults and _may_be_zero(loop.operands[2]):
        # A thread that keeps running after the failed check for a zero step would loop for ever.
        return out.binary("and", enters, out.binary("icmp ne", step, 0))
    return enters


def _is_before(
    lowering: Lowering, loop: ir.Op, counter: Operand, stop: Operand, step: Operand
) -> Operand:
    out = lowering.out
    if _is_unsigned(loop):
        return out.binary("icmp ult", counter, stop)
    below, above = out.binary("icmp slt", counter, stop), out.binary("icmp sgt", counter, stop)
    return out.select(out.binary("icmp sgt", step, 0), below, above)


def distance_and_step(
    lowering: Lowering, loop: ir.Op, counter: Operand, stop: Operand, step: Operand
) -> tuple[Operand, Operand]:
    """The unsigned distance from the counter to the loop's stop, and its step's magnitude."""
    out = lowering.out
    ahead = out.binary("sub", stop, counter)
    if _is_unsigned(loop):
        return ahead, step
    behind = out.binary("sub", counter, stop)
    size = out.call(step.type, f"llvm.abs.{step.type}", step, Operand("i1", "false"))
    return out.select(out.binary("icmp sgt", step, 0), ahead, behind), size


def _is_unsigned(loop: ir.Op) -> bool:
    return loop.body.arguments[0].type.kind == "unsigned"


def _may_be_zero(step: ir.Value) -> bool:
    return not isinstance(step, ir.Constant) or step.value == 0


def _is_single(step: ir.Value) -> bool:
    return isinstance(step, ir.Constant) and abs(step.value) == 1


def _hints(lowering: Lowering, loop: ir.Op) -> str:
    hint = unrolling_hint(loop, lowering.plan)
    if hint is None:
        return ""
    name = f"!{len(lowering.out.globals)}"
    lowering.out.globals[name] = f"{name} = distinct !{{{name}, !{{{hint}}}}}"
    return f", !llvm.loop {name}"


# Sizes count IR operations, except those that cost nothing once the counter is a constant.
_UNROLLED_SIZE = 512
_SMALL_BODY = 48
_COPIES = 4
_FREE = ("cast", "bitcast", "offset", "scope", "exit", "continue", "gpu.require")
_COSTS = {"index": 4, "check": 4, "math": 12, "div": 8}


def unrolling_hint(loop: ir.Op, plan: Plan) -> str | None:
    """The loop's unrolling metadata, or `None` to leave it to LLVM. LLVM's own thresholds suit a
    CPU, and a GPU needs more loads in flight."""
    ops = list(loop.body.walk())
    if loop.attributes.get("fallback") or loop.attributes.get("unrolled"):
        # Such a loop is worth unrolling only to keep a local array in registers.
        has_locals = any(value.type is ir.LOCAL for op in ops for value in op.operands)
        if not has_locals:
            return '!"llvm.loop.unroll.disable"'
    if not plan.target.is_gpu or loop.name != "for" or loop.attributes.get("unrolled"):
        return None
    if constant_trip_count(loop) is not None and _size(loop) <= _UNROLLED_SIZE:
        return None if plan.optimize_lightly else '!"llvm.loop.unroll.full"'
    is_simple = all(op.target is loop or not (op.regions or op.target) for op in ops)
    is_simple &= not any(op.name in ("index", "check") or "." in op.name for op in ops)
    is_simple &= isinstance(loop.operands[2], ir.Constant)
    if is_simple and sum(map(_size, ops)) <= _SMALL_BODY:
        return f'!"llvm.loop.unroll.count", i32 {_COPIES}'
    return None


def _size(op: ir.Op) -> int:
    """The size of `op` with every loop in it unrolled."""
    inner = sum(_size(nested) for region in op.regions for nested in region.ops)
    if op.name in ("for", "loop", "recursion"):
        passes = constant_trip_count(op)
        return _UNROLLED_SIZE + 1 if passes is None else passes * max(inner, 1)
    if op.attributes.get("contracted"):
        return 2  # Its multiply and its add.
    return inner + (op.name not in _FREE) * _COSTS.get(op.name, 1)
