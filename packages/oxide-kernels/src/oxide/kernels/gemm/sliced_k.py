"""Split-K for the kernels with one tile for each CTA, whose loader starts at `work.k_first`."""

from collections.abc import Iterator

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.schedulers import SchedulerFactory, SwizzledScheduler, WorkTile, count_tiles


class SlicedKScheduler(SwizzledScheduler):
    """The first axis of C is the slice of K, and A and B are broadcast along it."""

    def tiles(self) -> Iterator[WorkTile]:
        batch, m, n = self.locate(ox.block_idx.x, self.c, self.config)
        k_tiles = ceil_div(self.k_tiles, max(len(self.c), 1))
        yield WorkTile(batch, m, n, batch[0] * k_tiles, k_tiles)


def sliced_k(plan: Plan, c: rt.ArrayView, config: GemmConfig) -> tuple[SchedulerFactory, int]:
    """Its `Schedule`."""
    return SlicedKScheduler, count_tiles(c, config.cluster_tile)
