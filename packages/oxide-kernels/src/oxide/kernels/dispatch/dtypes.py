"""The library's dtype rules: what it accepts, promotes to, accumulates in and returns."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import oxide.lang as ox

DType = np.dtype[Any]
DTypeCheck = Callable[[DType, str], None]
"""Raises `TypeError` unless it accepts the dtype, for the argument of that name."""


class DTypeSet:
    """Some dtypes, held by name so that asking for another one does not import ml_dtypes."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def __contains__(self, dtype: DType) -> bool:
        return dtype.type.__name__ in self._names and dtype.isnative

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)


FP8 = DTypeSet("float8_e4m3fn", "float8_e5m2")
BF16 = DTypeSet("bfloat16")
BF16_AND_FP8 = DTypeSet(*BF16, *FP8)
HALVES = DTypeSet("float16", *BF16)
COMPUTED = DTypeSet(*HALVES, "float32", "float64")
"""The floats that attention, the norms and convolutions accept."""
_FLOATS = DTypeSet(*FP8, *COMPUTED)


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_inexact(dtype: DType) -> bool:
    return dtype in _FLOATS or dtype.kind == "c"


def is_real(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype in _FLOATS


def part_dtype(dtype: DType) -> DType:
    """That of a complex number's real and imaginary parts. A real dtype is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def require_real(dtype: DType, name: str) -> None:
    if not is_real(dtype):
        raise TypeError(f"`{name}` must hold bools, integers or real floats, not {dtype}")


def require_number(dtype: DType, name: str) -> None:
    if not is_real(dtype) and dtype not in (ox.c64, ox.c128):
        raise TypeError(f"`{name}` must hold bools, integers, floats or complexes, not {dtype}")


def as_dtype(asked: Any) -> DType:
    """`np.dtype(asked)`, which also accepts a PyTorch dtype."""
    if type(asked).__module__ == "torch":
        asked = str(asked).removeprefix("torch.")
    if isinstance(asked, str) and asked in (*BF16_AND_FP8, "int4"):
        import ml_dtypes

        asked = getattr(ml_dtypes, asked)
    dtype: DType = np.dtype(asked)
    return dtype


def require_out(out: DType | None, result: DType, whose: str) -> None:
    """Refuse an `out` of another dtype: a wider one would hide that the result was narrow."""
    if out is not None and out != result:
        raise TypeError(f"`out` must be of {result}, as {whose} is, not {out}")


def named_dtype(asked: Any, name: str, require: DTypeCheck = require_real) -> DType:
    """The dtype that the option `name` asks for, in the machine's byte order."""
    dtype = as_dtype(asked)
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    require(dtype, name)
    return dtype


def require_imaginary_part(source: DType, target: DType | None, name: str) -> None:
    """Refuse a cast that would drop it, where NumPy only warns."""
    if source.kind == "c" and target is not None and target.kind != "c":
        raise TypeError(f"`{name}` must be complex to hold a {source}, not {target}")


def total_dtype(source: DType, asked: Any, out: DType | None) -> DType:
    """The dtype that NumPy's `sum` and `cumsum` convert each element to, and return."""
    if asked is not None:
        dtype = named_dtype(asked, "dtype", require_number)
        require_imaginary_part(source, dtype, "dtype")
        return dtype
    if out is not None:
        return source if out == source else common_dtype(source, out)
    return source if is_inexact(source) else np.dtype(ox.u64 if source.kind == "u" else ox.i64)


def common_dtype(a: DType, b: DType) -> DType:
    """The promoted dtype of `a + b`. `np.promote_types` does not know bf16 and fp8."""
    if a == b:
        return a
    for narrow, other in ((a, b), (b, a)):
        if narrow in BF16_AND_FP8:
            fits = other.itemsize == 1 and (narrow in BF16 or not is_float(other))
            if fits or (narrow in FP8 and other in BF16):
                return narrow if fits else other
            return np.promote_types(ox.f32, ox.f32 if other in BF16_AND_FP8 else other)
    return np.promote_types(a, b)


def accumulator_dtype(result: DType) -> DType:
    """At least 32 bits. Casting the total to a narrower integer wraps as adding in that would."""
    if result.itemsize >= 4:
        return result
    return np.dtype(ox.f32 if is_float(result) else ox.i64 if result.kind == "b" else ox.i32)
