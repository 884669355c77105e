"""Fills in the report, and stops the launch."""

from typing import Any

from oxide.codegen.checker.native.routines import routine
from oxide.codegen.checker.native.structs import record_at
from oxide.codegen.checker.tracking.state import Checker
from oxide.runtime.abi.checking import KIND_BITS, SESSION, TAG_BITS, Problem

KIND_MASK = (1 << KIND_BITS) - 1


def access_of(agent: int, site: int, kind: int) -> int:
    return agent << TAG_BITS | site << KIND_BITS | kind


def session(checker: Checker) -> Any:
    return record_at(checker.at - SESSION.itemsize, SESSION)


@routine
def report(checker: Checker, problem: int, earlier: int, later: int, address: int) -> None:
    """Report a problem, unless there has been one.

    A read of unwritten memory stops the launch only when its wave ends, because the write that
    it should have waited for may still come, and makes the better report. Any other problem
    until then may only follow from the garbage that was read.
    """
    record, shared, block = session(checker)["report"], checker.shared, 0
    if shared and 0 <= address - shared.low < shared.size:
        seat, address = divmod(address - shared.low, checker.pitch)
        block = checker.first_block + seat
    is_same_place = record["address"] == address and record["block"] == block
    is_better = problem == Problem.RACE and is_same_place and not checker.is_stopped
    if record["problem"] == Problem.NONE or is_better:
        record["problem"], record["earlier"], record["later"] = problem, earlier, later
        record["address"], record["block"] = address, block
        checker.is_stopped = int(problem != Problem.UNWRITTEN)
    if problem == Problem.EXHAUSTED:
        checker.is_stopped = 1
