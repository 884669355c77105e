"""The sm80 kernel's mainloop for f32, which splits it into bf16s as `bf16x3` describes."""

import functools
from collections.abc import Callable

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.gemm import bf16x3
from oxide.kernels.gemm.bf16x3 import HIGH, LOW, MIDDLE, Extent, Numbers, Pairs
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.loaders import CooperativeLoader
from oxide.kernels.gemm.sm80 import WarpMma

_CORRECTIONS = (HIGH, LOW), (LOW, HIGH), (MIDDLE, MIDDLE), (HIGH, MIDDLE), (MIDDLE, HIGH)
"""Each is a piece of A and a piece of B."""
_SUBTILE = 8


class Bf16x3WarpMma(WarpMma):
    """Each warp splits its parts of both operands in registers.

    `acc` gathers the corrections, until `totals` is added to it at the end.
    """

    def __init__(self, config: GemmConfig, dtype: DType) -> None:
        super().__init__(config, dtype)
        self.totals = bf16x3.Totals(self.acc, ox.warp.size)
        self.rows, self.cols = (bf16x3.FragmentLines(n // _SUBTILE) for n in self.acc.shape)

    def run(self, loader: CooperativeLoader[ox.Tiles], k_tiles: int, stages: int) -> None:
        self.totals.restart()
        for k in range(k_tiles):
            loader.finish(k)
            load_ahead = functools.partial(loader.start, k + stages - 1)
            self.multiply(loader.a_stages[k % stages], loader.b_stages[k % stages], load_ahead)
            if bf16x3.is_promotion_due(k):
                self.totals.take_corrections()
        self.totals.finish()

    def multiply(self, a: ox.Tile, b: ox.Tile, overlap: Callable[[], None]) -> None:
        ox.block.sync()
        (m, n), (height, width) = self.origin, self.acc.shape
        rows, cols = _lines(a.band(m // height, height)), _lines(b.T.band(n // width, width))
        overlap()
        a_high, b_high = tuple(map(bf16x3.rounded, rows)), tuple(map(bf16x3.rounded, cols))
        least, most = self.cols.extent(cols, b_high)
        b_extent = Extent(ox.warp.reduce(min, least), ox.warp.reduce(max, most))
        # The broadcast spares the MMAs their participation checks.
        if ox.warp.broadcast(ox.warp.all(self.rows.extent(rows, a_high).suits(b_extent)), 0):
            left, right = _pieces(rows, a_high), _pieces(cols, b_high)
            leading = ox.WarpAccumulator(self.acc.shape)
            leading.multiply(left[HIGH], right[HIGH].T)
            self.totals.add(leading)
            for of_a, of_b in ox.unroll(_CORRECTIONS):
                self.acc.multiply(left[of_a], right[of_b].T)
        else:
            self.totals.add_in_f64(a, b, self.origin)


def _lines(tile: ox.Tile) -> tuple[Numbers, ...]:
    """This thread's part of each of its rows. A and B get the same order along K."""
    source = tile if tile.order == "C" else bf16x3.Elements(tile, ox.f32)
    numbers, count = (
        tuple(x for *_, x in ox.Fragment.left(source, (0, 0), tile.shape)),
        tile.shape[0] // _SUBTILE,
    )
    return tuple(numbers[i::count] for i in range(count))


def _pieces(lines: tuple[Numbers, ...], pairs: tuple[Pairs, ...]) -> list[ox.Fragment]:
    pieces = [ox.Fragment.of_pairs(pairs)]
    for _ in ox.unroll((MIDDLE, LOW)):
        lines = tuple(map(bf16x3.remainders, lines, pairs))
        pairs = tuple(map(bf16x3.rounded, lines))
        pieces.append(ox.Fragment.of_pairs(pairs))
    return pieces
