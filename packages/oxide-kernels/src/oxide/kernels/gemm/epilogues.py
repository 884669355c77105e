"""Epilogues, which take the accumulators from registers to C.

A new store path is a subclass of `Epilogue` with a constructor and a `store` method. The host
chooses it by passing the class to a kernel, which for the sm90 one `store_paths` does. The larger
ones have modules of their own.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Protocol

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.layouts import (
    Order,
    aligned_order,
    oriented,
    tma_origin,
    wrapped,
)
from oxide.kernels.gemm.schedulers import Batch, MmaAccumulator

EpilogueOp = Callable[[Any, int, int, int], Any] | None
"""The user's fused function, `op(value, row, col, batch)`."""
MatrixOp = Callable[[Any, int, int], Any] | None
"""An `EpilogueOp` for one matrix of the batch."""

WARP_M = ox.Accumulator.rows * ox.warp.size // ox.warpgroup.size
"""The rows of a wgmma accumulator that one warp holds."""
SUBTILE_N = 64
"""Accumulators pass through shared memory in subtiles of this many columns."""


class EpilogueContext(NamedTuple):
    """What a kernel tells its epilogue."""

    c: ox.Mut
    matrix: Callable[[Batch], ox.Mut]
    """Gives the 2-d view of C for a batch index."""
    config: GemmConfig
    consumer: int = 0
    """With wgmma, which 64 rows of the tile this warpgroup has."""
    has_spare_registers: bool = False
    """Whether the epilogue may keep results in registers during the next tile's mainloop."""
    a_stages: ox.Tiles | None = None
    """The stages of A, if the kernel has finished with them when the epilogue runs."""


class Epilogue(Protocol):
    """Stores an accumulator. Each consumer thread constructs one before its first tile.

    The constructor gets a context, the accumulator and the kernel's `epilogue_args`. Iterating over
    the accumulator gives this thread's `(row, col, value)`s, and every tile reuses it.
    """

    order: ClassVar[Order] = "C"
    """Whether adjacent threads store along the rows or the columns of C."""
    max_n: ClassVar[int] = 192
    """The widest tile that it stores without spills, unless the consumers get `MAX_REGISTERS`."""
    only_applies_op: ClassVar[bool] = False
    """Whether it just stores the op's value. Split-K through a workspace needs that, since the
    second kernel stores those tiles in its place."""

    def __init__(self, context: EpilogueContext, acc: Any, /, *args: Any) -> None: ...

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        """What the constructor allocates. The sm90 kernel fills the rest with pipeline stages."""
        return 0

    def store(self, batch: Batch, m: int, n: int) -> None:
        """Store this thread's elements of the accumulator at (`m`, `n`) of matrix `batch`.

        Every consumer thread calls it. Edge tiles reach beyond C, so it must clip them.
        """

    def prefetch(self, batch: Batch, m: int, n: int) -> None:
        """Bring to L2 what `store` will read. The sm90 kernel calls it a few K tiles before."""
        return

    def overlap(self) -> None:
        """Do a little deferred work. The sm90 mainloop calls this while each wgmma is running."""
        return

    def close(self) -> None:
        """Finish all deferred work, after the CTA's last tile."""
        return


def op_at(op: EpilogueOp, c: ox.Array, batch: Batch) -> MatrixOp:
    """`op` for one matrix of `c`, whose index in the flattened batch it is given."""
    if op is None:
        return None
    index = flat_batch(c, batch)
    return lambda value, row, col: op(value, row, col, index)


def flat_batch(c: ox.Array, batch: Batch) -> int:
    index = ox.i64(0)
    for at, length in ox.unroll(zip(batch, c.shape, strict=False)):
        index = index * length + at
    return int(index)


def apply_op(c: ox.Mut, op: MatrixOp, value: Any, row: int, col: int) -> Any:
    """The element of `c` for an accumulated `value`."""
    return c.dtype.type(value if op is None else op(value, row, col))


