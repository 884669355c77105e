"""The sm90 kernel's loader for operands of 4-byte elements whose lines are not 16-byte aligned."""

import oxide.lang as ox
from oxide.kernels.gemm.layouts import oriented
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import WorkTile, matrix_at

_WARPS = ox.warpgroup.size // ox.warp.size
_BAND = 8
"""The lines after which the swizzle repeats."""


class WordLoader(TmaLoader):
    """The producer warpgroup copies the operands that the config `realigns`, by one `cp.async` for
    each element. TMA loads any other."""

    threads = ox.warpgroup.size

    @property
    def extra_arrivals(self) -> int:  # type: ignore[override]
        return 2 - len(self.config.realigns)

    def prefetch_descriptors(self) -> None:
        if self.extra_arrivals:
            (self.tma_b if self.config.realigns == "a" else self.tma_a).prefetch_descriptor()

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        realigns = self.config.realigns
        for k_tile in range(work.k_first, work.k_first + work.k_tiles):
            with pipeline.produce() as (stage, barrier):
                k = k_tile * self.tile_k
                if self.extra_arrivals and ox.block.rank == 0:
                    tma, first = (self.tma_b, work.n) if realigns == "a" else (self.tma_a, work.m)
                    barrier.arrive(tma.nbytes(first))
                    tma.load(stage, work.batch, first, k, barrier)
                if "a" in realigns:
                    _copy(self.a_stages[stage], matrix_at(self.a, work.batch), work.m, k)
                if "b" in realigns:
                    _copy(self.b_stages[stage], matrix_at(self.b, work.batch), k, work.n)


def _copy(tile: ox.Tile, matrix: ox.Array, row: int, col: int) -> None:
    """Each warp takes 32 elements of each line in a band at a time."""
    first_line, start = oriented(tile.order, row, col)
    lines, tile = (matrix, tile) if tile.order == "C" else (matrix.T, tile.T)
    bands, panels = tile.shape[0] // _BAND, tile.shape[1] // ox.warp.size
    # The broadcast keeps this loop rolled, and so its addresses within the producer's registers.
    warp = int(ox.warp.broadcast(ox.u32(ox.warp.index_in_block()), 0))
    for part in range(warp, bands * panels, _WARPS):
        panel, band = divmod(part, bands)
        target = tile.T.band(panel, ox.warp.size).T.band(band, _BAND)
        line, at = first_line + band * _BAND, start + panel * ox.warp.size + ox.warp.rank
        inside = lines[line : line + _BAND]
        if len(inside) == _BAND:
            for i in ox.unroll(range(_BAND)):
                ox.cp_async.gather(target, (i, ox.warp.rank), inside[i], at, 1)
            continue
        for i in range(min(len(inside), _BAND)):
            ox.cp_async.gather(target, (i, ox.warp.rank), inside[i], at, 1)
        for i in range(len(inside), _BAND):
            ox.cp_async.gather(target, (i, ox.warp.rank), lines[0], -1, 1)
