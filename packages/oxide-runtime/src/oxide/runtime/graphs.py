"""Records launches and copies once, and replays them as a CUDA graph with little host time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from oxide.runtime import scope
from oxide.runtime.backend import Queue
from oxide.runtime.errors import CaptureError
from oxide.runtime.launching.fast_path import FastPath, compile_plan
from oxide.runtime.launching.plan import plan_bound
from oxide.runtime.ordering import Step, Uses, choose_queue
from oxide.runtime.scope import LAUNCH_MODE
from oxide.runtime.streams import as_stream
from oxide.runtime.views import Locations, locations_of, reallocated


class Graph:
    """The work of one `with rt.capture()` block. It keeps that work's arrays alive."""

    def __init__(self) -> None:
        self._is_open = True
        self._is_complete = False
        self._steps: list[Step] = []
        self._fused: list[Step] = []
        self._uses: Uses = ()
        self._locations: Locations = []
        self._versions: list[tuple[Callable[[], int], int]] = []

    def replay(self, stream: Any = None) -> None:
        """Run the work in the order of its capture, on a stream chosen as for a launch.

        This waits only for a launch that would wait by itself. In a capture, it is recorded.

        Raises:
            CaptureError: The capture has not ended, or ended with an exception.
            LaunchError: `stream` is on another device, or a tensor has been resized.
        """
        if not self._is_complete:
            raise CaptureError("the graph's capture has not ended, or ended with an exception")
        if stream is None and self._fast_path is not None and self._fast_path():
            return
        for locate, address in self._locations:
            if locate() != address:
                raise reallocated()
        if outer := scope.capturing():
            for step in self._steps:
                outer._record(step)
        elif self._steps:
            queue = choose_queue(self._steps[0].device, self._uses, as_stream(stream))
            for step in self._steps if LAUNCH_MODE.get() else self._fused:
                if step.run is None:  # Otherwise `run` marks the written arrays.
                    for view, written in step.uses:
                        if written:
                            view._mark_written()
                step.run_on(queue)

    def __repr__(self) -> str:
        count = len(self._steps)
        place = f" on {self._steps[0].device}" if count else ""
        state = "" if self._is_complete else ", capturing" if self._is_open else ", failed"
        return f"<Graph of {count} step{'s' * (count != 1)}{place}{state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Graph cannot be copied or pickled")

    @cached_property
    def _fast_path(self) -> FastPath | None:
        """Only for a graph in which the host has no part, and so is a single step."""
        if len(self._fused) != 1 or (step := self._fused[0]).enqueue is None:
            return None
        plan = plan_bound(step.device, step.uses, None)
        return None if plan is None else compile_plan(plan._replace(enqueue=step.enqueue))

    def _record(self, step: Step) -> None:
        if self._steps and not step.device._shares_memory_with(first := self._steps[0].device):
            raise CaptureError(f"the graph is on {first}, so it cannot take work on {step.device}")
        self._steps.append(step)
        readers = (view._storage.version_reader(view.owner) for view, _ in step.uses)
        self._versions += [(read, read()) for read in readers if read is not None]

    def _complete(self) -> None:
        # Recorded work bumps no tensor's version until a replay, so any change is PyTorch's.
        if any(read() != version for read, version in self._versions):
            raise CaptureError(
                "a tensor that the graph uses was changed in place during the capture, by an "
                "operation that the graph cannot record and that no replay would repeat; move it "
                "out of the block, write it as a kernel or `rt.copy`, or use `torch.cuda.graph`"
            )
        self._versions = []
        for needs_host, run in groupby(self._steps, lambda step: step.enqueue is None):
            steps = list(run)
            if needs_host:
                self._fused += steps
                continue
            enqueue = partial(_enqueue_all, [step.enqueue for step in steps if step.enqueue])
            device = steps[0].device
            self._fused.append(Step(device, _merged(steps), device._backend.build_graph(enqueue)))
        self._uses, self._is_complete = _merged(self._steps), True
        self._locations = locations_of(view for view, _ in self._uses)


@contextmanager
def capture() -> Iterator[Graph]:
    """Record this thread's or task's launches, copies and fills in a `Graph`, and run none.

    Numbers, and the names that kernels read, are fixed as they are now. Arrays are read at each
    replay. Inside the block, whatever waits for a result raises `CaptureError`. So does the end
    of the block, if PyTorch has written a tensor there after the recorded work first used it.
    """
    scope.refuse_in_capture("begin a capture")
    graph = Graph()
    scope.enter(graph)
    try:
        yield graph
    finally:
        graph._is_open = False
        scope.leave(graph)
    graph._complete()


def _enqueue_all(enqueues: Sequence[Callable[[Queue], None]], queue: Queue) -> None:
    for enqueue in enqueues:
        enqueue(queue)


def _merged(steps: Sequence[Step]) -> Uses:
    """Each array once, and written if any step writes it."""
    uses: dict[Any, Any] = {}
    for view, written in (use for step in steps for use in step.uses):
        key = view._storage, id(view.owner)
        if written or key not in uses:
            uses[key] = view, written
    return list(uses.values())
