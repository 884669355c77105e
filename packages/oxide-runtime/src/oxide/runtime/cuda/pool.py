"""Allocation on one GPU."""

from collections import deque
from typing import Any

from oxide.runtime.backend import MemoryKind
from oxide.runtime.cuda.driver import Context, DriverError, cu, device_attribute
from oxide.runtime.cuda.queue import CudaQueue
from oxide.runtime.cuda.retention import Retention

# How much memory may await release before an allocation stops to wait for the device.
_MAX_DEFERRED_BYTES = 1 << 28
_MAX_DEFERRED_COUNT = 4096
# Likewise for a free, as a divisor of the GPU's capacity.
_MAX_DEFERRED_SHARE = 16

_PINNED = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP


class Pool:
    """A stream-ordered pool of Oxide's own, which keeps some freed memory for later allocations.

    Pinned and managed memory come straight from the driver.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._live: dict[int, tuple[int, MemoryKind]] = {}
        self._deferred: deque[tuple[int, int, MemoryKind]] = deque()
        self._deferred_bytes = 0
        self._capacity = int(context.call_beside_capture(cu.cuDeviceTotalMem, context.ordinal))

        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = context.ordinal
        self._handle = context.call_beside_capture(cu.cuMemPoolCreate, properties)
        self._retention = Retention(context, self._handle, self._capacity)

    def is_overdue(self) -> bool:
        """Say whether much memory awaits `wait_for_device`."""
        return (
            self._deferred_bytes > _MAX_DEFERRED_BYTES or len(self._deferred) > _MAX_DEFERRED_COUNT
        )

    def is_hoarding(self) -> bool:
        """Say whether too much awaits `wait_for_device` to be left for the next allocation."""
        return self._deferred_bytes > self._capacity // _MAX_DEFERRED_SHARE

    def allocate(self, nbytes: int, queue: CudaQueue, kind: MemoryKind) -> int:
        """Return memory for later work on `queue`. Raises `MemoryError`."""
        # Without this attribute, as on Windows and Jetson, the host crashes if it touches managed
        # memory while any kernel runs. Both may use pinned memory at any time.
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
            self._retention.allocated(nbytes)
        return address

    def free(self, address: int, queue: CudaQueue, exported: bool) -> None:
        """Release memory behind the work on `queue`."""
        nbytes, kind = self._live.pop(address)
        if exported or kind != "device":
            # Another library may have used it on streams that Oxide has never seen.
            self._deferred.append((address, nbytes, kind))
            self._deferred_bytes += nbytes
        elif not queue.is_capturing():  # a graph may be replayed at any time, so it keeps its own
            self._context.submit_beside_capture(cu.cuMemFreeAsync, address, queue.stream)
            self._retention.freed(nbytes, queue.stream)

    def wait_for_device(self) -> None:
        """Wait for every stream, and release the memory that was deferred before."""
        call = self._context.call
        self._context.require_usable()
        with self._context.capture_lock:
            count, self._deferred_bytes = len(self._deferred), 0
            call(cu.cuCtxSynchronize)
            for _ in range(count):
                address, nbytes, kind = self._deferred.popleft()
                if kind == "device":
                    self._context.submit(cu.cuMemFreeAsync, address, 0)
                    self._retention.freed(nbytes, 0)
                else:
                    call(cu.cuMemFreeHost if kind == "pinned" else cu.cuMemFree, address)

    def wait_unless_busy(self) -> None:
        """`wait_for_device` for a finalizer, which may run inside a capture or another wait."""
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
        call = context.submit_beside_capture if kind == "device" else context.call_beside_capture
        try:
            return int(call(*request))
        except DriverError as error:
            if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            return None
