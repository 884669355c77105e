"""One GPU in use: its context, pool, queues and modules."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from oxide.runtime.abi import KernelImage
from oxide.runtime.backend import SPARE_BYTES, Backend, MemoryKind, Program, Queue
from oxide.runtime.cuda.driver import Context, cu
from oxide.runtime.cuda.fault_table import FaultTable
from oxide.runtime.cuda.graph import FusedWork
from oxide.runtime.cuda.module import Function
from oxide.runtime.cuda.pool import Pool
from oxide.runtime.cuda.program import CudaProgram
from oxide.runtime.cuda.queue import CudaQueue
from oxide.runtime.errors import DeviceError
from oxide.runtime.faults import report_at_exit
from oxide.runtime.hardware import Device

_LEGACY_HANDLES = (0, 1)
_REUSE_ATTEMPTS = 4


class CudaBackend(Backend):
    """The CUDA device.

    Its streams are recycled and never destroyed, so memory may safely remember them.
    """

    def __init__(self, ordinal: int) -> None:
        self._context = context = Context(ordinal)
        self._faults = FaultTable(context)
        self._pool = Pool(context)
        self._functions: dict[tuple[str, bytes], Function] = {}
        self._loading = threading.Lock()
        self._released: deque[CudaQueue] = deque()

        default = CudaQueue(context, self._faults, 0, permanent=True)
        self._queues = dict.fromkeys(_LEGACY_HANDLES, default)
        self.default_queue = default
        self.spare_address = int(context.call_beside_capture(cu.cuMemAlloc, SPARE_BYTES))
        atexit.register(self._close)

    def load(self, image: KernelImage, device: Device) -> Program:
        self._context.require_usable()
        key = (image.symbol, image.code)
        with self._loading:
            if key not in self._functions:
                self._functions[key] = Function(self._context, image)
        edition = self._faults.register(image)
        return CudaProgram(self._context, self._functions[key], image, edition, device)

    def allocate(self, nbytes: int, queue: CudaQueue, kind: MemoryKind) -> int:
        # Waiting for the device would spoil another library's capture.
        if self._pool.is_overdue() and not any(now().is_capturing() for now in self.libraries):
            self._pool.wait_for_device()
        return self._pool.allocate(nbytes, queue, kind)

    def free(
        self, address: int, writer: CudaQueue, readers: Iterable[CudaQueue], exported: bool
    ) -> None:
        for reader in readers:
            writer.follow(reader)
        self._pool.free(address, writer, exported)

    def fuse(self, enqueue: Callable[[Queue], None]) -> Callable[[CudaQueue], None]:
        return FusedWork(self._context, enqueue).submit

    def acquire_queue(self) -> CudaQueue:
        for _ in range(_REUSE_ATTEMPTS):
            try:
                queue = self._released.popleft()
            except IndexError:
                break
            if queue.is_reusable():
                queue = self._queues[int(queue.stream)] = queue.successor()
                return queue
            self._released.append(queue)
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        queue = self.queue_for(int(self._context.call_beside_capture(cu.cuStreamCreate, flags)))
        queue.permanent = True
        return queue

    def release_queue(self, queue: CudaQueue) -> None:
        self._released.append(queue)

    def queue_for(self, handle: int) -> CudaQueue:
        try:
            return self._queues[handle]
        except KeyError:
            queue = CudaQueue(self._context, self._faults, int(handle), permanent=False)
            return self._queues.setdefault(int(handle), queue)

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
