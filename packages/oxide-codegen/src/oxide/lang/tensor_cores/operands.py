"""The types that the tensor cores multiply, and what they add the products in."""

from typing import Any

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.lang.dtypes import bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, i32, u8, u32

PTX_TYPES = {
    np.dtype(f16): "f16",
    np.dtype(bf16): "bf16",
    np.dtype(f32): "tf32",
    np.dtype(f64): "f64",
    np.dtype(f8e4m3): "e4m3",
    np.dtype(f8e5m2): "e5m2",
    np.dtype(i8): "s8",
    np.dtype(u8): "u8",
}
SUM_TYPES = {np.dtype(f32): "f32", np.dtype(f64): "f64", np.dtype(i32): "s32"}
FP8 = (np.dtype(f8e4m3), np.dtype(f8e5m2))

_TF32_BITS = u32(0xFFFFE000)


def check_dtypes(a: Any, b: Any, sums: Any, tf32: bool) -> None:
    """Raise `CompileError` unless these can be multiplied into `sums`."""
    if a not in PTX_TYPES or (a != b and not (a in FP8 and b in FP8)):
        raise CompileError(
            f"both operands must be one of {', '.join(map(str, PTX_TYPES))}, not {a} and {b}"
        )
    needed = np.dtype(i32 if a.kind in "iu" else f64 if a == f64 else f32)
    if sums != needed:
        raise CompileError(f"products of {a} need an accumulator of {needed}, not {sums}")
    if a == f32 and tf32 is not True:
        raise CompileError(
            "the tensor cores read only the first 10 bits of an f32's mantissa",
            "pass `tf32=True` if that is enough",
        )


def widened(value: Any, sums: Any) -> Any:
    """For a model: an operand as the hardware reads it, in the accumulator's dtype."""
    return (value.view(u32) & _TF32_BITS).view(f32) if value.dtype == f32 else sums.type(value)
