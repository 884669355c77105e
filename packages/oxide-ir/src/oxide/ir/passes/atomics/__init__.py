"""Atomic aggregation: combines atomics whose results are unused before they reach global memory.

Updates to an address that a thread keeps are accumulated in a register. At the thread's end they
are reduced across the warp, and across the block if all of it has that address. A small array with
scattered updates is *privatised*: each block has its own bins in shared memory, and flushes them at
its end. `planning` chooses among these, `reductions` has their arithmetic, and `rewriting` emits
the code.
"""

from oxide.ir.nodes import Kernel


def aggregate_atomics(kernel: Kernel) -> None:
    """Aggregate the atomics of a `plain` kernel that has the attributes `coarsen` and `aggregate`.

    No thread of such a kernel waits for another or reads an atomic's result, so a delay can show
    only in the same thread's later accesses. The attribute `aggregated_atomics` says what was done
    to each array, or why nothing was. A coarsened kernel's `tile` may grow along x.
    """
    if not all(map(kernel.attributes.get, ("coarsen", "aggregate", "plain"))):
        return
    names = {op.name for op in kernel.body.walk()}
    if "gpu.atomic" not in names or "recursion" in names:
        return
    # Imported on use, since most processes never get here.
    from oxide.ir.passes.atomics.planning import plan_aggregation
    from oxide.ir.passes.atomics.rewriting import rewrite

    plan = plan_aggregation(kernel)
    if plan.accumulators or plan.bins:
        rewrite(kernel, plan)
    if plan.notes:
        kernel.attributes["aggregated_atomics"] = tuple(plan.notes)
    if plan.guards:
        earlier = kernel.attributes.get("shape_guards", ())
        kernel.attributes["shape_guards"] = (*earlier, *map(tuple, plan.guards))
