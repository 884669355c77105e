"""Running a native image."""

import ctypes
import math
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from oxide.runtime.abi import ARCHITECTURES, KernelImage, cpu_entry, fault_record
from oxide.runtime.abi.cpu_entry import Status
from oxide.runtime.abi.parameters import TENSOR_MAP_BYTES
from oxide.runtime.arrays.raw import address_of
from oxide.runtime.backend import Program, Queue
from oxide.runtime.checking.session import Session
from oxide.runtime.cpu.loader import load_entry_point
from oxide.runtime.cpu.queue import CpuQueue
from oxide.runtime.faults import deadlock_error, fault_exception
from oxide.runtime.hardware import Device
from oxide.runtime.host_stack import on_deep_stack
from oxide.runtime.launching.geometry import Geometry, check_residency
from oxide.runtime.launching.packing import ParameterBuffer
from oxide.runtime.launching.tensor_maps import Tiling

# Between two calls of the entry point, even an image with no safepoints can be stopped.
_SLICE_SECONDS = 0.02
_POINTER = struct.Struct("Q")

# Its argument is a generator. A function would handle a signal on entry, before any `try` of its
# own, and ctypes would drop the exception.
_resume = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object)(next)
_POLL = ctypes.cast(_resume, ctypes.c_void_p).value


class CpuProgram(Program):
    """An image linked into this process. A launch raises its fault in the queue."""

    def __init__(self, image: KernelImage, device: Device) -> None:
        self._entry = on_deep_stack(load_entry_point, image)
        self._device = device
        self._name = image.name
        self._sites = image.sites
        self._cooperative = image.contract.cooperative
        self._claim_offset = len(image.tensor_maps) * TENSOR_MAP_BYTES
        parts = [
            ("launch", cpu_entry.LAUNCH),
            ("session", cpu_entry.SESSION),
            ("claim", fault_record.CLAIM),
            ("record", fault_record.RECORD),
            ("waiting", np.dtype((np.uint32, (len(image.sites) + 1,)))),
        ]
        self._layout = np.dtype(parts, align=True)
        self._offsets = {name: field[1] for name, field in (self._layout.fields or {}).items()}
        # A plan must not keep its image alive.
        self._checked = image.instrumentation and replace(image)

    def configure(self, geometry: Geometry, shared_bytes: int) -> tuple[Geometry, int]:
        if self._cooperative:
            chip = ARCHITECTURES[self._device.arch]
            each = chip.resident_blocks(math.prod(geometry.block), shared_bytes)
            check_residency(geometry, each * self._device.sm_count, self._device, self._name)
        return geometry, shared_bytes

    def encode(self, tiling: Tiling) -> bytes:
        return bytes(TENSOR_MAP_BYTES)

    def claim_address(self, queue: Queue) -> int:
        # Each launch writes in a claim of its own, since threads may share a queue.
        return 0

    def launch(
        self, config: tuple[Geometry, int], queue: CpuQueue, buffer: ParameterBuffer
    ) -> None:
        queue.run(partial(self._run, *config, queue, memoryview(bytes(buffer.data))))

    def _run(
        self, geometry: Geometry, shared_bytes: int, queue: CpuQueue, data: memoryview
    ) -> None:
        memory: Any = np.zeros((), self._layout)
        base, at = address_of(memory), self._offsets
        parameters = bytearray(data)
        _POINTER.pack_into(parameters, self._claim_offset, base + at["claim"])
        launch, record, claim = memory["launch"], memory["record"], memory["claim"]
        claim["record"] = base + at["record"]
        launch["grid"], launch["block"] = geometry.grid, geometry.block
        launch["cluster"], launch["shared_bytes"] = geometry.cluster, shared_bytes
        launch["resident"] = math.prod(geometry.grid if self._cooperative else geometry.cluster)
        launch["waiting"], launch["session"] = base + at["waiting"], base + at["session"]
        addresses = ctypes.byref(ctypes.c_char.from_buffer(parameters)), base + at["launch"]

        session = self._checked and Session(self._checked, geometry, data, claim)
        raised: list[BaseException] = []
        signals = _handling_signals(raised)
        next(signals)
        poll = _POLL if threading.get_ident() == threading.main_thread().ident else 0
        memory["session"] = session.address if session else 0, queue.stop_address, poll, id(signals)

        for first, count in self._slices(geometry):
            if queue.stop.value:
                return
            launch["first"], launch["count"] = first, count
            status = self._entry(*addresses)
            if raised:
                raise raised.pop()
            if status == Status.INTERRUPTED:
                return  # Whoever stopped the queue has the `KeyboardInterrupt`.
            # Garbage that a race let a thread read may be why it failed, so that comes first.
            if session:
                session.raise_report()
            # A thread that failed can leave the others waiting for it, so its fault comes first.
            if record["ready"]:
                raise fault_exception(self._name, self._sites, record)
            if status == Status.DEADLOCK:
                raise deadlock_error(self._name, self._sites, memory["waiting"].tolist())
            if status == Status.OUT_OF_MEMORY:
                raise MemoryError(f"no host memory for the threads of kernel {self._name}")

    def _slices(self, geometry: Geometry) -> Iterator[tuple[int, int]]:
        """Yield runs of whole clusters, each sized by how long the last one took."""
        blocks = math.prod(geometry.grid)
        first, count = 0, blocks if self._cooperative else math.prod(geometry.cluster)
        while first < blocks:
            started = time.perf_counter()
            yield first, min(count, blocks - first)
            first += count
            if time.perf_counter() - started < _SLICE_SECONDS:
                count *= 4


def _handling_signals(raised: list[BaseException]) -> Iterator[int]:
    """Python runs the pending signal handlers whenever this is resumed. Gives 1 if one raised."""
    try:
        while True:
            yield 0
    except GeneratorExit:
        return
    except BaseException as error:
        raised += [error]  # After a call, such as `append`, a second handler could run.
    yield 1
