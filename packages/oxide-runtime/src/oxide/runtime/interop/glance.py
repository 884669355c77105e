"""The quickest way to tell that arrays are laid out as earlier ones were."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Recogniser = Callable[..., bool]
"""Takes arrays of the earlier ones' types. True only if each has that dtype, shape, strides and
device, and its memory holds its values."""


class Glance(NamedTuple):
    """How to read one library's arrays without describing them."""

    address: str
    """What follows an array, in Python, to give its address."""
    recogniser: Callable[[Sequence[Any]], Recogniser]
    """Must not keep the arrays alive."""
    picks_stream: bool
    unusual: tuple[str, ...] = ()
    """Python conditions on `library`, the arrays' origin, under which they must be described."""


def comparing(read: Callable[[Any], Any]) -> Callable[[Sequence[Any]], Recogniser]:
    """Recognise arrays by what `read` gives for each."""

    def recogniser(arrays: Sequence[Any]) -> Recogniser:
        known = [*map(read, arrays)]
        return lambda *others: [*map(read, others)] == known

    return recogniser
