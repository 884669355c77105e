"""The race check: tests each access against the earlier ones in its shadow cells, then records it.

The general routines come first. The fast paths at the end handle the loads and stores that kernels
spend their time in, with no loop and no look-up in a clock. They never report: an access that might
race goes to the general routines.
"""

from oxide.codegen.checker.routines import routine
from oxide.codegen.checker.tracking import clocks, shadow, unwritten
from oxide.codegen.checker.tracking.clocks import (
    channel_of,
    epoch_of_access,
    happens_before,
    precedes_barrier,
)
from oxide.codegen.checker.tracking.shadow import block_of, is_read, scope_of
from oxide.codegen.checker.tracking.state import (
    BLOCK,
    DEVICE,
    KIND_MASK,
    MBARRIER_KEY,
    Cell,
    Checker,
    History,
    HistoryEntry,
    Region,
    Thread,
    access_of,
    report,
)
from oxide.runtime.abi.checking import TAG_BITS, Channel, Kind, Problem

# Bit sets of `Kind`s. "Narrow" atomics are those of block or cluster scope.
_EVERY_KIND = -1
_ATOMIC_WRITES = 0b111 << Kind.ATOMIC_WRITE
_NARROW_WRITES = 0b011 << Kind.ATOMIC_WRITE
_ATOMIC_READS = 0b111 << Kind.ATOMIC_READ
_NARROW_READS = 0b011 << Kind.ATOMIC_READ


def _conflicting_kinds(kind: int) -> int:
    """The bit set of kinds in a history that an access of `kind` may conflict with."""
    if kind == Kind.WRITE:
        return _EVERY_KIND
    if kind == Kind.READ:
        return _ATOMIC_WRITES
    is_wide = scope_of(kind) == DEVICE
    conflicts = _NARROW_WRITES if is_wide else _ATOMIC_WRITES
    if not is_read(kind):
        conflicts |= 1 << Kind.READ | (_NARROW_READS if is_wide else _ATOMIC_READS)
    return conflicts


def _are_morally_strong(checker: Checker, one: int, other: int) -> bool:
    """PTX's "morally strong": both are atomics, and each one's scope has the other's thread."""
    if min(one & KIND_MASK, other & KIND_MASK) < Kind.ATOMIC_READ:
        return False
    if block_of(one) == block_of(other):
        return True
    size = checker.cluster_blocks
    is_one_cluster = (block_of(one) - 1) // size == (block_of(other) - 1) // size
    return is_one_cluster and min(scope_of(one), scope_of(other)) > BLOCK


@routine
def find_race(thread: Thread, cell: Cell, access: int, kinds: int) -> int:
    """An access in the cell's history, of one of `kinds`, that races with `access`; or 0."""
    history = shadow.history_of(thread.checker, cell)
    entry = HistoryEntry(history.at)
    while entry:
        may_conflict = kinds >> (entry.warp & KIND_MASK) & 1
        if may_conflict and not _are_morally_strong(thread.checker, entry.warp, access):
            racing = shadow.first_unordered(thread, entry)
            if racing and entry.warp & KIND_MASK >= Kind.ATOMIC_WRITE and history.sync_vars:
                racing = unobserved(thread, history, entry)
            if racing:
                return racing
        entry = entry.next
    return 0


@routine
def _check_proxy(thread: Thread, cell: Cell, access: int, address: int, is_shared: int) -> None:
    """TMA and the tensor cores see a thread's write only after a proxy fence."""
    checker, writer = thread.checker, cell.write >> TAG_BITS
    if channel_of(thread.acting) > Channel.ASYNC_COPY >= channel_of(writer):
        fenced = clocks.epoch_of(checker, thread.clock, clocks.FENCED, writer)
        if not is_shared or cell.time > fenced:
            report(checker, Problem.NO_PROXY_FENCE, cell.write, access, address)


def access_cell(
    thread: Thread, cell: Cell, address: int, site: int, kind: int, is_shared: bool
) -> None:
    checker, access = thread.checker, access_of(thread.acting, site, kind)
    is_hardware = thread.acting != thread.agent
    time = epoch_of_access(thread)
    write = cell.write
    if write & KIND_MASK == Kind.WRITE:
        if not happens_before(thread, write >> TAG_BITS, cell.time, False):
            report(checker, Problem.RACE, write, access, address)
        elif is_hardware:
            _check_proxy(thread, cell, access, address, int(is_shared))
    if cell.history and shadow.history_of(checker, cell).kinds & _conflicting_kinds(kind):
        racing = find_race(thread, cell, access, _conflicting_kinds(kind))
        if racing:
            report(checker, Problem.RACE, racing, access, address)
    if kind != Kind.WRITE:
        shadow.record_access(thread, cell, access, time)
        return
    if cell.history:
        shadow.clear_history(checker, cell)
    cell.write, cell.time = access, time


