"""The loader of the sm90 kernel."""

import oxide.lang as ox
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.layouts import Order
from oxide.kernels.gemm.loaders import ProducerLoader, SwizzledStages
from oxide.kernels.gemm.schedulers import WorkTile, broadcast_batch


class TmaLoader(SwizzledStages, ProducerLoader):
    """One thread loads both operands by TMA. A cluster's CTAs each multicast a slice of B."""

    threads = 1

    def __init__(self, orders: tuple[Order, Order], operands: Operands, stages: int) -> None:
        super().__init__(orders, operands, stages)
        self.stage_bytes = self.a_stages[0].nbytes + self.b_stages[0].nbytes
        if ox.block.rank == ox.warp.size:
            ox.tma.prefetch_descriptor(self.a, self.a_stages[0])
            ox.tma.prefetch_descriptor(self.b, self.b_slice(0))

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.shape[-1] == b.shape[-2] > 0
        assert c.shape[-2:] == (a.shape[-2], b.shape[-1])

    def b_slice(self, stage: int) -> ox.Tile:
        """The lines of a stage of B that this CTA loads for its whole cluster."""
        tile, ctas = self.b_stages[stage], self.config.multicast
        lines = tile if tile.order == "C" else tile.T
        mine = lines.band(ox.cluster.block_rank % ctas, lines.shape[0] // ctas)
        return mine if tile.order == "C" else mine.T

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        a_batch, b_batch = broadcast_batch(self.a, work.batch), broadcast_batch(self.b, work.batch)
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            with pipeline.produce(self.stage_bytes) as (stage, barrier):
                k, b_slice = k_tile * self.tile_k, self.b_slice(stage)
                slice_k, slice_n = (
                    ox.cluster.block_rank * part % whole
                    for part, whole in zip(b_slice.shape, self.b_stages[0].shape, strict=True)
                )
                origin = *b_batch, k + slice_k, work.n + slice_n
                ox.tma.load(self.a_stages[stage], self.a, (*a_batch, work.m, k), barrier)
                ox.tma.load(b_slice, self.b, origin, barrier, multicast=self.config.multicast > 1)
