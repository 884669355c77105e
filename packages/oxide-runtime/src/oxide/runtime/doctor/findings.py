"""What a check finds."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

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
    """Run a check. What it raises becomes an error with `remedy`, so that the next one runs."""
    try:
        yield from check(*arguments)
    except Exception as error:
        yield Finding(name, "error", describe(error), remedy)


def describe(error: Exception) -> str:
    """An exception as the last line of its traceback would give it."""
    return f"{type(error).__name__}: {error}"
