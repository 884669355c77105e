"""The stream-ordered memory pool of one GPU, and how much freed memory it keeps."""

import threading
import time
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from oxide.runtime.backend import MemoryKind
from oxide.runtime.cuda.driver import Context, DriverError, cu, device_attribute
from oxide.runtime.cuda.queue import CudaMarker, CudaQueue
from oxide.runtime.errors import DeviceError

# Exported, pinned and managed memory is freed only after a device synchronisation. An allocation
# forces one when this much is deferred.
_MAX_DEFERRED_BYTES = 1 << 28
_MAX_DEFERRED_COUNT = 4096
# A free forces one when the GPU's capacity divided by this is deferred.
_MAX_DEFERRED_SHARE = 16

_PINNED = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP


class Pool:
    """A `CUmemoryPool` of Oxide's own. Pinned and managed memory come straight from the driver."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._live: dict[int, tuple[int, MemoryKind]] = {}
        self._deferred: deque[tuple[int, int, MemoryKind]] = deque()
        self._deferred_bytes = 0
        self._capacity = int(context.call_relaxed(cu.cuDeviceTotalMem, context.ordinal))

        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = context.ordinal
        self._handle = context.call_relaxed(cu.cuMemPoolCreate, properties)
        self._threshold_policy = ReleaseThreshold(context, self._handle, self._capacity)

    def should_flush_on_allocate(self) -> bool:
        """Say whether so many frees are deferred that an allocation should `wait_for_device`."""
        return (
            self._deferred_bytes > _MAX_DEFERRED_BYTES or len(self._deferred) > _MAX_DEFERRED_COUNT
        )

    def should_flush_on_free(self) -> bool:
        """Say whether so much is deferred that it cannot be left until the next allocation."""
        return self._deferred_bytes > self._capacity // _MAX_DEFERRED_SHARE

    def allocate(self, nbytes: int, queue: CudaQueue, kind: MemoryKind) -> int:
        """Return memory for later work on `queue`. Raises `MemoryError`."""
        # Without this attribute, as on Windows and Jetson, the host crashes if it touches managed
        # memory while any kernel runs. Pinned memory is safe on both sides at any time.
        ordinal = self._context.ordinal
        if kind == "managed" and not device_attribute(ordinal, "CONCURRENT_MANAGED_ACCESS"):
            kind = "pinned"
        address = self._try_allocate(nbytes, queue, kind)
        if address is None:
            self.release()
            address = self._try_allocate(nbytes, queue, kind)
        if address is None:
            self.release()
            what = f"cannot allocate {nbytes:,} bytes"
            if kind != "device":
                raise MemoryError(f"{what} of {kind} memory")
            free = self._context.call(cu.cuMemGetInfo)
            raise MemoryError(f"{what} on cuda:{ordinal}: {free:,} of {self._capacity:,} are free")
        self._live[address] = nbytes, kind
        if kind == "device":
            self._threshold_policy.allocated(nbytes)
        return address

    def free(self, address: int, queue: CudaQueue, exported: bool) -> None:
        """Release memory behind the work on `queue`."""
        nbytes, kind = self._live.pop(address)
        if exported or kind != "device":
            # Another library may have used it on streams that Oxide has never seen.
            self._deferred.append((address, nbytes, kind))
            self._deferred_bytes += nbytes
        elif not queue.is_capturing():  # Else it is never freed: the graph may replay at any time.
            self._context.submit_relaxed(cu.cuMemFreeAsync, address, queue.stream)
            self._threshold_policy.freed(nbytes, queue.stream)

    def wait_for_device(self) -> None:
        """Synchronise the device, and free the memory that was deferred until then."""
        call = self._context.call
        self._context.require_usable()
        with self._context.capture_lock:
            count, self._deferred_bytes = len(self._deferred), 0
            call(cu.cuCtxSynchronize)
            for _ in range(count):
                address, nbytes, kind = self._deferred.popleft()
                if kind == "device":
                    self._context.submit(cu.cuMemFreeAsync, address, 0)
                    self._threshold_policy.freed(nbytes, 0)
                else:
                    call(cu.cuMemFreeHost if kind == "pinned" else cu.cuMemFree, address)

    def wait_unless_busy(self) -> None:
        """`wait_for_device` for a finalizer: it does nothing during a capture or another wait."""
        lock: Any = self._context.capture_lock
        if not lock._is_owned() and lock.acquire(blocking=False):
            try:
                self.wait_for_device()
            finally:
                lock.release()

    def release(self) -> None:
        """Wait for every stream, and give all the unused memory back to the driver."""
        self.wait_for_device()
        self._context.submit(cu.cuStreamSynchronize, 0)
        self._context.call(cu.cuMemPoolTrimTo, self._handle, 0)

    def _try_allocate(self, nbytes: int, queue: CudaQueue, kind: MemoryKind) -> int | None:
        request: tuple[Any, ...]
        if kind == "pinned":
            request = cu.cuMemHostAlloc, nbytes, _PINNED
        elif kind == "managed":
            request = cu.cuMemAllocManaged, nbytes, int(cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
        elif nbytes <= self._capacity:
            request = cu.cuMemAllocFromPoolAsync, nbytes, self._handle, queue.stream
        else:
            return None
        context = self._context
        call = context.submit_relaxed if kind == "device" else context.call_relaxed
        try:
            return int(call(*request))
        except DriverError as error:
            if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            return None


_STEP_BYTES = 64 << 20
"""The threshold changes only when usage moves by this much, so that small arrays stay cheap."""
_SPARE_BYTES = 3 * _STEP_BYTES
"""How far above the memory in use the threshold always is."""
_MAX_UNUSED_SHARE = 4
"""Freed memory that a loop keeps reallocating is kept up to the capacity divided by this."""
_PERIOD_SECONDS = 0.5


class ReleaseThreshold:
    """Decides how much freed memory a pool withholds from other libraries and processes.

    At each synchronisation, the driver shrinks a pool to its release threshold. This keeps the
    threshold a little above the memory in use. Mapping memory again is slow, so when a program
    reallocates what it has just freed, the threshold stays at that level for up to two periods. A
    program may never synchronise again, so a background thread also trims after large frees.

    Finalizers call this, so it takes no lock. A race leaves a wrong threshold for one period.
    """

    def __init__(self, context: Context, pool: Any, capacity: int) -> None:
        self._context, self._pool = context, pool
        self._max_unused_bytes = capacity // _MAX_UNUSED_SHARE
        self._used = 0
        self._level = 0
        """What `_used` was when it last moved by a step."""
        self._peak = 0
        """The highest level before a fall, since the background thread was last idle."""
        self._reused = [0, 0]
        """The highest level that usage returned to after a fall, in this period and the last."""
        self._threshold = 0
        self._frees: dict[int, CudaMarker] = {}
        """For each stream, an event after its last large free."""
        self._wakeups: SimpleQueue[None] | None = None
        self._is_awake = False
        self._set_threshold()

    def allocated(self, nbytes: int) -> None:
        """Count an allocation from the pool."""
        self._used += nbytes
        if self._used - self._level >= _STEP_BYTES:
            self._level = self._used
            self._reused[0] = max(self._reused[0], min(self._level, self._peak))
            self._set_threshold()
            if self._wakeups is None:
                self._start_thread()

    def freed(self, nbytes: int, stream: Any) -> None:
        """Count a free that has just been given to `stream`."""
        self._used -= nbytes
        if self._level - self._used >= _STEP_BYTES:
            self._peak, self._level = max(self._peak, self._level), self._used
            self._set_threshold()
            if marker := self._frees.get(int(stream)):
                marker.record(stream)
            else:
                self._frees[int(stream)] = CudaMarker(self._context, stream, timed=False)
            if self._wakeups is not None and not self._is_awake:
                self._is_awake = True
                self._wakeups.put(None)

    def _set_threshold(self) -> None:
        wanted = min(max(self._level, *self._reused), self._level + self._max_unused_bytes)
        if wanted + _SPARE_BYTES != self._threshold:
            self._threshold = wanted + _SPARE_BYTES
            attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            self._context.call_relaxed(
                cu.cuMemPoolSetAttribute, self._pool, attribute, cu.cuuint64_t(self._threshold)
            )

    def _start_thread(self) -> None:
        self._wakeups = SimpleQueue()
        work = threading.Thread(None, self._work, "oxide pool", [self._wakeups], daemon=True)
        with suppress(RuntimeError):  # No thread can start, as when the interpreter is exiting.
            work.start()

    def _work(self, wakeups: SimpleQueue[None]) -> None:
        with suppress(DeviceError):  # The context is lost, and its memory with it.
            while True:
                wakeups.get()
                while True:
                    time.sleep(_PERIOD_SECONDS)
                    # Cleared first, so that a free during the trim wakes this again.
                    self._is_awake = False
                    if self._trim():
                        break
                    self._is_awake = True
                self._peak = 0

    def _trim(self) -> bool:
        """Trim the pool at the end of a period. Return whether nothing is left to release later."""
        call = self._context.call_relaxed
        self._reused = [0, self._reused[0]]
        self._set_threshold()
        markers = list(self._frees.values())
        finished = [marker for marker in markers if marker.reached()]
        # The driver releases memory only once the host has synchronised with its free.
        for marker in finished:
            call(cu.cuEventSynchronize, marker.handle)
        call(cu.cuMemPoolTrimTo, self._pool, self._threshold)
        return len(finished) == len(markers) and not any(self._reused)
