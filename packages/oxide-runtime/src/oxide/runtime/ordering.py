"""Choosing the stream for some work, and ordering it with the others that use its arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oxide.runtime.backend import Device, Queue
from oxide.runtime.errors import LaunchError
from oxide.runtime.scope import capturing, device_or_current, enclosing_queue
from oxide.runtime.streams import Stream, as_stream
from oxide.runtime.views import ArrayView

Uses = Sequence[tuple[ArrayView, bool]]
"""The arrays that some work touches, and whether it writes each."""


class Step(NamedTuple):
    """A launch, a copy or a fill, in the form in which a graph keeps it."""

    device: Device
    uses: Uses
    enqueue: Callable[[Queue], None] | None
    """Gives a queue the bare work, in no order with others. `None` if the host has a part in it."""
    run: Callable[[Queue], None] | None = None
    """Does all of it, if that is more than `enqueue` in order."""
    kept: object = None

    def run_on(self, queue: Queue) -> None:
        if self.run is not None:
            self.run(queue)
        elif self.enqueue is not None:
            in_order(queue, self.uses, self.enqueue)


def lasting(uses: Uses) -> list[Any]:
    """Return what work that is kept for later must hold on to."""
    return [view._storage.retain(view.owner) for view, _ in uses]


def perform(step: Step, stream: Any = None) -> Queue | None:
    """Run a step and return its queue, or only record it if a graph is being captured."""
    if graph := capturing():
        graph._record(step._replace(kept=(step.kept, lasting(step.uses))))
        return None
    queue = choose_queue(step.device, step.uses, stream)
    step.run_on(queue)
    return queue


def choose_queue(device: Device, uses: Uses, stream: Any) -> Queue:
    """The stream given, else the enclosing one, else the arrays' library's, else the default."""
    if isinstance(stream, Stream):
        if not stream.device._shares_memory_with(device):
            raise LaunchError(f"the work is on {device}, but its stream is on {stream.device}")
        return stream._queue
    if stream is not None:
        return stream if isinstance(stream, Queue) else device._backend.queue_for(stream)
    queue = enclosing_queue(device)
    if queue is not None:
        return queue
    for view, _ in uses:
        if view._storage.has_current_stream and view._storage.device is device:
            queue = view._storage.library_queue()
            break
    return queue or device._backend.default_queue


def multiprocessors(
    *views: ArrayView, device: Device | str | None = None, stream: Any = None
) -> int:
    """Return how many multiprocessors a launch with these arrays, from `rt.view`, could now use.

    Its device and stream are chosen as a launch's are. The answer is the device's `sm_count`,
    unless that stream belongs to a green context, which has only some of them.

    Raises:
        LaunchError: `stream` is on another device.
    """
    if device is None and isinstance(stream, Stream):
        device = stream.device
    home = device_or_current(device or next((v.device for v in views if v.device), None))
    uses = [(view, False) for view in views]
    return choose_queue(home, uses, as_stream(stream)).multiprocessors(home)


def in_order(queue: Queue, uses: Uses, enqueue: Callable[[Queue], None]) -> None:
    """Put work after its arrays' earlier uses, and before their later uses and their release."""
    partners: list[Queue] = []
    unprotected = []
    for view, written in uses:
        storage = view._storage
        partner = storage.begin_use(queue, written)
        if partner is not None and partner is not queue and partner not in partners:
            partners.append(partner)
        if not storage.record_stream(view.owner, queue):
            unprotected.append(view)
    for partner in partners:
        queue.wait_for(partner)
    try:
        enqueue(queue)
    finally:
        # This also stops a library's stream-ordered allocator from reusing the memory too early.
        for partner in partners:
            partner.wait_for(queue)
        for view, written in uses:
            view._storage.end_use(queue, written)
        if unprotected:
            queue.keep_alive(unprotected)
