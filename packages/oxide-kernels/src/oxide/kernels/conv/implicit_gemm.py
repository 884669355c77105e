"""The loaders and epilogues that make the GEMM kernels convolve, with no im2col buffer.

M runs over the output's pixels, N over the filters, and K over the channels of each tap in turn.
Coordinates are i64, u32 or u64, which wrap and so have no overflow checks. As an unsigned number, a
coordinate in the padding before an image is beyond any length.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import FastUnravel, ceil_div
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import WARP_M, EpilogueContext, TmaStoreEpilogue
from oxide.kernels.gemm.layouts import tma_origin, wrapped
from oxide.kernels.gemm.loaders.cp_async import CpAsyncLoader
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import Batch, WorkTile

Pair = tuple[int, int]
Place = tuple[ox.u32, ...]
"""A row, a column and a flat index. They wrap, so an origin and an offset can be added."""
T = TypeVar("T")

_BELOW = 2**31
"""An offset that takes any row of a padded image out of the image."""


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

    @property
    def transposed(self) -> "Window":
        return Window(self.stride[::-1], self.padding[::-1], self.dilation[::-1])


def as_i64(number: int) -> Any:
    """An i64, in a place where an `int` is expected."""
    return ox.i64(number)


@dataclass(frozen=True)
class BoxConfig(GemmConfig):
    """For TMA, the rows of a tile are boxes of `box` pixels, which is a multiple of 8.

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
        image, row, col = boxes.indices(as_i64(m) // self.box + later)
        if self.along_images:
            return int(ox.i64(image) * self.box), row, col
        return image, row, int(ox.i64(col) * self.box)

    def pixel(self, boxes: FastUnravel, m: int) -> tuple[ox.u32, ...]:
        """The output's image, row and column for row `m` of the GEMM."""
        (image, row, col), within = (
            map(wrapped, self.first_pixel(boxes, m, 0)),
            wrapped(m) % self.box,
        )
        return (image + within, row, col) if self.along_images else (image, row, col + within)

    def box_last(self, image: T, row: T, col: T) -> tuple[T, T, T]:
        """The order of axes that TMA needs, with the box's own just before the channels."""
        return (row, col, image) if self.along_images else (image, row, col)


class BoxLoader(TmaLoader):
    """The sm90 loader. A is the images in `box_last` order, and B has its filters last."""

    config: BoxConfig

    def __init__(self, window: Window, boxes: FastUnravel, operands: Operands, stages: int) -> None:
        super().__init__(("C", "F"), operands, stages)
        self.window, self.boxes = window, boxes
        count = self.config.m // self.config.box
        # One thread has not the registers for the origins of more boxes.
        self.threads = count if self.config.box < WARP_M else 1

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.shape[-1] == b.shape[-2] > 0

    @property
    def k_tiles(self) -> int:
        return super().k_tiles * self.b.shape[0] * self.b.shape[1]

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        config, w, rank = self.config, self.b, ox.block.rank % self.threads
        mine = [rank + first for first in range(0, config.m // config.box, self.threads)]
        nbytes = self.a_stages[0].nbytes // self.threads + self.b_stages[0].nbytes * (rank == 0)

        def origin(box: int) -> tuple[ox.u32, ...]:
            image, row, col = config.first_pixel(self.boxes, work.m, box)
            return wrapped(image), *map(wrapped, self.window.origin(row, col))

        def load_k_tile(tap: Pair, channel: int) -> None:
            down, right = map(wrapped, self.window.offset(*tap))
            with pipeline.produce(nbytes) as (stage, barrier):
                for i, (image, row, col) in ox.unroll(zip(mine, origins, strict=True)):
                    pixel = config.box_last(image, row + down, col + right)
                    at = tma_origin(*pixel, wrapped(channel))
                    ox.tma.load(self.a_stages[stage].band(i, config.box), self.a, at, barrier)
                if rank == 0:
                    b_slice = self.b_slice(stage)
                    n = ox.i64(work.n) + ox.cluster.block_rank * b_slice.shape[1]
                    at = tma_origin(*map(wrapped, (*tap, channel)), wrapped(n))
                    ox.tma.load(b_slice, w, at, barrier, multicast=config.multicast > 1)

        origins = [origin(i) for i in mine]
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
        first = as_i64(m) + self.warp_m
        *outer, along = self.config.box_last(*self.config.first_pixel(self.boxes, first, 0))
        # The base class adds each warp's offset again.
        super().store(tuple(outer), along + first % self.config.box - self.warp_m, n)


@dataclass(frozen=True)
class GatherConfig(GemmConfig):
    vector: int = 8
    """The channels that one `cp.async` copies."""

    def pixel(self, pixels: FastUnravel, m: int) -> tuple[ox.u32, ...]:
        """The output's image, row and column for row `m` of the GEMM."""
        return tuple(map(wrapped, pixels.indices(m)))


class GatherIndex(NamedTuple):
    """Finds the elements of A in dense images, which are counted in vectors of channels."""

    window: Window
    image: Pair
    """An image's rows and columns."""
    strides: tuple[int, ...]
    """From one image, row, column and vector to the next."""
    pixels: FastUnravel
    """M as the output's image, row and column."""
    taps: FastUnravel
    """K as a tap's row and column, and a vector."""

    @staticmethod
    def of(
        x: rt.ArrayView, taps: tuple[int, ...], output: tuple[int, ...], window: Window, vector: int
    ) -> "GatherIndex":
        *outer, inner = (stride // x.dtype.itemsize for stride in x.strides)
        strides = *(stride // vector for stride in outer), inner
        unravels = FastUnravel.of(output[:3]), FastUnravel.of(taps)
        return GatherIndex(window, (x.shape[1], x.shape[2]), strides, *unravels)

    def origin(self, m: int) -> Place:
        """Of row `m` of A. One after the last is in no image, or gives a result that is dropped."""
        image, row, col = self.pixels.indices(m)
        return self._place(image, *self.window.origin(row, col), 0)

    def offset(self, k: int, is_nchw: bool = False) -> Place:
        """Of vector `k` along K, whose taps are innermost if `is_nchw`."""
        at = self.taps.indices(k)
        row, col, vector = (*at[1:], at[0]) if is_nchw else at
        down, *others = self._place(0, *self.window.offset(row, col), vector)
        return (down if k < self.taps.size else ox.u32(_BELOW)), *others

    def source(self, origin: Place, offset: Place) -> ox.u32:
        """The vector to gather, which is beyond the images if zeros are to be read."""
        row, col, flat = map(operator.add, origin, offset)
        is_inside = (row < wrapped(self.image[0])) & (col < wrapped(self.image[1]))
        return flat if is_inside else ~ox.u32(0)

    def _place(self, *at: int | ox.i64) -> Place:
        flat = sum(wrapped(i) * wrapped(step) for i, step in zip(at, self.strides, strict=True))
        return wrapped(at[1]), wrapped(at[2]), ox.u32(flat)


class GatherLoader(CpAsyncLoader):
    """The sm80 loader, whose threads gather A from the flat images. B has a column for each filter.

    No row or column of a tile is wasted, however few the channels or the images are.
    """

    config: GatherConfig
    _LANES = 8
    """The threads that share a row of A."""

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
        self.origins = [index.origin(as_i64(work.m) + row) for row in self.rows]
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
            offset = index.offset(as_i64(k) * vectors + first + self.lane)
            col = (first + self.lane) * self.vector
            for row, origin in ox.unroll(zip(self.rows, self.origins, strict=True)):
                source = index.source(origin, offset)
                ox.cp_async.gather(tile, (row, col), self.a, source, self.vector)
