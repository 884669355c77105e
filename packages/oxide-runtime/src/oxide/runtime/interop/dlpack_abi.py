"""DLPack's C structures and codes."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)
_READ_ONLY = 1

_TYPE_CODES: dict[int, tuple[Any, ...]] = {
    0: (np.int8, np.int16, np.int32, np.int64),
    1: (np.uint8, np.uint16, np.uint32, np.uint64),
    2: (np.float16, np.float32, np.float64),
    4: (ml_dtypes.bfloat16,),
    5: (np.complex64, np.complex128),
    6: (np.bool_,),
    10: (ml_dtypes.float8_e4m3fn,),
    12: (ml_dtypes.float8_e5m2,),
}
CODE_OF_DTYPE = {np.dtype(kind): code for code, kinds in _TYPE_CODES.items() for kind in kinds}
DTYPE_OF_CODE = {(code, 8 * dtype.itemsize): dtype for dtype, code in CODE_OF_DTYPE.items()}


class Tensor(ctypes.Structure):
    """`DLTensor`, which is also how the unversioned `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


# Private prototypes: the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> tuple[Tensor, bool]:
    """Return the tensor in a capsule, which still owns it, and whether it is read-only."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name)), False
    if name != b"dltensor_versioned":
        raise TypeError(f"expected an unused DLPack capsule, got one named {name!r}")
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
    if managed.major != VERSION[0]:
        raise TypeError(f"the array uses DLPack {managed.major}; Oxide reads DLPack {VERSION[0]}")
    return managed.tensor, bool(managed.flags & _READ_ONLY)
