"""`Device`, and the interface that the CPU and CUDA back ends implement.

A `Backend` owns a memory space, its `Queue`s (streams) and its `Program`s (loaded kernels). A
parameter that is typed `Any` takes an object of the same back end: its queue, marker or config.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Final, Literal

from oxide.runtime.abi import ARCHITECTURES, KernelImage
from oxide.runtime.commands import Geometry, ParameterBuffer, StridedCopy, TensorMapFields

PER_THREAD_STREAM = 2
"""The CUDA stream handle that means the calling thread's own default stream."""

MemoryKind = Literal["device", "pinned", "managed"]

PROFILE_FOLDER = os.environ.get("OXIDE_PROFILE")
"""Where `oxide profile` has asked this process to record its launches."""

PROFILING = ContextVar("oxide_profile", default=bool(PROFILE_FOLDER))
"""Whether they are being recorded now. A tuner turns it off, since it would change its timings."""


class Marker(ABC):
    """A recorded event: a point in a queue's work."""

    @abstractmethod
    def reached(self) -> bool:
        """Say whether all the work before this point is done."""

    @abstractmethod
    def wait(self) -> None:
        """Block until all the work before this point is done."""

    @abstractmethod
    def seconds_until(self, later: Any) -> float:
        """Return the time from this point to a later one. Both must have been reached."""


class Queue(ABC):
    """A device's stream: work runs in the order it was submitted."""

    permanent: bool = True
    """False for another library's stream, which may be destroyed as soon as our call returns."""

    @abstractmethod
    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        """Copy to the device. The source must not change until the queue has drained."""

    def upload_now(self, address: int, host_address: int, nbytes: int) -> None:
        """Upload and wait, even while another library captures some other stream."""
        self.upload(address, host_address, nbytes)
        self.drain()

    @abstractmethod
    def download(self, host_address: int, address: int, nbytes: int) -> None:
        """Copy to the host. The data is there once the queue has drained."""

    @abstractmethod
    def copy(self, address: int, source: int, plan: StridedCopy) -> None:
        """Copy between two arrays on the device, which do not overlap."""

    def copy_from_peer(self, address: int, source: int, peer: Any, nbytes: int) -> None:
        """Copy from another GPU. `peer` is any queue on that GPU."""
        raise NotImplementedError("only a GPU has peers")

    @abstractmethod
    def fill(self, address: int, element: bytes, count: int) -> None:
        """Write `count` copies of `element`."""

    @abstractmethod
    def mark(self, spare: Any = None) -> Marker:
        """Record an event after the work submitted so far, perhaps by reusing a `spare` marker."""

    @abstractmethod
    def wait_for(self, earlier: Any) -> None:
        """Make later work wait for a marker, or for another queue's work so far."""

    @abstractmethod
    def keep_alive(self, objects: object) -> None:
        """Keep `objects` alive until the work submitted so far is done."""

    def is_known_idle(self) -> bool:
        """Say, without asking a driver, whether all the work is done."""
        return False

    def multiprocessors(self, device: Device) -> int:
        """Return how many of the device's multiprocessors work on this queue can use."""
        return device.sm_count

    def is_capturing(self) -> bool:
        """Say whether another library is capturing this stream into a CUDA graph."""
        return False

    @abstractmethod
    def drain(self) -> None:
        """Block until the work submitted so far is done."""

    def has_fault(self) -> bool:
        """Say whether `raise_fault` would raise, and leave the exception to it."""
        return False

    @abstractmethod
    def raise_fault(self) -> None:
        """Raise, once, the exception of a kernel that has failed on this queue."""

    def synchronize(self) -> None:
        """Drain the queue, then raise its fault if it has one."""
        self.drain()
        self.raise_fault()


class Program(ABC):
    """A kernel image loaded on a device."""

    @abstractmethod
    def configure(self, geometry: Geometry, shared_bytes: int) -> Any:
        """The config for a geometry within the chip's limits; `LaunchError` if it cannot run."""

    @abstractmethod
    def encode(self, fields: TensorMapFields) -> bytes:
        """Encode a TMA descriptor."""

    @abstractmethod
    def fault_flag_address(self, queue: Any) -> int:
        """Return the address of the fault flag that a launch on `queue` takes."""

    @abstractmethod
    def launch(self, config: Any, queue: Any, buffer: ParameterBuffer) -> None:
        """Run the kernel. The buffer may be reused as soon as this returns."""

    def bind(self, config: Any, queue: Any, buffer: ParameterBuffer) -> Callable[[], tuple[int]]:
        """Return a function that repeats this launch with the least host time.

        It returns `(status,)`. On a nonzero status nothing has run, and the caller falls back to
        `launch`, which retries or raises.
        """

        def start() -> tuple[int]:
            self.launch(config, queue, buffer)
            return (0,)

        return start


