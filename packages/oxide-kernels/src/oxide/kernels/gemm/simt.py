"""The SIMT GEMM, for any chip and dtype, which uses no tensor cores."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext
from oxide.kernels.gemm.loaders import CooperativeLoader, LoaderFactory
from oxide.kernels.gemm.loaders.strided import SIMT_K, SIMT_VECTOR
from oxide.kernels.gemm.schedulers import SchedulerFactory

STAGES, THREADS = 2, 256
_SPAN = 16 * SIMT_VECTOR
"""The CTA's 16 x 16 threads cover a square of this side, with 4 x 4 elements each."""

Fragments = tuple[tuple[Any, ...], tuple[Any, ...]]
"""A thread's elements of A and of B at one K."""


class ThreadAccumulator:
    """A thread's part of the tile: a 4 x 4 block in each 64 x 64 square."""

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        # A warp has 4 x 8 blocks, so that each of its reads from shared memory takes one cycle.
        warp, lane = divmod(ox.block.rank, ox.warp.size)
        y, x = warp // 2 * 4 + lane // 8, warp % 2 * 8 + lane % 8
        self.rows = [first + y * SIMT_VECTOR for first in range(0, config.m, _SPAN)]
        self.cols = [first + x * SIMT_VECTOR for first in range(0, config.n, _SPAN)]
        """The first row and the first column of each block."""
        self.values = np.zeros((len(self.rows) * SIMT_VECTOR, len(self.cols) * SIMT_VECTOR), dtype)

    def add_outer_product(self, fragments: Fragments) -> None:
        for i, a in ox.unroll(enumerate(fragments[0])):
            for j, b in ox.unroll(enumerate(fragments[1])):
                self.values[i, j] += a * b

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        for i in ox.unroll(range(self.values.shape[0])):
            for j in ox.unroll(range(self.values.shape[1])):
                row = self.rows[i // SIMT_VECTOR] + i % SIMT_VECTOR
                yield row, self.cols[j // SIMT_VECTOR] + j % SIMT_VECTOR, self.values[i, j]


@hand_tuned(block=THREADS, min_blocks=2)
def gemm_simt(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    config: ox.Const[GemmConfig],
    make_loader: LoaderFactory[CooperativeLoader[ox.Mut]],
    make_scheduler: SchedulerFactory,
    epilogue_type: type[Epilogue],
    epilogue_args: tuple[object, ...] = (),
) -> None:
    """Every thread loads, multiplies and stores. Both levels of loads are double-buffered.

    While the CTA multiplies one K tile from shared memory, the next is on its way to registers.
    While a thread multiplies the fragments of one K, it reads those of the next.
    """
    operands = Operands(a, b, c, config)
    loader = make_loader(operands, STAGES)
    scheduler = make_scheduler(operands, loader.k_tiles)

    def read(acc: ThreadAccumulator, k_tile: int, k: int) -> Fragments:
        def vectors(stages: ox.Array, starts: list[int]) -> tuple[Any, ...]:
            line = stages[k_tile % STAGES, k]
            return tuple(x for start in starts for x in ox.load_vector(line, start, SIMT_VECTOR))

        return vectors(loader.a_stages, acc.rows), vectors(loader.b_stages, acc.cols)

    for work in scheduler.tiles():
        loader.seek(work)
        acc = ThreadAccumulator(config, loader.a_stages.dtype)
        loader.start(0)
        loader.finish(0)
        ox.block.sync()
        fragments = read(acc, 0, 0)
        for k_tile in range(work.k_tiles):
            loader.start(k_tile + 1)
            for k in ox.unroll(range(1, SIMT_K)):
                acc.add_outer_product(fragments)
                fragments = read(acc, k_tile, k)
            loader.finish(k_tile + 1)
            ox.block.sync()
            # The last products hide the latency of the next K tile's first reads.
            last, fragments = fragments, read(acc, k_tile + 1, 0)
            acc.add_outer_product(last)
        epilogue = epilogue_type(EpilogueContext(c, scheduler.matrix, config), acc, *epilogue_args)
        epilogue.store(work.batch, work.m, work.n)
        epilogue.close()
