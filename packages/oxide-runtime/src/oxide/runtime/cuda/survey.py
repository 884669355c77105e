"""Which GPUs can be used, and why the others cannot."""

import os
from functools import cache, partial
from typing import NamedTuple

from oxide.runtime import process_locks
from oxide.runtime.abi import ARCHITECTURES
from oxide.runtime.backend import Backend
from oxide.runtime.errors import DeviceError
from oxide.runtime.hardware import Device

OPEN_BACKENDS: dict[int, Backend] = {}
"""The GPUs that have been used, by CUDA device number."""


class Survey(NamedTuple):
    """What the driver reported, by CUDA device number."""

    gpus: dict[int, Device]
    unusable: dict[int, str]
    """Why a GPU that is present cannot be used."""
    absence: str
    """Why there is no GPU with any other number."""
    has_driver: bool = False
    """Whether the driver started. If not, `absence` says why."""


def survey() -> Survey:
    """Start the driver, the first time, and list the GPUs. No context is created."""
    with process_locks.driver:
        return _survey()


def runnable_architectures(capability: tuple[int, int]) -> list[str]:
    """Return the architectures whose PTX runs on a chip, with the best last."""
    return [name for name, chip in ARCHITECTURES.items() if chip.runs_on(capability)]


@cache
def _survey() -> Survey:
    try:
        from oxide.runtime.cuda import driver
    except ImportError as error:
        return _without_driver(f"the cuda-bindings package cannot be imported ({error})")
    try:
        count = driver.start()
    except DeviceError as error:
        return Survey({}, {0: str(error)}, str(error))
    except Exception as error:
        # Each release of the bindings has its own exception for a missing driver library.
        first_line = str(error).partition("\n")[0]
        return _without_driver(f"the NVIDIA driver cannot be loaded ({first_line})")

    found = Survey({}, {}, f"the driver sees {count} GPU{'s' * (count != 1)}", has_driver=True)
    for ordinal in range(count):
        try:
            found.gpus[ordinal] = _describe(ordinal)
        except DeviceError as error:
            found.unusable[ordinal] = str(error)
    return found


def _without_driver(reason: str) -> Survey:
    from pathlib import Path  # It would add a tenth to the runtime's import.

    present = any(Path("/dev").glob("nvidia[0-9]*"))
    return Survey({}, {0: reason} if present else {}, reason)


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
        # Under the lock, since a fork must not find a module half imported.
        from oxide.runtime.cuda.backend import CudaBackend

        if ordinal not in OPEN_BACKENDS:
            OPEN_BACKENDS[ordinal] = CudaBackend(ordinal)
        return OPEN_BACKENDS[ordinal]
