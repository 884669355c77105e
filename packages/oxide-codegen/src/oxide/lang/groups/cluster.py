"""The thread block cluster: a few co-scheduled blocks (CTAs) with distributed shared memory."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import (
    asm,
    cluster_barrier,
    declared_cluster,
    expect,
    in_other_block,
    map_to_cluster,
    memory_space,
    model_state,
    require,
    wait_while,
)
from oxide.lang.dtypes import Integer, u32
from oxide.lang.groups import ranks
from oxide.lang.groups.barriers import arrive_as_warp
from oxide.lang.hardware import target
from oxide.lang.position import block_idx, grid_dim
from oxide.runtime.abi import MAX_THREADS
from oxide.runtime.errors import DeadlockError


class Cluster:
    """The class of `ox.cluster`. It has the shape that the kernel declares, or else one block."""

    @property
    def blocks(self) -> int:
        """The number of blocks: a constant."""
        return math.prod(_shape())

    @property
    def block_rank(self) -> int:
        """This block's position in the cluster, with x running fastest."""
        x, y, z = _shape()
        if self.blocks == 1:
            return 0
        return block_idx.x % x + (x * (block_idx.y % y + y * (block_idx.z % z)) if y * z > 1 else 0)

    @property
    def rank(self) -> int:
        """This thread's position in the cluster, block by block."""
        return self.block_rank * ranks.block_size() + ranks.thread_rank()

    @property
    def size(self) -> int:
        """The number of threads."""
        return self.blocks * ranks.block_size()

    def index(self) -> int:
        """This cluster's index in the grid. With one from `stride`, it may index a `Disjoint`."""
        x, y, z = _shape()
        rows = block_idx.y // y + grid_dim.y // y * (block_idx.z // z)
        return ranks.group_index("cluster", block_idx.x // x + grid_dim.x // x * rows)

    def stride(self, n: Integer) -> Iterator[int]:
        """This thread's share of `range(n)`."""
        return ranks.group_stride("cluster", self.rank, n, self.size)

    def sync(self) -> None:
        """Wait for every thread of the cluster, and see their writes. None may have returned.

        Raises `CompileError` before sm_90, unless the cluster is one block.
        """
        if self.blocks > 1 or target.has("cluster") or not target.is_gpu:
            self._barrier("both")
        else:
            require("every_thread")
            asm("barrier.sync 0;")

    def arrive(self) -> None:
        """The first half of `sync`: arrive at the cluster barrier, waiting only for this warp.

        If the thread has not yet waited for its last arrival, this and `sync` do that first. Raises
        `CompileError` before sm_90.
        """
        self._barrier("arrive")

    def wait(self) -> None:
        """The second half of `sync`: wait until all have arrived, and see what they wrote before.

        Raises `DeadlockError` unless this thread has arrived, and `CompileError` before sm_90.
        """
        has_arrived = self._barrier("wait")
        expect(has_arrived, DeadlockError, "`ox.cluster.wait()` needs an `arrive()` before it")

    def remote(self, array: Any, block_rank: Integer) -> Any:
        """Distributed shared memory: a shared array, or a view of one, in the block of that rank.

        That block must have started and not exited, as a `sync` before the first access and after
        the last ensures. Raises `IndexError` if there is no such block, `CompileError` for any
        other array, and `CompileError` before sm_90 unless the cluster is one block.
        """
        if memory_space(array) != "shared":
            raise CompileError(
                f"only this block's shared arrays have counterparts, not {memory_space(array)} ones"
            )
        rank = operator.index(block_rank)
        exists = (rank >= 0) & (rank < self.blocks)
        # A faulted thread keeps running, and a nonexistent rank would kill the CUDA context.
        safe_rank = rank if exists else 0
        expect(exists, IndexError, f"a cluster of {self.blocks} has no block of rank {rank}")
        if self.blocks == 1:
            return array
        target.require("cluster")
        require("every_thread")
        return map_to_cluster(array, safe_rank, self.block_rank)

    def _barrier(self, part: str) -> Any:
        if self.blocks > 1 or part != "both":
            target.require("cluster")
        require("every_thread")
        if target.is_gpu:
            return cluster_barrier(part)
        return ClusterBarrier(self.block_rank, self.size).perform(part)

    def _in_block(self, memory: Any, rank: int) -> Any:
        """For a model: another block's counterpart of shared memory or of model state."""
        return in_other_block(memory, rank - self.block_rank)


def _shape() -> tuple[int, int, int]:
    shape: tuple[int, int, int] = declared_cluster()
    return shape


cluster = Cluster()
"""This thread's cluster of blocks."""

_PHASE, _ARRIVED, _IS_SPLIT, _WAS_SPLIT = range(4)
"""The barrier's state, which the first block holds: the completed phases, the arrivals in this
phase, whether one of those was split from its wait, and whether one was in the last phase."""

_ARRIVAL, _WAIT = range(2)
"""Instruction ids for `arrive_as_warp`, which differ from those of every named barrier."""


@dataclass(frozen=True)
class ClusterBarrier:
    """The CPU's model of the split cluster barrier, as one thread sees it."""

    block_rank: int
    threads: int

    def perform(self, part: str) -> bool:
        """What `gpu.cluster_barrier` does."""
        # For each thread: 0, or one more than the phase that it has arrived in and not waited for.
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

    def _count(self, lanes: int, is_split: bool) -> Any:
        state = self._state()
        phase = state[_PHASE]
        hooks.warp_arrived(hooks.CLUSTER_BARRIER)
        state[_ARRIVED] += lanes
        if is_split:
            state[_IS_SPLIT] = 1
        if state[_ARRIVED] == self.threads:
            state[_PHASE], state[_ARRIVED] = phase + 1, 0
            state[_WAS_SPLIT], state[_IS_SPLIT] = state[_IS_SPLIT], 0
            hooks.completed_barrier(hooks.CLUSTER_BARRIER)
        return phase

    def _finish_sync(self, phase: Any) -> None:
        wait_while(self._state(), phase)
        if self._state()[_WAS_SPLIT]:
            hooks.left_barrier(hooks.CLUSTER_BARRIER)
        else:
            # All threads are still at the barrier, so the checker can share their fences too.
            hooks.synced_with_cluster()
