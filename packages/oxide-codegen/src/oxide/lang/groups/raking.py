"""A block's collectives by way of shared memory, where the first warp does all the arithmetic.

Each thread leaves its number in a slot, and each lane of the first warp *rakes* one run of adjacent
slots with vector loads. The other warps then need one store and one load, not five shuffles, and a
multiprocessor does only one of either in a cycle.

A slot is written and read back by one thread, or between the two barriers by a raker. So the slots
are free again with no third barrier, and all of a kernel's calls share them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    constant,
    load_adjacent,
    pooled_shared,
    store_adjacent,
    unchecked,
)
from oxide.lang.groups import ranks
from oxide.lang.groups.attendance import meet_again, meet_everyone
from oxide.lang.groups.lanes import warp
from oxide.lang.groups.operators import is_plain
from oxide.lang.groups.ranks import WARP_SIZE
from oxide.runtime.abi import VECTOR_BYTES

Operator = Callable[[Any, Any], Any]

_VECTORS_PER_ROW = 8
"""So many fill the 32 banks."""
_VECTORS_KEPT = 3
"""A raker cannot hold more during its warp's scan, since more registers allow fewer blocks."""


def can_rake(op: Operator, value: Any) -> bool:
    """Whether the runs are whole vectors, and `op` is short enough to be repeated along one."""
    threads = ranks.block_size()
    return constant(threads) and threads % (4 * WARP_SIZE) == 0 and is_plain(op, value)


def reduce(op: Operator, value: Any) -> Any:
    slots = _Slots(value)
    total = pooled_shared(f"raked total {slots.itemsize}", (), type(value))
    meet_everyone()
    if ranks.thread_rank() < WARP_SIZE:
        folded = warp._fold(op, _pairwise(op, slots.run()), WARP_SIZE)
        if ranks.thread_rank() == 0:
            total[()] = folded
    meet_again()
    return type(value)(total[()])


def scan(op: Operator, value: Any, is_inclusive: bool) -> Any:
    """In the first thread, an exclusive scan gives any value."""
    slots = _Slots(value)
    if slots.vectors > _VECTORS_KEPT:
        return _scan_long_runs(op, slots, is_inclusive)
    meet_everyone()
    if ranks.thread_rank() < WARP_SIZE:
        run = slots.run()
        running = warp.shuffle_up(warp._scan(op, _pairwise(op, run)), 1)
        for vector in unroll(range(slots.vectors)):
            results: list[Any] = []
            for number in run[vector * slots.width :][: slots.width]:
                is_first = vector == 0 and not results and ranks.thread_rank() == 0
                before, running = running, number if is_first else op(running, number)
                results.append(running if is_inclusive else before)
            store_adjacent(slots.of_raker(vector), results, VECTOR_BYTES)
    meet_again()
    return type(value)(slots.own[()])


def _scan_long_runs(op: Operator, slots: "_Slots", is_inclusive: bool) -> Any:
    """A raker scans its run by itself, and each thread adds what comes before its run."""
    totals = pooled_shared(f"raked totals {slots.itemsize}", WARP_SIZE, slots.cls)
    meet_everyone()
    if ranks.thread_rank() < WARP_SIZE:
        running = None
        following = slots.read(0)
        for vector in unroll(range(slots.vectors)):
            numbers, results = following, []
            if vector + 1 < slots.vectors:
                following = slots.read(vector + 1)
            for number in numbers:
                before = number if running is None else running
                running = number if running is None else op(running, number)
                results.append(running if is_inclusive else before)
            store_adjacent(slots.of_raker(vector), results, VECTOR_BYTES)
        unchecked(totals, ranks.lane() * slots.itemsize)[()] = warp._scan(op, running)
    meet_again()
    run, within = divmod(ranks.thread_rank(), slots.vectors * slots.width)
    local = slots.cls(slots.own[()])
    earlier = slots.cls(unchecked(totals, max(run - 1, 0) * slots.itemsize)[()])
    if not is_inclusive and within == 0:
        return earlier
    return op(earlier, local) if run else local


def _pairwise(op: Operator, numbers: Sequence[Any]) -> Any:
    half = len(numbers) // 2
    return op(_pairwise(op, numbers[:half]), _pairwise(op, numbers[half:])) if half else numbers[0]


class _Slots:
    """One for each thread, into which it puts `value`."""

    def __init__(self, value: Any) -> None:
        self.cls, self.itemsize = type(value), np.dtype(type(value)).itemsize
        self.width = VECTOR_BYTES // self.itemsize
        self.vectors = ranks.block_size() // WARP_SIZE // self.width
        self.memory = pooled_shared(f"raked slots {self.itemsize}", ranks.block_size(), self.cls)
        vector, within = divmod(ranks.thread_rank(), self.width)
        self.own = unchecked(self.memory, self._offset(vector) + within * self.itemsize)
        self.own[()] = value

    def _offset(self, vector: int) -> int:
        """The vectors of each row change places, so that no two of eight rakers meet in a bank."""
        period = self.vectors & -self.vectors
        turn = vector // max(period, _VECTORS_PER_ROW) % min(period, _VECTORS_PER_ROW)
        return int(vector ^ turn) * VECTOR_BYTES

    def of_raker(self, vector: int) -> Any:
        return unchecked(self.memory, self._offset(ranks.lane() * self.vectors + vector))

    def read(self, vector: int) -> list[Any]:
        numbers = load_adjacent(self.of_raker(vector), self.width, VECTOR_BYTES)
        return [self.cls(number) for number in numbers]

    def run(self) -> list[Any]:
        return [number for vector in range(self.vectors) for number in self.read(vector)]
