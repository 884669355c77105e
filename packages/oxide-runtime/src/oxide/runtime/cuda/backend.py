"""One GPU in use: its context, memory pool, streams, modules and CUDA graphs."""

import atexit
import contextlib
import copy
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

from oxide.runtime.abi import KernelImage
from oxide.runtime.abi.parameters import SPARE_BYTES
from oxide.runtime.backend import (
    PER_THREAD_STREAM,
    PROFILING,
    Backend,
    Device,
    MemoryKind,
    Program,
    Queue,
)
from oxide.runtime.cuda.driver import Context, cu, ordinal_of_stream
from oxide.runtime.cuda.fault_table import FaultTable
from oxide.runtime.cuda.pool import Pool
from oxide.runtime.cuda.program import CudaProgram, Function
from oxide.runtime.cuda.queue import LEGACY_HANDLES, CudaQueue, PerThreadQueue
from oxide.runtime.errors import DeviceError, LaunchError
from oxide.runtime.faults import report_at_exit
from oxide.runtime.host_stack import on_deep_stack

_REUSE_ATTEMPTS = 4

_Q = TypeVar("_Q", bound=CudaQueue)


class _ThreadOwner:
    """A thread-local that recycles the queue of a per-thread default stream as its thread ends."""

    def __init__(self, queue: PerThreadQueue, ended: deque[PerThreadQueue]) -> None:
        self.queue, self._ended = queue, ended

    def __del__(self) -> None:
        try:
            self.queue.end()
        except (Exception, SystemExit):
            return  # The context is lost, inherited by fork, or closing.
        self._ended.append(self.queue)


