"""Fragments: the A and B operands of an MMA, in the registers of a warp or a warpgroup."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import (
    as_position,
    constant,
    expect,
    load_adjacent,
    store_adjacent,
    unchecked,
)
from oxide.lang.dtypes import Integer, f32, f64, i32, u32
from oxide.lang.groups.warp import check_full_warp, warp
from oxide.lang.groups.warpgroup import Warpgroup, warpgroup
from oxide.lang.pairs import bf16x2, f16x2
from oxide.lang.tensor_cores.layouts import (
    LANES_PER_LINE,
    SUBTILE_LINES,
    FragmentLayout,
    MatrixCopy,
    checked_corner,
    register_range,
)
from oxide.lang.tiles import Order, Tile, oriented

PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "float64": "f64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
}
"""By the dtype's name."""
ACCUMULATOR_TYPES = {np.dtype(f32): "f32", np.dtype(f64): "f64", np.dtype(i32): "s32"}
FP8 = ("float8_e4m3fn", "float8_e5m2")

_TF32_BITS = u32(0xFFFFE000)


def check_dtypes(a: Any, b: Any, accumulator: Any, tf32: bool) -> None:
    """Raise `CompileError` unless these can be multiplied into `accumulator`."""
    if a.name not in PTX_TYPES or (a != b and not (a.name in FP8 and b.name in FP8)):
        raise CompileError(f"both operands must be one of {', '.join(PTX_TYPES)}, not {a} and {b}")
    needed = np.dtype(i32 if a.kind in "iu" else f64 if a == f64 else f32)
    if accumulator != needed:
        raise CompileError(f"products of {a} need an accumulator of {needed}, not {accumulator}")
    if a == f32 and tf32 is not True:
        raise CompileError(
            "the tensor cores read only the first 10 bits of an f32's mantissa",
            "pass `tf32=True` if that is enough",
        )


def widened(value: Any, accumulator: Any) -> Any:
    """For a model: an operand as tensor cores read it (f32 as tf32), in the accumulator's dtype."""
    return (
        (value.view(u32) & _TF32_BITS).view(f32) if value.dtype == f32 else accumulator.type(value)
    )


