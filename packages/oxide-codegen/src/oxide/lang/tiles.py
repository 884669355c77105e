"""Matrices in shared memory, in the swizzled layout that TMA writes and the tensor cores read.

A tile is cut along its contiguous axis into panels 128 bytes wide. In line `n` of a panel, the
16-byte chunk `c` is stored at `c ^ (n % 8)`, which spreads a column over all memory banks.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import allocate_shared, as_position, constant, unchecked

LINE_BYTES = 128
CHUNK_BYTES = 16
PATTERN_LINES = 8
PATTERN_BYTES = PATTERN_LINES * LINE_BYTES


def swizzled(offset: int) -> int:
    """Where the byte goes that would be at `offset` from the start of a pattern."""
    return offset ^ (offset // LINE_BYTES % PATTERN_LINES * CHUNK_BYTES)


@dataclass(frozen=True)
class Tile:
    """One matrix of a `Tiles`, or a part of one. Index it with `[row, col]`."""

    _start: Any
    _lines: int
    _width: int
    """Elements along the contiguous axis."""
    _panel_bytes: int
    order: Literal["C", "F"]
    """Whether rows ("C") or columns ("F") are contiguous."""

    @property
    def shape(self) -> tuple[int, int]:
        return (self._lines, self._width) if self.order == "C" else (self._width, self._lines)

    @property
    def dtype(self) -> Any:
        return self._start.dtype

    @property
    def nbytes(self) -> int:
        return self._lines * self._width * self._start.itemsize  # type: ignore[no-any-return]

    @property
    def T(self) -> "Tile":
        """The transpose, in the same memory."""
        return replace(self, order="F" if self.order == "C" else "C")

    def band(self, number: int, rows: int) -> "Tile":
        """Rows `number * rows` up to `(number + 1) * rows`. Raises `IndexError` beyond the last."""
        unit = PATTERN_LINES if self.order == "C" else self._line_length
        if not constant(rows) or rows < 1 or rows % unit or self.shape[0] % rows:
            raise CompileError(
                f"a band's rows must be a multiple of {unit} that divides {self.shape[0]}"
            )
        first = range(0, self.shape[0], rows)[number]
        if self.order == "C":
            return replace(self, _start=unchecked(self._start, first * LINE_BYTES), _lines=rows)
        return replace(self, _start=self._panel(first // unit), _width=rows)

    def __getitem__(self, key: tuple[int, int]) -> Any:
        return self._checked(key)[()]

    def __setitem__(self, key: tuple[int, int], value: Any) -> None:
        self._checked(key)[()] = value

    @property
    def _line_length(self) -> int:
        return LINE_BYTES // self._start.itemsize  # type: ignore[no-any-return]

    def _panel(self, number: int) -> Any:
        return unchecked(self._start, number * self._panel_bytes)

    def _checked(self, key: tuple[int, int]) -> Any:
        row, col = map(as_position, key)
        return self._element(range(self.shape[0])[row], range(self.shape[1])[col])

    def _offset(self, row: int, col: int) -> int:
        """Bytes from the start to an element, before the swizzle."""
        line, along = (row, col) if self.order == "C" else (col, row)
        within = line * LINE_BYTES + along % self._line_length * self._start.itemsize
        return along // self._line_length * self._panel_bytes + within  # type: ignore[no-any-return]

    def _element(self, row: int, col: int) -> Any:
        return unchecked(self._start, swizzled(self._offset(row, col)))


class Tiles:
    """`count` uninitialised matrices of `shape` in shared memory. Index it for a `Tile`.

    With `order="C"` rows are contiguous, and with `"F"` columns. That axis must span a multiple
    of 128 bytes, and the other a multiple of 8 elements, or this raises `CompileError`.
    """

    def __init__(
        self, count: int, shape: tuple[int, int], dtype: Any, order: Literal["C", "F"] = "C"
    ) -> None:
        if not constant((shape, order)) or len(shape) != 2 or order not in ("C", "F"):
            raise CompileError('tiles need a constant shape of two lengths, and order "C" or "F"')
        lines, width = shape if order == "C" else shape[::-1]
        if min(shape) < 1 or lines % PATTERN_LINES or width * np.dtype(dtype).itemsize % LINE_BYTES:
            raise CompileError(
                f"a tile of shape {shape} in order {order} cannot be swizzled: its contiguous axis"
                f" must span a multiple of {LINE_BYTES} bytes, and the other of {PATTERN_LINES}"
            )
        self._memory = allocate_shared((count, lines, width), dtype, PATTERN_BYTES, order)
        self._order = order

    def __len__(self) -> int:
        return len(self._memory)

    def __getitem__(self, number: int) -> Tile:
        _, lines, width = self._memory.shape
        return Tile(
            unchecked(self._memory[number], 0), lines, width, lines * LINE_BYTES, self._order
        )
