"""Binary search in NumPy's order, and the lengths of a sorted array's runs."""

import oxide.lang as ox
from oxide.kernels.collective.binary_search import partition_point
from oxide.kernels.collective.ordering import precedes
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.plan import hand_tuned


def insertion_point(x: ox.Array, value: Number, after_ties: bool, low: int, high: int) -> int:
    """Where `value` belongs in the sorted `x[low:high]`, whose elements are cast to its type."""

    def comes_first(at: int) -> bool:
        element = type(value)(x[at])
        return not precedes(value, element) if after_ties else precedes(element, value)

    return partition_point(comes_first, low, high)


@hand_tuned(block=256)
def run_lengths(x: ox.Array, runs: ox.Mut[ox.i64], count: ox.Array[ox.i64]) -> None:
    """Replaces the start of each of the first `count` runs of the sorted `x` by its length.

    A thread gallops to its run's end, since the next start may already have been replaced.
    """
    for run in ox.grid_stride(min(int(count[()]), len(runs))):
        start, reach = int(runs[run]), 1
        value = x[start]
        while start + reach < len(x) and not precedes(value, x[start + reach]):
            reach *= 2
        end = insertion_point(x, value, True, start + reach // 2 + 1, min(start + reach, len(x)))
        runs[run] = end - start
