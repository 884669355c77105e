"""Number types, and their correspondence between Python, NumPy and the IR.

The classes of ml_dtypes are known by name, since importing it can take half a second.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.frontend.guards import ml_dtypes_name
from oxide.codegen.frontend.values import Scalar
from oxide.runtime.abi import as_dtype


class Kind(NamedTuple):
    """The type of a number: an IR type, and whether the number is *weak*.

    A weak one, Python's `bool`, `int` or `float`, adapts to the other operand in promotion.
    """

    type: ir.Type
    weak: bool = False

    @property
    def python_type(self) -> Any:
        return _PYTHON_TYPES[self.type] if self.weak else numpy_type(self.type)

    def __str__(self) -> str:
        return str(self.python_type.__name__) if self.weak else self.type.name


BOOL, INT, FLOAT = (Kind(type, weak=True) for type in (ir.BOOL, ir.I64, ir.F64))
UINT = Kind(ir.U64, weak=True)
"""An `int` that is known to lie in `range(2**64)`, as a hash does after a 64-bit mask."""

_NUMPY_TYPES: dict[ir.Type, Any] = {
    ir.BOOL: np.bool_,
    ir.I8: np.int8,
    ir.I16: np.int16,
    ir.I32: np.int32,
    ir.I64: np.int64,
    ir.U8: np.uint8,
    ir.U16: np.uint16,
    ir.U32: np.uint32,
    ir.U64: np.uint64,
    ir.F16: np.float16,
    ir.F32: np.float32,
    ir.F64: np.float64,
}
ML_KINDS = {
    "float8_e4m3fn": Kind(ir.F8E4M3),
    "float8_e5m2": Kind(ir.F8E5M2),
    "bfloat16": Kind(ir.BF16),
}
"""The kind of each class of ml_dtypes that kernels have, by its name."""
_ML_NAMES = {kind.type: name for name, kind in ML_KINDS.items()}
_PYTHON_TYPES = {ir.BOOL: bool, ir.I64: int, ir.U64: int, ir.F64: float}
_BY_DTYPE = {np.dtype(scalar): type for type, scalar in _NUMPY_TYPES.items()}

STANDARD_KINDS: dict[type, Kind] = {
    **{scalar: Kind(type) for type, scalar in _NUMPY_TYPES.items()},
    **{scalar: Kind(_BY_DTYPE[np.dtype(scalar)]) for scalar in (np.longlong, np.ulonglong)},
    **{kind.python_type: kind for kind in (BOOL, INT, FLOAT)},
}
"""The kind of each of Python's and NumPy's classes of real number."""

COMPLEX_TYPES: dict[Kind, type] = {
    FLOAT: complex,
    Kind(ir.F32): np.complex64,
    Kind(ir.F64): np.complex128,
}
"""The class of complex number whose parts are of each kind."""

_NUMBER_BASES = (int, float, np.generic)
_OF_SCALAR = {tuple(kind): kind for kind in (*STANDARD_KINDS.values(), *ML_KINDS.values(), UINT)}


@functools.cache
def numpy_type(type: ir.Type) -> Any:
    """The class of a scalar of this type, in NumPy or in ml_dtypes."""
    return _NUMPY_TYPES.get(type) or as_dtype(_ML_NAMES[type]).type


def kind_of_class(cls: Any) -> Kind | None:
    """The kind of exactly this class of real number; `None` for any other object."""
    if not isinstance(cls, type):
        return None
    return STANDARD_KINDS.get(cls) or ML_KINDS.get(ml_dtypes_name(cls))


def type_of_dtype(dtype: np.dtype[Any]) -> ir.Type | None:
    if (found := _BY_DTYPE.get(dtype)) is not None:
        return found
    kind = ML_KINDS.get(ml_dtypes_name(dtype.type))
    return kind.type if kind and dtype == np.dtype(dtype.type) else None


def kind_of(value: Any) -> Kind | None:
    """The kind of a real number, constant or not; `None` for anything else."""
    if type(value) is Scalar:
        return _OF_SCALAR.get((value.value.type, value.weak))
    kind = STANDARD_KINDS.get(type(value))
    if kind is not None or not isinstance(value, _NUMBER_BASES):
        return kind
    if isinstance(value, int | float):
        return INT if isinstance(value, int) else FLOAT
    return kind_of_class(type(value))


def number_kind(value: Any) -> Kind:
    """The kind of what is known to be a number."""
    kind = kind_of(value)
    assert kind is not None
    return kind


def is_python_constant(value: Any) -> bool:
    """Whether a number is a constant of one of Python's own types, and not a NumPy scalar."""
    return not isinstance(value, Scalar | np.generic)


def integer_type(signed: bool, bits: int) -> ir.Type:
    return ir.TYPES[f"{'i' if signed else 'u'}{bits}"]
