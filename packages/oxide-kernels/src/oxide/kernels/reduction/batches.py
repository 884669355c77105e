"""In kernels: which of a line's elements a thread takes, and how it loads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import oxide.lang as ox

Element = tuple[Any, ...]
"""A number from each input."""


@dataclass(frozen=True)
class Batch:
    """Elements of one line that a thread holds at once: runs of `width`, which start `gap` apart.

    The first is always present. Those beyond the end of the line are not, and hold padding.
    """

    elements: Sequence[Element]
    present: Sequence[bool]
    first: int
    width: int = 1
    gap: int = 1

    def position(self, k: int) -> int:
        return self.first + k // self.width * self.gap + k % self.width


class Share(NamedTuple):
    """How a line's runs are dealt out to its pieces, and to the members that read each piece.

    The fields are distances in runs: to the next piece, member, load and batch, and to the end of
    a member's share. Steps of 32 unsigned bits let the compiler prove that no index goes astray.
    """

    piece: Any
    member: Any
    load: Any
    batch: Any
    reach: int

    def starts(self, piece: int, member: int, length: int, width: int = 1) -> range:
        """Where this member's batches begin, in a line of `length` with runs of `width`."""
        first = (piece * int(self.piece) + member * int(self.member)) * width
        stop = min(first + self.reach * width, length - width + 1)
        return range(first, stop, max(int(self.batch), 1) * width)


def load_elements(arrays: Sequence[Any], at: Sequence[int], width: int) -> tuple[Element, ...]:
    """`width` elements from the indices `at`, along the last axis."""
    if width == 1:
        return (tuple(array[(*at,)] for array in arrays),)
    vectors = [ox.load_vector(array[(*at[:-1], ...)], at[-1], width) for array in arrays]
    return tuple(tuple(vector[k] for vector in vectors) for k in range(width))
