"""The records that the host shares with a kernel that is instrumented for the race checker.

The host gives each launch a zeroed arena, which starts with a `SESSION`. It holds all the checker's
state. On a problem, the kernel fills in the `REPORT` and returns `Status.REPORTED`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

# An *agent* is a thread, or an asynchronous unit (TMA, wgmma, cp.async) that the thread started.
# From the most significant bit, its id packs the 1-based block number, a `Channel` and the thread's
# rank. An *access* packs an agent, a source site and a `Kind` into one word.
KIND_BITS, SITE_BITS, RANK_BITS, CHANNEL_BITS, BLOCK_BITS = 4, 13, 10, 8, 28
TAG_BITS = SITE_BITS + KIND_BITS
BLOCK_SHIFT = CHANNEL_BITS + RANK_BITS


class Channel(IntEnum):
    """The unit that makes an access on a thread's behalf. Operations on a channel end in order."""

    THREAD = 0
    ASYNC_COPY = 1
    """`cp.async`. It uses the generic proxy, as the thread does, and so needs no proxy fence."""
    TMA_STORE = 2
    WGMMA = 3
    TMA_LOAD = 4
    """The first of many: a thread's TMA loads get a channel for each mbarrier they signal."""


class Kind(IntEnum):
    """The kind of an access. An atomic adds its scope: 0 for block, 1 cluster or 2 device."""

    NONE = 0
    ONLY_ATOMICS = 1
    """Recorded as the last write of shared memory whose first write was an atomic store."""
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

SPAN = np.dtype([("low", "i8"), ("high", "i8"), ("granule", "i8"), ("unwritten", "i8")])
"""A range of global memory to check. Every access covers whole granules, counted from `low`.

`granule` is 0 if the launch cannot write there. `unwritten` is the address of a bit for each byte,
which is set if nothing has written that; or 0 if all are written.
"""

SESSION = np.dtype(
    [
        ("report", REPORT),
        ("limit", "i8"),  # the end of the arena, less a reserve
        ("spans", "i8"),  # the address of that many `SPAN`s
        ("span_count", "i8"),
        ("shared_granule", "i8"),
        ("scopes", "i8"),
        ("has_acquire_fence", "i8"),
    ]
)


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's source."""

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
    """`None` for dynamic shared memory, which extends to the end of the block's allocation."""
    tile_order: Literal["C", "F"] | None = None
    """Set for swizzled tiles. `shape` is then (tiles, panels, lines, elements in a line)."""


@dataclass(frozen=True)
class Instrumentation:
    """The part of an image that only the checker needs."""

    library: bytes
    """The object file of the checker's runtime routines, which the kernel calls."""
    sites: tuple[tuple[SourceLine, ...], ...]
    """For each access site, its call stack: its own line, then its callers' lines."""
    shared_arrays: tuple[SharedArray, ...]
    shared_granule: int
    """A power of two that divides the address and the size of every access to shared memory."""
    scopes: int
    """A bit for each scope at which threads may synchronise through atomics."""
    has_acquire_fence: bool
