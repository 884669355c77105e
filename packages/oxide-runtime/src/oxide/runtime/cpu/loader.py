"""Linking native object files into this process with LLVM's ORC JIT."""

import contextlib
import ctypes
import importlib
import itertools
import sys
from functools import cache
from typing import Any

from oxide.runtime import process_locks
from oxide.runtime.abi import KernelImage
from oxide.runtime.errors import DeviceError

_EntryPoint = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)

_library_numbers = itertools.count()  # ORC never lets a library's name be used again


def load_entry_point(image: KernelImage) -> Any:
    """Return the image's entry point as a function that keeps its code loaded.

    Raises:
        DeviceError: llvmlite is not installed, or the image cannot be linked.
    """
    if image.format != "object":
        raise DeviceError(f"kernel {image.name} is {image.format}, which the CPU device cannot run")
    with process_locks.linker:
        llvm, jit = _start_jit()
        builder = llvm.JITLibraryBuilder().add_object_img(image.code).add_current_process()
        if image.instrumentation is not None:
            builder.add_object_img(image.instrumentation.library)
        try:
            library = builder.export_symbol(image.symbol).link(
                jit, f"oxide{next(_library_numbers)}"
            )
        except RuntimeError as error:
            raise DeviceError(f"cannot load kernel {image.name} on the CPU: {error}") from None
    entry: Any = _EntryPoint(library[image.symbol])
    entry.library = library
    return entry


@cache
def _start_jit() -> tuple[Any, Any]:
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
    # The older linker maps each section apart, and aborts if two land over 2 GiB from each other.
    return llvm, llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
