"""A CUDA driver that keeps the real one's books and runs nothing. It takes over a whole process.

It refuses what the driver's manual forbids about contexts, streams and events, and its pool gives
memory back only when the manual says that one does. Device memory is only numbers.
"""

import ctypes
import itertools
import struct
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

from cuda.bindings import driver as cu

LEGACY, PER_THREAD = 1, 2


class Gpu(NamedTuple):
    capability: tuple[int, int] = (9, 0)
    shared_kib: int = 227
    multiprocessors: int = 132
    shares_managed: bool = True


class Context(NamedTuple):
    gpu: int
    multiprocessors: int
    is_green: bool


class Stream(NamedTuple):
    context: int
    name: object
    """A handle, `"legacy"`, or the name of the thread whose default stream it is."""


@dataclass
class Pool:
    threshold: int = 0
    reserved: int = 0
    sizes: dict = field(default_factory=dict)
    unobserved: int = 0
    """Freed, with no synchronisation since."""
    mappings: int = 0

    def trim(self, keep):
        self.reserved = min(self.reserved, max(keep, sum(self.sizes.values()) + self.unobserved))


class RefusedError(Exception):
    pass


class MockDriver:
    """Each `cu...` method stands in for that function. `work` lists what streams were given."""

    def __init__(self, *gpus, version=13000):
        self.gpus, self.version = gpus or (Gpu(),), version
        self.calls, self.work, self.pools, self.is_busy = [], [], {}, False
        self._handles, self._local = itertools.count(1 << 40, 1 << 40), threading.local()
        self._contexts, self._streams, self._events, self._homes, self._host = {}, {}, {}, {}, []
        self.primaries = [
            self._add(self._contexts, Context(n, gpu.multiprocessors, False))
            for n, gpu in enumerate(self.gpus)
        ]
        for name in dir(cu):
            if name.startswith("cu") and name[2].isupper():
                setattr(cu, name, self._entry_point(name))

    def green_context(self, multiprocessors, gpu=0):
        return self._add(self._contexts, Context(gpu, multiprocessors, True))

    def foreign_stream(self, context=None, handle=None):
        """Another library's stream: a new one in a context, or the one with a default handle."""
        if context is not None:
            handle = handle or next(self._handles)
            self._streams[handle] = Stream(context, handle)
        return SimpleNamespace(cuda_stream=handle)

    def did(self, *kinds):
        return [entry for entry in self.work if entry[0] in kinds]

    def _entry_point(self, name):
        def call(*args):
            self.calls.append(name)
            try:
                result = getattr(self, name)(*args)
            except RefusedError as error:
                return (getattr(cu.CUresult, f"CUDA_ERROR_{error}"), *[None] * ("Get" in name))
            return (cu.CUresult.CUDA_SUCCESS, *[result] * (result is not None))

        call.__name__ = name
        return call

    def _add(self, table, value):
        table[handle := next(self._handles)] = value
        return handle

    @property
    def _stack(self):
        return self._local.__dict__.setdefault("stack", [])

    def _current(self):
        if not self._stack:
            raise RefusedError("INVALID_CONTEXT")
        return self._stack[-1]

    def _gpu(self, context=None):
        return self._contexts[context or self._current()].gpu

    def _stream(self, handle):
        if int(handle) > PER_THREAD:
            return self._streams[int(handle)]
        is_own = int(handle) == PER_THREAD
        return Stream(self._current(), threading.current_thread().name if is_own else "legacy")

    def _submit(self, kind, stream, detail=None):
        self.work.append((kind, self._stream(stream), detail))

    def _synchronize(self, *_):
        for pool in self.pools.values():
            pool.unobserved = 0
            pool.trim(pool.threshold)

    def _query(self, _):
        if self.is_busy:
            raise RefusedError("NOT_READY")

    def _nothing(self, *_):
        pass

    def _new_handle(self, *_):
        return next(self._handles)

    cuInit = cuEventDestroy = cuFuncSetAttribute = cuMemFreeHost = cuMemFree = _nothing
    cuStreamBeginCapture = cuGraphDestroy = cuGraphExecDestroy = _nothing
    cuModuleGetFunction = cuStreamEndCapture = cuGraphInstantiate = _new_handle
    cuCtxSynchronize = cuEventSynchronize = _synchronize
    cuEventQuery = cuStreamQuery = _query

    def cuDriverGetVersion(self):
        return self.version

    def cuGetErrorString(self, status):
        return b"refused"

    def cuDeviceGetCount(self):
        return len(self.gpus)

    def cuDeviceGet(self, ordinal):
        return ordinal

    def cuDeviceGetName(self, length, device):
        return b"Mock"

    def cuDeviceTotalMem(self, device):
        return 80 << 30

    def cuDeviceGetAttribute(self, attribute, device):
        gpu = self.gpus[device]
        return {
            "COMPUTE_CAPABILITY_MAJOR": gpu.capability[0],
            "COMPUTE_CAPABILITY_MINOR": gpu.capability[1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.shared_kib * 1024,
            "MULTIPROCESSOR_COUNT": gpu.multiprocessors,
            "MEMORY_POOLS_SUPPORTED": 1,
            "CONCURRENT_MANAGED_ACCESS": int(gpu.shares_managed),
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return self.primaries[device]

    def cuCtxPushCurrent(self, context):
        self._stack.append(context)

    def cuCtxPopCurrent(self):
        return self._stack.pop()

    def cuCtxSetCurrent(self, context):
        self._stack[-1:] = [context]

    def cuCtxGetCurrent(self):
        return self._stack[-1] if self._stack else 0

    def cuCtxGetDevice(self):
        return self._gpu()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return mode

    def cuStreamCreate(self, flags):
        return self.foreign_stream(self._current()).cuda_stream

    def cuStreamIsCapturing(self, stream):
        return 0

    def cuStreamGetCtx(self, stream):
        context = self._stream(stream).context
        if self.version < 13000 and int(stream) > PER_THREAD and self._contexts[context].is_green:
            raise RefusedError("NOT_SUPPORTED")
        return context

    def cuStreamGetGreenCtx(self, stream):
        assert self.version >= 12040
        context = self._stream(stream).context
        return context if self._contexts[context].is_green else 0

    def cuCtxGetDevResource(self, context, kind):
        resource = cu.CUdevResource()
        resource.sm.smCount = self._contexts[context].multiprocessors
        return resource

    cuGreenCtxGetDevResource = cuCtxGetDevResource

    def cuStreamSynchronize(self, stream):
        self._submit("synchronize", stream)
        self._synchronize()

    def cuEventCreate(self, flags):
        return self._add(self._events, SimpleNamespace(gpu=self._gpu(), stream=None))

    def cuEventRecord(self, event, stream):
        if self._events[event].gpu != self._gpu(self._stream(stream).context):
            raise RefusedError("INVALID_HANDLE")
        self._events[event].stream = self._stream(stream)

    def cuStreamWaitEvent(self, stream, event, flags):
        self._submit("wait", stream, self._events[event].stream)

    def cuEventElapsedTime(self, start, end):
        assert self.version >= 12080, "the bindings find no such function"
        return 2.5

    def cuGetProcAddress(self, name, version, flags):
        def elapsed_time(milliseconds, start, end):
            milliseconds[0] = 2.5
            return 0

        assert name == b"cuEventElapsedTime"
        assert version <= self.version
        kinds = ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p
        self._host.append(ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(elapsed_time))
        return ctypes.cast(self._host[-1], ctypes.c_void_p).value

    def cuMemAlloc(self, nbytes, flags=0):
        return self._add(self._homes, self._gpu())

    cuMemAllocManaged = cuMemAlloc

    def cuMemHostAlloc(self, nbytes, flags):
        self._host.append(ctypes.create_string_buffer(nbytes + 256))
        return -(-ctypes.addressof(self._host[-1]) // 256) * 256

    def cuMemHostGetDevicePointer(self, address, flags):
        return address

    def cuPointerGetAttribute(self, attribute, address):
        return self._homes[address]

    def cuMemPoolCreate(self, properties):
        self.pools[properties.location.id] = Pool()
        return properties.location.id

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        self.pools[pool].threshold = int(value)

    def cuMemPoolTrimTo(self, pool, keep):
        self.pools[pool].trim(keep)

    def cuMemAllocFromPoolAsync(self, nbytes, gpu, stream):
        pool, address = self.pools[gpu], self._add(self._homes, gpu)
        pool.sizes[address], pool.unobserved = nbytes, max(pool.unobserved - nbytes, 0)
        if (used := sum(pool.sizes.values())) > pool.reserved:
            pool.reserved, pool.mappings = used, pool.mappings + 1
        return address

    def cuMemFreeAsync(self, address, stream):
        pool = self.pools[self._homes[address]]
        pool.unobserved += pool.sizes.pop(address)
        self._submit("free", stream, address)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._submit("copy", stream, target)

    cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = cuMemcpyHtoDAsync

    def cuMemcpyPeerAsync(self, target, here, source, there, nbytes, stream):
        assert (self._gpu(here), self._gpu(there)) == (self._homes[target], self._homes[source])
        self._submit("copy", stream, target)

    def cuMemsetD8Async(self, address, value, count, stream):
        self._submit("fill", stream, address)

    cuMemsetD16Async = cuMemsetD32Async = cuMemsetD8Async

    def cuModuleLoadDataEx(self, *_):
        return next(self._handles)

    def cuFuncGetAttribute(self, attribute, function):
        return 1024

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return 2048 // threads

    def cuLaunchKernel(self, function, *rest):
        *_, stream, parameters, _ = rest
        first = ctypes.c_void_p.from_address(parameters).value
        self._current()
        self._submit("launch", stream, *struct.unpack("Q", ctypes.string_at(first, 8)))

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        self.cuLaunchKernel(function, config.hStream, parameters, extra)

    def cuGraphLaunch(self, graph, stream):
        self._submit("graph", stream, graph)
