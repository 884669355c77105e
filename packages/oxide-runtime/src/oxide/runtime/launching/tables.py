"""The tables through which a kernel finds the members of its lists; see `abi.ListParam`.

A table is uploaded once for each set of addresses, and never changes, so it needs no stream
ordering. The members are checked, ordered and staged as any array argument is.
"""

import bisect
import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from oxide.runtime.backend import Device, Queue
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.calls.array_lists import with_members
from oxide.runtime.commands import ParameterBuffer
from oxide.runtime.launching.loaded_kernel import Config, LoadedKernel
from oxide.runtime.layout import Layout, address_of
from oxide.runtime.storage import Allocation

_KEPT = 16
_WORD = 8


class Table:
    """The rows of all of a launch's lists, in one allocation at `address`."""

    def __init__(self, words: np.ndarray, device: Device) -> None:
        self._is_on_gpu = device.is_gpu
        queue = _upload_queue(device) if device.is_gpu else device._backend.default_queue
        self._memory = Allocation(device, words.nbytes, queue)
        self._memory.export()  # So a GPU frees it only when all its streams are idle.
        self.address = self._memory.address
        queue.upload_now(self.address, address_of(words), words.nbytes)

    def use_on(self, queue: Queue) -> None:
        """Keep the memory for work that is about to be submitted."""
        if not self._is_on_gpu:
            self._memory.begin_use(queue, written=False)
        elif queue.is_capturing():
            queue.keep_alive(self)


@cache
def _upload_queue(device: Device) -> Queue:
    """A stream with no other work, so that an upload waits for no kernel."""
    return device._backend.acquire_queue()


class Placement:
    """The members' addresses in one launch: their table, and the memory that they span.

    Attributes:
        is_separate: No `Disjoint` member's span meets that of another member.
    """

    def __init__(
        self, table: Table, lows: np.ndarray, highs: np.ndarray, owned: np.ndarray
    ) -> None:
        self.table, order = table, np.argsort(lows)
        lows, highs, owned = lows[order], highs[order], owned[order]
        reach, owned_reach = (np.maximum.accumulate(ends) for ends in (highs, highs * owned))
        meets = np.where(owned[1:], reach[:-1], owned_reach[:-1]) > lows[1:]
        self.is_separate = not meets.any()
        self._lows, self._reaches = lows.tolist(), (owned_reach.tolist(), reach.tolist())

    def is_clear(self, low: int, high: int, is_disjoint: bool) -> bool:
        """Whether another argument's span meets no member that it must not overlap."""
        before = bisect.bisect_left(self._lows, high)
        return not before or self._reaches[is_disjoint][before - 1] <= low


class Tables:
    """The placements of one kernel's lists, for members with these layouts.

    Attributes:
        offsets: For the position of each `ListParam`, where its rows start in a table.
    """

    def __init__(
        self, kernel: LoadedKernel, counts: Sequence[int], layouts: Sequence[Layout]
    ) -> None:
        self._device, self._known = kernel.device, BoundedCache[Any, Placement](_KEPT)
        self._words = np.frombuffer(b"".join(bytes(_WORD) + one.words for one in layouts), np.int64)
        self._starts = np.cumsum([0, *(1 + 2 * len(one.shape) for one in layouts[:-1])])
        self._lows, self._highs = np.array([(one.low, one.high) for one in layouts], np.int64).T
        firsts = np.cumsum([0, *counts[:-1]])
        self.offsets = dict(zip(kernel.lists, (_WORD * self._starts[firsts]).tolist(), strict=True))
        self._owned = np.repeat([p.access == "disjoint" for p in kernel.lists.values()], counts)

    def at(self, addresses: tuple[int, ...]) -> Placement:
        if (known := self._known.get(addresses)) is None:
            words, starts = self._words.copy(), np.array(addresses, np.int64)
            words[self._starts] = starts
            spans = starts + self._lows, starts + self._highs
            known = Placement(Table(words, self._device), *spans, self._owned)
            self._known.put(addresses, known)
        return known


class ListKernel(LoadedKernel):
    """A kernel with lists of given lengths, whose members are as further parameters of it.

    Each launch has a copy of its own, which keeps that launch's table alive.
    """

    def __init__(self, kernel: LoadedKernel, counts: tuple[int, ...]) -> None:
        vars(self).update(vars(kernel))
        self.by_lengths = BoundedCache(0)  # The original's would make a cycle.
        lists = zip(kernel.lists.values(), counts, strict=True)
        members = [param.member(at) for param, count in lists for at in range(count)]
        self.first_member, self._counts = len(kernel.params), counts
        self._set_params((*kernel.params, *members))
        self._tables = BoundedCache[Any, Tables](_KEPT)
        self._placed: tuple[tuple[int, ...], Tables, Placement] | None = None

    def tables(self, leaves: Sequence[Any]) -> Tables:
        layouts = tuple([member._layout for member in leaves[self.first_member :]])
        known = self._tables.get(layouts)
        return known or self._tables.put(layouts, Tables(self, self._counts, layouts))

    def pack(
        self,
        config: Config,
        leaves: Sequence[Any],
        queue: Queue,
        buffer: ParameterBuffer | None = None,
    ) -> ParameterBuffer:
        spare, members = self.device._backend.spare_address, leaves[self.first_member :]
        addresses = tuple([one.address if one._layout.size else spare for one in members])
        if (placed := self._placed) is None or placed[0] != addresses:
            tables = self.tables(leaves)
            placed = self._placed = addresses, tables, tables.at(addresses)
        table, own = placed[2].table, list(leaves[: self.first_member])
        table.use_on(queue)
        for position, offset in placed[1].offsets.items():
            own[position : position + 2] = 0, table.address + offset
        return super().pack(config, own, queue, buffer)


def expanded(kernel: LoadedKernel, leaves: Sequence[Any]) -> tuple[ListKernel, list[Any]]:
    """The kernel and the leaves of a launch, with the members of its lists after the others."""
    counts = tuple([leaves[position + 2] for position in kernel.lists])
    known = kernel.by_lengths.get(counts) or kernel.by_lengths.put(
        counts, ListKernel(kernel, counts)
    )
    return copy.copy(known), with_members(leaves)
