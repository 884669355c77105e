"""The SIMT GEMM, for any chip and dtype, which uses no tensor cores."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import (
    Epilogue,
    EpilogueContext,
    EpilogueOp,
    MatrixOp,
    apply_op,
    op_at,
)
from oxide.kernels.gemm.layouts import oriented
from oxide.kernels.gemm.loaders import CooperativeLoader, LoaderFactory
from oxide.kernels.gemm.loaders.strided import SIMT_K, SIMT_VECTOR
from oxide.kernels.gemm.schedulers import Batch, SchedulerFactory

STAGES, THREADS = 2, 256
_ACROSS, _WARP_ACROSS = 16, 8
"""The threads along N in a CTA, unless the tile is too narrow for that, and in a warp."""

Fragments = tuple[tuple[Any, ...], tuple[Any, ...]]
"""A thread's elements of A and of B at one K."""


def multiply_add(total: Any, a: Any, b: Any) -> Any:
    """`total + a * b`, for numbers of one type. Complex ones take four FMAs and no more."""
    if not isinstance(total, np.complexfloating):
        return total + a * b
    real = total.real + a.real * b.real - a.imag * b.imag
    return type(total)(complex(real, total.imag + a.real * b.imag + a.imag * b.real))


class ThreadAccumulator:
    """A thread's part of the tile: a 4 x 4 block in each part that the CTA's threads cover."""

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        # A warp has 4 x 8 blocks. A 16-byte read from shared memory takes half the cycles if each
        # lane shares its address with the next or the next but one, so lanes are in Z order.
        across = min(config.n // SIMT_VECTOR, max(THREADS * SIMT_VECTOR // config.m, _ACROSS))
        self.warp_shape = ox.warp.size // _WARP_ACROSS * SIMT_VECTOR, _WARP_ACROSS * SIMT_VECTOR
        """The elements that a warp's blocks cover together."""
        warp_y, warp_x = divmod(ox.warp.index_in_block(), across // _WARP_ACROSS)
        lane = ox.warp.rank
        lane_y, lane_x = lane // 16 * 2 + lane % 2, lane // 2 % _WARP_ACROSS
        self.lane_offset = lane_y * SIMT_VECTOR, lane_x * SIMT_VECTOR
        y = warp_y * self.warp_shape[0] + self.lane_offset[0]
        x = warp_x * self.warp_shape[1] + self.lane_offset[1]
        self.rows = [first + y for first in range(0, config.m, THREADS // across * SIMT_VECTOR)]
        self.cols = [first + x for first in range(0, config.n, across * SIMT_VECTOR)]
        """The first row and the first column of each block."""
        self.values = np.zeros((len(self.rows) * SIMT_VECTOR, len(self.cols) * SIMT_VECTOR), dtype)

    def add_outer_product(self, fragments: Fragments) -> None:
        for i, a in ox.unroll(enumerate(fragments[0])):
            for j, b in ox.unroll(enumerate(fragments[1])):
                self.values[i, j] = multiply_add(self.values[i, j], a, b)

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        for i in ox.unroll(range(self.values.shape[0])):
            for j in ox.unroll(range(self.values.shape[1])):
                row = self.rows[i // SIMT_VECTOR] + i % SIMT_VECTOR
                yield row, self.cols[j // SIMT_VECTOR] + j % SIMT_VECTOR, self.values[i, j]


class SimtEpilogue(Epilogue):
    """Each warp passes its blocks through shared memory, so that its stores are whole sectors
    for any alignment, and the op is compiled only a few times."""

    only_applies_op = True

    def __init__(self, context: EpilogueContext, acc: ThreadAccumulator, op: EpilogueOp) -> None:
        self.c, self.matrix, self.acc, self.op = context.c, context.matrix, acc, op
        lines, length = oriented(self.order, *acc.warp_shape)
        shape = THREADS // ox.warp.size, lines, length + SIMT_VECTOR
        self.buffer = ox.shared(shape, acc.values.dtype)[ox.warp.index_in_block()]

    def store(self, batch: Batch, m: int, n: int) -> None:
        acc, c, op = self.acc, self.matrix(batch), op_at(self.op, self.c, batch)
        line, along = oriented(self.order, *acc.lane_offset)
        for i, row in ox.unroll(enumerate(acc.rows)):
            for j, col in ox.unroll(enumerate(acc.cols)):
                ox.warp.sync()
                for at in ox.unroll(range(SIMT_VECTOR)):
                    offsets = [oriented(self.order, at, each) for each in range(SIMT_VECTOR)]
                    values = [
                        acc.values[SIMT_VECTOR * i + y, SIMT_VECTOR * j + x] for y, x in offsets
                    ]
                    ox.store_vector(self.buffer[line + at], along, values)
                ox.warp.sync()
                self._drain(c, op, m + row - acc.lane_offset[0], n + col - acc.lane_offset[1])

    def _drain(self, c: ox.Mut, op: MatrixOp, top: int, left: int) -> None:
        lines, (first_line, first) = (
            c.T if self.order == "F" else c,
            oriented(self.order, top, left),
        )
        count, length = oriented(self.order, *self.acc.warp_shape)
        down, along = divmod(ox.warp.rank, length)
        if first_line < 0 or not 0 <= (at := first + along) < lines.shape[1]:
            return

        def store(line: int) -> None:
            row, col = oriented(self.order, first_line + line, at)
            lines[first_line + line, at] = apply_op(c, op, self.buffer[line, along], row, col)

        step = ox.warp.size // length
        if op is None and first_line <= len(lines) - count:
            for line in ox.unroll(range(0, count, step)):
                store(line + down)
        else:
            for line in range(down, min(count, len(lines) - first_line), step):
                store(line)


class ColumnMajorSimtEpilogue(SimtEpilogue):
    order = "F"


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
    ox.grid.wait_for_previous()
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
        tail = loader.tail(work)
        whole = work.k_tiles - (tail > 0)
        for k_tile in range(whole):
            loader.start(k_tile + 1)
            for k in ox.unroll(range(1, SIMT_K)):
                acc.add_outer_product(fragments)
                fragments = read(acc, k_tile, k)
            loader.finish(k_tile + 1)
            ox.block.sync()
            # The last products hide the latency of the next K tile's first reads.
            last, fragments = fragments, read(acc, k_tile + 1, 0)
            acc.add_outer_product(last)
        for k in range(min(tail, SIMT_K)):
            acc.add_outer_product(read(acc, whole, k))
        epilogue = epilogue_type(EpilogueContext(c, scheduler.matrix, config), acc, *epilogue_args)
        epilogue.store(work.batch, work.m, work.n)
        epilogue.close()
