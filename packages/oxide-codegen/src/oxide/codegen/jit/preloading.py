"""Loads LLVM's shared library on another core, while the first kernel is translated.

The thread makes one native call and imports nothing. Python code on it would gain nothing, since it
would wait for the GIL after each file that it read.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator

import llvmlite


@contextlib.contextmanager
def loading_llvm() -> Iterator[None]:
    """Needs the compiler's lock, which keeps a fork or the exit waiting until the thread has ended.

    A failure is ignored, since importing llvmlite's bindings will meet it again.
    """
    thread = None
    if sys.platform == "linux" and "llvmlite.binding" not in sys.modules:
        path = os.fsencode(os.path.join(llvmlite.__path__[0], "binding", "libllvmlite.so"))
        with contextlib.suppress(AttributeError, RuntimeError):  # No `dlopen`, or no new threads.
            # `ctypes.CDLL(path)` would hold the GIL.
            dlopen, arguments = ctypes.CDLL(None).dlopen, (path, os.RTLD_NOW | ctypes.DEFAULT_MODE)
            starting = threading.Thread(target=dlopen, args=arguments, name="oxide-llvm")
            starting.start()
            thread = starting
    try:
        yield
    finally:
        if thread is not None:
            thread.join()
