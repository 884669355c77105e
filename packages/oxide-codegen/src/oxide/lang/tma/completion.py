"""How a copy says that it is over: at mbarriers if it fills shared memory, else in groups."""

from collections.abc import Iterator, Sequence

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import asm, compiling_for, constant
from oxide.lang.dtypes import i64, u16
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.templates import pending_count

LEAVING = "global.shared::cta.bulk_group"
_FIRST_WITH_PTX_8_6 = (10, 0)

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


def arriving(mask: u16 | None) -> str:
    """The qualifiers of a load into the blocks that `receivers` gave."""
    if mask is not None:
        return "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    # On sm_120 a load to `shared::cluster` calls a routine of the driver's, which takes much
    # memory. `shared::cta` needs PTX 8.6, which an H100's driver may lack, but no later chip's.
    is_own = compiling_for().architecture.capability >= _FIRST_WITH_PTX_8_6
    return f"shared::{'cta' if is_own else 'cluster'}.global.mbarrier::complete_tx::bytes"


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
