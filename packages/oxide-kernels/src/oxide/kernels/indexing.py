"""In kernels: reaches the elements of an N-d array by their position in C order."""

import math
from typing import Any

import oxide.lang as ox


def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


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


def element(array: Any, position: int) -> Any:
    return array[unravel(position, array.shape)]


def load_run(array: Any, start: int, count: int) -> tuple[Any, ...]:
    """`count` consecutive elements, with zeros for those beyond the end."""
    if array.ndim == 1:
        return ox.load_vector(array, start, count, fill=0)
    zero = array.dtype.type(0)
    return tuple(
        element(array, start + k) if start + k < array.size else zero for k in range(count)
    )
