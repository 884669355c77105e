"""DLPack's C structures and codes."""

import ctypes

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2

NAME_OF_TYPE = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (12, 8): "float8_e5m2",
}
"""The dtype's name for each type code and width."""

CODE_OF_NAME = {name: code for (code, _), name in NAME_OF_TYPE.items()}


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
    """Return the tensor in a capsule, which still owns it, and whether it must not be written.

    A write to a copy that the producer has made would be lost.
    """
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name)), False
    if name != b"dltensor_versioned":
        raise TypeError(f"expected an unused DLPack capsule, got one named {name!r}")
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
    if managed.major != VERSION[0]:
        raise TypeError(f"the array uses DLPack {managed.major}; Oxide reads DLPack {VERSION[0]}")
    return managed.tensor, bool(managed.flags & (_READ_ONLY | _IS_COPIED))


def mark_as_copy(capsule: object) -> None:
    """Say that the tensor is the consumer's alone, if the capsule has flags."""
    if (name := _capsule_name(capsule)) == b"dltensor_versioned":
        _VersionedTensor.from_address(_capsule_pointer(capsule, name)).flags |= _IS_COPIED
