"""The shapes of the Hopper matmul, and the resources that each takes."""

from dataclasses import dataclass

import oxide.lang as ox

LINE_BYTES = 128
STAGING_COLS = 64
"""A consumer's result leaves through shared memory this many columns at a time."""
STAGING_TILES = 2
PARTIAL_PADDING = 8
"""Spreads the rows of a block's partial sums over the banks."""

_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 2 * 1024
"""For the system, and for the barriers."""
_MOST_STAGES = 8


@dataclass(frozen=True)
class Tiling:
    """A block computes `rows` by `cols` of the result. At most one of the other two exceeds 1."""

    rows: int
    cols: int
    stacked: int = 1
    """The blocks of a cluster take tiles one above the other, and share their slices of `b`."""
    split: int = 1
    """The blocks of a cluster each take a part of one tile's depth."""

    @property
    def name(self) -> str:
        stacked, split = f"-stack{self.stacked}", f"-split{self.split}"
        return f"{self.rows}x{self.cols}{stacked * (self.stacked > 1)}{split * (self.split > 1)}"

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

    @property
    def depth_bytes(self) -> int:
        """Narrow tiles take longer steps, which would else be over before their barriers."""
        return LINE_BYTES * (2 if self.cols < STAGING_COLS else 1)

    @property
    def stages(self) -> int:
        room = _SHARED_BYTES // self.blocks_per_multiprocessor - _RESERVED_BYTES
        if self.cols >= STAGING_COLS:
            room -= STAGING_TILES * self.rows * STAGING_COLS * 2
        room -= (self.split - 1) * self.rows * (self.cols + PARTIAL_PADDING) * 4
        return min(room // ((self.rows + self.cols) * self.depth_bytes), _MOST_STAGES)
