"""When a GPU thread stops waiting, since the thread that it waits for may have failed.

A wait or a loop notes when it began. Each time that its patience runs out it looks at the fault
claim, and ends the thread if that is taken. Patience is counted in cycles of the multiprocessor.
"""

from oxide import ir
from oxide.codegen.llvm.plan import Plan
from oxide.ir.analysis import block_uniformity

BRIEF = 1 << 17
"""Where any thread may end at any time, so that this only keeps the looks at the claim rare."""
STALLED = 1 << 26
"""Where a failed thread goes on. Only a wait that it has broken should last so long, and by then
no copy is in flight."""
LONG = 1 << 31
"""For a kernel that is queued behind the failed one, or a loop that may be doing real work."""

LINGER = (
    "{ .reg .pred early; .reg .b32 since, now; mov.u32 since, %clock; LINGER: mov.u32 now, %clock;"
    f" sub.u32 now, now, since; setp.lt.u32 early, now, {1 << 20}; @early bra LINGER; }}"
)
"""Lets copies in flight land, which they must before their block ends."""

FINISH_WGMMA = "wgmma.wait_group.sync.aligned 0;"
"""Else the assembler puts its own before the exit, and may then serialise all the others."""


def tag(plan: Plan) -> int:
    """What a failing thread leaves in the claim, so that other kernels know it is not theirs."""
    return plan.key % (1 << 31) | 1


def look_out(plan: Plan, patience: int, fault_flag: str, since: str, before_exit: str) -> str:
    """PTX that ends the thread, or jumps to `AGAIN`, or to `RESTART` if `since` is to be reset."""
    return (
        f"{{ .reg .pred keep; .reg .b32 waited, claimed; mov.u32 waited, %clock;"
        f" sub.u32 waited, waited, {since}; setp.lt.u32 keep, waited, {patience}; @keep bra AGAIN;"
        f" ld.volatile.global.u32 claimed, [{fault_flag}]; setp.eq.u32 keep, claimed, 0;"
        f" @keep bra RESTART; setp.ne.u32 keep, claimed, {tag(plan)};"
        f" setp.lt.and.u32 keep, waited, {LONG}, keep; @keep bra AGAIN; {before_exit} exit; }}"
    )


def watched_loops(plan: Plan) -> dict[ir.Op, int]:
    """The loops that a fault could make endless, each with its patience."""
    watched = {}
    for loop in (op for op in plan.kernel.body.walk() if op.name == "loop"):
        body, polls = list(loop.body.walk()), loop in plan.polling
        listens = any(map(_hears_others, body))
        if not plan.requirements.every_thread:
            if polls or listens:
                watched[loop] = BRIEF
        elif any(map(_needs_everyone, body)):
            # To leave such a loop alone is the greater risk, unless it polls.
            if polls:
                watched[loop] = LONG
        elif polls:
            watched[loop] = STALLED
        elif listens or not plan.nonfatal_faults.isdisjoint(body):
            # In Python a failed check would have ended the loop.
            watched[loop] = LONG
    return watched


def after_wgmma(region: ir.Region, has_started: bool = False) -> set[ir.Op]:
    """The operations at which a thread may have started a wgmma."""
    found = set()
    for op in region.ops:
        starts = any(
            "wgmma.mma" in inner.attributes.get("template", "")
            for inner in ir.Region([], [op]).walk()
        )
        has_started |= starts and op.name not in ("if", "scope")
        if has_started:
            found.add(op)
        for nested in op.regions:
            found |= after_wgmma(nested, has_started)
        has_started |= starts
    return found


def _hears_others(op: ir.Op) -> bool:
    """Whether it is a block's barrier, or a warp's shuffle or vote."""
    if op.name == "target.asm":
        return bool(op.results and op.attributes["effects"])
    return op.name == "gpu.barrier"


def _needs_everyone(op: ir.Op) -> bool:
    """Whether it waits at an mbarrier, or for a warpgroup or a cluster, or is a wgmma."""
    is_counted = op.name == "gpu.require" and op.attributes["what"] == "every_thread"
    return is_counted or op.name == "gpu.mbarrier_wait" or bool(op.attributes.get("tied"))


LINGER_AFTER_FAULT = (
    "{ .reg .pred clear; .reg .b32 claimed; ld.volatile.global.u32 claimed, [$0];"
    f" setp.eq.u32 clear, claimed, 0; @clear bra LEAVE; {LINGER} LEAVE: }}"
)


def needs_leases(plan: Plan, gives_up_loops: bool) -> bool:
    """Whether blocks use each other's memory, and a fault could end one of them early."""
    ops = list(plan.kernel.body.walk())
    if not any(op.name == "gpu.cluster_pointer" for op in ops):
        return False
    if gives_up_loops or any(op.name == "gpu.mbarrier_wait" for op in ops):
        return True
    # What a thread goes on with after a fault can change only the branches that vary.
    divergent = block_uniformity(plan.kernel).divergent
    return any(op.name == "gpu.cluster_barrier" for op in divergent)
