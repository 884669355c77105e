"""The cluster: a few blocks that run at once, and can signal and copy into one another."""

import math
from collections.abc import Iterator
from typing import Any, cast

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.primitives import (
    asm,
    declared_cluster,
    in_other_block,
    model_state,
    require,
)
from oxide.lang.dtypes import u32
from oxide.lang.groups import ranks
from oxide.lang.groups.counted import arrive_and_wait
from oxide.lang.hardware import target
from oxide.lang.position import block_idx, grid_dim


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
        """Which cluster of the grid this is. With `stride`, it opens a `Disjoint`."""
        x, y, z = _shape()
        rows = block_idx.y // y + grid_dim.y // y * (block_idx.z // z)
        return cast(int, ranks.group_index("cluster", block_idx.x // x + grid_dim.x // x * rows))

    def stride(self, n: int) -> Iterator[int]:
        """This thread's share of `range(n)`."""
        return ranks.group_share("cluster", self.rank, n, self.size)

    def sync(self) -> None:
        """Wait for every thread of the cluster, and see their writes. None may have returned."""
        target.require("cluster")
        require("every_thread")
        if target.is_gpu:
            asm("barrier.cluster.arrive;\n\tbarrier.cluster.wait;")
        else:
            arrive_and_wait(self._in_block(model_state("cluster barrier", (2,), u32), 0), self.size)
            hooks.synced_with_cluster()

    def _in_block(self, memory: Any, rank: int) -> Any:
        """For a model: another block's counterpart of shared memory or of model state."""
        return in_other_block(memory, rank - self.block_rank)


def _shape() -> tuple[int, int, int]:
    shape: tuple[int, int, int] = declared_cluster()
    return shape


cluster = Cluster()
