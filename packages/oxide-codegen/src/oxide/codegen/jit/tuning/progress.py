"""Tells the user why a first launch is taking long."""

import contextlib
import sys
import time

_QUIET_SECONDS = 2.0

clock = time.monotonic


class Progress:
    """Writes a line to stderr every two seconds, so a quick tuning shows nothing."""

    def __init__(self, kernel: str) -> None:
        self._kernel, self._last, self._has_spoken = kernel, clock(), False

    def step(self, activity: str, done: int, total: int) -> None:
        """Note that one more of `total` steps is about to be taken."""
        if (now := clock()) - self._last >= _QUIET_SECONDS:
            self._last, self._has_spoken = now, True
            self._say(f"{activity} {done + 1} of {total}")

    def finish(self, choice: str) -> None:
        """Give the result, to a user who has been told of the wait."""
        if self._has_spoken:
            self._say(f"chose {choice}")

    def _say(self, text: str) -> None:
        # A missing or closed stderr must not fail a launch.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"oxide: tuning {self._kernel}: {text}\n")
