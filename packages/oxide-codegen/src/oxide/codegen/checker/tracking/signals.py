"""The clocks that atomics and arrivals leave at a place in memory."""

from oxide.codegen.checker.native.routines import routine
from oxide.codegen.checker.tracking import arena, clocks
from oxide.codegen.checker.tracking.state import MBARRIER_KEY, Checker, History, Phases, Signal


def drop_signals(checker: Checker, signal: Signal) -> None:
    while signal:
        following = signal.next
        clocks.drop(checker, signal.clock)
        if signal.key == MBARRIER_KEY:
            clocks.drop(checker, Phases(signal.at).ended)
            clocks.drop(checker, Phases(signal.at).covered)
        arena.give_back(
            checker, signal.at, Phases.SIZE if signal.key == MBARRIER_KEY else Signal.SIZE
        )
        signal = following


@routine
def signal_for(checker: Checker, history: History, key: int) -> Signal:
    """The signal with this key, which starts empty. A key below the wave's blocks is spent."""
    signal, spent = history.signals, Signal(0)
    while signal:
        if signal.key == key:
            return signal
        if abs(signal.key) < checker.first_block:
            spent = signal
        signal = signal.next
    if spent:
        clocks.drop(checker, spent.clock)
    else:
        spent = Signal(arena.take(checker, Signal.SIZE))
        spent.next, history.signals = history.signals, spent
    spent.key, spent.clock = key, 0
    return spent
