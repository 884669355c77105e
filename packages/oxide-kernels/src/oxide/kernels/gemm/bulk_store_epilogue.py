"""The sm90 kernel's epilogue for 16-bit results whose rows are not 16-byte aligned."""

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import WARP_M, Epilogue, EpilogueContext
from oxide.kernels.gemm.schedulers import Batch

_ITEMSIZE = 2
_VECTOR = VECTOR_BYTES // _ITEMSIZE


class BulkStoreEpilogue(Epilogue):
    """Each warp puts its rows in shared memory with the skew that they have in C.

    One bulk copy then stores the whole vectors of a row, during the next tile's mainloop. Threads
    store the few elements at either end.
    """

    only_applies_op = True
    max_n = 256

    @staticmethod
    def can_store(c: rt.ArrayView) -> bool:
        return c.dtype in HALVES and c.spec.unit_axis == c.ndim - 1

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        return config.m * (config.stored_n + _VECTOR) * _ITEMSIZE

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator) -> None:
        self.matrix, self.acc = context.matrix, acc
        shape = context.config.m // WARP_M, WARP_M, acc.cols + _VECTOR
        self.buffer = ox.shared(shape, context.c.dtype)[ox.warp.index_in_block() % shape[0]]

    def store(self, batch: Batch, m: int, n: int) -> None:
        first = max(m, 0) + ox.warpgroup.rank // ox.warp.size * WARP_M
        c = self.matrix(batch)[first:, max(n, 0) :][:WARP_M, : self.acc.cols]
        rows, cols, lane = len(c), min(c.shape[1], self.acc.cols), ox.warp.rank

        def skew(row: int) -> int:
            """In elements. It repeats every 8 rows."""
            pitch = c.strides[0] % VECTOR_BYTES
            return (ox.skew(c) + row % _VECTOR * pitch) % VECTOR_BYTES // _ITEMSIZE

        def whole_vectors(row: int) -> tuple[int, int]:
            return -skew(row) % _VECTOR, cols - (skew(row) + cols) % _VECTOR

        ox.tma.wait(only_reads=True)
        ox.warp.sync()
        mine = skew(lane // 4)
        for row, col, value in self.acc.rounded(c.dtype):
            self.buffer[row % WARP_M, mine + col] = value
        ox.fence_async()
        ox.warp.sync()
        if lane < rows:
            (begin, end), line = whole_vectors(lane), self.buffer[lane % WARP_M, skew(lane) :]
            if begin < end:
                ox.tma.store_run(c[lane, begin:end], line[begin:end])
            ox.tma.commit()
        # Half a warp has a row's two ends.
        half, (is_last, at) = lane // (2 * _VECTOR), divmod(lane % (2 * _VECTOR), _VECTOR)
        for row in ox.unroll([upper + half for upper in range(0, WARP_M, 2)]):
            begin, end = whole_vectors(row)
            col = max(begin, end) + at if is_last else at
            if (is_last or at < begin) and row < rows and col < c.shape[1]:
                c[row, col] = self.buffer[row, min(skew(row) + col, self.acc.cols + _VECTOR - 1)]

    def close(self) -> None:
        ox.tma.wait(only_reads=True)
