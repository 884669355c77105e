"""The slices of two operands on their way to Hopper's tensor cores, and the loops that sum them."""

from collections.abc import Callable
from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.tilings import Tiling
from oxide.kernels.matmul.warps import multiply_slices


class Ring:
    """The buffers for slices of `a` and `b`, each in its matrix's own order."""

    def __init__(self, a: ox.Array, b: ox.Array, tiling: Tiling, orders: Any, stages: int) -> None:
        self.tiling, self.depth = tiling, tiling.depth_bytes // a.itemsize
        self.a = ox.Tiles(stages, (tiling.rows, self.depth), a.dtype, orders[0])
        self.b = ox.Tiles(stages, (self.depth, tiling.cols), b.dtype, orders[1])
        if ox.block.rank == ox.warp.size:
            ox.tma.prefetch_descriptor(a, self.a[0])
            ox.tma.prefetch_descriptor(b, self.share_of_b(0))
        self.is_shared = tiling.stacked > 1
        group = ox.warp if a.dtype == ox.f64 else ox.warpgroup
        consumers = tiling.consumers * (ox.warpgroup.size // group.size)
        self.pipeline = ox.Pipeline(stages, consumers, group, multicast=self.is_shared)
        self.steps = max(divide_up(a.shape[-1], self.depth * tiling.split), 1)
        self.first_step = ox.cluster.block_rank % tiling.split * self.steps

    def share_of_b(self, stage: int) -> ox.Tile:
        """The lines that this block fetches for its stack."""
        tile, stacked = self.b[stage], self.tiling.stacked
        lines = tile if tile.order == "C" else tile.T
        share = lines.band(ox.cluster.block_rank % stacked, lines.shape[0] // stacked)
        return share if tile.order == "C" else share.T


def multiply(
    total: ox.Accumulator,
    ring: Ring,
    consumer: int,
    steps: int,
    results: Any,
    after_step: Callable[[int], None] | None = None,
) -> None:
    for step in range(steps):
        # This step keeps the tensor cores busy while the one before is handed back.
        with ring.pipeline.consume(keep=True, sync=False) as stage:
            rows_of_a = ring.a[stage].band(consumer, total.rows)
            total.multiply(rows_of_a, ring.b[stage], step > 0, tf32=rows_of_a.dtype == ox.f32)
            total.wait(pending=1)
        results.send_piece()
        if after_step is not None:
            after_step(step)
    total.wait()
    ring.pipeline.release(sync=False)


def multiply_fp8(total: ox.Accumulator, ring: Ring, consumer: int, steps: int) -> None:
    """The tensor cores add fp8's products with too few bits, so each step has a sum of its own.

    One such sum is added to the total while the next is being made.
    """
    even, odd = ox.Accumulator(total.cols), ox.Accumulator(total.cols)

    def start(partial: ox.Accumulator, earlier: ox.Accumulator | None) -> None:
        with ring.pipeline.consume(keep=True, sync=False) as stage:
            partial.multiply(ring.a[stage].band(consumer, total.rows), ring.b[stage], False)
            if earlier is not None:
                earlier.wait(pending=1)
        if earlier is not None:
            total.add(earlier)

    def finish(partial: ox.Accumulator) -> None:
        partial.wait()
        ring.pipeline.release(sync=False)
        total.add(partial)

    total.update(lambda value, row, col: 0)
    start(even, None)
    for _ in range((steps - 1) // 2):
        start(odd, even)
        start(even, odd)
    finish(even)
    if steps % 2 == 0:
        start(even, None)
        finish(even)


def multiply_f64(total: ox.WarpAccumulator, ring: Ring, corner: tuple[int, int]) -> None:
    """wgmma has no f64, so each warp loads fragments for its own part of the tile."""
    for _ in range(ring.steps):
        with ring.pipeline.consume() as stage:
            multiply_slices(total, ring.a[stage], ring.b[stage], corner)
