"""When a relaxed write that follows a fence is itself ordered, as a releasing one would be.

The fence's clock stops short of the write. But in PTX's model a write also comes before all that
follows an atomic which reads it, and that is what lets the last block reset a counter.
"""

from oxide.codegen.checker.native.routines import routine
from oxide.codegen.checker.tracking import clocks, histories
from oxide.codegen.checker.tracking.ordering import is_ordered
from oxide.codegen.checker.tracking.reports import KIND_MASK
from oxide.codegen.checker.tracking.state import MBARRIER_KEY, Accesses, History, Thread
from oxide.runtime.abi.checking import TAG_BITS, Kind


@routine
def unobserved(thread: Thread, history: History, writes: Accesses) -> int:
    """One of an entry's atomic writes that is neither ordered before the thread nor observed."""
    first, is_read = writes.warp >> TAG_BITS, _is_read_since(thread, history, writes)
    for agent in histories.agents(writes):
        if not is_ordered(thread, agent, writes.time, False) and not (
            is_read and _is_acquired(thread, history, agent)
        ):
            return writes.warp + (agent - first << TAG_BITS)
    return 0


def _is_read_since(thread: Thread, history: History, writes: Accesses) -> bool:
    """Whether an atomic that is no older than the writes is ordered before the thread."""
    entry = Accesses(history.at)
    while entry.at != writes.next.at:
        if entry.warp & KIND_MASK >= Kind.ATOMIC_READ:
            for agent in histories.agents(entry):
                if is_ordered(thread, agent, entry.time, False):
                    return True
        entry = entry.next
    return False


def _is_acquired(thread: Thread, history: History, agent: int) -> bool:
    """Whether the agent has released something at this place, and the thread has seen it."""
    checker, signal = thread.checker, history.signals
    while signal:
        time = clocks.time_of(checker, signal.clock, clocks.ALL, agent)
        if signal.key != MBARRIER_KEY and time and is_ordered(thread, agent, time, False):
            return True
        signal = signal.next
    return False
