"""Allocation on one GPU."""

from collections import deque
from typing import Any

from oxide.runtime.backend import MemoryKind
from oxide.runtime.cuda.driver import Context, DriverError, cu
from oxide.runtime.cuda.queue import CudaQueue

_KEEP_EVERYTHING = 2**64 - 1

# How much memory may await release before an allocation stops to wait for the device.
_MAX_DEFERRED_BYTES = 1 << 28
_MAX_DEFERRED_COUNT = 4096


class Pool:
    """A stream-ordered pool of Oxide's own, which keeps freed memory for the next allocation.

    Pinned and managed memory come straight from the driver.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._live: dict[int, tuple[int, MemoryKind]] = {}
        self._deferred: deque[tuple[int, MemoryKind]] = deque()
        self._deferred_bytes = 0
        self._capacity = int(context.call_beside_capture(cu.cuDeviceTotalMem, context.ordinal))

        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = context.ordinal
        self._handle = context.call_beside_capture(cu.cuMemPoolCreate, properties)
        context.call_beside_capture(
            cu.cuMemPoolSetAttribute,
            self._handle,
            cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            cu.cuuint64_t(_KEEP_EVERYTHING),
        )

    def is_overdue(self) -> bool:
        """Say whether much memory awaits `wait_for_device`."""
        return (
            self._deferred_bytes > _MAX_DEFERRED_BYTES or len(self._deferred) > _MAX_DEFERRED_COUNT
        )

    def allocate(self, nbytes: int, queue: CudaQueue, kind: MemoryKind) -> int:
        """Return memory for later work on `queue`. Raises `MemoryError`."""
        address = self._try_allocate(nbytes, queue, kind)
        if address is None:
            self._trim()
            address = self._try_allocate(nbytes, queue, kind)
        if address is None:
            self._trim()
            what = f"cannot allocate {nbytes:,} bytes"
            if kind != "device":
                raise MemoryError(f"{what} of {kind} memory")
            free = self._context.call(cu.cuMemGetInfo)
            raise MemoryError(
                f"{what} on cuda:{self._context.ordinal}: {free:,} of {self._capacity:,} are free"
            )
        self._live[address] = nbytes, kind
        return address

    def free(self, address: int, queue: CudaQueue, exported: bool) -> None:
        """Release memory behind the work on `queue`."""
        nbytes, kind = self._live.pop(address)
        if exported or kind != "device":
            # Another library may have used it on streams that Oxide has never seen.
            self._deferred.append((address, kind))
            self._deferred_bytes += nbytes
        elif not queue.is_capturing():  # a graph may be replayed at any time, so it keeps its own
            self._context.call_beside_capture(cu.cuMemFreeAsync, address, queue.stream)

    def wait_for_device(self) -> None:
        """Wait for every stream, and release the memory that was deferred before."""
        call = self._context.call
        self._context.require_usable()
        with self._context.capture_lock:
            count, self._deferred_bytes = len(self._deferred), 0
            call(cu.cuCtxSynchronize)
            for _ in range(count):
                address, kind = self._deferred.popleft()
                if kind == "device":
                    call(cu.cuMemFreeAsync, address, 0)
                else:
                    call(cu.cuMemFreeHost if kind == "pinned" else cu.cuMemFree, address)

    def _try_allocate(self, nbytes: int, queue: CudaQueue, kind: MemoryKind) -> int | None:
        request: tuple[Any, ...]
        if kind == "pinned":
            request = cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE
        elif kind == "managed":
            request = cu.cuMemAllocManaged, nbytes, int(cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
        elif nbytes <= self._capacity:
            request = cu.cuMemAllocFromPoolAsync, nbytes, self._handle, queue.stream
        else:
            return None
        try:
            return int(self._context.call_beside_capture(*request))
        except DriverError as error:
            if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            return None

    def _trim(self) -> None:
        self.wait_for_device()
        self._context.call(cu.cuStreamSynchronize, 0)
        self._context.call(cu.cuMemPoolTrimTo, self._handle, 0)