class Backend(ABC):
    """One memory space, with its queues."""

    default_queue: Queue
    spare_address: int
    libraries: tuple[Callable[[], Queue], ...] = ()
    """For each other library in use, a function that returns its current stream."""

    @abstractmethod
    def load(self, image: KernelImage, device: Device) -> Program:
        """Make an image ready to launch. Raises `DeviceError` if the device cannot load it."""

    def start_loading(self, image: KernelImage) -> None:  # noqa: B027
        """Begin the slow part of `load` on another core, if there is one. It never raises."""

    @abstractmethod
    def allocate(self, nbytes: int, queue: Any, kind: MemoryKind) -> int:
        """Allocate in stream order on `queue`, and return the address. Raises `MemoryError`."""

    @abstractmethod
    def free(self, address: int, writer: Any, readers: Iterable[Any], exported: bool) -> None:
        """Free memory after the work on `writer` and `readers`. Safe to call from a finalizer.

        `exported` memory may be in use on unknown streams, and so waits for the whole device.
        """

    def release_memory(self) -> None:  # noqa: B027 (only a GPU keeps any)
        """Return the pool's free memory to the driver."""

    @abstractmethod
    def build_graph(self, enqueue: Callable[[Queue], None]) -> Callable[[Any], None]:
        """Return a function that submits the same work as `enqueue`, as one graph if possible."""

    @abstractmethod
    def acquire_queue(self) -> Queue:
        """Return an idle queue for a new `Stream`."""

    @abstractmethod
    def release_queue(self, queue: Any) -> None:
        """Take back a queue from `acquire_queue`. Safe to call from a finalizer."""

    @abstractmethod
    def queue_for(self, handle: int) -> Queue:
        """Return the queue of a CUDA stream handle. Raises `LaunchError` for another device's."""

    def any_queue_for(self, handle: int) -> Queue:
        """As `queue_for`, but accept any GPU's stream. For use with `wait_for` only."""
        return self.queue_for(handle)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for every queue, then raise one fault if there is any."""


_FEATURES = frozenset[str]().union(*(chip.features for chip in ARCHITECTURES.values()))


@dataclass(frozen=True)
class DeviceInfo:
    """What a plan may depend on of a device, as a plain value. The device need not be present.

    `arch` is an architecture such as `"sm_90a"`, or this raises `ValueError`. `sm_count` counts the
    multiprocessors. `max_shared_bytes` is the limit for one block, by default the architecture's.
    `is_gpu` is false for the CPU device, which still equals the GPU that it models.
    """

    arch: str
    sm_count: int
    max_shared_bytes: int = 0
    is_gpu: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if self.arch not in ARCHITECTURES:
            raise ValueError(f"unknown architecture {self.arch!r}; choose from {[*ARCHITECTURES]}")
        if not self.max_shared_bytes:
            object.__setattr__(self, "max_shared_bytes", ARCHITECTURES[self.arch].max_shared_bytes)

    def has(self, feature: str) -> bool:
        """As `Device.has`."""
        if feature not in _FEATURES:
            raise ValueError(f"unknown feature {feature!r}; choose from {sorted(_FEATURES)}")
        return feature in ARCHITECTURES[self.arch].features


class Device:
    """A GPU, or the CPU device that models one. Get one from `rt.device`; each is a singleton.

    Attributes:
        name: The GPU's marketing name, or a description of the CPU device.
        arch: The newest architecture whose code the chip runs, such as `"sm_90a"`, unless
            `OXIDE_CUDA_ARCH` names an older one. Its features and limits apply.
        target: What kernels are compiled for: `arch` on a GPU, `"cpu:" + arch` on the CPU.
        is_gpu: False for the CPU device.
        sm_count: The number of multiprocessors.
        max_shared_bytes: The most shared memory that one block may use.
    """

    _look_up: ClassVar[Callable[[str], Device]]
    """Set by `discovery`. A device is a singleton, so it is pickled and copied as a lookup."""

    def __init__(
        self,
        spelling: str,
        *,
        name: str,
        arch: str,
        ordinal: int | None,
        sm_count: int,
        max_shared_bytes: int,
        open_backend: Callable[[], Backend],
        capability: tuple[int, int] | None = None,
    ) -> None:
        self.name: Final = name
        self.arch: Final = arch
        self.is_gpu: Final = ordinal is not None
        self.target: Final = arch if self.is_gpu else f"cpu:{arch}"
        self.sm_count: Final = sm_count
        self.max_shared_bytes: Final = min(max_shared_bytes, ARCHITECTURES[arch].max_shared_bytes)
        # The real chip's, even under `OXIDE_CUDA_ARCH`. It decides which cubins can be loaded.
        self._capability = capability or ARCHITECTURES[arch].capability
        self._spelling = spelling
        self._ordinal = ordinal
        self._open_backend = open_backend

    def has(self, feature: str) -> bool:
        """Say whether the chip has a feature, such as `"tma"` or `"wgmma"`.

        Raises `ValueError` if no architecture has a feature of that name.
        """
        return self.info.has(feature)

    @property
    def info(self) -> DeviceInfo:
        """The description of this device that plans are made for."""
        return DeviceInfo(self.arch, self.sm_count, self.max_shared_bytes, self.is_gpu)

    @cached_property
    def _backend(self) -> Backend:
        # Opened on first use, because a context costs memory on a GPU that is merely listed.
        return self._open_backend()

    def _shares_memory_with(self, other: Device) -> bool:
        return self._ordinal == other._ordinal

    def __str__(self) -> str:
        return self._spelling

    def __repr__(self) -> str:
        chip = f"{self.name}, {self.arch}" if self.is_gpu else self.name
        return f"<Device {self._spelling}: {chip}, {self.sm_count} SMs>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device._look_up, (self._spelling,)
