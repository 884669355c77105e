"""Takes turns among sets of arrays, so that a call does not find its inputs in L2."""

import itertools
import math
from collections.abc import Callable, Sequence

# L2 does not evict strictly the oldest line, so passing its size just once is not enough.
L2_MULTIPLE = 3


def sets_needed(input_bytes: int, output_bytes: int, l2_bytes: int) -> int:
    """How many sets it takes to push an input out of L2 before it is read again."""
    enough = L2_MULTIPLE * l2_bytes
    if not 0 < input_bytes < enough:
        return 1
    return max(2, math.ceil(enough / (input_bytes + output_bytes)))


def rotated(calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    """A call that makes the next of `calls` each time."""
    turns = itertools.cycle(range(len(calls)))
    # Each result is held until its next turn, so that allocated outputs rotate as given ones do.
    results: list[object] = [None] * len(calls)

    def call() -> None:
        turn = next(turns)
        results[turn] = None
        results[turn] = calls[turn]()

    return call
