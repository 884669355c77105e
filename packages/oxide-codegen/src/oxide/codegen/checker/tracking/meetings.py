"""Barriers whose members are not adjacent: some lanes of a warp, or some warps of a block.

A named barrier and the cluster's count whole warps, which need not wait. Each warp leaves its
clock at a `Meeting`, and those that wait take what was there when it opened.
"""

from collections.abc import Iterator

from oxide.codegen.checker.native.routines import hook, routine
from oxide.codegen.checker.tracking import arena, clocks
from oxide.codegen.checker.tracking.barriers import gathered, group_of, is_first_awake, members
from oxide.codegen.checker.tracking.histories import LANE_MASK
from oxide.codegen.checker.tracking.ordering import acquire, is_ordered, released, tick
from oxide.codegen.checker.tracking.state import WARPS, Block, Checker, Meeting, Thread
from oxide.runtime.abi.checking import BLOCK_SHIFT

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
        block.meetings[number] = arena.reserve(checker, Meeting.SIZE)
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