def store_element(c: ox.Mut, op: MatrixOp, value: Any, row: int, col: int) -> None:
    """Write one element of the matrix `c`, unless it lies outside."""
    if (row >= 0) & (row < c.shape[0]) & (col >= 0) & (col < c.shape[1]):
        c[row, col] = apply_op(c, op, value, row, col)


def store_interior(c: ox.Mut, op: MatrixOp, acc: MmaAccumulator, m: int, n: int) -> None:
    """Write an accumulator that lies wholly inside `c`, in the pairs in which threads hold it."""
    even = c.dtype.type(0)
    for row, col, value in acc:
        result = apply_op(c, op, value, m + row, n + col)
        if col % 2:
            ox.store_vector(c[m + row], n + col - 1, (even, result))
        even = result


class PredicatedEpilogue(Epilogue):
    """Each thread stores its own elements, and tests each against the edges of C."""

    def __init__(
        self, context: EpilogueContext, acc: Iterable[tuple[int, int, Any]], op: EpilogueOp = None
    ) -> None:
        self.c, self.matrix, self.elements, self.op = context.c, context.matrix, acc, op

    def store(self, batch: Batch, m: int, n: int) -> None:
        c, op = self.matrix(batch), op_at(self.op, self.c, batch)
        for row, col, value in self.elements:
            store_element(c, op, value, m + row, n + col)


class DirectEpilogue(PredicatedEpilogue):
    """Like its base, but with no tests in interior tiles, so that the op's loads can overlap."""

    only_applies_op = True
    elements: MmaAccumulator

    def store(self, batch: Batch, m: int, n: int) -> None:
        c, acc = self.matrix(batch), self.elements
        if 0 <= m <= c.shape[0] - acc.shape[0] and 0 <= n <= c.shape[1] - acc.shape[1]:
            store_interior(c, op_at(self.op, self.c, batch), acc, m, n)
        else:
            super().store(batch, m, n)


