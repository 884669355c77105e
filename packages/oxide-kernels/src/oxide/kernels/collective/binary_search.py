"""Binary search by one thread."""

from collections.abc import Callable

import oxide.lang as ox


def partition_point(comes_first: Callable[[int], bool], low: int, high: int) -> int:
    """The first of `range(low, high)` for which `comes_first` is false, or `high` if there is none.

    The steps depend only on the range's length, so that neighbouring searches run in lockstep.
    """
    base, length = ox.i64(low), ox.i64(high - low)
    if length <= 0:
        return low
    for _ in range(int(length - 1).bit_length()):
        half = length >> 1
        base += half if comes_first(int(base + half - 1)) else ox.i64(0)
        length -= half
    return int(base) + comes_first(int(base))
