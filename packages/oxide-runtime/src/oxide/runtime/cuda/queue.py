"""CUDA streams and events, with the copies and fills that run on them."""

import copy
import ctypes
import math
import threading
from collections import deque
from functools import cache
from importlib import resources
from typing import Any, Self

from oxide.runtime.abi.fault_record import FAULT_FLAG, offset_of
from oxide.runtime.backend import PER_THREAD_STREAM, Device, Marker, Queue
from oxide.runtime.commands import StridedCopy
from oxide.runtime.cuda.driver import Context, DriverError, cu, elapsed_time
from oxide.runtime.cuda.fault_table import FaultSlot, FaultTable

LEGACY_HANDLES = (0, 1)

_LEGACY_STREAM = cu.CUstream(1)
_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}


def _is_finished(context: Context, query: Any, handle: Any) -> bool:
    try:
        context.submit_relaxed(query, handle)
    except DriverError as error:
        if error.status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise
        return False
    return True


class CudaMarker(Marker):
    """A CUDA event. The constructor records it."""

    handle: Any = None

    def __init__(self, context: Context, stream: Any, *, timed: bool) -> None:
        self._context = context
        self._destroy = cu.cuEventDestroy  # the module's globals may be gone by `__del__`
        flags = 0 if timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.handle = context.call(cu.cuEventCreate, flags)
        self.record(stream)

    def record(self, stream: Any) -> None:
        """Record it again, on a stream of the same GPU."""
        self._context.submit(cu.cuEventRecord, self.handle, stream)

    def reached(self) -> bool:
        return _is_finished(self._context, cu.cuEventQuery, self.handle)

    def wait(self) -> None:
        self._context.call(cu.cuEventSynchronize, self.handle)

    def seconds_until(self, later: "CudaMarker") -> float:
        return float(self._context.call(elapsed_time, self.handle, later.handle)) / 1e3

    def __del__(self) -> None:
        if self.handle is not None and self._context.usable:
            self._destroy(self.handle)


