"""The structs that the checker keeps."""

from typing import Annotated, Any

from oxide.codegen.checker.routines import WORD, Half, Struct, Words, record_at, routine
from oxide.runtime.abi.checking import KIND_BITS, SESSION, TAG_BITS, Channel, Problem

BLOCK, CLUSTER, DEVICE = SCOPES = range(3)

WARPS, MEETINGS = 32, 16
"""The most that a block has."""

MBARRIER_KEY = 0
"""Marks the `Signal` that is a `Phases`."""


class Signal(Struct):
    """A clock that has been released to one place in memory, for some of its readers."""

    next: "Signal"
    key: int
    clock: int


class Phases(Signal):
    """What an mbarrier has besides the clock of its current phase."""

    ended: int
    """The clock of the last phase that has ended."""
    covered: int
    """A clock that need not be joined into the current one again."""
    events: Annotated[Words, 3]
    times: Annotated[Words, 3]
    """With `events`, the last arrival or copy of the current phase and of the two before."""


class Accesses(Struct):
    """Accesses of one kind, site and time by some lanes of a warp."""

    next: "Accesses"
    warp: int
    """The access as lane 0 would have made it."""
    time: Half
    lanes: Half


class History(Accesses):
    """The reads and atomics since a cell's last plain write, newest first."""

    signals: Signal
    kinds: Half
    """A bit for each kind that may be among them."""
    room: Half
    """How many more can be added before they are thinned out."""


class Cell(Struct):
    """What is known of one granule of memory."""

    write: int
    time: Half
    history: Half
    """The distance of a `History` from the `Checker` in words, or 0."""


class Region(Struct):
    """A range of addresses, whose cells are made a page at a time."""

    next: "Region"
    low: int
    size: int
    shift: int
    """The logarithm of the granule."""
    pages: Words


class Checker(Struct):
    """The state of one launch. A *wave* is the blocks that are resident together."""

    is_stopped: int
    shared: Region
    regions: Region

    top: int
    limit: int
    free: Annotated[Words, 32]
    """For each size in words, a list of the pieces that were given back."""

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
    """The join of all clocks that were released to the whole device."""
    scopes: int
    has_acquire_fence: int
    sweeps: int
    swept_lanes: Words
    grid_arrival: int
    grid_pass: int
    """With `grid_arrival`, who came first to the grid's barrier, where and when."""


class Meeting(Struct):
    """A barrier at which warps may arrive without waiting."""

    clock: int
    """All that came before the arrivals so far."""
    opened: int
    """What `clock` was when the barrier last opened."""
    agents: Annotated[Words, 2 * WARPS]
    times: Annotated[Words, 2 * WARPS]
    """With `agents`, each warp's arrival in the current phase, and then in the last. 0 is none."""


class Block(Struct):
    """One resident block."""

    running: int
    life: Annotated[Words, 2]
    """A `Cell`. Whatever needs the block to be there reads it, and the block's end writes it."""
    meetings: Annotated[Words, MEETINGS]
    """A `Meeting` or 0 for each named barrier. In a cluster's first block, 0 is the cluster's."""


class Thread(Struct):
    """One resident thread."""

    checker: Checker
    block: Block
    seat_agent: int
    """Its agent, if the wave's first block were number 0."""
    agent: int
    now: int
    """Its own time, which goes up whenever it passes its clock on."""
    clock: int
    synced: int
    """The time of its last block barrier, which spares most looks at the clock."""
    known_agent: int
    known_time: int
    """With `known_agent`, the last thing that was looked up in the clock."""
    acting: int
    """The agent that its accesses count for: its own, unless it is modelling hardware."""
    acting_time: int
    """The time that they get, if they are the hardware's."""

    barrier_site: int
    barrier_pass: int
    """With `barrier_site`, where and when it came to its last block barrier."""
    is_served: int
    """Another member of the barrier that it waits at has already given it its new clock."""
    absent_lanes: int
    """A bit for each lane of its warp that had ended by its last shuffle."""
    started_blocks: int
    """A bit for each block of its cluster that it is known to have heard from."""
    has_ended: int
    has_state: int
    """Some of the fields below are not zero."""
    released: Annotated[Words, len(SCOPES)]
    """For each scope, its clock at its last release fence."""
    observed: Annotated[Words, len(SCOPES)]
    """For each scope, what its relaxed reads leave for an acquire fence to pick up."""
    released_by_peers: Annotated[Words, len(SCOPES)]
    """For each scope, the clocks at the `seq_cst` fences of itself and of those that it has met."""
    observed_by_peers: Annotated[Words, len(SCOPES)]
    """For each scope, what those that it has met had observed, for a `seq_cst` fence."""
    groups: Annotated[Words, Channel.TMA_LOAD.value]
    """For each channel, the number of groups that it has committed."""
    barriers: Signal
    """The mbarriers that its copies have named: the address is the key, the channel the clock."""


KIND_MASK = (1 << KIND_BITS) - 1


def access_of(agent: int, site: int, kind: int) -> int:
    return agent << TAG_BITS | site << KIND_BITS | kind


def session(checker: Checker) -> Any:
    return record_at(checker.at - SESSION.itemsize, SESSION)


@routine
def report(checker: Checker, problem: int, earlier: int, later: int, address: int) -> None:
    """Report a problem, unless there has been one.

    A read of unwritten memory stops the launch only when its wave ends, because the write that
    it should have waited for may still come, and makes the better report. Any other problem
    until then may only follow from the garbage that was read.
    """
    record, shared, block = session(checker)["report"], checker.shared, 0
    if shared and 0 <= address - shared.low < shared.size:
        seat, address = divmod(address - shared.low, checker.pitch)
        block = checker.first_block + seat
    is_same_place = record["address"] == address and record["block"] == block
    is_better = problem == Problem.RACE and is_same_place and not checker.is_stopped
    if record["problem"] == Problem.NONE or is_better:
        record["problem"], record["earlier"], record["later"] = problem, earlier, later
        record["address"], record["block"] = address, block
        checker.is_stopped = int(problem != Problem.UNWRITTEN)
    if problem == Problem.EXHAUSTED:
        checker.is_stopped = 1


def reserve(checker: Checker, size: int) -> int:
    """Zeroed memory. Past the limit the launch stops, and a reserve lasts until it has."""
    at = checker.top
    checker.top = at + size
    if at + size > checker.limit:
        report(checker, Problem.EXHAUSTED, 0, 0, 0)
    return at


def take(checker: Checker, size: int) -> int:
    """A small piece with any contents."""
    at = checker.free[size // WORD]
    if not at:
        return reserve(checker, size)
    checker.free[size // WORD] = Words(at)[0]
    return at


def give_back(checker: Checker, at: int, size: int) -> None:
    Words(at)[0] = checker.free[size // WORD]
    checker.free[size // WORD] = at
