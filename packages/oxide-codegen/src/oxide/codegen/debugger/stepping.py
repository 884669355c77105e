"""Makes a launch look to pdb, and to the debuggers that are built on `bdb`, like one program.

Python traces each OS thread by itself, so the trace function follows whichever is running. Steps
skip Oxide's own code, and stay in one of the kernel's threads until that ends. Tools that know of
OS threads, such as coverage.py and debugpy, need none of this.
"""

import bdb
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from oxide.codegen.cache import is_own_file
from oxide.codegen.debugger.names import swapped_attribute
from oxide.codegen.debugger.survey import Survey, stack_of
from oxide.codegen.debugger.threads import Thread
from oxide.codegen.frontend.intrinsics import INTERPRETER


def _debugger_of(method: object) -> bdb.Bdb | None:
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, bdb.Bdb) else None


def _monitoring_debugger() -> bdb.Bdb | None:
    """From Python 3.14, pdb has no trace function. It is found through a callback of its own."""
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is None or monitoring.get_tool(monitoring.DEBUGGER_ID) != "bdbtracer":
        return None
    event = monitoring.DEBUGGER_ID, monitoring.events.PY_START
    monitoring.register_callback(*event, callback := monitoring.register_callback(*event, None))
    tracer = callback.__wrapped__.__self__
    is_ours = tracer._tracing_thread is threading.current_thread()
    return _debugger_of(tracer._tracefunc) if is_ours else None


class Stepping:
    """The tracing of one launch. `running` gives the kernel's thread that is running, if any."""

    def __init__(self, survey: Survey, running: Callable[[], Thread | None]) -> None:
        self._survey, self._running = survey, running
        self._trace: Any = sys.gettrace()
        self._traces_new_threads = threading.gettrace() is not None
        self._debugger = _debugger_of(self._trace) or _monitoring_debugger()
        frames = stack_of(sys._getframe())
        self._caller = next(frame for frame in frames if not is_own_file(frame.f_code.co_filename))
        self._stepped: Thread | None = None
        """The thread in which the last command was given."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # `breakpoint()` makes a debugger of its own, which can be reached only through the class.
        stop_here, set_stopinfo = bdb.Bdb.stop_here, vars(bdb.Bdb)["_set_stopinfo"]
        get_stack = bdb.Bdb.get_stack

        def stops_in_kernel(debugger: bdb.Bdb, frame: FrameType) -> bool:
            return (INTERPRETER.get() is None or self._may_stop(frame)) and stop_here(
                debugger, frame
            )

        def note_command(debugger: bdb.Bdb, *args: Any, **kwargs: Any) -> None:
            if INTERPRETER.get() is not None:
                self._debugger, self._stepped = debugger, self._running()
            set_stopinfo(debugger, *args, **kwargs)

        def from_caller(debugger: bdb.Bdb, frame: Any, traceback: Any) -> tuple[list[Any], int]:
            """For `where` and `up`: the kernel's frames, straight under the code that launched."""
            stack, at = get_stack(debugger, frame, traceback)
            root = getattr(self._running(), "root", None)
            first = next((n for n, (each, _) in enumerate(stack) if each.f_back is root), None)
            if root is None or first is None:
                return stack, at
            outer = get_stack(debugger, self._caller, None)[0]
            return [*outer, *stack[first:]], len(outer) + at - first

        with (
            swapped_attribute(bdb.Bdb, "get_stack", from_caller),
            swapped_attribute(bdb.Bdb, "stop_here", stops_in_kernel),
            swapped_attribute(bdb.Bdb, "_set_stopinfo", note_command),
            self._plain_interrupts(),
        ):
            try:
                yield
            finally:
                self._step_out()

    def hand_over(self) -> None:
        """Call this before another OS thread runs."""
        self._trace = sys.gettrace()
        if tracer := self._monitoring_tracer():
            tracer._tracing_thread = None

    def take_over(self, is_caller: bool) -> None:
        """Call this in that thread."""
        trace, own = self._trace, sys.gettrace()
        is_debugged = _debugger_of(trace) is not None
        if trace != own and (
            is_debugged or _debugger_of(own) or not (is_caller or self._traces_new_threads)
        ):
            sys.settrace(trace)
        if tracer := self._monitoring_tracer():
            tracer._tracing_thread, trace = threading.current_thread(), tracer._tracefunc
        if is_debugged or tracer:
            for frame in stack_of(sys._getframe()):
                if is_caller or self._survey.is_users(frame):
                    frame.f_trace = trace
        if tracer:
            # A line at which another thread did not stop has been turned off for all.
            tracer.update_local_events()
            tracer.restart_events()

    def detach(self) -> None:
        """Call this in an OS thread that will run no more of the kernel."""
        if _debugger_of(sys.gettrace()):
            sys.settrace(None)

    def _monitoring_tracer(self) -> Any:
        """What follows one OS thread for a debugger that is tracing by `sys.monitoring`."""
        tracer = getattr(self._debugger, "monitoring_tracer", None)
        return tracer if tracer and tracer._enabled else None

    def _may_stop(self, frame: FrameType) -> bool:
        stepped, running = self._stepped, self._running()
        is_elsewhere = stepped not in (None, running) and stepped and stepped.is_released
        return self._survey.is_users(frame) and running is not None and not is_elsewhere

    def _step_out(self) -> None:
        """A step beyond the last thread stops in the code that made the launch."""
        if (debugger := self._debugger) and debugger.stopframe is None:
            debugger.set_next(self._caller)

    @contextlib.contextmanager
    def _plain_interrupts(self) -> Iterator[None]:
        """After `continue`, pdb's handler of Ctrl-C stops the main thread, which may be asleep."""
        handler = signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        if not (self._survey.may_wait and is_main and _debugger_of(handler)):
            yield
            return
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
