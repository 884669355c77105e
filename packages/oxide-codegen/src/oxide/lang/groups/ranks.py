"""Flat ranks of threads, blocks and groups. x varies fastest, as when the hardware forms warps."""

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
    """A group's index in the grid, marked as the first of the two owned indices of a `Disjoint`."""
    return own(index, group_kind, 0, 2, 3)  # type: ignore[no-any-return]


def group_stride(group_kind: str, rank: int, n: Integer, members: int) -> Iterator[int]:
    """A group-stride loop over `range(n)`, which gives the second of those two indices."""
    for i in range(rank, n, members):
        yield own(i, group_kind, 1, 2, 3)


def group_in_block(size: int) -> int:
    """The index within the block of this thread's group of `size` consecutive threads."""
    return assume_uniform(thread_rank() // size, size)  # type: ignore[no-any-return]


def group_in_grid(size: int) -> int:
    """That group's index within the grid. No group spans two blocks."""
    return block_rank() * ((block_size() + size - 1) // size) + group_in_block(size)


def lane() -> int:
    """This thread's position in its warp."""
    return thread_rank() % WARP_SIZE
