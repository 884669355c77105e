"""Enumerating, naming and choosing devices. `cuda` needs cuda-bindings, so is imported lazily."""

import os
import re
import sys
import warnings
from functools import cache, partial
from typing import Any, NamedTuple

from oxide.runtime import process_locks
from oxide.runtime.abi import ARCHITECTURES
from oxide.runtime.backend import Backend, Device
from oxide.runtime.cpu.backend import CPU_DEVICES
from oxide.runtime.errors import DeviceError
from oxide.runtime.symbolic import TRACER


def device(name: str | Device) -> Device:
    """Return the device called `"cuda"`, `"cuda:N"`, `"cpu"` or `"cpu:ARCH"`.

    It may be a `torch.device`. One with no index is PyTorch's current GPU. Raises `DeviceError` if
    there is no such usable device, and `TypeError` if `name` is neither a string nor a device.
    """
    if isinstance(name, Device):
        return name
    if isinstance(name, getattr(sys.modules.get("torch"), "device", ())):
        name = _torch_device_name(name)
    if not isinstance(name, str):
        raise TypeError(f"a device is a string such as 'cuda:0' or 'cpu', not {name!r}")
    if name in CPU_DEVICES:
        return CPU_DEVICES[name]
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", name):
        return gpu(int(match[1] or 0))
    raise DeviceError(
        f"there is no device {name!r}; write 'cuda', 'cuda:N', 'cpu', "
        f"or 'cpu:' and one of {', '.join(ARCHITECTURES)}"
    )


Device._look_up = device


def _torch_device_name(place: Any) -> str:
    cuda = sys.modules["torch"].cuda
    if place.type == "cuda" and place.index is None and cuda.is_initialized():
        return f"cuda:{cuda.current_device()}"
    return "cpu" if place.type == "cpu" else str(place)


def gpu(ordinal: int) -> Device:
    """Return the GPU with this CUDA device number, or raise `DeviceError` with the reason."""
    found = list_gpus()
    if ordinal not in found.gpus:
        reason = found.unusable.get(ordinal, found.absence)
        raise DeviceError(f"cannot use cuda:{ordinal}: {reason}")
    return found.gpus[ordinal]


def devices() -> list[Device]:
    """Return every usable GPU, then the CPU device."""
    return [*list_gpus().gpus.values(), CPU_DEVICES["cpu"]]


def default_device() -> Device:
    """Return the device named by `OXIDE_DEVICE`, else the first GPU, else the CPU device.

    Warns, once, if a GPU is present but cannot be used. Raises `DeviceError` if `OXIDE_DEVICE`
    names no usable device.
    """
    if tracer := TRACER.get():
        traced: Device = tracer.device
        return traced
    name = os.environ.get("OXIDE_DEVICE")
    if not name:
        return _first_device()
    try:
        return device(name)
    except DeviceError as error:
        raise DeviceError(f"OXIDE_DEVICE={name}: {error}") from None


@cache
def _first_device() -> Device:
    first = devices()[0]
    if not first.is_gpu and (reason := list_gpus().unusable.get(0)):
        warnings.warn(
            f"Oxide is using the CPU device because it cannot use the GPU: {reason}. "
            "Set OXIDE_DEVICE=cpu to silence this warning.",
            RuntimeWarning,
            stacklevel=3,
        )
    return first


OPEN_BACKENDS: dict[int, Backend] = {}
"""The back end of each GPU that has been used, by CUDA device number."""


class GpuList(NamedTuple):
    """The GPUs that the driver reported, by CUDA device number."""

    gpus: dict[int, Device]
    unusable: dict[int, str]
    """Why a GPU that is present cannot be used."""
    absence: str
    """The reason to give when any other number is asked for."""
    has_driver: bool = False
    """Whether the driver started. If not, `absence` says why."""


def list_gpus() -> GpuList:
    """Start the driver, the first time, and list the GPUs. No context is created."""
    with process_locks.driver:
        return _list_gpus()


def runnable_architectures(capability: tuple[int, int]) -> list[str]:
    """Return the architectures whose PTX runs on a chip, with the best last."""
    return [name for name, chip in ARCHITECTURES.items() if chip.runs_on(capability)]


@cache
def _list_gpus() -> GpuList:
    try:
        from oxide.runtime.cuda import driver
    except ImportError as error:
        return _without_driver(f"the cuda-bindings package cannot be imported ({error})")
    try:
        count = driver.start()
    except DeviceError as error:
        return GpuList({}, {0: str(error)}, str(error))
    except Exception as error:
        # Each release of the bindings has its own exception for a missing driver library.
        first_line = str(error).partition("\n")[0]
        return _without_driver(f"the NVIDIA driver cannot be loaded ({first_line})")

    found = GpuList({}, {}, f"the driver sees {count} GPU{'s' * (count != 1)}", has_driver=True)
    for ordinal in range(count):
        try:
            found.gpus[ordinal] = _describe(ordinal)
        except DeviceError as error:
            found.unusable[ordinal] = str(error)
    return found


def _without_driver(reason: str) -> GpuList:
    from pathlib import Path  # It would add a tenth to the runtime's import.

    present = any(Path("/dev").glob("nvidia[0-9]*"))
    return GpuList({}, {0: reason} if present else {}, reason)


def _describe(ordinal: int) -> Device:
    from oxide.runtime.cuda.driver import device_attribute, device_name

    name, read = device_name(ordinal), partial(device_attribute, ordinal)
    major, minor = read("COMPUTE_CAPABILITY_MAJOR"), read("COMPUTE_CAPABILITY_MINOR")
    runnable = runnable_architectures((major, minor))
    if not runnable:
        oldest = next(iter(ARCHITECTURES))
        raise DeviceError(f"{name} is sm_{major}{minor}; Oxide needs {oldest} or newer")
    arch = os.environ.get("OXIDE_CUDA_ARCH") or runnable[-1]
    if arch not in runnable:
        raise DeviceError(f"OXIDE_CUDA_ARCH={arch}, but {name} runs only {', '.join(runnable)}")
    if not read("MEMORY_POOLS_SUPPORTED"):
        raise DeviceError(f"the driver offers no memory pools on {name}")
    return Device(
        f"cuda:{ordinal}",
        name=name,
        arch=arch,
        ordinal=ordinal,
        sm_count=read("MULTIPROCESSOR_COUNT"),
        max_shared_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        open_backend=partial(_open, ordinal),
        capability=(major, minor),
    )


def _open(ordinal: int) -> Backend:
    with process_locks.driver:
        # Imported under the lock, so that a forked child never sees it half imported.
        from oxide.runtime.cuda.backend import CudaBackend

        if ordinal not in OPEN_BACKENDS:
            OPEN_BACKENDS[ordinal] = CudaBackend(ordinal, lambda other: gpu(other)._backend)
        return OPEN_BACKENDS[ordinal]
