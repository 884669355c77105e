"""Split-K within a cluster: its CTAs each sum a slice of K, and add their sums in a fixed order.

`last_wave` has split-K through a workspace, and `matmul/cost_model.py` compares the two.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div
from oxide.kernels.gemm.config import GemmConfig, Operands
from oxide.kernels.gemm.schedulers import (
    MmaAccumulator,
    PersistentScheduler,
    WorkTile,
)


class ClusterSplitKScheduler(PersistentScheduler):
    """A cluster has one tile, whose partial sums it reduce-scatters through shared memory.

    Each CTA stores a slice of the columns. The others send it their partial sums for that slice by
    bulk copies, since single stores to distributed shared memory are serialised. Both ends of a
    copy are in pipeline stages, so the first of the `exchange`'s two stages has no data: it only
    tells the other CTAs that this one has finished with its stages.
    """

    def __init__(self, dtype: DType, operands: Operands, k_tiles: int) -> None:
        config = operands.config
        super().__init__(operands, max(ceil_div(k_tiles, config.split_k), 1))
        row, col, self.split = config.cluster_position()
        self.dtype, self.slices = dtype, config.n // config.stored_n
        self.ranks = tuple(config.rank_at(row, col, split) for split in range(config.split_k))
        self.consumers = ox.NamedBarrier(config.consumers * ox.warpgroup.size)
        self.exchange = ox.Pipeline(2, config.consumers, ox.warpgroup, multicast=self.ranks)
        self.is_leader = ox.block.rank == ox.warpgroup.size

    def tiles(self) -> Iterator[WorkTile]:
        position = ox.block_idx.x // ox.cluster.blocks
        yield self.work_at(position, self.split * self.k_tiles, self.k_tiles)

    def consumer_tiles(self) -> Iterator[WorkTile]:
        yield from self.tiles()
        if self.is_leader:
            self.exchange.drain()

    def stored_part(
        self, acc: MmaAccumulator, origin: tuple[int, int], stages: tuple[ox.Tiles, ...]
    ) -> tuple[MmaAccumulator, int]:
        config, cols = self.config, acc.shape[1] // self.slices
        if isinstance(acc, ox.Accumulator):
            self.mine: MmaAccumulator = ox.Accumulator(cols, acc.dtype)
        else:
            self.mine = ox.WarpAccumulator((acc.shape[0], cols), acc.dtype)
        size, others = config.m * config.stored_n, config.split_k - 1
        slots = [
            memory[at : at + size]
            for memory in [each.view(self.dtype) for each in stages]
            for at in range(0, len(memory) - size + 1, size)
        ]
        self.incoming, self.outgoing = slots[:others], slots[others:][: min(self.slices, others)]
        assert len(self.outgoing) == min(self.slices, others), "the stages cannot hold the sums"
        return self.mine, self.split % self.slices * cols

    def fixup(self, acc: MmaAccumulator, work: WorkTile, consumer: int) -> bool:
        split, threads = self.split, self.config.consumers * ox.warpgroup.size
        count, width = len(self.incoming[0]) // threads, VECTOR_BYTES // self.dtype.itemsize
        values, sums = np.empty(self.slices * count, self.dtype), np.empty(count, self.dtype)
        for number, (_, _, value) in enumerate(acc):  # From the first columns to the last.
            values[number] = value

        def vectors(slot: ox.Mut) -> ox.Mut:
            """This thread's, which lie beside those of its neighbours."""
            thread = consumer * ox.warpgroup.size + ox.warpgroup.rank
            return slot.reshape(-1, threads, width)[:, thread]

        # Before the mainloop, one thread's wait would cost all of it its uniform registers.
        if self.is_leader:
            with self.exchange.produce(0):
                pass
        self.consumers.sync()
        with self.exchange.consume(sync=False):
            pass
        for owner in ox.unroll(range(self.slices)):
            part = values[owner * count : (owner + 1) * count]
            if owner in (0, split):
                for i in _registers(count):
                    sums[i] = part[i]
            if owner != split:
                mine = vectors(_slot_for(self.outgoing, owner, split))
                for i in _registers(count // width):
                    ox.store_vector(mine[i], 0, [part[i * width + j] for j in range(width)])
        ox.fence_async()
        self.consumers.sync()
        if self.is_leader:
            self._send()
        with self.exchange.consume(sync=False):
            pass
        if split >= self.slices:
            return False
        for slot in ox.unroll(self.incoming):
            for i in _registers(count // width):
                for j, value in enumerate(ox.load_vector(vectors(slot)[i], 0, width)):
                    sums[i * width + j] += value
        number = -1

        def next_sum(*_: object) -> Any:
            nonlocal number
            number += 1
            return sums[number]

        self.mine.update(next_sum)
        return True

    def _send(self) -> None:
        split, slot_bytes = self.split, len(self.incoming[0]) * self.dtype.itemsize
        expected = len(self.incoming) * slot_bytes * (split < self.slices)
        self.exchange.drain()
        with self.exchange.produce(expected) as (_, barrier):
            for owner in ox.unroll(range(self.slices)):
                if owner != split:
                    there = _slot_for(self.incoming, split, owner)
                    here = _slot_for(self.outgoing, owner, split)
                    ox.tma.send_run(there, here, barrier, self.ranks[owner])


def stages_hold_partials(config: GemmConfig, stages: int, itemsize: int) -> bool:
    """Whether `ClusterSplitKScheduler` has room for its sums, in plain stages of A and of B."""
    slot, others = config.m * config.stored_n * itemsize, config.split_k - 1
    slots = sum(stages * lines * config.k_bytes // slot for lines in (config.m, config.n))
    return slots >= others + min(config.n // config.stored_n, others)


def _slot_for(slots: list[ox.Mut], other: int, holder: int) -> ox.Mut:
    """Split `holder` has a slot for each other split, in their order."""
    found = slots[0]
    for number in ox.unroll(range(1, len(slots))):
        found = slots[number] if number == other - (other > holder) else found
    return found


def _registers(count: int) -> Iterable[int]:
    """Unrolled on a GPU, which cannot index registers. A loop compiles faster for the CPU."""
    return ox.unroll(range(count)) if ox.target.is_gpu else range(count)
