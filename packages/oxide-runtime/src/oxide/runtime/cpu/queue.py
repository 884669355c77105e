"""The CPU device's queues. The default one works in the caller, and a stream in a thread."""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide.runtime.backend import Marker, Queue
from oxide.runtime.commands import StridedCopy
from oxide.runtime.faults import report_at_exit
from oxide.runtime.layout import array_at, c_layout, layout_of

_MAX_PENDING = 1024
"""A caller that gets this far ahead waits, as it would for a GPU."""

_LOOK_SECONDS = 0.05
"""The longest that a wait blocks. Not every system lets Ctrl-C end a wait for a lock."""

_unfinished: set["WorkerQueue"] = set()
"""The queues that have work, or a fault that nobody has collected."""


class _Point(Marker):
    def __init__(self, queue: "CpuQueue") -> None:
        self._queue = queue
        self._time = 0.0
        self._reached = threading.Event()
        self._is_hurried = False

    def reach(self) -> None:
        self._time = time.perf_counter()
        with self._queue.lock:
            self._queue.stop.value -= self._is_hurried
            self._reached.set()

    def hurry(self) -> None:
        """Stop the launches that come before this point, and skip those yet to start."""
        with self._queue.lock:
            if not self._is_hurried and not self.reached():
                self._is_hurried = True
                self._queue.stop.value += 1

    def reached(self) -> bool:
        return self._reached.is_set()

    def wait(self) -> None:
        _wait_for([self])

    def wait_in(self, follower: "CpuQueue") -> None:
        """As a task of another queue. Stopping that also stops the work that it waits for."""
        while not self._reached.wait(_LOOK_SECONDS):
            if follower.stop.value:
                self.hurry()

    def seconds_until(self, later: "_Point") -> float:
        return later._time - self._time


def _wait_for(points: list[_Point]) -> None:
    """Ctrl-C stops the work that is waited for, and no other."""
    try:
        for point in points:
            while not point._reached.wait(_LOOK_SECONDS):
                pass
    except KeyboardInterrupt:
        for point in points:
            point.hurry()
        raise


class CpuQueue(Queue):
    """Does each task as it is submitted, so a launch raises its own fault."""

    def __init__(self) -> None:
        # Reentrant, because a finalizer may call `hold` at any time.
        self.lock = threading.RLock()
        self.stop = ctypes.c_uint32()
        """The number of points ahead that have been hurried. No launch runs unless it is 0."""
        self.stop_address = ctypes.addressof(self.stop)

    def run(self, task: Callable[[], object]) -> None:
        """Call `task` after the earlier ones."""
        task()

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self.run(partial(ctypes.memmove, address, host_address, nbytes))

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        self.run(partial(ctypes.memmove, host_address, address, nbytes))

    def copy(self, address: int, source: int, walk: StridedCopy) -> None:
        unit = np.dtype(f"V{walk.unit}")
        target = array_at(address, layout_of(unit, walk.lengths, walk.steps))
        start = array_at(source, layout_of(unit, walk.lengths, walk.source_steps))
        self.run(partial(np.copyto, target, start))

    def fill(self, address: int, element: bytes, count: int) -> None:
        if len(set(element)) == 1:
            self.run(partial(ctypes.memset, address, element[0], count * len(element)))
        else:
            value = np.frombuffer(element, f"V{len(element)}")
            self.run(partial(np.copyto, array_at(address, c_layout(value.dtype, (count,))), value))

    def mark(self) -> _Point:
        point = _Point(self)
        self.run(point.reach)
        return point

    def wait_for(self, earlier: Any) -> None:
        if isinstance(earlier, _Point):
            self._follow(earlier)
        elif earlier in _unfinished:
            self._follow(earlier.mark())

    def _follow(self, point: _Point) -> None:
        point.wait()

    def keep_alive(self, objects: object) -> None:
        """No work is ever pending."""

    def drain(self) -> None:
        """No work is ever pending."""

    def raise_fault(self) -> None:
        """The launch itself has raised it."""


class WorkerQueue(CpuQueue):
    """Has a thread for as long as it has tasks. Like a GPU's stream, it keeps its first fault."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: deque[Callable[[], object]] = deque()
        self._is_busy = False
        self._fault: BaseException | None = None

    def run(self, task: Callable[[], object]) -> None:
        with self.lock:
            self._tasks.append(task)
            was_busy, self._is_busy = self._is_busy, True
            _unfinished.add(self)
        if not was_busy:
            try:
                threading.Thread(target=self._work, name="oxide stream", daemon=True).start()
            except RuntimeError:  # No thread can be had, as when the interpreter is exiting.
                self._work()
        elif len(self._tasks) > _MAX_PENDING:
            self.drain()

    def _follow(self, point: _Point) -> None:
        self.run(partial(point.wait_in, self))

    def is_known_idle(self) -> bool:
        return not self._is_busy

    def keep_alive(self, objects: object) -> None:
        with self.lock:
            if self._is_busy:
                self._tasks.append(lambda: objects)

    def drain(self) -> None:
        _wait_for(self._end())

    def _end(self) -> list[_Point]:
        """The point after the pending work, if there is any."""
        with self.lock:
            if not self._is_busy:
                return []
            point = _Point(self)
            self._tasks.append(point.reach)
        return [point]

    def raise_fault(self) -> None:
        with self.lock:
            fault, self._fault = self._fault, None
            if not self._is_busy:
                _unfinished.discard(self)
        if fault is not None:
            raise fault

    def _work(self) -> None:
        while True:
            with self.lock:
                if not self._tasks:
                    self._is_busy = False
                    if self._fault is None:
                        _unfinished.discard(self)
                    return
            try:
                self._tasks.popleft()()
            except BaseException as fault:
                with self.lock:
                    if self._fault is None:
                        self._fault = fault.with_traceback(None)


def wait_for_workers() -> list[WorkerQueue]:
    """Wait for the work submitted so far, and return the queues that may have a fault."""
    queues = list(_unfinished)
    _wait_for([point for queue in queues for point in queue._end()])
    return queues


@atexit.register
def _finish() -> None:
    """Wait for the streams, or stop them if Ctrl-C is what ends the program. Report faults."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        for point in [point for queue in list(_unfinished) for point in queue._end()]:
            point.hurry()
    wait_for_workers()
    for queue in list(_unfinished):
        if queue._fault is not None:
            report_at_exit(queue._fault)


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, and leaves it the faults."""
    while _unfinished:
        WorkerQueue.__init__(_unfinished.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=wait_for_workers, after_in_child=_forget_workers)
