"""A kernel's parameters, and where each one's bytes lie in the parameter buffer."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

VECTOR_BYTES = 16
"""The widest load or store, and so the alignment that kernels are specialised on."""

TENSOR_MAP_BYTES = 128


ALLOCATION_ALIGNMENT = 256

SPARE_BYTES = 4096
"""The size of a device's dummy allocation, whose address is passed for every empty array."""

NARROW = 2**31 - 2**24
"""The bound for 32-bit indexing. It is under 2^31 so that an index just past the end fits too."""

Access = Literal["read", "mut", "disjoint"]


class ArraySpec(NamedTuple):
    """What compiled code may assume about an array argument.

    The address and every stride are always multiples of the element's alignment. For a structured
    dtype, that is the strictest alignment of any dtype that compares equal to it.
    """

    dtype: np.dtype[Any]
    ndim: int
    unit_axis: int | None = None
    """The contiguous axis, if there is one: its stride is the size of an element."""
    aligned: bool = False
    """The address, and the stride of every axis but `unit_axis`, are multiples of 16 bytes."""
    narrow: bool = False
    """32-bit indexing is safe: every length and stride that is passed is in `range(NARROW)`, and
    the array spans at most `NARROW` times its element's alignment."""


class ArrayParam(NamedTuple):
    """An array, passed as its address, its lengths, then its strides in bytes.

    Index 0 must be safe to access even in an empty array, because a thread that fails a bounds
    check and cannot exit goes on with that index. So an empty array is passed with zero strides and
    the address of the dummy allocation (`SPARE_BYTES`), which its `unit_axis` must fit.
    """

    name: str
    spec: ArraySpec
    access: Access
    written: bool


class ScalarParam(NamedTuple):
    """A number or a bool, passed by value."""

    name: str
    dtype: np.dtype[Any]


class ListSpec(NamedTuple):
    """What compiled code may assume about a list or a tuple of like arrays, its *members*."""

    cls: type
    member: ArraySpec


class ListParam(NamedTuple):
    """The first of the three parameters of such a list, whatever its length.

    It is a null pointer, of which each member's address is an offset, so that the compiler can tell
    which list an access is to. Then come two `ScalarParam`s: the address of a table in the device's
    memory, and its number of rows. Each row has the words that an `ArrayParam` would be passed as.
    """

    name: str
    spec: ArraySpec
    access: Access
    written: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint64)

    def member(self, position: int) -> ArrayParam:
        return ArrayParam(f"{self.name}[{position}]", *self[1:])


Param = ArrayParam | ScalarParam | ListParam


class TensorMapParam(NamedTuple):
    """A TMA descriptor that the launch derives from one of the array arguments."""

    source: int
    """The array's position among the parameters."""
    axes: tuple[int, ...]
    """The array's axes, innermost first. The first has adjacent elements."""
    box: tuple[int, ...]
    """The elements that one copy moves along each of `axes`."""
    swizzle: int
    """The shared-memory swizzle in bytes: 0, 32, 64 or 128."""


class Quantity(NamedTuple):
    """A number of a launch: a leaf's value; an array's length, its stride in bytes as that is
    passed, the greatest common divisor of that and `VECTOR_BYTES` (`pitch_alignment`), or its
    address modulo `VECTOR_BYTES`; or an extent of the caller's geometry."""

    kind: Literal["value", "length", "stride", "pitch_alignment", "misalignment", "grid", "block"]
    leaf: int = 0
    axis: int = 0


class ShapeGuard(NamedTuple):
    """The inequality `sum(quantity * coefficient for ... in terms) + constant >= 0`."""

    terms: tuple[tuple[Quantity, int], ...]
    constant: int


Expression = tuple[Any, ...]
"""A `Quantity`; a constant: `("f64", hex)`, `("i64", n)` or `("bool", n)`; or `(name, *operands)`,
for one of the `OPERATIONS` of `launching.expressions`."""


class HiddenParam(NamedTuple):
    """A number that the caller does not pass: the launch derives it from what the caller gave."""

    dtype: np.dtype[Any]
    value: Expression
    """Its quantities number the kernel's `params`. Only `LOGICAL_GEOMETRY` reads the geometry."""


LOGICAL_GEOMETRY = tuple(
    HiddenParam(np.dtype(np.int64), Quantity(extent, axis=axis))
    for extent in ("grid", "block")
    for axis in range(3)
)
"""The last hidden parameters of a coarsened kernel, which is launched with another geometry."""


class Slot(NamedTuple):
    """One machine-level parameter: a `.param` in PTX, a field of the buffer on the CPU."""

    kind: Literal["tensor_map", "fault", "address", "length", "stride", "scalar", "hidden"]
    offset: int
    size: int


def parameter_slots(
    params: Sequence[Param], tensor_maps: int, hidden: Sequence[HiddenParam] = ()
) -> list[Slot]:
    """Lay out the tensor maps, the fault flag's address, `params`, then the `hidden` parameters,
    each naturally aligned."""
    sizes: list[tuple[Any, int]] = [("tensor_map", TENSOR_MAP_BYTES)] * tensor_maps
    sizes.append(("fault", 8))
    for param in params:
        if isinstance(param, ArrayParam):
            ndim = param.spec.ndim
            sizes += [("address", 8), *[("length", 8)] * ndim, *[("stride", 8)] * ndim]
        else:
            sizes.append(("scalar", param.dtype.itemsize))
    sizes += [("hidden", param.dtype.itemsize) for param in hidden]
    slots, offset = [], 0
    for kind, size in sizes:
        offset += -offset % size
        slots.append(Slot(kind, offset, size))
        offset += size
    return slots
