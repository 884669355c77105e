"""The thread block (CTA), and its collectives.

A reduction or scan has two algorithms. In general, each warp reduces by shuffles, and the first
warp then combines the warps' results.

A builtin operator on one number uses raking, as CUB's does. Each thread stores its number in shared
memory, and each lane of the first warp reduces one contiguous segment with vector loads. The other
warps then need one store and one load in place of five shuffles, and an SM does only one of either
in a cycle. A slot is accessed only by its own thread, or by the first warp between the two
barriers. So no third barrier is needed, and all of a kernel's calls share the slots.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    aligned_barrier,
    barrier,
    call_site_id,
    constant,
    expect,
    is_convergent,
    load_adjacent,
    map_numbers,
    pooled_shared,
    store_adjacent,
    unchecked,
)
from oxide.lang.dtypes import Integer, u32
from oxide.lang.groups import ranks
from oxide.lang.groups.lane_group import is_builtin_op, with_unified_types
from oxide.lang.groups.ranks import WARP_SIZE
from oxide.lang.groups.warp import warp
from oxide.lang.memory import shared
from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.errors import DeadlockError

T = TypeVar("T")


class _SharedValues:
    """An array in shared memory of `count` values like `example`, as one array for each field."""

    def __init__(self, example: Any, count: int) -> None:
        self.example = example
        self.arrays = map_numbers(lambda number: shared(count, type(number)), example)

    def __getitem__(self, at: int) -> Any:
        return map_numbers(lambda number, array: type(number)(array[at]), self.example, self.arrays)

    def __setitem__(self, at: int, value: Any) -> None:
        map_numbers(lambda number, array: operator.setitem(array, at, number), value, self.arrays)


class Block:
    """The class of `ox.block`: the thread block, or CTA.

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
        """This block's flat index in the grid. With one from `stride`, it indexes a `Disjoint`."""
        return ranks.group_index("block", ranks.block_rank())

    def stride(self, n: Integer) -> Iterator[int]:
        """This thread's share of `range(n)`."""
        return ranks.group_stride("block", self.rank, n, self.size)

    def sync(self) -> None:
        """Wait for every thread that has not returned, and see their writes (`__syncthreads`)."""
        if is_convergent():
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
        message = value, None if constant(rank) else rank
        buffer, is_sender = _SharedValues(message, 1), self.rank == rank
        if is_sender:
            buffer[0] = message
        expect(self.any(is_sender), IndexError, f"no running thread of the block has rank {rank}")
        value, sender = buffer[0]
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
        value = with_unified_types(value)
        if _can_rake(op, value):
            return _raking_reduce(op, value)  # type: ignore[no-any-return]
        self._check_warp(op, value)
        value = warp._reduce_to_first(op, value, warp._members())
        totals, total = _SharedValues(value, WARP_SIZE), _SharedValues(value, 1)
        if warp.rank == 0:
            totals[warp.index_in_block()] = value
        _first_barrier()
        if self.rank < WARP_SIZE:
            value = warp._reduce_to_first(
                op, totals[min(self.rank, self._warps() - 1)], self._warps()
            )
            if self.rank == 0:
                total[0] = value
        _second_barrier()
        return total[0]  # type: ignore[no-any-return]

    def scan(self, op: Callable[[T, T], T], value: T) -> T:
        """The values up to and including this thread's, combined as in `reduce`."""
        value = with_unified_types(value)
        if _can_rake(op, value):
            return _raking_scan(op, value, is_inclusive=True)  # type: ignore[no-any-return]
        self._check_warp(op, value)
        value = warp._scan(op, value)
        running, before = self._scan_warps(op, value), warp.index_in_block() - 1
        return op(running[before], value) if before >= 0 else value

    def exclusive_scan(self, op: Callable[[T, T], T], value: T, identity: Any) -> T:
        """The values before this thread's, combined as in `reduce`; `identity` in the first."""
        value = with_unified_types(value)
        if _can_rake(op, value):
            value = _raking_scan(op, value, is_inclusive=False)
            return value if self.rank > 0 else identity  # type: ignore[no-any-return]
        self._check_warp(op, value)
        value = warp._scan(op, value)
        earlier = warp.shuffle_up(value, 1)
        running, before = self._scan_warps(op, value), warp.index_in_block() - 1
        if warp.rank == 0:
            return running[before] if before >= 0 else identity  # type: ignore[no-any-return]
        return op(running[before], earlier) if before >= 0 else earlier

    def _warps(self) -> int:
        return (self.size + WARP_SIZE - 1) // WARP_SIZE

    def _check_warp(self, op: Callable[[T, T], T], value: T) -> None:
        """Check the warp's participation before `op` gets garbage; the barrier is too late."""
        if not is_builtin_op(op, value):
            warp._check_participation()

    def _scan_warps(self, op: Callable[[T, T], T], value: T) -> _SharedValues:
        """The inclusive scan of the warps' totals, which are each last lane's `value`."""
        # With two arrays, the next call cannot overwrite what a slow thread is still reading.
        totals, running = _SharedValues(value, WARP_SIZE), _SharedValues(value, WARP_SIZE)
        if warp.rank == warp._members() - 1:
            totals[warp.index_in_block()] = value
        _first_barrier()
        if self.rank < WARP_SIZE:
            running[self.rank] = warp._scan(
                op, totals[min(self.rank, self._warps() - 1)], self._warps()
            )
        _second_barrier()
        return running


block = Block()
"""This thread's block."""


