"""Instrumentation: the CPU lowering, plus a call to the checker at each access and barrier."""

from collections.abc import Callable, Sequence
from typing import Any

from oxide import ir
from oxide.codegen.checker.analysis import (
    ACQUIRING,
    RELEASING,
    SCOPES,
    access_bytes,
    analyze,
    is_watched,
)
from oxide.codegen.checker.iterations import ITERATION_HASH, IterationHashes
from oxide.codegen.checker.routines import symbol
from oxide.codegen.checker.tracking import accesses, atomics, barriers, lifecycle, unwritten
from oxide.codegen.cpu.emit import KernelLowering
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand
from oxide.runtime.abi.cpu_entry import Status

_PLAIN = KernelLowering.rules
_rules = Rules()


@_rules("load", "store", "target.touch")
def _access(lowering: "CheckedLowering", op: ir.Op) -> Any:
    _check_remote_block(lowering, op)
    if op in lowering.facts.overwritten:
        address = lowering.operand(op.operands[0])
        lowering.call_routine(unwritten.require_written, op, address, access_bytes(op))
    elif is_watched(op):
        writes = op.attributes.get("writes", op.name == "store")
        place = lowering.operand(op.operands[0]), access_bytes(op)
        granule = lowering.facts.granules.get(op)
        if granule is None:
            lowering.call_routine(
                accesses.write_global if writes else accesses.read_global, op, *place
            )
        elif writes or granule < access_bytes(op):
            routine = accesses.write_shared if writes else accesses.read_shared
            lowering.call_routine(routine, op, *place, granule)
        else:
            lowering.call_routine(accesses.read_shared_cell, op, place[0])
    return None if op.name == "target.touch" else _PLAIN[op.name](lowering, op)


def _check_remote_block(lowering: "CheckedLowering", op: ir.Op) -> None:
    if op.operands[0].type is ir.CLUSTER:
        lowering.call_routine(lifecycle.access_remote_block, op, lowering.operand(op.operands[0]))


def _ordering(op: ir.Op) -> int:
    order = op.attributes["order"]
    return atomics.ACQUIRES * (order in ACQUIRING) | atomics.RELEASES * (order in RELEASING)


@_rules("gpu.atomic")
def _atomic(lowering: "CheckedLowering", op: ir.Op) -> Any:
    out, operation = lowering.out, op.attributes["operation"]
    _check_remote_block(lowering, op)
    results: Any = _PLAIN[op.name](lowering, op)
    known = _ordering(op) | atomics.READS * (operation != "store")
    effects = _word(known | atomics.WRITES * (operation != "load"))
    if operation == "compare_exchange":
        pair = results[0], lowering.operand(op.operands[1])
        old, expected = (out.convert("bitcast", v, f"i{op.result.type.bits}") for v in pair)
        effects = out.select(out.binary("icmp eq", old, expected), effects, _word(known))
    place = lowering.operand(op.operands[0]), access_bytes(op), lowering.facts.granules.get(op, 0)
    if op.operands[0].type is ir.GLOBAL:
        if operation not in ("store", "exchange"):
            lowering.call_routine(unwritten.require_written, op, *place[:2])
        if operation != "load":
            lowering.call_routine(unwritten.mark_written, op, *place[:2])
    lowering.call_routine(atomics.atomic, op, *place, SCOPES[op.attributes["scope"]], effects)
    return results


@_rules("gpu.fence")
def _fence(lowering: "CheckedLowering", op: ir.Op) -> None:
    effects = _ordering(op) | atomics.SEQUENTIAL * (op.attributes["order"] == "seq_cst")
    lowering.call_routine(atomics.fence, op, SCOPES[op.attributes["scope"]], effects)


@_rules("gpu.barrier")
def _barrier(lowering: "CheckedLowering", op: ir.Op) -> Any:
    lowering.call_routine(barriers.reach_block_barrier, op, lowering.iterations.at(op))
    count = _PLAIN[op.name](lowering, op)
    lowering.call_routine(barriers.pass_block_barrier, op)
    return count


@_rules("for", "loop", "recursion")
def _loop(lowering: "CheckedLowering", op: ir.Op) -> Any:
    lowering.iterations.enter(op)
    return _PLAIN[op.name](lowering, op)


@_rules("recurse")
def _recurse(lowering: "CheckedLowering", op: ir.Op) -> Any:
    lowering.iterations.begin_call(op)
    results = _PLAIN[op.name](lowering, op)
    lowering.iterations.end_call(op)
    return results


@_rules("return")
def _return(lowering: "CheckedLowering", op: ir.Op) -> None:
    lowering.call_routine(lifecycle.end_thread, op, lowering.facts.has_barriers)
    lowering.stop_if_reported()
    lowering.end_thread()


@_rules("target.call")
def _call(lowering: "CheckedLowering", op: ir.Op) -> Operand:
    if op.attributes["routine"] == ITERATION_HASH:
        return lowering.iterations.at(op)
    return lowering.call_routine(op.attributes["routine"], op, *lowering.operands(op))


@_rules("target.unwatched")
def _unwatched(lowering: "CheckedLowering", op: ir.Op) -> Operand:
    return lowering.operand(op.operands[0])


def _word(number: int) -> Operand:
    return Operand("i64", str(int(number)))


class CheckedLowering(KernelLowering):
    """Emits calls to `oxide.checker.*`, which the library of routines defines."""

    rules = {**_PLAIN, **_rules}  # noqa: RUF012

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.facts = analyze(plan)
        self.iterations = IterationHashes(self, self.facts.sites)

    def begin_thread(self) -> None:
        launch, shared = self.scheduler("ptr", "launch"), self.scheduler("ptr", "shared")
        pitch = self.scheduler("i64", "block_pitch")
        self._thread = self._call(lifecycle.begin_thread, launch, shared, pitch)
        self.iterations.begin_thread()

    def region(self, region: ir.Region, arguments: Sequence[Operand] = ()) -> None:
        self.iterations.begin_iteration(region)
        super().region(region, arguments)

    def suspend(self, op: ir.Op) -> None:
        self.stop_if_reported()
        super().suspend(op)

    def stop_if_reported(self) -> None:
        """If the checker has reported, tell the scheduler to stop at this thread's next yield."""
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

    def call_routine(
        self, routine: Callable[..., Any] | str, op: ir.Op, *arguments: Operand | int
    ) -> Operand:
        """Call `routine` with the current thread, the site number of `op`, and `arguments`."""
        return self._call(routine, self._thread, self.facts.sites[op], *arguments)

    def _call(self, routine: Callable[..., Any] | str, *arguments: Operand | int) -> Operand:
        words = [
            _word(value) if isinstance(value, int) else self.out.convert("ptrtoint", value, "i64")
            for value in arguments
        ]
        return self.out.call(
            "i64", routine if isinstance(routine, str) else symbol(routine), *words
        )
