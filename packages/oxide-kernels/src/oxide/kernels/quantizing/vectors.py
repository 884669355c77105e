"""In kernels: moves a run of a row, which only a ragged row can cut short.

Where a whole run's path meets that of a part, narrow elements are unpacked, and so a load is waited
for before the next starts. An `assert` removes the second path.
"""

from collections.abc import Sequence
from typing import Any

import oxide.lang as ox


def load(row: Any, start: int, count: int, is_ragged: bool) -> tuple[Any, ...]:
    """Those beyond the end are zeros."""
    if not is_ragged:
        assert (start >= 0) & (start <= len(row) - count)
    return ox.load_vector(row, start, count, fill=0)


def store(row: Any, start: int, values: Sequence[Any], is_ragged: bool) -> None:
    if not is_ragged:
        assert (start >= 0) & (start <= len(row) - len(values))
    ox.store_vector(row, start, values, clip=True)