class CudaBackend(Backend):
    """The back end of one GPU. `backend_of` returns that of another, by its device number.

    Streams are recycled and never destroyed, so an allocation may safely keep a reference to one.
    """

    def __init__(self, ordinal: int, backend_of: Callable[[int], Backend]) -> None:
        self._backend_of = backend_of
        self._context = context = Context(ordinal)
        self._faults = FaultTable(context)
        self._pool = Pool(context)
        self._functions: dict[tuple[str, bytes], Function] = {}
        self._loading: dict[tuple[str, bytes], threading.Lock] = {}
        self._released: deque[CudaQueue] = deque()
        self._ended: deque[PerThreadQueue] = deque()
        self._local = threading.local()

        default = CudaQueue(context, self._faults, 0, permanent=True)
        # By stream handle. Per-thread default streams share a handle, and so are by `key`.
        self._queues: dict[object, CudaQueue] = dict.fromkeys(LEGACY_HANDLES, default)
        self.default_queue = default
        self.spare_address = int(context.call_relaxed(cu.cuMemAlloc, SPARE_BYTES))
        atexit.register(self._close)

    def load(self, image: KernelImage, device: Device) -> Program:
        function = self._function(image)
        site_table = self._faults.register(image)
        return CudaProgram(self._context, function, image, site_table, device)

    def start_loading(self, image: KernelImage) -> None:
        """The driver's JIT releases the GIL. `load` waits for it, and meets any error again."""

        def assemble() -> None:
            with contextlib.suppress(Exception):
                on_deep_stack(self._function, image)

        with contextlib.suppress(RuntimeError):  # No thread can start.
            threading.Thread(target=assemble, name="oxide-load").start()

    def _function(self, image: KernelImage) -> Function:
        self._context.require_usable()
        key = (image.symbol, image.code)
        # Without the lock, so that a kernel that is loaded need not wait for one that is loading.
        if key not in self._functions:
            with self._loading.setdefault(key, threading.Lock()):
                if key not in self._functions:
                    self._functions[key] = Function(self._context, image)
        return self._functions[key]

    def allocate(self, nbytes: int, queue: CudaQueue, kind: MemoryKind) -> int:
        if self._pool.should_flush_on_allocate() and self._may_wait():
            self._pool.wait_for_device()
        return self._pool.allocate(nbytes, queue, kind)

    def free(
        self, address: int, writer: CudaQueue, readers: Iterable[CudaQueue], exported: bool
    ) -> None:
        for reader in readers:
            writer.wait_for(reader)
        self._pool.free(address, writer, exported)
        # Deferred frees are usually flushed by an allocation, but there may never be another.
        if self._pool.should_flush_on_free() and self._may_wait():
            self._pool.wait_unless_busy()

    def release_memory(self) -> None:
        self._pool.release()

    def _may_wait(self) -> bool:
        """Say whether the device may be synchronised. That would invalidate a library's capture."""
        return not any(now().is_capturing() for now in self.libraries)

    def build_graph(self, enqueue: Callable[[Queue], None]) -> Callable[[CudaQueue], None]:
        if PROFILING.get():  # Each replay then times each launch.
            return enqueue
        return CudaGraph(self._context, enqueue).submit

    def acquire_queue(self) -> CudaQueue:
        if queue := self._reuse(self._released):
            return queue
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        handle = int(self._context.call_relaxed(cu.cuStreamCreate, flags))
        queue = self._queues.setdefault(handle, self._new_queue(handle))
        queue.permanent = True
        return queue

    def release_queue(self, queue: CudaQueue) -> None:
        self._released.append(queue)

    def queue_for(self, handle: int) -> CudaQueue:
        try:
            return self._queues[handle]
        except KeyError:
            pass
        if handle == PER_THREAD_STREAM:
            return self._thread_queue()
        self._context.require_usable()
        here, there = self._context.ordinal, ordinal_of_stream(int(handle))
        if there not in (None, here):
            raise LaunchError(f"the work is on cuda:{here}, but its stream is on cuda:{there}")
        return self._queues.setdefault(int(handle), self._new_queue(int(handle)))

    def any_queue_for(self, handle: int) -> Queue:
        is_known = handle in self._queues or handle == PER_THREAD_STREAM
        there = None if is_known else ordinal_of_stream(handle)
        return (self if there is None else self._backend_of(there)).queue_for(handle)

    def _new_queue(self, handle: int) -> CudaQueue:
        return CudaQueue(self._context, self._faults, handle, permanent=False)

    def _thread_queue(self) -> PerThreadQueue:
        owner: _ThreadOwner | None = getattr(self._local, "owner", None)
        if owner is None:
            # The work of a thread that has only just ended is probably still running.
            spare = self._reuse(self._ended) if len(self._ended) > _REUSE_ATTEMPTS else None
            queue = spare or PerThreadQueue(self._context, self._faults)
            self._queues[queue.key] = queue
            owner = self._local.owner = _ThreadOwner(queue, self._ended)
        return owner.queue

    def _reuse(self, unused: deque[_Q]) -> _Q | None:
        """Recycle one of the first few unused queues, if its work has finished."""
        for _ in range(_REUSE_ATTEMPTS):
            try:
                queue = unused.popleft()
            except IndexError:
                break
            if queue.is_reusable():
                recycled = queue.recycle()
                self._queues[int(recycled.stream) if recycled.permanent else recycled.key] = (
                    recycled
                )
                return recycled
            unused.append(queue)
        return None

    def synchronize(self) -> None:
        for fault in self._faults_when_idle():
            raise fault

    def _faults_when_idle(self) -> Iterator[BaseException]:
        self._pool.wait_for_device()
        queues = list(self._queues.values())
        for queue in queues:
            queue.release_finished()
        for queue in queues:
            while (fault := queue.take_fault(device_is_idle=True)) is not None:
                yield fault

    def _close(self) -> None:
        """Print the faults that nobody collected, and stop finalizers calling the driver."""
        if not self._context.usable:
            return
        try:
            for fault in self._faults_when_idle():
                report_at_exit(fault)
        except DeviceError as error:
            report_at_exit(error, f"cuda:{self._context.ordinal} failed")
        finally:
            self._context.close()


class CudaGraph:
    """Work that is replayed as a CUDA graph.

    It is captured once for each stream, since kernel parameters include the stream's fault flag.
    """

    def __init__(self, context: Context, enqueue: Callable[[Queue], None]) -> None:
        self._context = context
        self._enqueue = enqueue
        self._graphs: dict[object, Any] = {}
        self._destroy = cu.cuGraphExecDestroy  # the module's globals may be gone by `__del__`

    def submit(self, queue: CudaQueue) -> None:
        """Launch the graph on `queue`, capturing it first if need be."""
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
        call, stream = self._context.call_relaxed, _capture_stream(self._context)
        # Use a private stream: the legacy one cannot be captured, and any other may be in use.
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
                self._context.call_relaxed(self._destroy, graph)
        except (Exception, SystemExit):
            pass  # The context is lost, inherited by fork, or closing, and its graphs with it.


@cache
def _capture_stream(context: Context) -> Any:
    return context.call_relaxed(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
