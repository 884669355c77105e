"""Running a native image."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import KernelImage, cpu_entry, fault_record
from oxide.runtime.abi.cpu_entry import Status
from oxide.runtime.abi.parameters import TENSOR_MAP_BYTES
from oxide.runtime.arrays.raw import address_of, aligned_bytes
from oxide.runtime.backend import Program, Queue
from oxide.runtime.checking.session import Session
from oxide.runtime.cpu.loader import load_entry_point
from oxide.runtime.cpu.queue import CpuQueue
from oxide.runtime.faults import deadlock_error, fault_exception
from oxide.runtime.hardware import Device
from oxide.runtime.launching.geometry import WARP_SIZE, Geometry, check_residency
from oxide.runtime.launching.packing import ParameterBuffer
from oxide.runtime.launching.tensor_maps import Tiling

# Python sees Ctrl-C only between calls of the entry point.
_SLICE_SECONDS = 0.02


class _Multiprocessor(NamedTuple):
    threads: int
    blocks: int
    reserved_shared_bytes: int
    """What the system takes for each resident block."""


_MULTIPROCESSORS = {
    "sm_75": _Multiprocessor(1024, 16, 0),
    "sm_80": _Multiprocessor(2048, 32, 1024),
    "sm_86": _Multiprocessor(1536, 16, 1024),
    "sm_89": _Multiprocessor(1536, 24, 1024),
    "sm_90a": _Multiprocessor(2048, 32, 1024),
    "sm_100a": _Multiprocessor(2048, 32, 1024),
    "sm_120": _Multiprocessor(1536, 24, 1024),
}


class CpuProgram(Program):
    """An image linked into this process. A launch raises its fault in the queue."""

    def __init__(self, image: KernelImage, device: Device) -> None:
        self._entry = load_entry_point(image)
        self._device = device
        self._name = image.name
        self._sites = image.sites
        self._cooperative = image.contract.cooperative
        self._claim_offset = len(image.tensor_maps) * TENSOR_MAP_BYTES
        # A plan must not keep its image alive.
        self._checked = image.instrumentation and replace(image)

    def configure(self, geometry: Geometry, shared_bytes: int) -> tuple[Geometry, int]:
        if self._cooperative:
            resident = _resident_blocks(self._device, math.prod(geometry.block), shared_bytes)
            check_residency(geometry, resident, self._device, self._name)
        return geometry, shared_bytes

    def encode(self, tiling: Tiling) -> bytes:
        return bytes(TENSOR_MAP_BYTES)

    def claim_address(self, queue: Queue) -> int:
        # Each launch writes in a claim of its own, since threads may share a queue.
        return 0

    def launch(
        self, config: tuple[Geometry, int], queue: CpuQueue, buffer: ParameterBuffer
    ) -> None:
        queue.run(partial(self._run, *config, memoryview(bytes(buffer.data))))

    def _run(self, geometry: Geometry, shared_bytes: int, data: memoryview) -> None:
        record: Any = np.zeros((), fault_record.RECORD)
        claim = np.array((0, address_of(record), 0), fault_record.CLAIM)
        waiting = np.zeros(len(self._sites) + 1, np.uint32)
        parameters = aligned_bytes(len(data))
        parameters[:] = data
        parameters[self._claim_offset :][:8].view(np.uint64)[0] = address_of(claim)

        launch: Any = np.zeros((), cpu_entry.LAUNCH)
        launch["grid"], launch["block"] = geometry.grid, geometry.block
        launch["cluster"], launch["shared_bytes"] = geometry.cluster, shared_bytes
        launch["resident"] = math.prod(geometry.grid if self._cooperative else geometry.cluster)
        launch["waiting"] = address_of(waiting)
        addresses = address_of(parameters), address_of(launch)
        session = self._checked and Session(self._checked, geometry, data, claim)
        launch["session"] = session.address if session else 0

        for first, count in self._slices(geometry):
            launch["first"], launch["count"] = first, count
            status = self._entry(*addresses)
            # Garbage that a race let a thread read may be why it failed, so that comes first.
            if session:
                session.raise_report()
            # A thread that failed can leave the others waiting for it, so its fault comes first.
            if record["ready"]:
                raise fault_exception(self._name, self._sites, record)
            if status == Status.DEADLOCK:
                raise deadlock_error(self._name, self._sites, waiting.tolist())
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


def _resident_blocks(device: Device, threads: int, shared_bytes: int) -> int:
    unit = _MULTIPROCESSORS[device.arch]
    by_threads = unit.threads // (threads + -threads % WARP_SIZE)
    capacity = device.max_shared_bytes + unit.reserved_shared_bytes
    by_shared = capacity // max(shared_bytes + unit.reserved_shared_bytes, 1)
    return device.sm_count * min(unit.blocks, by_threads, by_shared)
