"""The sm90 kernel's loader and mainloop for f32, which split it into bf16s as `bf16x3` describes.

The stages hold plain f32, from any loader. A transform warpgroup splits each stage of B into
tiles of bf16 beside it, and the consumers split A in registers.

While the tensor cores are busy, a warp issues only every third or fourth cycle, and an access to
shared memory takes about 200 cycles. So a consumer splits A between its own wgmmas,
and waits for the next stage while the last of those run.
"""

from collections.abc import Callable
from dataclasses import dataclass

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.gemm import bf16x3
from oxide.kernels.gemm.bf16x3 import HIGH, LOW, MIDDLE, PIECES, Extent, Numbers
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.layouts import Order
from oxide.kernels.gemm.loaders import LoaderFactory, ProducerLoader
from oxide.kernels.gemm.schedulers import WorkTile
from oxide.kernels.gemm.sm90_mainloops import Mainloop

TILE_M, TILE_K = 128, 32
K_TILE_NS = {128: 1200, 64: 850, 32: 680}
"""The time of a K tile on an H200, for each N that a tile may have."""

_WARPS = ox.warpgroup.size // ox.warp.size
_CHUNK = 8
"""The bf16s in 16 bytes."""
_SHARE = 16
"""A transform warp splits so much K of 32 columns at once."""
_QUAD = 4
"""The lanes that share a row of a fragment or an accumulator."""
_LEADING_N = 64
"""The leading product is computed for so many columns at a time, to save registers."""


@dataclass(frozen=True)
class Bf16x3Config(GemmConfig):
    """The K tile has the same length for every N, and `realigns` needs no room."""

    @property
    def k_bytes(self) -> int:
        return TILE_K * 4

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * self.k_bytes