def shared_cell(thread: Thread, address: int, site: int, kind: int, reads: bool) -> Cell:
    """The cell of a shared address, cleared of whatever an earlier wave left in it."""
    checker = thread.checker
    cell = shadow.cell_of(checker, checker.shared, address)
    if block_of(cell.write) < checker.first_block:
        if cell.history:
            shadow.clear_history(checker, cell)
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
    """Every access is a multiple of `step`, the array's granule, so cells between are unused."""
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
def unobserved(thread: Thread, history: History, writes: HistoryEntry) -> int:
    """An entry's atomic write that neither happens before the thread nor was observed; or 0.

    The clock of a release fence does not cover a relaxed write that follows the fence. But in PTX's
    memory model a write also precedes everything after an atomic that reads it. That is what lets
    the last block to arrive reset a counter.
    """
    first, is_read = writes.warp >> TAG_BITS, _is_read_since(thread, history, writes)
    for agent in shadow.agents(writes):
        if not happens_before(thread, agent, writes.time, False) and not (
            is_read and _is_acquired(thread, history, agent)
        ):
            return writes.warp + (agent - first << TAG_BITS)
    return 0


def _is_read_since(thread: Thread, history: History, writes: HistoryEntry) -> bool:
    """Whether an atomic that is no older than `writes` happens before the thread."""
    entry = HistoryEntry(history.at)
    while entry.at != writes.next.at:
        if entry.warp & KIND_MASK >= Kind.ATOMIC_READ:
            for agent in shadow.agents(entry):
                if happens_before(thread, agent, entry.time, False):
                    return True
        entry = entry.next
    return False


def _is_acquired(thread: Thread, history: History, agent: int) -> bool:
    """Whether `agent` has released a clock at this location, and the thread has acquired it."""
    checker, sync_var = thread.checker, history.sync_vars
    while sync_var:
        time = clocks.epoch_of(checker, sync_var.clock, clocks.ALL, agent)
        if sync_var.key != MBARRIER_KEY and time and happens_before(thread, agent, time, False):
            return True
        sync_var = sync_var.next
    return False


def _fast_path_cell(thread: Thread, region: Region, address: int) -> Cell:
    if thread.checker.is_stopped or thread.acting != thread.agent:
        return Cell(0)
    return shadow.existing_cell(region, address)


def _follows_write(thread: Thread, cell: Cell) -> bool:
    writer = cell.write >> TAG_BITS
    is_earlier = writer == thread.agent or precedes_barrier(thread, writer, cell.time)
    return is_earlier and cell.write & KIND_MASK == Kind.WRITE


def _has_only_reads(thread: Thread, cell: Cell) -> bool:
    return not cell.history or shadow.history_of(thread.checker, cell).kinds == 1 << Kind.READ


@routine
def read_shared_cell(thread: Thread, site: int, address: int) -> None:
    cell = _fast_path_cell(thread, thread.checker.shared, address)
    if cell and _follows_write(thread, cell) and _has_only_reads(thread, cell):
        shadow.record_access(thread, cell, access_of(thread.agent, site, Kind.READ), thread.epoch)
    else:
        read_shared(thread, site, address, 1, 1)


@routine
def read_global(thread: Thread, site: int, address: int, size: int) -> None:
    if thread.checker.unwritten:
        unwritten.require_written(thread, site, address, size)
    if region := shadow.region_of(thread.checker, address):
        _read_watched(thread, site, address, size, region)


def _is_one_cell(region: Region, size: int) -> bool:
    return size >> (region.shift & 63) == 1


@routine
def _read_watched(thread: Thread, site: int, address: int, size: int, region: Region) -> None:
    cell = _fast_path_cell(thread, region, address) if _is_one_cell(region, size) else Cell(0)
    if cell and (not cell.write or _follows_write(thread, cell)) and _has_only_reads(thread, cell):
        shadow.record_access(thread, cell, access_of(thread.agent, site, Kind.READ), thread.epoch)
    else:
        _read_global_slow(thread, site, address, size, region)


@routine
def write_global(thread: Thread, site: int, address: int, size: int) -> None:
    region = shadow.region_of(thread.checker, address)
    if not region:
        return
    if thread.checker.unwritten:
        unwritten.mark_written(thread, site, address, size)
    cell = _fast_path_cell(thread, region, address) if _is_one_cell(region, size) else Cell(0)
    if cell and not cell.history and (not cell.write or _follows_write(thread, cell)):
        cell.write, cell.time = access_of(thread.agent, site, Kind.WRITE), thread.epoch
    else:
        _write_global_slow(thread, site, address, size, region)
