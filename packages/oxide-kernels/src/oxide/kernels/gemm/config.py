"""A GEMM's tile and cluster shape, the resources that those take on Hopper, and its operands."""

from dataclasses import dataclass, field
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, maximum

LINE_BYTES = 128
"""A cache line, and the widest swizzle. A K tile has this many bytes of each row of A."""

_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 2 * 1024
"""For the system and the mbarriers."""
_MAX_STAGES = 16
_SLICE_UNIT = 8
_RESIDENT = (
    {3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15},
    {3: 79, 4: 62, 5: 47, 6: 39, 7: 32, 8: 30},
)
"""The clusters of each size that fit an H200's 132 SMs, with one CTA on each and with two."""


@dataclass(frozen=True)
class GemmConfig:
    """A CTA computes an `m` x `n` tile of C.

    A cluster is `multicast` x `multicast_a` x `split_k` CTAs along M, N and K, ranked so.
    """

    m: int
    n: int
    multicast: int = 1
    """This many CTAs form a cluster along M, and share each tile of B by TMA multicast."""
    split_k: int = 1
    """This many CTAs form a cluster, and each computes a slice of K for the same tile."""
    multicast_a: int = field(default=1, kw_only=True)
    """This many CTAs form a cluster along N, and share each tile of A by TMA multicast."""
    realigns: str = field(default="", kw_only=True)
    """Which of "a" and "b" may have unaligned lines, and so come by `RealigningLoader`."""

    @property
    def name(self) -> str:
        """As it appears in a variant's name."""
        kinds = {"stack": self.multicast, "row": self.multicast_a, "split": self.split_k}
        cluster = "".join(f"-{kind}{ctas}" for kind, ctas in kinds.items() if ctas > 1)
        return f"{self.m}x{self.n}{cluster}" + f"-unaligned-{self.realigns}" * bool(self.realigns)

    @property
    def cluster_size(self) -> int:
        return self.multicast * self.multicast_a * self.split_k

    def cluster_position(self) -> tuple[int, int, int]:
        """In a kernel: where this CTA is in its cluster, along M, N and K."""
        others, m = divmod(ox.cluster.block_rank, self.multicast)
        k, n = divmod(others, self.multicast_a)
        return m, n, k % self.split_k

    def cluster_offset(self) -> tuple[int, int]:
        """In a kernel: where this CTA's tile starts within the `cluster_tile`."""
        row, col, _ = self.cluster_position()
        return row * self.m, col * self.n

    def sharing_a(self) -> tuple[int, ...]:
        """In a kernel: the ranks of the CTAs that have the same tiles of A, from this one on."""
        m, n, k = self.cluster_position()
        return tuple(self.rank_at(m, n + i, k) for i in range(self.multicast_a))

    def sharing_b(self) -> tuple[int, ...]:
        m, n, k = self.cluster_position()
        return tuple(self.rank_at(m + i, n, k) for i in range(self.multicast))

    def rank_at(self, m: int, n: int, k: int) -> int:
        """The rank of the CTA at a `cluster_position`, which wraps around."""
        others = n % self.multicast_a + k % self.split_k * self.multicast_a
        return m % self.multicast + others * self.multicast

    def multicast_to(self, ranks: tuple[int, ...]) -> bool | tuple[int, ...]:
        """The `multicast` argument for these CTAs, as a constant if it can be."""
        return ranks if 1 < len(ranks) < self.cluster_size else len(ranks) > 1

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """The rows and columns of C that one cluster covers."""
        return self.m * self.multicast, self.n * self.multicast_a

    @property
    def stored_n(self) -> int:
        """The columns that a CTA stores. With split-K, as many CTAs as can each take a slice."""
        counts = range(1, self.split_k + 1)
        return self.n // max(n for n in counts if n == 1 or self.n % (n * _SLICE_UNIT) == 0)

    @property
    def consumers(self) -> int:
        """The warpgroups that run wgmma, each on 64 rows of the tile."""
        return self.m // ox.Accumulator.rows

    @property
    def k_bytes(self) -> int:
        """The length of a K tile. Narrow tiles double it, or barriers would dominate their time."""
        return LINE_BYTES * (2 if self.n < 64 else 1)

    @property
    def stage_bytes(self) -> int:
        """Realigning takes another vector for each line, and B's may be as short as its panels."""
        panel = min(2 * self.n & -2 * self.n, LINE_BYTES)
        realigned = self.m * ("a" in self.realigns) + self.n * LINE_BYTES // panel * (
            "b" in self.realigns
        )
        return (self.m + self.n + realigned * VECTOR_BYTES // LINE_BYTES) * self.k_bytes

    @property
    def ctas_per_sm(self) -> int:
        """Small CTAs run in pairs, so that one's prologue overlaps the other's epilogue."""
        return 2 if max(self.m, self.n) <= 64 else 1

    def resident_clusters(self, sm_count: int) -> int:
        """How many clusters run at once, which is the size of a wave.

        A cluster cannot span GPCs, so clusters of over two CTAs leave some SMs idle.
        """
        if self.cluster_size > 2:
            return maximum(sm_count * _RESIDENT[self.ctas_per_sm - 1][self.cluster_size] // 132, 1)
        return maximum(sm_count * self.ctas_per_sm // self.cluster_size, 1)

    def stages(self, epilogue_bytes: int) -> int:
        """As many pipeline stages as fit in shared memory beside the epilogue's buffers."""
        free = _SHARED_BYTES // self.ctas_per_sm - _RESERVED_BYTES - epilogue_bytes
        return min(free // self.stage_bytes, _MAX_STAGES)


class Operands(NamedTuple):
    """What a kernel tells its loader and its scheduler."""

    a: ox.Array
    b: ox.Array
    c: ox.Mut
    config: GemmConfig
