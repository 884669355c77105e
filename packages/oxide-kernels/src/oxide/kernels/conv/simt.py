"""The loader and the epilogue that make the SIMT GEMM convolve, for any dtype and strides."""

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number, Vector
from oxide.kernels.conv.implicit_gemm import Window, as_i64
from oxide.kernels.conv.pixels import store_pixels
from oxide.kernels.dispatch.dtypes import accumulator_dtype
from oxide.kernels.dispatch.indexing import FastUnravel, ceil_div
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.epilogues import Epilogue, EpilogueContext
from oxide.kernels.gemm.loaders import CooperativeLoader
from oxide.kernels.gemm.loaders.strided import SIMT_K, SIMT_VECTOR, simt_stages
from oxide.kernels.gemm.schedulers import Batch, WorkTile
from oxide.kernels.gemm.simt import ThreadAccumulator

_LANES = SIMT_K // SIMT_VECTOR
"""The threads that share a pixel or a filter."""


class VectorLoader(CooperativeLoader[ox.Mut]):
    """A thread loads the same vector of channels, under the same tap, of a few pixels and filters.

    `pixels` covers the first three axes of the output. `taps` covers a filter's rows, columns and
    vectors, of which the last is filled up with zeros. A u32 `coordinate` saves registers.
    """

    def __init__(
        self,
        window: Window,
        pixels: FastUnravel,
        taps: FastUnravel,
        coordinate: type[ox.u32 | ox.u64],
        operands: Operands,
        stages: int,
    ) -> None:
        self.x, self.w, _, config = operands
        assert self.x.shape[3] == self.w.shape[3]
        self.window, self.pixels, self.taps, self.coordinate = window, pixels, taps, coordinate
        dtype, sides = accumulator_dtype(self.x.dtype), (config.m, config.n)
        self.a_stages, self.b_stages = (simt_stages(stages, side, dtype) for side in sides)
        line, self.lane = divmod(ox.block.rank, _LANES)
        self.rows, self.cols = (
            [line + first for first in range(0, side, ox.block.size // _LANES)] for side in sides
        )

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.taps.size, _LANES)

    def seek(self, work: WorkTile) -> None:
        pixels = [self.pixels.indices(as_i64(work.m) + row) for row in self.rows]
        self.origins = [self._wrapped(n, *self.window.origin(y, x)) for n, y, x in pixels]
        self.filters = self._wrapped(*(as_i64(work.n) + col for col in self.cols))

    def start(self, k: int) -> None:
        *tap, vector = self.taps.indices(as_i64(k) * _LANES + self.lane)
        tap_row, tap_col, down, right = self._wrapped(*tap, *self.window.offset(*tap))
        channel = int(self._wrapped(vector)[0] * SIMT_VECTOR)

        def load(array: ox.Array, *at: ox.u32 | ox.u64) -> Vector:
            inside = [i < length for i, length in zip(at, array.shape, strict=False)]
            if (tap_row < self.w.shape[1]) & inside[0] & inside[1] & inside[2]:
                return ox.load_vector(array[at], channel, SIMT_VECTOR, fill=0)
            return (array.dtype.type(0),) * SIMT_VECTOR

        self.a = tuple(load(self.x, image, y + down, x + right) for image, y, x in self.origins)
        self.b = tuple(load(self.w, each, tap_row, tap_col) for each in self.filters)

    def _wrapped(self, *numbers: int | ox.i64) -> tuple[Number, ...]:
        return tuple(self.coordinate(ox.i64(number)) for number in numbers)

    def finish(self, k: int) -> None:
        sides = (self.a_stages, self.rows, self.a), (self.b_stages, self.cols, self.b)
        for stages, lines, vectors in ox.unroll(sides):
            for line, vector in ox.unroll(zip(lines, vectors, strict=True)):
                for i, value in ox.unroll(enumerate(vector)):
                    stages[k % len(stages), self.lane * SIMT_VECTOR + i, line] = value


class PixelEpilogue(Epilogue):
    """Stores by elements, for any strides."""

    width = 1

    def __init__(
        self, context: EpilogueContext, acc: ThreadAccumulator, pixels: FastUnravel
    ) -> None:
        self.y, self.acc, self.pixels = context.c, acc, pixels

    def store(self, batch: Batch, m: int, n: int) -> None:
        acc, block = self.acc, range(SIMT_VECTOR)
        pixels = [self.pixels.indices(as_i64(m) + row + i) for row in acc.rows for i in block]
        first = int(ox.u64(ox.i64(n)) // SIMT_VECTOR % 2**60) * SIMT_VECTOR
        starts = [first + col + j for col in acc.cols for j in block[:: self.width]]
        store_pixels(self.y, pixels, starts, acc.values)


class VectorPixelEpilogue(PixelEpilogue):
    width = SIMT_VECTOR
