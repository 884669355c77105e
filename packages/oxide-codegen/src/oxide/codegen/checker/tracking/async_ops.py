"""Work that a thread starts and hardware finishes later, in groups that the thread waits for.

A model does the work at once, between an `act_...` hook and `act_as_thread`. Its accesses are then
checked with the thread's clock, but recorded for an agent that only a wait puts in any clock.
"""

from oxide.codegen.checker.routines import WORD, Words, hook, routine
from oxide.codegen.checker.tracking import clocks, shadow, state
from oxide.codegen.checker.tracking.accesses import read_shared_cell
from oxide.codegen.checker.tracking.clocks import acquire, is_ordered, released, tick
from oxide.codegen.checker.tracking.lifecycle import need_block
from oxide.codegen.checker.tracking.state import (
    MBARRIER_KEY,
    Block,
    Phases,
    Signal,
    Thread,
    access_of,
    report,
)
from oxide.runtime.abi.checking import CHANNEL_BITS, RANK_BITS, TAG_BITS, Channel, Kind, Problem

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


_THIS_PHASE, _LAST_PHASE, _PHASE_BEFORE = range(3)
_CHANNELS = (1 << CHANNEL_BITS) - Channel.TMA_LOAD


@routine
def _use(thread: Thread, site: int, barrier: int) -> Phases:
    """The barrier's state, unless the launch has stopped."""
    checker = thread.checker
    read_shared_cell(thread, site, barrier)
    if checker.is_stopped:
        return Phases(0)
    history = shadow.history_of(checker, shadow.existing_cell(checker.shared, barrier))
    if not history.signals:
        history.signals = Signal(state.take(checker, Phases.SIZE))
        for word in range(Phases.SIZE // WORD):
            Words(history.signals.at)[word] = 0
        history.signals.key = MBARRIER_KEY
    return Phases(history.signals.at)


def _home(thread: Thread, barrier: int) -> Block:
    checker = thread.checker
    if checker.cluster_blocks == 1:
        return thread.block
    return Block(checker.blocks + (barrier - checker.shared.low) // checker.pitch * Block.SIZE)


def _expect_over(thread: Thread, access: int, barrier: int, phases: Phases, which: int) -> None:
    """An arrival that may come before the last phase's end would count for that one. A wait that
    may come before the end of the phase ahead of its own would return at once."""
    event = phases.events[which]
    if event and not is_ordered(thread, event >> TAG_BITS, phases.times[which], True):
        report(thread.checker, Problem.UNKNOWN_PHASE, event, access, barrier)


def _take_part(thread: Thread, site: int, barrier: int, phases: Phases) -> None:
    access, time = access_of(thread.acting, site, Kind.WRITE), tick(thread)
    _expect_over(thread, access, barrier, phases, _LAST_PHASE)
    phases.events[_THIS_PHASE], phases.times[_THIS_PHASE], thread.acting_time = access, time, time
    phases.clock = clocks.raised(thread.checker, phases.clock, clocks.ALL, thread.acting, 0, time)


@hook
def arrived_at(thread: Thread, site: int, barrier: int) -> None:
    """Those who wait for this phase come after all that the thread has done."""
    checker, phases = thread.checker, _use(thread, site, barrier)
    if not phases:
        return
    if _home(thread, barrier).at != thread.block.at:
        need_block(thread, site, _home(thread, barrier))
    if thread.clock != phases.covered:
        phases.clock = clocks.joined(checker, phases.clock, thread.clock)
        phases.covered = clocks.replaced(checker, phases.covered, thread.clock)
    _take_part(thread, site, barrier, phases)


@hook
def copies_count_at(thread: Thread, site: int, barrier: int) -> None:
    """Those who wait for this phase come after the `cp.async` copies that the thread has begun."""
    if phases := _use(thread, site, barrier):
        phases.clock = over_by_now(thread, Channel.ASYNC_COPY.value, phases.clock)


@hook
def ended_phase(thread: Thread, site: int, barrier: int) -> None:
    """The arrival or copy just made was the last that the phase needed."""
    checker = thread.checker
    if checker.is_stopped:
        return
    history = shadow.history_of(checker, shadow.existing_cell(checker.shared, barrier))
    phases = Phases(history.signals.at)
    for which in (_PHASE_BEFORE, _LAST_PHASE):
        phases.events[which], phases.times[which] = (
            phases.events[which - 1],
            phases.times[which - 1],
        )
    phases.ended = clocks.replaced(checker, phases.ended, phases.clock)


@hook
def waited_at(thread: Thread, site: int, barrier: int) -> None:
    """The thread has seen the end of the last phase."""
    if phases := _use(thread, site, barrier):
        access = access_of(thread.agent, site, Kind.READ)
        _expect_over(thread, access, barrier, phases, _PHASE_BEFORE)
        acquire(thread, phases.ended)


@hook
def act_until_phase(thread: Thread, site: int, barrier: int) -> None:
    """The thread's next accesses are a copy's, which is over when this phase is.

    The copy's end shows that the thread got this far, but shows none of the thread's writes.
    """
    checker, phases = thread.checker, _use(thread, site, barrier)
    if not phases:
        return
    clock = released(thread, 0)
    for view in (clocks.ALL, clocks.READS):
        phases.clock = clocks.with_view(checker, phases.clock, clocks.READS, clock, view)
    clocks.drop(checker, clock)
    thread.acting = thread.agent | _channel(thread, barrier) << RANK_BITS
    _take_part(thread, site, barrier, phases)
    need_block(thread, site, _home(thread, barrier))


def _channel(thread: Thread, barrier: int) -> int:
    """Copies finish in any order, but the phases of one barrier do not."""
    named, count = thread.barriers, 0
    while named and named.key != barrier:
        named, count = named.next, count + 1
    if not named:
        named = Signal(state.take(thread.checker, Signal.SIZE))
        named.key, named.clock = barrier, Channel.TMA_LOAD + count % _CHANNELS
        named.next, thread.barriers, thread.has_state = thread.barriers, named, 1
    return named.clock
