"""Streams and events."""

from __future__ import annotations

import itertools
import time
from collections.abc import Generator
from typing import Any, Final, NamedTuple, Self

from oxide.runtime import discovery, scope
from oxide.runtime.backend import Device, Marker, Queue
from oxide.runtime.discovery import OPEN_BACKENDS
from oxide.runtime.scope import current_device, current_queue, device_or_current, refuse_in_capture

# The resolution of an event loop's timer. For this long, a wait just yields to the other tasks.
_POLL_SECONDS = 0.001

_stream_numbers = itertools.count(1)


class Stream:
    """A sequence of work on one device that may run alongside other streams' work.

    `with stream:` makes it current in this thread or asyncio task. Leaving the block does not wait.
    `await stream` is `synchronize` for an asyncio task. Raises `DeviceError` for an unknown device.
    """

    def __init__(self, device: Device | str | None = None) -> None:
        self.device: Final = device_or_current(device)
        self._number = next(_stream_numbers)
        self._queue = self.device._backend.acquire_queue()

    @property
    def multiprocessors(self) -> int:
        """How many multiprocessors its work can use. `rt.multiprocessors` takes any stream."""
        return self._queue.multiprocessors(self.device)

    def synchronize(self) -> None:
        """Wait for the work submitted so far, and raise the exception of a kernel that failed."""
        refuse_in_capture("wait for a stream")
        self._queue.synchronize()

    def __await__(self) -> Generator[Any, None, None]:
        return Event().record(self).__await__()

    def wait(self, earlier: Event | Stream) -> None:
        """Make later work on this stream wait for an event, or another stream's work so far.

        Raises `TypeError` for anything else, and `RuntimeError` for an event not yet recorded.
        """
        if not isinstance(earlier, Event | Stream):
            raise TypeError(f"expected an rt.Event or an rt.Stream, got {earlier!r}")
        if scope.capturing():
            if isinstance(earlier, Event):
                refuse_in_capture("wait for an event")
            return  # A graph keeps all its work in order.
        point = earlier if isinstance(earlier, Event) else Event().record(earlier)
        recording = point._recorded()
        if recording.device.is_gpu == self.device.is_gpu:
            self._queue.wait_for(recording.marker)
        else:
            recording.marker.wait()

    def __enter__(self) -> Self:
        scope.enter(self, self.device, self._queue)
        return self

    def __exit__(self, *exception: object) -> None:
        scope.leave(self)

    def __del__(self) -> None:
        if hasattr(self, "_queue"):
            self.device._backend.release_queue(self._queue)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Stream cannot be copied or pickled")

    def __repr__(self) -> str:
        if not hasattr(self, "_number"):  # A traceback may show one whose device was refused.
            return "<Stream on no device>"
        return f"<Stream {self._number} on {self.device}>"


class _Recording(NamedTuple):
    device: Device
    queue: Queue
    marker: Marker


class Event:
    """A point in a stream's work, to wait for or to time.

    `await event` is `synchronize` for an asyncio task. Cancelling that cancels no work, and leaves
    a kernel's exception to the next wait.
    """

    def __init__(self) -> None:
        self._recording: _Recording | None = None

    def record(self, stream: Stream | None = None) -> Self:
        """Move the event to after the work so far on `stream`, or on the current stream.

        Raises `TypeError` if `stream` is not an `rt.Stream`.
        """
        if not isinstance(stream, Stream | None):
            raise TypeError(f"expected an rt.Stream, got {stream!r}")
        refuse_in_capture("record an event")
        device = stream.device if stream else current_device()
        return self._record(device, stream._queue if stream else current_queue(device))

    def _record(self, device: Device, queue: Queue) -> Self:
        self._recording = _Recording(device, queue, queue.mark())
        return self

    @property
    def done(self) -> bool:
        """Whether the work before the event has finished; true if it was never recorded."""
        return self._recording is None or self._recording.marker.reached()

    def synchronize(self) -> None:
        """Wait for the work before the event, and raise the exception of a kernel that failed.

        Raises `RuntimeError` if the event has not been recorded.
        """
        refuse_in_capture("wait for an event")
        recording = self._recorded()
        recording.marker.wait()
        recording.queue.raise_fault()

    def __await__(self) -> Generator[Any, None, None]:
        refuse_in_capture("wait for an event")
        return _poll(self._recorded()).__await__()

    def elapsed_time(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`.

        Raises:
            TypeError: `end` is not an `rt.Event`.
            RuntimeError: An event has not been recorded.
            ValueError: The events are on different devices.
        """
        if not isinstance(end, Event):
            raise TypeError(f"expected an rt.Event, got {end!r}")
        first, last = self._recorded(), end._recorded()
        if not first.device._shares_memory_with(last.device):
            raise ValueError(f"cannot time from an event on {first.device} to one on {last.device}")
        self.synchronize()
        end.synchronize()
        return first.marker.seconds_until(last.marker) * 1e3

    def __repr__(self) -> str:
        """Omits `done`: querying a GPU can fail, or invalidate another library's capture."""
        if self._recording is None:
            return "<Event, not recorded>"
        return f"<Event recorded on {self._recording.device}>"

    def _recorded(self) -> _Recording:
        if self._recording is None:
            raise RuntimeError("the event has not been recorded; call event.record() first")
        return self._recording


async def _poll(recording: _Recording) -> None:
    """Wait by polling. A stream callback would stall the stream while it waited for the GIL, and a
    thread that blocks in the driver cannot be cancelled."""
    import asyncio

    spin_until = time.monotonic() + _POLL_SECONDS
    while not recording.marker.reached():
        await asyncio.sleep(0 if time.monotonic() < spin_until else _POLL_SECONDS)
    recording.queue.raise_fault()


class _Handle(int):
    """Another library's stream handle, which keeps that stream alive."""

    stream: object


def as_stream(stream: Any) -> Stream | int | None:
    """Resolve the `stream=` argument of a public function. Raises `TypeError`."""
    if stream is None or isinstance(stream, Stream) or (type(stream) is int and stream == 0):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        _, value = stream.__cuda_stream__()
    elif (value := getattr(stream, "cuda_stream", getattr(stream, "ptr", None))) is None:
        raise TypeError(f"expected an rt.Stream, or a stream of PyTorch or CuPy, got {stream!r}")
    handle = _Handle(value)
    handle.stream = stream
    return handle


def synchronize(device: Device | str | None = None) -> None:
    """Wait for all work on `device`, or on every device in use, whichever stream it is on.

    Raises the exception of a kernel that failed. If kernels failed on several streams, each call
    raises one of their exceptions.
    """
    refuse_in_capture("wait for a device")
    if device is not None:
        discovery.device(device)._backend.synchronize()
        return
    for backend in [discovery.device("cpu")._backend, *OPEN_BACKENDS.values()]:
        backend.synchronize()


def release_memory(device: Device | str | None = None) -> None:
    """Return the pool's free memory to the driver, on `device` or on every GPU in use.

    This waits for all work on those GPUs, but leaves a kernel's exception to the next wait.
    """
    refuse_in_capture("release memory")
    wanted = None if device is None else discovery.device(device)
    for ordinal, backend in list(OPEN_BACKENDS.items()):
        if wanted is None or wanted._ordinal == ordinal:
            backend.release_memory()
