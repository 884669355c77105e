"""Operand loaders, which bring the K tiles of A and B from global to shared memory."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.schedulers import WorkTile, broadcast_batch, matrix_at

Stages = TypeVar("Stages")
Loader = TypeVar("Loader")
LoaderFactory = Callable[[Operands, int], Loader]

SIMT_K, SIMT_VECTOR = 16, 4
"""The length of the SIMT kernel's K tile, and the elements in each of its loads."""


class OperandLoader(Protocol[Stages]):
    """Allocates and fills the pipeline's stages, with zeros for what lies outside the operands.

    The kernel passes its `Operands` and the number of stages. The mainloop sees only the stages, so
    a loader may gather its operands or convert them to another dtype.
    """

    a_stages: Stages
    b_stages: Stages

    @property
    def k_tiles(self) -> int:
        """How many K tiles cover K."""


class ProducerLoader(OperandLoader[ox.Tiles], Protocol):
    """The loader of the warp-specialised kernel, which runs in the producer warpgroup."""

    threads: int
    """How many of that warpgroup's threads take part."""

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        """Produce one stage for each K tile of `work`."""


class CooperativeLoader(OperandLoader[Stages], Protocol):
    """The loader of the other kernels, in which every thread both loads and multiplies.

    K tile `k` goes to stage `k % stages`. The mainloop runs ahead, also beyond the last K tile.
    """

    def seek(self, work: WorkTile) -> None:
        """Move to the operands of an output tile."""

    def start(self, k: int) -> None:
        """Issue this thread's loads for K tile `k`."""

    def finish(self, k: int) -> None:
        """Wait until this thread's part of K tile `k` is in shared memory."""


class _SwizzledStages(OperandLoader[ox.Tiles]):
    """Stages for the tensor cores, each in the order of its own operand."""

    def __init__(self, orders: tuple[Order, Order], operands: Operands, stages: int) -> None:
        a, b, c, config = operands
        self.check_shapes(a, b, c)
        self.a, self.b, self.config, self.tile_k = a, b, config, config.k_bytes // a.itemsize
        self.a_stages = ox.Tiles(stages, (config.m, self.tile_k), a.dtype, orders[0])
        self.b_stages = ox.Tiles(stages, (self.tile_k, config.n), b.dtype, orders[1])

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.shape[-1] == b.shape[-2]

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.a.shape[-1], self.tile_k)


class TmaLoader(_SwizzledStages, ProducerLoader):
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


class CpAsyncLoader(_SwizzledStages, CooperativeLoader[ox.Tiles]):
    """All threads copy with `cp.async`, and commit one group for each K tile."""

    def seek(self, work: WorkTile) -> None:
        self.work = work
        self.matrices = matrix_at(self.a, work.batch), matrix_at(self.b, work.batch)

    def start(self, k: int) -> None:
        (a, b), stages = self.matrices, len(self.a_stages)
        ox.cp_async.load(self.a_stages[k % stages], a, (self.work.m, k * self.tile_k))
        ox.cp_async.load(self.b_stages[k % stages], b, (k * self.tile_k, self.work.n))
        ox.cp_async.commit()

    def finish(self, k: int) -> None:
        ox.cp_async.wait(pending=len(self.a_stages) - 2)


def simt_stages(stages: int, width: int, dtype: DType) -> ox.Mut:
    """Indexed by stage, K, and M or N. The padding spreads a column over the banks."""
    return ox.shared((stages, SIMT_K, width + SIMT_VECTOR), dtype)


class StridedLoader(CooperativeLoader[ox.Mut]):
    """Loads any strides into registers, and converts to the accumulators' `dtype` as it stores."""

    def __init__(
        self, orders: tuple[Order, Order], dtype: DType, operands: Operands, stages: int
    ) -> None:
        (self.a, self.b, _, config), self.orders = operands, orders
        assert self.a.shape[-1] == self.b.shape[-2]
        self.a_stages, self.b_stages = (simt_stages(stages, n, dtype) for n in (config.m, config.n))

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.a.shape[-1], SIMT_K)

    def seek(self, work: WorkTile) -> None:
        a, b = matrix_at(self.a, work.batch), matrix_at(self.b, work.batch)
        self.operands = (
            _StridedOperand(a.T, "F" if self.orders[0] == "C" else "C", work.m, self.a_stages),
            _StridedOperand(b, self.orders[1], work.n, self.b_stages),
        )

    def start(self, k: int) -> None:
        self.vectors = self.operands[0].load(k), self.operands[1].load(k)

    def finish(self, k: int) -> None:
        self.operands[0].store(k, self.vectors[0])
        self.operands[1].store(k, self.vectors[1])


class _StridedOperand:
    """This thread's vectors of a K x width `matrix`, in the tiles that start at column `first`."""

    def __init__(self, matrix: ox.Array, order: Order, first: int, stages: ox.Mut) -> None:
        self.matrix, self.order, self.first, self.stages = matrix, order, first, stages
        width = stages.shape[-1] - SIMT_VECTOR
        length = SIMT_K if order == "F" else width
        line, at = divmod(ox.block.rank * SIMT_VECTOR, length)
        starts = range(0, SIMT_K * width, ox.block.size * SIMT_VECTOR)
        self.offsets = [oriented(order, line + start // length, at) for start in starts]

    def load(self, k_tile: int) -> tuple[tuple[Any, ...], ...]:
        lines, k = self.matrix.T if self.order == "F" else self.matrix, k_tile * SIMT_K
        starts = [oriented(self.order, k + row, self.first + col) for row, col in self.offsets]
        (first, at), (last, _) = starts[0], starts[-1]
        if (first >= 0) & (last < len(lines)) & (at >= 0) & (at <= lines.shape[1] - SIMT_VECTOR):
            return tuple(ox.load_vector(lines[line], at, SIMT_VECTOR) for line, _ in starts)
        zeros = (lines.dtype.type(0),) * SIMT_VECTOR
        return tuple(
            ox.load_vector(lines[line], at, SIMT_VECTOR, fill=0)
            if 0 <= line < len(lines) and at >= 0
            else zeros
            for line, _ in starts
        )

    def store(self, k_tile: int, vectors: tuple[tuple[Any, ...], ...]) -> None:
        stage = self.stages[k_tile % len(self.stages)]
        for (row, col), vector in ox.unroll(zip(self.offsets, vectors, strict=True)):
            values = [stage.dtype.type(element) for element in vector]
            if self.order == "F":
                for i, value in enumerate(values):
                    stage[row + i, col] = value
            else:
                ox.store_vector(stage[row], col, values)
