"""Fetches ahead what an epilogue is likely to read, since the tensor cores idle while it waits.

A guess that is wrong costs only time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.plan_cache import key_with_functions
from oxide.kernels.matmul.batches import Epilogue
from oxide.kernels.matmul.ring import Ring

LEAD = 8
"""Blocks start between once and twice this many steps before a tile ends, to spread the load."""


def residuals_of(epilogue: Epilogue, c: rt.ArrayView) -> tuple[Any, ...]:
    """The arrays that it captures which have packed rows, and the shape of a matrix of `c`."""
    _, captured = key_with_functions(None, (epilogue,), [])
    return tuple(
        array
        for array, view in zip(captured, map(rt.view, captured), strict=True)
        if view.shape == c.shape[-2:] and view.strides[-1] == view.dtype.itemsize
    )


def prefetcher(residuals: Sequence[Any], ring: Ring, row: int, col: int) -> Callable[[int], None]:
    """In a kernel: what a consumer, whose share of a tile has that corner, does after each step."""
    threads = ox.warpgroup.size // ox.Accumulator.rows
    cols = ring.tiling.cols // threads

    def after_step(step: int) -> None:
        if residuals and step == max(ring.steps - LEAD - ox.block_idx.x % LEAD, 0):
            down, part = divmod(ox.warpgroup.rank, threads)
            for residual in ox.unroll(residuals):
                ox.prefetch(residual, (row + down, col + part * cols), cols)

    return after_step
