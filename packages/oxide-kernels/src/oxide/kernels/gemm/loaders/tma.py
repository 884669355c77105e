"""The loader of the sm90 kernel."""

import oxide.lang as ox
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.layouts import Order
from oxide.kernels.gemm.loaders import ProducerLoader, SwizzledStages
from oxide.kernels.gemm.schedulers import WorkTile, broadcast_batch


class TmaLoader(SwizzledStages, ProducerLoader):
    """One thread loads both operands by TMA. CTAs that share a tile each multicast a slice."""

    threads = 1

    def __init__(self, orders: tuple[Order, Order], operands: Operands, stages: int) -> None:
        super().__init__(orders, operands, stages)
        self.stage_bytes = self.a_stages[0].nbytes + self.b_stages[0].nbytes
        if ox.block.rank == ox.warp.size:
            ox.tma.prefetch_descriptor(self.a, self.a_slice(0))
            ox.tma.prefetch_descriptor(self.b, self.b_slice(0))

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.shape[-1] == b.shape[-2] > 0
        assert c.shape[-2:] == (a.shape[-2], b.shape[-1])

    def a_slice(self, stage: int) -> ox.Tile:
        """The lines of a stage of A that this CTA loads for its row of the cluster."""
        config = self.config
        return _slice(self.a_stages[stage], config.cluster_position()[1], config.multicast_a)

    def b_slice(self, stage: int) -> ox.Tile:
        """The lines of a stage of B that this CTA loads for its column of the cluster."""
        config = self.config
        return _slice(self.b_stages[stage], config.cluster_position()[0], config.multicast)

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        a_batch, b_batch = broadcast_batch(self.a, work.batch), broadcast_batch(self.b, work.batch)
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            with pipeline.produce(self.stage_bytes) as (stage, barrier):
                k = k_tile * self.tile_k
                self.load_a(stage, (*a_batch, work.m, k), barrier)
                self.load_b(stage, (*b_batch, k, work.n), barrier)

    def load_a(self, stage: int, origin: tuple[int, ...], barrier: ox.MBarrier) -> None:
        """This CTA's share of the loads that fill a stage with the tile of A at `origin`."""
        config, mine = self.config, self.a_slice(stage)
        origin = _moved(origin, config.cluster_position()[1], mine, self.a_stages[0])
        ox.tma.load(
            mine, self.a, origin, barrier, multicast=config.multicast_to(config.sharing_a())
        )

    def load_b(self, stage: int, origin: tuple[int, ...], barrier: ox.MBarrier) -> None:
        config, mine = self.config, self.b_slice(stage)
        origin = _moved(origin, config.cluster_position()[0], mine, self.b_stages[0])
        ox.tma.load(
            mine, self.b, origin, barrier, multicast=config.multicast_to(config.sharing_b())
        )


def _slice(tile: ox.Tile, number: int, slices: int) -> ox.Tile:
    lines = tile if tile.order == "C" else tile.T
    mine = lines.band(number, lines.shape[0] // slices)
    return mine if tile.order == "C" else mine.T


def _moved(origin: tuple[int, ...], number: int, part: ox.Tile, tile: ox.Tile) -> tuple[int, ...]:
    """The origin of slice `number` of a `tile` that has `origin`."""
    down, right = (number * n % whole for n, whole in zip(part.shape, tile.shape, strict=True))
    return *origin[:-2], origin[-2] + down, origin[-1] + right
