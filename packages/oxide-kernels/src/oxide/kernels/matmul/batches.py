"""In kernels: the matrices of a batch, and the elements of a result.

Operands have as many axes as the result, and broadcast along those of length 1.
"""

from collections.abc import Callable
from typing import Any

from oxide.kernels.dispatch.indexing import count_parts, unravel

Epilogue = Callable[[Any, int, int], Any] | None
Batch = tuple[int, ...]


def count_matrices(c: Any) -> int:
    return count_parts(c, c.ndim - 2)


def split_position(c: Any, position: int, per_matrix: int) -> tuple[Batch, int]:
    """Which matrix of `c` a position falls in, and where in that."""
    if c.ndim == 2:
        return (), position
    matrix, within = divmod(position, max(per_matrix, 1))
    return unravel(matrix, c.shape[:-2]), within


def broadcast(batch: Batch, operand: Any) -> Batch:
    return tuple(min(at, length - 1) for at, length in zip(batch, operand.shape[:-2], strict=True))


def matrices_at(batch: Batch, *arrays: Any) -> tuple[Any, ...]:
    return tuple(array[(*broadcast(batch, array), ...)] for array in arrays)


def finished(c: Any, epilogue: Epilogue, value: Any, row: int, col: int) -> Any:
    return c.dtype.type(value if epilogue is None else epilogue(value, row, col))


def put(c: Any, epilogue: Epilogue, value: Any, row: int, col: int) -> None:
    """Write one sum to the matrix `c`, unless it lies outside."""
    if (row >= 0) & (row < c.shape[0]) & (col >= 0) & (col < c.shape[1]):
        c[row, col] = finished(c, epilogue, value, row, col)
