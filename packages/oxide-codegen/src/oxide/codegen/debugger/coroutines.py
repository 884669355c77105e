"""Runs threads that wait. Each needs a Python stack of its own, and so has an OS thread.

Only one runs at a time: it wakes the next, and then sleeps. The caller's own thread runs none of
them, so that it is free to take Ctrl-C.
"""

import contextvars
import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import partial

from oxide.codegen.debugger.stepping import Stepping
from oxide.codegen.debugger.threads import Thread
from oxide.runtime.errors import LaunchError

_POLL_SECONDS = 0.05
"""The caller wakes this often, because on some systems Ctrl-C cannot interrupt a wait."""


class Cancelled(BaseException):
    """Unwinds a thread that was waiting when the launch ended."""


class Carrier(threading.Thread):
    """An OS thread. It runs one of the kernel's threads from its start to its end, then another."""

    task: Thread

    def __init__(self, serve: Callable[["Carrier"], None], context: contextvars.Context) -> None:
        super().__init__(target=context.copy().run, args=(serve, self), daemon=True)
        self.gate = threading.Lock()
        self.gate.acquire()


class Coroutines:
    """Calls `run` for each thread at the first of its `turns`, and resumes it at each later one."""

    def __init__(
        self, turns: Iterator[Thread], run: Callable[[Thread], None], stepping: Stepping
    ) -> None:
        self._turns, self._run, self._stepping = turns, run, stepping
        self._context = contextvars.copy_context()
        self._carriers: list[Carrier] = []
        self._idle: list[Carrier] = []
        self._running: Carrier | None = None
        self._failure: BaseException | None = None
        self._has_ended = False
        self._done = threading.Event()

    def run(self) -> None:
        """Wait for all threads, and raise the first exception. No OS thread is left afterwards."""
        try:
            self._wake(next(self._turns))
            self._wait_until(self._done.wait)
        finally:
            self._has_ended = True
            if self._running is not None and not self._done.is_set():  # A signal's handler raised.
                _raise_in(self._running, Cancelled)
            for carrier in self._carriers:
                self._running = carrier
                if carrier.gate.locked():
                    carrier.gate.release()
                self._wait_until(partial(_has_joined, carrier))
        self._stepping.take_over(is_caller=True)
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    def switch(self, thread: Thread) -> None:
        """Let others run, until it is the calling thread's turn again."""
        if self._has_ended:
            raise Cancelled
        try:
            following = next(self._turns)
            if following is not thread:
                self._wake(following)
        except Exception as error:  # It is the launch's, and not this thread's.
            self._end(error)
        else:
            if following is thread:
                return
        self._sleep(thread.carrier)

    def _serve(self, carrier: Carrier) -> None:
        try:
            self._sleep(carrier)
            while True:
                self._run(carrier.task)
                if self._has_ended or (following := next(self._turns, None)) is None:
                    break
                self._idle.append(carrier)
                self._wake(following)
                self._sleep(carrier)
        except Cancelled:
            pass
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)
        finally:
            self._stepping.detach()

    def _end(self, error: BaseException | None) -> None:
        if not self._done.is_set():
            self._failure = error
            self._stepping.hand_over()
            self._done.set()

    def _wake(self, thread: Thread) -> None:
        if thread.carrier is None:
            carrier = thread.carrier = self._idle.pop() if self._idle else self._start()
            carrier.task, carrier.name = thread, str(thread)
        self._stepping.hand_over()
        self._running = thread.carrier
        thread.carrier.gate.release()

    def _sleep(self, carrier: Carrier) -> None:
        carrier.gate.acquire()
        if self._has_ended:
            self._stepping.detach()
            raise Cancelled
        self._stepping.take_over(is_caller=False)

    def _start(self) -> Carrier:
        carrier = Carrier(self._serve, self._context)
        self._carriers.append(carrier)
        try:
            carrier.start()
        except RuntimeError as error:
            raise LaunchError(
                f"the debugger needs an OS thread for each thread that waits, and got only"
                f" {len(self._carriers) - 1}: {error}; launch fewer"
            ) from None
        return carrier

    def _wait_until(self, wait: Callable[[float], bool]) -> None:
        """Ctrl-C goes to the thread that is running, where a debugger's prompt may handle it."""
        while True:
            try:
                while not wait(_POLL_SECONDS):
                    pass
                return
            except KeyboardInterrupt:
                if self._running is None or not _raise_in(self._running, KeyboardInterrupt):
                    self._failure = self._failure or KeyboardInterrupt()


def _has_joined(carrier: Carrier, seconds: float) -> bool:
    if carrier.is_alive():
        carrier.join(seconds)
    return not carrier.is_alive()


def _raise_in(carrier: Carrier, cls: type[BaseException]) -> bool:
    """Interrupt an OS thread, and say whether it was still alive."""
    ident, error = ctypes.c_ulong(carrier.ident or 0), ctypes.py_object(cls)
    return bool(ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error))
