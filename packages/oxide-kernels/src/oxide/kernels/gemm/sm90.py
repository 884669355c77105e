"""The persistent, warp-specialised GEMM for Hopper."""

import functools

import oxide.lang as ox
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext
from oxide.kernels.gemm.loaders import LoaderFactory, ProducerLoader
from oxide.kernels.gemm.pipeline import MAX_REGISTERS, REGISTERS, warp_specialize
from oxide.kernels.gemm.schedulers import Batch, SchedulerFactory
from oxide.kernels.gemm.sm90_mainloops import Mainloop, mainloop_for

_PREFETCH_LEAD = 8
"""A CTA prefetches between once and twice this many K tiles before its epilogue. CTAs differ, to
spread the traffic."""
_MAX_REALIGNED_N = 128
"""Beside a wider accumulator, realigning takes the registers that an epilogue would keep."""


def gemm_sm90(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    config: ox.Const[GemmConfig],
    make_loader: LoaderFactory[ProducerLoader],
    make_scheduler: SchedulerFactory,
    epilogue_type: type[Epilogue],
    epilogue_args: tuple[object, ...] = (),
    special_mainloop: type[Mainloop] | None = None,
) -> None:
    """Warp roles:

    - Warpgroup 0 is the producer. It runs the loader for each work tile, usually in one thread.
    - Each other warpgroup is a consumer, with the accumulators for 64 rows of the tile. It runs the
      mainloop, the scheduler's split-K fixup and the epilogue.
    - If the mainloop `transforms`, a last warpgroup prepares each stage for the consumers.

    One pipeline joins them, whose stages each hold a K tile of A and of B. It runs on across work
    tiles, so the next tile's operands arrive during an epilogue. With cluster multicast, a stage is
    free once the consumers of every CTA in the cluster have released it.

    A `special_mainloop` is for a loader whose stages are more than a plain A and B.
    """
    special = Mainloop if special_mainloop is None else special_mainloop
    stages = config.stages(epilogue_type.shared_bytes(config) + special.shared_bytes(config))
    operands = Operands(a, b, c, config)
    loader = make_loader(operands, stages)
    dtype = loader.a_stages[0].dtype
    mainloop_type = mainloop_for(dtype) if special_mainloop is None else special_mainloop
    group = ox.warp if dtype == ox.f64 or special.transforms else ox.warpgroup
    pipeline = ox.Pipeline(
        stages,
        (config.consumers + special.transforms) * (ox.warpgroup.size // group.size),
        group,
        producers=loader.threads + loader.extra_arrivals,
        multicast=config.multicast_to(config.sharing_a() + config.sharing_b()[1:]),
    )
    scheduler = make_scheduler(operands, max(loader.k_tiles, 1))
    has_spare_registers = mainloop_type.has_spare_registers and config.consumers <= 2
    has_spare_registers &= not config.realigns or config.n <= _MAX_REALIGNED_N

    def produce() -> None:
        for work in scheduler.tiles():
            loader.load(work, pipeline)
        if config.multicast * config.multicast_a > 1:
            pipeline.drain()  # No CTA may exit while another can still signal it.

    def transform() -> None:
        for work in scheduler.tiles():
            special.transform(loader, work, pipeline)

    def consume(consumer: int) -> None:
        mainloop = mainloop_type(loader, pipeline, config, consumer)
        context = EpilogueContext(c, scheduler.matrix, config, consumer, has_spare_registers)
        memory = loader.a_stages, loader.b_stages
        stored, first_col = scheduler.stored_part(mainloop.acc, mainloop.origin, memory)
        epilogue = epilogue_type(context, stored, *epilogue_args)

        def overlap(batch: Batch, m: int, n: int, k: int) -> None:
            epilogue.overlap()
            lead = _PREFETCH_LEAD
            if k == max(scheduler.k_tiles - lead - ox.block_idx.x % lead, 0):
                epilogue.prefetch(batch, m, n + first_col)

        for work in scheduler.consumer_tiles():
            m, n = work.m + mainloop.origin[0], work.n + mainloop.origin[1]
            if scheduler.is_idle(work, m):
                for _ in range(work.k_tiles):
                    with pipeline.consume():
                        pass
                continue
            mainloop.run(work.k_tiles, functools.partial(overlap, work.batch, m, n))
            if scheduler.fixup(mainloop.acc, work, consumer):
                epilogue.store(work.batch, m, n + first_col)
        epilogue.close()

    fits = config.realigns or (has_spare_registers and config.n <= epilogue_type.max_n)
    registers = None if config.ctas_per_sm > 1 else REGISTERS if fits else MAX_REGISTERS
    transformer = transform if special.transforms else None
    warp_specialize(produce, consume, registers, loader.threads, transformer)


@functools.cache
def kernel_for(config: GemmConfig, transforms: bool = False) -> ox.Kernel:
    return hand_tuned(
        block=(1 + config.consumers + transforms) * ox.warpgroup.size,
        cluster=config.cluster_size,
        min_blocks=config.ctas_per_sm,
    )(gemm_sm90)
