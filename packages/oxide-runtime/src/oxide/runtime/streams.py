"""Streams, events, and the stream that is current in a thread or asyncio task."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Final, NamedTuple, Self

from oxide.runtime import discovery
from oxide.runtime.backend import Marker, Queue
from oxide.runtime.cuda.survey import OPEN_BACKENDS
from oxide.runtime.hardware import Device


class Scope(NamedTuple):
    """One `with stream:` block, and the block around it."""

    stream: Stream
    outer: Scope | None


SCOPE: ContextVar[Scope | None] = ContextVar("oxide_stream", default=None)


def current_device() -> Device:
    """Return the enclosing stream's device, else the default device."""
    scope = SCOPE.get()
    return scope.stream.device if scope else discovery.default_device()


def device_or_current(device: Device | str | None) -> Device:
    """Resolve the `device=` argument of a public function."""
    return current_device() if device is None else discovery.device(device)


def enclosing_queue(device: Device) -> Queue | None:
    """Return the queue of the innermost enclosing stream on `device`."""
    scope = SCOPE.get()
    while scope is not None:
        if scope.stream.device is device:
            return scope.stream._queue
        scope = scope.outer
    return None


def current_queue(device: Device) -> Queue:
    """Return the queue of the enclosing stream on `device`, else its default queue."""
    return enclosing_queue(device) or device._backend.default_queue


class Stream:
    """A sequence of work on one device that may run alongside other streams' work.

    `with stream:` makes it current in this thread or asyncio task. Leaving the block does not
    wait. On the CPU device all work is done before the call that submits it returns.

    Raises:
        DeviceError: There is no such device.
    """

    def __init__(self, device: Device | str | None = None) -> None:
        self.device: Final = device_or_current(device)
        self._queue = self.device._backend.acquire_queue()

    def synchronize(self) -> None:
        """Wait for the work submitted so far, and raise the exception of a kernel that failed."""
        self._queue.synchronize()

    def wait(self, earlier: Event | Stream) -> None:
        """Make later work on this stream wait for an event, or another stream's work so far.

        Raises:
            RuntimeError: The event has not been recorded.
        """
        point = earlier if isinstance(earlier, Event) else Event().record(earlier)
        recording = point._recorded()
        if recording.device.is_gpu == self.device.is_gpu:
            self._queue.follow(recording.marker)
        else:
            recording.marker.wait()

    def __enter__(self) -> Self:
        SCOPE.set(Scope(self, SCOPE.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        scope = SCOPE.get()
        SCOPE.set(scope.outer if scope else None)

    def __del__(self) -> None:
        if hasattr(self, "_queue"):
            self.device._backend.release_queue(self._queue)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Stream cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<Stream on {self.device}>"


class _Recording(NamedTuple):
    device: Device
    queue: Queue
    marker: Marker


class Event:
    """A point in a stream's work, to wait for or to time."""

    def __init__(self) -> None:
        self._recording: _Recording | None = None

    def record(self, stream: Stream | None = None) -> Self:
        """Move the event to after the work so far on `stream`, or on the current stream."""
        device = stream.device if stream else current_device()
        queue = stream._queue if stream else current_queue(device)
        self._recording = _Recording(device, queue, queue.mark())
        return self

    @property
    def done(self) -> bool:
        """Whether the work before the event has finished; true if it was never recorded."""
        return self._recording is None or self._recording.marker.reached()

    def synchronize(self) -> None:
        """Wait for the work before the event, and raise the exception of a kernel that failed.

        Raises:
            RuntimeError: The event has not been recorded.
        """
        recording = self._recorded()
        recording.marker.wait()
        recording.queue.raise_fault()

    def elapsed_time(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`.

        Raises:
            RuntimeError: An event has not been recorded.
            ValueError: The events are on different devices.
        """
        first, last = self._recorded(), end._recorded()
        if not first.device._shares_memory_with(last.device):
            raise ValueError(f"cannot time from an event on {first.device} to one on {last.device}")
        self.synchronize()
        end.synchronize()
        return first.marker.seconds_until(last.marker) * 1e3

    def _recorded(self) -> _Recording:
        if self._recording is None:
            raise RuntimeError("the event has not been recorded; call event.record() first")
        return self._recording


def synchronize(device: Device | str | None = None) -> None:
    """Wait for all work on `device`, or on every device in use, whichever stream it is on.

    Raises the exception of a kernel that failed. If kernels failed on several streams, each call
    raises one of their exceptions.
    """
    if device is not None:
        discovery.device(device)._backend.synchronize()
        return
    for backend in list(OPEN_BACKENDS.values()):
        backend.synchronize()
