"""Barriers in shared memory, whose phases hand the clocks of arrivals and copies to waiters.

Each hook takes the barrier's address, after the model has touched that as a read.
"""

from oxide.codegen.checker.native.routines import hook, routine
from oxide.codegen.checker.tracking import arena, clocks, histories, shadow
from oxide.codegen.checker.tracking.lifetimes import need_block
from oxide.codegen.checker.tracking.ordering import acquire, released, tick
from oxide.codegen.checker.tracking.state import Block, Signal, Thread
from oxide.runtime.abi.checking import BLOCK_BITS, CHANNEL_BITS, RANK_BITS, Channel

_THIS_PHASE, _LAST_PHASE = (1 << BLOCK_BITS) + 1, (1 << BLOCK_BITS) + 2
_CHANNELS = (1 << CHANNEL_BITS) - Channel.TMA_LOAD


@routine
def _signal(thread: Thread, barrier: int, key: int) -> Signal:
    checker = thread.checker
    cell = shadow.cell_of(checker, checker.shared, barrier)
    return histories.signal_for(checker, histories.history_of(checker, cell), key)


def _home(thread: Thread, barrier: int) -> Block:
    checker = thread.checker
    return Block(checker.blocks + (barrier - checker.shared.low) // checker.pitch * Block.SIZE)


@hook
def arrived_at(thread: Thread, site: int, barrier: int) -> None:
    """Those who wait for this phase come after all that the thread has done."""
    if thread.checker.is_stopped:
        return
    if _home(thread, barrier).at != thread.block.at:
        need_block(thread, site, _home(thread, barrier))
    signal = _signal(thread, barrier, _THIS_PHASE)
    signal.clock = released(thread, signal.clock)


@hook
def ended_phase(thread: Thread, site: int, barrier: int) -> None:
    """The phase has all its arrivals and bytes."""
    if not thread.checker.is_stopped:
        clock = _signal(thread, barrier, _THIS_PHASE).clock
        last = _signal(thread, barrier, _LAST_PHASE)
        last.clock = clocks.replaced(thread.checker, last.clock, clock)


@hook
def waited_at(thread: Thread, site: int, barrier: int) -> None:
    """The thread has seen the end of the last phase."""
    if not thread.checker.is_stopped:
        acquire(thread, _signal(thread, barrier, _LAST_PHASE).clock)


@hook
def act_until_phase(thread: Thread, site: int, barrier: int) -> None:
    """The thread's next accesses are a copy's, which is over when this phase is."""
    checker = thread.checker
    if checker.is_stopped:
        return
    thread.acting = thread.agent | _channel(thread, barrier) << RANK_BITS
    time = thread.acting_time = tick(checker)
    signal = _signal(thread, barrier, _THIS_PHASE)
    signal.clock = clocks.raised(checker, signal.clock, clocks.ALL, thread.acting, 0, time)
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
