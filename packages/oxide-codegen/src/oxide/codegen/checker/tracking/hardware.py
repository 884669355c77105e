"""Work that a thread starts and hardware finishes later, in groups that the thread waits for.

A model does the work at once, between an `act_...` hook and `act_as_thread`. Its accesses are then
checked with the thread's clock, but recorded for an agent that only a wait puts in any clock.
"""

from oxide.codegen.checker.native.routines import hook
from oxide.codegen.checker.tracking import clocks
from oxide.codegen.checker.tracking.lifetimes import need_block
from oxide.codegen.checker.tracking.ordering import released
from oxide.codegen.checker.tracking.reports import access_of, report
from oxide.codegen.checker.tracking.state import Thread
from oxide.runtime.abi.checking import RANK_BITS, Kind, Problem

_GROUP = 1 << 8
"""A channel's time is a multiple of this at each commit, which leaves room for `over_by_now`."""


def _agent(thread: Thread, channel: int, bits: int) -> int:
    return thread.agent >> bits << bits | channel << RANK_BITS


@hook
def act_until_group(thread: Thread, site: int, channel: int, bits: int) -> None:
    """The thread's next accesses are part of the group that it commits next on a `Channel`.

    The `1 << bits` adjacent threads that start the work together share its groups.
    """
    thread.acting, thread.acting_time = _agent(thread, channel, bits), thread.groups[channel] + 1
    need_block(thread, site, thread.block)


@hook
def act_as_thread(thread: Thread, site: int) -> None:
    """The thread's next accesses are its own again."""
    thread.acting = thread.agent


@hook
def needs_own_block(thread: Thread, site: int) -> None:
    """What the thread is acting as reads its block's shared memory."""
    need_block(thread, site, thread.block)


@hook
def committed(thread: Thread, site: int, channel: int) -> int:
    """The thread has closed a group, whose time this gives."""
    thread.groups[channel], thread.has_state = (thread.groups[channel] | _GROUP - 1) + 1, 1
    if thread.groups[channel] >> 32:
        report(thread.checker, Problem.EXHAUSTED, 0, 0, 0)
    return thread.groups[channel]


def over_by_now(thread: Thread, channel: int, owned: int) -> int:
    """A clock, with all that the thread has started on a channel added, and nothing to come."""
    time = thread.groups[channel] + 1
    thread.groups[channel], thread.has_state = time, 1
    return clocks.raised(thread.checker, owned, clocks.ALL, _agent(thread, channel, 0), 0, time)


@hook
def waited_for_groups(
    thread: Thread, site: int, channel: int, bits: int, pending: int, only_reads: int
) -> int:
    """All but the last `pending` groups are over, or have at least done their reading.

    Gives the time of the last of those.
    """
    view = clocks.READS if only_reads else clocks.ALL
    time = (thread.groups[channel] // _GROUP - pending) * _GROUP
    if time > 0:
        agent = _agent(thread, channel, bits)
        thread.clock = clocks.raised(thread.checker, thread.clock, view, agent, 0, time)
    return time


@hook
def fenced_proxy(thread: Thread, site: int) -> None:
    """TMA and the tensor cores may now see all that is ordered before the thread."""
    clock = released(thread, thread.clock)
    thread.clock = clocks.with_view(thread.checker, clock, clocks.FENCED, clock, clocks.ALL)


@hook
def registers_in_use(thread: Thread, site: int) -> int:
    """A token, never 0, for registers that the hardware is now writing."""
    return access_of(thread.acting, site, Kind.WRITE)


@hook
def read_registers(thread: Thread, site: int, token: int) -> None:
    """The thread reads registers, whose token is 0 if it has waited for them."""
    if token:
        access = access_of(thread.agent, site, Kind.READ)
        report(thread.checker, Problem.UNFINISHED_REGISTERS, token, access, 0)
