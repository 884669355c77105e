"""Matrices spread over the registers of a warpgroup, as the tensor cores lay them out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    asm,
    constant,
    load_adjacent,
    store_adjacent,
    unchecked,
)
from oxide.lang.dtypes import bf16, f16, u32
from oxide.lang.groups.lanes import warp
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.lang.tiles import Tile

ROWS, WARP_ROWS = 64, 16
PTX_TYPES = {np.dtype(f16): "f16", np.dtype(bf16): "bf16"}


def place(number: int) -> tuple[int, int]:
    """The row and column of a thread's value. Of each 8x8 square, a lane has two adjacent ones."""
    row = warpgroup.rank // warp.size * WARP_ROWS + warp.rank // 4 + number // 2 % 2 * 8
    return row, number // 4 * 8 + warp.rank % 4 * 2 + number % 2


@dataclass(frozen=True)
class Fragment:
    """A matrix of f16 or bf16 with 64 rows, two values to a register. Each warp has 16 rows.

    `Accumulator.rounded` makes one.
    """

    dtype: Any
    _pairs: tuple[u32, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return ROWS, 2 * len(self._pairs) * warpgroup.size // ROWS

    def columns(self, first: int, count: int) -> "Fragment":
        """`count` columns from `first`. Raises `CompileError` unless both are constant multiples
        of 8, and the columns exist."""
        cols = self.shape[1]
        if not constant((first, count)) or (first | count) % 8 or not 0 <= first <= cols - count:
            raise CompileError(f"a fragment's {cols} columns are cut at constant multiples of 8")
        return Fragment(self.dtype, self._pairs[first // 4 : (first + count) // 4])

    def store(self, tile: Tile) -> None:
        """Write to a tile of this shape and dtype in order "C", or raise `CompileError`."""
        pairs = self._pairs
        if (tile.shape, tile.dtype, tile.order) != (self.shape, self.dtype, "C"):
            raise CompileError(f'this needs a tile of {self.shape} {self.dtype}, in order "C"')
        if not target.is_gpu:
            words = np.empty(len(pairs), u32)
            store_adjacent(words, pairs, words.itemsize)
            for at in range(len(pairs)):
                unchecked(tile._element(*place(2 * at)), 0, u32)[()] = words[at]
            return
        # Four 8x8 squares at a time, each lane naming where one row of one square goes.
        row = warpgroup.rank // warp.size * WARP_ROWS + warp.rank % WARP_ROWS
        for at in unroll(range(0, len(pairs), 4)):
            asm(
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};",
                tile._element(row, 4 * at + warp.rank // WARP_ROWS * 8),
                *pairs[at : at + 4],
            )


def rounded(values: Any, dtype: Any) -> Fragment:
    """The fragment of a thread's array of f32."""
    dtype = np.dtype(dtype)
    if dtype not in PTX_TYPES:
        raise CompileError(f"a fragment is of f16 or bf16, not {dtype}")
    if target.is_gpu:
        pack = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
        wide = load_adjacent(values, len(values), values.itemsize)
        pairs = zip(wide[::2], wide[1::2], strict=True)
        return Fragment(dtype, tuple(asm(pack, *p, returns=u32, effects=False) for p in pairs))
    words = np.empty(len(values) // 2, u32)
    for at in range(len(values)):
        unchecked(words, at * dtype.itemsize, dtype)[()] = values[at]
    return Fragment(dtype, load_adjacent(words, len(words), words.itemsize))
