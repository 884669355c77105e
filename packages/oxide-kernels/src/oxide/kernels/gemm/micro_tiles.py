"""The workers of the skinny GEMM, which each multiply a micro-tile from unaligned tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype
from oxide.kernels.gemm.layouts import Order, oriented
from oxide.kernels.gemm.simt import multiply_add

Words = tuple[ox.u32, ...]


class MicroTile(NamedTuple):
    """The accumulators of a *worker*: a warp on the tensor cores, or one thread without them."""

    m: int
    n: int
    accumulator: DType
    mma_dtype: DType | None = None
    """What the operands are converted to for the tensor cores. f64 keeps all of an f32 product."""
    ctas_per_sm: int = 3
    producers: int = 64
    stages: int = 3

    @property
    def uses_mma(self) -> bool:
        return self.mma_dtype is not None

    @property
    def threads(self) -> int:
        return ox.warp.size if self.uses_mma else 1

    @property
    def k(self) -> int:
        """How much of K a worker takes in one step."""
        return 1 if self.mma_dtype is None else max(32 // self.mma_dtype.itemsize, 8)


class Task(NamedTuple):
    """A worker's share of a tile: its slice of K, its matrix, and its place along M and N."""

    k_slice: ox.u32
    matrix: ox.u32
    down: ox.u32
    across: ox.u32


@dataclass(frozen=True)
class Matrices:
    """A tile by matrix, row and column, whichever its order is."""

    tile: ox.UnalignedTile
    order: Order

    @property
    def shape(self) -> Words:
        return self.tile.shape[0], *oriented(self.order, *self.tile.shape[1:])

    @property
    def transposed(self) -> "Matrices":
        return Matrices(self.tile, "C" if self.order == "F" else "F")

    def __getitem__(self, key: Words) -> Any:
        return self.tile[key[0], *oriented(self.order, *key[1:])]

    def __setitem__(self, key: Words, value: Any) -> None:
        self.tile[key[0], *oriented(self.order, *key[1:])] = value

    def near(self, corner: Words, down: ox.u32, across: ox.u32) -> Any:
        """The element at a small offset from `corner`, or any value if that is outside."""
        (line, along), (lines, steps) = (
            oriented(self.order, *corner[1:]),
            oriented(self.order, down, across),
        )
        return self.tile.ahead((corner[0], line + lines, along), steps)


class ThreadProduct:
    """FMAs. A thread's rows and columns interleave with its neighbours', against bank conflicts."""

    def __init__(self, micro: MicroTile, counts: Task) -> None:
        self.values, self.k_step = np.zeros((micro.m, micro.n), micro.accumulator), counts.k_slice
        self.spacing = counts[2:]

    def clear(self) -> None:
        self.values[...] = 0

    def _lines(self, first: ox.u32, axis: int) -> list[ox.u32]:
        return [first + self.spacing[axis] * i for i in range(self.values.shape[axis])]

    def multiply(self, a: Matrices, b: Matrices, task: Task) -> None:
        """`b` is transposed."""
        number, k = self.values.dtype.type, task.k_slice
        rows, cols = self._lines(task.down, 0), self._lines(task.across, 1)
        while k < a.shape[2]:
            right = [number(b[task.matrix, col, k]) for col in cols]
            for i, row in ox.unroll(enumerate(rows)):
                left = number(a[task.matrix, row, k])
                for j in ox.unroll(range(len(cols))):
                    self.values[i, j] = multiply_add(self.values[i, j], left, right[j])
            k += self.k_step

    def results(self, task: Task) -> Iterator[tuple[ox.u32, ox.u32, Any]]:
        cols = self._lines(task.across, 1)
        for i, row in ox.unroll(enumerate(self._lines(task.down, 0))):
            for j, col in ox.unroll(enumerate(cols)):
                yield row, col, self.values[i, j]


class WarpProduct:
    """`mma.sync`, on fragments that are gathered element by element.

    Complex numbers take four real products, into one accumulator for each part.
    """

    def __init__(self, micro: MicroTile, counts: Task) -> None:
        assert micro.mma_dtype is not None
        self.micro, self.dtype, self.k_step = micro, micro.mma_dtype, counts.k_slice * micro.k
        self.parts = [
            ox.WarpAccumulator((micro.m, micro.n), accumulator_dtype(self.dtype))
            for _ in range(1 + (micro.accumulator.kind == "c"))
        ]

    def clear(self) -> None:
        for part in ox.unroll(self.parts):
            part.update(lambda value, row, col: 0)

    def multiply(self, a: Matrices, b: Matrices, task: Task) -> None:
        micro, k = self.micro, task.k_slice * self.micro.k

        def step(pads: bool) -> None:
            def fragment(tile: Matrices, first: ox.u32, lines: int, part: Part) -> ox.Fragment:
                source = _Window(tile, (task.matrix, first * lines, k), self.dtype, pads, part)
                return ox.Fragment.left(source, (0, 0), (lines, micro.k))

            for total, left, right in ox.unroll(_COMPLEX if len(self.parts) > 1 else _REAL):
                self.parts[total].multiply(
                    fragment(a, task.down, micro.m, left),
                    fragment(b, task.across, micro.n, right).T,
                )

        while k + micro.k <= a.shape[2]:
            step(False)
            k += self.k_step
        if k < a.shape[2]:
            step(True)

    def results(self, task: Task) -> Iterator[tuple[ox.u32, ox.u32, Any]]:
        m, n, number = (
            task.down * self.micro.m,
            task.across * self.micro.n,
            self.micro.accumulator.type,
        )
        parts = [[value for _, _, value in part] for part in self.parts]
        for (row, col, _), *values in ox.unroll(zip(self.parts[0], *parts, strict=True)):
            value = complex(*values) if len(values) > 1 else values[0]
            yield m + ox.u32(row), n + ox.u32(col), number(value)


Part = Literal["whole", "real", "imag", "-imag"]
_REAL: tuple[tuple[int, Part, Part], ...] = ((0, "whole", "whole"),)
_COMPLEX: tuple[tuple[int, Part, Part], ...] = (
    (0, "real", "real"),
    (1, "real", "imag"),
    (0, "imag", "-imag"),
    (1, "imag", "real"),
)
"""Each real product's accumulator, and its parts of A and B."""


@dataclass(frozen=True)
class _Window:
    """A fragment's source: one matrix of a tile, from `corner` on. It `pads` K with zeros."""

    tile: Matrices
    corner: Words
    dtype: DType
    pads: bool
    part: Part

    def __getitem__(self, key: tuple[int, int]) -> Any:
        value = self.tile.near(self.corner, ox.u32(key[0]), ox.u32(key[1]))
        value = self.dtype.type(
            value if self.part == "whole" else value.real if self.part == "real" else value.imag
        )
        if self.pads and self.corner[2] + key[1] >= self.tile.shape[2]:
            return self.dtype.type(0)
        return -value if self.part == "-imag" else value
