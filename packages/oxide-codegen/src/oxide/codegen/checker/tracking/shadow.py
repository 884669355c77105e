"""Finds the cell of an address."""

from collections.abc import Iterator

from oxide.codegen.checker.routines import WORD, Words, routine
from oxide.codegen.checker.tracking import clocks, state
from oxide.codegen.checker.tracking.clocks import channel_of, is_ordered, is_synced
from oxide.codegen.checker.tracking.state import (
    DEVICE,
    KIND_MASK,
    MBARRIER_KEY,
    Accesses,
    Cell,
    Checker,
    History,
    Phases,
    Region,
    Signal,
    Thread,
)
from oxide.runtime.abi.checking import BLOCK_SHIFT, KIND_BITS, RANK_BITS, TAG_BITS, Kind

_PAGE_BITS = 8


@routine
def new_region(checker: Checker, low: int, size: int, granule: int) -> Region:
    region = Region(state.reserve(checker, Region.SIZE))
    region.low, region.size = low, size
    while 1 << region.shift < granule:
        region.shift += 1
    pages = (size >> region.shift >> _PAGE_BITS) + 1
    # A table that does not fit is never used, and must not take the reserve.
    region.pages = Words(state.reserve(checker, pages * WORD))
    checker.top = min(checker.top, checker.limit)
    return region


def region_of(checker: Checker, address: int) -> Region:
    """The region of a global address. There is none where nothing can be written."""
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
        region.pages[page] = state.reserve(checker, Cell.SIZE << _PAGE_BITS)
    return Cell(region.pages[page] + offset)


def drop_signals(checker: Checker, signal: Signal) -> None:
    while signal:
        following = signal.next
        clocks.drop(checker, signal.clock)
        if signal.key == MBARRIER_KEY:
            clocks.drop(checker, Phases(signal.at).ended)
            clocks.drop(checker, Phases(signal.at).covered)
        state.give_back(
            checker, signal.at, Phases.SIZE if signal.key == MBARRIER_KEY else Signal.SIZE
        )
        signal = following


@routine
def signal_for(checker: Checker, history: History, key: int) -> Signal:
    """The signal with this key, which starts empty. A key below the wave's blocks is spent."""
    signal, spent = history.signals, Signal(0)
    while signal:
        if signal.key == key:
            return signal
        if abs(signal.key) < checker.first_block:
            spent = signal
        signal = signal.next
    if spent:
        clocks.drop(checker, spent.clock)
    else:
        spent = Signal(state.take(checker, Signal.SIZE))
        spent.next, history.signals = history.signals, spent
    spent.key, spent.clock = key, 0
    return spent


_LANE_BITS = 5
LANE_MASK = (1 << _LANE_BITS) - 1
_FIRST_ROOM = 12
_ENDED_WARPS = 64
"""The entries of ended blocks that a history keeps, where each of them was released."""

SWEEP_BYTES = WORD << RANK_BITS - _LANE_BITS + KIND_BITS
"""Scratch memory for each resident block: a word for each warp and kind."""


def history_of(checker: Checker, cell: Cell) -> History:
    """The history of a cell that has one."""
    return History(checker.at + cell.history * WORD)


def block_of(access: int) -> int:
    return access >> TAG_BITS + BLOCK_SHIFT


def is_read(kind: int) -> bool:
    return (kind >= Kind.READ) & (kind < Kind.ATOMIC_WRITE)


def scope_of(kind: int) -> int:
    """The scope of an atomic's kind. That of `Kind.READ` is wider than any."""
    return kind & 3


def agents(entry: Accesses) -> Iterator[int]:
    first, lanes = entry.warp >> TAG_BITS, entry.lanes
    while lanes:
        yield first + (lanes - 1 & ~lanes).bit_count()
        lanes &= lanes - 1


@routine
def unordered(thread: Thread, entry: Accesses) -> int:
    """One of an entry's accesses that is not ordered before the thread, or 0."""
    first, only_read = entry.warp >> TAG_BITS, is_read(entry.warp & KIND_MASK)
    if not is_synced(thread, first, entry.time):
        for agent in agents(entry):
            if not is_ordered(thread, agent, entry.time, only_read):
                return entry.warp + (agent - first << TAG_BITS)
    return 0


