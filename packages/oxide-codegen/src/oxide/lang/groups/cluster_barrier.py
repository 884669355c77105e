"""The CPU's model of a cluster's barrier, at which a thread may arrive now and wait later."""

from dataclasses import dataclass
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.primitives import in_other_block, model_state, wait_while
from oxide.lang.dtypes import u32
from oxide.lang.groups import ranks
from oxide.lang.groups.counted import arrive_as_warp
from oxide.runtime.abi import MAX_THREADS

_PHASE, _ARRIVED, _IS_SPLIT, _WAS_SPLIT = range(4)
"""The words of the first block: the times that the barrier has opened, the threads that have come
since, whether one of those went on without waiting, and whether one did in the phase before."""

_ARRIVAL, _WAIT = range(2)
"""The instructions, whose numbers no named barrier's have."""


@dataclass(frozen=True)
class ClusterBarrier:
    """As one thread sees it."""

    block_rank: int
    threads: int

    def perform(self, part: str) -> bool:
        """What `gpu.cluster_barrier` does."""
        # For each thread, 0 or one more than the phase that it has yet to wait for.
        noted = model_state("open cluster arrivals", (MAX_THREADS,), u32)[ranks.thread_rank(), ...]
        was_open = bool(noted[()])
        if was_open:
            arrive_as_warp(_WAIT, lambda _: u32(0))
            wait_while(self._state(), noted[()] - 1)
            hooks.left_barrier(hooks.CLUSTER_BARRIER)
            noted[()] = 0
        if part != "wait":
            phase = arrive_as_warp(_ARRIVAL, lambda lanes: self._count(lanes, part == "arrive"))
            if part == "arrive":
                noted[()] = phase + 1
            else:
                self._finish_sync(phase)
        return was_open

    def _state(self) -> Any:
        return in_other_block(model_state("cluster barrier", (4,), u32), -self.block_rank)

    def _count(self, lanes: int, goes_on: bool) -> Any:
        state = self._state()
        phase = state[_PHASE]
        hooks.warp_arrived(hooks.CLUSTER_BARRIER)
        state[_ARRIVED] += lanes
        if goes_on:
            state[_IS_SPLIT] = 1
        if state[_ARRIVED] == self.threads:
            state[_PHASE], state[_ARRIVED] = phase + 1, 0
            state[_WAS_SPLIT], state[_IS_SPLIT] = state[_IS_SPLIT], 0
            hooks.opened_barrier(hooks.CLUSTER_BARRIER)
        return phase

    def _finish_sync(self, phase: Any) -> None:
        wait_while(self._state(), phase)
        if self._state()[_WAS_SPLIT]:
            hooks.left_barrier(hooks.CLUSTER_BARRIER)
        else:
            # All are still here, so the checker can also pass on what their fences released.
            hooks.synced_with_cluster()
