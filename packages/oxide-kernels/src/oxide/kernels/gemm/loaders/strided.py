"""The loader of the SIMT kernel."""

from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.loaders import CooperativeLoader
from oxide.kernels.gemm.schedulers import WorkTile, matrix_at

SIMT_K, SIMT_VECTOR = 16, 4
"""The length of the SIMT kernel's K tile, and the elements in each of its loads."""
MAX_TAIL = 12


def simt_stages(stages: int, width: int, dtype: DType) -> ox.Mut:
    """Indexed by stage, K, and M or N. The padding spreads a column over the banks."""
    return ox.shared((stages, SIMT_K, width + SIMT_VECTOR), dtype)


class StridedLoader(CooperativeLoader[ox.Mut]):
    """Loads any strides into registers, and converts to the accumulators' `dtype` as it stores.

    Those of "a" and "b" that are `aligned` are loaded in vectors. Any other's elements go to
    adjacent threads, since a vector's would each touch all of the warp's cache lines.
    """

    def __init__(
        self,
        orders: tuple[Order, Order],
        aligned: str,
        dtype: DType,
        operands: Operands,
        stages: int,
    ) -> None:
        (self.a, self.b, _, config), self.orders = operands, orders
        self.widths = [SIMT_VECTOR if name in aligned else 1 for name in "ab"]
        assert self.a.shape[-1] == self.b.shape[-2]
        self.a_stages, self.b_stages = (simt_stages(stages, n, dtype) for n in (config.m, config.n))

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.a.shape[-1], SIMT_K)

    def seek(self, work: WorkTile) -> None:
        a, b = matrix_at(self.a, work.batch), matrix_at(self.b, work.batch)
        self.k_first = work.k_first
        self.operands = (
            _StridedOperand(
                a.T, "F" if self.orders[0] == "C" else "C", self.widths[0], work.m, self.a_stages
            ),
            _StridedOperand(b, self.orders[1], self.widths[1], work.n, self.b_stages),
        )

    def tail(self, work: WorkTile) -> int:
        length = self.a.shape[-1] - (work.k_first + work.k_tiles - 1) * SIMT_K
        return length if 0 < length <= MAX_TAIL else 0

    def start(self, k: int) -> None:
        self.vectors = tuple(operand.load(self.k_first + k) for operand in self.operands)

    def finish(self, k: int) -> None:
        self.operands[0].store(k, self.vectors[0])
        self.operands[1].store(k, self.vectors[1])


class _StridedOperand:
    """This thread's vectors of a K x width `matrix`, in the tiles that start at column `first`."""

    def __init__(
        self, matrix: ox.Array, order: Order, vector: int, first: int, stages: ox.Mut
    ) -> None:
        self.vector = vector
        self.matrix, self.order, self.first, self.stages = matrix, order, first, stages
        width = stages.shape[-1] - SIMT_VECTOR
        length = SIMT_K if order == "F" else width
        # A narrow tile has too few vectors, so some threads load another's and store none.
        rest, first_element = divmod(ox.block.rank * vector, SIMT_K * width)
        self.stores, (line, at) = rest == 0, divmod(first_element, length)
        starts = range(0, SIMT_K * width, ox.block.size * vector)
        self.offsets = [oriented(order, line + start // length, at) for start in starts]

    def load(self, k_tile: int) -> tuple[tuple[Any, ...], ...]:
        vector = self.vector
        lines, k = self.matrix.T if self.order == "F" else self.matrix, k_tile * SIMT_K
        starts = [oriented(self.order, k + row, self.first + col) for row, col in self.offsets]
        (first, at), (last, _) = starts[0], starts[-1]
        if (first >= 0) & (last < len(lines)) & (at >= 0) & (at <= lines.shape[1] - vector):
            return tuple(ox.load_vector(lines[line], at, vector) for line, _ in starts)
        zeros = (lines.dtype.type(0),) * vector
        return tuple(
            ox.load_vector(lines[line], at, vector, fill=0)
            if 0 <= line < len(lines) and at >= 0
            else zeros
            for line, _ in starts
        )

    def store(self, k_tile: int, vectors: tuple[tuple[Any, ...], ...]) -> None:
        if not self.stores:
            return
        stage = self.stages[k_tile % len(self.stages)]
        for (row, col), vector in ox.unroll(zip(self.offsets, vectors, strict=True)):
            values = [stage.dtype.type(element) for element in vector]
            if self.order == "F":
                for i, value in enumerate(values):
                    stage[row + i, col] = value
            else:
                ox.store_vector(stage[row], col, values)
