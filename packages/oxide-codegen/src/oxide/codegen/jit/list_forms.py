"""Chooses whether a kernel takes its lists of like arrays one by one, or as tables.

Only separate arrays give a list a constant length, and only a table lets a run-time index choose a
`Disjoint`. So a kernel that does not compile with one form is tried with the other.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from oxide.codegen.errors import CompileError

_Shortest = Mapping[type, int] | None

_LONG: dict[type, int] = {list: 33, tuple: 33}
_ALL_LISTS: dict[type, int] = _LONG | {list: 1}


class ListForms:
    """One kernel's choice.

    Attributes:
        shortest: For `list` and `tuple`, the least length of a table; `None` for no tables.
    """

    def __init__(self) -> None:
        self.shortest: _Shortest = _LONG
        self._retrying: set[int] = set()
        """The threads that are trying the other form."""

    def retry_for(
        self, error: Exception, describe: Callable[[_Shortest], tuple[Any, Any]]
    ) -> Callable[[Callable[[], Any]], Any] | None:
        """What repeats a call that raised `error`, if the other form would change its signature."""
        if not isinstance(error, CompileError) or threading.get_ident() in self._retrying:
            return None
        other = _ALL_LISTS if _needs_table(error) else None
        try:
            # Another thread may have changed the form since this call was described.
            if describe(other)[0] == describe(self.shortest)[0] == describe(_LONG)[0]:
                return None
        except TypeError:  # There are too many arrays to pass one by one.
            return None
        first = CompileError(error.problem, error.hint, error.location)
        return functools.partial(self._retry, other, first)

    def _retry(self, other: _Shortest, first: CompileError, call: Callable[[], Any]) -> Any:
        before, self.shortest = self.shortest, other
        self._retrying.add(threading.get_ident())
        try:
            return call()
        except CompileError as second:
            self.shortest = before
            raise first if _needs_table(second) else second from None
        finally:
            self._retrying.remove(threading.get_ident())


def _needs_table(error: CompileError) -> bool:
    return "a Disjoint cannot be swapped" in error.problem
