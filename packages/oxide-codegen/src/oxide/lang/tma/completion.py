"""How a copy says that it is over: at mbarriers if it fills shared memory, else in groups."""

from collections.abc import Iterator, Sequence

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import asm, constant
from oxide.lang.dtypes import i64, u16
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.templates import pending_count

ARRIVING = "shared::cluster.global.mbarrier::complete_tx::bytes"
LEAVING = "global.shared::cta.bulk_group"

Multicast = bool | Sequence[int]


def receivers(multicast: Multicast) -> u16 | None:
    """A bit for each block that a load fills, or `None` if that is just this one."""
    if isinstance(multicast, bool):
        if not constant(multicast):
            raise CompileError("`multicast` must be a constant, or the ranks of some blocks")
        return u16((1 << cluster.blocks) - 1) if multicast and cluster.blocks > 1 else None
    if not len(multicast):
        raise CompileError("`multicast` needs the rank of at least one block")
    mask = 0
    for rank in multicast:
        mask |= 1 << range(cluster.blocks)[rank]
    return u16(i64(mask)) if cluster.blocks > 1 else None


def ranks_in(mask: u16 | None) -> Iterator[int]:
    """For a model: the blocks that `receivers` gave."""
    for rank in range(cluster.blocks):
        if rank == cluster.block_rank if mask is None else int(mask) >> rank & 1:
            yield rank


def commit() -> None:
    """Make a group of the stores and reductions that this thread has started since the last."""
    target.require("tma")
    if target.is_gpu:
        asm("cp.async.bulk.commit_group;")
    else:
        hooks.committed(hooks.Channel.TMA_STORE)


def wait(pending: int = 0, *, only_reads: bool = False) -> None:
    """Wait until at most `pending` of this thread's groups are unfinished.

    With `only_reads`, a group is finished once its shared memory has been read, and may be changed.
    """
    target.require("tma")
    pending = pending_count(pending)
    if not constant(only_reads):
        raise CompileError("`only_reads` must be a constant")
    if target.is_gpu:
        asm(f"cp.async.bulk.wait_group{'.read' if only_reads else ''} {pending};")
    else:
        hooks.waited_for_groups(hooks.Channel.TMA_STORE, 0, pending, only_reads)