class TmaStoreEpilogue(Epilogue):
    """Rounds to 16 bits, and stores subtiles through a double buffer in shared memory by TMA.

    Given spare registers, it keeps the rounded tile in those and stores one subtile during each K
    tile of the next mainloop, so that the tensor cores never wait for it. If N is not a multiple
    of 64, the last subtile is narrow, has its own buffer, and is stored at once.
    """

    only_applies_op = True
    max_n = 256

    @classmethod
    def can_store(cls, c: rt.ArrayView) -> bool:
        length = oriented(cls.order, *c.shape[-2:])[1]
        is_whole_vectors = length * c.dtype.itemsize % VECTOR_BYTES == 0
        return c.dtype in HALVES and is_whole_vectors and aligned_order(c) == cls.order

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        n = config.stored_n
        return config.m * (store_buffers(config.m, n) * SUBTILE_N + n % SUBTILE_N) * 2

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator) -> None:
        self.c, self.acc, self.consumer = context.c, acc, context.consumer
        self.depth, self.narrow_n = store_buffers(context.config.m, acc.cols), acc.cols % SUBTILE_N
        self.defers = context.has_spare_registers and self.depth > 0
        consumers, dtype, order = context.config.consumers, self.c.dtype, self.order
        if self.depth:
            self.buffers = ox.Tiles(consumers * self.depth, (acc.rows, SUBTILE_N), dtype, order)
        if self.narrow_n:
            self.narrow = ox.Tiles(consumers, (acc.rows, self.narrow_n), dtype, order)
        if ox.warpgroup.rank == 0:
            used = [self.buffers] if self.depth else []
            for tiles in ox.unroll(used + ([self.narrow] if self.narrow_n else [])):
                box = tiles[0].band(0, WARP_M if order == "C" else acc.rows)
                ox.tma.prefetch_descriptor(self.c, box)
        self.subtiles, self.pending, self.stored = self._round(), ox.u32(0), ox.u32(0)
        self.batch, self.m, self.n = (ox.u32(0),) * (self.c.ndim - 2), ox.u32(0), ox.u32(0)

    def store(self, batch: Batch, m: int, n: int) -> None:
        self._flush()
        self.batch, self.m, self.n = tuple(map(wrapped, batch)), wrapped(m), wrapped(n)
        if self.narrow_n:
            first = self.acc.cols - self.narrow_n
            narrow = self.acc.rounded(self.c.dtype).columns(first, self.narrow_n)
            self._copy(narrow, self.narrow[self.consumer], self.n + first, 0)
        if self.defers:
            self.subtiles, self.pending = self._round(), ox.u32(len(self.subtiles))
        for subtile in ox.unroll(() if self.defers else self._round()):
            self._store_subtile(subtile)

    def overlap(self) -> None:
        if self.defers and self.pending:
            self._store_subtile(self.subtiles[0])
            self._drop_subtile()
            self.pending -= 1

    def close(self) -> None:
        self._flush()
        ox.tma.wait(only_reads=True)

    def _flush(self) -> None:
        while self.defers and self.pending:
            self.overlap()

    def _drop_subtile(self) -> None:
        """Registers cannot be indexed at run time, so the subtiles shift down."""
        self.subtiles = *self.subtiles[1:], self.subtiles[-1]

    def _round(self) -> tuple[ox.Fragment, ...]:
        whole, starts = self.acc.rounded(self.c.dtype), self.acc.cols - self.narrow_n
        return tuple(whole.columns(n, SUBTILE_N) for n in range(0, starts, SUBTILE_N))

    def _store_subtile(self, subtile: ox.Fragment) -> None:
        buffer = self.buffers[self.consumer * self.depth + int(self.stored % self.depth)]
        self._copy(subtile, buffer, self.n, self.depth - 1)
        self.n += SUBTILE_N
        self.stored += 1

    def _copy(self, subtile: ox.Fragment, buffer: ox.Tile, n: ox.u32, pending: int) -> None:
        """Each warp stores its own rows and waits for no other, unless they share C's lines."""
        group = ox.warp if self.order == "C" else ox.warpgroup
        if group.rank == 0:
            ox.tma.wait(pending=pending, only_reads=True)
        group.sync()
        subtile.store(buffer)
        ox.fence_async()
        group.sync()
        if group.rank == 0:
            part, rows = ox.warpgroup.rank // group.size, WARP_M * group.size // ox.warp.size
            origin = tma_origin(*self.batch, self.m + part * rows, n)
            ox.tma.store(self.c, origin, buffer.band(part, rows))
            ox.tma.commit()


class ColumnMajorTmaStoreEpilogue(TmaStoreEpilogue):
    order = "F"


def store_buffers(m: int, n: int) -> int:
    """For whole subtiles. Beside a wide last one or a huge tile, two would cost a stage."""
    is_tight = (m > 64 and n % SUBTILE_N > SUBTILE_N // 2) or (m > 128 and m + n > 352)
    return 0 if n < SUBTILE_N else 1 if is_tight else 2


class InPlaceTmaStoreEpilogue(Epilogue):
    """A TMA store that needs no shared memory of its own, for a kernel with one tile per CTA.

    Each warpgroup reuses its own rows of the stages of A, which no other warpgroup reads.
    """

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator) -> None:
        assert context.a_stages is not None
        self.c, self.acc = context.c, acc
        self.buffers = [
            context.a_stages[i].band(context.consumer, acc.rows)
            for i in range(acc.cols // SUBTILE_N)
        ]

    def store(self, batch: Batch, m: int, n: int) -> None:
        whole = self.acc.rounded(self.c.dtype)
        ox.warpgroup.sync()
        for i, buffer in ox.unroll(enumerate(self.buffers)):
            whole.columns(i * SUBTILE_N, SUBTILE_N).store(buffer)
        ox.fence_async()
        ox.warpgroup.sync()
        if ox.warpgroup.rank == 0:
            for i, buffer in ox.unroll(enumerate(self.buffers)):
                origin = *map(wrapped, (*batch, m)), wrapped(n) + i * SUBTILE_N
                ox.tma.store(self.c, tma_origin(*origin), buffer)
            ox.tma.commit()
            ox.tma.wait(only_reads=True)
