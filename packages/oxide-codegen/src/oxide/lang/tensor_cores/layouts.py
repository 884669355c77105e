"""The register layout of fragments and accumulators, and `ldmatrix` and `stmatrix`.

A *subtile* is the 8x8 tile of 16-bit elements that `ldmatrix` moves, or as many bytes of another
dtype: one register in each lane. A *line* is a row of A or of an accumulator, or a column of B.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    as_position,
    asm,
    constant,
    expect,
    require,
    unchecked,
)
from oxide.lang.dtypes import Integer, u16, u32
from oxide.lang.groups.warp import check_full_warp, warp
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import operand_list
from oxide.lang.tiles import Tile, oriented

SUBTILE_LINES = 8
LANES_PER_LINE = 4


@dataclass(frozen=True)
class FragmentLayout:
    """Which elements of a matrix each lane holds.

    Each of `warps` warps has a band of `lines` lines of `length` elements. The band is cut into
    subtiles of 8 lines, numbered down the band first. Four adjacent lanes (a quad) share one line
    of a subtile, and each holds `per_lane` adjacent elements of it.
    """

    warps: int
    lines: int
    length: int
    per_lane: int

    @property
    def down(self) -> int:
        """The subtiles from a band's top to its bottom."""
        return self.lines // SUBTILE_LINES

    @property
    def across(self) -> int:
        return self.length // self.subtile_length

    @property
    def subtile_length(self) -> int:
        return LANES_PER_LINE * self.per_lane

    @property
    def count(self) -> int:
        """The elements that each thread has."""
        return self.down * self.across * self.per_lane

    @property
    def first_line(self) -> int:
        """Where this warp's band starts."""
        return warpgroup.rank // warp.size * self.lines if self.warps > 1 else 0

    def subtile(self, down: int, across: int) -> int:
        return across * self.down + down

    def coordinates(self, number: int) -> tuple[int, int]:
        """The line of this thread's element `number`, and its position along that line."""
        return self._coordinates(number, *self._lane_offsets())

    def elements(self) -> Iterator[tuple[int, int, int]]:
        """Each element's number and its `coordinates`. What they share is compiled only once."""
        offsets = self._lane_offsets()
        for number in register_range(self.count):
            yield number, *self._coordinates(number, *offsets)

    def _lane_offsets(self) -> tuple[int, int, int]:
        line, part = divmod(warp.rank, LANES_PER_LINE)
        return line, part * self.per_lane, self.first_line

    def _coordinates(self, number: int, line: int, position: int, band: int) -> tuple[int, int]:
        down = number // self.per_lane % self.down
        across = number // self.per_lane // self.down
        along = across * self.subtile_length + position + number % self.per_lane
        return band + down * SUBTILE_LINES + line, along


def register_range(count: int) -> Iterable[int]:
    """Unrolled on a GPU, which cannot index registers; a loop on the CPU, to compile faster."""
    return unroll(range(count)) if target.is_gpu else range(count)


def checked_corner(
    tile: Tile, corner: Sequence[Integer], shape: tuple[int, int]
) -> tuple[int, int]:
    """Check that `shape` fits `tile` at `corner`. The result is safe even after a failed check."""
    row, col = map(as_position, corner)
    spare_rows, spare_cols = tile.shape[0] - shape[0], tile.shape[1] - shape[1]
    if min(spare_rows, spare_cols) < 0:
        raise CompileError(f"a matrix of {shape} does not fit a tile of {tile.shape}")
    fits = (row >= 0) & (row <= spare_rows) & (col >= 0) & (col <= spare_cols)
    expect(fits, IndexError, f"a matrix of {shape} at ({row}, {col}) leaves a tile of {tile.shape}")
    along, unit = oriented((row, col), tile.order)[1], tile._chunk_length
    is_aligned = along % unit == 0
    expect(
        is_aligned,
        ValueError,
        f"a matrix starts at a multiple of {unit} along a tile's contiguous axis, not at {along}",
    )
    # Each is made safe by itself, so that a constant stays one.
    spares, units = (spare_rows, spare_cols), oriented((1, unit), tile.order)
    top, left = (
        at if (at >= 0) & (at <= spare) & (at % multiple == 0) else 0
        for at, spare, multiple in zip((row, col), spares, units, strict=True)
    )
    return top, left


