"""How a failing thread tells the host what went wrong.

Every kernel gets the address of a `CLAIM` in device memory. The first thread to change its
`claimed` from 0 fills the `RECORD` that it points to, in host memory, and sets `ready` last.
The host clears both once the stream has drained.

The claim is the only memory that a launch has besides its arguments, so it also holds the words
of the grid's barrier. They are zero when a kernel that uses them starts.
"""

from typing import Any

import numpy as np

MAX_VALUES = 8

CLAIM = np.dtype([("claimed", "u4"), ("record", "u8"), ("grid_barrier", "i8", 2)], align=True)

RECORD = np.dtype(
    [
        ("ready", "u4"),
        ("site", "u4"),
        ("key", "u8"),
        ("block", "u4", 3),
        ("thread", "u4", 3),
        ("values", "u8", MAX_VALUES),
    ],
    align=True,
)


def offset_of(name: str) -> int:
    """Where a field lies in the claim, or else in the record."""
    layout: Any = CLAIM if name in (CLAIM.names or ()) else RECORD
    return int(layout.fields[name][1])
