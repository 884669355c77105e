"""The multistage GEMM: `mma.sync`, fed by `cp.async` from sm_80 on and through registers before."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig, Operands
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext
from oxide.kernels.gemm.loaders import CooperativeLoader, LoaderFactory, next_stage
from oxide.kernels.gemm.schedulers import MmaAccumulator, SchedulerFactory

STAGES = 3
"""With 128 x 128 tiles, three stages fit the 99 KiB of the smallest chips."""


@dataclass(frozen=True)
class MmaConfig(GemmConfig):
    """A tile whose length along K is chosen too."""

    tile_k_bytes: int = LINE_BYTES

    @property
    def k_bytes(self) -> int:
        return self.tile_k_bytes


class Mma:
    """The mainloop. One CTA barrier for each K tile shows both that its copies have landed, and
    that the stage of the one before it is free."""

    acc: MmaAccumulator
    origin: tuple[int, int]
    """Where `acc` starts within the CTA's tile."""
    consumer = 0

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        raise NotImplementedError

    def run(self, loader: CooperativeLoader[ox.Tiles], k_tiles: int, stages: int) -> None:
        """Multiply `k_tiles` K tiles, of which the loader has started `stages - 1`."""
        for k in range(k_tiles):
            loader.finish(k)
            load_ahead = functools.partial(loader.start, k + stages - 1)
            self.multiply(loader.a_stages[k % stages], loader.b_stages[k % stages], load_ahead)

    def multiply(self, a: ox.Tile, b: ox.Tile, overlap: Callable[[], None]) -> None:
        """Synchronise the CTA, and add a K tile's product. Call `overlap` once that has started."""
        raise NotImplementedError


