"""Barriers and warp collectives.

When the first thread of a group wakes from a barrier, all the others are still suspended or have
exited. So that thread computes the group's new clock, and gives it to each of them.

Named barriers and the cluster barrier are different: they count whole warps, which may arrive
without waiting. Each warp leaves its clock at a `SplitBarrier`, and a thread that waits acquires
what was there when the barrier completed.
"""

from collections.abc import Iterator

from oxide.codegen.checker.routines import hook, routine
from oxide.codegen.checker.tracking import clocks, state
from oxide.codegen.checker.tracking.clocks import acquire, happens_before, release, tick
from oxide.codegen.checker.tracking.shadow import LANE_MASK
from oxide.codegen.checker.tracking.state import (
    BLOCK,
    CLUSTER,
    DEVICE,
    WARPS,
    Block,
    Checker,
    SplitBarrier,
    Thread,
    access_of,
    report,
)
from oxide.runtime.abi.checking import BLOCK_SHIFT, RANK_BITS, TAG_BITS, Kind, Problem


def _rank(thread: Thread) -> int:
    return thread.agent & (1 << RANK_BITS) - 1


def members(first: Thread, count: int) -> Iterator[Thread]:
    for number in range(count):
        yield Thread(first.at + number * Thread.SIZE)


def group_of(thread: Thread, bits: int) -> tuple[Thread, int]:
    """The first thread, and the size, of the group whose ranks differ only in their low `bits`."""
    first = _rank(thread) >> bits << bits
    count = min(1 << bits, thread.checker.block_size - first)
    return Thread(thread.at - (_rank(thread) - first) * Thread.SIZE), count


@routine
def join_of_threads(checker: Checker, first: Thread, count: int) -> int:
    """A new reference to the join of the clocks of `count` consecutive threads."""
    clock = last = 0
    for member in members(first, count):
        if member.clock != last:
            clock, last = clocks.join(checker, clock, member.clock), member.clock
    return clock


@routine
def _tick_together(thread: Thread, first: Thread, count: int) -> int:
    for member in members(first, count):
        thread.epoch = max(thread.epoch, member.epoch)
    time = tick(thread)
    for member in members(first, count):
        member.epoch, member.is_clock_updated = time + 1, 1
    thread.is_clock_updated = 0
    return time


def is_first_to_wake(thread: Thread) -> bool:
    is_clock_updated, thread.is_clock_updated = thread.is_clock_updated, 0
    return not is_clock_updated


def _set_clocks(
    checker: Checker, first: Thread, count: int, owned: int, barrier_epoch: int
) -> None:
    for member in members(first, count):
        member.clock = clocks.reassign(checker, member.clock, owned)
        member.barrier_epoch = max(member.barrier_epoch, barrier_epoch)
    clocks.decref(checker, owned)


@routine
def _released_by(checker: Checker, first: Thread, count: int, scope: int) -> int:
    """A new reference to the join of what these threads' `seq_cst` fences have released."""
    clock = last = 0
    for member in members(first, count):
        if member.has_state and member.released_by_peers[scope] != last:
            last = member.released_by_peers[scope]
            clock = clocks.join_in_place(checker, clock, last)
    return clock


@routine
def _share_fences(checker: Checker, first: Thread, count: int, narrowest: int) -> None:
    """Share the group's fence state. All `seq_cst` fences are totally ordered, so a fence in one
    thread can order an atomic in another that it shares a barrier with."""
    widest = _released_by(checker, first, count, DEVICE)
    for scope in range(narrowest, DEVICE + 1):
        if not checker.scopes >> scope & 1:
            continue
        # Most fences have device scope, and one join then serves every scope.
        is_alike, observed = True, 0
        for member in members(first, count):
            if member.has_state:
                is_alike &= member.released_by_peers[scope] == member.released_by_peers[DEVICE]
                observed = clocks.join(checker, observed, member.observed_by_peers[scope])
                observed = clocks.join(checker, observed, member.observed[scope])
        released = clocks.incref(widest) if is_alike else _released_by(checker, first, count, scope)
        if released | observed:
            for member in members(first, count):
                to_give, to_take = member.released_by_peers, member.observed_by_peers
                to_give[scope] = clocks.reassign(checker, to_give[scope], released)
                to_take[scope] = clocks.reassign(checker, to_take[scope], observed)
                member.has_state = 1
        clocks.decref(checker, released)
        clocks.decref(checker, observed)
    clocks.decref(checker, widest)


