"""Linking a native image into this process with LLVM's ORC JIT, and running its launches."""

import contextlib
import ctypes
import importlib
import itertools
import math
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from oxide.runtime import process_locks
from oxide.runtime.abi import ARCHITECTURES, KernelImage, cpu_entry, fault_record
from oxide.runtime.abi.cpu_entry import Status
from oxide.runtime.abi.parameters import TENSOR_MAP_BYTES
from oxide.runtime.backend import Device, Program, Queue
from oxide.runtime.checking import Session
from oxide.runtime.commands import Geometry, ParameterBuffer, TensorMapFields, check_residency
from oxide.runtime.cpu.queue import CpuQueue
from oxide.runtime.errors import DeviceError
from oxide.runtime.faults import deadlock_error, fault_exception
from oxide.runtime.host_stack import on_deep_stack
from oxide.runtime.layout import address_of

_EntryPoint = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)

_library_numbers = itertools.count()  # ORC never lets a library's name be used again
_LIBRARIES_PER_JIT = 16
"""An ORC JIT leaks 10 KB for each library until it is itself freed, so JITs are replaced often."""


def load_entry_point(image: KernelImage) -> Any:
    """The image's entry point, as a function that keeps its code loaded.

    Raises `DeviceError` if llvmlite is not installed, or the image cannot be linked.
    """
    if image.format != "object":
        raise DeviceError(f"kernel {image.name} is {image.format}, which the CPU device cannot run")
    with process_locks.linker:
        llvm, number = start_llvm(), next(_library_numbers)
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
    """Taking `jit` keeps it alive until `library` is closed. The collector might free it first."""
    library.close()


@lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    # RuntimeDyld, the older linker, aborts if it maps two sections more than 2 GiB apart.
    return start_llvm().create_lljit_compiler(use_jit_link=sys.platform != "win32")


@cache
def start_llvm() -> Any:
    try:
        llvm = importlib.import_module("llvmlite.binding")
    except ImportError as error:
        raise DeviceError(
            "the CPU device needs llvmlite to run kernels; install oxide-runtime[cpu]"
        ) from error
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # glibc has the math functions in libm, whose symbols may not be globally visible yet.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libm.so.6", mode=ctypes.RTLD_GLOBAL)
    return llvm


# A grid runs in slices of about this long, so Ctrl-C can stop even a kernel with no safepoints.
_SLICE_SECONDS = 0.02
_POINTER = struct.Struct("Q")

# The `poll` callback resumes a generator, `_handling_signals`. A plain function would run signal
# handlers on entry, outside any `try` of its own, and ctypes would swallow their exception.
_resume = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object)(next)
_POLL = ctypes.cast(_resume, ctypes.c_void_p).value


class CpuProgram(Program):
    """An image linked into this process. A launch raises its fault in the queue."""

    def __init__(self, image: KernelImage, device: Device) -> None:
        self._entry = on_deep_stack(load_entry_point, image)
        self._device = device
        self._name = image.name
        self._sites = image.sites
        self._cooperative = image.contract.cooperative
        self._flag_offset = len(image.tensor_maps) * TENSOR_MAP_BYTES
        parts = [
            ("launch", cpu_entry.LAUNCH),
            ("session", cpu_entry.SESSION),
            ("flag", fault_record.FAULT_FLAG),
            ("record", fault_record.RECORD),
            ("waiting", np.dtype((np.uint32, (len(image.sites) + 1,)))),
        ]
        self._layout = np.dtype(parts, align=True)
        self._offsets = {name: field[1] for name, field in (self._layout.fields or {}).items()}
        # A copy, because a program is cached for as long as the original image lives.
        self._checked = image.instrumentation and replace(image)

    def configure(self, geometry: Geometry, shared_bytes: int) -> tuple[Geometry, int]:
        if self._cooperative:
            chip = ARCHITECTURES[self._device.arch]
            each = chip.resident_blocks(math.prod(geometry.block), shared_bytes)
            check_residency(geometry, each * self._device.sm_count, self._device, self._name)
        return geometry, shared_bytes

    def encode(self, fields: TensorMapFields) -> bytes:
        return bytes(TENSOR_MAP_BYTES)

    def fault_flag_address(self, queue: Queue) -> int:
        # `_run` patches in a flag for each launch, since host threads may share a queue.
        return 0

    def launch(
        self, config: tuple[Geometry, int], queue: CpuQueue, buffer: ParameterBuffer
    ) -> None:
        queue.run(partial(self._run, *config, queue, memoryview(bytes(buffer.data))))

    def _run(
        self, geometry: Geometry, shared_bytes: int, queue: CpuQueue, data: memoryview
    ) -> None:
        memory: Any = np.zeros((), self._layout)
        base, at = address_of(memory), self._offsets
        parameters = bytearray(data)
        _POINTER.pack_into(parameters, self._flag_offset, base + at["flag"])
        launch, record, flag = memory["launch"], memory["record"], memory["flag"]
        flag["record"] = base + at["record"]
        launch["grid"], launch["block"] = geometry.grid, geometry.block
        launch["cluster"], launch["shared_bytes"] = geometry.cluster, shared_bytes
        launch["resident"] = math.prod(geometry.grid if self._cooperative else geometry.cluster)
        launch["waiting"], launch["session"] = base + at["waiting"], base + at["session"]
        addresses = ctypes.byref(ctypes.c_char.from_buffer(parameters)), base + at["launch"]

        session = self._checked and Session(self._checked, geometry, data, flag)
        raised: list[BaseException] = []
        signals = _handling_signals(raised)
        next(signals)
        poll = _POLL if threading.get_ident() == threading.main_thread().ident else 0
        memory["session"] = session.address if session else 0, queue.stop_address, poll, id(signals)

        for first, count in self._slices(geometry):
            if queue.stop.value:
                return
            launch["first"], launch["count"] = first, count
            status = self._entry(*addresses)
            if raised:
                raise raised.pop()
            if status == Status.INTERRUPTED:
                return  # Whoever stopped the queue has the `KeyboardInterrupt`.
            # A race may have caused a fault, by letting a thread read garbage, so it comes first.
            if session:
                session.raise_report()
            # A thread that failed can leave the others waiting for it, so its fault comes first.
            if record["ready"]:
                raise fault_exception(self._name, self._sites, record)
            if status == Status.DEADLOCK:
                raise deadlock_error(self._name, self._sites, memory["waiting"].tolist())
            if status == Status.OUT_OF_MEMORY:
                raise MemoryError(f"no host memory for the threads of kernel {self._name}")

    def _slices(self, geometry: Geometry) -> Iterator[tuple[int, int]]:
        """Yield (first block, count) for slices of whole clusters, which grow while fast."""
        blocks = math.prod(geometry.grid)
        first, count = 0, blocks if self._cooperative else math.prod(geometry.cluster)
        while first < blocks:
            started = time.perf_counter()
            yield first, min(count, blocks - first)
            first += count
            if time.perf_counter() - started < _SLICE_SECONDS:
                count *= 4


def _handling_signals(raised: list[BaseException]) -> Iterator[int]:
    """Run Python's pending signal handlers at each `next`. Yield 1 once a handler has raised."""
    try:
        while True:
            yield 0
    except GeneratorExit:
        return
    except BaseException as error:
        raised += [error]  # Not `append`: a second handler could run after any call.
    yield 1
