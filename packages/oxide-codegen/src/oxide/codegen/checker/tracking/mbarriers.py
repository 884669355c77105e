"""Barriers in shared memory, whose phases hand the clocks of arrivals and copies to waiters.

Each hook takes the barrier's address, and counts as a read of it.
"""

from oxide.codegen.checker.native.routines import hook, routine
from oxide.codegen.checker.native.structs import WORD, Words
from oxide.codegen.checker.tracking import arena, clocks, histories, shadow
from oxide.codegen.checker.tracking.hardware import over_by_now
from oxide.codegen.checker.tracking.lifetimes import need_block
from oxide.codegen.checker.tracking.ordering import acquire, is_ordered, released, tick
from oxide.codegen.checker.tracking.reports import access_of, report
from oxide.codegen.checker.tracking.shortcuts import read_shared_cell
from oxide.codegen.checker.tracking.state import MBARRIER_KEY, Block, Phases, Signal, Thread
from oxide.runtime.abi.checking import CHANNEL_BITS, RANK_BITS, TAG_BITS, Channel, Kind, Problem

_THIS_PHASE, _LAST_PHASE, _PHASE_BEFORE = range(3)
_CHANNELS = (1 << CHANNEL_BITS) - Channel.TMA_LOAD


@routine
def _use(thread: Thread, site: int, barrier: int) -> Phases:
    """The barrier's state, unless the launch has stopped."""
    checker = thread.checker
    read_shared_cell(thread, site, barrier)
    if checker.is_stopped:
        return Phases(0)
    history = histories.history_of(checker, shadow.existing_cell(checker.shared, barrier))
    if not history.signals:
        history.signals = Signal(arena.take(checker, Phases.SIZE))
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
    history = histories.history_of(checker, shadow.existing_cell(checker.shared, barrier))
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
        named = Signal(arena.take(thread.checker, Signal.SIZE))
        named.key, named.clock = barrier, Channel.TMA_LOAD + count % _CHANNELS
        named.next, thread.barriers, thread.has_state = thread.barriers, named, 1
    return named.clock
