"""Stream-ordered allocation on one GPU."""

from oxide.runtime.cuda.driver import Context, DriverError, cu
from oxide.runtime.cuda.queue import CudaQueue

_KEEP_EVERYTHING = 2**64 - 1

# How much exported memory may await release before an allocation stops to wait for the device.
_MAX_DEFERRED_BYTES = 1 << 28
_MAX_DEFERRED_COUNT = 4096


class Pool:
    """A memory pool of Oxide's own, which keeps freed memory for the next allocation."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sizes: dict[int, int] = {}
        self._deferred: list[int] = []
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

    def allocate(self, nbytes: int, queue: CudaQueue) -> int:
        """Return memory for later work on `queue`. Raises `MemoryError`."""
        if self._deferred_bytes > _MAX_DEFERRED_BYTES or len(self._deferred) > _MAX_DEFERRED_COUNT:
            self.wait_for_device()
        address = None
        if nbytes <= self._capacity:
            address = self._try_allocate(nbytes, queue)
            if address is None:
                self._trim()
                address = self._try_allocate(nbytes, queue)
        if address is None:
            self._trim()
            free = self._context.call(cu.cuMemGetInfo)
            raise MemoryError(
                f"cannot allocate {nbytes:,} bytes on cuda:{self._context.ordinal}: "
                f"{free:,} of {self._capacity:,} are free"
            )
        self._sizes[address] = nbytes
        return address

    def free(self, address: int, queue: CudaQueue, exported: bool) -> None:
        """Release memory behind the work on `queue`."""
        nbytes = self._sizes.pop(address)
        if exported:
            # Another library may have used it on streams that Oxide has never seen.
            self._deferred.append(address)
            self._deferred_bytes += nbytes
        elif not queue.is_capturing():  # a graph may be replayed at any time, so it keeps its own
            self._context.call_beside_capture(cu.cuMemFreeAsync, address, queue.stream)

    def wait_for_device(self) -> None:
        """Wait for every stream, and release the exported memory that was dropped before."""
        deferred, self._deferred, self._deferred_bytes = self._deferred, [], 0
        self._context.call(cu.cuCtxSynchronize)
        for address in deferred:
            self._context.call(cu.cuMemFreeAsync, address, 0)

    def _try_allocate(self, nbytes: int, queue: CudaQueue) -> int | None:
        call = self._context.call_beside_capture
        try:
            return int(call(cu.cuMemAllocFromPoolAsync, nbytes, self._handle, queue.stream))
        except DriverError as error:
            if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            return None

    def _trim(self) -> None:
        self.wait_for_device()
        self._context.call(cu.cuStreamSynchronize, 0)
        self._context.call(cu.cuMemPoolTrimTo, self._handle, 0)
