"""The locks on state that the whole process shares, which a fork and the exit both wait for.

A child would otherwise inherit a lock that no thread of its own will release, and a daemon thread
would still be inside LLVM while the exit tears that down.
"""

import atexit
import os
import sys
import threading
from typing import Any

compiler = threading.RLock()
"""Covers LLVM's options, the recursion limit and the pause in garbage collection."""
driver = threading.RLock()
"""Covers starting the CUDA driver and opening a GPU."""
linker = threading.RLock()
"""Covers linking code for the CPU device."""
stack_size = threading.RLock()
"""Covers the size of new threads' stacks."""

_PATIENCE_AT_EXIT = 30

_held = threading.local()


def _in_order() -> list[Any]:
    """A thread that holds one may take those after it. llvmlite's finalizers take its own alone."""
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    llvm = getattr(getattr(library, "_lock", None), "_lock", None)
    return [compiler, driver, linker, stack_size, *([llvm] if llvm else [])]


def _before_fork() -> None:
    _held.locks = []
    for lock in _in_order():
        lock.acquire()
        _held.locks.append(lock)


def _after_fork() -> None:
    while _held.locks:
        _held.locks.pop().release()


class _LastAtExit:
    """Takes the locks for good. Other exit handlers may still need threads that compile, so this
    acts when `atexit` lets go of it, which is once they have all run."""

    is_exiting = False

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:
            for lock in _in_order():
                lock.acquire(timeout=_PATIENCE_AT_EXIT)


atexit.register(_LastAtExit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
