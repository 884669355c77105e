"""The operands of a back end's commands: copies, launch geometries, parameters and TMA maps."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

import numpy as np

from oxide.runtime.abi import SMALL_GRID, VECTOR_BYTES, Dim3, Slot
from oxide.runtime.abi.parameters import TENSOR_MAP_BYTES
from oxide.runtime.errors import LaunchError
from oxide.runtime.layout import Layout, Shape


class StridedCopy(NamedTuple):
    """A copy as a loop nest, outermost loop first, with the strides in bytes."""

    unit: int
    """The bytes in each element moved: a power of two that divides every address."""
    lengths: Shape
    strides: Shape
    source_strides: Shape

    @property
    def is_contiguous(self) -> bool:
        """Whether it is a plain `memcpy`."""
        return self.strides == self.source_strides == (self.unit,)

    @property
    def nbytes(self) -> int:
        """The bytes that it moves."""
        return self.unit * math.prod(self.lengths)


def plan_copy(address: int, layout: Layout, source: int, source_layout: Layout) -> StridedCopy:
    """Plan a copy between non-empty arrays of one shape and item size.

    Adjacent axes are coalesced and elements are widened, to get the fewest loops and widest moves.
    """
    return _coalesce(layout, source_layout, math.gcd(address, source, VECTOR_BYTES))


@lru_cache(maxsize=1024)
def _coalesce(layout: Layout, source: Layout, alignment: int) -> StridedCopy:
    axes = zip(layout.shape, layout.strides, source.strides, strict=True)
    loops = [(layout.dtype.itemsize, 1, 1)]
    for length, step, source_step in sorted(axes, key=lambda axis: abs(axis[1])):
        inner, inner_step, inner_source_step = loops[-1]
        if (step, source_step) == (inner * inner_step, inner * inner_source_step):
            loops[-1] = (inner * length, inner_step, inner_source_step)
        elif length > 1:
            loops.append((length, step, source_step))
    run = loops[0][0]
    unit = math.gcd(alignment, run, *(step for loop in loops[1:] for step in loop[1:]))
    loops[:1] = [(run // unit, unit, unit)] if run > unit or len(loops) == 1 else []
    lengths, strides, source_strides = zip(*reversed(loops), strict=True)
    return StridedCopy(unit, lengths, strides, source_strides)


SINGLE: Dim3 = (1, 1, 1)


class Geometry:
    """The grid, block and cluster of a launch. Interned, so caches key on its identity."""

    __slots__ = ("block", "cluster", "grid", "is_empty", "is_large", "shared_bytes", "threads")

    def __init__(self, grid: Dim3, block: Dim3, cluster: Dim3, shared_bytes: int) -> None:
        self.grid: Final = grid
        self.block: Final = block
        self.cluster: Final = cluster
        self.shared_bytes: Final = shared_bytes
        self.is_empty: Final = 0 in grid
        self.is_large: Final = math.prod(grid) > SMALL_GRID
        self.threads: Final = grid[0] * block[0], grid[1] * block[1], grid[2] * block[2]


def check_residency(geometry: Geometry, resident: int, place: object, name: str) -> None:
    """Raise `LaunchError` if a cooperative grid has more than the `resident` blocks that fit."""
    blocks = math.prod(geometry.grid)
    if blocks > resident:
        raise LaunchError(
            f"the blocks of kernel {name} wait for one another, so all {blocks} must be "
            f"resident at once; the limit on {place} is {resident}"
        )


class ParameterBuffer:
    """The packed parameters of one launch.

    `data` is laid out as `parameter_slots` says, and `pointers` is CUDA's `kernelParams` for it.
    """

    __slots__ = ("_table", "data", "pointers")

    def __init__(self, slots: Sequence[Slot]) -> None:
        size = slots[-1].offset + slots[-1].size
        storage = bytearray(size + TENSOR_MAP_BYTES)
        base = ctypes.addressof(ctypes.c_char.from_buffer(storage))
        start = -base % TENSOR_MAP_BYTES
        self.data = memoryview(storage)[start : start + size]
        self._table = (ctypes.c_void_p * len(slots))(*(base + start + s.offset for s in slots))
        self.pointers = ctypes.addressof(self._table)


SWIZZLES = (0, 32, 64, 128)


class TensorMapFields(NamedTuple):
    """The validated arguments of `cuTensorMapEncodeTiled`, innermost axis first."""

    address: int
    dtype: np.dtype[Any]
    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every axis but the innermost."""
    box: tuple[int, ...]
    swizzle: int
