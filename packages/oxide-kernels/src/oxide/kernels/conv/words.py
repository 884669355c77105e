"""In kernels: coordinates in 32 bits, which wrap and so need no checks.

The host keeps every length below `TMA_MAX_LENGTH`.
"""

from typing import Any

import oxide.lang as ox


def word(number: int) -> Any:
    """A negative number becomes one that is beyond any length."""
    return ox.u32(ox.i64(number))


def signed(*words: Any) -> tuple[Any, ...]:
    return tuple(each.view(ox.i32) for each in words)
