"""Launches a kernel that prints: it waits for the kernel, then writes out its log."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import LOG_WORDS, PrintLog
from oxide.runtime.arrays.creation import zeros
from oxide.runtime.backend import Device
from oxide.runtime.interop.adapters import view


def launch_and_print(
    log: PrintLog, device: Device, leaves: Sequence[Any], launch: Callable[[list[Any]], None]
) -> None:
    """What the kernel printed before a fault is written out before the fault is raised."""
    words = zeros(LOG_WORDS, np.uint64, device)
    try:
        launch([*leaves[: log.position], view(words), *leaves[log.position :]])
        words[:1].to_numpy()
    finally:
        asked = int(words[0].item())
        _write(log, iter(words[1 : 1 + asked].to_numpy()))
        if asked >= LOG_WORDS:
            print(f"oxide: output beyond {LOG_WORDS} words was dropped", file=sys.stderr)


def _write(log: PrintLog, words: Iterator[np.uint64]) -> None:
    for number in words:
        if not number:
            return
        format = log.formats[int(number) - 1]
        text = format.template.format(*[_read(cls, words) for cls in format.values])
        (sys.stderr if format.to_stderr else sys.stdout).write(text)


def _read(cls: type, words: Iterator[np.uint64]) -> Any:
    dtype: np.dtype[Any] = np.dtype(cls)
    parts = 2 if dtype.kind == "c" else 1
    data = b"".join(next(words).tobytes()[: dtype.itemsize // parts] for _ in range(parts))
    return cls(np.frombuffer(data, dtype)[0])
