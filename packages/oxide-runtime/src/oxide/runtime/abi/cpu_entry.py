"""The entry point of a CPU image: `int32 symbol(void *parameters, LAUNCH *launch)`.

The image holds its own thread scheduler and needs only the C library. One call runs `count`
blocks from block number `first`, `resident` at a time, and returns a `Status`. Blocks are numbered
cluster by cluster, with x varying fastest. It stops at the first fault.
"""

import platform
import sys
from enum import IntEnum

import numpy as np

LAUNCH = np.dtype(
    [
        ("grid", "u4", 3),
        ("block", "u4", 3),
        ("cluster", "u4", 3),
        ("shared_bytes", "u4"),  # static and dynamic together
        ("first", "u8"),
        ("count", "u8"),
        ("resident", "u8"),  # the whole grid in a cooperative launch, else one cluster
        ("waiting", "u8"),  # the address of one zeroed uint32 for each site
        ("session", "u8"),  # the address of a `SESSION`, or 0 if nothing will stop the launch
    ],
    align=True,
)

SESSION = np.dtype(
    [
        ("checker", "u8"),  # under the checker, the address of `checking.SESSION`
        ("stop", "u8"),  # the address of a uint32 that any thread may set to stop the launch
        ("poll", "u8"),  # 0, or an `int32 (void *argument)` that returns nonzero to stop it
        ("argument", "u8"),
    ]
)
"""How to interrupt a launch. A long one calls `poll` about every 100 ms, on the calling thread."""


class Status(IntEnum):
    """How a call of the entry point ended."""

    DONE = 0
    FAULT = 1
    """The fault record says what happened."""
    DEADLOCK = 2
    """`waiting` counts the threads that are stuck at each site."""
    OUT_OF_MEMORY = 3
    REPORTED = 4
    """The checker has filled in its report."""
    INTERRUPTED = 5
    """By the session's `stop` or `poll`."""


def host_platform() -> str:
    """Where the CPU images that are built here can run, such as `linux-x86_64`."""
    return f"{sys.platform}-{platform.machine().lower()}"
