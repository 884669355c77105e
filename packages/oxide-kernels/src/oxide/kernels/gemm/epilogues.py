"""Epilogues, which take the accumulators from registers to C.

A new store path is a subclass of `Epilogue` with a constructor and a `store` method. The host
chooses it by passing the class to a kernel.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Protocol

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div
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
    max_n: ClassVar[int] = 208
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
        return config.m * (_store_buffers(config.m, n) * SUBTILE_N + n % SUBTILE_N) * 2

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator) -> None:
        self.c, self.acc, self.consumer = context.c, acc, context.consumer
        self.depth, self.narrow_n = _store_buffers(context.config.m, acc.cols), acc.cols % SUBTILE_N
        self.defers = context.has_spare_registers and self.depth > 0
        consumers, dtype, order = context.config.consumers, self.c.dtype, self.order
        if self.depth:
            self.buffers = ox.Tiles(consumers * self.depth, (acc.rows, SUBTILE_N), dtype, order)
        if self.narrow_n:
            self.narrow = ox.Tiles(consumers, (acc.rows, self.narrow_n), dtype, order)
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


def _store_buffers(m: int, n: int) -> int:
    """For whole subtiles. Beside a wide last one or a huge tile, two would cost a stage."""
    is_tight = n % SUBTILE_N > SUBTILE_N // 2 or (m > 128 and m + n > 352)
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


_PASSES = 4
"""A warp stores a subtile in this many passes."""
_PER_PASS = WARP_M * SUBTILE_N // (_PASSES * ox.warp.size)
"""The elements that a thread stores in each."""
_PADDED_N = SUBTILE_N + 4


class StagedEpilogue(Epilogue):
    """Applies the op and stores any dtype and strides, overlapped with the next tile's mainloop.

    A thread's accumulators are scattered over the tile in pairs. Each warp passes its subtiles
    through shared memory, so that adjacent threads get adjacent vectors of C, and both the op's
    loads and the stores coalesce.

    The first subtile is the narrow one, if N is not a multiple of 64. The last one or two wait in
    spare registers, the one before them waits in shared memory, and any others are stored at once.

    With no op, `overlap` does one pass for each K tile. An op's loads delay the next wgmma, so with
    one it does a whole subtile every `_PERIOD` K tiles, and the two consumers alternate so that one
    of them keeps the tensor cores busy.
    """

    only_applies_op = True
    is_aligned: ClassVar[bool] = True
    """Whether the lines of C are contiguous and aligned. If not, a vector is a single element."""
    _PERIOD = 4

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        return config.m * _PADDED_N * 4

    def __init__(
        self, context: EpilogueContext, acc: ox.Accumulator, op: EpilogueOp = None
    ) -> None:
        self.c, self.matrix, self.acc, self.op = context.c, context.matrix, acc, op
        shape = context.config.m // WARP_M, WARP_M * _PADDED_N
        self.buffer = ox.shared(shape, acc.dtype)[ox.warp.index_in_block() % shape[0]]
        self.subtiles, self.missing_n = ceil_div(acc.cols, SUBTILE_N), -acc.cols % SUBTILE_N
        self.passes_at_once = 1 if op is None else _PASSES
        held = min((2 if op is None else 1) * context.has_spare_registers, self.subtiles - 1)
        self.held = [ox.Accumulator(SUBTILE_N, acc.dtype) for _ in range(held)]
        self.clock = ox.u32(context.consumer * self._PERIOD // 2)
        self.batch, self.origin = (0,) * (context.c.ndim - 2), (ox.u32(0), ox.u32(0))
        """This warp's first line, and its start there in vectors, which proves the alignment."""
        self.passes_done = ox.u32(self.subtiles * _PASSES)

    @property
    def vector(self) -> int:
        """How many adjacent elements a thread stores together."""
        return min(VECTOR_BYTES // self.c.itemsize, _PER_PASS) if self.is_aligned else 1

    def buffer_row(self, row: int) -> ox.Mut:
        """A row of the subtile in shared memory, where it is padded against bank conflicts.

        Half a warp writes 8 columns of 4 rows at once, so in order "C" those start 8 banks apart.
        """
        if self.order == "F":
            return self.buffer.reshape(WARP_M, _PADDED_N)[row % WARP_M]
        quads = self.buffer[: 4 * (4 * SUBTILE_N + 8)].reshape(4, -1)
        return quads[row % 4, : 4 * SUBTILE_N].reshape(4, SUBTILE_N)[row // 4 % 4]

    def first_column(self, subtile: int) -> int:
        return max(subtile * SUBTILE_N - self.missing_n, 0)

    def store(self, batch: Batch, m: int, n: int) -> None:
        self.close()
        line, at = oriented(self.order, m + ox.warpgroup.rank // ox.warp.size * WARP_M, n)
        assert at % self.vector == 0
        self.batch, self.origin = batch, (ox.u32(line), ox.u32(at // self.vector))
        staged = self.subtiles - len(self.held) - 1
        for i, subtile in ox.unroll(enumerate(self.held, staged + 1)):
            subtile.copy_columns(self.acc, self.first_column(i))
        subtile = ox.Accumulator(SUBTILE_N, self.acc.dtype)
        for i in ox.unroll(range(staged + 1)):
            subtile.copy_columns(self.acc, self.first_column(i))
            self._stage(subtile)
            if i < staged:
                self._run_passes(i, 0, _PASSES)
        self.passes_done = ox.u32(staged * _PASSES)

    def prefetch(self, batch: Batch, m: int, n: int) -> None:
        """Guesses that the op reads any array of C's shape and order at `[row, col]`."""
        if self.op is None:
            return
        flat, size = flat_batch(self.c, batch), oriented(self.order, *self.c.shape[-2:])
        lines, length = oriented(self.order, *self.acc.shape)
        parts = max(ox.warpgroup.size // lines, 1)
        for array in ox.unroll(ox.arrays_read(self.op, self.acc.dtype.type(m), m, n, flat)):
            matrix = {self.c.ndim: batch, 3: (flat,), 2: ()}.get(array.ndim)
            if matrix is None or array.shape[-2:] != size or array.strides[-1] != array.itemsize:
                continue
            for share in ox.warpgroup.stride(lines * parts):
                (line, at), (later, part) = oriented(self.order, m, n), divmod(share, parts)
                start = *matrix, line + later, at + part * (length // parts)
                ox.prefetch(array, start, length // parts)

    def overlap(self) -> None:
        self.clock += 1
        is_due = self.op is None or self.clock % self._PERIOD == 0
        if is_due and self.passes_done < self.subtiles * _PASSES:
            self._advance(self.passes_at_once)

    def close(self) -> None:
        while self.passes_done < self.subtiles * _PASSES:
            self._advance(_PASSES)

    def _advance(self, count: int) -> None:
        """Run `count` passes from a multiple of `count`. With no op, that may repeat a pass."""
        subtile, first = divmod(int(self.passes_done), _PASSES)
        self._run_passes(subtile, first // count * count, count)
        self.passes_done = (self.passes_done // count + 1) * count
        if self.held and self.passes_done % _PASSES == 0:
            self._stage(self.held[0])
            # Registers cannot be indexed at run time, so the subtiles shift down.
            for i in ox.unroll(range(1, len(self.held))):
                self.held[i - 1].copy_columns(self.held[i], 0)

    def _stage(self, subtile: ox.Accumulator) -> None:
        ox.warp.sync()
        for row, col, value in subtile:
            self.buffer_row(row)[col] = value
        ox.warp.sync()

    def _run_passes(self, subtile: int, first: int, count: int) -> None:
        """A warp's vectors may cover only a part of each line, and so take several strips."""
        lines, length = oriented(self.order, WARP_M, SUBTILE_N)
        lanes = min(length // self.vector, ox.warp.size)
        passes_per_strip = _PASSES * lanes * self.vector // length
        passes = min(count, passes_per_strip)
        for later in range(count // passes):
            strip, within = divmod((first + later * passes) % _PASSES, passes_per_strip)
            line, lane = divmod(ox.warp.rank, lanes)
            start = within * lines // passes_per_strip + line, (strip * lanes + lane) * self.vector
            vectors = _StagedVectors(self, subtile, start, ox.warp.size // lanes)
            vectors.store(passes * _PER_PASS // self.vector)


class ColumnMajorStagedEpilogue(StagedEpilogue):
    order = "F"


class UnalignedStagedEpilogue(StagedEpilogue):
    is_aligned = False


class UnalignedColumnMajorStagedEpilogue(ColumnMajorStagedEpilogue):
    is_aligned = False


class _StagedVectors:
    """A thread's vectors of a subtile: one at `start`, and the others `pitch` lines apart."""

    def __init__(
        self, epilogue: StagedEpilogue, subtile: int, start: tuple[int, int], pitch: int
    ) -> None:
        self.op = op_at(epilogue.op, epilogue.c, epilogue.batch)
        self.order = order = epilogue.order
        self.buffer_row, self.start, self.pitch = epilogue.buffer_row, start, pitch
        self.length = length = epilogue.vector
        c = epilogue.matrix(epilogue.batch)
        self.lines = c.T if order == "F" else c
        (line, at), (first_line, first_vector) = start, epilogue.origin
        skipped_lines, skipped = oriented(order, 0, epilogue.first_column(subtile))
        self.line = int(first_line + ox.u32(skipped_lines) + ox.u32(line))
        self.at = int(first_vector + ox.u32(skipped // length) + ox.u32(at // length)) * length
        self.column = oriented(order, line, at)[1]
        self.width = SUBTILE_N - epilogue.missing_n * (subtile == 0)

    def store(self, count: int) -> None:
        """If the last vector is inside C then all are, and no branch separates their loads."""
        further = range(0, count * self.pitch, self.pitch)
        if self._is_inside(further[-1], self.length):
            results = [self._results(lines) for lines in further]
            for lines, vector in ox.unroll(zip(further, results, strict=True)):
                ox.store_vector(self.lines[self.line + lines], self.at, vector)
            return
        lines = 0
        while lines < further.stop and self._is_inside(lines, 1):
            if self._is_inside(lines, self.length):
                ox.store_vector(self.lines[self.line + lines], self.at, self._results(lines))
            elif self.length > 1:
                for i in range(min(self.lines.shape[1] - self.at, self.length)):
                    result = self._result(self._staged(lines, i, 1)[0], lines, i)
                    self.lines[self.line + lines, self.at + i] = result
            lines += self.pitch

    def _is_inside(self, lines: int, length: int) -> bool:
        """Whether `length` elements, so many `lines` further, lie in both the subtile and C."""
        count, limit = self.lines.shape
        fits = self.column + lines * (self.order == "F") < self.width
        return bool(fits and 0 <= self.line < count - lines and 0 <= self.at <= limit - length)

    def _results(self, lines: int) -> list[Any]:
        step = 1 if self.order == "F" else min(self.length, 4)
        values = [x for i in range(0, self.length, step) for x in self._staged(lines, i, step)]
        return [self._result(value, lines, i) for i, value in enumerate(values)]

    def _staged(self, lines: int, i: int, count: int) -> tuple[Any, ...]:
        row, col = oriented(self.order, self.start[0] + lines, self.start[1] + i)
        return ox.load_vector(self.buffer_row(row), col % SUBTILE_N & -count, count)

    def _result(self, value: Any, lines: int, i: int) -> Any:
        row, col = oriented(self.order, self.line + lines, self.at + i)
        return apply_op(self.lines, self.op, value, row, col)
