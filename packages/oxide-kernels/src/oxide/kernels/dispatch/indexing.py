"""Integer arithmetic on sizes and on C-order (row-major) positions, on the host or in kernels."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import oxide.lang as ox
import oxide.runtime as rt

Shape = tuple[int, ...]

cast, minimum, maximum = rt.symbolic.cast, rt.symbolic.minimum, rt.symbolic.maximum
"""For planners, so that `ox.build` needs no case for each value of a length."""

VECTOR_BYTES = 16
"""The size of the widest load or store, and the alignment that it and TMA need."""
TMA_MAX_LENGTH = 2**31 - 2**12
"""The longest axis for TMA: its coordinates are i32s, and the last tile reaches past the edge."""


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def next_power_of_2(least: int) -> int:
    return 1 << maximum(least - 1, 0).bit_length()


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The indices of the element at `position`, in an array of `shape`."""
    indices: tuple[int, ...] = ()
    for length in reversed(shape[1:]):
        position, index = divmod(position, length)
        indices = (index, *indices)
    return (position, *indices) if shape else ()


def subarray(array: Any, position: int, axes: int) -> Any:
    """The view at flat index `position` of the first `axes` axes, with the remaining axes."""
    return array[(*unravel(position, array.shape[:axes]), ...)]


def count_subarrays(array: Any, axes: int) -> int:
    return math.prod(array.shape[:axes])


def coalesced_shape(arrays: Sequence[rt.ArrayView], axes: Iterable[int]) -> tuple[int, ...]:
    """The shape of `axes` without lengths of 1, after merging adjacent axes where strides allow.

    Two axes merge only if they do in every array, so all can be reshaped to this without a copy.
    """
    shape = arrays[0].shape
    lengths: list[int] = []
    last = 0
    for axis in (n for n in axes if shape[n] > 1):
        if lengths and all(x.strides[last] == x.strides[axis] * shape[axis] for x in arrays):
            lengths[-1] *= shape[axis]
        else:
            lengths.append(shape[axis])
        last = axis
    return tuple(lengths)


class FastDivmod(NamedTuple):
    """A positive divisor and its magic number, with which a kernel divides by multiplying."""

    value: int
    reciprocal: ox.u64
    shift: int

    @staticmethod
    def of(value: int) -> "FastDivmod":
        shift = (value - 1).bit_length()
        return FastDivmod(value, cast(ox.u64, ceil_div(1 << (63 + shift), value)), shift)

    def divmod(self, number: int) -> tuple[int, int]:
        """`divmod(number, self.value)`, for a number that is not negative."""
        high = ox.mulhi(ox.u64(ox.i64(number)) << ox.u64(1), self.reciprocal)
        quotient = int(ox.i64(high >> ox.u64(self.shift & 63)))
        return quotient, int(number - ox.i64(quotient) * self.value)


class FastUnravel(NamedTuple):
    """`unravel` for a shape that the host knows, with a `FastDivmod` for each division."""

    size: int
    inner: tuple[FastDivmod, ...]

    @staticmethod
    def of(shape: tuple[int, ...]) -> "FastUnravel":
        return FastUnravel(math.prod(shape), tuple(map(FastDivmod.of, shape[1:])))

    def indices(self, position: int) -> tuple[int, ...]:
        indices: tuple[int, ...] = ()
        for length in reversed(self.inner):
            position, index = length.divmod(position)
            indices = (index, *indices)
        return (position, *indices)


class FastDivmod32(NamedTuple):
    """`FastDivmod` for u32s below 2**31, in a third of the instructions."""

    value: ox.u32
    reciprocal: ox.u32
    shift: ox.u32

    @staticmethod
    def of(value: int) -> "FastDivmod32":
        shift = (value - 1).bit_length()
        numbers = value, ceil_div(1 << (31 + shift), value), shift
        return FastDivmod32(*(cast(ox.u32, number) for number in numbers))

    def divmod(self, number: ox.u32) -> tuple[ox.u32, ox.u32]:
        quotient = ox.mulhi(number + number, self.reciprocal) >> (self.shift & 31)
        return quotient, number - quotient * self.value


class FastUnravel32(NamedTuple):
    """`FastUnravel` for a shape with fewer than 2**31 elements, whose indices are u32s."""

    size: ox.u32
    inner: tuple[FastDivmod32, ...]

    @staticmethod
    def of(shape: tuple[int, ...]) -> "FastUnravel32":
        return FastUnravel32(cast(ox.u32, math.prod(shape)), tuple(map(FastDivmod32.of, shape[1:])))

    def indices(self, position: ox.u32) -> tuple[ox.u32, ...]:
        return FastUnravel.indices(self, position)  # type: ignore[arg-type, return-value]
