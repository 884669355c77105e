"""The multistage GEMM: `cp.async` and `mma.sync`, for sm_80 and later."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext
from oxide.kernels.gemm.loaders import CooperativeLoader, LoaderFactory
from oxide.kernels.gemm.schedulers import SchedulerFactory

STAGES = 3
"""With 128 x 128 tiles, three stages fit the 99 KiB of the smallest chips."""


class WarpMma:
    """Multiplies with `mma.sync`. The CTA's warps divide the tile into two columns."""

    consumer = 0

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        shape = config.m // (ox.block.size // ox.warp.size // 2), config.n // 2
        self.acc = ox.WarpAccumulator(shape, dtype)
        warp_m, warp_n = divmod(ox.warp.index_in_block(), 2)
        self.origin = warp_m * shape[0], warp_n * shape[1]
        """Where `acc` starts within the CTA's tile."""

    def multiply(self, a: ox.Tile, b: ox.Tile, overlap: Callable[[], None]) -> None:
        """Synchronise the CTA, and add a K tile's product. Call `overlap` once that has started."""
        ox.block.sync()
        mma_k_tile(self.acc, a, b, self.origin, overlap)


class WarpgroupMma:
    """Multiplies with wgmma, on Hopper, for a loader that cannot use TMA."""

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
    mma_type: type[WarpMma | WarpgroupMma],
    make_loader: LoaderFactory[CooperativeLoader[ox.Tiles]],
    make_scheduler: SchedulerFactory,
    epilogue_type: type[Epilogue],
    epilogue_args: tuple[object, ...] = (),
) -> None:
    """Every warp loads, multiplies its own part of the CTA's tile, and stores that.

    The pipeline has `STAGES` stages, and loads run two K tiles ahead. One CTA barrier for each K
    tile shows both that its copies have landed, and that the stage of the one before it is free.
    """
    operands = Operands(a, b, c, config)
    loader = make_loader(operands, STAGES)
    scheduler = make_scheduler(operands, loader.k_tiles)
    for work in scheduler.tiles():
        loader.seek(work)
        mma = mma_type(config, accumulator_dtype(loader.a_stages[0].dtype))
        for k in range(STAGES - 1):  # Unrolled, this makes the largest tile spill.
            loader.start(k)
        for k in range(work.k_tiles):
            loader.finish(k)
            load_ahead = functools.partial(loader.start, k + STAGES - 1)
            mma.multiply(loader.a_stages[k % STAGES], loader.b_stages[k % STAGES], load_ahead)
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
    (m, n), (rows, cols), mma_k = origin, acc.shape, max(32 // a.dtype.itemsize, 8)
    left, right = (_PermutedK(a, 1), _PermutedK(b, 0)) if a.dtype == ox.f64 else (a, b)
    for k in ox.unroll(range(0, a.shape[1], mma_k)):
        acc.multiply(
            ox.Fragment.left(left, (m, k), (rows, mma_k)),
            ox.Fragment.right(right, (k, n), (mma_k, cols)),
            tf32=a.dtype == ox.f32,
        )
        if k == 0 and overlap is not None:
            overlap()


@dataclass(frozen=True)
class _PermutedK:
    """An f64 tile whose 16 K indices are permuted, in the same way for both operands.

    `ldmatrix` cannot load f64, and in their natural order a warp's loads would have bank conflicts.
    """

    tile: ox.Tile
    k_axis: int
    dtype = ox.f64

    def __getitem__(self, key: tuple[int, int]) -> Any:
        k = key[self.k_axis]
        k = (k & 1) * 3 ^ (k >> 1 & 1) * 12 ^ (k >> 2 & 1) ^ (k >> 3 & 1) * 4
        return self.tile[(key[0], k) if self.k_axis else (k, key[1])]
