"""The CPU back end, and its devices: one for each GPU architecture that it can model."""

from collections.abc import Callable, Iterable
from functools import cache

from oxide.runtime import process_locks
from oxide.runtime.abi import ARCHITECTURES, KernelImage
from oxide.runtime.abi.parameters import SPARE_BYTES
from oxide.runtime.backend import Backend, Device, MemoryKind, Program, Queue
from oxide.runtime.cpu.queue import CpuQueue, WorkerQueue, wait_for_workers
from oxide.runtime.errors import LaunchError
from oxide.runtime.layout import address_of, aligned_bytes

_DEFAULT_ARCH = "sm_90a"
_SM_COUNT = 4


class _CpuBackend(Backend):
    def __init__(self) -> None:
        self._allocations: dict[int, object] = {}
        self.default_queue = CpuQueue()
        self.spare_address = self.allocate(SPARE_BYTES, self.default_queue, "device")
        self.default_queue.fill(self.spare_address, b"\0", SPARE_BYTES)

    def load(self, image: KernelImage, device: Device) -> Program:
        # Slow to import and not needed on a GPU. The lock keeps a fork from seeing it half done.
        with process_locks.linker:
            from oxide.runtime.cpu.program import CpuProgram

        return CpuProgram(image, device)

    def allocate(self, nbytes: int, queue: Queue, kind: MemoryKind) -> int:
        storage = aligned_bytes(nbytes)
        address = address_of(storage)
        self._allocations[address] = storage
        return address

    def free(self, address: int, writer: Queue, readers: Iterable[Queue], exported: bool) -> None:
        storage = self._allocations.pop(address)
        for queue in (writer, *readers):
            queue.keep_alive(storage)

    def build_graph(self, enqueue: Callable[[Queue], None]) -> Callable[[Queue], None]:
        return enqueue

    def acquire_queue(self) -> Queue:
        return WorkerQueue()

    def release_queue(self, queue: Queue) -> None:
        """There is nothing to release: an idle queue has no thread."""

    def queue_for(self, handle: int) -> Queue:
        if handle:
            raise LaunchError("the work is on the CPU device, but was given a CUDA stream")
        return self.default_queue

    def synchronize(self) -> None:
        for queue in wait_for_workers():
            queue.raise_fault()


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
"""The CPU devices by name. They model different chips, and share one memory space."""


@cache
def model_of(device: Device) -> Device:
    """Return a CPU device with the features, limits and multiprocessor count of `device`."""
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
