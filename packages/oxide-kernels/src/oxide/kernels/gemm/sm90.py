"""The persistent, warp-specialised GEMM for Hopper, and its mainloops."""

import functools
from collections.abc import Callable

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import FP8, accumulator_dtype
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext
from oxide.kernels.gemm.loaders import LoaderFactory, ProducerLoader
from oxide.kernels.gemm.pipeline import MAX_REGISTERS, REGISTERS, warp_specialize
from oxide.kernels.gemm.schedulers import SchedulerFactory
from oxide.kernels.gemm.sm80 import mma_k_tile

_PREFETCH_LEAD = 8
"""A CTA prefetches between once and twice this many K tiles before its epilogue. CTAs differ, to
spread the traffic."""


def gemm_sm90(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    config: ox.Const[GemmConfig],
    make_loader: LoaderFactory[ProducerLoader],
    make_scheduler: SchedulerFactory,
    epilogue_type: type[Epilogue],
    epilogue_args: tuple[object, ...] = (),
    residuals: tuple[ox.Array, ...] = (),
) -> None:
    """Warp roles:

    - Warpgroup 0 is the producer. It runs the loader for each work tile, usually in one thread.
    - Each other warpgroup is a consumer, with the accumulators for 64 rows of the tile. It runs the
      mainloop, the scheduler's split-K fixup and the epilogue.

    One pipeline joins them, whose stages each hold a K tile of A and of B. It runs on across work
    tiles, so the next tile's operands arrive during an epilogue. With cluster multicast, a stage is
    free once the consumers of every CTA in the cluster have released it.

    `residuals` are M x N matrices that the epilogue is expected to read, and are prefetched to L2.
    """
    stages = config.stages(epilogue_type.shared_bytes(config))
    operands = Operands(a, b, c, config)
    loader = make_loader(operands, stages)
    dtype = loader.a_stages[0].dtype
    mainloop_type = F64Mainloop if dtype == ox.f64 else Fp8Mainloop if dtype in FP8 else Mainloop
    group = ox.warp if dtype == ox.f64 else ox.warpgroup
    pipeline = ox.Pipeline(
        stages,
        config.consumers * (ox.warpgroup.size // group.size),
        group,
        producers=loader.threads,
        multicast=config.multicast > 1,
    )
    scheduler = make_scheduler(operands, max(loader.k_tiles, 1))
    has_spare_registers = mainloop_type.has_spare_registers

    def produce() -> None:
        for work in scheduler.tiles():
            loader.load(work, pipeline)

    def consume(consumer: int) -> None:
        mainloop = mainloop_type(loader, pipeline, config, consumer)
        context = EpilogueContext(c, scheduler.matrix, config, consumer, has_spare_registers)
        epilogue = epilogue_type(context, mainloop.acc, *epilogue_args)

        def overlap(m: int, n: int, k: int) -> None:
            epilogue.overlap()
            lead = _PREFETCH_LEAD
            if residuals and k == max(scheduler.k_tiles - lead - ox.block_idx.x % lead, 0):
                _prefetch(residuals, m, n, config.n)

        for work in scheduler.tiles():
            m, n = work.m + mainloop.origin[0], work.n + mainloop.origin[1]
            mainloop.run(work.k_tiles, functools.partial(overlap, m, n))
            if scheduler.fixup(mainloop.acc, work, consumer):
                epilogue.store(work.batch, m, n)
        epilogue.close()

    fits = has_spare_registers and config.n <= epilogue_type.max_n
    warp_specialize(produce, consume, REGISTERS if fits else MAX_REGISTERS, loader.threads)


@functools.cache
def kernel_for(config: GemmConfig) -> ox.Kernel:
    return hand_tuned(
        block=(1 + config.consumers) * ox.warpgroup.size,
        cluster=config.cluster_size,
        min_blocks=config.ctas_per_sm,
    )(gemm_sm90)


def _prefetch(residuals: tuple[ox.Array, ...], m: int, n: int, tile_n: int) -> None:
    """A consumer prefetches its rows of each, since the tensor cores idle while an op waits."""
    threads_per_row = ox.warpgroup.size // ox.Accumulator.rows
    (row, part), length = divmod(ox.warpgroup.rank, threads_per_row), tile_n // threads_per_row
    for residual in ox.unroll(residuals):
        ox.prefetch(residual, (m + row, n + part * length), length)


class Mainloop:
    """A consumer's wgmma loop over K, for f16, bf16, tf32 and 8-bit integers."""

    has_spare_registers = True

    def __init__(
        self, loader: ProducerLoader, pipeline: ox.Pipeline, config: GemmConfig, consumer: int
    ) -> None:
        self.a, self.b = loader.a_stages, loader.b_stages
        self.pipeline, self.consumer = pipeline, consumer
        self.acc = ox.Accumulator(config.n, accumulator_dtype(self.a[0].dtype))
        self.origin = consumer * self.acc.rows, 0
        """Where `acc` starts within the CTA's tile."""

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        """Replace `acc` with the product of the next `k_tiles` stages. It may call `overlap(k)`."""
        for k in range(k_tiles):
            # One wgmma stays in flight while the stage of the one before it is released.
            with self.pipeline.consume(keep=True, sync=False) as stage:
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
        self.acc = ox.WarpAccumulator((ox.Accumulator.rows // 2, config.n // 2), ox.f64)
        warp_m, warp_n = divmod(ox.warpgroup.rank // ox.warp.size, 2)
        self.origin = (2 * consumer + warp_m) * self.acc.shape[0], warp_n * self.acc.shape[1]

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        self.acc.update(lambda value, row, col: 0)
        for _ in range(k_tiles):
            with self.pipeline.consume() as stage:
                mma_k_tile(self.acc, self.a[stage], self.b[stage], self.origin)
