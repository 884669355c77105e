"""Finding misread DNA with a hash table: `python hash_table.py`.

A sequencer reads each part of a genome many times, so a run of 21 bases (a k-mer) that was seen
only once is probably a mistake. All threads count k-mers in one table, with atomics and no locks.
"""

import os
from dataclasses import dataclass

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

K = 21
EMPTY = -1
GOLDEN = ox.u64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, which scatters like keys.


@dataclass(frozen=True)
class Counter:
    """Counts keys that are not negative, by open addressing. A slot's key never changes."""

    keys: ox.Mut
    counts: ox.Mut

    @classmethod
    def with_room_for(cls, slots):
        return cls(rt.full(slots, EMPTY, ox.i64), rt.zeros(slots, ox.i32))

    def slots(self, key):
        """Every slot, in the order in which `key` tries them."""
        size = len(self.keys)
        home = int(ox.mulhi(ox.u64(key) * GOLDEN, ox.u64(size)))
        for slot in range(home, home + size):
            yield slot if slot < size else slot - size

    def add(self, key):
        for slot in self.slots(key):
            # Of the threads that race for an empty slot, one wins, and the rest see its key.
            if ox.atomic.compare_exchange(self.keys, slot, EMPTY, key) in (EMPTY, key):
                ox.atomic.add(self.counts, slot, 1)
                return
        raise MemoryError(f"all {len(self.keys)} slots are taken")

    def __getitem__(self, key):
        """The count. It uses no atomics, so it belongs in a later launch than `add`."""
        for slot in self.slots(key):
            if self.keys[slot] in (EMPTY, key):
                return self.counts[slot]
        return 0


def kmers(read):
    """Each run of `K` bases, packed at two bits a base."""
    packed = 0
    for position, base in enumerate(read):
        packed = (packed << 2 | int(base)) & (4**K - 1)
        if position >= K - 1:
            yield packed


@ox.kernel
def count(reads: ox.Array, seen: Counter):
    for i in ox.grid_stride(len(reads)):
        for kmer in kmers(reads[i]):
            seen.add(kmer)


@ox.kernel
def flag(reads: ox.Array, seen: Counter, suspect: ox.Disjoint):
    for i in ox.grid_stride(len(reads)):
        suspect[i] = any(seen[kmer] == 1 for kmer in kmers(reads[i]))


def sequence(reads, length=100, coverage=30, error_rate=0.001):
    """Reads from random places in a random genome, with a few bases wrong."""
    rng = np.random.default_rng(0)
    genome = rng.integers(0, 4, reads * length // coverage, np.uint8)
    bases = genome.take(rng.integers(0, len(genome), (reads, 1)) + np.arange(length), mode="wrap")
    return bases ^ (rng.random(bases.shape) < error_rate)


if __name__ == "__main__":
    full_size = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    reads = sequence(200_000 if full_size else 200)
    seen, suspect = Counter.with_room_for(10 * len(reads)), np.empty(len(reads), bool)
    count.over(len(reads))(reads, seen)
    flag.over(len(reads))(reads, seen, suspect)

    windows = np.lib.stride_tricks.sliding_window_view(reads, K, axis=1)
    packed = np.einsum("rwk,k", windows, 4 ** np.arange(K)[::-1])
    keys, counts = np.unique(packed, return_counts=True)
    in_order = seen.keys.to_numpy().argsort()[-len(keys) :]
    np.testing.assert_array_equal(seen.keys.to_numpy()[in_order], keys)
    np.testing.assert_array_equal(seen.counts.to_numpy()[in_order], counts)
    np.testing.assert_array_equal(suspect, np.isin(packed, keys[counts == 1]).any(axis=1))
    print(f"{suspect.sum()} of {len(reads)} reads are suspect, which matches NumPy")
