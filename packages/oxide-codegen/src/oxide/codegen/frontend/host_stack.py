"""Room on Python's own stack, where each inlined call or nested statement takes a dozen frames."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_RECURSION_LIMIT = 20_000
_FRAME_WORDS = 2**17


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def in_one_chunk(work: Callable[[], None]) -> None:
    """Run `work` from a frame so large that CPython maps as much again for the frames after it.

    CPython otherwise maps and unmaps a chunk of 16 KB whenever a call crosses the end of one.
    """
    work()


in_one_chunk.__code__ = in_one_chunk.__code__.replace(co_stacksize=_FRAME_WORDS)
