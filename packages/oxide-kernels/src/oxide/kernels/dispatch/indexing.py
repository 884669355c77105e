"""Integer arithmetic on sizes and on C-order (row-major) positions, on the host or in kernels."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import oxide.lang as ox

Shape = tuple[int, ...]

VECTOR_BYTES = 16
"""Of the widest load or store, and of the alignment that it and TMA need."""
TMA_MAX_LENGTH = 2**31 - 2**12
"""Coordinates have 32 bits, and the last tile reaches past the edge."""


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, unit: int) -> int:
    return divide_up(count, unit) * unit


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The indices of the element at `position`, in an array of `shape`."""
    indices: tuple[int, ...] = ()
    for length in reversed(shape[1:]):
        position, index = divmod(position, length)
        indices = (index, *indices)
    return (position, *indices) if shape else ()


def part(array: Any, position: int, axes: int) -> Any:
    """The view at `position` of the first `axes` axes taken together."""
    return array[(*unravel(position, array.shape[:axes]), ...)]


def count_parts(array: Any, axes: int) -> int:
    return math.prod(array.shape[:axes])


def merged_lengths(arrays: Sequence[Any], axes: Iterable[int]) -> tuple[int, ...]:
    """The lengths over 1 of `axes`, where neighbours that step as one in every array are one."""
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


class Divisor(NamedTuple):
    """A positive number that the host has prepared, so that a kernel divides by multiplying."""

    value: int
    reciprocal: Any
    shift: int

    @staticmethod
    def of(value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return Divisor(value, ox.u64(divide_up(1 << (63 + shift), value)), shift)

    def divide(self, number: int) -> tuple[int, int]:
        """`divmod`, of a number that is not negative."""
        high = ox.mulhi(ox.u64(ox.i64(number)) << ox.u64(1), self.reciprocal)
        quotient = int(ox.i64(high >> ox.u64(self.shift & 63)))
        return quotient, int(number - ox.i64(quotient) * self.value)


class Unraveller(NamedTuple):
    """`unravel` for a shape that the host knows, with no division."""

    size: int
    inner: tuple[Divisor, ...]

    @staticmethod
    def of(shape: tuple[int, ...]) -> "Unraveller":
        return Unraveller(math.prod(shape), tuple(map(Divisor.of, shape[1:])))

    def indices(self, position: int) -> tuple[int, ...]:
        indices: tuple[int, ...] = ()
        for length in reversed(self.inner):
            position, index = length.divide(position)
            indices = (index, *indices)
        return (position, *indices)