class CudaQueue(Queue):
    """A CUDA stream, with its fault slots and the objects that its pending work keeps alive.

    Attributes:
        stream: The driver's handle.
        fault_flags: The address of the fault flag for each site table; see `FaultTable`.
        key: Identifies the stream together with its flags. `recycle` preserves it.
        may_be_captured: Another library could be capturing the stream into a graph.
    """

    def __init__(self, context: Context, faults: FaultTable, handle: int, permanent: bool) -> None:
        self.stream = cu.CUstream(handle)
        self.permanent = permanent
        self.fault_flags: dict[int, int] = {}
        self.key = object()
        self.may_be_captured = handle != 0
        self._is_legacy = handle == 0
        self._is_retired = False
        self._context = context
        self._faults = faults
        self._slots: list[tuple[int, FaultSlot]] = []
        self._held: deque[tuple[Marker, object]] = deque()
        self._held_by_graphs: list[object] = []
        self._lock = threading.RLock()

    def add_fault_flag(self, site_table: int) -> int:
        """Return the address of the stream's fault flag for a site table, allocating it once."""
        self._context.require_usable()
        with self._lock:
            if site_table not in self.fault_flags:
                self.fault_flags[site_table] = self._new_fault_flag(site_table)
            return self.fault_flags[site_table]

    def prepare_grid_barrier(self, site_table: int) -> int:
        """Zero the grid barrier, which a failed kernel may leave set, and return its fault flag."""
        # A captured launch gets its own, since it may be replayed beside this stream's launches.
        flag = (
            self._new_fault_flag(site_table)
            if self.is_capturing()
            else self.add_fault_flag(site_table)
        )
        self.fill(flag + offset_of("grid_barrier"), bytes(FAULT_FLAG["grid_barrier"].itemsize), 1)
        return flag

    def _new_fault_flag(self, site_table: int) -> int:
        slot = self._faults.new_slot()
        self._slots.append((site_table, slot))
        return slot.flag_address

    def multiprocessors(self, device: Device) -> int:
        if self.permanent and not self._is_legacy:  # Oxide made it, in the primary context.
            return device.sm_count
        return self._context.green_multiprocessors(self.stream) or device.sm_count

    def is_capturing(self) -> bool:
        return self.may_be_captured and bool(
            self._context.submit(cu.cuStreamIsCapturing, self.stream)
        )

    def is_known_idle(self) -> bool:
        return self._is_retired

    def recycle(self) -> Self:
        """Move the idle stream and its fault slots to a new queue object, for a new owner.

        Events and arrays that still refer to this one never collect the new owner's faults.
        """
        recycled = copy.copy(self)
        self.fault_flags, self._slots, self._is_retired = {}, [], True
        return recycled

    def is_reusable(self) -> bool:
        """Say whether the queue has neither pending work nor an uncollected fault."""
        return self._is_idle() and not self.has_fault()

    def has_fault(self) -> bool:
        return any(slot.record["ready"] for _, slot in self._slots)

    def _is_idle(self) -> bool:
        query = cu.cuStreamQuery
        return not self.is_capturing() and _is_finished(self._context, query, self.stream)

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self._context.submit(cu.cuMemcpyHtoDAsync, address, host_address, nbytes, self.stream)

    def upload_now(self, address: int, host_address: int, nbytes: int) -> None:
        submit = self._context.submit_relaxed
        submit(cu.cuMemcpyHtoDAsync, address, host_address, nbytes, self.stream)
        submit(cu.cuStreamSynchronize, self.stream)

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        self._context.submit(cu.cuMemcpyDtoHAsync, host_address, address, nbytes, self.stream)

    def copy(self, address: int, source: int, plan: StridedCopy) -> None:
        if plan.is_contiguous:
            self._context.submit(cu.cuMemcpyDtoDAsync, address, source, plan.nbytes, self.stream)
        else:
            _launch_strided_copy(self._context, self.stream, address, source, plan)

    def copy_from_peer(self, address: int, source: int, peer: "CudaQueue", nbytes: int) -> None:
        places = address, self._context.handle, source, peer._context.handle
        self._context.submit(cu.cuMemcpyPeerAsync, *places, nbytes, self.stream)

    def fill(self, address: int, element: bytes, count: int) -> None:
        total = len(element) * count
        if not total:
            return
        for size, memset in _MEMSETS.items():
            if address % size == 0 and element == element[:size] * (len(element) // size):
                value = int.from_bytes(element[:size], "little")
                self._context.submit(memset, address, value, total // size, self.stream)
                return
        # No memset is this wide, so write one element and keep doubling it. An upload cannot be
        # used: a captured graph would keep the host address, and not the bytes.
        done, size = len(element), math.gcd(address, len(element), max(_MEMSETS))
        for at in range(0, done, size):
            self.fill(address + at, element[at : at + size], 1)
        while done < total:
            nbytes = min(done, total - done)
            self._context.submit(cu.cuMemcpyDtoDAsync, address + done, address, nbytes, self.stream)
            done += nbytes

    def mark(self, spare: CudaMarker | None = None) -> Marker:
        if spare is None:
            return CudaMarker(self._context, self.stream, timed=True)
        spare.record(self.stream)
        return spare

    def wait_for(self, earlier: "CudaQueue | CudaMarker") -> None:
        if isinstance(earlier, CudaQueue):
            # A graph cannot depend on work outside it, and the legacy stream cannot join one.
            if int(self.stream) in LEGACY_HANDLES and earlier.is_capturing():
                return
            if self.is_capturing() and not earlier.is_capturing():
                return
            # An event belongs to the GPU that records it. Any GPU may wait for it.
            earlier = CudaMarker(earlier._context, earlier.stream, timed=False)
        self._context.submit(cu.cuStreamWaitEvent, self.stream, earlier.handle, 0)

    def keep_alive(self, objects: object) -> None:
        if self.is_capturing():
            # Nothing says when the graph has been replayed for the last time.
            self._held_by_graphs.append(objects)
            return
        self.release_finished()
        self._held.append((CudaMarker(self._context, self.stream, timed=False), objects))

    def release_finished(self) -> None:
        """Let go of the objects whose work is done."""
        with self._lock:
            while self._held and self._held[0][0].reached():
                self._held.popleft()

    def drain(self) -> None:
        self._context.submit(cu.cuStreamSynchronize, self.stream)
        self.release_finished()

    def take_fault(self, *, device_is_idle: bool) -> BaseException | None:
        """Collect one fault. On an idle device this works even if the stream is gone."""
        for site_table, slot in self._slots:
            fault = self._faults.collect(slot, site_table, None if device_is_idle else self.stream)
            if fault is not None:
                return fault
        return None

    def raise_fault(self) -> None:
        self.release_finished()
        fault = self.take_fault(device_is_idle=False)
        if fault is not None:
            raise fault


class PerThreadQueue(CudaQueue):
    """A per-thread default stream. In any other thread, its handle means a different stream.

    So other threads use the legacy stream instead, which CUDA orders with every per-thread one.
    """

    def __init__(self, context: Context, faults: FaultTable) -> None:
        super().__init__(context, faults, PER_THREAD_STREAM, permanent=False)
        self._thread: int | None = threading.get_ident()
        self._end: Marker | None = None

    @property
    def stream(self) -> Any:
        return self._stream if threading.get_ident() == self._thread else _LEGACY_STREAM

    @stream.setter
    def stream(self, stream: Any) -> None:
        self._stream = stream

    def end(self) -> None:
        """Record the end of the thread. Its work may still be running, and its id may be reused."""
        thread, self._thread = self._thread, None
        if thread == threading.get_ident():  # After a fork, another thread clears up.
            self._end = CudaMarker(self._context, self._stream, timed=False)

    def recycle(self) -> Self:
        recycled = super().recycle()
        recycled._thread, recycled._end = threading.get_ident(), None
        return recycled

    def is_capturing(self) -> bool:
        return threading.get_ident() == self._thread and super().is_capturing()

    def drain(self) -> None:
        CudaMarker(self._context, self.stream, timed=False).wait()
        self.release_finished()

    def _is_idle(self) -> bool:
        return self._end is not None and self._end.reached()


_THREADS = 256
_MAX_BLOCKS = 1 << 16
_SCALARS = 5
_MAX_LOOPS = 64
"""Enough for any array: all loops but one have a length of at least 2."""


def _launch_strided_copy(
    context: Context, stream: Any, address: int, source: int, plan: StridedCopy
) -> None:
    """Run `strided_copy.ptx`. The driver's copies take only rows with positive strides."""
    count = math.prod(plan.lengths)
    loops = list(zip(plan.lengths, plan.strides, plan.source_strides, strict=True))[::-1]
    scalars = address, source, count, plan.unit, len(loops)
    words = (ctypes.c_int64 * (_SCALARS + 3 * _MAX_LOOPS))(*scalars, *sum(loops, ()))
    first = ctypes.addressof(words)
    pointers = (ctypes.c_void_p * (_SCALARS + 1))(*range(first, first + 8 * (_SCALARS + 1), 8))
    shape = min(-(-count // _THREADS), _MAX_BLOCKS), 1, 1, _THREADS, 1, 1
    function = _strided_copy_kernel(context)
    context.submit(cu.cuLaunchKernel, function, *shape, 0, stream, ctypes.addressof(pointers), 0)


@cache
def _strided_copy_kernel(context: Context) -> Any:
    code = resources.files(__package__).joinpath("strided_copy.ptx").read_bytes()
    module = context.call_relaxed(cu.cuModuleLoadData, code + b"\0")
    return context.call_relaxed(cu.cuModuleGetFunction, module, b"strided_copy")
