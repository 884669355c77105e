"""The spin-wait watchdog and the cluster exit guard, which let a kernel end after a fault.

A fault may end the thread that another is waiting for, or send it down another branch. So every
wait, and every loop that may be one, records when it began. After a timeout it reads the stream's
fault flag, and exits if that is set. Timeouts are in SM clock cycles.

A block must not exit while another block accesses its shared memory, which would kill the CUDA
context. A correct kernel's barriers prevent that, but after a fault a thread may leave a wait or
skip a barrier. The cluster exit guard has two halves: a thread accesses remote shared memory only
if it has seen the fault flag clear in the last `SHORT_TIMEOUT` cycles, and a thread that finds the
flag set delays its exit for longer than that.
"""

from oxide import ir
from oxide.codegen.llvm.plan import Plan
from oxide.ir.analysis import block_uniformity
from oxide.ir.dialects.definition import has_trait

SHORT_TIMEOUT = 1 << 17
"""For kernels in which any thread may safely exit at any time. It only keeps the reads rare."""
STALL_TIMEOUT = 1 << 26
"""For kernels in which a faulted thread keeps running. Only a wait that the fault has broken should
last this long, and by then no copy is in flight."""
LONG_TIMEOUT = 1 << 31
"""For a kernel that is queued behind the failed one, and for a loop that may be doing real work."""

EXIT_DELAY = (
    "{ .reg .pred early; .reg .b32 since, now; mov.u32 since, %clock; DELAY: mov.u32 now, %clock;"
    f" sub.u32 now, now, since; setp.lt.u32 early, now, {1 << 20}; @early bra DELAY; }}"
)
"""Spins until copies in flight have had time to land, as they must before their block exits."""

EXIT_DELAY_IF_FAULTED = (
    "{ .reg .pred clear; .reg .b32 flag; ld.volatile.global.u32 flag, [$0];"
    f" setp.eq.u32 clear, flag, 0; @clear bra LEAVE; {EXIT_DELAY} LEAVE: }}"
)


def kernel_tag(plan: Plan) -> int:
    """What a faulting thread writes to the flag, so that a kernel can tell its own faults."""
    return plan.key % (1 << 31) | 1


def timeout_check(plan: Plan, timeout: int, flag: str, since: str, before_exit: str) -> str:
    """PTX that exits, or jumps to `AGAIN`, or to `RESTART` if the start time is to be reset."""
    return (
        f"{{ .reg .pred keep; .reg .b32 waited, flag; mov.u32 waited, %clock;"
        f" sub.u32 waited, waited, {since}; setp.lt.u32 keep, waited, {timeout}; @keep bra AGAIN;"
        f" ld.volatile.global.u32 flag, [{flag}]; setp.eq.u32 keep, flag, 0;"
        f" @keep bra RESTART; setp.ne.u32 keep, flag, {kernel_tag(plan)};"
        f" setp.lt.and.u32 keep, waited, {LONG_TIMEOUT}, keep; @keep bra AGAIN;"
        f" {before_exit} exit; }}"
    )


def loop_timeouts(plan: Plan) -> dict[ir.Op, int]:
    """The loops that a fault could make infinite, each with its timeout."""
    timeouts = {}
    for loop in (op for op in plan.kernel.body.walk() if op.name == "loop"):
        body, polls = list(loop.body.walk()), loop in plan.polling
        communicates = any(has_trait(op, "communicates") for op in body)
        if not plan.requirements.every_thread:
            if polls or communicates:
                timeouts[loop] = SHORT_TIMEOUT
        elif any(map(_needs_peers, body)):
            # One thread's exit from such a loop would hang the rest, so it is a last resort.
            if polls:
                timeouts[loop] = LONG_TIMEOUT
        elif polls:
            timeouts[loop] = STALL_TIMEOUT
        elif communicates or not plan.nonfatal_faults.isdisjoint(body):
            # In Python a failed check would have ended the loop.
            timeouts[loop] = LONG_TIMEOUT
    return timeouts


def _needs_peers(op: ir.Op) -> bool:
    if op.name == "gpu.require":
        return bool(op.attributes["what"] == "every_thread")
    return has_trait(op, "needs_peers")


def exit_drains(body: ir.Region) -> dict[ir.Op, str]:
    """For each operation, the PTX that waits for any asynchronous MMA that may be running there.

    An exit runs it first. Otherwise ptxas adds its own wait, and may then serialise every wgmma.
    """
    found: dict[ir.Op, str] = {}
    first: dict[ir.Op, str] = {}

    def find_first_mmas(region: ir.Region) -> list[str]:
        for op in region.ops:
            drains = [op.attributes["drain"]] if has_trait(op, "async_mma") else []
            for nested in op.regions:
                drains += find_first_mmas(nested)
            if drains:
                first[op] = drains[0]
        return [first[op] for op in region.ops if op in first]

    def visit(region: ir.Region, drain: str) -> None:
        for op in region.ops:
            after = first.get(op, drain)
            # Anywhere in a loop, an earlier iteration may have started one.
            found[op] = drain if op.name in ("if", "scope") else after
            for nested in op.regions:
                visit(nested, found[op])
            drain = after

    find_first_mmas(body)
    visit(body, "")
    return found


def needs_exit_guard(plan: Plan, has_loop_timeouts: bool) -> bool:
    """Whether blocks access each other's shared memory, and a fault could end one of them early."""
    ops = list(plan.kernel.body.walk())
    if not any(op.name == "gpu.cluster_pointer" for op in ops):
        return False
    if has_loop_timeouts or any(op.name == "gpu.mbarrier_wait" for op in ops):
        return True
    # The substitute values with which a faulted thread runs on can change only divergent branches.
    divergent = block_uniformity(plan.kernel).divergent
    return any(op.name == "gpu.cluster_barrier" for op in divergent)
