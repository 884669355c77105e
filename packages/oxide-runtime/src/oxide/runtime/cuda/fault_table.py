"""The fault flags and records through which the kernels on one GPU report faults."""

import threading
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import FaultSite, KernelImage
from oxide.runtime.abi.fault_record import FAULT_FLAG, RECORD
from oxide.runtime.cuda.driver import Context, cu
from oxide.runtime.faults import fault_exception
from oxide.runtime.layout import address_of, array_at, c_layout

_SLAB_SLOTS = 256


class FaultSlot(NamedTuple):
    """A fault flag in device memory, and the record in mapped host memory that it points to."""

    flag_address: int
    record: Any


class FaultTable:
    """Allocates fault slots, and turns their records into exceptions.

    A record identifies its kernel only by `KernelImage.key`, but images with the same code may come
    from different source lines. So the *site tables* of each key are numbered, and a stream has one
    slot for each number: the slot tells which table to read.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._site_tables: dict[int, list[tuple[str, tuple[FaultSite, ...]]]] = {}
        self._free: list[FaultSlot] = []
        # A stream of its own, because the caller's may be capturing a graph.
        self._stream = context.call_relaxed(
            cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        )
        self._add_slab()

    def register(self, image: KernelImage) -> int:
        """Store an image's site table, and return its number."""
        with self._lock:
            tables = self._site_tables.setdefault(image.key, [])
            if (image.name, image.sites) not in tables:
                tables.append((image.name, image.sites))
            return tables.index((image.name, image.sites))

    def new_slot(self) -> FaultSlot:
        """Return a clear slot."""
        with self._lock:
            if not self._free:
                self._add_slab()
            return self._free.pop()

    def collect(self, slot: FaultSlot, site_table: int, stream: Any = None) -> BaseException | None:
        """Return and clear a slot's fault, if it has one.

        The flag is cleared in order on `stream`, so that other threads of the failed kernel cannot
        report again. Without a stream, the whole device must be idle.
        """
        with self._lock:
            if not slot.record["ready"]:
                return None
            record = slot.record.copy()
            slot.record["ready"] = 0
            clear = self._context.submit_relaxed
            clear(
                cu.cuMemsetD32Async,
                slot.flag_address,
                0,
                1,
                self._stream if stream is None else stream,
            )
            if stream is None:
                clear(cu.cuStreamSynchronize, self._stream)
        name, sites = self._site_tables[int(record["key"])][site_table]
        return fault_exception(name, sites, record)

    def _add_slab(self) -> None:
        call = self._context.call_relaxed
        flags = cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE
        host = int(call(cu.cuMemHostAlloc, _SLAB_SLOTS * RECORD.itemsize, flags))
        records = array_at(host, c_layout(RECORD, (_SLAB_SLOTS,)))
        records.view(np.uint8)[:] = 0

        mapped = int(call(cu.cuMemHostGetDevicePointer, host, 0))
        fault_flags = np.zeros(_SLAB_SLOTS, FAULT_FLAG)
        fault_flags["record"] = range(mapped, mapped + records.nbytes, RECORD.itemsize)
        base = int(call(cu.cuMemAlloc, fault_flags.nbytes))
        call(cu.cuMemcpyHtoDAsync, base, address_of(fault_flags), fault_flags.nbytes, self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        self._free += [
            FaultSlot(base + index * FAULT_FLAG.itemsize, records[index, ...])
            for index in range(_SLAB_SLOTS)
        ]
