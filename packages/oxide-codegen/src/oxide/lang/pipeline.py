"""A ring of stages that some threads fill with asynchronous copies while others use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import constant
from oxide.lang.dtypes import Integer, u32
from oxide.lang.groups.cluster import cluster
from oxide.lang.mbarrier import MBarrier, MBarriers, fence_shared_reads, publish_barriers


class _Barriers(MBarriers):
    """They hand on no writes between blocks but TMA's, which spares a fence at each arrival."""

    def __init__(self, count: int, arrivals: int) -> None:
        self._make(count, arrivals, "block")


class _PipelineState:
    """A position in the ring, and the parity of the laps completed."""

    def __init__(self, stages: int) -> None:
        self.last, self.stage, self.phase = u32(stages - 1), u32(0), u32(0)

    def advance(self) -> tuple[int, int]:
        """Move on, and give the position before."""
        # `min` changes nothing, but shows the compiler that indexing by the stage needs no check.
        stage, phase = min(self.stage, self.last), self.phase
        is_last = stage == self.last
        self.stage, self.phase = u32(0) if is_last else stage + u32(1), phase ^ u32(is_last)
        return int(stage), int(phase)


class Pipeline:
    """Hands `stages` buffers back and forth between producers and consumers, in order.

    It holds only the barriers: the buffers are the caller's, indexed by stage. Each stage is filled
    by `producers` threads, and used by `consumers` threads, or by that many of a `group` such as
    `ox.warp`. The whole cluster must make it together.

    With `multicast`, producers also copy into other blocks, so a stage is free only once it has
    been used in the whole cluster. The kernel must then end with `ox.cluster.sync()`.
    Raises `CompileError` before sm_80, and unless the numbers are positive constants.
    """

    def __init__(
        self,
        stages: int,
        consumers: int,
        group: Any = None,
        *,
        producers: int = 1,
        multicast: bool = False,
    ) -> None:
        if not constant((stages, multicast)) or stages < 1:
            raise CompileError("`stages` must be a positive constant, and `multicast` a constant")
        self._group, self._multicast = group, multicast
        self._full = _Barriers(stages, producers)
        self._free = _Barriers(stages, consumers * (cluster.blocks if multicast else 1))
        publish_barriers()
        self._producer, self._consumer = _PipelineState(stages), _PipelineState(stages)
        self._kept = u32(stages)
        """A stage that has been used and not handed back, or else one past the last."""

    @contextmanager
    def produce(self, nbytes: Integer | None = None) -> Iterator[tuple[int, MBarrier]]:
        """Wait until the next stage is free, and give it with the barrier that TMA's loads name.

        This thread's loads must come to exactly `nbytes`. With no `nbytes`, it fills the stage with
        stores or `ox.cp_async` copies instead.
        """
        stage, phase = self._producer.advance()
        self._free[stage].wait(phase ^ 1)
        full = self._full[stage]
        if nbytes is not None:
            full._arrive(nbytes)
        yield stage, full
        if nbytes is None:
            full.arrive_after_copies()

    @contextmanager
    def consume(self, *, keep: bool = False, sync: bool = True) -> Iterator[int]:
        """Wait until the next stage is full, give it, and hand it back afterwards.

        With the constant `keep`, it is handed back only at the end of the next `consume`, or by
        `release`, so that a wgmma may go on reading it. A group waits for its members before that,
        unless `sync` is false, which is right if only finished wgmmas have read the stage. Raises
        `CompileError` for `keep` with only one stage.
        """
        if not constant((keep, sync)) or (keep and len(self._full) == 1):
            raise CompileError("`keep` and `sync` must be constants, and `keep` needs two stages")
        stage, phase = self._consumer.advance()
        self._full[stage].wait(phase)
        yield stage
        self.release(sync=sync)
        self._kept = u32(stage)
        if not keep:
            self.release(sync=False)

    def release(self, *, sync: bool = True) -> None:
        """Hand back the stage that `consume` kept, if there is one."""
        if sync:
            fence_shared_reads()
            if self._group is not None:
                self._group.sync()
        is_leader = self._group is None or self._group.rank == 0
        if is_leader & (self._kept < len(self._free)):
            free = self._free[int(min(self._kept, u32(len(self._free) - 1)))]
            if self._multicast:
                free._arrive_everywhere()
            else:
                free._arrive()
        self._kept = u32(len(self._free))
