"""Runs resident threads in rounds, and reports those that would wait for ever.

That is so if no thread can run, or if threads that spin bring the launch back to an earlier state.
"""

import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType, TracebackType
from typing import Any

import numpy as np

from oxide.codegen.debugger.arrays import NDArray
from oxide.codegen.debugger.survey import Survey, line_of, stack_of
from oxide.codegen.debugger.threads import Thread
from oxide.runtime.abi import FaultSite
from oxide.runtime.errors import DeadlockError
from oxide.runtime.faults import deadlock_error

_FIRST_SNAPSHOT = 16
"""The round of the first. The rounds between two double, so that a cycle of any length is found."""
_REPEATS = 4
"""A `for` loop's iterator is hidden, so equal items could make one repeat a coincidence."""
_SMALL_BYTES = 1024
_DEEPEST = 4


class Rounds:
    """Chooses the thread that runs next. `written` has the arguments that threads may change."""

    def __init__(self, name: str, survey: Survey, written: Sequence[NDArray]) -> None:
        self._name, self._survey, self._written = name, survey, written
        self._snapshot: tuple[list[Hashable], list[bytes]] | None = None

    def turns(self, threads: list[Thread]) -> Iterator[Thread]:
        """Raises `DeadlockError`."""
        self._snapshot, due, repeats = None, _FIRST_SNAPSHOT, 0
        for number in itertools.count(1):
            has_run = False
            for thread in threads:
                if thread.is_released is not None and thread.is_released():
                    has_run = True
                    yield thread
            if not (threads := [thread for thread in threads if thread.is_released]):
                return
            if has_run and self._survey.spin_lines and number == due:
                self._snapshot = [*map(self._state, threads)], self._memory(threads)
                due, repeats = 2 * due, 0
            elif has_run:
                repeats += self._has_repeated(threads)
            if not has_run or repeats == _REPEATS:
                raise self._error(threads)

    def read_clock(self) -> int:
        """A loop that watches the time may end though nothing else changes."""
        self._snapshot = None
        return time.monotonic_ns()

    def _has_repeated(self, threads: list[Thread]) -> bool:
        if self._snapshot is None or len(states := self._snapshot[0]) != len(threads):
            return False
        lines = (line_of(self._survey.users_frame(thread.frame)) for thread in threads)
        return (
            not self._survey.spin_lines.isdisjoint(lines)
            and all(self._state(one) == state for one, state in zip(threads, states, strict=True))
            and self._memory(threads) == self._snapshot[1]
        )

    def _memory(self, threads: list[Thread]) -> list[bytes]:
        shared = (block.memory for block in threads[0].block.residents)
        return [array.tobytes() for array in (*self._written, *shared)]

    def _state(self, thread: Thread) -> Hashable:
        return tuple(map(self._frame_state, filter(self._survey.is_users, stack_of(thread.frame))))

    def _frame_state(self, frame: FrameType) -> Hashable:
        dead = self._survey.dead_variables.get(line_of(frame), ())
        values = [value for name, value in frame.f_locals.items() if name not in dead]
        return frame.f_lasti, _value_state(values, _DEEPEST)

    def _error(self, threads: list[Thread]) -> DeadlockError:
        """With the traceback of the first thread, for a post-mortem."""
        frames = [self._survey.users_frame(thread.frame) for thread in threads]
        sites = [FaultSite(*line_of(frame), frame.f_code.co_name) for frame in frames]
        counts = Counter(sites)
        error = deadlock_error(self._name, [*counts], counts.values())
        for site in counts:
            error.add_note(f"the first at line {site.line} is {threads[sites.index(site)]}")
        traceback = None
        for frame in filter(self._survey.is_users, stack_of(frames[0])):
            traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno)
        return error.with_traceback(traceback)


def _value_state(value: Any, depth: int) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= _SMALL_BYTES or value.flags.owndata else None
    if isinstance(value, int | float | complex | str | np.generic):
        return repr(value)
    if not depth or callable(value):
        return None
    if isinstance(value, tuple | list):
        return tuple(_value_state(item, depth - 1) for item in value)
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", slots)
    return _value_state([*fields.values()], depth)
