"""Linking native object files into this process with LLVM's ORC JIT."""

import contextlib
import ctypes
import importlib
import itertools
import sys
import weakref
from functools import cache, lru_cache
from typing import Any

from oxide.runtime import process_locks
from oxide.runtime.abi import KernelImage
from oxide.runtime.errors import DeviceError

_EntryPoint = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)

_library_numbers = itertools.count()  # ORC never lets a library's name be used again
_LIBRARIES_PER_JIT = 16
"""A JIT keeps 10 KB for each library that it has ever had, until it is freed itself."""


def load_entry_point(image: KernelImage) -> Any:
    """Return the image's entry point as a function that keeps its code loaded.

    Raises:
        DeviceError: llvmlite is not installed, or the image cannot be linked.
    """
    if image.format != "object":
        raise DeviceError(f"kernel {image.name} is {image.format}, which the CPU device cannot run")
    with process_locks.linker:
        llvm, number = _start_llvm(), next(_library_numbers)
        jit = _jit(number // _LIBRARIES_PER_JIT)
        builder = llvm.JITLibraryBuilder().add_object_img(image.code).add_current_process()
        if image.instrumentation is not None:
            builder.add_object_img(image.instrumentation.library)
        try:
            library = builder.export_symbol(image.symbol).link(jit, f"oxide{number}")
        except RuntimeError as error:
            raise DeviceError(f"cannot load kernel {image.name} on the CPU: {error}") from None
    entry: Any = _EntryPoint(library[image.symbol])
    weakref.finalize(entry, _unload, library, jit).atexit = False
    return entry


def _unload(library: Any, jit: Any) -> None:
    """`jit` must outlive `library`, and the garbage collector would free them in any order."""
    library.close()


@lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    # The older linker maps each section apart, and aborts if two land over 2 GiB from each other.
    return _start_llvm().create_lljit_compiler(use_jit_link=sys.platform != "win32")


@cache
def _start_llvm() -> Any:
    try:
        llvm = importlib.import_module("llvmlite.binding")
    except ImportError as error:
        raise DeviceError(
            "the CPU device needs llvmlite to run kernels; install oxide-runtime[cpu]"
        ) from error
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Only glibc keeps the math functions apart from the C library, and perhaps not global.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libm.so.6", mode=ctypes.RTLD_GLOBAL)
    return llvm