class SplittingLoader(ProducerLoader):
    """Wraps a loader of f32 stages, and splits each stage of B into three K-major tiles of bf16.

    The pieces have the index of their stage, so they are free whenever that has been filled again.
    """

    def __init__(
        self, make_loader: LoaderFactory[ProducerLoader], operands: Operands, stages: int
    ) -> None:
        self.loader = loader = make_loader(operands, stages)
        self.a_stages, self.b_stages = loader.a_stages, loader.b_stages
        self.threads, self.extra_arrivals = loader.threads, loader.extra_arrivals
        shape = TILE_K, operands.config.n
        assert (self.a_stages[0].shape, self.b_stages[0].shape) == ((TILE_M, TILE_K), shape)
        self.pieces = [ox.Tiles(stages, shape, ox.bf16, "F") for _ in PIECES]
        self.extents = ox.shared((stages, 2 * _WARPS), ox.u32)
        """What each transform warp has found in each stage."""
        self.is_split = ox.MBarriers(stages, _WARPS)

    @property
    def k_tiles(self) -> int:
        return self.loader.k_tiles

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        self.loader.load(work, pipeline)

    def transform(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        """Each thread splits the same part of one column in every K tile."""
        # The broadcast shows ptxas that the index is warp-uniform, so it uses uniform registers.
        warp = int(ox.warp.broadcast(ox.u32(ox.warp.index_in_block()), 0) % _WARPS)
        total = self.b_stages[0].shape[1] // ox.warp.size * (TILE_K // _SHARE)
        count, size = ceil_div(total, _WARPS), ox.f32(0)
        shares = [(warp * count + i) % total for i in range(count)]
        for _ in range(work.k_tiles):
            with pipeline.consume(sync=False) as stage:
                extent = Extent.empty()
                if warp * count < total:
                    loaded = [self._load(stage, share) for share in shares]
                    for share, numbers in ox.unroll(zip(shares, loaded, strict=True)):
                        extent = extent.join(self._split(numbers, stage, share))
                ox.fence_async()
                size += extent.greatest
                if extent.is_wide | extent.may_dominate(size):
                    column = [x for share in shares for x in self._load(stage, share)]
                    if extent.is_wide | bf16x3.dominates(column, extent.line_sum(column, size)):
                        extent = Extent.unsuitable()
                extent = Extent(ox.warp.reduce(min, extent.least), ox.warp.reduce(max, extent.most))
                if ox.warp.rank == 0:
                    ox.store_vector(self.extents[stage], 2 * warp, extent)
                ox.warp.sync()
                if ox.warp.rank == 0:
                    self.is_split[stage].arrive()

    def extent(self, stage: int) -> Extent:
        """Of all that was split in a stage."""
        words = ox.load_vector(self.extents[stage], 0, 2 * _WARPS)
        return Extent(min(words[::2]), max(words[1::2]))

    def _load(self, stage: int, share: int) -> Numbers:
        """Each lane takes one column of a share."""
        (across, down), col = divmod(share, TILE_K // _SHARE), ox.warp.rank
        b = bf16x3.columns(self.b_stages[stage], across, ox.warp.size)
        if b.order == "C":
            return tuple(b.band(down, _SHARE)[k, col] for k in range(_SHARE))
        chunks = [b.load_chunk(col, down * _SHARE // 4 + i) for i in range(_SHARE // 4)]
        return tuple(word.view(ox.f32) for chunk in chunks for word in chunk)

    def _split(self, numbers: Numbers, stage: int, share: int) -> Extent:
        across, down = divmod(share, TILE_K // _SHARE)
        order, extent = _k_order(self.a_stages[0].order), Extent.empty()
        for first in ox.unroll(range(0, _SHARE, _CHUNK)):
            rest = tuple(numbers[first + k] for k in order)
            for piece in ox.unroll(PIECES):
                pairs = bf16x3.rounded(rest)
                tile = bf16x3.columns(self.pieces[piece][stage], across, ox.warp.size)
                chunk = (down * _SHARE + first) // _CHUNK
                tile.store_chunk(ox.warp.rank, chunk, [pair.bits for pair in pairs])
                if piece == HIGH:
                    extent = extent.join(Extent.of(rest, pairs))
                rest = bf16x3.remainders(rest, pairs)
        return extent


class Bf16x3Mainloop(Mainloop):
    """`acc` gathers the corrections, until `totals` is added to it at the end.

    Each warp decides for itself whether a K tile suits the split. All four must issue every
    wgmma, so one that decides against drops what they give.
    """

    has_spare_registers = False
    transforms = True

    @staticmethod
    def transform(loader: SplittingLoader, work: WorkTile, pipeline: ox.Pipeline) -> None:
        loader.transform(work, pipeline)

    @staticmethod
    def shared_bytes(config: GemmConfig) -> int:
        pieces = len(PIECES) * TILE_K * config.n * 2
        return config.stages(0) * config.stage_bytes // (config.stage_bytes + pieces) * pieces

    def __init__(
        self, loader: SplittingLoader, pipeline: ox.Pipeline, config: GemmConfig, consumer: int
    ) -> None:
        super().__init__(loader, pipeline, config, consumer)
        self.loader, self.parity = loader, ox.u32(0)
        self.totals = bf16x3.Totals(self.acc)
        self.rows = bf16x3.FragmentLines(2)

    def run(self, k_tiles: int, overlap: Callable[[int], None]) -> None:
        self.totals.restart()
        self.rows.restart()
        for k in range(k_tiles):
            with self.pipeline.consume(sync=False, wait=False) as stage:
                if k == 0:
                    self.loader.is_split[stage].wait(self.parity)
                self._k_tile(stage, k + 1 < k_tiles, bf16x3.is_promotion_due(k))
                ox.warp.sync()
            overlap(k)
        self.totals.finish()

    def _k_tile(self, stage: int, has_more: bool, is_due: bool) -> None:
        """If there `has_more`, this also waits until the next stage has been split."""
        a = self.a[stage].band(self.consumer, self.acc.rows)
        rows, b_extent = _rows_of(a), self.loader.extent(stage)
        pairs = tuple(map(bf16x3.rounded, rows))
        needs_f64 = ox.warp.any(not self.rows.extent(rows, pairs).suits(b_extent))
        if needs_f64 | is_due:
            self.totals.take_corrections()

        def next_piece() -> ox.Fragment:
            nonlocal rows, pairs
            rows = tuple(map(bf16x3.remainders, rows, pairs))
            pairs = tuple(map(bf16x3.rounded, rows))
            return ox.Fragment.of_pairs(pairs, ox.warpgroup)

        def promote(part: int, pending: int) -> None:
            leading.wait(pending)
            if not needs_f64:
                self.totals.add(leading, part)

        acc, b = self.acc, [tiles[stage] for tiles in self.loader.pieces]
        high = ox.Fragment.of_pairs(pairs, ox.warpgroup)
        leading = ox.Accumulator(min(acc.cols, _LEADING_N))
        has_two = acc.cols > leading.cols
        leading.multiply(high, bf16x3.columns(b[HIGH], 0, leading.cols), False)
        acc.multiply(high, b[LOW])
        middle = next_piece()
        acc.multiply(middle, b[HIGH])
        promote(0, pending=2)
        if has_two:
            leading.multiply(high, bf16x3.columns(b[HIGH], 1, leading.cols), False)
        acc.multiply(high, b[MIDDLE])
        acc.multiply(next_piece(), b[HIGH])
        acc.multiply(middle, b[MIDDLE])
        is_last = stage == len(self.a) - 1
        self.parity ^= ox.u32(is_last)
        if has_more:
            self.loader.is_split[0 if is_last else stage + 1].wait(self.parity)
        if has_two:
            promote(1, pending=3)
        # The broadcast spares the f64 MMAs their participation checks.
        takes_f64 = ox.warp.broadcast(needs_f64, 0)
        acc.wait()
        if takes_f64:
            self.totals.add_in_f64(a, self.b[stage])
            self.totals.drop_corrections()
            ox.fence_async()


def _k_order(a_order: Order) -> list[int]:
    """Each 8 along K, as a quad's lanes load them from A in pairs, without bank conflicts.

    They count as being in that order, so B is permuted to match.
    """
    return [k if a_order == "F" else k // 2 + k % 2 * _QUAD for k in range(_CHUNK)]


def _rows_of(a: ox.Tile) -> tuple[Numbers, ...]:
    """This thread's part of its two rows, in `_k_order`."""
    source = a if a.order == "C" else _PairedK(a)
    numbers = tuple(x for *_, x in ox.Fragment.left(source, (0, 0), a.shape, ox.warpgroup))
    return numbers[::2], numbers[1::2]


@dataclass(frozen=True)
class _PairedK:
    """An M-major tile of A, from which a fragment takes the `_k_order` for that."""

    tile: ox.Tile
    dtype = ox.f32

    def __getitem__(self, key: tuple[int, int]) -> ox.f32:
        row, k = key
        paired = k // _CHUNK * _CHUNK + k % _QUAD * 2 + k // _QUAD % 2
        return ox.f32(bf16x3.Elements(self.tile, ox.f32)[row, paired])
