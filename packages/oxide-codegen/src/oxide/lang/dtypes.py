"""The number types. They are NumPy's and ml_dtypes' own scalar classes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

# As ml_dtypes declares these, mypy would refuse them as annotations, and their arithmetic.
f8e4m3: Any = ml_dtypes.float8_e4m3fn
f8e5m2: Any = ml_dtypes.float8_e5m2
bf16: Any = ml_dtypes.bfloat16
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


def low_word(value: Integer) -> u32:
    """The low 32 bits of an `int`, with no check that it fits."""
    return u32(i64(value))
