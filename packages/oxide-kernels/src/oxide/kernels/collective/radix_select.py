"""Radix select: the threshold that the `k` least keys lie under, found by one CTA or by several.

Each pass counts the next digit of the keys that share the digits found so far, from the most
significant one. No key moves, so they may stay in registers, or be read again in each pass.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number, Vector

DIGIT_BITS = 8
BINS = 1 << DIGIT_BITS
_LANE_BINS = BINS // 32


class Threshold(NamedTuple):
    """The least keys are all those below `low`, and any `ties` of those from `low` to `high`.

    Keys in that range differ only if all of them are wanted.
    """

    low: Number
    high: Number
    ties: int
    below_before: int = 0
    """The keys below `low` that the earlier CTAs of a `Team` have."""
    ties_before: int = 0
    """Likewise, those from `low` to `high`."""


class Team(NamedTuple):
    """The CTAs along the grid's y, which share the keys. Each has at least `BINS` threads."""

    totals: ox.Mut
    """A zeroed i64 for each pass and each bin."""
    shares: ox.Mut
    """Two i64s for each CTA."""


def radix_select(
    keys: Callable[[], Iterable[Vector]], key_bytes: int, k: int, team: Team | None = None
) -> Threshold:
    """The threshold of the `k` least among all the threads' `keys()`, which are at least `k`.

    Keys are as `radix_key` gives them for numbers of `key_bytes`, and a CTA has fewer than 2**32.
    Every thread of the CTA calls this, or with a `team`, of the grid. A barrier must come between
    two calls from the same place.
    """
    word = ox.u64 if key_bytes == 8 else ox.u32
    counter = ox.u32 if team is None else ox.i64
    counts, found = ox.shared(BINS + ox.warp.size, ox.u32), ox.shared(3, counter)
    for digit in ox.block.stride(len(counts)):
        counts[digit] = 0
    ox.block.sync()

    rank, low, span, wanted = ox.block.rank, word(0), word(0), counter(k)
    own, below, tied = ox.u32(0), ox.u32(0), ox.u32(0)
    # Each lane counts the keys with other digits in a bin of its own, which spares a branch.
    spare = word(BINS + ox.warp.rank)
    step = key_bytes
    while step:  # A `for` would be unrolled, which takes longer to compile and gains nothing.
        step -= 1
        shift = word(step * DIGIT_BITS)
        for vector in keys():
            for key in ox.unroll(vector):
                # A key below `low` wraps round, and so is beyond the bins too.
                ox.atomic.add(counts, min(key - low >> shift, spare), 1, scope="block")
        ox.block.sync()
        if team is not None:
            if rank < BINS:
                own, counts[rank] = counts[rank], 0
                if own:
                    ox.atomic.add(team.totals, (step, rank), ox.i64(own))
            ox.grid.sync()
        if rank < ox.warp.size:
            _find_bin(counts if team is None else team.totals[step], wanted, found)
            if team is None:
                ox.store_vector(counts, rank * _LANE_BINS, (ox.u32(0),) * _LANE_BINS)
        ox.block.sync()
        digit, wanted, size = found[0], found[1], found[2]
        low, span = low + (word(digit) << shift), (word(1) << shift) - word(1)
        if team is not None:
            below += own if rank < digit else ox.u32(0)
            tied = own if rank == digit else ox.u32(0)
        elif wanted == size:
            break
    if team is None:
        return Threshold(low, low + span, int(wanted))
    return Threshold(low, low + span, int(wanted), *_sum_earlier_ctas(team, (below, tied)))


def _find_bin(counts: ox.Array, wanted: Number, found: ox.Mut) -> None:
    """One warp finds the bin of the `wanted`th key: its digit, the keys wanted of it, its size."""
    first = ox.warp.rank * _LANE_BINS
    sizes = ox.load_vector(counts, first, _LANE_BINS)
    ends = [*itertools.accumulate(sizes)]
    through = ox.warp.scan(operator.add, ends[-1])
    before = through - ends[-1]
    if before < wanted <= through:
        left, digit, end, start = wanted - before, first, ends[0], type(wanted)(0)
        for n in ox.unroll(range(1, _LANE_BINS)):
            if ends[n - 1] < left:
                digit, end, start = first + n, ends[n], ends[n - 1]
        found[0], found[1], found[2] = digit, left - start, end - start


def _sum_earlier_ctas(team: Team, counts: tuple[Number, Number]) -> tuple[int, int]:
    """The sums of both `counts` over all the threads of the team's earlier CTAs."""
    total = ox.block.reduce(_add_pairs, counts)
    if ox.block.rank == 0:
        team.shares[ox.block_idx.y, 0], team.shares[ox.block_idx.y, 1] = total
    ox.grid.sync()
    earlier = ox.i64(0), ox.i64(0)
    for cta in ox.block.stride(ox.block_idx.y):
        earlier = _add_pairs(earlier, (team.shares[cta, 0], team.shares[cta, 1]))
    earlier = ox.block.reduce(_add_pairs, earlier)
    return int(earlier[0]), int(earlier[1])


def _add_pairs(a: tuple[Number, Number], b: tuple[Number, Number]) -> tuple[Number, Number]:
    return a[0] + b[0], a[1] + b[1]
