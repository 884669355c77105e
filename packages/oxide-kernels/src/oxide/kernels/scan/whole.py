"""The running sum of a whole array: one pass over memory, and the same bits on every run.

One block stays on each multiprocessor, and the blocks take tiles in turn, in waves. A tile waits
in shared memory for `LAG` steps between being summed and being scanned. Its total is published at
once, so by then a spare warp of each block has all that came before it, and adds them up in a
fixed order. No result depends on which block was faster, as it does with look-back.
"""

import operator
from typing import Any

import oxide.lang as ox
from oxide.kernels.indexing import divide_up, load_run

WORKERS = 16
"""The warps that sum and scan. One more fetches tiles and trades totals with the other blocks."""
WIDTH = 4
"""The adjacent elements that a thread handles at once."""
ROW = ox.warp.size * WIDTH
STAGES = 6
LAG = 3
MAX_TILE_BYTES = 32 * 1024
MAX_ROWS = 4
SPARE_BYTES = 2048
"""Shared memory for all but the tiles."""
PUBLISHED = 1 << 32


def rows_per_warp(itemsize: int, shared_bytes: int) -> int:
    tile_bytes = min(MAX_TILE_BYTES, (shared_bytes - SPARE_BYTES) // STAGES)
    return max(1, min(MAX_ROWS, tile_bytes // (WORKERS * ROW * itemsize)))


def publish(board: Any, tile: int, total: Any) -> None:
    """Each word carries its own flag with 32 bits of the total, and so needs no fence."""
    bits = ox.i64(total.view(ox.i64 if total.itemsize == 8 else ox.u32))
    for word in ox.unroll(range(total.itemsize // 4)):
        ox.atomic.store(board, (tile, word), PUBLISHED | int(ox.u32(bits >> 32 * word)))


def look_up(cells: list[Any], zero: Any) -> tuple[Any, bool]:
    """A tile's total, and whether it has been published yet."""
    words = [ox.atomic.load(cell, ()) for cell in cells]
    bits = ox.u32(words[0]) if len(words) == 1 else words[1] << 32 | ox.u32(words[0])
    return bits.view(zero.dtype), bool(min(words) >= PUBLISHED)


def wave_totals(board: Any, first: int, reach: int, zero: Any) -> tuple[Any, Any]:
    """For a warp: the sums of a wave's tiles before this block's, and of all of them."""
    blocks = [ox.warp.rank + ox.warp.size * k for k in range(reach)]
    last = min(first + ox.grid_dim.x, len(board)) - 1
    # Indexed ahead of the loop, so that no bounds check comes between the loads and stalls them.
    words = range(zero.itemsize // 4)
    entries = [[board[min(first + block, last), word, ...] for word in words] for block in blocks]
    while True:
        found = [look_up(cells, zero) for cells in entries]
        if ox.warp.all(all(is_there for _, is_there in found)):
            break
    before = whole = zero
    for block, (total, _) in zip(blocks, found, strict=True):
        before += total if block < ox.block_idx.x else zero
        whole += total if first + block <= last else zero
    return ox.warp.reduce(operator.add, before), ox.warp.reduce(operator.add, whole)


class Ring:
    """This block's tiles on their way through shared memory. Step `n` has its `n`th tile."""

    def __init__(self, x: ox.Array, rows: int, by_tma: bool) -> None:
        self.x, self.rows, self.length = x, rows, WORKERS * rows * ROW
        self.buffers = ox.shared((STAGES, self.length), x.dtype)
        self.arrivals = ox.MBarriers(STAGES) if by_tma else None

    def tile(self, step: int) -> int:
        return step * ox.grid_dim.x + ox.block_idx.x

    def comes_by_tma(self, step: int) -> bool:
        return (self.tile(step) + 1) * self.length <= self.x.size

    def offsets(self) -> list[int]:
        """Where this thread's runs lie in a tile."""
        first = ox.warp.index_in_block() * self.rows * ROW + ox.warp.rank * WIDTH
        return [first + row * ROW for row in range(self.rows)]

    def fetch(self, step: int) -> None:
        if self.arrivals is not None and self.comes_by_tma(step):
            start, arrival = self.tile(step) * self.length, self.arrivals[step % STAGES]
            arrival.arrive(expect_bytes=self.length * self.x.itemsize)
            ox.tma.load_run(
                self.buffers[step % STAGES], self.x[start : start + self.length], arrival
            )

    def receive(self, step: int) -> None:
        if self.arrivals is not None and self.comes_by_tma(step):
            self.arrivals[step % STAGES].wait(step // STAGES)
            return
        runs = [
            load_run(self.x, self.tile(step) * self.length + at, WIDTH) for at in self.offsets()
        ]
        for at, run in zip(self.offsets(), runs, strict=True):
            ox.store_vector(self.buffers[step % STAGES], at, run)

    def runs(self, step: int, term: Any, accumulator: Any) -> list[list[Any]]:
        buffer = self.buffers[step % STAGES]
        return [
            [accumulator.type(term.type(value)) for value in ox.load_vector(buffer, at, WIDTH)]
            for at in self.offsets()
        ]


def scan_runs(runs: list[list[Any]], carry: Any, out: ox.Mut, starts: list[int]) -> None:
    """For a warp: scan its rows of a tile, given the sum of all before them."""
    for run, start in zip(runs, starts, strict=True):
        for k in ox.unroll(range(1, WIDTH)):
            run[k] = run[k - 1] + run[k]
        through = ox.warp.scan(operator.add, run[-1])
        earlier = ox.warp.shuffle_up(through, 1)
        before = carry + earlier if ox.warp.rank > 0 else carry
        ox.store_vector(out, start, [out.dtype.type(before + value) for value in run], clip=True)
        carry += ox.warp.broadcast(through, ox.warp.size - 1)


@ox.kernel(block=(WORKERS + 1) * ox.warp.size, min_blocks=1, negative_indices=False)
def scan_tiles(
    x: ox.Array,
    out: ox.Mut,
    board: ox.Mut[ox.i64],
    accumulator: ox.Const[Any],
    rows: ox.Const[int],
    reach: ox.Const[int],
    by_tma: ox.Const[bool],
) -> None:
    """`board` has a zeroed row for each tile. There are at most `32 * reach` blocks."""
    assert len(board) < 2**28  # So that no position can overflow.
    ox.grid.require_resident()
    zero = accumulator.type(-0.0)  # Adding this changes nothing, not even the sign of a zero.
    ring = Ring(x, rows, by_tma)
    warp_totals, tile_carry = ox.shared((STAGES, WORKERS), accumulator), ox.shared(2, accumulator)
    warp, lane = ox.warp.index_in_block(), ox.warp.rank
    steps = divide_up(len(board) - ox.block_idx.x, ox.grid_dim.x)

    def sum_of_warps(step: int, count: int) -> Any:
        return ox.warp.reduce(
            operator.add, warp_totals[step % STAGES, lane] if lane < count else zero
        )

    if warp == WORKERS and lane == 0:
        for step in range(STAGES):
            ring.fetch(step)
    waves_total = zero
    for summing in range(steps + LAG):
        scanning = summing - LAG
        if warp < WORKERS and summing < steps:
            ring.receive(summing)
            values = (value for run in ring.runs(summing, out.dtype, accumulator) for value in run)
            total = ox.warp.reduce(operator.add, sum(values, zero))
            if lane == 0:
                warp_totals[summing % STAGES, warp] = total
        elif warp == WORKERS and scanning >= 0:
            before, whole = wave_totals(board, scanning * ox.grid_dim.x, reach, zero)
            if lane == 0:
                tile_carry[scanning % 2] = waves_total + before
            waves_total += whole
        ox.block.sync()
        if warp < WORKERS and scanning >= 0:
            carry = tile_carry[scanning % 2] + sum_of_warps(scanning, warp)
            starts = [ring.tile(scanning) * ring.length + at for at in ring.offsets()]
            scan_runs(ring.runs(scanning, out.dtype, accumulator), carry, out, starts)
        elif warp == WORKERS:
            total = sum_of_warps(summing, WORKERS) if summing < steps else zero
            if lane == 0 and summing < steps:
                publish(board, ring.tile(summing), total)
            # The barrier shows that the workers have finished with the tile before this one.
            if lane == 0 and scanning > 0:
                ring.fetch(scanning - 1 + STAGES)
