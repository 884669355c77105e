"""A scan of one long sequence: one pass over memory, and the same bits on every run.

One block stays on each multiprocessor, and the blocks take tiles in turn, in waves. A tile waits
in shared memory for `LAG` steps between being totalled and being scanned. Its total is published
at once, so by then a spare warp of each block has all that came before it, and combines them in a
fixed order. No result depends on which block was faster, as it does with look-back.
"""

import oxide.lang as ox
from oxide.kernels.collective import tile_status as exchange
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.scan import runs, tuning
from oxide.kernels.scan.line_ends import LineEnds
from oxide.kernels.scan.ring import Ring, RingShape
from oxide.kernels.scan.rules import Restarting, Rule, Value
from oxide.kernels.scan.runs import Arrays

_PUBLISHED = 1


def entry_words(rule: Rule, line: int | None) -> int:
    return exchange.count_words((rule if line is None else Restarting(rule)).identity)


def wave_totals(rule: Rule, board: ox.Mut, wave: int, reach: int) -> tuple[Value, Value]:
    """For a warp: the totals of a wave's tiles before this block's, and of all of them."""
    lane, first = ox.warp.rank, wave * ox.grid_dim.x
    # Adjacent lanes read adjacent entries only if the order is free: else each folds its own.
    blocks = [lane + ox.warp.size * k if rule.commutes else lane * reach + k for k in range(reach)]
    last = min(first + ox.grid_dim.x, len(board)) - 1
    entries = [board[min(first + block, last)] for block in blocks]
    found = exchange.wait_for(entries, rule.identity, _PUBLISHED, agree=ox.warp.all)
    totals = list(zip(blocks, found, strict=True))
    before = [total if block < ox.block_idx.x else rule.identity for block, total in totals]
    whole = [total if first + block <= last else rule.identity for block, total in totals]
    return rule.warp_total(rule.fold(before)), rule.warp_total(rule.fold(whole))


class Reader:
    """Goes through a block's tiles, once and in order."""

    def __init__(self, ring: Ring, rule: Rule, line: int | None, exclusive: bool) -> None:
        self.ring, self.rule = ring, rule
        self.ends = None if line is None else LineEnds(ring, line, exclusive)

    def read(self, step: int) -> list[list[Value]]:
        tile = self.ring.terms(step, self.rule)
        return tile if self.ends is None else self.ends.mark(self.rule, tile)


@ox.kernel(block=(tuning.WORKERS + 1) * ox.warp.size, min_blocks=1, negative_indices=False)
def scan_waves(
    rule: Rule,
    inputs: Arrays,
    results: Arrays,
    line: int | None,
    scratch: ox.Mut[ox.i64],
    exclusive: ox.Const[bool],
    reverse: ox.Const[bool],
    shape: ox.Const[RingShape],
    reach: ox.Const[int],
) -> None:
    """Scans in C order, and starts again after every `line` elements.

    `scratch` holds a zeroed board's entry for each tile. There are at most `32 * reach` blocks.
    """
    ox.grid.require_resident()
    words = entry_words(rule, line)
    board = scratch.reshape(len(scratch) // words, words)
    assert 0 < len(board) < 2**28  # So that no position can overflow.
    ring = Ring(inputs, len(board), shape, reverse)
    ahead, behind = Reader(ring, rule, line, exclusive), Reader(ring, rule, line, exclusive)
    rule = rule if line is None else Restarting(rule)
    warp_totals = exchange.Slots((tuning.STAGES, tuning.WORKERS), rule.identity)
    tile_carry = exchange.Slots(2, rule.identity)
    warp, lane = ox.warp.index_in_block(), ox.warp.rank
    is_worker, steps = warp < tuning.WORKERS, divide_up(len(board) - ox.block_idx.x, ox.grid_dim.x)

    def total_of_warps(step: int, count: int) -> Value:
        total = warp_totals[step % tuning.STAGES, lane] if lane < count else rule.identity
        return rule.warp_total(total)

    if not is_worker and lane == 0:
        for step in range(tuning.STAGES):
            ring.fetch(step)
    earlier_waves = rule.identity
    for totalling in range(steps + tuning.LAG):
        scanning = totalling - tuning.LAG
        if is_worker and totalling < steps:
            ring.receive(totalling)
            total = rule.rows_total([rule.fold(run) for run in ahead.read(totalling)])
            if lane == 0:
                warp_totals[totalling % tuning.STAGES, warp] = total
        elif not is_worker and scanning >= 0:
            before, whole = wave_totals(rule, board, scanning, reach)
            if lane == 0:
                tile_carry[scanning % 2] = rule.combine(earlier_waves, before)
            earlier_waves = rule.combine(earlier_waves, whole)
        ox.block.sync()
        if is_worker and scanning >= 0:
            carry = rule.combine(tile_carry[scanning % 2], total_of_warps(scanning, warp))
            for row, run in ox.unroll(enumerate(behind.read(scanning))):
                values, carry = runs.scan_row(rule, run, carry, exclusive)
                ring.store(results, scanning, row, values)
        elif not is_worker:
            if totalling < steps:
                total = total_of_warps(totalling, tuning.WORKERS)
                if lane == 0:
                    exchange.publish(board[ring.tile(totalling)], total, _PUBLISHED)
            # The barrier shows that the workers have finished with the tile before this one.
            if lane == 0 and scanning > 0:
                ring.fetch(scanning - 1 + tuning.STAGES)
