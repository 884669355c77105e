"""The library's vectorised loads and stores, for use in kernels.

A *vector* is a few consecutive elements that one thread moves with one instruction, where their
alignment allows. A thread's *tile* is the vectors that it has in flight at once.

An access is either *masked* or not. A masked one may reach past the end of the array: a load gives
zeros there, and a store drops those elements. That takes a second path, element by element, and
where the two paths join, narrow elements are unpacked, so each load is waited for before the next
one starts. An unmasked access asserts that it is in bounds, which removes the second path.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import FastUnravel, unravel

Number = Any
"""A NumPy scalar, whose type is known only when the kernel is compiled."""
Vector = Sequence[Number]

SECTOR_BYTES = 32
"""The unit in which memory is moved, and what one prefetch instruction is trusted to bring."""

_PAIRS: dict[str, Any] = {"float16": ox.f16x2, "bfloat16": ox.bf16x2}


def load_vector(
    array: ox.Array, start: int, width: int, masked: bool = False, dtype: type | None = None
) -> tuple[Number, ...]:
    """`width` elements from position `start` in C order, converted to `dtype` if there is one."""
    if array.ndim != 1:
        zero = array.dtype.type(0)
        vector = tuple(
            array[unravel(start + k, array.shape)] if not masked or start + k < array.size else zero
            for k in range(width)
        )
    elif masked:
        vector = ox.load_vector(array, start, width, fill=0)
    elif width == 1:
        vector = (array[start],)
    else:
        assert (start >= 0) & (start <= len(array) - width)
        if dtype is not None and array.dtype.name in _PAIRS and width % 2 == 0:
            # Halves stay packed in pairs until they are used, and so take half the registers.
            pairs = _PAIRS[array.dtype.name].load_vector(array, start, width)
            vector = tuple(number for pair in pairs for number in pair.to_f32())
        else:
            vector = ox.load_vector(array, start, width)
    return vector if dtype is None else tuple(map(dtype, vector))


def store_vector(
    array: ox.Mut,
    start: int,
    values: Vector,
    masked: bool = False,
    positions: FastUnravel | None = None,
) -> None:
    """Cast `values` to the array's dtype, and write them from position `start` in C order.

    For an array of several axes, `positions` replaces a division for each element by a product.
    """
    width, kind = len(values), array.dtype.type
    if array.ndim != 1:
        for k, number in ox.unroll(enumerate([*map(kind, values)])):
            if not masked or start + k < array.size:
                at = start + k
                array[positions.indices(at) if positions else unravel(at, array.shape)] = number
    elif masked:
        ox.store_vector(array, start, [*map(kind, values)], clip=True)
    elif width == 1:
        array[start] = kind(values[0])
    else:
        assert (start >= 0) & (start <= len(array) - width)
        if array.dtype.name in _PAIRS and type(values[0]) is ox.f32 and width % 2 == 0:
            pair = _PAIRS[array.dtype.name]
            pair.store_vector(array, start, [pair(*values[k : k + 2]) for k in range(0, width, 2)])
        else:
            ox.store_vector(array, start, [*map(kind, values)])


def bounded(count: Number) -> int:
    """Changes no count of elements, but shows the compiler that sums of these cannot overflow."""
    return int(count & (2**56 - 1))


def assume_same_shape(arrays: Sequence[ox.Array]) -> None:
    """Assert once what the host has ensured, so that one array's bounds check covers them all."""
    for array in ox.unroll(arrays[1:]):
        assert array.shape == arrays[0].shape


class Tile(NamedTuple):
    """Where the vectors lie that one thread loads or stores together."""

    starts: Sequence[int]
    valid: Sequence[bool]
    """A vector that is not valid is still loaded, so that no load needs a branch, but it is not
    stored. Unless the tile is `masked`, it must repeat the start of one that is in bounds."""
    width: int
    masked: bool = False

    def load(self, array: ox.Array, dtype: type | None = None) -> tuple[Vector, ...]:
        """All the loads are issued before any value is used."""
        return tuple(load_vector(array, at, self.width, self.masked, dtype) for at in self.starts)

    def store(self, array: ox.Mut, n: int, values: Vector) -> None:
        """Write the tile's `n`th vector, if that is valid."""
        if self.valid[n]:
            store_vector(array, self.starts[n], values, self.masked)

    def part(self, first: int, count: int) -> "Tile":
        starts, valid = self.starts[first:][:count], self.valid[first:][:count]
        return Tile(starts, valid, self.width, self.masked)
