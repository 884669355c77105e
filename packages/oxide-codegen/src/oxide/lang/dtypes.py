"""The number types. They are NumPy's and ml_dtypes' own scalar classes.

`bf16`, `f8e4m3` and `f8e5m2` are looked up on first use, since importing ml_dtypes can take half a
second. So code that any dtype may reach tells those apart by `dtype.name`.
"""

from typing import Any, TypeAlias

import numpy as np

from oxide.runtime.abi import as_dtype

# As ml_dtypes declares these, mypy would refuse them as annotations, and their arithmetic.
f8e4m3: Any
f8e5m2: Any
bf16: Any
f16 = np.float16
f32 = np.float32
f64 = np.float64
i8 = np.int8
i16 = np.int16
i32 = np.int32
i64 = np.int64
u8 = np.uint8
u16 = np.uint16
u32 = np.uint32
u64 = np.uint64
c64 = np.complex64
c128 = np.complex128

Integer: TypeAlias = int | np.integer[Any]
"""A position or a count that may be a run-time value, and so of any integer type."""

_ML_NAMES = {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "bf16": "bfloat16"}


def __getattr__(name: str) -> Any:
    if name not in _ML_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, as_dtype(_ML_NAMES[name]).type)


def low_word(value: Integer) -> u32:
    """The low 32 bits of an `int`, with no check that it fits."""
    return u32(i64(value))
