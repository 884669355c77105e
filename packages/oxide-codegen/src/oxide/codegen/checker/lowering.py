"""The CPU's lowering, with a call to the checker at each access and each barrier."""

from collections.abc import Callable, Sequence
from typing import Any

from oxide import ir
from oxide.codegen.checker.analysis import (
    ACQUIRING,
    RELEASING,
    SCOPES,
    access_bytes,
    is_watched,
    survey,
)
from oxide.codegen.checker.iterations import ASKING, Passes
from oxide.codegen.checker.routines import symbol
from oxide.codegen.checker.tracking import accesses, atomics, barriers, lifecycle
from oxide.codegen.cpu.emit import KernelLowering
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand
from oxide.runtime.abi.cpu_entry import Status

_PLAIN = KernelLowering.rules
_rules = Rules()


@_rules("load", "store", "target.touch")
def _access(lowering: "CheckedLowering", op: ir.Op) -> Any:
    _visit(lowering, op)
    if is_watched(op) and op not in lowering.survey.overwritten:
        writes = op.attributes.get("writes", op.name == "store")
        place = lowering.operand(op.operands[0]), access_bytes(op)
        step = lowering.survey.steps.get(op)
        if step is None:
            lowering.tell(accesses.write_global if writes else accesses.read_global, op, *place)
        elif writes or step < access_bytes(op):
            routine = accesses.write_shared if writes else accesses.read_shared
            lowering.tell(routine, op, *place, step)
        else:
            lowering.tell(accesses.read_shared_cell, op, place[0])
    return None if op.name == "target.touch" else _PLAIN[op.name](lowering, op)


def _visit(lowering: "CheckedLowering", op: ir.Op) -> None:
    if op.operands[0].type is ir.CLUSTER:
        lowering.tell(lifecycle.visit_block, op, lowering.operand(op.operands[0]))


def _ordering(op: ir.Op) -> int:
    order = op.attributes["order"]
    return atomics.ACQUIRES * (order in ACQUIRING) | atomics.RELEASES * (order in RELEASING)


@_rules("gpu.atomic")
def _atomic(lowering: "CheckedLowering", op: ir.Op) -> Any:
    out, operation = lowering.out, op.attributes["operation"]
    _visit(lowering, op)
    results: Any = _PLAIN[op.name](lowering, op)
    known = _ordering(op) | atomics.READS * (operation != "store")
    effects = _word(known | atomics.WRITES * (operation != "load"))
    if operation == "compare_exchange":
        pair = results[0], lowering.operand(op.operands[1])
        old, expected = (out.convert("bitcast", v, f"i{op.result.type.bits}") for v in pair)
        effects = out.select(out.binary("icmp eq", old, expected), effects, _word(known))
    place = lowering.operand(op.operands[0]), access_bytes(op), lowering.survey.steps.get(op, 0)
    lowering.tell(atomics.atomic, op, *place, SCOPES[op.attributes["scope"]], effects)
    return results


@_rules("gpu.fence")
def _fence(lowering: "CheckedLowering", op: ir.Op) -> None:
    effects = _ordering(op) | atomics.SEQUENTIAL * (op.attributes["order"] == "seq_cst")
    lowering.tell(atomics.fence, op, SCOPES[op.attributes["scope"]], effects)


@_rules("gpu.barrier")
def _barrier(lowering: "CheckedLowering", op: ir.Op) -> Any:
    lowering.tell(barriers.reach_block_barrier, op, lowering.passes.at(op))
    count = _PLAIN[op.name](lowering, op)
    lowering.tell(barriers.pass_block_barrier, op)
    return count


@_rules("for", "loop", "recursion")
def _nest(lowering: "CheckedLowering", op: ir.Op) -> Any:
    lowering.passes.enter(op)
    return _PLAIN[op.name](lowering, op)


@_rules("recurse")
def _recurse(lowering: "CheckedLowering", op: ir.Op) -> Any:
    lowering.passes.begin_call(op)
    results = _PLAIN[op.name](lowering, op)
    lowering.passes.end_call(op)
    return results


@_rules("return")
def _return(lowering: "CheckedLowering", op: ir.Op) -> None:
    lowering.tell(lifecycle.end_thread, op, lowering.survey.has_meetings)
    lowering.stop_if_reported()
    lowering.end_thread()


@_rules("target.call")
def _call(lowering: "CheckedLowering", op: ir.Op) -> Operand:
    if op.attributes["routine"] == ASKING:
        return lowering.passes.at(op)
    return lowering.tell(op.attributes["routine"], op, *lowering.operands(op))


@_rules("target.unwatched")
def _unwatched(lowering: "CheckedLowering", op: ir.Op) -> Operand:
    return lowering.operand(op.operands[0])


def _word(number: int) -> Operand:
    return Operand("i64", str(int(number)))


class CheckedLowering(KernelLowering):
    """Calls to `oxide.checker.*` go to the library of routines."""

    rules = {**_PLAIN, **_rules}  # noqa: RUF012

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.survey = survey(plan)
        self.passes = Passes(self, self.survey.sites)

    def begin_thread(self) -> None:
        launch, shared = self.scheduler("ptr", "launch"), self.scheduler("ptr", "shared")
        pitch = self.scheduler("i64", "block_pitch")
        self._thread = self._call(lifecycle.begin_thread, launch, shared, pitch)
        self.passes.begin_thread()

    def region(self, region: ir.Region, arguments: Sequence[Operand] = ()) -> None:
        self.passes.begin_pass(region)
        super().region(region, arguments)

    def suspend(self, op: ir.Op) -> None:
        self.stop_if_reported()
        super().suspend(op)

    def stop_if_reported(self) -> None:
        """Have the scheduler stop once this thread returns to it, if there is a report."""
        out, onwards = self.out, self.out.merge("onwards")
        stopped = out.branch(
            out.binary("icmp eq", self._call(lifecycle.is_stopped, self._thread), 0), likely=True
        )
        out.jump(onwards)
        out.begin(stopped)
        status = Operand("i32", str(Status.REPORTED.value))
        out.invoke("void", "@oxide.stop", [self.scheduler("ptr", "run"), status])
        out.jump(onwards)
        out.begin(onwards)

    def tell(
        self, routine: Callable[..., Any] | str, op: ir.Op, *arguments: Operand | int
    ) -> Operand:
        """Call a routine with the thread, the site of `op`, and `arguments`."""
        return self._call(routine, self._thread, self.survey.sites[op], *arguments)

    def _call(self, routine: Callable[..., Any] | str, *arguments: Operand | int) -> Operand:
        words = [
            _word(value) if isinstance(value, int) else self.out.convert("ptrtoint", value, "i64")
            for value in arguments
        ]
        return self.out.call(
            "i64", routine if isinstance(routine, str) else symbol(routine), *words
        )
