"""The sm90 store path for f64 results whose lines do not start at sectors."""

from typing import Any

import oxide.lang as ox
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext, EpilogueOp, op_at, store_element
from oxide.kernels.gemm.schedulers import Batch

_BAND, _PADDING = 8, 8
"""The rows that a warp stages at once, and the elements after each, against bank conflicts."""


class WarpStagedEpilogue(Epilogue):
    """Each warp passes its accumulator through shared memory, 8 rows at a time, and stores along
    them. Straight from registers, most stores would cover only a part of a sector."""

    only_applies_op = True

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        return config.consumers * 4 * _BAND * (config.n // 2 + _PADDING) * 8

    def __init__(
        self, context: EpilogueContext, acc: ox.WarpAccumulator, op: EpilogueOp = None
    ) -> None:
        self.c, self.matrix, self.acc, self.op = context.c, context.matrix, acc, op
        warps = context.config.consumers * ox.warpgroup.size // ox.warp.size
        shape = warps, _BAND, acc.shape[1] + _PADDING
        self.buffer = ox.shared(shape, acc.dtype)[ox.warp.index_in_block() % warps]

    def store(self, batch: Batch, m: int, n: int) -> None:
        c, op, (rows, cols) = self.matrix(batch), op_at(self.op, self.c, batch), self.acc.shape
        for band in ox.unroll(range(rows // _BAND)):
            even: Any = self.acc.dtype.type(0)
            ox.warp.sync()
            for number, (row, col, value) in enumerate(self.acc):
                if number // 2 % (rows // _BAND) == band and number % 2:
                    ox.store_vector(self.buffer[row % _BAND], col - 1, (even, value))
                even = value
            ox.warp.sync()
            for first in ox.unroll(range(0, cols, ox.warp.size)):
                if (col := first + ox.warp.rank) < cols:
                    values = [self.buffer[row, col] for row in range(_BAND)]
                    for row in ox.unroll(range(_BAND)):
                        store_element(c, op, values[row], m + band * _BAND + row, n + col)
