"""What the accumulators of a warp and of a warpgroup have in common."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    asm,
    constant,
    load_adjacent,
    model_state,
    store_adjacent,
)
from oxide.lang.dtypes import Integer, f32, u32
from oxide.lang.groups.block import block
from oxide.lang.groups.warp import warp
from oxide.lang.hardware import target
from oxide.lang.maths import fma
from oxide.lang.tensor_cores.fragments import (
    ACCUMULATOR_TYPES,
    PTX_TYPES,
    Fragment,
    element_of,
    fragment_of,
    registers_for,
    widened,
)
from oxide.lang.tensor_cores.layouts import FragmentLayout, checked_corner, register_range
from oxide.lang.tiles import Tile, oriented
from oxide.runtime.abi import MAX_THREADS

_HALVES = ("float16", "bfloat16")
_QUAD_XOR_MASKS = (1, 2)
"""XOR with these reaches the other lanes of a quad, which hold the rest of a lane's rows."""


class AccumulatorBase:
    """An MMA accumulator in registers, zero at first. Yields this thread's `(row, col, value)`s."""

    def __init__(self, warps: int, rows: int, cols: int, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        """The accumulator's dtype."""
        if self.dtype not in ACCUMULATOR_TYPES:
            raise CompileError(f"an accumulator is of f32, f64 or i32, not {self.dtype}")
        self.shape = rows, cols
        """The rows and the columns of the whole matrix: constants."""
        self._layout = FragmentLayout(warps, rows // warps, cols, per_lane=2)
        self._values = np.empty(self._layout.count, dtype)
        self._set((0,) * self._layout.count)

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        self._before_use()
        for number, row, col in self._layout.elements():
            yield row, col, self._values[number]

    def update(self, function: Callable[[Any, int, int], Any]) -> None:
        """Replace each of this thread's values with `function(value, row, col)`."""
        self._before_use()
        for number, row, col in self._layout.elements():
            self._values[number] = function(self._values[number], row, col)

    def fold_rows(self, op: Callable[[Any, Any], Any]) -> tuple[Any, ...]:
        """Reduce this thread's values in each row by `op`, in any order: one result a row."""
        self._before_use()
        values, period = self._get(), 2 * self._layout.down
        # Two independent chains for each row, to hide the latency of `op`.
        chains = [functools.reduce(op, values[first::period]) for first in range(period)]
        return tuple(map(op, chains[::2], chains[1::2]))

    def join_rows(self, op: Callable[[Any, Any], Any], shares: Sequence[Any]) -> tuple[Any, ...]:
        """Combine `fold_rows`'s results across each row's four lanes, by a commutative `op`."""
        self._require_rows(shares)
        joined = tuple(shares)
        for distance in unroll(_QUAD_XOR_MASKS):
            joined = tuple(op(share, warp.shuffle_xor(share, distance)) for share in joined)
        return joined

    def update_rows(self, function: Callable[[Any, Any], Any], per_row: Sequence[Any]) -> None:
        """Replace each value with `function(value, x)`, where `x` is its row's entry in `per_row`.

        Raises `CompileError` unless there are as many entries as `fold_rows` gives.
        """
        self._require_rows(per_row)
        self._before_use()
        self._set(tuple(map(function, self._get(), self._by_row(per_row))))

    def _by_row(self, per_row: Sequence[Any]) -> tuple[Any, ...]:
        """Each value's entry."""
        return tuple(entry for entry in per_row for _ in range(2)) * self._layout.across

    def _require_rows(self, entries: Sequence[Any]) -> None:
        if len(entries) != self._layout.down:
            raise CompileError(f"each thread has {self._layout.down} rows, not {len(entries)}")

    def add(self, other: "AccumulatorBase") -> None:
        """`self += other`. Raises `CompileError` unless that is an accumulator just like this."""
        self._before_adding(other)
        for number in register_range(self._layout.count):
            self._values[number] += other._values[number]

    def add_scaled(
        self, other: "AccumulatorBase", per_row: Sequence[Any], per_col: Sequence[Any] | None = None
    ) -> None:
        """`self += other * (per_row * per_col)`, with a factor for each of this thread's rows, and
        optionally for each of its columns. Both are in rising order.

        Raises `CompileError` as `add` does, and for the wrong number of factors.
        """
        self._before_adding(other)
        self._require_rows(per_row)
        values, factors = other._get(), self._by_row(per_row)
        down, across = self._layout.down, self._layout.across
        if per_col is not None:
            if len(per_col) != 2 * across:
                raise CompileError(f"each thread has {2 * across} columns, not {len(per_col)}")
            by_col = [per_col[n // (2 * down) * 2 + n % 2] for n in range(len(values))]
            factors = tuple(a * b for a, b in zip(factors, by_col, strict=True))
        add = (lambda a, b, c: a * b + c) if self.dtype.kind == "i" else fma
        self._set(tuple(map(add, values, factors, self._get())))

    def _before_adding(self, other: "AccumulatorBase") -> None:
        if type(other) is not type(self) or (other.shape, other.dtype) != (self.shape, self.dtype):
            raise CompileError(f"this adds another accumulator of {self.shape} and {self.dtype}")
        self._before_use()
        other._before_use()

    def rounded(self, dtype: Any) -> Fragment:
        """A copy rounded to f16 or bf16: an A fragment, which takes half the registers."""
        dtype = np.dtype(dtype)
        if dtype.name not in _HALVES:
            raise CompileError(
                f"an accumulator is rounded to a fragment of f16 or bf16, not {dtype}"
            )
        self._before_use()
        if target.is_gpu and target.has("bf16") and self.dtype == f32:
            pack, wide = f"cvt.rn.{PTX_TYPES[dtype.name]}x2.f32 $0, $2, $1;", self._get()
            pairs = zip(wide[::2], wide[1::2], strict=True)
            registers = tuple(asm(pack, *pair, returns=u32, effects=False) for pair in pairs)
            return Fragment(dtype, "C", self._layout, registers)
        registers = registers_for(self._layout, dtype)
        for number in register_range(self._layout.count):
            element_of(registers, number, dtype)[()] = self._values[number]
        return fragment_of(registers, dtype, "C", self._layout)

    def store(self, tile: Tile, corner: Sequence[Integer] = (0, 0)) -> None:
        """Write to a tile, in its dtype, from `corner`. Raises as `Fragment.store` does."""
        if not isinstance(tile, Tile):
            raise CompileError("this writes to an `ox.Tile`", "iterate to write to an array")
        if tile.dtype.name in _HALVES:
            self.rounded(tile.dtype).store(tile, corner)
            return
        top, left = checked_corner(tile, corner, self.shape)
        for row, col, value in self:
            tile._element(top + row, left + col)[()] = value

    def _before_use(self) -> None:
        """For the checker: report a use while an asynchronous MMA may be writing the values."""

    def _get(self) -> tuple[Any, ...]:
        return load_adjacent(self._values, len(self._values), self.dtype.itemsize)  # type: ignore[no-any-return]

    def _set(self, values: Sequence[Any]) -> None:
        store_adjacent(self._values, values, self.dtype.itemsize)

    def _gathered(self, fragment: Fragment) -> Any:
        """For a model: this warp's band of a fragment, gathered where all its lanes can read it."""
        layout, threads = fragment._layout, block.size if constant(block.size) else MAX_THREADS
        shape = (threads + warp.size - 1) // warp.size, layout.lines, layout.length
        name = f"operand {fragment.order} {shape} {self.dtype}"
        lines = model_state(name, shape, self.dtype)[warp.index_in_block()]
        warp.ballot(True)
        for row, col, value in fragment:
            line, along = oriented((row, col), fragment.order)
            lines[line - layout.first_line, along] = widened(value, self.dtype)
        warp.ballot(True)
        return lines
