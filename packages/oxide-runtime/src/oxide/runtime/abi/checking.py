"""What an image that was compiled for the checker and the host tell each other.

The host gives each launch one stretch of zeroed memory, which starts with a `SESSION`. The code
keeps all its state there, and stops with `Status.REPORTED` once it has filled in the report.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

# An *agent* is a thread, or hardware that works for one. From the top, its bits are the block's
# number counted from 1, a channel, and the thread's rank. An *access* is an agent, a site and a
# kind in one word.
KIND_BITS, SITE_BITS, RANK_BITS, CHANNEL_BITS, BLOCK_BITS = 4, 13, 10, 8, 28
TAG_BITS = SITE_BITS + KIND_BITS
BLOCK_SHIFT = CHANNEL_BITS + RANK_BITS


class Channel(IntEnum):
    """Who acts for a thread. What is started on one channel finishes in order."""

    THREAD = 0
    ASYNC_COPY = 1
    """Copies that finish in groups and, like the thread itself, need no proxy fence."""
    TMA_STORE = 2
    WGMMA = 3
    TMA_LOAD = 4
    """This and all the later ones: a channel for each mbarrier that the thread's copies name."""


class Kind(IntEnum):
    """What an access does. An atomic's kind has its scope added: block, cluster or device."""

    NONE = 0
    ONLY_ATOMICS = 1
    """In place of a last write, in shared memory that an atomic store was the first to write."""
    WRITE = 2
    READ = 3
    ATOMIC_READ = 4
    ATOMIC_WRITE = 8
    END = 12
    """The end of a block."""


class Problem(IntEnum):
    """What a report is about."""

    NONE = 0
    RACE = 1
    UNWRITTEN = 2
    DIVERGENT_BARRIER = 3
    NO_PROXY_FENCE = 4
    OUTLIVES_BLOCK = 5
    UNFINISHED_REGISTERS = 6
    UNKNOWN_PHASE = 7
    EXHAUSTED = 8
    PRECEDES_BLOCK = 9


REPORT = np.dtype(
    [
        ("problem", "i8"),
        ("earlier", "i8"),  # two accesses, in the order that they ran
        ("later", "i8"),
        ("address", "i8"),
        ("block", "i8"),  # for shared memory, the number of the block that has the address
    ]
)

SPAN = np.dtype([("low", "i8"), ("high", "i8"), ("granule", "i8")])
"""Global memory to watch. Every access to it covers whole granules, counted from `low`."""

SESSION = np.dtype(
    [
        ("report", REPORT),
        ("limit", "i8"),  # the address beyond which only a reserve is left
        ("spans", "i8"),  # the address of that many `SPAN`s
        ("span_count", "i8"),
        ("shared_granule", "i8"),
        ("scopes", "i8"),
        ("has_acquire_fence", "i8"),
    ]
)


@dataclass(frozen=True)
class SourceLine:
    """A line that the kernel's author wrote."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class SharedArray:
    """What a report needs to name an element of shared memory."""

    name: str
    made_at: SourceLine
    offset: int
    itemsize: int
    shape: tuple[int, ...] | None
    """`None` for dynamic shared memory, which goes on to the end."""
    tile_order: Literal["C", "F"] | None = None
    """Set for swizzled tiles, whose shape is their count, their panels, and the size of one."""


@dataclass(frozen=True)
class Instrumentation:
    """The part of an image that only the checker needs."""

    library: bytes
    """The object file with the routines that the code calls."""
    sites: tuple[tuple[SourceLine, ...], ...]
    """For each site, its line and then its callers'."""
    shared_arrays: tuple[SharedArray, ...]
    shared_granule: int
    """A power of two that divides the address and the size of every access to shared memory."""
    scopes: int
    """A bit for each scope at which threads may synchronise through atomics."""
    has_acquire_fence: bool
