"""The manners of a command: when to use colour, and how to end when it is cut short."""

import io
import os
import sys
from collections.abc import Callable
from typing import TextIO

# A shell reports a signal as 128 and its number.
INTERRUPTED = 130
PIPE_CLOSED = 141


def is_styled(stream: TextIO) -> bool:
    """Whether escape codes may be written: on a terminal that has them, without `NO_COLOR`."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def run_command(command: Callable[[], int]) -> int:
    """Return the command's exit status. Ctrl-C and a closed pipe end it with no traceback."""
    # Paths and source lines may have characters that the output's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return command()
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The interpreter flushes again as it exits.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return PIPE_CLOSED
