"""The checker's data structures, the arena that they are allocated from, and its report."""

from typing import Annotated, Any

from oxide.codegen.checker.routines import WORD, Half, Struct, Words, record_at, routine
from oxide.runtime.abi.checking import KIND_BITS, SESSION, TAG_BITS, Channel, Problem

BLOCK, CLUSTER, DEVICE = SCOPES = range(3)

WARPS, NAMED_BARRIERS = 32, 16
"""The most warps, and the most named barriers, that a block can have."""

MBARRIER_KEY = 0
"""The `key` that marks a `SyncVar` as an `MbarrierState`."""


class SyncVar(Struct):
    """The clock that has been released to one memory location, for readers within one scope."""

    next: "SyncVar"
    key: int
    clock: int


class MbarrierState(SyncVar):
    """The state of an mbarrier. The inherited `clock` is that of its current phase."""

    ended: int
    """The clock of the last completed phase."""
    covered: int
    """A clock that has already been joined into the current phase's."""
    events: Annotated[Words, 3]
    times: Annotated[Words, 3]
    """With `events`: the last arrival or copy of the current phase, and of the two before it."""


class HistoryEntry(Struct):
    """The accesses that some lanes of one warp made, with the same kind, site and epoch."""

    next: "HistoryEntry"
    warp: int
    """The access word, as it would be for lane 0."""
    time: Half
    lanes: Half


class History(HistoryEntry):
    """The reads and atomics of a cell since its last plain write: a list, with the newest first."""

    sync_vars: SyncVar
    kinds: Half
    """A bit for each `Kind` that may be in the list."""
    room: Half
    """How many more entries can be added before the list is pruned."""


class Cell(Struct):
    """The shadow cell of one granule of memory: its last plain write, and its history since."""

    write: int
    time: Half
    history: Half
    """The offset of a `History` from the `Checker`, in words, or 0 for none."""


class Region(Struct):
    """A range of watched addresses. Its shadow cells are allocated lazily, a page at a time."""

    next: "Region"
    low: int
    size: int
    shift: int
    """log2 of the granule's size in bytes."""
    pages: Words


class Unwritten(Struct):
    """A range of global memory, with a bit for each byte that is set until that is written."""

    next: "Unwritten"
    low: int
    size: int
    bits: Words


class Checker(Struct):
    """The state of one launch. A *wave* is the blocks that are resident together."""

    is_stopped: int
    shared: Region
    regions: Region
    unwritten: Unwritten

    top: int
    limit: int
    free_lists: Annotated[Words, 32]
    """The arena's free list for each size in words."""

    threads: int
    blocks: int
    block_size: int
    cluster_blocks: int
    resident: int
    pitch: int
    """The bytes from one resident block's shared memory to the next one's."""
    first_block: int
    """The number of the wave's first block."""
    starting: int
    """The `Thread` that starts next."""
    last_thread: int

    view_shift: int
    last_join: Annotated[Words, 3]
    published: int
    """The join of all clocks that were released at device scope."""
    scopes: int
    has_acquire_fence: int
    sweeps: int
    swept_lanes: Words
    grid_arrival: int
    grid_iteration: int
    """With `grid_arrival`: the first arrival at the grid barrier, and its iteration hash."""


class SplitBarrier(Struct):
    """A barrier at which warps may arrive without waiting: a named barrier, or the cluster's."""

    clock: int
    """The join of the clocks of all arrivals so far."""
    completed: int
    """The value of `clock` when the barrier last completed."""
    agents: Annotated[Words, 2 * WARPS]
    times: Annotated[Words, 2 * WARPS]
    """With `agents`: each warp's arrival in the current phase, then in the previous. 0 is none."""


class Block(Struct):
    """One resident block."""

    running: int
    lifetime: Annotated[Words, 2]
    """A `Cell` for the block's lifetime. Whatever needs the block alive reads it, and the block's
    exit writes it, so that a use after exit is found as a race."""
    split_barriers: Annotated[Words, NAMED_BARRIERS]
    """Each named barrier's `SplitBarrier`, or 0. The cluster's is its first block's entry 0."""


