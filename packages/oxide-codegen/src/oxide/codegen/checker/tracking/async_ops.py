"""Asynchronous hardware (`cp.async`, TMA and wgmma), and the mbarriers that signal its completion.

A CPU model does the hardware's work at once, between a hook that begins it and one that ends it.
Those accesses are checked with the thread's clock, but recorded for a separate agent, which only
the right wait adds to any clock. A missing wait therefore shows up as an ordinary race.

Work completes in commit groups, or with a phase of an mbarrier, which passes the clocks of its
arrivals and copies to waiters. Each mbarrier hook counts as a read of the barrier's address.
"""

from oxide.codegen.checker.routines import WORD, Words, hook, routine
from oxide.codegen.checker.tracking import clocks, shadow, state
from oxide.codegen.checker.tracking.accesses import read_shared_cell
from oxide.codegen.checker.tracking.clocks import acquire, happens_before, release, tick
from oxide.codegen.checker.tracking.lifecycle import require_block_alive
from oxide.codegen.checker.tracking.state import (
    MBARRIER_KEY,
    Block,
    MbarrierState,
    SyncVar,
    Thread,
    access_of,
    report,
)
from oxide.runtime.abi.checking import CHANNEL_BITS, RANK_BITS, TAG_BITS, Channel, Kind, Problem

_GROUP = 1 << 8
"""A channel's epoch is a multiple of this at each commit. `join_issued` uses the epochs between."""


def _agent(thread: Thread, channel: int, bits: int) -> int:
    return thread.agent >> bits << bits | channel << RANK_BITS


@hook
def begin_async_in_group(thread: Thread, site: int, channel: int, bits: int) -> None:
    """Record the thread's next accesses as hardware's, in its next commit group on `channel`.

    The `1 << bits` consecutive threads that issue the work together share their groups.
    """
    thread.acting, thread.acting_epoch = _agent(thread, channel, bits), thread.groups[channel] + 1
    require_block_alive(thread, site, thread.block)


@hook
def end_async(thread: Thread, site: int) -> None:
    """Record the thread's next accesses as its own again."""
    thread.acting = thread.agent


@hook
def needs_own_block(thread: Thread, site: int) -> None:
    """The current async operation reads this block's shared memory: the block must outlive it."""
    require_block_alive(thread, site, thread.block)


@hook
def committed_group(thread: Thread, site: int, channel: int) -> int:
    """The thread has committed a group on `channel`. Returns the group's epoch."""
    thread.groups[channel], thread.has_state = (thread.groups[channel] | _GROUP - 1) + 1, 1
    if thread.groups[channel] >> 32:
        report(thread.checker, Problem.EXHAUSTED, 0, 0, 0)
    return thread.groups[channel]


def join_issued(thread: Thread, channel: int, owned: int) -> int:
    """Join into `owned` exactly the work that the thread has issued on `channel` so far."""
    time = thread.groups[channel] + 1
    thread.groups[channel], thread.has_state = time, 1
    return clocks.join_range(thread.checker, owned, clocks.ALL, _agent(thread, channel, 0), 0, time)


