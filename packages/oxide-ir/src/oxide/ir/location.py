"""Where in the Python source an operation came from."""

from collections.abc import Iterator
from typing import NamedTuple


class Location(NamedTuple):
    """A source position, with the chain of inlined calls that led to it."""

    file: str
    line: int
    column: int
    function: str
    caller: "Location | None" = None
    internal: bool = False
    """The position is inside the language's own implementation, of no use to a kernel's author."""

    def chain(self) -> Iterator["Location"]:
        """This position, then each caller's."""
        location: Location | None = self
        while location is not None:
            yield location
            location = location.caller

    def for_user(self) -> "Location":
        """The innermost position that the kernel's author wrote."""
        return next((location for location in self.chain() if not location.internal), self)
