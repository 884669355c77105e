"""Hopper's tensor cores: a warpgroup multiplies tiles in shared memory into its registers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    address,
    asm,
    constant,
    load_adjacent,
    shared_at,
    store_adjacent,
)
from oxide.lang.dtypes import f32
from oxide.lang.fragments import PTX_TYPES, ROWS, WARP_ROWS, Fragment, place, rounded
from oxide.lang.groups.lanes import warp
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.lang.tiles import LINE_BYTES, PATTERN_BYTES, PATTERN_LINES, Tile, swizzled

_DEPTH, _MAX_COLS = 16, 256

# A descriptor has three byte counts, each in 14 bits and in units of 16, and the swizzle mode.
_UNIT, _FIELD_MASK = 16, (1 << 14) - 1
_START, _PANEL_STRIDE, _PATTERN_STRIDE = 0, 16, 32
_SWIZZLE_128 = 1 << 62


def _descriptors(tile: Tile) -> list[int]:
    """One for each step of 16 along the columns of `tile`, which are the product's depth."""
    strides = (
        tile._panel_bytes // _UNIT << _PANEL_STRIDE | PATTERN_BYTES // _UNIT << _PATTERN_STRIDE
    )
    first = _SWIZZLE_128 | strides | (address(tile._start) // _UNIT & _FIELD_MASK) << _START
    return [first + tile._offset(0, depth) // _UNIT for depth in range(0, tile.shape[1], _DEPTH)]


def _read_operand(descriptor: int, tile: Tile, row: int, depth: int) -> f32:
    """The model decodes the descriptor as the hardware does, so that tests check its encoding."""
    start, panel_stride, pattern_stride = [
        (descriptor >> field & _FIELD_MASK) * _UNIT
        for field in (_START, _PANEL_STRIDE, _PATTERN_STRIDE)
    ]
    line, along = (row, depth) if tile.order == "C" else (depth, row)
    at = start + line // PATTERN_LINES * pattern_stride + line % PATTERN_LINES * LINE_BYTES
    at += (
        along // tile._line_length * panel_stride + along % tile._line_length * tile.dtype.itemsize
    )
    return f32(hooks.unwatched(shared_at(swizzled(at), tile.dtype))[()])


def _touch_operands(a: Tile, b: Tile) -> None:
    """For the checker: each warp reads its own rows of `a`, and the warpgroup all of `b`."""
    depth, cols = b.shape
    first_row = warpgroup.rank // warp.size * WARP_ROWS
    for at in range(warp.rank, WARP_ROWS * depth, warp.size):
        hooks.touch(a._element(first_row + at // depth, at % depth))
    for at in range(warpgroup.rank, depth * cols, warpgroup.size):
        hooks.touch(b._element(*divmod(at, cols)))


class Accumulator:
    """A matrix of f32 zeros with 64 rows, spread over the registers of a warpgroup.

    `cols` is a multiple of 8 up to 256. All 128 threads make the same calls. Iterating gives this
    thread's `(row, col, value)`s. Raises `CompileError` on any chip but sm_90a.
    """

    rows = ROWS

    def __init__(self, cols: int) -> None:
        target.require("wgmma")
        warpgroup._require_whole()
        if not constant(cols) or cols % 8 or not 0 < cols <= _MAX_COLS:
            raise CompileError(f"`cols` must be a constant multiple of 8, at most {_MAX_COLS}")
        self.cols = cols
        self._count = ROWS * cols // warpgroup.size
        self._values = np.empty(self._count, f32)
        store_adjacent(self._values, (0.0,) * self._count, self._values.itemsize)
        self._in_use = 0
        """For the checker: not 0 from a multiplication until the wait for all of them."""

    def multiply(self, a: Tile, b: Tile, accumulate: bool = True) -> None:
        """Start `self += a @ b`, or `self = a @ b` if not `accumulate`, on f16 or bf16 tiles.

        The tiles may not change, nor the values be read, until `wait` says that it is finished.
        """
        depth = a.shape[1]
        if a.dtype != b.dtype or a.dtype not in PTX_TYPES:
            raise CompileError(
                f"the tiles must both be f16 or both bf16, not {a.dtype} and {b.dtype}"
            )
        if (a.shape[0], *b.shape) != (ROWS, depth, self.cols) or depth % _DEPTH:
            raise CompileError(
                f"cannot multiply {a.shape} by {b.shape} into {(ROWS, self.cols)};"
                f" the depth must also be a multiple of {_DEPTH}"
            )
        steps = list(zip(_descriptors(a), _descriptors(b.T), strict=True))
        if target.is_gpu:
            self._issue(steps, a, b, bool(accumulate))
        else:
            self._model(steps, a, b.T, bool(accumulate))
        if hooks.is_checking():
            hooks.act_until_group(hooks.Channel.WGMMA, warpgroup._bits)
            _touch_operands(a, b)
            self._in_use = hooks.registers_in_use()
            hooks.act_as_thread()
            hooks.committed(hooks.Channel.WGMMA)

    def wait(self, pending: int = 0) -> None:
        """Wait until at most `pending` of this warpgroup's multiplications are unfinished."""
        if not constant(pending) or pending < 0:
            raise CompileError("`pending` must be a constant count")
        if not target.is_gpu:
            warpgroup._meet("wgmma waits")
            hooks.waited_for_groups(hooks.Channel.WGMMA, warpgroup._bits, pending, False)
            if not pending:
                self._in_use = 0
        elif pending:
            asm(f"wgmma.wait_group.sync.aligned {pending};")
        else:
            # Tying the registers keeps the compiler from reading them any earlier.
            self._update("wgmma.wait_group.sync.aligned 0;")

    def rounded(self, dtype: Any) -> Fragment:
        """A copy in f16 or bf16, which takes half the registers and outlasts the next product."""
        hooks.read_registers(self._in_use)
        return rounded(self._values, dtype)

    def store(self, tile: Tile, first_col: int = 0) -> None:
        """Write the columns from the constant `first_col` to a tile of 64 rows, in its dtype."""
        rows, cols = tile.shape
        if (
            not constant(first_col)
            or rows != ROWS
            or first_col % 8
            or not 0 <= first_col <= self.cols - cols
        ):
            raise CompileError(
                f"a tile of {tile.shape} does not fit {(ROWS, self.cols)} from column {first_col}"
            )
        if tile.dtype in PTX_TYPES and tile.order == "C":
            self.rounded(tile.dtype).columns(first_col, cols).store(tile)
            return
        for row, col, value in self._elements(first_col // 2, (first_col + cols) // 2):
            tile._element(row, col - first_col)[()] = value

    def __iter__(self) -> Iterator[tuple[int, int, f32]]:
        return self._elements(0, self._count)

    def _elements(self, start: int, stop: int) -> Iterator[tuple[int, int, f32]]:
        hooks.read_registers(self._in_use)
        # Registers have no addresses. The CPU has no such limit, and compiles a loop faster.
        for number in unroll(range(start, stop)) if target.is_gpu else range(start, stop):
            yield *place(number), self._values[number]

    def _update(self, template: str, *operands: Any) -> None:
        values = load_adjacent(self._values, self._count, self._values.itemsize)
        store_adjacent(
            self._values, asm(template, *operands, updates=values), self._values.itemsize
        )

    def _issue(self, steps: list[tuple[int, int]], a: Tile, b: Tile, accumulate: bool) -> None:
        type, count = PTX_TYPES[a.dtype], self._count
        name = f"wgmma.mma_async.sync.aligned.m{ROWS}n{self.cols}k{_DEPTH}.f32.{type}.{type}"
        registers = ", ".join(tuple(f"${number}" for number in range(count)))
        transposed = f"{int(a.order == 'F')}, {int(b.order == 'C')}"
        text = "wgmma.fence.sync.aligned;"
        for step in unroll(range(len(steps))):
            first, keep = count + 1 + 2 * step, "1" if step else f"${count}"
            text += (
                f"\n\t{name} {{{registers}}}, ${first}, ${first + 1}, {keep}, 1, 1, {transposed};"
            )
        descriptors = [descriptor for step in steps for descriptor in step]
        self._update(text + "\n\twgmma.commit_group.sync.aligned;", accumulate, *descriptors)

    def _model(
        self, steps: list[tuple[int, int]], a: Tile, b_transposed: Tile, accumulate: bool
    ) -> None:
        for number in range(self._count):
            row, col = place(number)
            total = self._values[number] if accumulate else f32(0)
            for left, right in steps:
                for depth in range(_DEPTH):
                    total += _read_operand(left, a, row, depth) * _read_operand(
                        right, b_transposed, col, depth
                    )
            self._values[number] = total
