"""The sm90 kernel's loader and mainloop for c128, which `mma.sync` multiplies as real blocks.

TMA has no 16-byte elements, so A and B are f64 views, with the two parts of each element in turn
along their contiguous axes. C is complex.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig, Operands
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.loaders import ProducerLoader
from oxide.kernels.gemm.schedulers import WorkTile, broadcast_batch
from oxide.kernels.gemm.sm90_mainloops import Mainloop

_PANEL = LINE_BYTES // 8
"""The f64s in a line of the swizzle."""
_LINES, _QUAD = 8, 4
"""A register of an MMA's operand has so many rows of A or columns of B, and so much of K."""


class C128Config(GemmConfig):
    @property
    def consumers(self) -> int:
        """However short the tile is, since one warp's loads must hide behind another's MMAs."""
        return 2

    @property
    def k_bytes(self) -> int:
        return 2 * LINE_BYTES

    @property
    def ctas_per_sm(self) -> int:
        """Two would spill."""
        return 1


def _in_parts(order: Order, row: int, col: int) -> tuple[int, int]:
    """A shape or an origin in a complex matrix, as one in its f64 view."""
    line, along = oriented(order, row, col)
    return oriented(order, line, 2 * along)


class C128Loader(ProducerLoader):
    """Loads both operands by TMA, each in its own order.

    A panel is only 8 elements wide, and one thread could not keep up with so many. Each takes one.
    """

    def __init__(self, orders: tuple[Order, Order], operands: Operands, stages: int) -> None:
        (self.a, self.b, _, config), self.tile_k = operands, operands.config.k_bytes // VECTOR_BYTES
        assert config.cluster_size == 1
        self.a_stages, self.b_stages = (
            ox.Tiles(stages, _in_parts(order, *shape), ox.f64, order)
            for order, shape in zip(
                orders, [(config.m, self.tile_k), (self.tile_k, config.n)], strict=True
            )
        )
        self.threads = max(_count_panels(self.a_stages[0]), _count_panels(self.b_stages[0]))

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.a.shape[-1], self.a_stages[0].shape[1])

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        mine, tiles = ox.block.rank, (self.a_stages[0], self.b_stages[0])
        counts = [*map(_count_panels, tiles)]
        nbytes = sum(tile.nbytes // n * (mine < n) for tile, n in zip(tiles, counts, strict=True))
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            with pipeline.produce(nbytes) as (stage, barrier):
                k = k_tile * self.tile_k
                sides = (self.a_stages, self.a, (work.m, k)), (self.b_stages, self.b, (k, work.n))
                for (stages, x, at), count in ox.unroll(zip(sides, counts, strict=True)):
                    if mine < count:
                        tile = stages[stage]
                        line, along = oriented(tile.order, *_in_parts(tile.order, *at))
                        corner = oriented(tile.order, line, along + mine * _PANEL)
                        origin = *broadcast_batch(x, work.batch), *corner
                        ox.tma.load(_panel(tile, mine), x, origin, barrier)


def _count_panels(tile: ox.Tile) -> int:
    return oriented(tile.order, *tile.shape)[1] // _PANEL


def _panel(tile: ox.Tile, number: int) -> ox.Tile:
    return tile.band(number, _PANEL) if tile.order == "F" else tile.T.band(number, _PANEL).T


class C128Accumulator:
    """A warp's sums, which an epilogue sees as complex numbers.

    In `parts`, 8 rows of real parts alternate with 8 of imaginary ones, so a thread has both.
    """

    dtype = np.dtype(ox.c128)

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self.parts = shape, ox.WarpAccumulator((2 * shape[0], shape[1]), ox.f64)

    def __iter__(self) -> Iterator[tuple[int, int, ox.c128]]:
        parts = [*self.parts]
        for i in ox.unroll([i for i in range(len(parts)) if i % 4 < 2]):
            (row, col, real), (_, _, imaginary) = parts[i], parts[i + 2]
            yield _complex_row(row), col, ox.c128(complex(real, imaginary))


def _complex_row(row: int) -> int:
    return row // (2 * _LINES) * _LINES + row % _LINES


class C128Mainloop(Mainloop):
    """Each warp runs `mma.sync` on a quarter of its consumer's rows.

    An element of B is a column `(re, im)`, and one of A is a block `((re, -im), (im, re))`. Each is
    one thread's whole share of an MMA's operand, and takes one 16-byte load.
    """

    has_spare_registers = False
    acc: C128Accumulator  # type: ignore[assignment]

    def __init__(
        self, loader: C128Loader, pipeline: ox.Pipeline, config: GemmConfig, consumer: int
    ) -> None:
        self.loader, self.pipeline = loader, pipeline
        self.zero = ox.warp.broadcast(ox.u64(ox.warp.rank), 0)
        self.acc = C128Accumulator((config.m // 4, config.n // 2))
        warp_m, warp_n = divmod(ox.warpgroup.rank // ox.warp.size, 2)
        self.origin = (2 * consumer + warp_m) * self.acc.shape[0], warp_n * self.acc.shape[1]

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        loader, acc, (m, n), mma_k = self.loader, self.acc.parts, self.origin, 2 * _QUAD
        acc.update(lambda value, row, col: 0)
        for _ in range(k_tiles):
            with self.pipeline.consume() as stage:
                a = _Blocks(loader.a_stages[stage], m, self.zero)
                b = _Columns(loader.b_stages[stage], n)
                for k in ox.unroll(range(0, 2 * loader.tile_k, mma_k)):
                    acc.multiply(
                        ox.Fragment.left(a, (0, k), (acc.shape[0], mma_k)),
                        ox.Fragment.right(b, (k, 0), (mma_k, acc.shape[1])),
                    )


def _parts_at(tile: ox.Tile, row: int, col: int) -> tuple[ox.f64, ox.f64]:
    words = [*map(ox.u64, tile.load_chunk(*oriented(tile.order, row, col)))]
    real, imaginary = ((words[i + 1] << ox.u64(32) | words[i]).view(ox.f64) for i in (0, 2))
    return real, imaginary


def _complex_k(k: int) -> int:
    """The lanes of a quad take every other element, and so have no bank conflicts."""
    step = k // (2 * _QUAD)
    return step // 2 * 2 * _QUAD + k % _QUAD * 2 + step % 2


@dataclass(frozen=True)
class _Blocks:
    """A stage of A from row `first`, as a real matrix. LLVM merges the four loads of an element."""

    tile: ox.Tile
    first: int
    zero: ox.u64
    """ptxas cannot see its value. It would build a block of mere copies anew for every MMA."""
    dtype = ox.f64

    def __getitem__(self, key: tuple[int, int]) -> ox.f64:
        row, k = key
        real, imaginary = _parts_at(self.tile, self.first + _complex_row(row), _complex_k(k))
        is_lower = row // _LINES % 2
        if k // _QUAD % 2 == 0:
            return imaginary if is_lower else real
        return ((real if is_lower else -imaginary).view(ox.u64) ^ self.zero).view(ox.f64)


@dataclass(frozen=True)
class _Columns:
    """A stage of B from column `first`, as a real matrix."""

    tile: ox.Tile
    first: int
    dtype = ox.f64

    def __getitem__(self, key: tuple[int, int]) -> ox.f64:
        k, col = key
        real, imaginary = _parts_at(self.tile, _complex_k(k), self.first + col)
        return imaginary if k // _QUAD % 2 else real
