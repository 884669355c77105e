"""`mma.sync`: a warp multiplies fragments on the tensor cores of any chip."""

from dataclasses import dataclass
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import asm, constant, require
from oxide.lang.dtypes import f16, f32, f64
from oxide.lang.groups.warp import check_full_warp
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import operand_list
from oxide.lang.tensor_cores.accumulators import AccumulatorBase
from oxide.lang.tensor_cores.fragments import (
    ACCUMULATOR_TYPES,
    FP8,
    PTX_TYPES,
    Fragment,
    check_dtypes,
    is_operand,
)
from oxide.lang.tensor_cores.layouts import SUBTILE_LINES

_M = 2 * SUBTILE_LINES
_FEATURES = {"bfloat16": "bf16", "float32": "tf32", "float64": "f64_mma"}


@dataclass(frozen=True)
class _Instruction:
    """The shape of one `mma.sync`: its A operand in subtiles, down M and across K. N is 8."""

    down: int
    across: int

    def template(self, dtype: Any, accumulator: Any, k: int) -> str:
        counts = 2 * self.down, self.down * self.across, self.across
        total, a, b = [operand_list(sum(counts[:at]), counts[at]) for at in range(3)]
        shape = f"m{self.down * SUBTILE_LINES}n{SUBTILE_LINES}k{self.across * k}"
        c_type, ab_type = ACCUMULATOR_TYPES[accumulator], PTX_TYPES[dtype.name]
        types = f"{c_type}.{ab_type}.{ab_type}.{c_type}"
        return f"mma.sync.aligned.{shape}.row.col.{types} {total}, {a}, {b}, {total};"


def _largest_instruction(dtype: Any) -> _Instruction:
    if dtype.name in FP8:
        raise CompileError("a warp cannot multiply fp8", "use a warpgroup's `ox.Accumulator`")
    if dtype.name in _FEATURES:
        target.require(_FEATURES[dtype.name])
    if dtype == f64:
        return _Instruction(2, 2) if target.has("tma") else _Instruction(1, 1)
    if target.has("bf16"):
        return _Instruction(2, 2)
    return _Instruction(2, 1) if dtype == f16 else _Instruction(1, 1)


class WarpAccumulator(AccumulatorBase):
    """The accumulator of `mma.sync`, zero at first. All 32 lanes of its warp make the same calls.

    Its `shape` (M, N) is a constant multiple of (16, 8), or this raises `CompileError`. An MMA from
    which a lane is missing raises `DeadlockError`.
    """

    def __init__(self, shape: tuple[int, int], dtype: Any = f32) -> None:
        if (
            not constant(shape)
            or len(shape) != 2
            or min(shape) < 1
            or shape[0] % _M
            or shape[1] % SUBTILE_LINES
        ):
            raise CompileError(f"the shape must be a constant multiple of {(_M, SUBTILE_LINES)}")
        super().__init__(1, shape[0], shape[1], dtype)

    def multiply(self, a: Fragment, b: Fragment, *, tf32: bool = False) -> None:
        """`self += a @ b`, for a warp's A and B fragments of f16, bf16, f32, f64, i8 or u8.

        K is a multiple of 32 bytes (64 of f64). f32 needs `tf32`, and is truncated to 10 bits of
        mantissa. Raises `CompileError` if the operands, the accumulator or the chip do not suit.
        """
        for operand, order in unroll(((a, "C"), (b, "F"))):
            if not is_operand(operand, order, warps=1):
                raise CompileError("a warp multiplies its `Fragment.left` by its `Fragment.right`")
        check_dtypes(a.dtype, b.dtype, self.dtype, tf32)
        instruction, k = _largest_instruction(a.dtype), a.shape[1]
        if (a.shape[0], *b.shape) != (self.shape[0], k, self.shape[1]) or a._layout.across % 2:
            raise CompileError(
                f"cannot multiply {a.shape} by {b.shape} into {self.shape};"
                f" K must also be a multiple of {2 * a._layout.subtile_length}"
            )
        require("every_thread")
        if not check_full_warp():
            return
        if target.is_gpu:
            self._issue(instruction, a, b)
            return
        left, right = self._gathered(a), self._gathered(b)
        for number in range(len(self._values)):
            row, col = self._layout.coordinates(number)
            for along in range(k):
                self._values[number] += left[row, along] * right[col, along]

    def _issue(self, instruction: _Instruction, a: Fragment, b: Fragment) -> None:
        template = instruction.template(a.dtype, self.dtype, a._layout.subtile_length)
        values, downs, steps = list(self._get()), range(instruction.down), range(instruction.across)
        for k in unroll(range(0, a._layout.across, instruction.across)):
            for col in unroll(range(b._layout.down)):
                right = [b._registers[b._layout.subtile(col, k + step)] for step in steps]
                for row in unroll(range(0, a._layout.down, instruction.down)):
                    left = [
                        a._registers[a._layout.subtile(row + down, k + step)]
                        for step in steps
                        for down in downs
                    ]
                    first = 2 * self._layout.subtile(row, col)
                    part = slice(first, first + 2 * instruction.down)
                    values[part] = asm(template, *left, *right, updates=values[part])
        self._set(values)
