"""The loaders of the sm80 kernel: by `cp.async`, and through registers on sm_75, which lacks it."""

from typing import Literal

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.loaders import CooperativeLoader, SwizzledStages, next_stage
from oxide.kernels.gemm.schedulers import WorkTile, matrix_at

Lines = Literal["whole", "ragged"]
"""Whether the lines of both operands are whole vectors, which makes the mainloop a tenth faster."""


def lines_of(a: rt.ArrayView, b: rt.ArrayView, orders: tuple[Order, Order]) -> Lines:
    lengths = (oriented(order, *x.shape[-2:])[1] for x, order in zip((a, b), orders, strict=True))
    return "whole" if all(n * a.dtype.itemsize % VECTOR_BYTES == 0 for n in lengths) else "ragged"


class _TileCopyLoader(SwizzledStages, CooperativeLoader[ox.Tiles]):
    """All threads copy each K tile as it is."""

    def __init__(
        self, orders: tuple[Order, Order], operands: Operands, stages: int, lines: Lines = "ragged"
    ) -> None:
        super().__init__(orders, operands, stages)
        self.orders, self.lines = orders, lines

    def seek(self, work: WorkTile) -> None:
        self.work, self.stage = work, ox.u32(0)
        # Without the cut, a split-K CTA would load ahead into its neighbour's slice.
        end = (work.k_first + work.k_tiles) * self.tile_k
        a, b = matrix_at(self.a, work.batch)[:, :end], matrix_at(self.b, work.batch)[:end]
        self.matrices = self._matrix(a, self.orders[0]), self._matrix(b, self.orders[1])

    def _matrix(self, matrix: ox.Array, order: Order) -> ox.Array:
        unit = VECTOR_BYTES // matrix.itemsize
        if self.lines == "ragged":
            return matrix
        length = oriented(order, *matrix.shape)[1]
        assert length % unit == 0
        # This cuts off nothing, but shows the compiler that no copy is partial.
        whole: ox.Array = matrix[oriented(order, slice(None), slice(length // unit * unit))]
        return whole

    def _copy_arguments(self, k: int, operand: int) -> tuple[ox.Tile, ox.Array, tuple[int, int]]:
        """For K tile `k` of A (0) or B (1). They come in order, and B's ends a stage."""
        stages = (self.a_stages, self.b_stages)[operand]
        first = (self.work.k_first + k) * self.tile_k
        tile = stages[min(int(self.stage), len(stages) - 1)]
        if operand == 0:
            return tile, self.matrices[0], (self.work.m, first)
        self.stage = next_stage(self.stage, len(stages))
        return tile, self.matrices[1], (first, self.work.n)


class CpAsyncLoader(_TileCopyLoader):
    """Copies with `cp.async`, and commits one group for each K tile. A and B are its halves."""

    def start(self, k: int) -> None:
        self.start_half(k, 0)
        self.start_half(k, 1)

    def start_half(self, k: int, half: int) -> None:
        ox.cp_async.load(*self._copy_arguments(k, half))
        if half == 1:
            ox.cp_async.commit()

    def finish(self, k: int) -> None:
        ox.cp_async.wait(pending=len(self.a_stages) - 2)


class RegisterLoader(_TileCopyLoader):
    """Each K tile waits in registers while the one before it is multiplied. Two stages suffice."""

    def seek(self, work: WorkTile) -> None:
        super().seek(work)
        self._load(0)

    def start(self, k: int) -> None:
        """`finish` has done that, as soon as the registers were free."""

    def finish(self, k: int) -> None:
        for copy in ox.unroll(self.copies):
            copy.finish()
        self._load(k + 1)

    def _load(self, k: int) -> None:
        self.copies = tuple(ox.RegisterCopy.start(*self._copy_arguments(k, i)) for i in (0, 1))
