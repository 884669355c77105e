"""Running the compiler and the linker on a native stack that is deep enough for them."""

import contextvars
import ctypes
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from oxide.runtime import process_locks

P = ParamSpec("P")
T = TypeVar("T")

_ENOUGH_BYTES = 7 * 2**20
"""Just under Linux's default of 8 MiB."""
_STACK_BYTES = 64 * 2**20

_measured = threading.local()


def on_deep_stack(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work`: in this thread if its stack is large enough, else in a new one that it joins."""
    if not hasattr(_measured, "size"):
        _measured.size = _stack_size()
    if _measured.size >= _ENOUGH_BYTES:
        return work(*args, **kwargs)
    results: list[T] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        _measured.size = _STACK_BYTES
        try:
            results.append(work(*args, **kwargs))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(attempt,))
    if not _start(thread):
        return work(*args, **kwargs)
    try:
        thread.join()
    finally:
        thread.join()  # Even after Ctrl-C, since the work relies on the caller's locks.
    if errors:
        raise errors.pop()
    return results[0]


def _stack_size() -> int:
    """Return the size in bytes of the calling thread's stack."""
    size = ctypes.c_size_t()
    if sys.platform == "win32":
        low = ctypes.c_size_t()
        ctypes.WinDLL("kernel32").GetCurrentThreadStackLimits(ctypes.byref(low), ctypes.byref(size))
        return size.value - low.value
    system, thread = ctypes.CDLL(None), ctypes.c_void_p(threading.get_ident())
    if sys.platform == "darwin":
        system.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return int(system.pthread_get_stacksize_np(thread))
    attributes = (ctypes.c_uint64 * 32)()
    if system.pthread_getattr_np(thread, attributes) == 0:
        system.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        system.pthread_attr_destroy(attributes)
    return size.value


def _start(thread: threading.Thread) -> bool:
    """Start a thread with a large stack. The size is process-wide, so it is restored at once."""
    with process_locks.stack_size:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:  # No thread can start, as when the interpreter is exiting.
            return False
        finally:
            threading.stack_size(usual)
    return True
