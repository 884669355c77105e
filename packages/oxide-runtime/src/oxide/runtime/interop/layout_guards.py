"""The quickest way to tell that arrays are laid out as earlier ones were."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Matcher = Callable[..., bool]
"""Takes arrays of the earlier ones' types. True only if each has that dtype, shape, strides and
device, and its memory holds its values."""


class LayoutGuard(NamedTuple):
    """How to read one library's arrays without describing them."""

    address: str
    """What follows an array, in Python, to give its address."""
    matcher: Callable[[Sequence[Any]], Matcher]
    """Must not keep the arrays alive."""
    has_current_stream: bool
    unusual: tuple[str, ...] = ()
    """Python conditions on `library`, the arrays' storage, under which they must be described."""


def comparing(read: Callable[[Any], Any]) -> Callable[[Sequence[Any]], Matcher]:
    """Recognise arrays by what `read` gives for each."""

    def matcher(arrays: Sequence[Any]) -> Matcher:
        known = [*map(read, arrays)]
        return lambda *others: [*map(read, others)] == known

    return matcher
