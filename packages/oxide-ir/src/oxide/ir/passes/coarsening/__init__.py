"""Thread coarsening: one GPU thread runs a tile of the kernel's logical threads, in lockstep.

| File | Job |
|---|---|
| `accesses.py` | Reads the access pattern from the scalar kernel |
| `tiles.py` | Chooses the tile, the block and the unrolling from that |
| `lockstep.py` | If-converts the kernel, on `masks.py` and `numbering.py` |
| `memory.py` | Shares, merges and delays its accesses, on `addressing.py` |
| `edges.py` | Finds what a clamped or wrapped subscript is away from the edges |
| `loops.py` | Adds loops to that: unrolled, or jammed into one loop for the tile |
| `extremes.py` | Makes such a loop's running minimum one instruction |
| `pipelining.py` | Starts some of its loads an iteration early |
| `prefetching.py` | Prefetches to L2 what later blocks will load |
| `staging.py` | Coalesces a warp's stores through shared memory |
| `coarsener.py` | Tries tiles until one fits, and adds the scalar fallback |
| `blocks.py` | Coarsens a kernel with shared memory and barriers, by tiles of whole blocks |

The kernel's attribute `coarsen` holds `Limits`. The result has the attributes `tile` and `block`,
and six more parameters: the logical grid and block. Otherwise `not_coarsened` has the reason.
"""

from oxide.ir.nodes import Kernel
from oxide.ir.passes.coarsening.accesses import RefusalError
from oxide.ir.passes.coarsening.blocks import coarsen_blocks
from oxide.ir.passes.coarsening.coarsener import ThreadCoarsener


def coarsen(kernel: Kernel) -> None:
    """Give each GPU thread a tile of logical threads, or record why not."""
    attributes = kernel.attributes
    try:
        if not attributes.get("plain"):
            coarsen_blocks(kernel)
        elif limits := attributes.get("coarsen"):
            # A tile of one thread gains only by unrolling loops, so that their loads overlap.
            if limits[0] == 1 and not any(op.name == "for" for op in kernel.body.walk()):
                raise RefusalError("the launch is too small to gain", is_final=False)
            ThreadCoarsener(kernel).run()
    except RefusalError as refusal:
        place = refusal.op and refusal.op.location and refusal.op.location.for_user()
        attributes["not_coarsened"] = refusal.reason, *(place[:2] if place else (None, None))
        attributes["never_coarsened"] = refusal.is_final
