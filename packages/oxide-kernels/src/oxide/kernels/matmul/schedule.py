"""Which tiles of the result each block of the Hopper matmul takes, and how much of their depth."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.batches import Batch, count_matrices, split_position
from oxide.kernels.matmul.ring import Ring
from oxide.kernels.matmul.tilings import Tiling
from oxide.kernels.matmul.warps import tile_corner, tiles_in

BAND = 16
"""Tiles are taken down bands of this many, so that those in flight share operands in L2."""


class Task(NamedTuple):
    batch: Batch
    row: int
    col: int
    first_step: int
    steps: int
    slot: int
    """Which part and span of the tail get the sums. Negative if they are complete."""


def count_spans(c: Any, tiling: Tiling) -> int:
    return count_matrices(c) * tiles_in(c.shape, tiling.span)


def span_at(position: int, c: Any, tiling: Tiling) -> tuple[Batch, int, int]:
    """The matrix and the top left corner of what one cluster covers."""
    batch, within = split_position(c, position, tiles_in(c.shape, tiling.span))
    row, col = tile_corner(within, c.shape, tiling.span, BAND // tiling.stacked)
    return batch, row, col


def tasks_of_block(c: Any, ring: Ring, tail: Any) -> Iterator[Task]:
    """Clusters take the spans in turn. The last ones come once for each part of the `tail`."""
    tiling, blocks = ring.tiling, ox.cluster.blocks
    parts, shared = (1, 0) if tail is None else tail.shape[:2]
    whole, down = count_spans(c, tiling) - shared, ox.cluster.block_rank % tiling.stacked
    for turn in range(ox.block_idx.x // blocks, whole + parts * shared, ox.grid_dim.x // blocks):
        position, first_step, steps = turn, ring.first_step, ring.steps
        if tail is not None and turn >= whole:
            part, number = divmod(turn - whole, max(shared, 1))
            steps = max(divide_up(steps, max(parts, 1)), 1)
            position, first_step = whole + number, part * steps
        batch, row, col = span_at(position, c, tiling)
        yield Task(batch, row + down * tiling.rows, col, first_step, steps, turn - whole)
