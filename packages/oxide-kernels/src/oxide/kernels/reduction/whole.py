"""The sum of a whole array, at the speed of memory and in a fixed order.

The blocks take tiles in turn, and each leaves one total. A second launch of one block adds those.
"""

import operator
from typing import Any

import oxide.lang as ox
from oxide.kernels.indexing import load_run

THREADS = 512
LOADS = 4
"""The vector loads that a thread has in flight."""
VECTOR_BYTES = 16
BLOCKS_PER_SM = 12
"""Several waves, however many blocks the registers let one multiprocessor hold."""


def tile_length(itemsize: int) -> int:
    return THREADS * LOADS * (VECTOR_BYTES // itemsize)


def pairwise_sum(values: Any) -> Any:
    if len(values) == 1:
        return values[0]
    return pairwise_sum(values[: len(values) // 2]) + pairwise_sum(values[len(values) // 2 :])


@ox.kernel(block=THREADS, negative_indices=False)
def sum_tiles(
    x: ox.Array, totals: ox.Disjoint, term: ox.Const[Any], accumulator: ox.Const[Any]
) -> None:
    """Each element is cast to `term`, and added in `accumulator`. `totals` has a row a block."""
    width, tile = VECTOR_BYTES // x.itemsize, tile_length(x.itemsize)
    total = accumulator.type(0)
    for first in range(ox.block_idx.x * tile, x.size, ox.grid_dim.x * tile):
        starts = [first + (load * THREADS + ox.block.rank) * width for load in range(LOADS)]
        values = [value for start in starts for value in load_run(x, start, width)]
        total += pairwise_sum([accumulator.type(term.type(value)) for value in values])
    total = ox.block.reduce(operator.add, total)
    for only in ox.block.stride(1):
        totals[ox.block.index(), only] = totals.dtype.type(total)
