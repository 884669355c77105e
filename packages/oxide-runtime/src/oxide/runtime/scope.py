"""The state of each thread or asyncio task: its current stream, capture and launch mode."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from oxide.runtime import discovery
from oxide.runtime.backend import Device, Queue
from oxide.runtime.errors import CaptureError
from oxide.runtime.symbolic import TRACER


class Scope(NamedTuple):
    """A `with` block of a stream or a capture. It inherits the other fields from `outer`."""

    device: Device | None
    queue: Queue | None
    graph: Any
    outer: Scope | None
    owner: Any
    """The stream or the graph that opened the block."""


SCOPE: ContextVar[Scope | None] = ContextVar("oxide_scope", default=None)


def enter(owner: Any, device: Device | None = None, queue: Queue | None = None) -> None:
    """Open the block of a stream, given its device and queue, or else that of the graph `owner`."""
    outer = SCOPE.get()
    graph = owner if queue is None else outer and outer.graph
    if queue is None and outer is not None:
        device, queue = outer.device, outer.queue
    SCOPE.set(Scope(device, queue, graph, outer, owner))


def leave(owner: Any) -> None:
    """Close `owner`'s block. It need not be the innermost, if a generator was suspended in one."""
    scope, inner = SCOPE.get(), []
    while scope is not None and scope.owner is not owner:
        inner.append(scope)
        scope = scope.outer
    if scope is not None:
        SCOPE.set(scope.outer)
        for kept in reversed(inner):
            if kept.owner is kept.graph:
                enter(kept.owner)
            else:
                enter(kept.owner, kept.device, kept.queue)


def is_capturing() -> bool:
    """Say whether this thread or task is inside `rt.capture()`."""
    return capturing() is not None


def capturing() -> Any:
    """Return the graph being captured, if any. A task may inherit one whose capture has ended."""
    scope = SCOPE.get()
    return scope.graph if scope and scope.graph and scope.graph._is_open else None


def refuse_in_capture(action: str) -> None:
    """Raise `CaptureError` if a graph is being captured."""
    if capturing():
        raise CaptureError(
            f"cannot {action} inside `rt.capture()`, where nothing runs; do it after a replay"
        )


def current_device() -> Device:
    """Return the enclosing stream's device, else the default device."""
    scope = SCOPE.get()
    return (
        scope.device if scope and scope.device and not TRACER.get() else discovery.default_device()
    )


def device_or_current(device: Device | str | None) -> Device:
    """Resolve the `device=` argument of a public function."""
    return current_device() if device is None else discovery.device(device)


def enclosing_queue(device: Device) -> Queue | None:
    """Return the queue of the innermost enclosing stream on `device`."""
    scope = SCOPE.get()
    while scope is not None:
        if scope.device and scope.device._ordinal == device._ordinal:
            return scope.queue
        scope = scope.outer
    return None


def current_queue(device: Device) -> Queue:
    """Return the queue of the enclosing stream on `device`, else its default queue."""
    return enclosing_queue(device) or device._backend.default_queue


LaunchMode = Literal["check", "debug"]


def _mode_of_process() -> LaunchMode | None:
    modes: tuple[LaunchMode, ...] = "debug", "check"
    asked = (m for m in modes if os.environ.get(f"OXIDE_{m.upper()}", "") not in ("", "0"))
    return next(asked, None)


# Read once, since reading the environment would add 10% to every launch's host time.
_MODE_OF_PROCESS = _mode_of_process()
LAUNCH_MODE = ContextVar("oxide_launch_mode", default=_MODE_OF_PROCESS)
"""One variable for `check` and `debug`, so that a fast path tests for both at once."""

if _MODE_OF_PROCESS == "check":
    from oxide.runtime.cpu.numpy_allocator import install

    install()


@contextmanager
def launch_mode(mode: LaunchMode | None) -> Iterator[None]:
    token = LAUNCH_MODE.set(mode)
    try:
        yield
    finally:
        LAUNCH_MODE.reset(token)


@contextmanager
def check() -> Iterator[None]:
    """Run the launches of this thread or asyncio task under the race checker.

    Each runs to its end on the CPU's model of the device that it would have used. Arrays on a GPU
    are copied to the host and back. `OXIDE_CHECK=1` does the same for a whole process.

    A launch raises `RaceError` for a finding, and `LaunchError` if the checker cannot see into it.
    """
    from oxide.runtime.cpu.numpy_allocator import poisoning

    with launch_mode("check"), poisoning():
        yield


@contextmanager
def debug() -> Iterator[None]:
    """Run the launches of this thread or asyncio task in the Python interpreter.

    The kernel's own function runs once for each of its threads, one at a time, so `breakpoint()`,
    debuggers and coverage tools work in it, and a fault has a traceback. Arrays on a GPU are copied
    to the host and back. Library calls and bundles still run compiled. `OXIDE_DEBUG=1` does the
    same for a whole process.

    A launch raises `LaunchError` if it reaches a feature that the interpreter cannot run.
    """
    with launch_mode("debug"):
        yield
