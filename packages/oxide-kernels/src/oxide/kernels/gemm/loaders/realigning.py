"""The sm90 kernel's loader for operands whose lines are not 16-byte aligned."""

import oxide.lang as ox
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.layouts import Order
from oxide.kernels.gemm.loaders.tma import ClippedTmaLoader
from oxide.kernels.gemm.schedulers import WorkTile, matrix_at


class RealigningLoader(ClippedTmaLoader):
    """The producer warpgroup copies by `cp.async` the operands that the config `realigns`, and the
    consumers shift their lines into place. TMA loads any other."""

    threads = 128

    def __init__(self, orders: tuple[Order, Order], operands: Operands, stages: int) -> None:
        super().__init__(orders, operands, stages)
        realigns, sharing = self.config.realigns, (self.config.multicast_a, self.config.multicast)
        for name, ctas in ox.unroll(zip("ab", sharing, strict=True)):
            assert ctas == 1 or name not in realigns, "only TMA can multicast"
        self.skewed_a = ox.SkewedTiles(self.a_stages) if "a" in realigns else None
        self.skewed_b = ox.SkewedTiles(self.b_stages) if "b" in realigns else None
        self.extra_arrivals = 2 - len(realigns)
        self.realigned = ox.NamedBarrier(self.config.consumers * ox.warpgroup.size)

    def prefetch_descriptors(self) -> None:
        if len(self.config.realigns) == 1:
            (self.tma_b if self.config.realigns == "a" else self.tma_a).prefetch_descriptor()

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        a, b = matrix_at(self.a, work.batch), matrix_at(self.b, work.batch)
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            with pipeline.produce() as (stage, barrier):
                k = k_tile * self.tile_k
                if self.skewed_a is not None:
                    self.skewed_a.load(stage, a, (work.m, k))
                if self.skewed_b is not None:
                    self.skewed_b.load(stage, b, (k, work.n))
                if len(self.config.realigns) == 1 and ox.block.rank == 0:
                    operand, first = (
                        (self.tma_b, work.n)
                        if self.config.realigns == "a"
                        else (self.tma_a, work.m)
                    )
                    barrier.arrive(operand.nbytes(first))
                    operand.load(stage, work.batch, first, k, barrier)

    def prepare(self, stage: int) -> None:
        if self.a.itemsize == 8:  # These arrive in place.
            return
        threads, done = self.config.consumers * ox.warpgroup.size, 0
        for skewed in ox.unroll((self.skewed_a, self.skewed_b)):
            if skewed is not None:
                # B begins with the threads that A left idle.
                first = (ox.block.rank - done) % threads
                for turn in ox.unroll(range(0, skewed.lines, threads)):
                    if first + turn < skewed.lines:
                        skewed.realign(stage, first + turn)
                done += skewed.lines
        ox.fence_async()
        self.realigned.sync()
