"""Matrices in shared memory, in the swizzled layouts that TMA writes and the tensor cores read."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import (
    allocate_shared,
    as_position,
    constant,
    load_adjacent,
    reinterpreted,
    store_adjacent,
    unchecked,
)
from oxide.lang.dtypes import Integer, u32
from oxide.runtime.abi.architectures import CHUNK_BYTES, swizzled

Order = Literal["C", "F"]

PATTERN_LINES = 8
_CHUNK_WORDS = CHUNK_BYTES // 4
_LINE_BYTES = (128, 64, 32, 16)


@dataclass(frozen=True)
class Swizzle:
    """A shared-memory swizzle, which spreads a column over all banks as a row is.

    A matrix is cut along its contiguous axis into panels that are `line_bytes` wide: 128, 64, 32,
    or 16 for no swizzle. A line is one row of a panel, or one column in order "F". Each panel is
    stored line by line, with the 16-byte chunks of a line permuted in a pattern that repeats every
    8 lines. Raises `CompileError` for any other width.
    """

    line_bytes: int
    """The width of a panel."""

    def __post_init__(self) -> None:
        if self.line_bytes not in _LINE_BYTES:
            raise CompileError(f"a swizzle's lines have a constant {_LINE_BYTES} bytes")

    def __call__(self, offset: int) -> int:
        """The swizzled offset of the byte that would be at `offset` from the start of a panel."""
        return swizzled(offset, self.line_bytes)

    @property
    def _pattern_bytes(self) -> int:
        """The size of the swizzle atom (8 lines), to which a panel must be aligned."""
        return PATTERN_LINES * self.line_bytes


def oriented(pair: tuple[Any, Any], order: Order) -> tuple[Any, Any]:
    """Convert `(row, col)` to (line, position along the contiguous axis), or back."""
    first, second = pair
    return (first, second) if order == "C" else (second, first)


@dataclass(frozen=True)
class Tile:
    """One matrix of a `Tiles`, or a part of one. `[row, col]` outside it raises `IndexError`."""

    _start: Any
    _lines: int
    _width: int
    """Elements along the contiguous axis."""
    _panel_bytes: int
    order: Order
    """Whether rows ("C") or columns ("F") are contiguous."""
    swizzle: Swizzle
    """Its swizzle."""

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the columns: constants."""
        return oriented((self._lines, self._width), self.order)

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self._start.dtype

    @property
    def nbytes(self) -> int:
        """The size in bytes, which is what an mbarrier must expect for a TMA load into it."""
        return self._lines * self._width * self._start.itemsize  # type: ignore[no-any-return]

    @property
    def T(self) -> "Tile":
        """The transpose, in the same memory."""
        return replace(self, order="F" if self.order == "C" else "C")

    def band(self, number: Integer, rows: int) -> "Tile":
        """Rows `number * rows` up to `(number + 1) * rows`. Raises `IndexError` beyond the last."""
        unit = PATTERN_LINES if self.order == "C" else self._line_length
        if not constant(rows) or not 0 < rows <= self.shape[0] or rows % unit:
            raise CompileError(
                f"a band's rows must be a multiple of {unit}, at most {self.shape[0]}"
            )
        first = range(0, self.shape[0] - rows + 1, rows)[number]
        if self.order == "C":
            start = unchecked(self._start, first * self.swizzle.line_bytes)
            return replace(self, _start=start, _lines=rows)
        return replace(self, _start=self._panel(first // unit), _width=rows)

    def load_chunk(self, line: Integer, number: Integer) -> tuple[u32, ...]:
        """The `number`th 16 bytes of a row (a column in order "F"), as four words, in one load.

        Raises `IndexError` if the tile has no such chunk.
        """
        return load_adjacent(self._chunk(line, number), _CHUNK_WORDS, CHUNK_BYTES)  # type: ignore[no-any-return]

    def store_chunk(self, line: Integer, number: Integer, words: Sequence[u32]) -> None:
        """Write four words where `load_chunk` reads them, in one store. Raises as that does."""
        if len(words) != _CHUNK_WORDS:
            raise CompileError(f"a chunk is {_CHUNK_WORDS} words, not {len(words)}")
        store_adjacent(self._chunk(line, number), words, CHUNK_BYTES)

    def __getitem__(self, key: tuple[Integer, Integer]) -> Any:
        return self._checked(key)[()]

    def __setitem__(self, key: tuple[Integer, Integer], value: Any) -> None:
        self._checked(key)[()] = value

    @property
    def _line_length(self) -> int:
        return self.swizzle.line_bytes // self._start.itemsize  # type: ignore[no-any-return]

    @property
    def _chunk_length(self) -> int:
        return CHUNK_BYTES // self._start.itemsize  # type: ignore[no-any-return]

    def _panel(self, number: int) -> Any:
        return unchecked(self._start, number * self._panel_bytes)

    def _chunk(self, line: Integer, number: Integer) -> Any:
        along = range(0, self._width, self._chunk_length)[as_position(number)]
        first = self._element(*oriented((range(self._lines)[as_position(line)], along), self.order))
        return unchecked(first, 0, u32)

    def _checked(self, key: tuple[Integer, Integer]) -> Any:
        row, col = map(as_position, key)
        return self._element(range(self.shape[0])[row], range(self.shape[1])[col])

    def _offset(self, row: int, col: int) -> int:
        """Bytes from the start to an element, before the swizzle."""
        line, along = oriented((row, col), self.order)
        within = line * self.swizzle.line_bytes + along % self._line_length * self._start.itemsize
        return along // self._line_length * self._panel_bytes + within  # type: ignore[no-any-return]

    def _element(self, row: int, col: int) -> Any:
        return unchecked(self._start, self.swizzle(self._offset(row, col)))

    def _displaced(self, row: int, col: int, rows: int, cols: int) -> Any:
        """The element a constant `rows` and `cols` from another. Whole swizzle atoms are added
        last, so that they become an instruction's immediate and such addresses share a register."""
        atom_rows, atom_cols = oriented((PATTERN_LINES, self._line_length), self.order)
        near_rows, near_cols = rows % atom_rows, cols % atom_cols
        first = self._element(row + near_rows, col + near_cols)
        return unchecked(first, self._offset(rows - near_rows, cols - near_cols))


class Tiles:
    """`count` uninitialised matrices of `shape` in shared memory. Index it for a `Tile`.

    With `order="C"` rows are contiguous, and with `"F"` columns. That axis must span a whole number
    of the swizzle's lines, and the other a multiple of 8 elements, or this raises `CompileError`.
    The swizzle is by default the widest that fits.
    """

    def __init__(
        self,
        count: int,
        shape: tuple[int, int],
        dtype: Any,
        order: Order = "C",
        swizzle: Swizzle | None = None,
    ) -> None:
        if not constant((shape, order)) or len(shape) != 2 or order not in ("C", "F"):
            raise CompileError('tiles need a constant shape of two lengths, and order "C" or "F"')
        (lines, width), itemsize = oriented(shape, order), np.dtype(dtype).itemsize
        if swizzle is None:
            span = width * itemsize
            swizzle = Swizzle(min(max(span & -span, CHUNK_BYTES), _LINE_BYTES[0]))
        if not isinstance(swizzle, Swizzle) or not constant(swizzle.line_bytes):
            raise CompileError("`swizzle` must be a constant such as `ox.Swizzle(64)`")
        line_bytes = swizzle.line_bytes
        if CHUNK_BYTES % itemsize:
            raise CompileError(f"a tile's elements must divide {CHUNK_BYTES} bytes")
        if min(shape) < 1 or lines % PATTERN_LINES or width * itemsize % line_bytes:
            raise CompileError(
                f"a tile of shape {shape} in order {order} cannot be swizzled: its contiguous axis"
                f" must span a multiple of {line_bytes} bytes, and the other of {PATTERN_LINES}"
            )
        panels = count, width * itemsize // line_bytes, lines, line_bytes // itemsize
        self._memory = allocate_shared(panels, dtype, swizzle._pattern_bytes, order)
        self._order, self._swizzle = order, swizzle

    def __len__(self) -> int:
        return len(self._memory)

    def __getitem__(self, number: Integer) -> Tile:
        _, panels, lines, length = self._memory.shape
        start = unchecked(self._memory[operator.index(number)], 0)
        panel_bytes = self._memory.strides[1]
        return Tile(start, lines, panels * length, panel_bytes, self._order, self._swizzle)

    def view(self, dtype: Any) -> Any:
        """The memory of all the tiles as a 1-d shared array of `dtype`, for another use."""
        return reinterpreted(self._memory, dtype)