class WarpMma(Mma):
    """Multiplies with `mma.sync`. The warps' tiles are as square as they can be."""

    acc: ox.WarpAccumulator

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        rows, cols = warp_tile(config, ox.block.size // ox.warp.size)
        self.acc = ox.WarpAccumulator((rows, cols), dtype)
        warp_m, warp_n = divmod(ox.warp.index_in_block(), config.n // cols)
        self.origin = warp_m * rows, warp_n * cols

    def multiply(self, a: ox.Tile, b: ox.Tile, overlap: Callable[[], None]) -> None:
        ox.block.sync()
        mma_k_tile(self.acc, a, b, self.origin, overlap)


class PipelinedWarpMma(WarpMma):
    """Double-buffers the fragments in registers: during each step along K it reads the next.

    The barrier comes before a K tile's last step, whose MMAs hide the next K tile's first reads.
    The stage is free from then on, so half of its next loads start there, and half a step later.
    """

    def run(self, loader: CooperativeLoader[ox.Tiles], k_tiles: int, stages: int) -> None:
        steps = loader.a_stages[0].shape[1] // _step_length(loader.a_stages[0])

        def read(stage: ox.u32, step: int) -> tuple[ox.Fragment, ox.Fragment]:
            at = min(int(stage), stages - 1)
            return _read(self.acc, loader.a_stages[at], loader.b_stages[at], self.origin, step)

        loader.finish(0)
        ox.block.sync()
        stage = ox.u32(0)
        fragments = read(stage, 0)
        loader.start_half(stages - 1, 0)
        for k in range(k_tiles):
            for step in ox.unroll(range(steps)):
                if step == steps - 1:
                    loader.finish(k + 1)
                    ox.block.sync()
                    stage = next_stage(stage, stages)
                (a, b), fragments = fragments, read(stage, (step + 1) % steps)
                if step == 0:
                    loader.start_half(k + stages - 1, 1)
                if step == steps - 1:
                    loader.start_half(k + stages, 0)
                self.acc.multiply(a, b, tf32=a.dtype == ox.f32)


class WarpgroupMma(Mma):
    """Multiplies with wgmma, on Hopper, for a loader that cannot use TMA."""

    acc: ox.Accumulator

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        self.acc, self.consumer = ox.Accumulator(config.n, dtype), ox.warpgroup.index_in_block()
        self.origin = self.consumer * self.acc.rows, 0

    def multiply(self, a: ox.Tile, b: ox.Tile, overlap: Callable[[], None]) -> None:
        ox.fence_async()
        ox.block.sync()
        self.acc.multiply(a.band(self.consumer, self.acc.rows), b)
        overlap()
        self.acc.wait()


def gemm_sm80(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    config: ox.Const[GemmConfig],
    mma_type: type[Mma],
    make_loader: LoaderFactory[CooperativeLoader[ox.Tiles]],
    make_scheduler: SchedulerFactory,
    epilogue_type: type[Epilogue],
    epilogue_args: tuple[object, ...] = (),
    stages: ox.Const[int] = STAGES,
) -> None:
    """Every warp loads, multiplies its own part of the CTA's tile, and stores that.

    The loads run `stages - 1` K tiles ahead of the MMAs.
    """
    operands = Operands(a, b, c, config)
    loader = make_loader(operands, stages)
    scheduler = make_scheduler(operands, loader.k_tiles)
    for work in scheduler.tiles():
        loader.seek(work)
        mma = mma_type(config, accumulator_dtype(loader.a_stages[0].dtype))
        for k in range(stages - 1):  # Unrolled, this makes the largest tile spill.
            loader.start(k)
        mma.run(loader, work.k_tiles, stages)
        if ox.target.has("async_copy"):
            ox.cp_async.commit()
            ox.cp_async.wait()
        context = EpilogueContext(c, scheduler.matrix, config, mma.consumer, False, loader.a_stages)
        epilogue = epilogue_type(context, mma.acc, *epilogue_args)
        epilogue.store(work.batch, work.m + mma.origin[0], work.n + mma.origin[1])
        epilogue.close()


@functools.cache
def kernel_for(warps: int, min_ctas: int = 1) -> ox.Kernel:
    threads = warps * ox.warp.size
    return hand_tuned(block=threads, min_blocks=min_ctas)(gemm_sm80)


def mma_k_tile(
    acc: ox.WarpAccumulator,
    a: ox.Tile,
    b: ox.Tile,
    origin: tuple[int, int],
    overlap: Callable[[], None] | None = None,
) -> None:
    """Add the part of `a @ b` that starts at `origin`. Call `overlap` after the first MMAs."""
    for step in ox.unroll(range(a.shape[1] // _step_length(a))):
        acc.multiply(*_read(acc, a, b, origin, step), tf32=a.dtype == ox.f32)
        if step == 0 and overlap is not None:
            overlap()


def warp_tile(config: GemmConfig, warps: int) -> tuple[int, int]:
    """The CTA's tile, halved along its longer side until there is a part for each warp."""
    rows, cols = config.m, config.n
    for _ in ox.unroll(range(warps.bit_length() - 1)):
        rows, cols = (rows // 2, cols) if rows >= cols else (rows, cols // 2)
    return rows, cols


def _step_length(a: ox.Tile) -> int:
    """The K of one `mma.sync`."""
    return int(max(32 // a.dtype.itemsize, 8))


def _read(
    acc: ox.WarpAccumulator, a: ox.Tile, b: ox.Tile, origin: tuple[int, int], step: int
) -> tuple[ox.Fragment, ox.Fragment]:
    """A warp's fragments for one step along a K tile."""
    (m, n), (rows, cols), length = origin, acc.shape, _step_length(a)
    left, right = (_PermutedK(a, 1), _PermutedK(b, 0)) if a.dtype == ox.f64 else (a, b)
    return (
        ox.Fragment.left(left, (m, step * length), (rows, length)),
        ox.Fragment.right(right, (step * length, n), (length, cols)),
    )


@dataclass(frozen=True)
class _PermutedK:
    """An f64 tile in which each 16 K indices are permuted, in the same way for both operands.

    `ldmatrix` cannot load f64, and in their natural order a warp's loads would have bank conflicts.
    """

    tile: ox.Tile
    k_axis: int
    dtype = ox.f64

    def __getitem__(self, key: tuple[int, int]) -> Any:
        k = key[self.k_axis]
        k = (k & 1) * 3 ^ (k >> 1 & 1) * 12 ^ (k >> 2 & 1) ^ (k >> 3 & 1) * 4 ^ k >> 4 << 4
        return self.tile[(key[0], k) if self.k_axis else (k, key[1])]
