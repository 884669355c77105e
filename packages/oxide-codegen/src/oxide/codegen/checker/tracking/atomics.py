"""Atomics and fences, by the rules of PTX's memory model.

A release and an acquire synchronise at the narrowest scope among the operations involved. So each
location has a separate `SyncVar` for each block, for each cluster, and for the device.
"""

from collections.abc import Iterator

from oxide.codegen.checker.routines import routine
from oxide.codegen.checker.tracking import clocks, shadow
from oxide.codegen.checker.tracking.accesses import access_cell, shared_cell
from oxide.codegen.checker.tracking.clocks import acquire, release
from oxide.codegen.checker.tracking.state import (
    BLOCK,
    DEVICE,
    KIND_MASK,
    Cell,
    History,
    SyncVar,
    Thread,
)
from oxide.runtime.abi.checking import BLOCK_BITS, BLOCK_SHIFT, Kind

READS, WRITES, ACQUIRES, RELEASES, SEQUENTIAL = (1 << bit for bit in range(5))
"""The effects of an atomic or a fence."""


def _scopes(thread: Thread, widest: int) -> Iterator[int]:
    for scope in range(widest + 1):
        if thread.checker.scopes >> scope & 1:
            yield scope


def _sync_var(thread: Thread, history: History, scope: int) -> SyncVar:
    checker, block = thread.checker, thread.agent >> BLOCK_SHIFT
    if scope == DEVICE:
        key = 1 << BLOCK_BITS
    else:
        key = block if scope == BLOCK else (block - 1) % checker.cluster_blocks - block
    return shadow.sync_var_for(checker, history, key)


@routine
def atomic(
    thread: Thread, site: int, address: int, size: int, step: int, scope: int, effects: int
) -> None:
    """`step` is as for `read_shared`, and 0 in global memory."""
    checker = thread.checker
    region = checker.shared if step else shadow.region_of(checker, address)
    if not region or checker.is_stopped:
        return
    kind = Kind.ATOMIC_WRITE.value if effects & WRITES else Kind.ATOMIC_READ.value
    # Only its own cluster can reach shared memory, so cluster scope is as good as device scope.
    is_wide = step and (scope > BLOCK or checker.cluster_blocks == 1)
    kind += DEVICE if is_wide else scope
    # Check for races before acquiring: on another schedule, the acquire would find nothing.
    at, cell = address + size, Cell(0)
    while at > address:
        at -= step or 1 << (region.shift & 63)
        if step:
            cell = shared_cell(thread, at, site, kind, effects & READS != 0)
            if not effects & READS and cell.write & KIND_MASK == Kind.NONE:
                cell.write |= Kind.ONLY_ATOMICS
        else:
            cell = shadow.cell_of(checker, region, at)
        access_cell(thread, cell, at, site, kind, step != 0)
    if checker.scopes:
        _synchronize(thread, shadow.history_of(checker, cell), scope, effects)


@routine
def _synchronize(thread: Thread, history: History, widest: int, effects: int) -> None:
    checker = thread.checker
    if not effects & READS:
        # A plain atomic store ends the release sequence; only a read-modify-write continues it.
        shadow.free_sync_vars(checker, history.sync_vars)
        history.sync_vars = SyncVar(0)
    elif history.sync_vars:
        for scope in _scopes(thread, widest):
            if effects & ACQUIRES:
                acquire(thread, _sync_var(thread, history, scope).clock)
            elif checker.has_acquire_fence:
                clock, thread.has_state = _sync_var(thread, history, scope).clock, 1
                thread.observed[scope] = clocks.join(checker, thread.observed[scope], clock)
    for scope in _scopes(thread, widest):
        follows_fence = thread.released[scope] | thread.released_by_peers[scope]
        if effects & WRITES and (effects & RELEASES or follows_fence):
            _release_to(thread, _sync_var(thread, history, scope), scope, effects & RELEASES != 0)


def _release_to(thread: Thread, sync_var: SyncVar, scope: int, is_release: bool) -> None:
    """Release the thread's clock to `sync_var`.

    Other holders of the variable's clock that will want the new one drop their references first, so
    that it can be updated in place.
    """
    checker, clock = thread.checker, sync_var.clock
    is_all_published = scope == DEVICE and checker.published == clock
    is_all_known = is_release and clock in (0, thread.clock)
    if is_all_published:
        clocks.decref(checker, clock)
    if is_all_known:
        clocks.decref(checker, clock)
        clock, thread.clock = thread.clock, 0
    if is_release:
        clock = sync_var.clock = release(thread, clock)
    else:
        clock = clocks.join(checker, clock, thread.released[scope])
        if thread.released_by_peers[scope] != thread.released[scope]:
            clock = clocks.join(checker, clock, thread.released_by_peers[scope])
        sync_var.clock = clock
    if is_all_known:
        thread.clock = clocks.incref(clock)
    if is_all_published:
        checker.published = clocks.incref(clock)
    elif scope == DEVICE:
        _publish(thread, clock)


def _publish(thread: Thread, clock: int) -> None:
    """Add `clock` to `checker.published`. Only this cluster's entries can be new, since the thread
    learned of other clusters at device scope."""
    checker, block = thread.checker, thread.agent >> BLOCK_SHIFT
    first = block - (block - 1) % checker.cluster_blocks
    for number in range(first, first + checker.cluster_blocks):
        for view in (clocks.ALL, clocks.READS):
            checker.published = clocks.join_range(
                checker, checker.published, view, number << BLOCK_SHIFT, BLOCK_SHIFT, clock
            )


@routine
def fence(thread: Thread, site: int, widest: int, effects: int) -> None:
    checker = thread.checker
    if effects & ACQUIRES:
        for scope in _scopes(thread, widest):
            acquire(thread, thread.observed[scope])
            if effects & SEQUENTIAL:
                acquire(thread, thread.observed_by_peers[scope])
    if effects & RELEASES and checker.scopes:
        clock, thread.has_state = release(thread, 0), 1
        for scope in _scopes(thread, widest):
            thread.released[scope] = clocks.reassign(checker, thread.released[scope], clock)
            if effects & SEQUENTIAL:
                shared = thread.released_by_peers
                shared[scope] = clocks.reassign(checker, shared[scope], clock)
        clocks.decref(checker, clock)
