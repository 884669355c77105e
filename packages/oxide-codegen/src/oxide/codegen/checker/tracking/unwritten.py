"""Reads of global memory that nothing has written.

The host finds the bytes that are unwritten as the launch starts, and gives a bit for each. Writes
clear those bits, so that what the launch itself writes is known exactly.
"""

from oxide.codegen.checker.routines import routine
from oxide.codegen.checker.tracking.state import Checker, Thread, Unwritten, access_of, report
from oxide.runtime.abi.checking import Kind, Problem


def _range_of(checker: Checker, address: int) -> Unwritten:
    found = checker.unwritten
    while found and not 0 <= address - found.low < found.size:
        found = found.next
    return found


@routine
def require_written(thread: Thread, site: int, address: int, size: int) -> None:
    """Report a read of which no byte is written."""
    found = _range_of(thread.checker, address)
    if not found:
        return
    for at in range(address - found.low, address - found.low + size):
        if not found.bits[at >> 6] >> (at & 63) & 1:
            return
    access = access_of(thread.acting, site, Kind.READ)
    report(thread.checker, Problem.UNWRITTEN, 0, access, address)


@routine
def mark_written(thread: Thread, site: int, address: int, size: int) -> None:
    if found := _range_of(thread.checker, address):
        for at in range(address - found.low, address - found.low + size):
            found.bits[at >> 6] &= ~(1 << (at & 63))
