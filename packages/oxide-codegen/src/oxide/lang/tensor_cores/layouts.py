"""Moves up to four squares between a tile and a warp's registers: `ldmatrix` and `stmatrix`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    as_position,
    asm,
    call_number,
    expect,
    is_whole,
    require,
    unchecked,
)
from oxide.lang.dtypes import Integer, low_word, u16, u32
from oxide.lang.groups.ranks import WARP_SIZE, WHOLE_WARP, block_size
from oxide.lang.groups.warp import warp
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import operand_list
from oxide.lang.tiles import Tile, oriented
from oxide.runtime.errors import DeadlockError, RaceError

SQUARE_LINES = 8
LANES_PER_LINE = 4


@dataclass(frozen=True)
class Spread:
    """Each warp has a band of `lines`, cut into *squares* of 8 lines. Four adjacent lanes share a
    line of a square, each with a `run` of adjacent elements. Squares are counted down the band."""

    warps: int
    lines: int
    length: int
    run: int

    @property
    def down(self) -> int:
        """Squares from a band's top to its bottom."""
        return self.lines // SQUARE_LINES

    @property
    def across(self) -> int:
        return self.length // self.square_length

    @property
    def square_length(self) -> int:
        return LANES_PER_LINE * self.run

    @property
    def count(self) -> int:
        """The elements that each thread has."""
        return self.down * self.across * self.run

    @property
    def first_line(self) -> int:
        """Where this warp's band starts."""
        return warpgroup.rank // warp.size * self.lines if self.warps > 1 else 0

    def square(self, down: int, across: int) -> int:
        return across * self.down + down

    def place(self, number: int) -> tuple[int, int]:
        """The line of one of this thread's elements, and its position along that."""
        across, down = divmod(number // self.run, self.down)
        line, part = divmod(warp.rank, LANES_PER_LINE)
        along = across * self.square_length + part * self.run + number % self.run
        return self.first_line + down * SQUARE_LINES + line, along


def each(count: int) -> Iterable[int]:
    """Registers have no addresses. The CPU has no such limit, and compiles a loop faster."""
    return unroll(range(count)) if target.is_gpu else range(count)


def warp_is_whole() -> bool:
    """Raises `DeadlockError` if not. A thread that goes on must then skip the warp's instruction,
    which is undefined with a lane missing."""
    if is_whole(lanes=WARP_SIZE) and block_size() % WARP_SIZE == 0:
        return True
    lanes = warp.ballot(True)
    expect(
        lanes == WHOLE_WARP,
        DeadlockError,
        f"the tensor cores need all 32 lanes of a warp, and had only {lanes:#010x}",
    )
    expect_one_instruction()
    return lanes == WHOLE_WARP


def expect_one_instruction() -> None:
    """For the checker: the tensor cores need a warp's lanes at one place, in one pass of a loop."""
    if hooks.is_checking():
        here = low_word(call_number() ^ hooks.current_pass())
        expect(
            warp.shuffle(here, 0) == here,
            RaceError,
            "divergent use of the tensor cores: a warp's lanes are at different calls, or in"
            " different passes of a loop",
        )


def corner_within(tile: Tile, corner: Sequence[Integer], shape: tuple[int, int]) -> tuple[int, int]:
    """A corner at which `shape` fits, even in a thread that goes on after a failed check."""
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
    return (row, col) if fits & is_aligned else (0, 0)


@dataclass(frozen=True)
class Squares:
    """The part of `tile` from `corner` that a matrix covers. The tile's rows are its lines."""

    tile: Tile
    corner: tuple[int, int]
    spread: Spread
    is_right: bool
    """An instruction wants a right operand's squares in adjacent registers along their lines."""

    @staticmethod
    def can_move(tile: Tile) -> bool:
        """A register has 4 bytes, and only their halves can be transposed."""
        return bool(tile.dtype.itemsize <= 4 if tile.order == "C" else tile.dtype.itemsize == 2)

    def load(self, words: Any) -> None:
        """Fill a thread's array of a register for each square."""
        if not self._join():
            return
        if not target.is_gpu:
            for register, memory in self._modelled(words):
                register[()] = memory[()]
            return
        for patch in unroll(range(len(words) // self._count)):
            template = f"ldmatrix{self._suffix} {operand_list(0, self._count)}, [${self._count}];"
            loaded = asm(template, self._row(patch, warp.rank), returns=(u32,) * self._count)
            for which in unroll(range(self._count)):
                words[self.spread.square(*self._square(patch, which))] = loaded[which]

    def store(self, words: Any) -> None:
        if not self._join():
            return
        if not target.is_gpu or not target.has("stmatrix"):
            for register, memory in self._modelled(words):
                memory[()] = register[()]
            return
        for patch in unroll(range(len(words) // self._count)):
            squares = [self.spread.square(*self._square(patch, n)) for n in range(self._count)]
            template = f"stmatrix{self._suffix} [$0], {operand_list(1, self._count)};"
            asm(template, self._row(patch, warp.rank), *[words[square] for square in squares])

    def _join(self) -> bool:
        require("every_thread")
        return self.spread.warps > 1 or warp_is_whole()

    @property
    def _patch(self) -> tuple[int, int]:
        """The squares that one instruction moves, down and across."""
        return 2 - self.spread.down % 2, 2 - self.spread.across % 2

    @property
    def _count(self) -> int:
        return self._patch[0] * self._patch[1]

    @property
    def _suffix(self) -> str:
        transposed = ".trans" if self.tile.order == "F" else ""
        return f".sync.aligned.m8n8.x{self._count}{transposed}.shared.b16"

    def _square(self, patch: int, which: int) -> tuple[int, int]:
        tall, wide = self._patch
        across, down = divmod(patch, self.spread.down // tall)
        lower, further = divmod(which, wide) if self.is_right else divmod(which, tall)[::-1]
        return down * tall + lower, across * wide + further

    def _row(self, patch: int, lane: int) -> Any:
        """The 16 bytes that a lane names: each 8 lanes name the rows of a square in memory."""
        down, across = self._square(patch, lane // SQUARE_LINES % self._count)
        lower, further = oriented((lane % SQUARE_LINES, 0), self.tile.order)
        line = self.corner[0] + self.spread.first_line + down * SQUARE_LINES + lower
        along = self.corner[1] + across * self.spread.square_length + further
        return self.tile._element(line, along)

    def _modelled(self, words: Any) -> Iterator[tuple[Any, Any]]:
        """Each part of a register with its place in the tile, found as the instructions find it."""
        line, part = divmod(warp.rank, LANES_PER_LINE)
        numbers = range(len(words))
        for number in unroll(numbers) if target.is_gpu else numbers:
            patch, which = divmod(number, self._count)
            at, first = self.spread.square(*self._square(patch, which)), which * SQUARE_LINES
            if self.tile.order == "C":
                yield words[at, ...], unchecked(self._row(patch, first + line), 4 * part, u32)
                continue
            for half in unroll(range(2)):
                row, size = self._row(patch, first + 2 * part + half), np.dtype(u16).itemsize
                yield (
                    unchecked(words, (2 * at + half) * size, u16),
                    unchecked(row, line * size, u16),
                )