@routine
def _synchronize_group(thread: Thread, bits: int) -> None:
    checker, (first, count) = thread.checker, group_of(thread, bits)
    time, clock = _tick_together(thread, first, count), join_of_threads(checker, first, count)
    clock = clocks.join_range(checker, clock, clocks.ALL, first.agent, bits, time)
    _set_clocks(checker, first, count, clock, time if count == checker.block_size else 0)
    if checker.has_acquire_fence:
        _share_fences(checker, first, count, BLOCK)


@hook
def synced_with(thread: Thread, site: int, bits: int) -> None:
    """The thread has passed a barrier of `1 << bits` consecutive threads."""
    if is_first_to_wake(thread):
        _synchronize_group(thread, bits)


@hook
def synced_with_cluster(thread: Thread, site: int) -> None:
    """The thread has passed its cluster's barrier."""
    if not is_first_to_wake(thread):
        return
    checker = thread.checker
    size, blocks = checker.block_size, checker.cluster_blocks
    before = (thread.relative_agent >> BLOCK_SHIFT) % blocks * size + _rank(thread)
    first = Thread(thread.at - before * Thread.SIZE)
    time = _tick_together(thread, first, blocks * size)
    clock = join_of_threads(checker, first, blocks * size)
    for block in range(blocks):
        agent = first.agent + (block << BLOCK_SHIFT)
        clock = clocks.join_range(checker, clock, clocks.ALL, agent, RANK_BITS, time)
    _set_clocks(checker, first, blocks * size, clock, time)
    if checker.has_acquire_fence:
        for block in range(blocks):
            _share_fences(checker, Thread(first.at + block * size * Thread.SIZE), size, BLOCK)
        _share_fences(checker, first, blocks * size, CLUSTER)


@hook
def exchanged_with(thread: Thread, site: int, bits: int) -> int:
    """A shuffle or vote among `1 << bits` lanes. That orders their reads, not their writes.

    Returns a mask of the lanes among them that had already exited.
    """
    if is_first_to_wake(thread):
        _exchange(thread, bits)
    return thread.absent_lanes


def _exchange(thread: Thread, bits: int) -> None:
    checker, (first, count) = thread.checker, group_of(thread, bits)
    time, absent = _tick_together(thread, first, count), 0
    for member in members(first, count):
        absent |= member.has_ended << (member.agent & LANE_MASK)
    clock = clocks.join_range(checker, 0, clocks.READS, first.agent, bits, time)
    for member in members(first, count):
        acquire(member, clock)
        member.absent_lanes = absent
    clocks.decref(checker, clock)


@routine
def reach_block_barrier(thread: Thread, site: int, iteration: int) -> None:
    thread.barrier_site, thread.barrier_iteration = site, iteration


@routine
def pass_block_barrier(thread: Thread, site: int) -> None:
    if not is_first_to_wake(thread):
        return
    for member in members(*group_of(thread, RANK_BITS)):
        is_divergent = (
            member.barrier_site != site or member.barrier_iteration != thread.barrier_iteration
        )
        if is_divergent and not member.has_ended:
            here = access_of(thread.agent, site, Kind.NONE)
            there = access_of(member.agent, member.barrier_site, Kind.NONE)
            report(thread.checker, Problem.DIVERGENT_BARRIER, here, there, 0)
    _synchronize_group(thread, RANK_BITS)


@hook
def reached_grid_barrier(thread: Thread, site: int, earlier_blocks: int, iteration: int) -> None:
    """A block has reached the grid barrier. One of its threads calls this."""
    checker, here = thread.checker, access_of(thread.agent, site, Kind.NONE)
    if not earlier_blocks:
        checker.grid_arrival, checker.grid_iteration = here, iteration
    elif (checker.grid_arrival ^ here) & (1 << TAG_BITS) - 1 or checker.grid_iteration != iteration:
        report(checker, Problem.DIVERGENT_BARRIER, checker.grid_arrival, here, 0)


CLUSTER_BARRIER = 0
"""The barrier number that stands for the cluster barrier. No named barrier has it."""

_WARP_BITS = LANE_MASK.bit_length()


def _lanes(thread: Thread, mask: int) -> Iterator[Thread]:
    for member in members(*group_of(thread, _WARP_BITS)):
        if mask >> (member.agent & LANE_MASK) & 1:
            yield member


