"""Shadow memory: finds the `Cell` of an address, and maintains its history and sync variables.

A history lists the reads and atomics that a later access might still race with. The lanes of a warp
share an entry, and redundant entries are pruned, so its length is bounded by the number of resident
threads, however many accesses there are.
"""

from collections.abc import Iterator

from oxide.codegen.checker.routines import WORD, Words, routine
from oxide.codegen.checker.tracking import clocks, state
from oxide.codegen.checker.tracking.clocks import channel_of, happens_before, precedes_barrier
from oxide.codegen.checker.tracking.state import (
    DEVICE,
    KIND_MASK,
    MBARRIER_KEY,
    Cell,
    Checker,
    History,
    HistoryEntry,
    MbarrierState,
    Region,
    SyncVar,
    Thread,
)
from oxide.runtime.abi.checking import BLOCK_SHIFT, KIND_BITS, RANK_BITS, TAG_BITS, Kind

_PAGE_BITS = 8


@routine
def new_region(checker: Checker, low: int, size: int, granule: int) -> Region:
    region = Region(state.allocate_zeroed(checker, Region.SIZE))
    region.low, region.size = low, size
    while 1 << region.shift < granule:
        region.shift += 1
    pages = (size >> region.shift >> _PAGE_BITS) + 1
    # A page table that does not fit is never used, and must not use up the arena's reserve.
    region.pages = Words(state.allocate_zeroed(checker, pages * WORD))
    checker.top = min(checker.top, checker.limit)
    return region


def region_of(checker: Checker, address: int) -> Region:
    """The region of a global address, or null if the launch cannot write there."""
    region = checker.regions
    while region and not 0 <= address - region.low < region.size:
        region = region.next
    return region


def _locate(region: Region, address: int) -> tuple[int, int]:
    """The number of a cell's page, and its offset there."""
    number = address - region.low >> (region.shift & 63)
    return number >> _PAGE_BITS, (number & (1 << _PAGE_BITS) - 1) * Cell.SIZE


def existing_cell(region: Region, address: int) -> Cell:
    page, offset = _locate(region, address)
    return Cell(region.pages[page] + offset if region.pages[page] else 0)


def cell_of(checker: Checker, region: Region, address: int) -> Cell:
    page, offset = _locate(region, address)
    if not region.pages[page]:
        region.pages[page] = state.allocate_zeroed(checker, Cell.SIZE << _PAGE_BITS)
    return Cell(region.pages[page] + offset)


def free_sync_vars(checker: Checker, sync_var: SyncVar) -> None:
    while sync_var:
        following = sync_var.next
        clocks.decref(checker, sync_var.clock)
        if sync_var.key == MBARRIER_KEY:
            clocks.decref(checker, MbarrierState(sync_var.at).ended)
            clocks.decref(checker, MbarrierState(sync_var.at).covered)
        state.free(
            checker,
            sync_var.at,
            MbarrierState.SIZE if sync_var.key == MBARRIER_KEY else SyncVar.SIZE,
        )
        sync_var = following


@routine
def sync_var_for(checker: Checker, history: History, key: int) -> SyncVar:
    """Find or create the sync variable for `key`, reusing one of an earlier wave's block."""
    sync_var, dead = history.sync_vars, SyncVar(0)
    while sync_var:
        if sync_var.key == key:
            return sync_var
        if abs(sync_var.key) < checker.first_block:
            dead = sync_var
        sync_var = sync_var.next
    if dead:
        clocks.decref(checker, dead.clock)
    else:
        dead = SyncVar(state.allocate(checker, SyncVar.SIZE))
        dead.next, history.sync_vars = history.sync_vars, dead
    dead.key, dead.clock = key, 0
    return dead


_LANE_BITS = 5
LANE_MASK = (1 << _LANE_BITS) - 1
_MIN_ROOM = 12
_ENDED_WARPS = 64
"""How many entries of exited blocks a history keeps, among those released at device scope."""

SWEEP_BYTES = WORD << RANK_BITS - _LANE_BITS + KIND_BITS
"""Scratch memory for pruning, for each resident block: a word for each warp and kind."""


def history_of(checker: Checker, cell: Cell) -> History:
    """The history of `cell`, which must have one."""
    return History(checker.at + cell.history * WORD)


def block_of(access: int) -> int:
    return access >> TAG_BITS + BLOCK_SHIFT


def is_read(kind: int) -> bool:
    return (kind >= Kind.READ) & (kind < Kind.ATOMIC_WRITE)


def scope_of(kind: int) -> int:
    """The scope of an atomic's `Kind`. For `Kind.READ` it comes out wider than any real scope."""
    return kind & 3


def agents(entry: HistoryEntry) -> Iterator[int]:
    first, lanes = entry.warp >> TAG_BITS, entry.lanes
    while lanes:
        yield first + (lanes - 1 & ~lanes).bit_count()
        lanes &= lanes - 1


