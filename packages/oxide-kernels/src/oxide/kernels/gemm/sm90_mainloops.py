"""The mainloops of the sm90 kernel: what a consumer warpgroup does with each stage."""

from collections.abc import Callable
from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import FP8, DType, accumulator_dtype
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.loaders import ProducerLoader
from oxide.kernels.gemm.schedulers import WorkTile
from oxide.kernels.gemm.sm80 import mma_k_tile


class Mainloop:
    """A consumer's wgmma loop over K, for f16, bf16, tf32 and 8-bit integers."""

    has_spare_registers = True
    transforms = False
    """Whether the kernel has another warpgroup, which runs `transform`."""

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        """What it and its loader allocate beside the stages."""
        return 0

    @staticmethod
    def transform(loader: Any, work: WorkTile, pipeline: ox.Pipeline) -> None:
        """Consume the stages of `work`, warp by warp, and prepare them for the consumers."""

    def __init__(
        self, loader: ProducerLoader, pipeline: ox.Pipeline, config: GemmConfig, consumer: int
    ) -> None:
        self.a, self.b = loader.a_stages, loader.b_stages
        self.pipeline, self.consumer, self.prepare = pipeline, consumer, loader.prepare
        self.acc = ox.Accumulator(config.n, accumulator_dtype(self.a[0].dtype))
        self.origin = consumer * self.acc.rows, 0
        """Where `acc` starts within the CTA's tile."""

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        """Replace `acc` with the product of the next `k_tiles` stages. It may call `overlap(k)`."""
        for k in range(k_tiles):
            # One wgmma stays in flight while the stage of the one before it is released.
            with self.pipeline.consume(keep=True, sync=False) as stage:
                self.prepare(stage)
                a = self.a[stage].band(self.consumer, self.acc.rows)
                self.acc.multiply(a, self.b[stage], k > 0, tf32=a.dtype == ox.f32)
                self.acc.wait(pending=1)
            overlap(k)
        self.acc.wait()
        self.pipeline.release(sync=False)


class Fp8Mainloop(Mainloop):
    """wgmma accumulates fp8 with too few bits, so each K tile's sum is promoted to f32.

    Two more accumulators alternate: one is added to `acc` while wgmma fills the other.
    """

    has_spare_registers = False

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        acc, pipeline = self.acc, self.pipeline
        even, odd = ox.Accumulator(acc.cols), ox.Accumulator(acc.cols)

        def start(partial: ox.Accumulator, previous: ox.Accumulator | None) -> None:
            with pipeline.consume(keep=True, sync=False) as stage:
                self.prepare(stage)
                partial.multiply(self.a[stage].band(self.consumer, acc.rows), self.b[stage], False)
                if previous is not None:
                    previous.wait(pending=1)
            if previous is not None:
                acc.add(previous)

        def finish(partial: ox.Accumulator) -> None:
            partial.wait()
            pipeline.release(sync=False)
            acc.add(partial)

        acc.update(lambda value, row, col: 0)
        start(even, None)
        for _ in range((k_tiles - 1) // 2):
            start(odd, even)
            start(even, odd)
        finish(even)
        if k_tiles % 2 == 0:
            start(even, None)
            finish(even)


class F64Mainloop:
    """wgmma has no f64, so each warp runs `mma.sync` on a quarter of its consumer's rows."""

    has_spare_registers = False

    def __init__(
        self, loader: ProducerLoader, pipeline: ox.Pipeline, config: GemmConfig, consumer: int
    ) -> None:
        self.a, self.b, self.pipeline = loader.a_stages, loader.b_stages, pipeline
        self.prepare = loader.prepare
        self.acc = ox.WarpAccumulator((ox.Accumulator.rows // 2, config.n // 2), ox.f64)
        warp_m, warp_n = divmod(ox.warpgroup.rank // ox.warp.size, 2)
        self.origin = (2 * consumer + warp_m) * self.acc.shape[0], warp_n * self.acc.shape[1]

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        self.acc.update(lambda value, row, col: 0)
        for _ in range(k_tiles):
            with self.pipeline.consume() as stage:
                self.prepare(stage)
                mma_k_tile(self.acc, self.a[stage], self.b[stage], self.origin)


def mainloop_for(dtype: DType) -> type[Mainloop | F64Mainloop]:
    """For stages that the tensor cores can read as they are."""
    return F64Mainloop if dtype == ox.f64 else Fp8Mainloop if dtype in FP8 else Mainloop
