"""The loaders and epilogues that make the GEMM kernels convolve, with no im2col buffer.

M runs over the output's pixels, N over the filters, and K over the channels of each tap in turn.
Coordinates are i64, u32 or u64, which wrap and so have no overflow checks. As an unsigned number, a
coordinate in the padding before an image is beyond any length.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import accumulator_dtype
from oxide.kernels.dispatch.indexing import FastUnravel, ceil_div
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import WARP_M, Epilogue, EpilogueContext, TmaStoreEpilogue
from oxide.kernels.gemm.layouts import tma_origin, wrapped
from oxide.kernels.gemm.loaders import CooperativeLoader
from oxide.kernels.gemm.loaders.cp_async import CpAsyncLoader
from oxide.kernels.gemm.loaders.strided import SIMT_K, SIMT_VECTOR, simt_stages
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import Batch, WorkTile
from oxide.kernels.gemm.simt import ThreadAccumulator

Pair = tuple[int, int]
T = TypeVar("T")


class Window(NamedTuple):
    """How the filter moves over an image. Each field is (vertical, horizontal)."""

    stride: Pair
    padding: Pair
    """Before the image. The output's shape implies the padding after it."""
    dilation: Pair

    def origin(self, row: int, col: int) -> tuple[ox.i64, ox.i64]:
        """The input pixel under the first tap, for this output pixel."""
        top, left = ox.i64(row) * self.stride[0], ox.i64(col) * self.stride[1]
        return top - self.padding[0], left - self.padding[1]

    def offset(self, row: int, col: int) -> tuple[ox.i64, ox.i64]:
        """From the first tap to this one."""
        return ox.i64(row) * self.dilation[0], ox.i64(col) * self.dilation[1]


def _i64(number: int) -> Any:
    """An i64, in a place where an `int` is expected."""
    return ox.i64(number)


