"""Positions counted in one dimension, with x running fastest, as the hardware makes warps."""

from collections.abc import Iterator
from typing import Any

from oxide.codegen.frontend.primitives import own
from oxide.lang.position import block_dim, block_idx, grid_dim, thread_idx

WARP_SIZE = 32


def thread_rank() -> int:
    return thread_idx.x + block_dim.x * (thread_idx.y + block_dim.y * thread_idx.z)


def block_size() -> int:
    return block_dim.x * block_dim.y * block_dim.z


def block_rank() -> int:
    return block_idx.x + grid_dim.x * (block_idx.y + grid_dim.y * block_idx.z)


def block_count() -> int:
    return grid_dim.x * grid_dim.y * grid_dim.z


def group_index(way: str, index: int) -> Any:
    """Which group this is: the first of the two indices that open a `Disjoint`."""
    return own(index, way, 0, 2, 3)


def group_share(way: str, rank: int, n: int, members: int) -> Iterator[int]:
    """A member's share of `range(n)`: the second of the two."""
    for i in range(rank, n, members):
        yield own(i, way, 1, 2, 3)


def index_of_part(size: int) -> int:
    """Which of the grid's runs of `size` threads this is, where each block begins a new one."""
    return block_rank() * ((block_size() + size - 1) // size) + thread_rank() // size
