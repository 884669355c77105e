"""Checks each access against the earlier ones to its cells, and then records it."""

from oxide.codegen.checker.routines import routine
from oxide.codegen.checker.tracking import clocks, shadow
from oxide.codegen.checker.tracking.clocks import channel_of, is_ordered, is_synced, time_of_access
from oxide.codegen.checker.tracking.shadow import block_of, is_read, scope_of
from oxide.codegen.checker.tracking.state import (
    BLOCK,
    DEVICE,
    KIND_MASK,
    MBARRIER_KEY,
    Accesses,
    Cell,
    Checker,
    History,
    Region,
    Thread,
    access_of,
    report,
)
from oxide.runtime.abi.checking import TAG_BITS, Channel, Kind, Problem

# Sets of kinds, as bits.
_EVERY_KIND = -1
_ATOMIC_WRITES = 0b111 << Kind.ATOMIC_WRITE
_NARROW_WRITES = 0b011 << Kind.ATOMIC_WRITE
_ATOMIC_READS = 0b111 << Kind.ATOMIC_READ
_NARROW_READS = 0b011 << Kind.ATOMIC_READ


def _rivals(kind: int) -> int:
    """The kinds in a history that an access of this kind may conflict with."""
    if kind == Kind.WRITE:
        return _EVERY_KIND
    if kind == Kind.READ:
        return _ATOMIC_WRITES
    is_wide = scope_of(kind) == DEVICE
    rivals = _NARROW_WRITES if is_wide else _ATOMIC_WRITES
    if not is_read(kind):
        rivals |= 1 << Kind.READ | (_NARROW_READS if is_wide else _ATOMIC_READS)
    return rivals


def _are_atomic_together(checker: Checker, one: int, other: int) -> bool:
    """Whether both are atomics, and the scope of each includes the other's thread."""
    if min(one & KIND_MASK, other & KIND_MASK) < Kind.ATOMIC_READ:
        return False
    if block_of(one) == block_of(other):
        return True
    size = checker.cluster_blocks
    is_one_cluster = (block_of(one) - 1) // size == (block_of(other) - 1) // size
    return is_one_cluster and min(scope_of(one), scope_of(other)) > BLOCK


@routine
def first_rival(thread: Thread, cell: Cell, access: int, kinds: int) -> int:
    """An access in the cell's history that has one of `kinds` and races with this one, or 0."""
    history = shadow.history_of(thread.checker, cell)
    entry = Accesses(history.at)
    while entry:
        may_conflict = kinds >> (entry.warp & KIND_MASK) & 1
        if may_conflict and not _are_atomic_together(thread.checker, entry.warp, access):
            rival = shadow.unordered(thread, entry)
            if rival and entry.warp & KIND_MASK >= Kind.ATOMIC_WRITE and history.signals:
                rival = unobserved(thread, history, entry)
            if rival:
                return rival
        entry = entry.next
    return 0


@routine
def _check_proxy(thread: Thread, cell: Cell, access: int, address: int, is_shared: int) -> None:
    """TMA and the tensor cores see a thread's write only after a proxy fence."""
    checker, writer = thread.checker, cell.write >> TAG_BITS
    if channel_of(thread.acting) > Channel.ASYNC_COPY >= channel_of(writer):
        fenced = clocks.time_of(checker, thread.clock, clocks.FENCED, writer)
        if not is_shared or cell.time > fenced:
            report(checker, Problem.NO_PROXY_FENCE, cell.write, access, address)


def access_cell(
    thread: Thread, cell: Cell, address: int, site: int, kind: int, is_shared: bool
) -> None:
    checker, access = thread.checker, access_of(thread.acting, site, kind)
    is_hardware = thread.acting != thread.agent
    time = time_of_access(thread)
    write = cell.write
    if write & KIND_MASK == Kind.WRITE:
        if not is_ordered(thread, write >> TAG_BITS, cell.time, False):
            report(checker, Problem.RACE, write, access, address)
        elif is_hardware:
            _check_proxy(thread, cell, access, address, int(is_shared))
    if cell.history and shadow.history_of(checker, cell).kinds & _rivals(kind):
        rival = first_rival(thread, cell, access, _rivals(kind))
        if rival:
            report(checker, Problem.RACE, rival, access, address)
    if kind != Kind.WRITE:
        shadow.remember(thread, cell, access, time)
        return
    if cell.history:
        shadow.forget(checker, cell)
    cell.write, cell.time = access, time


def shared_cell(thread: Thread, address: int, site: int, kind: int, reads: bool) -> Cell:
    """The cell of a shared address, rid of what an earlier wave left there."""
    checker = thread.checker
    cell = shadow.cell_of(checker, checker.shared, address)
    if block_of(cell.write) < checker.first_block:
        if cell.history:
            shadow.forget(checker, cell)
        cell.write = access_of(thread.agent, site, Kind.NONE)
    if reads and cell.write & KIND_MASK == Kind.NONE:
        report(checker, Problem.UNWRITTEN, 0, access_of(thread.acting, site, kind), address)
    return cell


