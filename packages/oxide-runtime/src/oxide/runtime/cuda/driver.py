"""Calling the CUDA driver: errors, the current context, and fork."""

import ctypes
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

from oxide.runtime.errors import DeviceError

cu: Any = importlib.import_module("cuda.bindings.driver")

_FORK_ADVICE = (
    "CUDA cannot be used in a process forked after the driver started; "
    "use multiprocessing's 'spawn' start method"
)

# Versions of the driver, as `cuDriverGetVersion` gives them.
_OLDEST_DRIVER = 12000
_GREEN_CONTEXTS_SINCE = 12040
_ELAPSED_TIME_V2_SINCE = 12080

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_SM_RESOURCE = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
_NOT_SUPPORTED = cu.CUresult.CUDA_ERROR_NOT_SUPPORTED

_contexts: list["Context"] = []
_started_by: int | None = None


class DriverError(DeviceError):
    """A driver call failed with the `CUresult` in `status`."""

    status: Any = None


def checked(function: Callable[..., Any], *args: Any) -> Any:
    """Call the driver, and return its result if it has one. Raises `DriverError`."""
    status, *results = function(*args)
    if status:
        raise failure(function.__name__, status)
    return results[0] if results else None


def failure(action: str, status: Any) -> DriverError:
    """Build the error for a `CUresult`."""
    text = (cu.cuGetErrorString(status)[1] or b"unknown error").decode()
    error = DriverError(f"{action} failed with {status.name}: {text}")
    error.status = status
    return error


def start() -> int:
    """Initialise the driver, and return the number of GPUs. Raises `DeviceError`."""
    global _started_by
    (status,) = cu.cuInit(0)
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError(f"the driver did not start. {_FORK_ADVICE}")
    if status:
        raise failure("cuInit", status)
    _started_by = os.getpid()
    # The bindings resolve each function separately, so they may be newer than the driver.
    if checked(cu.cuDriverGetVersion) < _OLDEST_DRIVER:
        raise DeviceError(
            f"the driver supports CUDA {version()}, and Oxide needs 12.0; update the NVIDIA driver"
        )
    return int(checked(cu.cuDeviceGetCount))


def version() -> str:
    """Return the newest CUDA version that the driver supports, such as `"13.0"`."""
    number = checked(cu.cuDriverGetVersion)
    return f"{number // 1000}.{number % 1000 // 10}"


def device_name(ordinal: int) -> str:
    """Return a GPU's marketing name."""
    name: bytes = checked(cu.cuDeviceGetName, 256, checked(cu.cuDeviceGet, ordinal))
    return name.partition(b"\0")[0].decode()


def device_attribute(ordinal: int, name: str) -> int:
    """Read `CU_DEVICE_ATTRIBUTE_<name>`."""
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute, attribute, checked(cu.cuDeviceGet, ordinal)))


def ordinal_of_pointer(address: int) -> int:
    """Return the number of the GPU that holds an address. Raises `DeviceError`."""
    _refuse_after_fork()
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(checked(cu.cuPointerGetAttribute, attribute, address))


def ordinal_of_context(context: Any) -> int:
    """Return the number of a context's GPU."""
    checked(cu.cuCtxPushCurrent, context)
    try:
        return int(checked(cu.cuCtxGetDevice))
    finally:
        cu.cuCtxPopCurrent()


def ordinal_of_stream(handle: int) -> int | None:
    """Return the number of a non-default stream's GPU, or `None` if the driver cannot tell."""
    status, *context = cu.cuStreamGetCtx(handle)
    return None if status or not context else ordinal_of_context(*context)


def elapsed_time(start: Any, end: Any) -> tuple[Any, float]:
    """Call `cuEventElapsedTime`. The CUDA 13 bindings wrap only its v2, which needs CUDA 12.8."""
    if checked(cu.cuDriverGetVersion) >= _ELAPSED_TIME_V2_SINCE:
        result: tuple[Any, float] = cu.cuEventElapsedTime(start, end)
        return result
    address = checked(cu.cuGetProcAddress, b"cuEventElapsedTime", _OLDEST_DRIVER, 0)
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(address)
    milliseconds = ctypes.c_float()
    status = function(ctypes.addressof(milliseconds), int(start), int(end))
    return cu.CUresult(status), milliseconds.value