@dataclass(frozen=True)
class MatrixCopy:
    """An `ldmatrix` or `stmatrix` between a fragment's lines and `tile`'s rows, from `corner`."""

    tile: Tile
    corner: tuple[int, int]
    layout: FragmentLayout
    is_right: bool
    """It is a B operand, whose subtiles an MMA needs in consecutive registers along K."""

    @staticmethod
    def can_move(tile: Tile) -> bool:
        """Whether the instructions apply: an element must fit a register, 16 bits for `.trans`."""
        return bool(tile.dtype.itemsize <= 4 if tile.order == "C" else tile.dtype.itemsize == 2)

    def load(self, registers: Any) -> None:
        """Fill the thread's array of one register for each subtile."""
        if not self._check_warp():
            return
        if not target.is_gpu:
            for register, memory in self._model_parts(registers):
                register[()] = memory[()]
            return
        for group in unroll(range(len(registers) // self._count)):
            template = f"ldmatrix{self._suffix} {operand_list(0, self._count)}, [${self._count}];"
            loaded = asm(template, self._row(group, warp.rank), returns=(u32,) * self._count)
            for which in unroll(range(self._count)):
                registers[self.layout.subtile(*self._subtile(group, which))] = loaded[which]

    def store(self, registers: Any) -> None:
        if not self._check_warp():
            return
        if not target.is_gpu or not target.has("stmatrix"):
            for register, memory in self._model_parts(registers):
                memory[()] = register[()]
            return
        for group in unroll(range(len(registers) // self._count)):
            subtiles = [self.layout.subtile(*self._subtile(group, n)) for n in range(self._count)]
            template = f"stmatrix{self._suffix} [$0], {operand_list(1, self._count)};"
            asm(
                template, self._row(group, warp.rank), *[registers[subtile] for subtile in subtiles]
            )

    def _check_warp(self) -> bool:
        require("every_thread")
        return check_full_warp()

    @property
    def _group_shape(self) -> tuple[int, int]:
        """The subtiles that one instruction moves (`.x1`, `.x2` or `.x4`), down and across."""
        return 2 - self.layout.down % 2, 2 - self.layout.across % 2

    @property
    def _count(self) -> int:
        return self._group_shape[0] * self._group_shape[1]

    @property
    def _suffix(self) -> str:
        transposed = ".trans" if self.tile.order == "F" else ""
        return f".sync.aligned.m8n8.x{self._count}{transposed}.shared.b16"

    def _subtile(self, group: int, which: int) -> tuple[int, int]:
        tall, wide = self._group_shape
        across, down = divmod(group, self.layout.down // tall)
        lower, further = divmod(which, wide) if self.is_right else divmod(which, tall)[::-1]
        return down * tall + lower, across * wide + further

    def _row(self, group: int, lane: int) -> Any:
        """The 16-byte row whose address `lane` supplies. Each 8 lanes supply one subtile."""
        tile, length = self.tile, self.layout.subtile_length
        down, across = self._subtile(0, lane // SUBTILE_LINES % self._count)
        lower, further = oriented((lane % SUBTILE_LINES, 0), tile.order)
        top, left = (at if constant(at) else 0 for at in self.corner)
        line = self.corner[0] - top + self.layout.first_line + down * SUBTILE_LINES + lower
        along = self.corner[1] - left + across * length + further
        down, across = self._subtile(group, 0)
        return tile._displaced(line, along, top + down * SUBTILE_LINES, left + across * length)

    def _model_parts(self, registers: Any) -> Iterator[tuple[Any, Any]]:
        """Each part of a register with its address in the tile, derived from the lanes' addresses
        as the hardware does. Chips without `stmatrix` store this way too."""
        line, part = divmod(warp.rank, LANES_PER_LINE)
        numbers = range(len(registers))
        for number in unroll(numbers) if target.is_gpu else numbers:
            group, which = divmod(number, self._count)
            at, first = self.layout.subtile(*self._subtile(group, which)), which * SUBTILE_LINES
            if self.tile.order == "C":
                yield registers[at, ...], unchecked(self._row(group, first + line), 4 * part, u32)
                continue
            for half in unroll(range(2)):
                row, size = self._row(group, first + 2 * part + half), np.dtype(u16).itemsize
                yield (
                    unchecked(registers, (2 * at + half) * size, u16),
                    unchecked(row, line * size, u16),
                )
