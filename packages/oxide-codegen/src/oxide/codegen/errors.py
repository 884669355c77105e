"""`CompileError`, with its formatting, and the warning about divergent barriers."""

import linecache
from typing import Any

from oxide.ir import Location
from oxide.runtime.errors import OxideError

_CALLS_SHOWN = 8


class CompileError(OxideError):
    """A kernel cannot be compiled. The text shows where, how it was reached, and what to do."""

    def __init__(self, problem: str, hint: str = "", location: Location | None = None) -> None:
        super().__init__(problem, hint, location)
        self.problem = problem
        self.hint = hint
        self.location = location
        self._shown: list[str] | None = None

    @property
    def file(self) -> str | None:
        """The file of the user's line at fault."""
        return self.location and self.location.for_user().file

    @property
    def line(self) -> int | None:
        """The number of the user's line at fault."""
        return self.location and self.location.for_user().line

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the source excerpts too: the other process may not have the same file."""
        return type(self), self.args, vars(self) | {"_shown": self._places()}

    def __str__(self) -> str:
        hint = [f"  hint: {self.hint}"] if self.hint else []
        return "\n".join([self.problem, *self._places(), *hint])

    def _places(self) -> list[str]:
        if self._shown is not None:
            return self._shown
        lines = []
        if self.location is not None:
            first = self.location.for_user()
            callers = [call for call in list(first.chain())[1:] if not call.internal]
            lines += [f"  at {_describe(first)}", *_excerpt(first)]
            if len(callers) > _CALLS_SHOWN:
                callers[_CALLS_SHOWN - 1 : -1] = []
            for call in callers:
                lines += [f"  called from {_describe(call)}", *_excerpt(call)[:1]]
        return lines


class DivergenceWarning(UserWarning):
    """Some threads may skip a barrier and carry on, while the others wait at it."""


def _describe(location: Location) -> str:
    return f"{location.file}:{location.line}, in {location.function}"


def _excerpt(location: Location) -> list[str]:
    text = linecache.getline(location.file, location.line).rstrip()
    if not text:
        return []
    # The parser counts columns in bytes of UTF-8.
    before = text.encode()[: location.column].decode(errors="ignore").lstrip().expandtabs()
    return [f"    {text.lstrip().expandtabs()}", f"    {' ' * len(before)}^"]