def _acquire_in_lanes(thread: Thread, mask: int, owned: int) -> None:
    for member in _lanes(thread, mask):
        acquire(member, owned)
        member.is_clock_updated = int(member.at != thread.at)
    clocks.decref(thread.checker, owned)


@hook
def synced_with_lanes(thread: Thread, site: int, mask: int) -> None:
    """As `synced_with`, for the lanes of the thread's warp that are in `mask`."""
    if is_first_to_wake(thread):
        clock = 0
        for member in _lanes(thread, mask):
            clock = release(member, clock)
        _acquire_in_lanes(thread, mask, clock)


@hook
def exchanged_with_lanes(thread: Thread, site: int, mask: int) -> int:
    """As `exchanged_with`, for the lanes of the thread's warp that are in `mask`."""
    if is_first_to_wake(thread):
        clock = absent = 0
        for member in _lanes(thread, mask):
            absent |= member.has_ended << (member.agent & LANE_MASK)
            time = tick(member)
            clock = clocks.join_range(thread.checker, clock, clocks.READS, member.agent, 0, time)
        for member in _lanes(thread, mask):
            member.absent_lanes = absent
        _acquire_in_lanes(thread, mask, clock)
    return thread.absent_lanes


@routine
def _split_barrier(thread: Thread, number: int) -> SplitBarrier:
    checker, block = thread.checker, thread.block
    if number == CLUSTER_BARRIER:
        rank = (thread.relative_agent >> BLOCK_SHIFT) % checker.cluster_blocks
        block = Block(block.at - rank * Block.SIZE)
    if not block.split_barriers[number]:
        block.split_barriers[number] = state.allocate_zeroed(checker, SplitBarrier.SIZE)
    return SplitBarrier(block.split_barriers[number])


@routine
def reset_split_barrier(checker: Checker, barrier: SplitBarrier) -> None:
    clocks.decref(checker, barrier.clock)
    clocks.decref(checker, barrier.completed)
    barrier.clock = barrier.completed = 0
    for at in range(2 * WARPS):
        barrier.agents[at] = 0


@hook
def warp_arrived(thread: Thread, site: int, number: int) -> int:
    """A warp arrives at a split barrier. One lane calls this, with the others suspended or exited.

    Returns whether, on another schedule, the warp could have arrived before some arrival of the
    previous phase, and so have been counted for that phase.
    """
    checker, barrier = thread.checker, _split_barrier(thread, number)
    first, count = group_of(thread, _WARP_BITS)
    for member in members(first, count):
        thread.epoch = max(thread.epoch, member.epoch)
    time, clock = tick(thread), join_of_threads(checker, first, count)
    barrier.clock = clocks.join(checker, barrier.clock, clock)
    barrier.clock = clocks.join_range(
        checker, barrier.clock, clocks.ALL, first.agent, _WARP_BITS, time
    )
    clocks.decref(checker, clock)
    # The lanes have waited for each other, as at a shuffle.
    clock = clocks.join_range(checker, 0, clocks.READS, first.agent, _WARP_BITS, time)
    for member in members(first, count):
        member.epoch = time + 1
        acquire(member, clock)
    clocks.decref(checker, clock)
    if number == CLUSTER_BARRIER:
        return 0
    warp = first.agent >> _WARP_BITS & WARPS - 1
    barrier.agents[warp], barrier.times[warp] = thread.agent, time
    return int(_is_early(barrier, first, count))


def _is_early(barrier: SplitBarrier, first: Thread, count: int) -> bool:
    for at in range(WARPS, 2 * WARPS):
        agent, time = barrier.agents[at], barrier.times[at]
        if agent and not any(
            happens_before(lane, agent, time, True) for lane in members(first, count)
        ):
            return True
    return False


@hook
def completed_barrier(thread: Thread, site: int, number: int) -> None:
    """The last arrival has completed the split barrier's phase."""
    barrier = _split_barrier(thread, number)
    barrier.completed = clocks.reassign(thread.checker, barrier.completed, barrier.clock)
    for at in range(WARPS):
        barrier.agents[WARPS + at], barrier.agents[at] = barrier.agents[at], 0
        barrier.times[WARPS + at] = barrier.times[at]


@hook
def left_barrier(thread: Thread, site: int, number: int) -> None:
    """The thread has finished waiting at a split barrier."""
    acquire(thread, _split_barrier(thread, number).completed)
