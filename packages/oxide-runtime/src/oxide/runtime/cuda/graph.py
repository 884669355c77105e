"""Turning a sequence of launches and copies into a CUDA graph."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from oxide.runtime.backend import Queue
from oxide.runtime.cuda.driver import Context, cu
from oxide.runtime.cuda.queue import CudaQueue


class FusedWork:
    """Has a graph for each stream, since a kernel's parameters name the stream's fault claim."""

    def __init__(self, context: Context, enqueue: Callable[[Queue], None]) -> None:
        self._context = context
        self._enqueue = enqueue
        self._graphs: dict[object, Any] = {}
        self._destroy = cu.cuGraphExecDestroy  # the module's globals may be gone by `__del__`

    def submit(self, queue: CudaQueue) -> None:
        """Give `queue` the work."""
        if queue.is_capturing():  # The driver cannot capture the launch of a graph.
            self._enqueue(queue)
            return
        key = queue.key
        if key not in self._graphs:
            self._context.require_usable()
            with self._context.capture_lock:
                if key not in self._graphs:
                    self._graphs[key] = self._capture(queue)
        self._context.submit(cu.cuGraphLaunch, self._graphs[key], queue.stream)

    def _capture(self, queue: CudaQueue) -> Any:
        call, stream = self._context.call_beside_capture, _capture_stream(self._context)
        # The legacy stream cannot capture, and another may be in use by other threads.
        recorder = copy.copy(queue)
        recorder.stream, recorder.may_be_captured = stream, False
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            self._enqueue(recorder)
        finally:
            graph = call(cu.cuStreamEndCapture, stream)
        try:
            return call(cu.cuGraphInstantiate, graph, 0)
        finally:
            call(cu.cuGraphDestroy, graph)

    def __del__(self) -> None:
        # The driver lets a graph that is still running finish.
        try:
            for graph in self._graphs.values():
                self._context.call_beside_capture(self._destroy, graph)
        except (Exception, SystemExit):
            pass  # The context is lost, inherited by fork, or closing, and its graphs with it.


@cache
def _capture_stream(context: Context) -> Any:
    return context.call_beside_capture(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
