"""NumPy arrays over a bare address."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.arrays.layout import Layout
from oxide.runtime.backend import ALLOCATION_ALIGNMENT


class _Exporter:
    def __init__(self, interface: dict[str, Any], keep: object) -> None:
        self.__array_interface__ = interface
        self.keep = keep


def array_at(
    address: int, layout: Layout, *, readonly: bool = False, keep: object = None
) -> NDArray[Any]:
    """Wrap memory without reading it. The result keeps `keep` alive."""
    typestr = f"|V{layout.stored.itemsize}"
    interface = {
        "version": 3,
        # An empty array may have a null address, which NumPy does not accept.
        "data": (address or ALLOCATION_ALIGNMENT, readonly),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": typestr,
        "descr": [("", typestr)],  # NumPy 2.1.0 crashes on a void type without this.
    }
    return np.asarray(_Exporter(interface, keep)).view(layout.stored)


def address_of(array: NDArray[Any]) -> int:
    """Return the address of an array's first element."""
    return array.ctypes.data


def aligned_bytes(nbytes: int) -> NDArray[np.uint8]:
    """Allocate uninitialised host memory, aligned as a GPU's is. Raises `MemoryError`."""
    try:
        storage = np.empty(nbytes + ALLOCATION_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes on the host") from None
    return storage[-address_of(storage) % ALLOCATION_ALIGNMENT :][:nbytes]
