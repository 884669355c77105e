"""A ring of stages that one thread fills with asynchronous copies while others use them."""

from oxide.lang.dtypes import u32
from oxide.lang.groups.cluster import cluster
from oxide.lang.mbarrier import MBarrier, MBarriers


class _UnsyncedBarriers(MBarriers):
    """Barriers that rely on the next ones made to wait for the other threads."""

    def _publish(self) -> None:
        pass


class _Cursor:
    """A position in the ring, and the parity of the laps completed."""

    def __init__(self, stages: int) -> None:
        self.last, self.stage, self.lap = u32(stages - 1), u32(0), u32(0)

    def advance(self) -> tuple[int, int]:
        """Move on, and give the position before."""
        # `min` changes nothing, but shows the compiler that indexing by the stage needs no check.
        stage, lap = min(self.stage, self.last), self.lap
        is_last = stage == self.last
        self.stage, self.lap = u32(0) if is_last else stage + u32(1), lap ^ u32(is_last)
        return int(stage), int(lap)


class Pipeline:
    """Hands `stages` buffers back and forth between a producer and its consumers, in order.

    It holds only the barriers: the buffers are the caller's, indexed by stage. A stage is free
    again after `releases` calls of `release`. The whole cluster must make it together.

    With `multicast`, producers also copy into other blocks, so a stage is free only once it has
    been released in the whole cluster. The kernel must then end with `ox.cluster.sync()`.
    """

    def __init__(self, stages: int, releases: int, *, multicast: bool = False) -> None:
        self._multicast = multicast
        arrivals = releases * (cluster.blocks if multicast else 1)
        self._full, self._free = _UnsyncedBarriers(stages), MBarriers(stages, arrivals)
        self._producer, self._consumer = _Cursor(stages), _Cursor(stages)

    def acquire(self, nbytes: int) -> tuple[int, MBarrier]:
        """For the one producing thread: wait until the next stage is free.

        Gives the stage, and the barrier to name in copies of exactly `nbytes` into it.
        """
        stage, lap = self._producer.advance()
        self._free[stage].wait(lap ^ 1)
        full = self._full[stage]
        full.arrive(expect_bytes=nbytes)
        return stage, full

    def wait(self) -> int:
        """For each consuming thread: wait until the next stage is full, and give it."""
        stage, lap = self._consumer.advance()
        self._full[stage].wait(lap)
        return stage

    def release(self, stage: int) -> None:
        """Say that a consumer, or a group of them, has finished with `stage`."""
        if self._multicast:
            self._free[stage].arrive_everywhere()
        else:
            self._free[stage].arrive()
