"""The loaders and epilogues that make the GEMM kernels convolve, with no im2col buffer.

M runs over the output's pixels, N over the filters, and K over the channels of each tap in turn.
Coordinates are i64, u32 or u64, which wrap and so have no overflow checks. As an unsigned number, a
coordinate in the padding before an image is beyond any length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import FastUnravel, ceil_div
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.epilogues import WARP_M, EpilogueContext, TmaStoreEpilogue
from oxide.kernels.gemm.layouts import tma_origin, wrapped
from oxide.kernels.gemm.loaders.cp_async import CpAsyncLoader
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import Batch, WorkTile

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
    """The sm90 loader. A is the images in `box_last` order, and B has its filters last.

    A box has no stride of its own. So for boxes along strided columns, A has a fifth axis before
    the columns, for the remainder of a column by the stride.
    """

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
        config, window, has_phases = self.config, self.window, self.a.ndim == 5
        rank = ox.block.rank % self.threads
        mine = [rank + first for first in range(0, config.m // config.box, self.threads)]

        def origin(box: int) -> tuple[ox.u32, ...]:
            image, row, col = config.first_pixel(self.boxes, work.m, box)
            top, left = window.origin(row, col)
            return wrapped(image), wrapped(top), wrapped(col if has_phases else left)

        origins = [origin(box) for box in mine]
        nbytes = self.a_stages[0].nbytes // self.threads + self.b_stages[0].nbytes * (rank == 0)
        for tap, channel in self._taps_and_channels(work):
            down, right = map(wrapped, window.offset(*tap))
            if has_phases:
                shift = (right - wrapped(window.padding[1])).view(ox.i32)
                right, phase = map(wrapped, divmod(shift, ox.i32(max(self.a.shape[2], 1))))
            with pipeline.produce(nbytes) as (stage, barrier):
                for box, (image, row, col) in ox.unroll(zip(mine, origins, strict=True)):
                    *outer, along = config.box_last(image, row + down, col + right)
                    at = tma_origin(
                        *outer, *([phase] if has_phases else []), along, wrapped(channel)
                    )
                    ox.tma.load(self.a_stages[stage].band(box, config.box), self.a, at, barrier)
                if rank == 0:
                    b_slice = self.b_slice(stage)
                    n = ox.i64(work.n) + config.cluster_position()[0] * b_slice.shape[1]
                    at = tma_origin(*map(wrapped, (*tap, channel)), wrapped(n))
                    ox.tma.load(b_slice, self.b, at, barrier, multicast=config.multicast > 1)

    def _taps_and_channels(self, work: WorkTile) -> Iterator[tuple[Pair, int]]:
        rows, cols, channels, _ = self.b.shape
        if self.config.split_k == 1:
            for row in range(rows):
                for col in range(cols):
                    for channel in range(0, channels, self.tile_k):
                        yield (row, col), channel
            return
        for k in range(work.k_first, work.k_first + work.k_tiles):
            tap, tile = divmod(wrapped(k), max(wrapped(super().k_tiles), 1))
            row, col = map(int, divmod(tap, max(wrapped(cols), 1)))
            # After the last tap both operands must be zeros, or an infinity would give a NaN.
            yield (row, col), (int(tile) if row < rows else super().k_tiles) * self.tile_k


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
        pixels = [index.pixels.indices(as_i64(work.m) + row) for row in self.rows]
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
            position = as_i64(k) * vectors + first + self.lane
            tap_row, tap_col, vector = index.taps.indices(position)
            down, right, offset = index.locate(0, *index.window.offset(tap_row, tap_col), vector)
            height = wrapped(index.image[0] if position < index.taps.size else 0)
            width, col = wrapped(index.image[1]), (first + self.lane) * self.vector
            for row, (y, x, flat) in ox.unroll(zip(self.rows, self.origins, strict=True)):
                is_inside = (y + down < height) & (x + right < width)
                source = flat + offset if is_inside else ox.u32(self._NOWHERE)
                ox.cp_async.gather(tile, (row, col), self.a, source, self.vector)
