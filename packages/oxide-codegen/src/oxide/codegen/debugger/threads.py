"""A launch's threads and blocks, their barriers and warp exchanges, and the order that they run in.

The order is the CPU device's: blocks run cluster by cluster, or all together in a cooperative
launch. In each round, every thread that can runs until it next waits, in order of rank.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from types import FrameType
from typing import Any

import numpy as np

from oxide.codegen.debugger.arrays import UNWRITTEN, NDArray
from oxide.lang.groups.ranks import WARP_SIZE, WHOLE_WARP
from oxide.runtime.abi import Dim3
from oxide.runtime.host import Geometry

SHARED_BYTES = 256 * 1024
"""The addresses of shared memory, which are all that a wgmma's descriptor can hold."""


def always() -> bool:
    return True


class Thread:
    """One of the kernel's threads.

    Attributes:
        is_released: Whether it can go on from where it waits. `None` once it has ended.
        frame: Where it waits.
        root: The frame that called the kernel for it.
        calls: How often it has been at each site whose copies may differ.
    """

    frame: FrameType
    root: FrameType
    carrier: Any = None
    exchanged: tuple[int, int] | None = None

    def __init__(self, block: "Block", rank: int, index: Dim3) -> None:
        self.block, self.rank, self.index = block, rank, index
        self.is_released: Callable[[], bool] | None = always
        self.calls: dict[int, int] = {}

    def __str__(self) -> str:
        return f"block {self.block.index}, thread {self.index}"


class Warp:
    def __init__(self, lanes: int) -> None:
        self._live, self._arrived = (1 << lanes) - 1, 0
        self._offers: dict[int, tuple[Thread, int, int, int]] = {}
        """For each lane that waits: its thread, its mask, its value, and the lane that it reads."""

    def offer(self, thread: Thread, mask: int, value: int, source: int) -> None:
        """Join an exchange. `thread.exchanged` is set once all live lanes of `mask` have."""
        lane, thread.exchanged = thread.rank % WARP_SIZE, None
        self._offers[lane] = thread, mask, value, source % WARP_SIZE
        self._arrived |= 1 << lane
        self._settle(mask)

    def retire(self, thread: Thread) -> None:
        self._live &= ~(1 << thread.rank % WARP_SIZE)
        for mask in {offer[1] for offer in self._offers.values()}:
            self._settle(mask)

    def _settle(self, mask: int) -> None:
        if (members := mask & self._live) & ~self._arrived:
            return
        offers = {lane: offer for lane, offer in self._offers.items() if members >> lane & 1}
        if any(offer[1] != mask for offer in offers.values()):
            return
        ballot = sum(1 << lane for lane, offer in offers.items() if offer[2])
        for lane, (thread, _, _, source) in offers.items():
            thread.exchanged = offers[source][2] if source in offers else WHOLE_WARP, ballot
            del self._offers[lane]
        self._arrived ^= members


class Block:
    """A resident block.

    Attributes:
        position: Its place in `residents`, which has all the blocks that run together with it.
        passed: How many times its barrier has opened.
        outcome: The number of true votes when that last happened.
    """

    def __init__(self, index: Dim3, size: int, residents: list["Block"], state_bytes: int) -> None:
        self.index, self.residents, self.position = index, residents, len(residents)
        self.warps = [Warp(min(size - at, WARP_SIZE)) for at in range(0, size, WARP_SIZE)]
        self.passed = self.outcome = self._arrived = self._votes = 0
        self._live, self._state_bytes = size, state_bytes
        residents.append(self)

    @cached_property
    def memory(self) -> NDArray:
        """Its shared memory, and then the state of the CPU models."""
        memory = np.zeros(SHARED_BYTES + self._state_bytes, np.uint8)
        memory[:SHARED_BYTES] = UNWRITTEN
        return memory

    def arrive(self, vote: bool) -> None:
        self._arrived += 1
        self._votes += vote
        self._settle()

    def retire(self, thread: Thread) -> None:
        """Nobody waits for a thread that has ended."""
        thread.is_released = None
        self._live -= 1
        self._settle()
        self.warps[thread.rank // WARP_SIZE].retire(thread)

    def _settle(self) -> None:
        if self._arrived == self._live:
            self.passed, self.outcome = self.passed + 1, self._votes
            self._arrived = self._votes = 0


def resident_threads(
    geometry: Geometry, is_cooperative: bool, state_bytes: int
) -> Iterator[list[Thread]]:
    """Each set of threads that run together."""
    cluster, indices = geometry.cluster, list(_positions(geometry.block))
    x, y, z = (length // step for length, step in zip(geometry.grid, cluster, strict=True))
    blocks: Iterator[Any] = (
        tuple(at * step + offset for at, step, offset in zip(corner, cluster, within, strict=True))
        for corner in _positions((x, y, z))
        for within in _positions(cluster)
    )
    count = math.prod(geometry.grid if is_cooperative else cluster)
    while together := list(itertools.islice(blocks, count)):
        residents: list[Block] = []
        for index in together:
            Block(index, len(indices), residents, state_bytes)
        yield [Thread(block, *each) for block in residents for each in enumerate(indices)]


def _positions(lengths: Dim3) -> Iterator[Dim3]:
    """With x varying fastest."""
    width, height, depth = lengths
    return ((x, y, z) for z in range(depth) for y in range(height) for x in range(width))
