"""The loads and stores that kernels spend their time in, with no loop and no look at a clock.

These decide nothing: an access that might race is left to the general routines.
"""

from oxide.codegen.checker.native.routines import routine
from oxide.codegen.checker.tracking import accesses, histories, shadow
from oxide.codegen.checker.tracking.ordering import is_synced
from oxide.codegen.checker.tracking.reports import KIND_MASK, access_of
from oxide.codegen.checker.tracking.state import Cell, Region, Thread
from oxide.runtime.abi.checking import TAG_BITS, Kind


def _cell(thread: Thread, region: Region, address: int) -> Cell:
    if thread.checker.is_stopped or thread.acting != thread.agent:
        return Cell(0)
    return shadow.existing_cell(region, address)


def _follows_write(thread: Thread, cell: Cell) -> bool:
    writer = cell.write >> TAG_BITS
    is_ordered = writer == thread.agent or is_synced(thread, writer, cell.time)
    return is_ordered and cell.write & KIND_MASK == Kind.WRITE


def _has_only_reads(thread: Thread, cell: Cell) -> bool:
    return not cell.history or histories.history_of(thread.checker, cell).kinds == 1 << Kind.READ


@routine
def read_shared_cell(thread: Thread, site: int, address: int) -> None:
    cell = _cell(thread, thread.checker.shared, address)
    if cell and _follows_write(thread, cell) and _has_only_reads(thread, cell):
        histories.remember(thread, cell, access_of(thread.agent, site, Kind.READ), thread.now)
    else:
        accesses.read_shared(thread, site, address, 1, 1)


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
        histories.remember(thread, cell, access_of(thread.agent, site, Kind.READ), thread.now)
    else:
        accesses.read_global(thread, site, address, size, region)


@routine
def write_global(thread: Thread, site: int, address: int, size: int) -> None:
    region = shadow.region_of(thread.checker, address)
    if not region:
        return
    cell = _cell(thread, region, address) if _is_one_cell(region, size) else Cell(0)
    if cell and not cell.history and (not cell.write or _follows_write(thread, cell)):
        cell.write, cell.time = access_of(thread.agent, site, Kind.WRITE), thread.now
    else:
        accesses.write_global(thread, site, address, size, region)
