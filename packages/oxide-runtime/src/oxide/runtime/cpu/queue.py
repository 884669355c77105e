"""The CPU device's streams. The default one runs work in the caller, and others in a thread."""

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
"""The depth of a queue. A caller that submits more waits, as it would on a GPU."""

_POLL_SECONDS = 0.05
"""Waits wake this often, because on some systems Ctrl-C cannot interrupt a wait for a lock."""

_unfinished: set["WorkerQueue"] = set()
"""The queues that have work, or a fault that nobody has collected."""


class _CpuMarker(Marker):
    def __init__(self, queue: "CpuQueue") -> None:
        self._queue = queue
        self._time = 0.0
        self._reached = threading.Event()
        self._is_cancelled = False

    def reach(self) -> None:
        self._time = time.perf_counter()
        with self._queue.lock:
            self._queue.stop.value -= self._is_cancelled
            self._reached.set()

    def cancel(self) -> None:
        """Stop the running launch before this marker, and skip those that have not started."""
        with self._queue.lock:
            if not self._is_cancelled and not self.reached():
                self._is_cancelled = True
                self._queue.stop.value += 1

    def reached(self) -> bool:
        return self._reached.is_set()

    def wait(self) -> None:
        _wait_for_all([self])

    def wait_in(self, waiter: "CpuQueue") -> None:
        """Wait as a task of another queue. Cancelling that queue cancels the awaited work too."""
        while not self._reached.wait(_POLL_SECONDS):
            if waiter.stop.value:
                self.cancel()

    def seconds_until(self, later: "_CpuMarker") -> float:
        return later._time - self._time


def _wait_for_all(markers: list[_CpuMarker]) -> None:
    """Wait for the markers. Ctrl-C cancels the work before them, and no other."""
    try:
        for marker in markers:
            while not marker._reached.wait(_POLL_SECONDS):
                pass
    except KeyboardInterrupt:
        for marker in markers:
            marker.cancel()
        raise


class CpuQueue(Queue):
    """The default stream. It runs each task at once, so a launch raises its own fault."""

    def __init__(self) -> None:
        # Reentrant, because a finalizer may call `keep_alive` at any time.
        self.lock = threading.RLock()
        self.stop = ctypes.c_uint32()
        """The number of cancelled markers in the queue. Launches run only while it is 0."""
        self.stop_address = ctypes.addressof(self.stop)

    def run(self, task: Callable[[], object]) -> None:
        """Call `task` after the earlier ones."""
        task()

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self.run(partial(ctypes.memmove, address, host_address, nbytes))

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        self.run(partial(ctypes.memmove, host_address, address, nbytes))

    def copy(self, address: int, source: int, plan: StridedCopy) -> None:
        unit = np.dtype(f"V{plan.unit}")
        target = array_at(address, layout_of(unit, plan.lengths, plan.strides))
        source_array = array_at(source, layout_of(unit, plan.lengths, plan.source_strides))
        self.run(partial(np.copyto, target, source_array))

    def fill(self, address: int, element: bytes, count: int) -> None:
        if len(set(element)) == 1:
            self.run(partial(ctypes.memset, address, element[0], count * len(element)))
        else:
            value = np.frombuffer(element, f"V{len(element)}")
            self.run(partial(np.copyto, array_at(address, c_layout(value.dtype, (count,))), value))

    def mark(self, spare: Marker | None = None) -> _CpuMarker:
        marker = _CpuMarker(self)
        self.run(marker.reach)
        return marker

    def wait_for(self, earlier: Any) -> None:
        if isinstance(earlier, _CpuMarker):
            self._wait_for_marker(earlier)
        elif earlier in _unfinished:
            self._wait_for_marker(earlier.mark())

    def _wait_for_marker(self, marker: _CpuMarker) -> None:
        marker.wait()

    def keep_alive(self, objects: object) -> None:
        """No work is ever pending."""

    def drain(self) -> None:
        """No work is ever pending."""

    def raise_fault(self) -> None:
        """The launch itself has raised it."""


class WorkerQueue(CpuQueue):
    """A stream with a worker thread while it has tasks. As on a GPU, it keeps its first fault."""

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
            except RuntimeError:  # No thread can start, as when the interpreter is exiting.
                self._work()
        elif len(self._tasks) > _MAX_PENDING:
            self.drain()

    def _wait_for_marker(self, marker: _CpuMarker) -> None:
        self.run(partial(marker.wait_in, self))

    def is_known_idle(self) -> bool:
        return not self._is_busy

    def keep_alive(self, objects: object) -> None:
        with self.lock:
            if self._is_busy:
                self._tasks.append(lambda: objects)

    def drain(self) -> None:
        _wait_for_all(self._end())

    def _end(self) -> list[_CpuMarker]:
        """Return a marker after the pending work, or none if the queue is idle."""
        with self.lock:
            if not self._is_busy:
                return []
            marker = _CpuMarker(self)
            self._tasks.append(marker.reach)
        return [marker]

    def has_fault(self) -> bool:
        return self._fault is not None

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
    _wait_for_all([marker for queue in queues for marker in queue._end()])
    return queues


@atexit.register
def _finish() -> None:
    """Wait for the streams, or stop them if Ctrl-C is what ends the program. Report faults."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        for marker in [marker for queue in list(_unfinished) for marker in queue._end()]:
            marker.cancel()
    wait_for_workers()
    for queue in list(_unfinished):
        if queue._fault is not None:
            report_at_exit(queue._fault)


def _forget_workers() -> None:
    """Reset the queues in a forked child, which has no workers. The parent keeps the faults."""
    while _unfinished:
        WorkerQueue.__init__(_unfinished.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=wait_for_workers, after_in_child=_forget_workers)
