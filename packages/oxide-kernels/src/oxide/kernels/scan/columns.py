"""Scans down columns: each strip by one block, or by a team of blocks where strips are few."""

import oxide.lang as ox
from oxide.kernels.collective import tile_status as exchange
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.scan import tuning
from oxide.kernels.scan.rules import Rule, Value
from oxide.kernels.scan.runs import Arrays
from oxide.kernels.scan.strip import Strip, StripShape

COUNTER_WORDS = 16
"""A counter that every block polls has a line of the cache to itself."""


@ox.kernel(block=tuning.STRIP_THREADS, min_blocks=tuning.STRIP_BLOCKS, negative_indices=False)
def scan_strips(
    rule: Rule,
    inputs: Arrays,
    results: Arrays,
    exclusive: ox.Const[bool],
    shape: ox.Const[StripShape],
) -> None:
    """There is a block for each strip."""
    strip = Strip(rule, (inputs, results), ox.block_idx.x, shape)
    rule, carry = strip.rule, strip.rule.identity
    for top in range(0, strip.length, strip.tile_rows):
        values, total = strip.scan_tile(strip.load(top), 0, carry, exclusive)
        if shape.is_narrow:
            strip.keep(0, values)
            ox.block.sync()
            values = strip.kept(0)
        strip.store(top, values)
        carry = rule.combine(carry, total)


def team_totals(strip: Strip, entries: ox.Mut, stamp: int, reach: int) -> tuple[Value, Value]:
    """For a block: the total of the earlier members' tiles of one step, and that of all."""
    rule, member, members = strip.rule, ox.block_idx.y, ox.grid_dim.y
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
    scratch: ox.Mut[ox.i64],
    exclusive: ox.Const[bool],
    shape: ox.Const[StripShape],
    reach: ox.Const[int],
    keeps_pace: ox.Const[bool],
) -> None:
    """The grid has a strip for each x, whose tiles the members of its team, along y, take in turn.

    A tile is scanned by itself as it is loaded. In the next step the team's totals are collected,
    and in the one after that it leaves shared memory, behind the total of all before it.
    With `keeps_pace`, no strip gets more than a step ahead of another.

    `scratch` holds a board with the axes (2, strips, members, words, lanes), and a counter. Two
    sets are enough, since a member that has published for a step has read all of the one before.
    """
    exchange.clear(scratch.reshape(len(scratch), 1))
    strip = Strip(rule, (inputs, results), ox.block_idx.x, shape)
    rule, strips, members = strip.rule, ox.grid_dim.x, ox.grid_dim.y
    axes = 2, strips, members, exchange.count_words(rule.identity), shape.lanes
    board = scratch[:-COUNTER_WORDS].reshape(axes)[:, ox.block_idx.x, :, :, strip.lane]
    published = scratch[-1:]

    def top(step: int) -> int:
        return (step * members + ox.block_idx.y) * strip.tile_rows

    def stamp(step: int) -> int:
        return 1 + step // 2 % 2

    carry = before = rule.identity
    for step in range(divide_up(strip.length, members * strip.tile_rows) + 2):
        loaded, turn = strip.load(top(step)), step % 2
        if not keeps_pace:  # With shared edges it only slows the scan.
            strip.prefetch(top(step + 1))
        if step >= 2:
            strip.store(top(step - 2), [rule.combine(before, value) for value in strip.kept(turn)])
        if step >= 1:
            if keeps_pace and ox.block.rank == ox.block.size - 1:
                while ox.atomic.load(published, 0) < step * strips * members:
                    pass
            earlier, whole = team_totals(strip, board[1 - turn], stamp(step - 1), reach)
            before, carry = rule.combine(carry, earlier), rule.combine(carry, whole)
        values, total = strip.scan_tile(loaded, turn, rule.identity, exclusive)
        if strip.chunk == 0:
            exchange.publish(board[turn, ox.block_idx.y], total, stamp(step))
        if keeps_pace and ox.block.rank == 0:
            ox.atomic.add(published, 0, 1)
        strip.keep(turn, values)
