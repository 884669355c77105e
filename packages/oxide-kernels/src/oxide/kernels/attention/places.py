"""Gives each block of a grid some queries of one head."""

from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import divide_up


def count_blocks(q: Any, queries: int) -> int:
    return int(q.shape[0] * q.shape[1] * divide_up(q.shape[2], queries))


def place_of_block(q: Any, k: Any, v: Any, out: Any, queries: int) -> tuple[tuple[Any, ...], int]:
    """The four matrices of this block's head, and its first query.

    A head's late queries come first, since with a causal mask they take longest.
    """
    tiles, group = divide_up(q.shape[2], queries), q.shape[1] // max(k.shape[1], 1)
    matrix, tile = divmod(ox.block_idx.x, max(tiles, 1))
    batch, head = divmod(matrix, max(q.shape[1], 1))
    shared = head // max(group, 1)
    matrices = q[batch, head], k[batch, shared], v[batch, shared], out[batch, head]
    return matrices, (tiles - 1 - tile) * queries
