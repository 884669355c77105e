"""What `oxide profile` records in each process: every kernel's launches, times and bytes.

Each launch goes between two events, which are read once they have passed, so nothing waits. The
totals are in mapped files in `PROFILE_FOLDER`, and so outlive a process that is killed.
"""

import atexit
import contextlib
import mmap
import os
import struct
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.abi import ArrayParam, KernelImage, ListParam, parameter_slots
from oxide.runtime.backend import PROFILE_FOLDER, PROFILING, Device, Marker, Program, Queue
from oxide.runtime.commands import Geometry, ParameterBuffer, TensorMapFields
from oxide.runtime.errors import DeviceError


class Label(NamedTuple):
    """What tells the rows of a profile apart."""

    kernel: str
    source: str
    """Where the kernel is defined. Empty for a prebuilt one."""
    device: str
    """`"cuda"` or `"cpu"`."""


TOTALS = CALLS, TIMED_CALLS, SECONDS, BYTES, COMPILE_SECONDS = range(5)

_ROW = np.dtype([("label", "U200", len(Label._fields)), ("totals", "f8", len(TOTALS))])
_ROWS_PER_FILE = 256
_UNREAD_LAUNCHES = 64
"""A GPU's events are left until they are this old, so that few are queried in vain."""


class _Launch(NamedTuple):
    totals: NDArray[np.float64]
    start: Marker
    end: Marker
    nbytes: int


class _Recorder:
    """This process's totals, and its launches whose events have not been read."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.unread: dict[Device, deque[_Launch]] = {}
        self.spare_markers: dict[Device, list[Marker]] = {}
        self._totals: dict[Label, NDArray[np.float64]] = {}
        self._free_rows = np.empty(0, _ROW)

    def totals(self, label: Label) -> NDArray[np.float64]:
        if label not in self._totals:
            rows = self._free_rows if len(self._free_rows) else _new_rows()
            rows["label"][0] = label
            self._totals[label], self._free_rows = rows["totals"][0], rows[1:]
        return self._totals[label]

    def watch(self, device: Device) -> None:
        if device not in self.unread:
            self.unread[device], self.spare_markers[device] = deque(), []
            # Exit handlers run last first, so this precedes the closing of the device.
            atexit.register(self._finish, device)

    def read_events(self, device: Device, leave: int) -> None:
        unread = self.unread[device]
        while len(unread) > leave and unread[0].end.reached():
            totals, start, end, nbytes = unread.popleft()
            totals[SECONDS] += start.seconds_until(end)
            totals[TIMED_CALLS] += 1
            totals[BYTES] += nbytes
            self.spare_markers[device] += start, end

    def _finish(self, device: Device) -> None:
        is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        # The device's own exit handler reports a failure. A forked child has nothing unread here.
        with contextlib.suppress(DeviceError), self.lock:
            if device in self.unread:
                for launch in () if is_interrupted else self.unread[device]:
                    launch.end.wait()
                self.read_events(device, 0)


def _new_rows() -> NDArray[Any]:
    try:
        with tempfile.NamedTemporaryFile(dir=PROFILE_FOLDER, delete=False) as file:
            file.truncate(_ROWS_PER_FILE * _ROW.itemsize)
            return np.frombuffer(mmap.mmap(file.fileno(), 0), _ROW)
    except FileNotFoundError:  # This process has outlived the script, and so the report.
        return np.zeros(_ROWS_PER_FILE, _ROW)


_recorder = _Recorder()
_sources = WeakKeyDictionary[KernelImage, str]()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Recorder.__init__(_recorder))


def record_compile(image: KernelImage, function: FunctionType, seconds: float) -> None:
    """Note that compiling `function` to `image`, or finding that in a cache, took so long."""
    code, module = function.__code__, function.__module__ or ""
    place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    _sources[image] = module if module.startswith("oxide.") else place
    with _recorder.lock:
        _recorder.totals(_label(image))[COMPILE_SECONDS] += seconds


def _label(image: KernelImage) -> Label:
    return Label(image.name, _sources.get(image, ""), "cpu" if image.format == "object" else "cuda")


class ProfiledProgram(Program):
    """Loads an image on a device, and records each of its launches."""

    def __init__(self, image: KernelImage, device: Device) -> None:
        backend, started = device._backend, time.perf_counter()
        self._program = backend.load(image, device)
        self._label, self._device = _label(image), device
        with _recorder.lock:
            _recorder.totals(self._label)[COMPILE_SECONDS] += time.perf_counter() - started
        slots = parameter_slots(image.params, len(image.tensor_maps))
        offsets = [slot.offset for slot in slots if slot.kind == "address"]
        arrays = [(at, p) for at, p in enumerate(image.params) if isinstance(p, ArrayParam)]
        self._arrays = [
            (struct.Struct(f"Q{2 * param.spec.ndim}q"), offset, param.spec.dtype.itemsize)
            for (at, param), offset in zip(arrays, offsets, strict=True)
            if image.print_log is None or at != image.print_log.position
        ]
        if any(isinstance(param, ListParam) for param in image.params):
            self._arrays = []  # Its lengths are on the device, and a partial count would mislead.

    def configure(self, geometry: Geometry, shared_bytes: int) -> Any:
        return self._program.configure(geometry, shared_bytes)

    def encode(self, fields: TensorMapFields) -> bytes:
        return self._program.encode(fields)

    def fault_flag_address(self, queue: Queue) -> int:
        return self._program.fault_flag_address(queue)

    def launch(self, config: Any, queue: Queue, buffer: ParameterBuffer) -> None:
        if not PROFILING.get():
            self._program.launch(config, queue, buffer)
            return
        device, is_captured = self._device, queue.is_capturing()
        with _recorder.lock:
            _recorder.watch(device)
            totals, spare = _recorder.totals(self._label), _recorder.spare_markers[device]
            totals[CALLS] += 1
            first, second = (spare.pop(), spare.pop()) if spare else (None, None)
        if is_captured:  # An event in another library's graph has no time.
            self._program.launch(config, queue, buffer)
            return
        start = queue.mark(first)
        self._program.launch(config, queue, buffer)
        end = queue.mark(second)
        arrays = {(size, words.unpack_from(buffer.data, at)) for words, at, size in self._arrays}
        nbytes = sum(size * _distinct_elements(words[1:]) for size, words in arrays)
        with _recorder.lock:
            _recorder.unread[device].append(_Launch(totals, start, end, nbytes))
            _recorder.read_events(device, _UNREAD_LAUNCHES if device.is_gpu else 0)


@lru_cache(maxsize=1024)
def _distinct_elements(words: tuple[int, ...]) -> int:
    """`words` are an array's lengths, then its strides. A broadcast axis adds no elements."""
    count, ndim = 1, len(words) // 2
    for length, stride in zip(words[:ndim], words[ndim:], strict=True):
        count *= length if stride else min(length, 1)
    return count


def read_totals(folder: str) -> dict[Label, NDArray[np.float64]]:
    """Add up what all processes have recorded in a folder. `TOTALS` index each value."""
    sums: dict[Label, NDArray[np.float64]] = {}
    for label, totals in _rows(folder):
        sums[label] = sums.get(label, 0) + totals
    return sums


def _rows(folder: str) -> Iterator[tuple[Label, NDArray[np.float64]]]:
    for path in Path(folder).iterdir():
        for row in np.fromfile(path, _ROW):
            if row["label"][0]:
                yield Label(*row["label"].tolist()), row["totals"]