@dataclass(frozen=True)
class Fragment:
    """An MMA operand in registers. Iterating gives this thread's `(row, col, value)`s.

    `left` loads an A operand and `right` a B operand, and an accumulator's `rounded` gives an A.
    All the threads that hold it make the same calls, with the same arguments.
    """

    dtype: Any
    """The type of the elements."""
    order: Order
    """"C" for an A operand, whose registers each hold part of a row, and "F" for a B operand."""
    _layout: FragmentLayout
    _registers: tuple[Any, ...]

    @staticmethod
    def left(
        source: Any, corner: Sequence[Integer], shape: tuple[int, int], group: Any = warp
    ) -> "Fragment":
        """Load the A operand (M x K) at `corner` of `source`, for `ox.warp` or `ox.warpgroup`.

        `source` is a `Tile`, which `ldmatrix` reads, a 2-d array, or anything with a `dtype` and
        `[row, col]`. Each warp gets a multiple of 8 rows, and a row is a multiple of 16 bytes (32
        of f64), else `CompileError`. Raises `IndexError` if the operand leaves the source, and
        `ValueError` unless it is 16-byte aligned along a tile's contiguous axis.
        """
        return _read(source, corner, shape, "C", _warps_of(group))

    @staticmethod
    def of_pairs(rows: Sequence[Sequence[f16x2 | bf16x2]], group: Any = warp) -> "Fragment":
        """An A operand of f16 or bf16 from pairs that this thread has computed, at no cost.

        `rows[i][j]` is in row `8 * i + lane // 4` of the warp's band, from column
        `8 * j + 2 * (lane % 4)`. Raises `CompileError` unless the rows are equally long, and hold
        pairs of one type.
        """
        pairs = [row[j] for j in range(min((len(row) for row in rows), default=0)) for row in rows]
        is_whole = pairs and len(pairs) == sum(len(row) for row in rows)
        if not is_whole or not any(all(type(p) is cls for p in pairs) for cls in (f16x2, bf16x2)):
            raise CompileError("this takes equally long rows of `ox.f16x2`, or of `ox.bf16x2`")
        shape = len(rows) * SUBTILE_LINES, len(rows[0]) * LANES_PER_LINE * 2
        layout = FragmentLayout(_warps_of(group), shape[0], shape[1], per_lane=2)
        return Fragment(np.dtype(pairs[0]._number()), "C", layout, tuple(p.bits for p in pairs))

    @staticmethod
    def right(source: Any, corner: Sequence[Integer], shape: tuple[int, int]) -> "Fragment":
        """Load a warp's B operand (K x N). The rules are those of `left` for its transpose."""
        return _read(source, corner, shape, "F", 1)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the columns of the whole matrix: constants."""
        return oriented((self._layout.warps * self._layout.lines, self._layout.length), self.order)

    @property
    def T(self) -> "Fragment":
        """The transpose, in the same registers: that of an A operand is a B operand."""
        return replace(self, order="F" if self.order == "C" else "C")

    def to_words(self) -> tuple[tuple[Any, ...], ...]:
        """This thread's registers, for each of its rows of an A operand or columns of a B operand.

        Register `j` has the four bytes from `16 * j + 4 * (lane % 4)`, or one f64.
        """
        return tuple(self._registers[row :: self._layout.down] for row in range(self._layout.down))

    def columns(self, first: int, count: int) -> "Fragment":
        """A slice along K of an A operand: `count` columns from `first`. Raises `CompileError`
        unless they exist, and both are constant multiples of 16 bytes (32 of f64)."""
        layout, unit = self._layout, self._layout.subtile_length
        if self.order != "C":
            raise CompileError("only a left operand is cut into columns")
        if (
            not constant((first, count))
            or (first | count) % unit
            or not 0 <= first < first + count <= layout.length
        ):
            raise CompileError(
                f"a fragment's {layout.length} columns are cut at constant multiples of {unit}"
            )
        start, stop = layout.subtile(0, first // unit), layout.subtile(0, (first + count) // unit)
        return Fragment(self.dtype, "C", replace(layout, length=count), self._registers[start:stop])

    def store(self, tile: Tile, corner: Sequence[Integer] = (0, 0)) -> None:
        """Store to a tile of this dtype at `corner`, by `stmatrix` if it can. Raises as `left`."""
        if not isinstance(tile, Tile) or tile.dtype != self.dtype:
            raise CompileError(f"this needs a tile of {self.dtype}")
        top, left = checked_corner(tile, corner, self.shape)
        lines = tile if self.order == "C" else tile.T
        if MatrixCopy.can_move(lines):
            start = oriented((top, left), self.order)
            MatrixCopy(lines, start, self._layout, self.order == "F").store(self._register_array())
            return
        if self._layout.warps == 1:
            check_full_warp()
        for row, col, value in self:
            tile._element(top + row, left + col)[()] = value

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        registers = self._register_array()
        for number in register_range(self._layout.count):
            row, col = oriented(self._layout.coordinates(number), self.order)
            yield row, col, element_of(registers, number, self.dtype)[()]

    def _register_array(self) -> Any:
        registers = registers_for(self._layout, self.dtype)
        store_adjacent(registers, self._registers, registers.itemsize)
        return registers


def _warps_of(group: Any) -> int:
    if not isinstance(group, Warpgroup) and group != warp:
        raise CompileError("a fragment belongs to `ox.warp` or `ox.warpgroup`")
    if isinstance(group, Warpgroup):
        warpgroup._require_all_threads()
    return group.size // warp.size  # type: ignore[no-any-return]


def is_operand(value: Any, order: str, warps: int) -> bool:
    """Whether `value` is a fragment in that order, which so many warps hold."""
    return isinstance(value, Fragment) and (value.order, value._layout.warps) == (order, warps)


def registers_for(layout: FragmentLayout, dtype: Any) -> Any:
    """A thread's array with one uninitialised register for each subtile."""
    return np.empty(layout.down * layout.across, dtype if dtype.itemsize > 4 else u32)


def element_of(registers: Any, number: int, dtype: Any) -> Any:
    return unchecked(registers, number * dtype.itemsize, dtype)


def fragment_of(registers: Any, dtype: Any, order: Order, layout: FragmentLayout) -> Fragment:
    return Fragment(
        dtype, order, layout, load_adjacent(registers, len(registers), registers.itemsize)
    )


def _read(
    source: Any, corner: Sequence[Integer], shape: tuple[int, int], order: Order, warps: int
) -> Fragment:
    dtype = np.dtype(source.dtype)
    if dtype.name not in PTX_TYPES:
        raise CompileError(f"the tensor cores take {', '.join(PTX_TYPES)}, not {dtype}")
    if not constant(shape) or len(shape) != 2:
        raise CompileError("a fragment needs a constant shape of two lengths")
    (lines, length), per_lane = oriented(shape, order), max(4 // dtype.itemsize, 1)
    units = warps * SUBTILE_LINES, LANES_PER_LINE * per_lane
    if min(shape) < 1 or lines % units[0] or length % units[1]:
        raise CompileError(
            f"this fragment of {dtype} is made of parts of {oriented(units, order)},"
            f" and so cannot be {shape}"
        )
    layout, is_tile = (
        FragmentLayout(warps, lines // warps, length, per_lane),
        isinstance(source, Tile),
    )
    registers = registers_for(layout, dtype)
    top, left = checked_corner(source, corner, shape) if is_tile else map(as_position, corner)
    if isinstance(source, np.ndarray):
        expect((top >= 0) & (left >= 0), IndexError, f"a matrix cannot start at ({top}, {left})")
    if is_tile and MatrixCopy.can_move(tile := source if order == "C" else source.T):
        MatrixCopy(tile, oriented((top, left), order), layout, order == "F").load(registers)
    else:
        for number in register_range(layout.count):
            row, col = oriented(layout.coordinates(number), order)
            element_of(registers, number, dtype)[()] = source[top + row, left + col]
    return fragment_of(registers, dtype, order, layout)
