"""Positions counted in one dimension, with x running fastest, as the hardware makes warps."""

from collections.abc import Callable, Iterator
from functools import partial

from oxide.codegen.frontend.primitives import assume_uniform, flat_position, own, volume
from oxide.lang.dtypes import Integer
from oxide.runtime.abi import MAX_THREADS

WARP_SIZE = 32
WHOLE_WARP = (1 << WARP_SIZE) - 1
MAX_WARPS = MAX_THREADS // WARP_SIZE

thread_rank: Callable[[], int] = partial(flat_position, "thread_idx", "block_dim")
block_rank: Callable[[], int] = partial(flat_position, "block_idx", "grid_dim")
block_size: Callable[[], int] = partial(volume, "block_dim")
block_count: Callable[[], int] = partial(volume, "grid_dim")


def group_index(group_kind: str, index: int) -> int:
    """Which group this is: the first of the two indices that open a `Disjoint`."""
    return own(index, group_kind, 0, 2, 3)  # type: ignore[no-any-return]


def group_stride(group_kind: str, rank: int, n: Integer, members: int) -> Iterator[int]:
    """A member's share of `range(n)`: the second of the two."""
    for i in range(rank, n, members):
        yield own(i, group_kind, 1, 2, 3)


def group_in_block(size: int) -> int:
    """Which of its block's runs of `size` threads this is."""
    return assume_uniform(thread_rank() // size, size)  # type: ignore[no-any-return]


def group_in_grid(size: int) -> int:
    """Which of the grid's runs of `size` threads this is, where each block begins a new one."""
    return block_rank() * ((block_size() + size - 1) // size) + group_in_block(size)


def lane() -> int:
    """This thread's position in its warp."""
    return thread_rank() % WARP_SIZE
