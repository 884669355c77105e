"""Findings, their text and JSON forms, and terminal handling shared with the `oxide` command."""

import io
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TextIO

Status = Literal["ok", "note", "warning", "error"]


class Finding(NamedTuple):
    """One line of the report, and one object of its JSON."""

    check: str
    status: Status
    detail: str
    remedy: str | None = None
    """Every warning and error has one."""


def guarded(
    name: str, remedy: str, check: Callable[..., Iterable[Finding]], *arguments: Any
) -> Iterator[Finding]:
    """Run a check, and turn any exception into an error finding, so that later checks still run."""
    try:
        yield from check(*arguments)
    except Exception as error:
        yield Finding(name, "error", describe(error), remedy)


def describe(error: Exception) -> str:
    """An exception as the last line of its traceback would give it."""
    return f"{type(error).__name__}: {error}"


_COLOURS = {"ok": 32, "note": 36, "warning": 33, "error": 31}
_STATUS_WIDTH = 9
_CHECK_WIDTH = 18
_NEXT_LINE = "\n" + " " * (_STATUS_WIDTH + _CHECK_WIDTH + 1)


def report(findings: Iterable[Finding], *, as_json: bool) -> int:
    """Print the findings, and return the exit status: 1 if any is an error."""
    found = []
    for finding in findings:
        found.append(finding)
        if not as_json:
            # Flushed, so that earlier lines survive a driver that hangs or kills the process.
            print(_line(finding), flush=True)
    counts = Counter(finding.status for finding in found)
    if as_json:
        checks = [finding._asdict() for finding in found]
        print(json.dumps({"ok": not counts["error"], "checks": checks}, indent=2))
    else:
        print(f"\n{_count(counts['error'], 'error')}, {_count(counts['warning'], 'warning')}")
    return 1 if counts["error"] else 0


def _line(finding: Finding) -> str:
    status = finding.status.ljust(_STATUS_WIDTH)
    if is_styled(sys.stdout):
        status = f"\x1b[{_COLOURS[finding.status]}m{status}\x1b[0m"
    lines = finding.detail.splitlines() + ([f"remedy: {finding.remedy}"] if finding.remedy else [])
    return f"{status}{finding.check:<{_CHECK_WIDTH}} {_NEXT_LINE.join(lines)}"


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"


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
