"""The element types that can be exchanged, by the names that NumPy and PyTorch share."""

from functools import cache
from typing import Any

import numpy as np

_NUMPY_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_ML_NAMES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


@cache
def dtype_named(name: str) -> np.dtype[Any] | None:
    """Return the dtype of that name, or `None` if kernels have no such type."""
    if name in _ML_NAMES:
        import ml_dtypes  # slower to import than NumPy itself, so only when it is needed

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name) if name in _NUMPY_NAMES else None


def from_torch(value: Any) -> Any:
    """Return NumPy's dtype for a `torch.dtype` that kernels have, and any other value as it is."""
    cls = type(value)
    if cls.__name__ != "dtype" or cls.__module__ != "torch":
        return value
    dtype = dtype_named(str(value).removeprefix("torch."))
    return value if dtype is None else dtype


def as_dtype(value: Any) -> np.dtype[Any]:
    """Return `np.dtype(value)`, where `value` may be one of PyTorch's. Raises `TypeError`."""
    if isinstance(value, str) and value in _ML_NAMES:
        value = dtype_named(value)  # NumPy knows the name only once ml_dtypes is imported.
    dtype: np.dtype[Any] = np.dtype(from_torch(value))
    return dtype