class Context:
    """A GPU's primary context, which Oxide shares with every other CUDA library.

    Attributes:
        may_skip_push: A launch may skip `cuCtxPushCurrent`. With one GPU, the thread has either the
            right context or none, and with none the launch fails harmlessly and is retried.
        capture_lock: Held to capture a graph and to synchronise the device, since the second
            invalidates a capture.
    """

    def __init__(self, ordinal: int) -> None:
        _refuse_after_fork()
        self.ordinal = ordinal
        self.usable = True
        self.may_skip_push = checked(cu.cuDeviceGetCount) == 1
        self.capture_lock = threading.RLock()
        self.handle = checked(cu.cuDevicePrimaryCtxRetain, checked(cu.cuDeviceGet, ordinal))
        self._primary = int(self.handle)
        self._may_have_green = checked(cu.cuDriverGetVersion) >= _GREEN_CONTEXTS_SINCE
        _contexts.append(self)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the driver in this context, leaving the thread's current GPU as it was."""
        self._push()
        try:
            return checked(function, *args)
        finally:
            cu.cuCtxPopCurrent()

    def call_relaxed(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `call`, in the relaxed capture mode, so it cannot invalidate a capture in progress."""
        self._push()
        try:
            return _relaxed(function, *args)
        finally:
            cu.cuCtxPopCurrent()

    def submit(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `call`, for a function that takes a stream.

        A green context has default streams of its own. So if one is current it stays current, and
        this uses the same default stream as launches and other libraries do.
        """
        return checked(function, *args) if self._is_current() else self.call(function, *args)

    def submit_relaxed(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `call_relaxed`, for a function that takes a stream."""
        if self._is_current():
            return _relaxed(function, *args)
        return self.call_relaxed(function, *args)

    def green_multiprocessors(self, stream: Any) -> int | None:
        """Return the multiprocessors of a stream's green context, or `None` if it has none.

        It is not cached: handles are reused, and a default stream follows the current context.
        """
        if not self.usable:
            self.require_usable()
        status, *context = cu.cuStreamGetCtx(stream)
        if status == _NOT_SUPPORTED:  # How a CUDA 12 driver may answer for a green context.
            green = self.call(cu.cuStreamGetGreenCtx, stream)
            return int(self.call(cu.cuGreenCtxGetDevResource, green, _SM_RESOURCE).sm.smCount)
        if status or int(*context) in (0, self._primary) or not self._is_green(*context):
            return None
        return int(self.call(cu.cuCtxGetDevResource, *context, _SM_RESOURCE).sm.smCount)

    def _is_current(self) -> bool:
        """Say whether the thread is in this context, or in a green context of the same GPU."""
        if not self.usable:
            self.require_usable()
        current = int(checked(cu.cuCtxGetCurrent) or 0)
        return current != 0 and (current == self._primary or self._is_green(current))

    def _is_green(self, context: Any) -> bool:
        if not self._may_have_green or ordinal_of_context(context) != self.ordinal:
            return False
        checked(cu.cuCtxPushCurrent, context)
        try:
            return int(checked(cu.cuStreamGetGreenCtx, 0)) != 0
        finally:
            cu.cuCtxPopCurrent()

    def require_usable(self) -> None:
        """Raise after a fork or at exit. Call it before taking a lock that a fork may copy."""
        if not self.usable:
            _refuse_after_fork()
            if threading.current_thread().daemon:
                raise SystemExit  # End the daemon thread quietly, as the exit soon would.
            raise DeviceError("CUDA cannot be used while the interpreter is shutting down")

    def _push(self) -> None:
        if not self.usable:
            self.require_usable()
        checked(cu.cuCtxPushCurrent, self.handle)

    def adopt_thread(self) -> None:
        """Make this context current in a thread that has none, if there is only one GPU."""
        if self.may_skip_push and not int(checked(cu.cuCtxGetCurrent)):
            checked(cu.cuCtxSetCurrent, self.handle)

    def close(self) -> None:
        """Refuse all further calls."""
        self.usable = self.may_skip_push = False


def _relaxed(function: Callable[..., Any], *args: Any) -> Any:
    previous = checked(cu.cuThreadExchangeStreamCaptureMode, _RELAXED)
    try:
        return checked(function, *args)
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)


def _refuse_after_fork() -> None:
    if _started_by not in (None, os.getpid()):
        raise DeviceError(_FORK_ADVICE)


def _close_contexts() -> None:
    for context in _contexts:
        context.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_contexts)