@hook
def waited_for_groups(
    thread: Thread, site: int, channel: int, bits: int, pending: int, only_reads: int
) -> int:
    """All but the last `pending` groups have completed or, with `only_reads`, finished reading.

    Returns the epoch of the newest such group.
    """
    view = clocks.READS if only_reads else clocks.ALL
    time = (thread.groups[channel] // _GROUP - pending) * _GROUP
    if time > 0:
        agent = _agent(thread, channel, bits)
        thread.clock = clocks.join_range(thread.checker, thread.clock, view, agent, 0, time)
    return time


@hook
def fenced_proxy(thread: Thread, site: int) -> None:
    """A proxy fence: TMA and tensor cores may see every write that happens before the thread."""
    clock = release(thread, thread.clock)
    thread.clock = clocks.join_view(thread.checker, clock, clocks.FENCED, clock, clocks.ALL)


@hook
def registers_in_use(thread: Thread, site: int) -> int:
    """A non-zero token for registers that the hardware is now writing."""
    return access_of(thread.acting, site, Kind.WRITE)


@hook
def read_registers(thread: Thread, site: int, token: int) -> None:
    """The thread reads registers. Their `token` must be 0, meaning that it waited for them."""
    if token:
        access = access_of(thread.agent, site, Kind.READ)
        report(thread.checker, Problem.UNFINISHED_REGISTERS, token, access, 0)


_THIS_PHASE, _LAST_PHASE, _PHASE_BEFORE = range(3)
_CHANNELS = (1 << CHANNEL_BITS) - Channel.TMA_LOAD


@routine
def _use(thread: Thread, site: int, barrier: int) -> MbarrierState:
    """Record a read of the mbarrier, and return its state, or null if the launch has stopped."""
    checker = thread.checker
    read_shared_cell(thread, site, barrier)
    if checker.is_stopped:
        return MbarrierState(0)
    history = shadow.history_of(checker, shadow.existing_cell(checker.shared, barrier))
    if not history.sync_vars:
        history.sync_vars = SyncVar(state.allocate(checker, MbarrierState.SIZE))
        for word in range(MbarrierState.SIZE // WORD):
            Words(history.sync_vars.at)[word] = 0
        history.sync_vars.key = MBARRIER_KEY
    return MbarrierState(history.sync_vars.at)


def _owning_block(thread: Thread, barrier: int) -> Block:
    checker = thread.checker
    if checker.cluster_blocks == 1:
        return thread.block
    return Block(checker.blocks + (barrier - checker.shared.low) // checker.pitch * Block.SIZE)


def _require_phase_over(
    thread: Thread, access: int, barrier: int, phases: MbarrierState, which: int
) -> None:
    """Report an access that does not happen after the end of phase `which`.

    An arrival that could precede the end of the previous phase would be counted for that phase. A
    wait that could precede the end of the phase before its own would return at once.
    """
    event = phases.events[which]
    if event and not happens_before(thread, event >> TAG_BITS, phases.times[which], True):
        report(thread.checker, Problem.UNKNOWN_PHASE, event, access, barrier)


def _record_arrival(thread: Thread, site: int, barrier: int, phases: MbarrierState) -> None:
    access, time = access_of(thread.acting, site, Kind.WRITE), tick(thread)
    _require_phase_over(thread, access, barrier, phases, _LAST_PHASE)
    phases.events[_THIS_PHASE], phases.times[_THIS_PHASE], thread.acting_epoch = access, time, time
    phases.clock = clocks.join_range(
        thread.checker, phases.clock, clocks.ALL, thread.acting, 0, time
    )


@hook
def arrived_at_mbarrier(thread: Thread, site: int, barrier: int) -> None:
    """An mbarrier arrival: all that the thread has done happens before any wait for this phase."""
    checker, phases = thread.checker, _use(thread, site, barrier)
    if not phases:
        return
    if _owning_block(thread, barrier).at != thread.block.at:
        require_block_alive(thread, site, _owning_block(thread, barrier))
    if thread.clock != phases.covered:
        phases.clock = clocks.join(checker, phases.clock, thread.clock)
        phases.covered = clocks.reassign(checker, phases.covered, thread.clock)
    _record_arrival(thread, site, barrier, phases)


@hook
def cp_async_arrived(thread: Thread, site: int, barrier: int) -> None:
    """The `cp.async` copies that the thread has issued happen before any wait for this phase."""
    if phases := _use(thread, site, barrier):
        phases.clock = join_issued(thread, Channel.ASYNC_COPY.value, phases.clock)


@hook
def completed_mbarrier_phase(thread: Thread, site: int, barrier: int) -> None:
    """The last arrival or copy has completed the mbarrier's phase."""
    checker = thread.checker
    if checker.is_stopped:
        return
    history = shadow.history_of(checker, shadow.existing_cell(checker.shared, barrier))
    phases = MbarrierState(history.sync_vars.at)
    for which in (_PHASE_BEFORE, _LAST_PHASE):
        phases.events[which] = phases.events[which - 1]
        phases.times[which] = phases.times[which - 1]
    phases.ended = clocks.reassign(checker, phases.ended, phases.clock)


@hook
def waited_at_mbarrier(thread: Thread, site: int, barrier: int) -> None:
    """The thread has seen the mbarrier's previous phase complete."""
    if phases := _use(thread, site, barrier):
        access = access_of(thread.agent, site, Kind.READ)
        _require_phase_over(thread, access, barrier, phases, _PHASE_BEFORE)
        acquire(thread, phases.ended)


@hook
def begin_async_on_mbarrier(thread: Thread, site: int, barrier: int) -> None:
    """Record the thread's next accesses as a TMA load's, which completes with this phase.

    Completion shows that the thread got this far, but makes none of its writes visible.
    """
    checker, phases = thread.checker, _use(thread, site, barrier)
    if not phases:
        return
    clock = release(thread, 0)
    for view in (clocks.ALL, clocks.READS):
        phases.clock = clocks.join_view(checker, phases.clock, clocks.READS, clock, view)
    clocks.decref(checker, clock)
    thread.acting = thread.agent | _channel(thread, barrier) << RANK_BITS
    _record_arrival(thread, site, barrier, phases)
    require_block_alive(thread, site, _owning_block(thread, barrier))


def _channel(thread: Thread, barrier: int) -> int:
    """The channel for this thread's copies to `barrier`. Copies finish in any order, but the phases
    of one barrier do not, so each barrier gets its own."""
    named, count = thread.barriers, 0
    while named and named.key != barrier:
        named, count = named.next, count + 1
    if not named:
        named = SyncVar(state.allocate(thread.checker, SyncVar.SIZE))
        named.key, named.clock = barrier, Channel.TMA_LOAD + count % _CHANNELS
        named.next, thread.barriers, thread.has_state = thread.barriers, named, 1
    return named.clock