@dataclass(frozen=True)
class BoxConfig(GemmConfig):
    """For TMA, the rows of a tile are boxes of `box` pixels, which is a multiple of `WARP_M`.

    A box is one pixel of consecutive images if `along_images`, and otherwise consecutive columns of
    one image. Under any tap its inputs are then one TMA box, whose zero fill supplies the padding.
    Boxes along the images allow any stride, and waste nothing on small images.
    """

    along_images: bool = True
    box: int = WARP_M

    def boxes(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The grid of boxes that covers the images, rows and columns of an output."""
        images, rows, cols, _ = shape
        if self.along_images:
            return ceil_div(images, self.box), rows, cols
        return images, rows, ceil_div(cols, self.box)

    def first_pixel(self, boxes: FastUnravel, m: int, later: int) -> tuple[int, int, int]:
        """Of a box of the tile at row `m`. Boxes after the last lie beyond the last image."""
        image, row, col = boxes.indices(_i64(m) // self.box + later)
        if self.along_images:
            return int(ox.i64(image) * self.box), row, col
        return image, row, int(ox.i64(col) * self.box)

    def box_last(self, image: T, row: T, col: T) -> tuple[T, T, T]:
        """The order of axes that TMA needs, with the box's own just before the channels."""
        return (row, col, image) if self.along_images else (image, row, col)


class BoxLoader(TmaLoader):
    """The sm90 loader. A is the images in `box_last` order, and B has its filters last."""

    config: BoxConfig

    def __init__(self, window: Window, boxes: FastUnravel, operands: Operands, stages: int) -> None:
        super().__init__(("C", "F"), operands, stages)
        self.window, self.boxes = window, boxes

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.shape[-1] == b.shape[-2] > 0

    @property
    def k_tiles(self) -> int:
        return super().k_tiles * self.b.shape[0] * self.b.shape[1]

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        config, w = self.config, self.b

        def origin(box: int) -> tuple[ox.u32, ...]:
            image, row, col = config.first_pixel(self.boxes, work.m, box)
            return wrapped(image), *map(wrapped, self.window.origin(row, col))

        def load_k_tile(tap: Pair, channel: int) -> None:
            down, right = map(wrapped, self.window.offset(*tap))
            with pipeline.produce(self.stage_bytes) as (stage, barrier):
                for i, (image, row, col) in ox.unroll(enumerate(origins)):
                    pixel = config.box_last(image, row + down, col + right)
                    at = tma_origin(*pixel, wrapped(channel))
                    ox.tma.load(self.a_stages[stage].band(i, config.box), self.a, at, barrier)
                b_slice = self.b_slice(stage)
                n = ox.i64(work.n) + ox.cluster.block_rank * b_slice.shape[1]
                at = tma_origin(*map(wrapped, (*tap, channel)), wrapped(n))
                ox.tma.load(b_slice, w, at, barrier, multicast=config.multicast > 1)

        origins = [origin(i) for i in range(config.m // config.box)]
        for row in range(w.shape[0]):
            for col in range(w.shape[1]):
                for channel in range(0, w.shape[2], self.tile_k):
                    load_k_tile((row, col), channel)


class BoxEpilogue(TmaStoreEpilogue):
    """Stores each warp's rows to the box that they are in. C is in `box_last` order."""

    def __init__(self, context: EpilogueContext, acc: ox.Accumulator, boxes: FastUnravel) -> None:
        super().__init__(context, acc)
        assert isinstance(context.config, BoxConfig)
        self.config, self.boxes = context.config, boxes
        # The broadcast shows ptxas that this is warp-uniform, so it uses uniform registers.
        warp = ox.warp.broadcast(ox.u32(ox.warp.index_in_block()), 0)
        self.warp_m = int(warp % (acc.rows // WARP_M)) * WARP_M

    def store(self, batch: Batch, m: int, n: int) -> None:
        first = _i64(m) + self.warp_m
        *outer, along = self.config.box_last(*self.config.first_pixel(self.boxes, first, 0))
        # The base class adds each warp's offset again.
        super().store(tuple(outer), along + first % self.config.box - self.warp_m, n)


@dataclass(frozen=True)
class GatherConfig(GemmConfig):
    vector: int = 8
    """The channels that one `cp.async` copies."""


class GatherIndex(NamedTuple):
    """Finds the elements of A in dense NHWC images, which are counted in vectors of channels."""

    window: Window
    image: tuple[int, int, int]
    """An image's rows and columns, and the vectors in a pixel."""
    pixels: FastUnravel
    """M as the output's image, row and column."""
    taps: FastUnravel
    """K as a tap's row and column, and a vector."""

    def locate(self, image: int, row: ox.i64, col: ox.i64, vector: int) -> tuple[ox.u32, ...]:
        """A row, a column and a flat index. They wrap, so an origin and an offset can be added."""
        rows, cols, vectors = map(wrapped, self.image)
        y, x = wrapped(row), wrapped(col)
        return y, x, ((wrapped(image) * rows + y) * cols + x) * vectors + wrapped(vector)


class GatherLoader(CpAsyncLoader):
    """The sm80 loader, whose threads gather A from the flat images. B has a column for each filter.

    No row or column of a tile is wasted, however few the channels or the images are.
    """

    config: GatherConfig
    _LANES = 8
    """The threads that share a row of A."""
    _NOWHERE = 2**32 - 1
    """An index beyond the images, from which a gather reads zeros."""

    def __init__(self, index: GatherIndex, operands: Operands, stages: int) -> None:
        super().__init__(("C", "F"), operands, stages)
        self.index, self.vector = index, self.config.vector

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.ndim == 1

    @property
    def k_tiles(self) -> int:
        return ceil_div(len(self.b), self.tile_k)

    def seek(self, work: WorkTile) -> None:
        index, self.n = self.index, int(wrapped(work.n))
        row, self.lane = divmod(ox.block.rank, self._LANES)
        self.rows = [row + first for first in range(0, self.config.m, ox.block.size // self._LANES)]
        # A pixel after the last is in no image, or gives a result that is not stored.
        pixels = [index.pixels.indices(_i64(work.m) + row) for row in self.rows]
        self.origins = [index.locate(n, *index.window.origin(y, x), 0) for n, y, x in pixels]
        ox.grid.wait_for_previous()

    def start(self, k: int) -> None:
        if k < self.k_tiles:
            stage = k % len(self.a_stages)
            self._gather(self.a_stages[stage], k)
            ox.cp_async.load(self.b_stages[stage], self.b, (k * self.tile_k, self.n))
        ox.cp_async.commit()

    def _gather(self, tile: ox.Tile, k: int) -> None:
        index, vectors = self.index, self.tile_k // self.vector
        for first in ox.unroll(range(0, vectors, self._LANES)):
            position = _i64(k) * vectors + first + self.lane
            tap_row, tap_col, vector = index.taps.indices(position)
            down, right, offset = index.locate(0, *index.window.offset(tap_row, tap_col), vector)
            height = wrapped(index.image[0] if position < index.taps.size else 0)
            width, col = wrapped(index.image[1]), (first + self.lane) * self.vector
            for row, (y, x, flat) in ox.unroll(zip(self.rows, self.origins, strict=True)):
                is_inside = (y + down < height) & (x + right < width)
                source = flat + offset if is_inside else ox.u32(self._NOWHERE)
                ox.cp_async.gather(tile, (row, col), self.a, source, self.vector)


class ElementLoader(CooperativeLoader[ox.Mut]):
    """The SIMT loader, for any strides. A thread loads one K of four pixels and of four filters.

    `pixels` covers the first three axes of the output, and `taps` the last three of the weights.
    """

    def __init__(
        self,
        window: Window,
        pixels: FastUnravel,
        taps: FastUnravel,
        operands: Operands,
        stages: int,
    ) -> None:
        self.x, self.w, _, config = operands
        assert self.x.shape[3] == self.w.shape[3]
        self.window, self.pixels, self.taps = window, pixels, taps
        dtype = accumulator_dtype(self.x.dtype)
        self.a_stages, self.b_stages = (simt_stages(stages, config.m, dtype) for _ in "ab")
        line, self.k = divmod(ox.block.rank, SIMT_K)
        self.lines = [line + first for first in range(0, config.m, ox.block.size // SIMT_K)]

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.taps.size, SIMT_K)

    def seek(self, work: WorkTile) -> None:
        # Pixels and filters after the last are clamped, since their results are not stored.
        x, w = self.x, self.w
        pixels = [self.pixels.indices(_i64(work.m) + line) for line in self.lines]
        self.images = [x[min(image, len(x) - 1)] for image, _, _ in pixels]
        self.origins = [self.window.origin(row, col) for _, row, col in pixels]
        self.filters = [w[min(work.n + line, len(w) - 1)] for line in self.lines]

    def start(self, k: int) -> None:
        tap_row, tap_col, channel = self.taps.indices(_i64(k) * SIMT_K + self.k)
        down, right = self.window.offset(tap_row, tap_col)

        def element(array: ox.Array, *pixel: int | ox.i64) -> Any:
            at = tuple(ox.u64(ox.i64(i)) for i in (*pixel, channel))
            is_inside = tap_row < self.w.shape[1] and all(map(operator.lt, at, array.shape))
            return self.a_stages.dtype.type(array[at] if is_inside else 0)

        images = zip(self.images, self.origins, strict=True)
        self.a = tuple(element(image, y + down, x + right) for image, (y, x) in images)
        self.b = tuple(element(weights, tap_row, tap_col) for weights in self.filters)

    def finish(self, k: int) -> None:
        stage = k % len(self.a_stages)
        for line, a, b in ox.unroll(zip(self.lines, self.a, self.b, strict=True)):
            self.a_stages[stage, self.k, line], self.b_stages[stage, self.k, line] = a, b


class PixelEpilogue(Epilogue):
    """Stores a 64 x 64 SIMT tile to an NHWC output with any strides."""

    def __init__(
        self, context: EpilogueContext, acc: ThreadAccumulator, pixels: FastUnravel
    ) -> None:
        self.y, self.acc, self.pixels = context.c, acc, pixels

    def store(self, batch: Batch, m: int, n: int) -> None:
        y, (row,), (col,) = self.y, self.acc.rows, self.acc.cols
        for i in ox.unroll(range(SIMT_VECTOR)):
            if (pixel := m + row + i) < self.pixels.size:
                results = [y.dtype.type(self.acc.values[i, j]) for j in range(SIMT_VECTOR)]
                ox.store_vector(y[self.pixels.indices(pixel)], n + col, results, clip=True)
