"""The shapes of the Hopper matmul, and the resources that each takes."""

from dataclasses import dataclass

import oxide.lang as ox

LINE_BYTES = 128
STAGING_COLS = 64
"""A consumer's result leaves through shared memory this many columns at a time."""
STAGING_TILES = 2
RELAY_PADDING, PARTIAL_PADDING = 4, 8
"""These spread rows of sums over the banks."""

_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 2 * 1024
"""For the system, and for the barriers."""
_MOST_STAGES = 8


@dataclass(frozen=True)
class Tiling:
    """A block computes `rows` by `cols` of the result. At most one of the others exceeds 1."""

    rows: int
    cols: int
    stacked: int = 1
    """The blocks of a cluster take tiles one above the other, and share their slices of `b`."""
    split: int = 1
    """The blocks of a cluster each take a part of one tile's depth."""

    @property
    def name(self) -> str:
        kinds = {"stack": self.stacked, "split": self.split}
        cluster = "".join(f"-{kind}{blocks}" for kind, blocks in kinds.items() if blocks > 1)
        return f"{self.rows}x{self.cols}{cluster}"

    @property
    def span(self) -> tuple[int, int]:
        """The rows and the columns that a cluster covers."""
        return self.rows * self.stacked, self.cols

    @property
    def consumers(self) -> int:
        return self.rows // ox.Accumulator.rows

    @property
    def cluster(self) -> int:
        return self.stacked * self.split

    @property
    def blocks_per_multiprocessor(self) -> int:
        """Small blocks go two together, so that one can start while another ends."""
        return 2 if self.rows * self.cols <= 64 * 64 else 1

    def clusters_on(self, multiprocessors: int) -> int:
        """How many run at once. A cluster lies within one group of multiprocessors, so larger
        ones leave a few idle: of an H200's 132, clusters of four have 120."""
        if self.cluster > 2:
            multiprocessors -= multiprocessors // 11
        return max(multiprocessors * self.blocks_per_multiprocessor // self.cluster, 1)

    @property
    def depth_bytes(self) -> int:
        """Narrow tiles take longer steps, which would else be over before their barriers."""
        return LINE_BYTES * (2 if self.cols < STAGING_COLS else 1)

    def stages(self, by_tma: bool) -> int:
        """As many as fit beside an outbox, or else a relay. No other way out takes more."""
        room = _SHARED_BYTES // self.blocks_per_multiprocessor - _RESERVED_BYTES
        if by_tma:
            room -= self.rows * STAGING_TILES * STAGING_COLS * 2
        elif self.cols >= STAGING_COLS:
            room -= self.rows * (STAGING_COLS + RELAY_PADDING) * 4
        room -= (self.split - 1) * self.rows * (self.cols + PARTIAL_PADDING) * 4
        return min(room // ((self.rows + self.cols) * self.depth_bytes), _MOST_STAGES)