def _first_barrier() -> None:
    """A collective's first barrier, which raises `DeadlockError` if a thread is missing."""
    if is_convergent():
        aligned_barrier()
        return
    # The barrier would also count threads that are at another collective.
    site, last_site = call_site_id(), pooled_shared("collective", (), u32)
    if ranks.thread_rank() == ranks.block_size() - 1:
        last_site[()] = site
    _counted_barrier()
    expect(last_site[()] == site, DeadlockError, "a block's threads are at different collectives")


def _second_barrier() -> None:
    if is_convergent():
        aligned_barrier()
    else:
        # A thread at `any` or `all` may have been counted the first time.
        _counted_barrier()


def _counted_barrier() -> None:
    present = barrier(True)
    expect(
        present == ranks.block_size(),
        DeadlockError,
        f"only {present} of a block's threads reached this collective",
    )


Operator = Callable[[Any, Any], Any]

_VECTORS_PER_ROW = 8
"""The 16-byte vectors that fill the 32 banks."""
_VECTORS_KEPT = 3
"""The most vectors in a raking lane's registers during the warp's scan, to keep occupancy up."""


def _can_rake(op: Operator, value: Any) -> bool:
    """Whether each segment is whole vectors, and `op` is cheap enough to be unrolled along one."""
    threads = ranks.block_size()
    return constant(threads) and threads % (4 * WARP_SIZE) == 0 and is_builtin_op(op, value)


def _raking_reduce(op: Operator, value: Any) -> Any:
    grid = _RakingGrid(value)
    total = pooled_shared(f"raked total {grid.itemsize}", (), type(value))
    _first_barrier()
    if ranks.thread_rank() < WARP_SIZE:
        folded = warp._reduce_to_first(op, _tree_reduce(op, grid.segment()), WARP_SIZE)
        if ranks.thread_rank() == 0:
            total[()] = folded
    _second_barrier()
    return type(value)(total[()])


def _raking_scan(op: Operator, value: Any, is_inclusive: bool) -> Any:
    """A raking scan. An exclusive one gives an unspecified value in the first thread."""
    grid = _RakingGrid(value)
    if grid.vectors > _VECTORS_KEPT:
        return _scan_long_segments(op, grid, is_inclusive)
    _first_barrier()
    if ranks.thread_rank() < WARP_SIZE:
        segment = grid.segment()
        running = warp.shuffle_up(warp._scan(op, _tree_reduce(op, segment)), 1)
        for vector in unroll(range(grid.vectors)):
            results: list[Any] = []
            for number in segment[vector * grid.width :][: grid.width]:
                is_first = vector == 0 and not results and ranks.thread_rank() == 0
                before, running = running, number if is_first else op(running, number)
                results.append(running if is_inclusive else before)
            store_adjacent(grid.lane_vector(vector), results, VECTOR_BYTES)
    _second_barrier()
    return type(value)(grid.own_slot[()])


def _scan_long_segments(op: Operator, grid: "_RakingGrid", is_inclusive: bool) -> Any:
    """Each raking lane scans its segment alone, and each thread then adds its segment's prefix."""
    totals = pooled_shared(f"raked totals {grid.itemsize}", WARP_SIZE, grid.cls)
    _first_barrier()
    if ranks.thread_rank() < WARP_SIZE:
        running = None
        following = grid.read(0)
        for vector in unroll(range(grid.vectors)):
            numbers, results = following, []
            if vector + 1 < grid.vectors:
                following = grid.read(vector + 1)
            for number in numbers:
                before = number if running is None else running
                running = number if running is None else op(running, number)
                results.append(running if is_inclusive else before)
            store_adjacent(grid.lane_vector(vector), results, VECTOR_BYTES)
        unchecked(totals, ranks.lane() * grid.itemsize)[()] = warp._scan(op, running)
    _second_barrier()
    segment, within = divmod(ranks.thread_rank(), grid.vectors * grid.width)
    local = grid.cls(grid.own_slot[()])
    earlier = grid.cls(unchecked(totals, max(segment - 1, 0) * grid.itemsize)[()])
    if not is_inclusive and within == 0:
        return earlier
    return op(earlier, local) if segment else local


def _tree_reduce(op: Operator, numbers: Sequence[Any]) -> Any:
    half = len(numbers) // 2
    return (
        op(_tree_reduce(op, numbers[:half]), _tree_reduce(op, numbers[half:]))
        if half
        else numbers[0]
    )


class _RakingGrid:
    """A slot in shared memory for each thread. Constructing it stores `value` there."""

    def __init__(self, value: Any) -> None:
        self.cls, self.itemsize = type(value), np.dtype(type(value)).itemsize
        self.width = VECTOR_BYTES // self.itemsize
        self.vectors = ranks.block_size() // WARP_SIZE // self.width
        self.memory = pooled_shared(f"raked slots {self.itemsize}", ranks.block_size(), self.cls)
        vector, within = divmod(ranks.thread_rank(), self.width)
        self.own_slot = unchecked(self.memory, self._offset(vector) + within * self.itemsize)
        self.own_slot[()] = value

    def _offset(self, vector: int) -> int:
        """Each row's vectors are swizzled, so that eight raking lanes have no bank conflict."""
        period = self.vectors & -self.vectors
        swizzle = vector // max(period, _VECTORS_PER_ROW) % min(period, _VECTORS_PER_ROW)
        return int(vector ^ swizzle) * VECTOR_BYTES

    def lane_vector(self, vector: int) -> Any:
        return unchecked(self.memory, self._offset(ranks.lane() * self.vectors + vector))

    def read(self, vector: int) -> list[Any]:
        numbers = load_adjacent(self.lane_vector(vector), self.width, VECTOR_BYTES)
        return [self.cls(number) for number in numbers]

    def segment(self) -> list[Any]:
        return [number for vector in range(self.vectors) for number in self.read(vector)]
