"""`threadIdx`, `blockIdx`, `blockDim` and `gridDim`, and the owned indices made from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from oxide.codegen.frontend.primitives import own, position
from oxide.lang.dtypes import Integer


@dataclass(frozen=True)
class Dim3:
    """Three `int`s that the hardware provides."""

    _name: str

    @property
    def x(self) -> int:
        """The first, along which a warp's threads are adjacent."""
        return cast(int, position(self._name, 0))

    @property
    def y(self) -> int:
        """The second."""
        return cast(int, position(self._name, 1))

    @property
    def z(self) -> int:
        """The third."""
        return cast(int, position(self._name, 2))

    def __str__(self) -> str:
        return f"({self.x}, {self.y}, {self.z})"


thread_idx = Dim3("thread_idx")
"""This thread's position in its block."""
block_idx = Dim3("block_idx")
"""This block's position in the grid."""
block_dim = Dim3("block_dim")
"""The block's lengths, in threads: constants if the kernel declares its block."""
grid_dim = Dim3("grid_dim")
"""The grid's lengths, in blocks."""


def _owned(axis: int, axes: int) -> int:
    index = position("block_idx", axis) * position("block_dim", axis) + position("thread_idx", axis)
    return own(index, "thread", axis, axes, axes)  # type: ignore[no-any-return]


def index() -> int:
    """This thread's global index in a 1-d launch. It is owned, so it may index a `Disjoint`."""
    return _owned(0, 1)


def index_2d() -> tuple[int, int]:
    """This thread's `(row, col)`, where `col` runs along x. The pair may index a `Disjoint`."""
    return _owned(1, 2), _owned(0, 2)


def index_3d() -> tuple[int, int, int]:
    """This thread's global indices along z, y and x. The three together may index a `Disjoint`."""
    return _owned(2, 3), _owned(1, 3), _owned(0, 3)


def grid_stride(n: Integer) -> Iterator[int]:
    """A grid-stride loop over `range(n)` in a 1-d launch. Each index may index a `Disjoint`."""
    for i in range(index(), n, grid_dim.x * block_dim.x):
        yield own(i, "thread", 0, 1, 1)
