"""How an array's elements lie in memory, with all that a launch derives from that."""

import math
import operator
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, SupportsIndex

import numpy as np

from oxide.runtime.abi import NARROW, VECTOR_BYTES, ArraySpec
from oxide.runtime.backend import SPARE_BYTES

Shape = tuple[int, ...]
ShapeLike = SupportsIndex | Iterable[SupportsIndex]

_LONGEST_DTYPE = 80


class Layout:
    """A dtype, a shape and strides in bytes.

    Layouts come from `layout_of`, which interns them: a launch finds its facts already worked
    out, and caches can key on a layout's identity.

    Attributes:
        stored: The dtype as it lies in memory.
        dtype: The same in native byte order, which is what a kernel sees.
        low: The offset of the lowest byte from the first element.
        high: The offset just past the highest byte.
        words: The lengths, then the strides, as a kernel takes them.
        specs: What a kernel may assume at an address that is not, and that is, vector-aligned.
    """

    __slots__ = (
        "_alignment",
        "dtype",
        "high",
        "low",
        "overlaps_itself",
        "shape",
        "size",
        "specs",
        "stored",
        "strides",
        "words",
    )

    def __init__(self, stored: np.dtype[Any], shape: Shape, strides: Shape) -> None:
        if stored.hasobject or not stored.itemsize:
            raise TypeError(f"an array of dtype {stored} cannot be used on a device")
        self.stored = stored
        self.dtype = in_native_order(stored)
        self._alignment = _strictest_alignment(self.dtype)
        self.shape = shape
        self.strides = strides
        self.size = math.prod(shape)
        self.overlaps_itself: bool | None = None  # filled in by `overlap`, when first asked

        steps = [s if n > 1 and self.size else 0 for n, s in zip(shape, strides, strict=True)]
        reaches = [(n - 1) * step for n, step in zip(shape, steps, strict=True)]
        self.low = sum(reach for reach in reaches if reach < 0)
        self.high = sum(reach for reach in reaches if reach > 0)
        self.high += stored.itemsize if self.size else 0
        if max((self.high - self.low, *shape)) >= 2**63:
            raise MemoryError(f"an array of shape {shape} and dtype {stored} is too large")
        self.words = struct.pack(f"{2 * len(shape)}q", *shape, *steps)

        unit = _unit_axis(shape, strides, stored.itemsize)
        longest = max(SPARE_BYTES // stored.itemsize, 1)
        if unit is not None and not self.size and shape[unit] > longest:
            unit = None  # Its stride would be a constant, which leads beyond the spare memory.
        aligned = all(s % VECTOR_BYTES == 0 for axis, s in enumerate(steps) if axis != unit)
        narrow = all(0 <= word < NARROW for word in (*shape, *steps))
        # The code may have been compiled for a record's packed twin; see `_strictest_alignment`.
        weakest = self.dtype.alignment if self.dtype.fields is None else 1
        narrow = narrow and self.high <= NARROW * weakest
        self.specs = (
            ArraySpec(self.dtype, len(shape), unit, False, narrow),
            ArraySpec(self.dtype, len(shape), unit, aligned, narrow),
        )

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements, without gaps."""
        return self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span exactly, going upwards, in some order of axes."""
        step = self.dtype.itemsize
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != step:
                return False
            step *= length
        return True

    def __str__(self) -> str:
        """For a `repr`: the strides only if they are not C order's, and no endless record."""
        dtype = str(self.dtype)
        if len(dtype) > _LONGEST_DTYPE:
            dtype = f"{dtype[:_LONGEST_DTYPE]}..."
        strides = "" if _is_c_ordered(self) else f", strides={self.strides}"
        return f"shape={self.shape}, dtype={dtype}{strides}"

    def is_clean_at(self, address: int) -> bool:
        """Say whether a kernel can read the elements as they are: aligned, in native order."""
        if not self.size:
            return True
        steps = (s for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
        return self.stored is self.dtype and math.gcd(address, *steps) % self._alignment == 0


layout_of = lru_cache(maxsize=4096)(Layout)


@lru_cache(maxsize=4096)
def c_layout(dtype: np.dtype[Any], shape: Shape) -> Layout:
    """Return the layout of a C-ordered array."""
    strides, step = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return layout_of(dtype, shape, tuple(reversed(strides)))


def in_native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the very same object if it is so already. `isnative` overlooks subarrays."""
    if dtype.isnative and dtype.fields is None and dtype.subdtype is None:
        return dtype
    native = dtype.newbyteorder("=")
    return dtype if native == dtype else native


def as_integers(values: ShapeLike) -> Shape:
    """Return an integer, or several, as a tuple of `int`."""
    if isinstance(values, tuple | list):
        return tuple(map(operator.index, values))
    if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0:
        return tuple(map(operator.index, values))
    return (operator.index(values),)  # type: ignore[arg-type]


def as_shape(shape: ShapeLike) -> Shape:
    """Return a shape as a tuple, or raise `ValueError` if a length is negative."""
    lengths = as_integers(shape)
    if lengths and min(lengths) < 0:
        raise ValueError(f"a shape cannot have negative lengths, got {lengths}")
    return lengths


def _is_c_ordered(layout: Layout) -> bool:
    """Not by `c_layout`, which refuses the shape of a broadcast array too large to exist."""
    step = layout.dtype.itemsize
    for length, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if length > 1 and stride != step:
            return not layout.size
        step *= length
    return True


def _strictest_alignment(dtype: np.dtype[Any]) -> int:
    """Records that differ only in `align=True` are equal, so one may get the other's code."""
    record = dtype.base
    if record.fields is None:
        return record.alignment
    strictest = record.alignment
    for field, offset, *_ in record.fields.values():
        wanted = _strictest_alignment(field)
        possible = math.gcd(wanted, offset, record.itemsize)
        if possible < wanted and field.base.fields is None:
            return record.alignment  # It has no aligned twin.
        strictest = max(strictest, possible)
    return strictest


def _unit_axis(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int | None:
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and strides[axis] == itemsize:
            return axis
    return len(shape) - 1 if shape and shape[-1] <= 1 else None
