"""The sm90 epilogue that takes any op, dtype and strides, through shared memory."""

from typing import Any, ClassVar

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import (
    SUBTILE_N,
    WARP_M,
    Epilogue,
    EpilogueContext,
    EpilogueOp,
    apply_op,
    flat_batch,
    op_at,
)
from oxide.kernels.gemm.layouts import oriented
from oxide.kernels.gemm.schedulers import Batch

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
