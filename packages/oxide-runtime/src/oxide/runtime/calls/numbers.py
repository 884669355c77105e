"""The classes of number that kernels take, and the conversions between them."""

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from oxide.runtime.abi.dtypes import dtype_named
from oxide.runtime.interop.dynamo import as_written

_PYTHON_CLASSES = {f"python.{cls.__name__}": cls for cls in (bool, int, float, complex)}
_INT_RANGE = range(-(2**63), 2**63)
_BASES: Any = (int, float, complex, np.generic)
_SHORT_FLOAT_NAMES = {"bfloat16": "bf16", "float8_e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"}


class NumberType(NamedTuple):
    """A class of number, Python's or NumPy's."""

    name: str
    """NumPy's name for it, or `python.int` and the like."""
    cls: Any
    dtype: np.dtype[Any]
    family: Literal["bool", "int", "float", "complex"]
    values: range | None = None
    """What an integer type holds."""

    def __str__(self) -> str:
        """As a kernel spells it."""
        if self.name in _PYTHON_CLASSES or self.family == "bool":
            return self.family
        return _SHORT_FLOAT_NAMES.get(self.name, f"{self.dtype.kind}{8 * self.dtype.itemsize}")


def number_named(name: str) -> NumberType | None:
    """Return the type of that `NumberType.name`, if there is one."""
    if name in _PYTHON_CLASSES:
        return _described(_PYTHON_CLASSES[name])
    dtype = dtype_named(name)
    return None if dtype is None else number_type(dtype.type)


def number_type(cls: Any) -> NumberType | None:
    """Describe a class, or return `None` unless it is exactly one that kernels compute with."""
    # Other classes stay out of the cache, which would keep them alive.
    return _described(cls) if issubclass(cls, _BASES) else None


@cache
def _described(cls: Any) -> NumberType | None:
    if cls in _PYTHON_CLASSES.values():
        name, dtype = f"python.{cls.__name__}", np.dtype(np.int64 if cls is int else cls)
    elif not issubclass(cls, np.generic):
        return None
    else:
        try:
            dtype = np.dtype(cls)
        except TypeError:  # An abstract class, such as `np.floating`.
            return None
        name, named = dtype.name, dtype_named(dtype.name)
        if named is None or dtype.type is not cls:
            return None
        cls, dtype = named.type, named
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return NumberType(name, cls, dtype, "int", range(limits.min, limits.max + 1))
    family: Any = {"b": "bool", "c": "complex"}.get(dtype.kind, "float")
    return NumberType(name, cls, dtype, family)


def converted(cls: Any, value: Any) -> Any:
    """Convert an argument to a real class, as an annotation asks.

    Raises `TypeError` for a non-real, or a float where an integer or a bool is wanted, and
    `OverflowError` if it does not fit.
    """
    value = as_written(value)
    given = number_type(type(value))
    if given is None and isinstance(value, int | float):
        given = _described(int if isinstance(value, int) else float)
    wanted = require_convertible(cls, given, type(value).__name__)
    if wanted.family == "float":
        with np.errstate(over="ignore"):
            return cls(float(value))
    if wanted.values is not None and int(value) not in wanted.values:
        raise OverflowError(f"{value} is out of bounds for {wanted}")
    return cls(int(value))


def require_convertible(cls: Any, given: NumberType | None, what: str) -> NumberType:
    """Describe `cls`, or raise `TypeError` unless that annotation takes a `given` number."""
    wanted = _described(cls)
    if wanted is None or wanted.family == "complex":
        raise TypeError(f"expected {cls.__name__}, got {what}")
    if given is None or given.family not in ("bool", "int", wanted.family):
        raise TypeError(f"expected {wanted}, got {what}")
    return wanted


def in_range(number: Any) -> Any:
    """The same number. Raises `OverflowError` if it is an `int` that no kernel can take."""
    if type(number) is int and number not in _INT_RANGE:
        raise OverflowError(f"{number} does not fit a 64-bit int; pass it as `np.uint64(...)`")
    return number