def _access_shared(thread: Thread, site: int, at: int, size: int, step: int, kind: int) -> None:
    end = at + size
    while at < end and not thread.checker.is_stopped:
        cell = shared_cell(thread, at, site, kind, kind == Kind.READ)
        access_cell(thread, cell, at, site, kind, True)
        at += step


def _access_global(
    thread: Thread, site: int, at: int, size: int, region: Region, kind: int
) -> None:
    checker, end = thread.checker, at + size
    while at < end and not checker.is_stopped:
        access_cell(thread, shadow.cell_of(checker, region, at), at, site, kind, False)
        at += 1 << (region.shift & 63)


@routine
def read_shared(thread: Thread, site: int, address: int, size: int, step: int) -> None:
    """Every access to this array is a multiple of `step`, so the cells between are not used."""
    _access_shared(thread, site, address, size, step, Kind.READ)


@routine
def write_shared(thread: Thread, site: int, address: int, size: int, step: int) -> None:
    _access_shared(thread, site, address, size, step, Kind.WRITE)


@routine
def _read_global_slow(thread: Thread, site: int, address: int, size: int, region: Region) -> None:
    _access_global(thread, site, address, size, region, Kind.READ)


@routine
def _write_global_slow(thread: Thread, site: int, address: int, size: int, region: Region) -> None:
    _access_global(thread, site, address, size, region, Kind.WRITE)


@routine
def unobserved(thread: Thread, history: History, writes: Accesses) -> int:
    """One of an entry's atomic writes that is neither ordered before the thread nor observed."""
    first, is_read = writes.warp >> TAG_BITS, _is_read_since(thread, history, writes)
    for agent in shadow.agents(writes):
        if not is_ordered(thread, agent, writes.time, False) and not (
            is_read and _is_acquired(thread, history, agent)
        ):
            return writes.warp + (agent - first << TAG_BITS)
    return 0


def _is_read_since(thread: Thread, history: History, writes: Accesses) -> bool:
    """Whether an atomic that is no older than the writes is ordered before the thread."""
    entry = Accesses(history.at)
    while entry.at != writes.next.at:
        if entry.warp & KIND_MASK >= Kind.ATOMIC_READ:
            for agent in shadow.agents(entry):
                if is_ordered(thread, agent, entry.time, False):
                    return True
        entry = entry.next
    return False


def _is_acquired(thread: Thread, history: History, agent: int) -> bool:
    """Whether the agent has released something at this place, and the thread has seen it."""
    checker, signal = thread.checker, history.signals
    while signal:
        time = clocks.time_of(checker, signal.clock, clocks.ALL, agent)
        if signal.key != MBARRIER_KEY and time and is_ordered(thread, agent, time, False):
            return True
        signal = signal.next
    return False


def _cell(thread: Thread, region: Region, address: int) -> Cell:
    if thread.checker.is_stopped or thread.acting != thread.agent:
        return Cell(0)
    return shadow.existing_cell(region, address)


def _follows_write(thread: Thread, cell: Cell) -> bool:
    writer = cell.write >> TAG_BITS
    is_ordered = writer == thread.agent or is_synced(thread, writer, cell.time)
    return is_ordered and cell.write & KIND_MASK == Kind.WRITE


def _has_only_reads(thread: Thread, cell: Cell) -> bool:
    return not cell.history or shadow.history_of(thread.checker, cell).kinds == 1 << Kind.READ


@routine
def read_shared_cell(thread: Thread, site: int, address: int) -> None:
    cell = _cell(thread, thread.checker.shared, address)
    if cell and _follows_write(thread, cell) and _has_only_reads(thread, cell):
        shadow.remember(thread, cell, access_of(thread.agent, site, Kind.READ), thread.now)
    else:
        read_shared(thread, site, address, 1, 1)


@routine
def read_global(thread: Thread, site: int, address: int, size: int) -> None:
    if region := shadow.region_of(thread.checker, address):
        _read_watched(thread, site, address, size, region)


def _is_one_cell(region: Region, size: int) -> bool:
    return size >> (region.shift & 63) == 1


@routine
def _read_watched(thread: Thread, site: int, address: int, size: int, region: Region) -> None:
    cell = _cell(thread, region, address) if _is_one_cell(region, size) else Cell(0)
    if cell and (not cell.write or _follows_write(thread, cell)) and _has_only_reads(thread, cell):
        shadow.remember(thread, cell, access_of(thread.agent, site, Kind.READ), thread.now)
    else:
        _read_global_slow(thread, site, address, size, region)


@routine
def write_global(thread: Thread, site: int, address: int, size: int) -> None:
    region = shadow.region_of(thread.checker, address)
    if not region:
        return
    cell = _cell(thread, region, address) if _is_one_cell(region, size) else Cell(0)
    if cell and not cell.history and (not cell.write or _follows_write(thread, cell)):
        cell.write, cell.time = access_of(thread.agent, site, Kind.WRITE), thread.now
    else:
        _write_global_slow(thread, site, address, size, region)
