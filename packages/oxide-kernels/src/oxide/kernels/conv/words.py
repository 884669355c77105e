"""In kernels: coordinates in 32 bits, which wrap and so need no checks."""

from typing import Any

import oxide.lang as ox

LIMIT = 2**31 - 2**12
"""The host keeps every length below this, which leaves room for a tile that passes an edge."""


def word(number: int) -> Any:
    """A negative number becomes one that is beyond any length."""
    return ox.u32(ox.i64(number))


def signed(*words: Any) -> tuple[Any, ...]:
    return tuple(each.view(ox.i32) for each in words)
