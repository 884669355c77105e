"""Writes out a kernel's print log, which `abi.PrintLog` describes."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.abi import PrintLog
from oxide.runtime.abi.image import PRINT_EDGE_ITEMS, PRINT_THRESHOLD, PrintFormat
from oxide.runtime.abi.summary import array_text


class _Reader:
    def __init__(self, words: NDArray[np.uint64]) -> None:
        self.position = 1
        self.texts: dict[int, str] = {}
        """The text of each array, by the position of its entry."""
        self._words = words

    def take(self, dtype: np.dtype[Any], count: int = 1) -> NDArray[Any]:
        """Read an array that starts at the next word."""
        start = self.position
        self.position += -(-count * dtype.itemsize // self._words.itemsize)
        return np.frombuffer(self._words[start : self.position].tobytes(), dtype, count)

    def value(self, cls: type) -> Any:
        if cls is str:
            return self.texts[self.value(int)]
        dtype: np.dtype[Any] = np.dtype(cls)
        if dtype.kind == "c":  # Each part has a word of its own.
            part = np.dtype(f"f{dtype.itemsize // 2}")
            return cls(complex(self.take(part)[0], self.take(part)[0]))
        return cls(self.take(dtype)[0])

    def array(self, format: PrintFormat, dtype: np.dtype[Any]) -> str:
        shape = shown = tuple(map(self.value, format.values))
        if math.prod(shape) > PRINT_THRESHOLD:
            shown = tuple(min(length, 2 * PRINT_EDGE_ITEMS) for length in shape)
        elements = self.take(dtype, math.prod(shown)).reshape(shown)
        # A kernel gives a record or a time in this way, for want of a class of number.
        if not shape and (dtype.names or dtype.kind in "mM"):
            return format.template.format(elements[()])
        return array_text(elements, shape, format.template.format)


def write_log(log: PrintLog, words: NDArray[np.uint64]) -> None:
    """Write each `print` in one piece. `words` are the log's, as far as they were reserved."""
    reader = _Reader(words)
    while (start := reader.position) < len(words) and (number := reader.value(int)):
        format = log.formats[number - 1]
        if format.array is not None:
            reader.texts[start] = reader.array(format, format.array)
            continue
        text = format.template.format(*map(reader.value, format.values))
        (sys.stderr if format.to_stderr else sys.stdout).write(text)
