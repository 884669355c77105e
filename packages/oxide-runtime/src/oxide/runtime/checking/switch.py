"""Whether launches are being checked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Read once, since reading the environment would add a tenth to every launch's host time.
CHECKING = ContextVar("oxide_check", default=os.environ.get("OXIDE_CHECK", "") not in ("", "0"))


@contextmanager
def check() -> Iterator[None]:
    """Run the launches of this thread or asyncio task under the race checker.

    Each runs to its end on the CPU's model of the device that it would have used. Arrays on a GPU
    are copied to the host and back. `OXIDE_CHECK=1` does the same for a whole process.

    A launch then raises `RaceError` for what the checker finds, and `LaunchError` for a kernel
    that it cannot see into.
    """
    token = CHECKING.set(True)
    try:
        yield
    finally:
        CHECKING.reset(token)
