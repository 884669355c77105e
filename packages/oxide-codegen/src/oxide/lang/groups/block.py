"""The block: threads that share memory and a barrier."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from oxide.codegen.frontend.primitives import (
    aligned_barrier,
    barrier,
    constant,
    expect,
    is_whole,
    map_numbers,
)
from oxide.lang.dtypes import Integer
from oxide.lang.groups import raking, ranks
from oxide.lang.groups.attendance import meet_again, meet_everyone
from oxide.lang.groups.lanes import warp
from oxide.lang.groups.operators import is_plain
from oxide.lang.groups.ranks import WARP_SIZE
from oxide.lang.groups.words import in_one_type
from oxide.lang.shared_memory import shared

T = TypeVar("T")


class _Mailboxes:
    """Places in shared memory for values like `model`."""

    def __init__(self, model: Any, count: int) -> None:
        self.model = model
        self.arrays = map_numbers(lambda number: shared(count, type(number)), model)

    def __getitem__(self, at: int) -> Any:
        return map_numbers(lambda number, array: type(number)(array[at]), self.model, self.arrays)

    def __setitem__(self, at: int, value: Any) -> None:
        map_numbers(lambda number, array: operator.setitem(array, at, number), value, self.arrays)


class Block:
    """The class of `ox.block`.

    Every thread must make the same calls. Values are numbers, tuples or frozen dataclasses.
    """

    @property
    def rank(self) -> int:
        """This thread's position in the block, with x running fastest."""
        return ranks.thread_rank()

    @property
    def size(self) -> int:
        """The number of threads: a constant if the kernel declares its block."""
        return ranks.block_size()

    def index(self) -> int:
        """Which block of the grid this is. With `stride`, it opens a `Disjoint`."""
        return ranks.group_index("block", ranks.block_rank())

    def stride(self, n: Integer) -> Iterator[int]:
        """This thread's share of `range(n)`."""
        return ranks.group_share("block", self.rank, n, self.size)

    def sync(self) -> None:
        """Wait for every thread that has not returned, and see their writes to memory."""
        if is_whole():
            aligned_barrier()
        else:
            barrier()

    def any(self, predicate: Any) -> bool:
        """Whether `predicate` is true in some thread."""
        return bool(barrier(bool(predicate)) > 0)

    def all(self, predicate: Any) -> bool:
        """Whether `predicate` is true in every thread."""
        return not self.any(not predicate)

    def broadcast(self, value: T, rank: Integer) -> T:
        """The `value` of the thread with that `rank`.

        Raises `IndexError` if there is none, and `ValueError` unless all threads ask for the same.
        """
        rank = operator.index(rank)
        letter = value, None if constant(rank) else rank
        box, is_sender = _Mailboxes(letter, 1), self.rank == rank
        if is_sender:
            box[0] = letter
        expect(self.any(is_sender), IndexError, f"no running thread of the block has rank {rank}")
        value, sender = box[0]
        self.sync()
        if sender is not None:
            expect(
                sender == rank,
                ValueError,
                f"a block's broadcast has one rank, but threads gave {sender} and {rank}",
            )
        return value

    def reduce(self, op: Callable[[T, T], T], value: T) -> T:
        """All threads' values combined by an associative `op` in rank order, in every thread.

        Raises `DeadlockError` if a thread is missing.
        """
        value = in_one_type(value)
        if raking.can_rake(op, value):
            return raking.reduce(op, value)  # type: ignore[no-any-return]
        self._expect_warp(op, value)
        value = warp._fold(op, value, warp._members())
        totals, total = _Mailboxes(value, WARP_SIZE), _Mailboxes(value, 1)
        if warp.rank == 0:
            totals[warp.index_in_block()] = value
        meet_everyone()
        if self.rank < WARP_SIZE:
            value = warp._fold(op, totals[min(self.rank, self._warps() - 1)], self._warps())
            if self.rank == 0:
                total[0] = value
        meet_again()
        return total[0]  # type: ignore[no-any-return]

    def scan(self, op: Callable[[T, T], T], value: T) -> T:
        """The values up to and including this thread's, combined as in `reduce`."""
        value = in_one_type(value)
        if raking.can_rake(op, value):
            return raking.scan(op, value, is_inclusive=True)  # type: ignore[no-any-return]
        self._expect_warp(op, value)
        value = warp._scan(op, value)
        running, before = self._scan_warps(op, value), warp.index_in_block() - 1
        return op(running[before], value) if before >= 0 else value

    def exclusive_scan(self, op: Callable[[T, T], T], value: T, identity: Any) -> T:
        """The values before this thread's, combined as in `reduce`; `identity` in the first."""
        value = in_one_type(value)
        if raking.can_rake(op, value):
            value = raking.scan(op, value, is_inclusive=False)
            return value if self.rank > 0 else identity  # type: ignore[no-any-return]
        self._expect_warp(op, value)
        value = warp._scan(op, value)
        earlier = warp.shuffle_up(value, 1)
        running, before = self._scan_warps(op, value), warp.index_in_block() - 1
        if warp.rank == 0:
            return running[before] if before >= 0 else identity  # type: ignore[no-any-return]
        return op(running[before], earlier) if before >= 0 else earlier

    def _warps(self) -> int:
        return (self.size + WARP_SIZE - 1) // WARP_SIZE

    def _expect_warp(self, op: Callable[[T, T], T], value: T) -> None:
        """The barrier finds a missing thread too, but only after `op` has had garbage from it."""
        if not is_plain(op, value):
            warp._expect_everyone()

    def _scan_warps(self, op: Callable[[T, T], T], value: T) -> _Mailboxes:
        """The running totals of the warps, each of whose last lane has that warp's in `value`."""
        # With two sets of boxes, the next call cannot overwrite what a slow thread is reading.
        totals, running = _Mailboxes(value, WARP_SIZE), _Mailboxes(value, WARP_SIZE)
        if warp.rank == warp._members() - 1:
            totals[warp.index_in_block()] = value
        meet_everyone()
        if self.rank < WARP_SIZE:
            running[self.rank] = warp._scan(
                op, totals[min(self.rank, self._warps() - 1)], self._warps()
            )
        meet_again()
        return running


block = Block()
"""This thread's block."""
