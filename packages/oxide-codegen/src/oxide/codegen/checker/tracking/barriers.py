"""Barriers at which a whole group waits.

When the first member wakes, all the others are still suspended or have ended. So it works out
the group's new clock, and gives that to each of them.
"""

from collections.abc import Iterator

from oxide.codegen.checker.routines import hook, routine
from oxide.codegen.checker.tracking import clocks, state
from oxide.codegen.checker.tracking.clocks import acquire, is_ordered, released, tick
from oxide.codegen.checker.tracking.shadow import LANE_MASK
from oxide.codegen.checker.tracking.state import (
    BLOCK,
    CLUSTER,
    DEVICE,
    WARPS,
    Block,
    Checker,
    Meeting,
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
    """The first and the number of the threads whose ranks differ only in the low `bits`."""
    first = _rank(thread) >> bits << bits
    count = min(1 << bits, thread.checker.block_size - first)
    return Thread(thread.at - (_rank(thread) - first) * Thread.SIZE), count


@routine
def gathered(checker: Checker, first: Thread, count: int) -> int:
    """The join of some adjacent threads' clocks, for the caller to own."""
    clock = last = 0
    for member in members(first, count):
        if member.clock != last:
            clock, last = clocks.joined(checker, clock, member.clock), member.clock
    return clock


@routine
def _tick_together(thread: Thread, first: Thread, count: int) -> int:
    for member in members(first, count):
        thread.now = max(thread.now, member.now)
    time = tick(thread)
    for member in members(first, count):
        member.now, member.is_served = time + 1, 1
    thread.is_served = 0
    return time


def is_first_awake(thread: Thread) -> bool:
    is_served, thread.is_served = thread.is_served, 0
    return not is_served


def _serve(checker: Checker, first: Thread, count: int, owned: int, synced: int) -> None:
    for member in members(first, count):
        member.clock = clocks.replaced(checker, member.clock, owned)
        member.synced = max(member.synced, synced)
    clocks.drop(checker, owned)


@routine
def _released_by(checker: Checker, first: Thread, count: int, scope: int) -> int:
    """The join of what the members' fences have released, for the caller to own."""
    clock = last = 0
    for member in members(first, count):
        if member.has_state and member.released_by_peers[scope] != last:
            last = member.released_by_peers[scope]
            clock = clocks.absorbed(checker, clock, last)
    return clock


@routine
def _share_fences(checker: Checker, first: Thread, count: int, narrowest: int) -> None:
    """All `seq_cst` fences fall in one order, so one need not be in the thread of its atomic."""
    widest = _released_by(checker, first, count, DEVICE)
    for scope in range(narrowest, DEVICE + 1):
        if not checker.scopes >> scope & 1:
            continue
        # Most fences are the device's, and one join then serves every scope.
        is_alike, observed = True, 0
        for member in members(first, count):
            if member.has_state:
                is_alike &= member.released_by_peers[scope] == member.released_by_peers[DEVICE]
                observed = clocks.joined(checker, observed, member.observed_by_peers[scope])
                observed = clocks.joined(checker, observed, member.observed[scope])
        released = clocks.keep(widest) if is_alike else _released_by(checker, first, count, scope)
        if released | observed:
            for member in members(first, count):
                to_give, to_take = member.released_by_peers, member.observed_by_peers
                to_give[scope] = clocks.replaced(checker, to_give[scope], released)
                to_take[scope] = clocks.replaced(checker, to_take[scope], observed)
                member.has_state = 1
        clocks.drop(checker, released)
        clocks.drop(checker, observed)
    clocks.drop(checker, widest)


@routine
def _meet(thread: Thread, bits: int) -> None:
    checker, (first, count) = thread.checker, group_of(thread, bits)
    time, clock = _tick_together(thread, first, count), gathered(checker, first, count)
    clock = clocks.raised(checker, clock, clocks.ALL, first.agent, bits, time)
    _serve(checker, first, count, clock, time if count == checker.block_size else 0)
    if checker.has_acquire_fence:
        _share_fences(checker, first, count, BLOCK)


@hook
def synced_with(thread: Thread, site: int, bits: int) -> None:
    """The thread has passed a barrier of `1 << bits` adjacent threads."""
    if is_first_awake(thread):
        _meet(thread, bits)


@hook
def synced_with_cluster(thread: Thread, site: int) -> None:
    """The thread has passed its cluster's barrier."""
    if not is_first_awake(thread):
        return
    checker = thread.checker
    size, blocks = checker.block_size, checker.cluster_blocks
    before = (thread.seat_agent >> BLOCK_SHIFT) % blocks * size + _rank(thread)
    first = Thread(thread.at - before * Thread.SIZE)
    time = _tick_together(thread, first, blocks * size)
    clock = gathered(checker, first, blocks * size)
    for block in range(blocks):
        agent = first.agent + (block << BLOCK_SHIFT)
        clock = clocks.raised(checker, clock, clocks.ALL, agent, RANK_BITS, time)
    _serve(checker, first, blocks * size, clock, time)
    if checker.has_acquire_fence:
        for block in range(blocks):
            _share_fences(checker, Thread(first.at + block * size * Thread.SIZE), size, BLOCK)
        _share_fences(checker, first, blocks * size, CLUSTER)


@hook
def exchanged_with(thread: Thread, site: int, bits: int) -> int:
    """The thread has shuffled or voted with `1 << bits` lanes, whose reads are therefore over.

    Gives a bit for each lane of the warp that is one of those and had ended.
    """
    if is_first_awake(thread):
        _exchange(thread, bits)
    return thread.absent_lanes


def _exchange(thread: Thread, bits: int) -> None:
    checker, (first, count) = thread.checker, group_of(thread, bits)
    time, absent = _tick_together(thread, first, count), 0
    for member in members(first, count):
        absent |= member.has_ended << (member.agent & LANE_MASK)
    clock = clocks.raised(checker, 0, clocks.READS, first.agent, bits, time)
    for member in members(first, count):
        acquire(member, clock)
        member.absent_lanes = absent
    clocks.drop(checker, clock)


@routine
def reach_block_barrier(thread: Thread, site: int, current_pass: int) -> None:
    thread.barrier_site, thread.barrier_pass = site, current_pass


@routine
def pass_block_barrier(thread: Thread, site: int) -> None:
    if not is_first_awake(thread):
        return
    for member in members(*group_of(thread, RANK_BITS)):
        is_apart = member.barrier_site != site or member.barrier_pass != thread.barrier_pass
        if is_apart and not member.has_ended:
            here = access_of(thread.agent, site, Kind.NONE)
            there = access_of(member.agent, member.barrier_site, Kind.NONE)
            report(thread.checker, Problem.DIVERGENT_BARRIER, here, there, 0)
    _meet(thread, RANK_BITS)


@hook
def reached_grid_barrier(thread: Thread, site: int, earlier_blocks: int, current_pass: int) -> None:
    """One thread calls this for its block."""
    checker, here = thread.checker, access_of(thread.agent, site, Kind.NONE)
    if not earlier_blocks:
        checker.grid_arrival, checker.grid_pass = here, current_pass
    elif (checker.grid_arrival ^ here) & (1 << TAG_BITS) - 1 or checker.grid_pass != current_pass:
        report(checker, Problem.DIVERGENT_BARRIER, checker.grid_arrival, here, 0)


CLUSTER_BARRIER = 0
"""The number that stands for it, which no named barrier has."""

_WARP_BITS = LANE_MASK.bit_length()


def _lanes(thread: Thread, mask: int) -> Iterator[Thread]:
    for member in members(*group_of(thread, _WARP_BITS)):
        if mask >> (member.agent & LANE_MASK) & 1:
            yield member


def _hand_out(thread: Thread, mask: int, owned: int) -> None:
    for member in _lanes(thread, mask):
        acquire(member, owned)
        member.is_served = int(member.at != thread.at)
    clocks.drop(thread.checker, owned)


@hook
def synced_with_lanes(thread: Thread, site: int, mask: int) -> None:
    """As `synced_with`, for the lanes of the thread's warp that are in `mask`."""
    if is_first_awake(thread):
        clock = 0
        for member in _lanes(thread, mask):
            clock = released(member, clock)
        _hand_out(thread, mask, clock)


@hook
def exchanged_with_lanes(thread: Thread, site: int, mask: int) -> int:
    """As `exchanged_with`, for the lanes of the thread's warp that are in `mask`."""
    if is_first_awake(thread):
        clock = absent = 0
        for member in _lanes(thread, mask):
            absent |= member.has_ended << (member.agent & LANE_MASK)
            time = tick(member)
            clock = clocks.raised(thread.checker, clock, clocks.READS, member.agent, 0, time)
        for member in _lanes(thread, mask):
            member.absent_lanes = absent
        _hand_out(thread, mask, clock)
    return thread.absent_lanes


@routine
def _meeting(thread: Thread, number: int) -> Meeting:
    checker, block = thread.checker, thread.block
    if number == CLUSTER_BARRIER:
        rank = (thread.seat_agent >> BLOCK_SHIFT) % checker.cluster_blocks
        block = Block(block.at - rank * Block.SIZE)
    if not block.meetings[number]:
        block.meetings[number] = state.reserve(checker, Meeting.SIZE)
    return Meeting(block.meetings[number])


@routine
def reset_meeting(checker: Checker, meeting: Meeting) -> None:
    clocks.drop(checker, meeting.clock)
    clocks.drop(checker, meeting.opened)
    meeting.clock = meeting.opened = 0
    for at in range(2 * WARPS):
        meeting.agents[at] = 0


@hook
def warp_arrived(thread: Thread, site: int, number: int) -> int:
    """One lane calls this for its warp, whose other lanes are suspended or have ended.

    Gives whether the warp could have come before an arrival of the last phase, and so be counted
    for that one.
    """
    checker, meeting = thread.checker, _meeting(thread, number)
    first, count = group_of(thread, _WARP_BITS)
    for member in members(first, count):
        thread.now = max(thread.now, member.now)
    time, clock = tick(thread), gathered(checker, first, count)
    meeting.clock = clocks.joined(checker, meeting.clock, clock)
    meeting.clock = clocks.raised(checker, meeting.clock, clocks.ALL, first.agent, _WARP_BITS, time)
    clocks.drop(checker, clock)
    # The lanes have waited for each other, as at a shuffle.
    clock = clocks.raised(checker, 0, clocks.READS, first.agent, _WARP_BITS, time)
    for member in members(first, count):
        member.now = time + 1
        acquire(member, clock)
    clocks.drop(checker, clock)
    if number == CLUSTER_BARRIER:
        return 0
    warp = first.agent >> _WARP_BITS & WARPS - 1
    meeting.agents[warp], meeting.times[warp] = thread.agent, time
    return int(_is_early(meeting, first, count))


def _is_early(meeting: Meeting, first: Thread, count: int) -> bool:
    for at in range(WARPS, 2 * WARPS):
        agent, time = meeting.agents[at], meeting.times[at]
        if agent and not any(is_ordered(lane, agent, time, True) for lane in members(first, count)):
            return True
    return False


@hook
def opened_barrier(thread: Thread, site: int, number: int) -> None:
    """The arrival just made was the last that the phase needed."""
    meeting = _meeting(thread, number)
    meeting.opened = clocks.replaced(thread.checker, meeting.opened, meeting.clock)
    for at in range(WARPS):
        meeting.agents[WARPS + at], meeting.times[WARPS + at] = (
            meeting.agents[at],
            meeting.times[at],
        )
        meeting.agents[at] = 0


@hook
def left_barrier(thread: Thread, site: int, number: int) -> None:
    """The thread has waited until the barrier opened."""
    acquire(thread, _meeting(thread, number).opened)
