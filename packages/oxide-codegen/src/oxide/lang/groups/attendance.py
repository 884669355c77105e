"""The barriers of a block's collectives, which no thread may miss."""

from oxide.codegen.frontend.primitives import (
    aligned_barrier,
    barrier,
    call_number,
    expect,
    is_whole,
    pooled_shared,
)
from oxide.lang.dtypes import u32
from oxide.lang.groups import ranks
from oxide.runtime.errors import DeadlockError


def meet_everyone() -> None:
    """Wait for the block. Raises `DeadlockError` if a thread is missing."""
    if is_whole():
        aligned_barrier()
        return
    # The barrier would also count threads that are at another collective.
    here, last_threads = u32(call_number()), pooled_shared("collective", (), u32)
    if ranks.thread_rank() == ranks.block_size() - 1:
        last_threads[()] = here
    _meet_and_count()
    expect(
        last_threads[()] == here, DeadlockError, "a block's threads are at different collectives"
    )


def meet_again() -> None:
    """The barrier that follows `meet_everyone`."""
    if is_whole():
        aligned_barrier()
    else:
        # A thread at `any` or `all` may have been counted the first time.
        _meet_and_count()


def _meet_and_count() -> None:
    present = barrier(True)
    expect(
        present == ranks.block_size(),
        DeadlockError,
        f"only {present} of a block's threads reached this collective",
    )
