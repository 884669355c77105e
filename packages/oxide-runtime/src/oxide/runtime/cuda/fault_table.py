"""The claims and records through which kernels on one GPU report faults."""

import threading
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import FaultSite, KernelImage
from oxide.runtime.abi.fault_record import CLAIM, RECORD
from oxide.runtime.cuda.driver import Context, cu
from oxide.runtime.faults import fault_exception
from oxide.runtime.layout import address_of, array_at, c_layout

_SLAB_SLOTS = 256


class FaultSlot(NamedTuple):
    """A claim in device memory, and the record in mapped host memory that it points to."""

    fault_flag_address: int
    record: Any


class FaultTable:
    """Hands out slots, and turns their records into exceptions.

    A record names its kernel only by key, and images with the same code can differ in their
    sites. Each such *edition* of a key has a number, and a stream has one slot per edition.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._editions: dict[int, list[tuple[str, tuple[FaultSite, ...]]]] = {}
        self._free: list[FaultSlot] = []
        # A stream of its own, because the caller's may be capturing a graph.
        self._stream = context.call_beside_capture(
            cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        )
        self._add_slab()

    def register(self, image: KernelImage) -> int:
        """Remember how to read an image's faults, and return its edition."""
        with self._lock:
            editions = self._editions.setdefault(image.key, [])
            if (image.name, image.sites) not in editions:
                editions.append((image.name, image.sites))
            return editions.index((image.name, image.sites))

    def new_slot(self) -> FaultSlot:
        """Return a clear slot."""
        with self._lock:
            if not self._free:
                self._add_slab()
            return self._free.pop()

    def collect(self, slot: FaultSlot, edition: int, stream: Any = None) -> BaseException | None:
        """Take a slot's fault, if it has one.

        The claim is cleared behind the work on `stream`, so the rest of the failed kernel cannot
        report again. Without a stream, the whole device must be idle.
        """
        with self._lock:
            if not slot.record["ready"]:
                return None
            record = slot.record.copy()
            slot.record["ready"] = 0
            clear = self._context.submit_beside_capture
            clear(
                cu.cuMemsetD32Async,
                slot.fault_flag_address,
                0,
                1,
                self._stream if stream is None else stream,
            )
            if stream is None:
                clear(cu.cuStreamSynchronize, self._stream)
        name, sites = self._editions[int(record["key"])][edition]
        return fault_exception(name, sites, record)

    def _add_slab(self) -> None:
        call = self._context.call_beside_capture
        flags = cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE
        host = int(call(cu.cuMemHostAlloc, _SLAB_SLOTS * RECORD.itemsize, flags))
        records = array_at(host, c_layout(RECORD, (_SLAB_SLOTS,)))
        records.view(np.uint8)[:] = 0

        mapped = int(call(cu.cuMemHostGetDevicePointer, host, 0))
        claims = np.zeros(_SLAB_SLOTS, CLAIM)
        claims["record"] = range(mapped, mapped + records.nbytes, RECORD.itemsize)
        base = int(call(cu.cuMemAlloc, claims.nbytes))
        call(cu.cuMemcpyHtoDAsync, base, address_of(claims), claims.nbytes, self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        self._free += [
            FaultSlot(base + index * CLAIM.itemsize, records[index, ...])
            for index in range(_SLAB_SLOTS)
        ]
