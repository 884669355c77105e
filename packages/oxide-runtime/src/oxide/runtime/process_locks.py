"""The locks on process-wide state. `fork` and interpreter exit first acquire all of them.

Otherwise a child could inherit a lock that none of its threads will release, and a daemon thread
could still be inside LLVM while the exit tears LLVM down.
"""

import atexit
import os
import sys
import threading
from typing import Any

compiler = threading.RLock()
"""Guards LLVM's options, the recursion limit and the pause in garbage collection."""
driver = threading.RLock()
"""Guards starting the CUDA driver and opening a GPU."""
linker = threading.RLock()
"""Guards linking code for the CPU device."""
stack_size = threading.RLock()
"""Guards the size of new threads' stacks."""

_EXIT_TIMEOUT_SECONDS = 30

_held = threading.local()


def _lock_order() -> list[Any]:
    """Return the locks in acquisition order. llvmlite's is last: its finalizers take no other."""
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    llvm = getattr(getattr(library, "_lock", None), "_lock", None)
    return [compiler, driver, linker, stack_size, *([llvm] if llvm else [])]


def _before_fork() -> None:
    _held.locks = []
    for lock in _lock_order():
        lock.acquire()
        _held.locks.append(lock)


def _after_fork() -> None:
    while _held.locks:
        _held.locks.pop().release()


class _LastAtExit:
    """Acquires the locks at exit, and never releases them.

    Other exit handlers may still need threads that compile. So it acts in `__del__`, which runs
    when `atexit` drops its handlers after calling them all.
    """

    is_exiting = False

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:
            for lock in _lock_order():
                lock.acquire(timeout=_EXIT_TIMEOUT_SECONDS)


atexit.register(_LastAtExit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
