"""Finding devices, and choosing the default one."""

import os
import re
import sys
import warnings
from functools import cache
from typing import Any

from oxide.runtime.abi import ARCHITECTURES
from oxide.runtime.cpu.backend import CPU_DEVICES
from oxide.runtime.cuda.survey import survey
from oxide.runtime.errors import DeviceError
from oxide.runtime.hardware import Device


def device(name: str | Device) -> Device:
    """Return the device called `"cuda"`, `"cuda:N"`, `"cpu"` or `"cpu:ARCH"`.

    It may be a `torch.device`. One with no index is PyTorch's current GPU.

    Raises:
        DeviceError: There is no such device, or it cannot be used.
        TypeError: `name` is neither a string nor a device.
    """
    if isinstance(name, Device):
        return name
    if isinstance(name, getattr(sys.modules.get("torch"), "device", ())):
        name = _spelling_of_torch_device(name)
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


def _spelling_of_torch_device(place: Any) -> str:
    cuda = sys.modules["torch"].cuda
    if place.type == "cuda" and place.index is None and cuda.is_initialized():
        return f"cuda:{cuda.current_device()}"
    return "cpu" if place.type == "cpu" else str(place)


def gpu(ordinal: int) -> Device:
    """Return the GPU with this CUDA device number, or raise `DeviceError` with the reason."""
    found = survey()
    if ordinal not in found.gpus:
        reason = found.unusable.get(ordinal, found.absence)
        raise DeviceError(f"cannot use cuda:{ordinal}: {reason}")
    return found.gpus[ordinal]


def devices() -> list[Device]:
    """Return every usable GPU, then the CPU device."""
    return [*survey().gpus.values(), CPU_DEVICES["cpu"]]


def default_device() -> Device:
    """Return the device named by `OXIDE_DEVICE`, else the first GPU, else the CPU device.

    Warns, once, if a GPU is present but cannot be used.

    Raises:
        DeviceError: `OXIDE_DEVICE` names no usable device.
    """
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
    if not first.is_gpu and (reason := survey().unusable.get(0)):
        warnings.warn(
            f"Oxide is using the CPU device because it cannot use the GPU: {reason}. "
            "Set OXIDE_DEVICE=cpu to silence this warning.",
            RuntimeWarning,
            stacklevel=3,
        )
    return first
