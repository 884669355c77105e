"""The CPU device's memory and its one queue, on which work is done as it is submitted."""

import ctypes
import time
from functools import cache
from typing import Any

import numpy as np

from oxide.runtime.abi import ARCHITECTURES, KernelImage
from oxide.runtime.arrays.layout import c_layout
from oxide.runtime.arrays.raw import address_of, aligned_bytes, array_at
from oxide.runtime.backend import SPARE_BYTES, Backend, Marker, Program, Queue
from oxide.runtime.cpu.program import CpuProgram
from oxide.runtime.errors import LaunchError
from oxide.runtime.hardware import Device

_DEFAULT_ARCH = "sm_90a"
_SM_COUNT = 4


class _Instant(Marker):
    def __init__(self) -> None:
        self._time = time.perf_counter()

    def reached(self) -> bool:
        return True

    def wait(self) -> None:
        """The work was done before the marker was made."""

    def seconds_until(self, later: "_Instant") -> float:
        return later._time - self._time


class _ImmediateQueue(Queue):
    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        ctypes.memmove(address, host_address, nbytes)

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        ctypes.memmove(host_address, address, nbytes)

    def fill(self, address: int, element: bytes, count: int) -> None:
        if len(set(element)) == 1:
            ctypes.memset(address, element[0], count * len(element))
        else:
            value = np.frombuffer(element, f"V{len(element)}")
            array_at(address, c_layout(value.dtype, (count,)))[...] = value

    def mark(self) -> Marker:
        return _Instant()

    def follow(self, earlier: Any) -> None:
        """No work is ever pending."""

    def hold(self, objects: object) -> None:
        """No work is ever pending."""

    def drain(self) -> None:
        """No work is ever pending."""

    def raise_fault(self) -> None:
        """The launch itself has raised it."""


class _CpuBackend(Backend):
    def __init__(self) -> None:
        self._allocations: dict[int, object] = {}
        self.default_queue = _ImmediateQueue()
        self.spare_address = self.allocate(SPARE_BYTES, self.default_queue)
        self.default_queue.fill(self.spare_address, b"\0", SPARE_BYTES)

    def load(self, image: KernelImage, device: Device) -> Program:
        return CpuProgram(image, device)

    def allocate(self, nbytes: int, queue: Queue) -> int:
        storage = aligned_bytes(nbytes)
        address = address_of(storage)
        self._allocations[address] = storage
        return address

    def free(self, address: int, queue: Queue, exported: bool) -> None:
        del self._allocations[address]

    def acquire_queue(self) -> Queue:
        return self.default_queue

    def release_queue(self, queue: Queue) -> None:
        """Every stream shares the one queue."""

    def queue_for(self, handle: int) -> Queue:
        if handle:
            raise LaunchError("the launch is on the CPU device, but was given a CUDA stream")
        return self.default_queue

    def synchronize(self) -> None:
        """No work is ever pending."""


def _make_devices() -> dict[str, Device]:
    backend = _CpuBackend()
    devices = {
        f"cpu:{arch}": Device(
            "cpu" if arch == _DEFAULT_ARCH else f"cpu:{arch}",
            name=f"CPU model of {arch}",
            arch=arch,
            ordinal=None,
            sm_count=_SM_COUNT,
            max_shared_bytes=chip.max_shared_bytes,
            open_backend=lambda: backend,
        )
        for arch, chip in ARCHITECTURES.items()
    }
    return {"cpu": devices[f"cpu:{_DEFAULT_ARCH}"], **devices}


CPU_DEVICES = _make_devices()
"""Every spelling of the CPU device. They model different chips over the same memory."""


@cache
def model_of(device: Device) -> Device:
    """The CPU device that takes the same launches as `device`, with as many multiprocessors."""
    if not device.is_gpu:
        return device
    return Device(
        f"the CPU's model of {device}",
        name=f"CPU model of {device.name}",
        arch=device.arch,
        ordinal=None,
        sm_count=device.sm_count,
        max_shared_bytes=device.max_shared_bytes,
        open_backend=lambda: CPU_DEVICES["cpu"]._backend,
    )
