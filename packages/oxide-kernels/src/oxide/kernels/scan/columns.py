"""Scans down columns: each strip by one block, or by a team of blocks where strips are few."""

import oxide.lang as ox
from oxide.kernels.indexing import divide_up
from oxide.kernels.scan import exchange, tuning
from oxide.kernels.scan.rules import Rule, Value
from oxide.kernels.scan.runs import Arrays
from oxide.kernels.scan.strip import Strip, StripShape


def running(rule: Rule, carry: Value, values: list[Value], exclusive: bool) -> list[Value]:
    totals = [carry]
    for value in ox.unroll(values):
        totals.append(rule.combine(totals[-1], value))
    return totals[:-1] if exclusive else totals[1:]


@ox.kernel(block=tuning.STRIP_THREADS, min_blocks=tuning.STRIP_BLOCKS, negative_indices=False)
def scan_strips(
    rule: Rule,
    inputs: Arrays,
    results: Arrays,
    lanes: int,
    exclusive: ox.Const[bool],
    shape: ox.Const[StripShape],
) -> None:
    """There is a block for each strip."""
    assert 0 < lanes <= ox.block.size
    strip = Strip(rule, (inputs, results), ox.block_idx.x, lanes, shape)
    rule, carry = strip.rule, strip.rule.identity
    for top in range(0, strip.length, strip.tile_rows):
        values = strip.load(top)
        above, total = strip.scan_down(rule.fold(values), strip.chunks)
        strip.store(top, running(rule, rule.combine(carry, above), values, exclusive))
        carry = rule.combine(carry, total)


def team_totals(
    strip: Strip, entries: ox.Mut, total: Value, stamp: int, reach: int
) -> tuple[Value, Value]:
    """For a block: publish its tile's `total`. Give that of the earlier members', and of all."""
    rule, member, members = strip.rule, ox.block_idx.y, ox.grid_dim.y
    if strip.chunk == 0:
        exchange.publish(entries[member], total, stamp)
    # Going down a lane, each thread collects the totals of `reach` members.
    first, before, whole = strip.chunk * reach, rule.identity, rule.identity
    if len(mine := entries[first:]):
        others = [mine[min(k, len(mine) - 1)] for k in range(reach)]
        for k, found in ox.unroll(enumerate(exchange.wait_for(others, rule.identity, stamp))):
            before = whole if k == member - first else before
            whole = rule.combine(whole, found) if k < len(mine) else whole
    above, whole = strip.scan_down(whole, divide_up(members, reach))
    return strip.broadcast(rule.combine(above, before), member // reach), whole


@ox.kernel(block=tuning.TEAM_THREADS, min_blocks=1, negative_indices=False)
def scan_strips_in_teams(
    rule: Rule,
    inputs: Arrays,
    results: Arrays,
    lanes: int,
    board: ox.Mut[ox.i64],
    exclusive: ox.Const[bool],
    shape: ox.Const[StripShape],
    reach: ox.Const[int],
) -> None:
    """The grid has a strip for each x, whose tiles the members of its team, along y, take in turn.

    `board` has the axes (2, strips, members, words, lanes). Two sets of entries are enough, since a
    member that has published for one step has read all of the one before. Stamps alternate.
    """
    assert 0 < lanes <= ox.block.size
    exchange.clear(board.reshape(board.size, 1))
    strip = Strip(rule, (inputs, results), ox.block_idx.x, lanes, shape)
    rule, carry = strip.rule, strip.rule.identity
    wave_rows = ox.grid_dim.y * strip.tile_rows
    for step, wave_top in enumerate(range(0, strip.length, wave_rows)):
        top = wave_top + ox.block_idx.y * strip.tile_rows
        values = strip.load(top)
        if tuning.TEAM_PREFETCH_STEPS:  # It keeps memory busy while the team trades totals.
            strip.prefetch(top + tuning.TEAM_PREFETCH_STEPS * wave_rows)
        above, total = strip.scan_down(rule.fold(values), strip.chunks)
        entries = board[step % 2, ox.block_idx.x, :, :, strip.lane]
        before, whole = team_totals(strip, entries, total, 1 + step // 2 % 2, reach)
        strip.store(top, running(rule, rule.fold([carry, before, above]), values, exclusive))
        carry = rule.combine(carry, whole)
