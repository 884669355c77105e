"""A stable merge sort by the threads of a CTA, whose groups may have a run-time size.

Each thread sorts its own items in registers. Then pairs of runs are merged through shared memory
until one is left: a thread finds its share of the pair by merge path, and merges that serially.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.ordering import precedes

Item = tuple[Any, ...]
"""A key, and then whatever moves with it."""
Items = tuple[Item, ...]


class MergeSort:
    """The shared memory in which each thread has `count` consecutive slots for items like `like`.

    With an odd `count`, the threads' slots start in different banks.
    """

    def __init__(self, like: Item, count: int, descending: bool) -> None:
        self.count, self.descending = count, descending
        self.fields = [ox.shared(ox.block.size * count, type(field)) for field in like]

    def sort(self, items: Sequence[Item], rank: int, length: int, longest: int) -> Items:
        """This thread's part of its group's sorted list. Every thread of the CTA calls this.

        A group is consecutive threads, which hold a list of `length` items in the order of their
        `rank`. Items beyond it are ignored. `longest` bounds `length`, and is the CTA's alike.
        """
        count, mine = self.count, ox.i32(rank * self.count)
        first, end = ox.i32(ox.block.rank * count) - mine, ox.i32(length)
        held = self._sorted_in_registers(items, end - mine)
        threads = 1
        while threads * count < longest:
            ox.block.sync()
            self.store(held)
            ox.block.sync()
            if mine < end:
                run, start = ox.i32(threads * count), ox.i32((rank & -2 * threads) * count)
                bounds = [first + min(at, end) for at in (start, start + run, start + 2 * run)]
                held = self._merged(bounds[0], bounds[1], bounds[2], mine - start)
            threads *= 2
        return held

    def store(self, items: Sequence[Item]) -> None:
        """Write to this thread's slots."""
        for k, item in ox.unroll(enumerate(items)):
            for array, field in ox.unroll(zip(self.fields, item, strict=True)):
                array[ox.block.rank * self.count + k] = field

    def _slot(self, at: ox.i32) -> int:
        """A run that is used up is read beyond its end, and this spares a bounds check."""
        return int(min(at.view(ox.u32), ox.u32(len(self.fields[0]) - 1)))

    def _load(self, at: ox.i32) -> Item:
        return tuple(array[self._slot(at)] for array in self.fields)

    def _precedes(self, a: Item, b: Item) -> bool:
        return precedes(b[0], a[0]) if self.descending else precedes(a[0], b[0])

    def _sorted_in_registers(self, items: Sequence[Item], valid: ox.i32) -> Items:
        """Odd-even transposition, which swaps only neighbours and so is stable."""
        held = list(items)
        for turn in ox.unroll(range(self.count)):
            for k in ox.unroll(range(turn % 2, self.count - 1, 2)):
                a, b = held[k], held[k + 1]
                swaps = self._precedes(b, a) & (k + 1 < valid)
                held[k], held[k + 1] = (b, a) if swaps else (a, b)
        return tuple(held)

    def _merged(self, start: ox.i32, middle: ox.i32, end: ox.i32, skipped: ox.i32) -> Items:
        """`count` items of the merge of two adjacent runs, after the first `skipped`."""
        diagonal = start + middle + skipped
        a, limit = max(start, diagonal - end), min(middle, start + skipped)
        while a < limit:
            probe = (a + limit) >> 1
            if self._precedes(self._load(diagonal - probe - 1), self._load(probe)):
                limit = probe
            else:
                a = probe + 1
        b = diagonal - a
        left, right, merged = self._load(a), self._load(b), []
        for _ in ox.unroll(range(self.count)):
            takes_right = (b < end) & ((a >= middle) | self._precedes(right, left))
            merged.append(right if takes_right else left)
            at = (b if takes_right else a) + 1
            following = self._load(at)
            a, left, b, right = (
                (a, left, at, following) if takes_right else (at, following, b, right)
            )
        return tuple(merged)


def block_sort(
    values: Iterable[Any],
    *,
    key: Callable[[Any], Any] | None = None,
    descending: bool = False,
    length: int | None = None,
) -> tuple[Any, ...]:
    """In a kernel: sort the values of all a block's threads, stably and in the order of `ok.sort`.

    Every thread gives the same constant number of values, and gets as many back: thread 0 the
    first ones. The kernel must declare its block.

    Args:
        values: Numbers. With a `key`, tuples or named tuples of numbers too. Those of
            several types are converted as by `ox.promote`, and so are their keys.
        key: Gives the number by which a value is sorted.
        length: Only so many values are sorted, counting from thread 0's, and what comes back
            beyond them is unspecified. All threads give the same.

    Raises:
        CompileError: There are no values, they are of another kind, or a key is not real.
    """
    given = list(values)
    if not given:
        raise ox.CompileError("each thread must give at least one value")
    items = ox.promote(*[_item(value, key) for value in given])
    total = ox.block.size * len(items)
    sorter = MergeSort(items[0], len(items), descending)
    count = total if length is None else min(max(int(length), 0), total)
    found = sorter.sort(items, ox.block.rank, count, count)
    if not isinstance(given[0], tuple):
        return tuple(item[-1] for item in found)
    kind = type(given[0])
    return tuple(item[1:] if kind is tuple else kind(*item[1:]) for item in found)


def _item(value: Any, key: Callable[[Any], Any] | None) -> Item:
    number = value if key is None else key(value)
    if not isinstance(number, int | float | np.generic) or isinstance(number, np.complexfloating):
        raise ox.CompileError("a sort's key is a real number", "give a `key` that returns one")
    if key is None:
        return (value,)
    fields = value if isinstance(value, tuple) else (value,)
    # Shared memory would convert a dataclass's fields to the types of their annotations.
    if not all(isinstance(field, int | float | complex | np.generic) for field in fields):
        raise ox.CompileError("a sort moves numbers", "give flat tuples or named tuples of them")
    return (number, *fields)
