"""How a failing thread reports to the host.

Every kernel takes the address of its stream's `FAULT_FLAG`, in device memory. The first thread to
fail sets `claimed` atomically, fills in the `RECORD` that the flag points to in mapped host memory,
and sets `ready` last. The host clears both when it collects the fault.

The flag is the only global memory that a launch has besides its arguments, so it also holds the two
words of the grid barrier. They are zero when a kernel that uses them starts.
"""

from typing import Any

import numpy as np

MAX_VALUES = 8

FAULT_FLAG = np.dtype([("claimed", "u4"), ("record", "u8"), ("grid_barrier", "i8", 2)], align=True)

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
    """Return the byte offset of a field of `FAULT_FLAG`, or else of `RECORD`."""
    layout: Any = FAULT_FLAG if name in (FAULT_FLAG.names or ()) else RECORD
    return int(layout.fields[name][1])
