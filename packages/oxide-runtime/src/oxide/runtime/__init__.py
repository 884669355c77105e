"""Devices, memory, streams and launches. Importing this never starts the CUDA driver."""

from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.creation import asarray, empty, empty_like, full, zeros, zeros_like
from oxide.runtime.arrays.device_array import DeviceArray
from oxide.runtime.bundles.bundle import Bundle, load
from oxide.runtime.checking.switch import check
from oxide.runtime.discovery import default_device, device, devices
from oxide.runtime.errors import (
    AliasError,
    BundleError,
    DeadlockError,
    DeviceError,
    LaunchError,
    OxideError,
    RaceError,
)
from oxide.runtime.hardware import Device
from oxide.runtime.interop.adapters import view
from oxide.runtime.launching.launch import Launch
from oxide.runtime.streams import Event, Stream, current_device, synchronize

__all__ = [
    "AliasError",
    "ArrayView",
    "Bundle",
    "BundleError",
    "DeadlockError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Event",
    "Launch",
    "LaunchError",
    "OxideError",
    "RaceError",
    "Stream",
    "asarray",
    "check",
    "current_device",
    "default_device",
    "device",
    "devices",
    "empty",
    "empty_like",
    "full",
    "load",
    "synchronize",
    "view",
    "zeros",
    "zeros_like",
]
