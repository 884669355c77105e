"""Which subclasses of a library's array type a kernel may read as the plain array."""

import numpy as np

_KERNEL_OPERATIONS = (
    *("__getitem__", "__setitem__", "__len__", "__iter__", "__reversed__", "__contains__"),
    *("__getattribute__", "shape", "strides", "ndim", "size", "dtype", "itemsize"),
    *("T", "real", "imag", "transpose", "reshape", "fill"),
)
"""What a kernel does to an array's memory itself, without asking the array."""

_NUMPYS_OWN = ("memmap", "recarray")
"""These redefine some of that, but only to choose the class of a view or to add attributes."""


def require_plain(kind: type, base: type, remedy: str) -> None:
    """Raise `TypeError` if a subclass of `base` redefines something that a kernel would ignore."""
    for cls in kind.__mro__[: kind.__mro__.index(base)]:
        redefined = [name for name in _KERNEL_OPERATIONS if name in vars(cls)]
        if redefined and not any(cls is getattr(np, name) for name in _NUMPYS_OWN):
            raise TypeError(
                f"{kind.__name__} has its own `{redefined[0]}`, which a kernel would ignore; "
                f"for the plain array, pass {remedy}"
            )
