"""Assigns tiles of queries to CTAs. With GQA, adjacent heads of Q share one head of K and V."""

from collections.abc import Iterator
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import ceil_div


class Head(NamedTuple):
    """The matrices of one head of one sequence."""

    q: ox.Array
    k: ox.Array
    v: ox.Array
    out: ox.Mut


class QueryTile(NamedTuple):
    """One head's queries from `first_query` on, which attend to the first `key_tiles` tiles."""

    batch: int
    head: int
    first_query: int
    key_tiles: int


def gqa_group(q: ox.Array, k: ox.Array) -> int:
    """How many heads of Q share one of K and V."""
    return max(q.shape[1] // max(k.shape[1], 1), 1)


def head_at(q: ox.Array, k: ox.Array, v: ox.Array, out: ox.Mut, batch: int, head: int) -> Head:
    kv_head = head // gqa_group(q, k)
    return Head(q[batch, head], k[batch, kv_head], v[batch, kv_head], out[batch, head])


def count_tiles(q: ox.Array | rt.ArrayView, tile_m: int) -> int:
    return int(ox.i64(q.shape[0]) * q.shape[1] * ceil_div(q.shape[2], tile_m))


def tile_of_cta(
    q: ox.Array, k: ox.Array, v: ox.Array, out: ox.Mut, tile_m: int
) -> tuple[Head, int]:
    """With one CTA for each tile: this CTA's head, and its first query.

    A head's last queries come first, since under a causal mask they take longest.
    """
    tiles = ceil_div(q.shape[2], tile_m)
    matrix, tile = divmod(ox.block_idx.x, max(tiles, 1))
    return head_at(q, k, v, out, *divmod(matrix, max(q.shape[1], 1))), (tiles - 1 - tile) * tile_m


def persistent_tiles(
    q: ox.Array, k: ox.Array, tile_m: int, tile_n: int, causal: bool
) -> Iterator[QueryTile]:
    """The persistent scheduler. If `causal`, `tile_n` must equal `tile_m`.

    Under a causal mask a CTA takes tiles in pairs, a late one with an early one. All pairs then
    take the same time, so a static schedule stays balanced.
    """
    tiles, key_tiles = ceil_div(q.shape[2], tile_m), ceil_div(k.shape[2], tile_n)
    for position in range(ox.block_idx.x, count_tiles(q, tile_m * (1 + causal)), ox.grid_dim.x):
        matrix, early = divmod(position, max(ceil_div(tiles, 1 + causal), 1))
        batch, head = divmod(matrix, max(q.shape[1], 1))
        late = tiles - 1 - early
        for second in range(1 + (causal and late > early)):
            tile = early if second else late
            visible = min(key_tiles, tile + 1) if causal else key_tiles
            yield QueryTile(batch, head, tile * tile_m, visible)