def remember(thread: Thread, cell: Cell, access: int, time: int) -> None:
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
        history = History(state.take(checker, History.SIZE))
        history.next, history.signals = Accesses(0), Signal(0)
        history.kinds, history.room = 0, _FIRST_ROOM
        cell.history = (history.at - checker.at) // WORD
    else:
        history = history_of(checker, cell)
        has_ended = block_of(history.warp) < checker.first_block
        if has_ended and not checker.published and history.warp & KIND_MASK == kind:
            return  # Whatever would race with this access races with that one.
        older = Accesses(state.take(checker, Accesses.SIZE))
        older.next, older.warp = history.next, history.warp
        older.time, older.lanes = history.time, history.lanes
        history.next, history.room = older, history.room - 1
    history.warp, history.time, history.lanes = warp, time, lane
    history.kinds |= 1 << kind
    if not history.room:
        _thin_out(thread, history)


@routine
def _thin_out(thread: Thread, history: History) -> None:
    """Drop the entries for which another would be reported in any case."""
    checker = thread.checker
    checker.sweeps += 1
    kept = ended = never_ordered = 0
    previous = Accesses(history.at)
    while entry := previous.next:
        kind = entry.warp & KIND_MASK
        if never_ordered >> kind & 1:
            is_needed = False
        elif block_of(entry.warp) >= checker.first_block:
            is_needed = _has_last_of_a_lane(checker, entry) and not _is_outdone(
                thread, entry, history.warp
            )
        elif _is_outdone(thread, entry, history.warp):
            is_needed = False
        elif _is_published(checker, entry):
            is_needed, ended = ended < _ENDED_WARPS, ended + 1
        else:
            is_needed, never_ordered = True, never_ordered | 1 << kind
        if is_needed:
            previous, kept = entry, kept + 1
        else:
            previous.next = entry.next
            state.give_back(checker, entry.at, Accesses.SIZE)
    history.room = max(kept, _FIRST_ROOM)


def _is_outdone(thread: Thread, entry: Accesses, newest: int) -> bool:
    """Whether the newest access comes after the entry's, and conflicts with all that they do."""
    kind = entry.warp & KIND_MASK
    is_alike = kind == newest & KIND_MASK and (
        scope_of(kind) >= DEVICE or block_of(entry.warp) == block_of(newest)
    )
    return is_alike and not unordered(thread, entry)


def _has_last_of_a_lane(checker: Checker, entry: Accesses) -> bool:
    """For resident threads, with the entries taken newest first."""
    agent = entry.warp >> TAG_BITS
    if channel_of(agent):
        return True
    warp = (agent & (1 << RANK_BITS) - 1) >> _LANE_BITS
    seat = block_of(entry.warp) - checker.first_block
    marks = Words(checker.swept_lanes.at + seat * SWEEP_BYTES)
    position, sweep = warp << KIND_BITS | entry.warp & KIND_MASK, checker.sweeps << 32
    seen = marks[position] if (marks[position] ^ sweep) >> 32 == 0 else sweep
    marks[position] = seen | entry.lanes
    return entry.lanes & ~seen != 0


def _is_published(checker: Checker, entry: Accesses) -> bool:
    """Whether a block that starts later could come to be ordered after the entry's accesses."""
    for agent in agents(entry):
        time = clocks.time_of(checker, checker.published, clocks.ALL, agent)
        if time < entry.time and is_read(entry.warp & KIND_MASK):
            time = clocks.time_of(checker, checker.published, clocks.READS, agent)
        if time < entry.time:
            return False
    return True


@routine
def forget(checker: Checker, cell: Cell) -> None:
    """Drop the history of a cell that has one, and with it what was released there."""
    history = history_of(checker, cell)
    entry = history.next
    while entry:
        following = entry.next
        state.give_back(checker, entry.at, Accesses.SIZE)
        entry = following
    drop_signals(checker, history.signals)
    state.give_back(checker, history.at, History.SIZE)
    cell.history = 0
