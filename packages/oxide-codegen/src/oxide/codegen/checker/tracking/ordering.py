"""What a thread knows to be over, and how it passes that on."""

from oxide.codegen.checker.native.routines import routine
from oxide.codegen.checker.tracking import clocks
from oxide.codegen.checker.tracking.reports import report
from oxide.codegen.checker.tracking.state import Thread
from oxide.runtime.abi.checking import CHANNEL_BITS, RANK_BITS, Problem

_LAST_TIME = (1 << 32) - 1


def channel_of(agent: int) -> int:
    return agent >> RANK_BITS & (1 << CHANNEL_BITS) - 1


def tick(thread: Thread) -> int:
    """A time that covers all the thread's accesses so far, and none to come."""
    time = thread.now
    thread.now = time + 1
    if time == _LAST_TIME:
        report(thread.checker, Problem.EXHAUSTED, 0, 0, 0)
    return time


def time_of_access(thread: Thread) -> int:
    return thread.now if thread.acting == thread.agent else thread.acting_time


def is_synced(thread: Thread, agent: int, time: int) -> bool:
    """Whether a block barrier has come between an access and this thread."""
    return ((agent ^ thread.agent) >> RANK_BITS == 0) & (time <= thread.synced)


def is_ordered(thread: Thread, agent: int, time: int, only_read: bool) -> bool:
    """Whether an access comes before all that the thread does from now on, on every schedule."""
    if agent == thread.agent or is_synced(thread, agent, time):
        return True
    if agent == thread.known_agent and time <= thread.known_time:
        return True
    return bool(_is_covered(thread, agent, time, int(only_read)))


@routine
def _is_covered(thread: Thread, agent: int, time: int, only_read: int) -> int:
    checker, clock = thread.checker, thread.clock
    thread.known_agent, thread.known_time = agent, clocks.time_of(checker, clock, clocks.ALL, agent)
    if time <= thread.known_time:
        return 1
    return int(only_read != 0 and time <= clocks.time_of(checker, clock, clocks.READS, agent))


def acquire(thread: Thread, clock: int) -> None:
    if thread.clock:
        thread.clock = clocks.joined_as_before(thread.checker, thread.clock, clock)
    else:
        thread.clock = clocks.keep(clock)


def released(thread: Thread, owned: int) -> int:
    """A clock, with all that the thread has done and learned added to it."""
    checker = thread.checker
    both = clocks.joined(checker, owned, thread.clock) if thread.clock else owned
    return clocks.raised(checker, both, clocks.ALL, thread.agent, 0, tick(thread))
