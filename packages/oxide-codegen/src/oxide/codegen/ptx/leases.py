"""Keeps a fault from ending a block whose shared memory another block is still using.

Such an access would end the CUDA context. A correct kernel's barriers prevent it, but after a fault
a thread may give up a wait, or take a branch that skips a barrier. Where that can happen, a thread
uses another block's memory only on a lease: it has found the fault claim clear within the last
`giving_up.BRIEF` cycles. And once the claim is taken, a thread lingers for longer before it ends.
"""

from oxide.codegen.llvm.plan import Plan
from oxide.codegen.ptx import giving_up
from oxide.ir.analysis import block_uniformity

LINGER_AFTER_FAULT = (
    "{ .reg .pred clear; .reg .b32 claimed; ld.volatile.global.u32 claimed, [$0];"
    f" setp.eq.u32 clear, claimed, 0; @clear bra LEAVE; {giving_up.LINGER} LEAVE: }}"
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
