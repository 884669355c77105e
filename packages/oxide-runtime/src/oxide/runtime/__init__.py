"""Devices, memory, streams and launches. Importing this never starts the CUDA driver."""

import sys

from oxide.runtime import symbolic
from oxide.runtime.arrays.copying import copy, copy_async, lend
from oxide.runtime.arrays.creation import (
    as_result,
    asarray,
    empty,
    empty_like,
    empty_managed,
    empty_pinned,
    full,
    zeros,
    zeros_like,
)
from oxide.runtime.arrays.device_array import DeviceArray
from oxide.runtime.arrays.placeholder import placeholder, placeholder_like, substitute
from oxide.runtime.backend import Device, DeviceInfo
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.bundles.bundle import Bundle, load
from oxide.runtime.discovery import default_device, device, devices
from oxide.runtime.errors import (
    AliasError,
    BundleError,
    CaptureError,
    DeadlockError,
    DeviceError,
    LaunchError,
    OxideError,
    RaceError,
)
from oxide.runtime.graphs import Graph, capture
from oxide.runtime.interop.adapters import view
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.launch import Launch
from oxide.runtime.launching.routine import Routine
from oxide.runtime.ordering import multiprocessors
from oxide.runtime.scope import check, current_device, debug, is_capturing
from oxide.runtime.streams import Event, Stream, release_memory, synchronize
from oxide.runtime.views import ArrayView

__all__ = [
    "AliasError",
    "ArrayView",
    "BoundedCache",
    "Bundle",
    "BundleError",
    "CaptureError",
    "DeadlockError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "Event",
    "Graph",
    "Launch",
    "LaunchError",
    "OxideError",
    "RaceError",
    "Routine",
    "Stream",
    "as_result",
    "asarray",
    "capture",
    "check",
    "copy",
    "copy_async",
    "current_device",
    "debug",
    "default_device",
    "device",
    "devices",
    "empty",
    "empty_like",
    "empty_managed",
    "empty_pinned",
    "full",
    "is_capturing",
    "lend",
    "load",
    "multiprocessors",
    "placeholder",
    "placeholder_like",
    "release_memory",
    "substitute",
    "symbolic",
    "synchronize",
    "untraced",
    "view",
    "zeros",
    "zeros_like",
]

untraced(sys.modules[__name__])
