"""Sleep, and the GPU's clocks."""

import operator

from oxide.codegen.frontend.primitives import hints
from oxide.lang.dtypes import Integer
from oxide.lang.hardware import target

_LONGEST_SLEEP = 1_000_000


def nanosleep(nanoseconds: Integer) -> None:
    """Let other threads run for about that long: from no time to twice as long, and at most 1 ms.

    A negative time counts as none. It orders no access to memory. Raises `CompileError` unless
    `nanoseconds` is an integer.
    """
    duration = operator.index(nanoseconds)
    if target.is_gpu:
        hints.sleep(max(0, min(duration, _LONGEST_SLEEP)))
    else:
        # The duration is unused, or deadlock detection would take a growing backoff for progress.
        hints.sleep()


def clock() -> int:
    """The cycle counter of this thread's SM (`clock64`). Each SM has its own."""
    return hints.read_clock("clock64")  # type: ignore[no-any-return]


def global_timer() -> int:
    """Nanoseconds on a timer that the whole device shares. It may move in coarse steps."""
    return hints.read_clock("globaltimer")  # type: ignore[no-any-return]