@routine
def first_unordered(thread: Thread, entry: HistoryEntry) -> int:
    """One of the entry's accesses that does not happen before the thread, or 0."""
    first, only_read = entry.warp >> TAG_BITS, is_read(entry.warp & KIND_MASK)
    if not precedes_barrier(thread, first, entry.time):
        for agent in agents(entry):
            if not happens_before(thread, agent, entry.time, only_read):
                return entry.warp + (agent - first << TAG_BITS)
    return 0


def record_access(thread: Thread, cell: Cell, access: int, time: int) -> None:
    warp, lane = access & ~(LANE_MASK << TAG_BITS), 1 << (access >> TAG_BITS & LANE_MASK)
    if cell.history:
        newest = history_of(thread.checker, cell)
        if newest.warp == warp and newest.time == time:
            newest.lanes |= lane
            return
    _add(thread, cell, warp, time, lane)


@routine
def _add(thread: Thread, cell: Cell, warp: int, time: int, lane: int) -> None:
    checker, kind = thread.checker, warp & KIND_MASK
    if not cell.history:
        history = History(state.allocate(checker, History.SIZE))
        history.next, history.sync_vars = HistoryEntry(0), SyncVar(0)
        history.kinds, history.room = 0, _MIN_ROOM
        cell.history = (history.at - checker.at) // WORD
    else:
        history = history_of(checker, cell)
        has_ended = block_of(history.warp) < checker.first_block
        if has_ended and not checker.published and history.warp & KIND_MASK == kind:
            return  # Whatever would race with this access also races with that one.
        older = HistoryEntry(state.allocate(checker, HistoryEntry.SIZE))
        older.next, older.warp = history.next, history.warp
        older.time, older.lanes = history.time, history.lanes
        history.next, history.room = older, history.room - 1
    history.warp, history.time, history.lanes = warp, time, lane
    history.kinds |= 1 << kind
    if not history.room:
        _prune(thread, history)


@routine
def _prune(thread: Thread, history: History) -> None:
    """Drop each entry for which any race would be reported against another entry anyway."""
    checker = thread.checker
    checker.sweeps += 1
    kept = ended = never_ordered = 0
    previous = HistoryEntry(history.at)
    while entry := previous.next:
        kind = entry.warp & KIND_MASK
        if never_ordered >> kind & 1:
            is_needed = False
        elif block_of(entry.warp) >= checker.first_block:
            is_needed = _has_latest_access(checker, entry) and not _is_subsumed(
                thread, entry, history.warp
            )
        elif _is_subsumed(thread, entry, history.warp):
            is_needed = False
        elif _is_published(checker, entry):
            is_needed, ended = ended < _ENDED_WARPS, ended + 1
        else:
            is_needed, never_ordered = True, never_ordered | 1 << kind
        if is_needed:
            previous, kept = entry, kept + 1
        else:
            previous.next = entry.next
            state.free(checker, entry.at, HistoryEntry.SIZE)
    history.room = max(kept, _MIN_ROOM)


def _is_subsumed(thread: Thread, entry: HistoryEntry, newest: int) -> bool:
    """Whether the newest access happens after the entry's, and conflicts with all that those do."""
    kind = entry.warp & KIND_MASK
    is_alike = kind == newest & KIND_MASK and (
        scope_of(kind) >= DEVICE or block_of(entry.warp) == block_of(newest)
    )
    return is_alike and not first_unordered(thread, entry)


def _has_latest_access(checker: Checker, entry: HistoryEntry) -> bool:
    """Whether the entry has a resident lane's latest access. Visit entries newest first."""
    agent = entry.warp >> TAG_BITS
    if channel_of(agent):
        return True
    warp = (agent & (1 << RANK_BITS) - 1) >> _LANE_BITS
    slot = block_of(entry.warp) - checker.first_block
    marks = Words(checker.swept_lanes.at + slot * SWEEP_BYTES)
    position, sweep = warp << KIND_BITS | entry.warp & KIND_MASK, checker.sweeps << 32
    seen = marks[position] if (marks[position] ^ sweep) >> 32 == 0 else sweep
    marks[position] = seen | entry.lanes
    return entry.lanes & ~seen != 0


def _is_published(checker: Checker, entry: HistoryEntry) -> bool:
    """Whether the entry was released at device scope, so a later block may come after it."""
    for agent in agents(entry):
        time = clocks.epoch_of(checker, checker.published, clocks.ALL, agent)
        if time < entry.time and is_read(entry.warp & KIND_MASK):
            time = clocks.epoch_of(checker, checker.published, clocks.READS, agent)
        if time < entry.time:
            return False
    return True


@routine
def clear_history(checker: Checker, cell: Cell) -> None:
    """Free the history of `cell`, which must have one, and its sync variables."""
    history = history_of(checker, cell)
    entry = history.next
    while entry:
        following = entry.next
        state.free(checker, entry.at, HistoryEntry.SIZE)
        entry = following
    free_sync_vars(checker, history.sync_vars)
    state.free(checker, history.at, History.SIZE)
    cell.history = 0
