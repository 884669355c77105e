"""The stream-ordering rules: which stream takes some work, and what that work must wait for.

`choose_queue` and `in_order` apply them in general. `ordering_source` writes the cases that need
no wait as Python source, for the generated fast paths.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oxide.runtime.backend import Device, Queue
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.errors import LaunchError
from oxide.runtime.scope import SCOPE, capturing, current_queue, device_or_current, enclosing_queue
from oxide.runtime.storage import Storage
from oxide.runtime.streams import Stream, as_stream
from oxide.runtime.symbolic import TRACER
from oxide.runtime.views import ArrayView

_RECORDED_STREAMS = 64

Uses = Sequence[tuple[ArrayView, bool]]
"""The arrays that some work touches, and whether it writes each."""


class Step(NamedTuple):
    """A launch, a copy or a fill, in the form in which a graph keeps it."""

    device: Device
    uses: Uses
    enqueue: Callable[[Queue], None] | None
    """Submits the work with no stream ordering. `None` if the host takes part, as in a print."""
    run: Callable[[Queue], None] | None = None
    """Does the whole step, if that takes more than `in_order` around `enqueue`."""
    kept: object = None
    """Keeps the arrays' memory alive for as long as the step."""

    def run_on(self, queue: Queue) -> None:
        if self.run is not None:
            self.run(queue)
        elif self.enqueue is not None:
            in_order(queue, self.uses, self.enqueue)


def retained(uses: Uses) -> list[Any]:
    """Return the objects that keep these arrays' present memory alive."""
    return [view._storage.retain(view.owner) for view, _ in uses]


def perform(step: Step, stream: Any = None) -> Queue | None:
    """Run a step and return its queue, or only record it if a graph is being captured."""
    if graph := capturing():
        graph._record(step._replace(kept=(step.kept, retained(step.uses))))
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
    unless that stream belongs to a green context, which has only some of them. Raises `LaunchError`
    if `stream` is on another device.
    """
    if TRACER.get():
        return device_or_current(None).sm_count
    if device is None and isinstance(stream, Stream):
        device = stream.device
    home = device_or_current(device or next((v.device for v in views if v.device), None))
    uses = [(view, False) for view in views]
    return choose_queue(home, uses, as_stream(stream)).multiprocessors(home)


def in_order(queue: Queue, uses: Uses, enqueue: Callable[[Queue], None]) -> None:
    """Put work after its arrays' earlier uses, and before their later uses and their release.

    If an array belongs to another stream, the two streams wait for each other around the work.
    """
    others: list[Queue] = []
    unrecorded = []
    for view, written in uses:
        storage = view._storage
        other = storage.begin_use(queue, written)
        if other is not None and other is not queue and other not in others:
            others.append(other)
        if not storage.record_stream(view.owner, queue):
            unrecorded.append(view)
    for other in others:
        queue.wait_for(other)
    try:
        enqueue(queue)
    finally:
        # This also stops a library's stream-ordered allocator from reusing the memory too early.
        for other in others:
            other.wait_for(queue)
        for view, written in uses:
            view._storage.end_use(queue, written)
        if unrecorded:
            queue.keep_alive(unrecorded)


def acquire(storage: Storage, queue: Queue, written: bool) -> None:
    """The first half of `in_order`: make later work on `queue` wait for the earlier uses."""
    other = storage.begin_use(queue, written)
    if other is not None and other is not queue:
        queue.wait_for(other)


class Ordering(NamedTuple):
    """How a fast path is ordered with other work. It runs only where `in_order` adds no wait."""

    device: Device
    uses: Mapping[int, bool]
    """The arrays, by number, and whether the work writes each."""
    library: Storage | None = None
    """The storage of all the arrays, if they are a library's that has a current stream."""
    mark: Callable[[Sequence[Any]], None] | None = None
    """Tells that library which arrays are being written."""
    refusals: Sequence[str] = ()
    """Python conditions on `library` under which the fast path must not run."""
    stream: Any = None
    """The stream that the caller chose, which only Oxide's own arrays may have."""
    slow_mark_if: str = ""
    """A Python condition on a written array, `{}`, under which `mark_written` replaces `mark`."""
    has_fixed_arrays: bool = False
    """Every call has the same arrays, which then need `record_stream` only once for each stream."""


def ordering_source(
    ordering: Ordering,
    arrays: Mapping[int, tuple[str, str]],
    name: Callable[..., str],
    miss: str,
) -> tuple[list[str], list[str], list[str]]:
    """Python source for the cases of `choose_queue` and `in_order` in which nothing has to wait.

    Those are a library's arrays on its current stream, and Oxide's own on a stream that already
    follows their earlier uses. Returns three lists of lines: those that set `stream` to the
    library's handle or to a queue, those that go just before the work, and those that follow it.

    Args:
        arrays: For each of `ordering.uses`, expressions for its storage and its owner.
        name: Gives the variable by which the source can refer to an object.
        miss: The statement that leaves the work to the general path.
    """
    device, uses, library = ordering.device, ordering.uses, ordering.library
    if library is not None:
        name(library, "library")
        refusals = " or ".join([f"{name(SCOPE.get)}() is not None", *ordering.refusals])
        choose = [f"if {refusals}: {miss}", f"stream = {name(library.current_handle)}()"]
        recorded = " and ".join(f"library.record_stream({arrays[n][1]}, None)" for n in uses)
        if ordering.has_fixed_arrays:
            known = name(BoundedCache(_RECORDED_STREAMS))
            recorded = f"stream in {known} or ({recorded} and {known}.put(stream, True))"
        # A library's allocator needs no telling of the default stream, whose handle is 0.
        choose.append(f"if stream and not ({recorded}): {miss}")
        written = [arrays[n][1] for n in uses if uses[n]]
        marks = []
        if written and ordering.slow_mark_if:
            is_slow = " or ".join(map(ordering.slow_mark_if.format, written))
            marks.append(
                f"if {is_slow}: {'; '.join(f'library.mark_written({x})' for x in written)}"
            )
        if written and ordering.mark is not None:
            marks.append(f"{'else: ' * len(marks)}{name(ordering.mark)}(({', '.join(written)},))")
        return choose, marks, []

    queue = name(choose_queue(device, (), 0 if ordering.stream is None else ordering.stream))
    if ordering.stream is None:
        queue += f" if block is None else {name(current_queue)}({name(device)})"
    calls = [f"storage{n}.{{}}(stream, {written})" for n, written in uses.items()]
    is_ordered = " and ".join(call.format("is_ordered_on") for call in calls) or "True"
    end_use = "; ".join(call.format("end_use") for call in calls) or "pass"
    choose = [
        *(f"storage{n} = {arrays[n][0]}" for n in uses),
        f"block = {name(SCOPE.get)}()",
        f"stream = {queue}",
        f"if (block is not None and block.graph is not None) or not ({is_ordered}): {miss}",
    ]
    # Another thread may have used an array between the test and the work.
    return choose, [], [f"if not ({is_ordered}): {end_use}"]
