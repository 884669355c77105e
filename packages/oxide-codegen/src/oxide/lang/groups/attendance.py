"""The barriers of a block's collectives, which no thread may miss."""

from oxide.codegen.frontend.primitives import aligned_barrier, barrier, expect, is_whole
from oxide.lang.groups import ranks
from oxide.runtime.errors import DeadlockError


def meet_everyone() -> None:
    """Wait for the block. Raises `DeadlockError` if a thread is missing."""
    if is_whole():
        aligned_barrier()
        return
    present = barrier(True)
    expect(
        present == ranks.block_size(),
        DeadlockError,
        f"only {present} of a block's threads reached this collective",
    )


def meet_again() -> None:
    """Wait for the block, which `meet_everyone` has counted."""
    if is_whole():
        aligned_barrier()
    else:
        barrier()