class Thread(Struct):
    """One resident thread."""

    checker: Checker
    block: Block
    relative_agent: int
    """Its agent number, counting blocks from the first of the wave."""
    agent: int
    epoch: int
    """Its current epoch, which advances whenever it releases its clock."""
    clock: int
    barrier_epoch: int
    """The epoch of its last block barrier. Testing this avoids most look-ups in the clock."""
    cached_agent: int
    cached_epoch: int
    """With `known_agent`: a cache of the last look-up in the clock."""
    acting: int
    """The agent that its accesses are recorded for: its own, unless it is modelling hardware."""
    acting_epoch: int
    """The epoch of the accesses that it makes for hardware."""

    barrier_site: int
    barrier_iteration: int
    """With `barrier_site`: the site and iteration hash of its last block barrier."""
    is_clock_updated: int
    """Another thread at the same barrier has already updated this one's clock."""
    absent_lanes: int
    """A bit for each lane of its warp that had exited by its last shuffle."""
    started_blocks: int
    """A bit for each block of its cluster whose start is known to happen before it."""
    has_ended: int
    has_state: int
    """Some of the fields below are not zero, and must be reset when the slot is reused."""
    released: Annotated[Words, len(SCOPES)]
    """For each scope, its clock at its last release fence."""
    observed: Annotated[Words, len(SCOPES)]
    """For each scope, the clocks that its relaxed reads saw, which an acquire fence will join."""
    released_by_peers: Annotated[Words, len(SCOPES)]
    """By scope, the clocks at the `seq_cst` fences of this thread and its barrier partners."""
    observed_by_peers: Annotated[Words, len(SCOPES)]
    """For each scope, those threads' `observed`, which a `seq_cst` fence will join."""
    groups: Annotated[Words, Channel.TMA_LOAD.value]
    """For each channel, its current epoch, which counts the committed groups."""
    barriers: SyncVar
    """The mbarriers that its TMA loads have used: `key` is the address, and `clock` the channel."""


KIND_MASK = (1 << KIND_BITS) - 1


def access_of(agent: int, site: int, kind: int) -> int:
    return agent << TAG_BITS | site << KIND_BITS | kind


def session(checker: Checker) -> Any:
    return record_at(checker.at - SESSION.itemsize, SESSION)


@routine
def report(checker: Checker, problem: int, earlier: int, later: int, address: int) -> None:
    """Record a problem and stop the launch, unless one has been recorded already.

    A read of uninitialised memory stops the launch only at the end of its wave: the write that it
    should have waited for may still come, and a race is the more useful report. Any other problem
    until then is ignored, since it may be caused by the garbage that was read.
    """
    record, shared, block = session(checker)["report"], checker.shared, 0
    if shared and 0 <= address - shared.low < shared.size:
        slot, address = divmod(address - shared.low, checker.pitch)
        block = checker.first_block + slot
    is_same_place = record["address"] == address and record["block"] == block
    is_better = problem == Problem.RACE and is_same_place and not checker.is_stopped
    if record["problem"] == Problem.NONE or is_better:
        record["problem"], record["earlier"], record["later"] = problem, earlier, later
        record["address"], record["block"] = address, block
        checker.is_stopped = int(problem != Problem.UNWRITTEN)
    if problem == Problem.EXHAUSTED:
        checker.is_stopped = 1


def allocate_zeroed(checker: Checker, size: int) -> int:
    """Allocate zeroed memory from the arena that the host gave the launch.

    Past the limit this stops the launch, and a reserve beyond the limit lasts until it has stopped.
    """
    at = checker.top
    checker.top = at + size
    if at + size > checker.limit:
        report(checker, Problem.EXHAUSTED, 0, 0, 0)
    return at


def allocate(checker: Checker, size: int) -> int:
    """Allocate a small, uninitialised block, from its free list if possible."""
    at = checker.free_lists[size // WORD]
    if not at:
        return allocate_zeroed(checker, size)
    checker.free_lists[size // WORD] = Words(at)[0]
    return at


def free(checker: Checker, at: int, size: int) -> None:
    Words(at)[0] = checker.free_lists[size // WORD]
    checker.free_lists[size // WORD] = at
