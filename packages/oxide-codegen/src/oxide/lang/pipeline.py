"""A multistage producer-consumer pipeline, with a full and an empty mbarrier for each stage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import asm, constant
from oxide.lang.dtypes import Integer, u32
from oxide.lang.groups.block import block
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.mbarrier import MBarrier, MBarriers, fence_shared_reads, publish_barriers


class _Barriers(MBarriers):
    """mbarriers of block scope even in a cluster, which saves a cluster fence at each arrival. That
    is enough, since only TMA's writes cross between blocks."""

    def __init__(self, count: int, arrivals: int) -> None:
        self._make(count, arrivals, "block")


def _publish_barriers() -> None:
    """Other blocks need to see only the barriers, which saves a fence of the device's scope."""
    if not target.is_gpu or cluster.blocks == 1:
        publish_barriers()
        return
    asm("fence.mbarrier_init.release.cluster;")
    block.sync()
    cluster._barrier("relaxed")


class _PipelineState:
    """A stage index, and the phase bit, which flips each time the index wraps."""

    def __init__(self, stages: int) -> None:
        self.last, self.stage, self.phase = u32(stages - 1), u32(0), u32(0)

    def advance(self) -> tuple[int, int]:
        """Advance, and give the stage and phase from before."""
        # `min` changes nothing, but shows the compiler that indexing by the stage needs no check.
        stage, phase = min(self.stage, self.last), self.phase
        is_last = stage == self.last
        self.stage, self.phase = u32(0) if is_last else stage + u32(1), phase ^ u32(is_last)
        return int(stage), int(phase)


class Pipeline:
    """A circular pipeline of `stages` buffers, which producers fill and consumers release in order.

    It holds only the mbarriers: the buffers are the caller's, indexed by stage. Each stage is
    filled by `producers` threads, and used by `consumers` threads, or by that many of a `group`
    such as `ox.warp`. Every thread of the cluster must construct it together.

    With `multicast`, producers also copy into other blocks (CTAs), so a stage is free only once all
    those have released it. It is `True` for the whole cluster, or the ranks of the blocks that
    this one exchanges copies with, and its own. A producer must then end with `drain`.
    Raises `CompileError` before sm_80, and unless the numbers are positive constants.
    """

    def __init__(
        self,
        stages: int,
        consumers: int,
        group: Any = None,
        *,
        producers: int = 1,
        multicast: bool | Sequence[int] = False,
    ) -> None:
        is_flag = isinstance(multicast, bool)
        if not constant(stages) or stages < 1 or (is_flag and not constant(multicast)):
            raise CompileError("`stages` must be a positive constant, and `multicast` a constant")
        everyone = tuple(range(cluster.blocks))
        peers = (everyone if multicast else ()) if isinstance(multicast, bool) else tuple(multicast)
        self._group, self._peers, self._leaders = group, peers, 1
        """The group's first `_leaders` threads each release a stage in their own `_peers`."""
        if group is not None and constant(group.size) and group.size >= len(peers) > 1:
            ranks = [range(cluster.blocks)[peer] for peer in peers]
            mine = sum(rank * (group.rank == at) for at, rank in enumerate(ranks))
            mine = group.rank if is_flag else mine  # This needs no register of its own.
            # The remainder changes nothing, but spares a check at each release.
            self._peers, self._leaders = (mine % cluster.blocks,), len(peers)
        self._full = _Barriers(stages, producers)
        self._free = _Barriers(stages, consumers * max(len(peers), 1))
        _publish_barriers()
        self._producer, self._consumer = _PipelineState(stages), _PipelineState(stages)
        self._kept = u32(stages)
        """The stage that has been consumed and not yet released, or `stages` if there is none."""

    @contextmanager
    def produce(self, nbytes: Integer | None = None) -> Iterator[tuple[int, MBarrier]]:
        """Wait until the next stage is free, and give its index and the mbarrier for its TMA loads.

        This thread's loads must total exactly `nbytes`. With no `nbytes`, it fills the stage with
        stores or `ox.cp_async` copies instead.
        """
        stage, phase = self._producer.advance()
        self._free[stage].wait(phase ^ 1)
        full = self._full[stage]
        if nbytes is not None:
            full._arrive(nbytes)
        yield stage, full
        if nbytes is None:
            full._count_copies()
            full._arrive()

    def drain(self) -> None:
        """In a producer: wait until every stage that it has filled has been released.

        With `multicast` a block may exit only then, or after the slower `ox.cluster.sync()`.
        """
        state = self._producer
        for stage in range(len(self._free)):
            self._free[stage].wait(state.phase ^ u32(stage >= state.stage))

    @contextmanager
    def consume(self, *, keep: bool = False, sync: bool = True, wait: bool = True) -> Iterator[int]:
        """Wait until the next stage is full, give its index, and release it afterwards.

        With the constant `keep`, the stage is released only at the end of the next `consume`, or by
        `release`, so that a wgmma may go on reading it. A group synchronises before it releases a
        stage, unless `sync` is false, which is right if only completed wgmmas have read it. Raises
        `CompileError` for `keep` with only one stage.

        Without `wait`, this thread must learn that the stage is full from another consumer.
        """
        if not constant((keep, sync)) or (keep and len(self._full) == 1):
            raise CompileError("`keep` and `sync` must be constants, and `keep` needs two stages")
        stage, phase = self._consumer.advance()
        if wait:
            self._full[stage].wait(phase)
        yield stage
        self.release(sync=sync)
        self._kept = u32(stage)
        if not keep:
            self.release(sync=False)

    def release(self, *, sync: bool = True) -> None:
        """Release the stage that `consume` kept, if there is one."""
        if sync:
            fence_shared_reads()
            if self._group is not None:
                self._group.sync()
        is_leader = self._group is None or self._group.rank < self._leaders
        if is_leader & (self._kept < len(self._free)):
            free = self._free[int(min(self._kept, u32(len(self._free) - 1)))]
            for peer in unroll(self._peers or (None,)):
                free._arrive(block=peer)
        self._kept = u32(len(self._free))
