"""What is current in a thread or asyncio task: its streams, and the graph that it is capturing."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from oxide.runtime import discovery
from oxide.runtime.backend import Queue
from oxide.runtime.errors import CaptureError
from oxide.runtime.hardware import Device

if TYPE_CHECKING:
    from oxide.runtime.streams import Stream


class Scope(NamedTuple):
    """A `with` block of a stream or a capture, and the block around it."""

    stream: Stream | None
    graph: Any
    outer: Scope | None
    owner: Any
    """The stream or the graph whose block this is."""


SCOPE: ContextVar[Scope | None] = ContextVar("oxide_scope", default=None)


def enter(stream: Stream | None = None, graph: Any = None) -> None:
    """Open a block, which inherits what is not given."""
    outer, owner = SCOPE.get(), stream or graph
    if outer is not None:
        stream, graph = stream or outer.stream, graph or outer.graph
    SCOPE.set(Scope(stream, graph, outer, owner))


def leave(owner: Any) -> None:
    """Close a stream's or a graph's block, which a suspended generator may not have innermost."""
    scope, inner = SCOPE.get(), []
    while scope is not None and scope.owner is not owner:
        inner.append(scope)
        scope = scope.outer
    if scope is not None:
        SCOPE.set(scope.outer)
        for kept in reversed(inner):
            if kept.owner is kept.stream:
                enter(stream=kept.owner)
            else:
                enter(graph=kept.owner)


def is_capturing() -> bool:
    """Say whether this thread or task is inside `rt.capture()`."""
    return capturing() is not None


def capturing() -> Any:
    """Return the graph that is being captured, if any. A task may outlive the block it began in."""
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
    return scope.stream.device if scope and scope.stream else discovery.default_device()


def device_or_current(device: Device | str | None) -> Device:
    """Resolve the `device=` argument of a public function."""
    return current_device() if device is None else discovery.device(device)


def enclosing_queue(device: Device) -> Queue | None:
    """Return the queue of the innermost enclosing stream on `device`."""
    scope = SCOPE.get()
    while scope is not None:
        if scope.stream and scope.stream.device._ordinal == device._ordinal:
            return scope.stream._queue
        scope = scope.outer
    return None


def current_queue(device: Device) -> Queue:
    """Return the queue of the enclosing stream on `device`, else its default queue."""
    return enclosing_queue(device) or device._backend.default_queue
