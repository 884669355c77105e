"""How a failing thread tells the host what went wrong.

Every kernel gets the address of a `CLAIM` in device memory. The first thread to change its
`claimed` from 0 to 1 fills the `RECORD` that it points to, in host memory, and sets `ready` last.
The host clears both once the stream has drained.
"""

import numpy as np

MAX_VALUES = 8

CLAIM = np.dtype([("claimed", "u4"), ("record", "u8")], align=True)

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
