"""Decoupled look-back for a radix sort: how many items of a digit all earlier tiles hold.

A team of persistent CTAs takes a row's tiles in rounds. For each digit, a tile publishes its own
count, adds up its predecessors' until it meets an inclusive one, and publishes that total in turn.

The statuses take no more memory for a longer row. A walk ends at the CTA's own previous tile at the
latest, so no CTA gets `ROUNDS` rounds ahead of a status that is still read, and they form a ring.
That previous total is also less than `2**COUNT_BITS` away, so a status needs only the low bits.
"""

import oxide.lang as ox

ROUNDS = 4
COUNT_BITS = 24
"""The items of one round are fewer than 2 to this power."""

_COUNT = ox.u32(2**COUNT_BITS - 1)
_INCLUSIVE = ox.u32(2**COUNT_BITS)
_ROUND_SHIFT = COUNT_BITS + 1


class LookBack:
    """One thread's view of one digit's statuses, which start as zeros: `ROUNDS` for each member."""

    def __init__(self, statuses: ox.Mut, member: int, window: int) -> None:
        self.statuses, self.member, self.window = statuses, ox.i32(member), window
        self.members = ox.u32(len(statuses) // ROUNDS)

    def publish(self, turn: ox.u32, count: ox.u32, is_inclusive: bool) -> None:
        """`turn` counts the rounds of the whole launch, from 1."""
        word = _tag(turn) | count & _COUNT | (_INCLUSIVE if is_inclusive else ox.u32(0))
        ox.atomic.store(self.statuses, int(turn % ROUNDS * self.members + self.member), word)

    def since(self, turn: ox.u32, known: ox.u32) -> ox.u32:
        """The count in the tiles between this CTA's last and this round's. `known` has the low bits
        of the count through that last tile.

        `window` statuses are loaded at once, since tiles finish many times faster than one load.
        """
        ring, base = ox.u32(len(self.statuses)), ox.u32(turn % ROUNDS * self.members)
        nearest, total = ox.i32(self.member - 1), ox.u32(0)
        assert ring > 0
        while True:
            members = [nearest - k for k in range(self.window)]
            # Unsigned, a place before the ring's start is large, and adding its size wraps around.
            places = [base + member.view(ox.u32) for member in members]
            cells = [self.statuses[int(min(at, at + ring, ring - 1)), ...] for at in places]
            words = [ox.atomic.load(cell, ()) for cell in cells]
            goes_on, is_done = True, False
            for member, word in ox.unroll(zip(members, words, strict=True)):
                tag = _tag(turn) if member >= 0 else _tag(turn - 1)
                is_ready = goes_on & bool((word ^ tag) >> _ROUND_SHIFT == 0)
                total, nearest = (total + word, member - 1) if is_ready else (total, nearest)
                is_done |= is_ready & bool(word & _INCLUSIVE)
                goes_on = is_ready & (not is_done)
            if is_done:
                return total - known & _COUNT


def _tag(turn: ox.u32) -> ox.u32:
    return turn << _ROUND_SHIFT
