"""Products and norms, whose summed axes may have any length; and small linear systems."""

import operator
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import elementwise
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.library.maths import library_function
from oxide.codegen.frontend.library.routines import implements
from oxide.codegen.frontend.library.routines.operands import (
    alike,
    as_numbers,
    axes_of,
    constants,
    each,
    each_of,
    expect,
    fixed,
    is_small,
    items,
    promoted,
    refuse,
    result,
    sections,
    select,
)
from oxide.codegen.frontend.library.routines.reductions import (
    mean_dtype,
    reduced,
    squared_magnitude,
)
from oxide.codegen.frontend.library.routines.summation import accumulator, sum_of
from oxide.codegen.frontend.markers import unroll

Row = tuple[Any, ...]

_inner_product = primitive(elementwise.inner_product)
_EUCLIDEAN = ((None, 1), (2, 1), (None, 2), ("fro", 2))
"""The orders, with their numbers of axes, of the root of the sum of squares."""
_NOISE_ULPS = 4
_UNEVEN = "cannot multiply along axes of lengths {} and {}"


def _sum_of_products(dtype: Any, a: Any, b: Any) -> Any:
    a, b = alike(a, b, _UNEVEN)
    if is_small(a):
        return _inner_product(items(a, dtype), items(b, dtype), dtype)
    return dtype.type(sum_of(operator.mul, dtype, a, b))


def _contract(a: Any, b: Any, axis: int) -> Any:
    """The sums of products along the last axis of `a`, and `axis` of `b`."""
    a, b = as_numbers(a), as_numbers(b)
    if not a.ndim or not b.ndim:
        return a * b
    dtype = promoted(a.dtype, b.dtype)
    if a.ndim == b.ndim == 1:
        return _sum_of_products(dtype, a, b)
    (m, rows), (n, columns) = sections(a, (a.ndim - 1,)), sections(b, (max(b.ndim + axis, 0),))
    sums = (_sum_of_products(dtype, row, column) for row in rows for column in columns)
    return result(m + n, sums, dtype)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    return _contract(a, b, -2)


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    return _contract(a, b, -1)


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    a, b = as_numbers(a), as_numbers(b)
    a, b = alike(a if a.ndim == 1 else a.flatten(), b if b.ndim == 1 else b.flatten(), _UNEVEN)
    dtype = promoted(a.dtype, b.dtype)
    if dtype.kind != "c":
        return _sum_of_products(dtype, a, b)
    return sum_of(lambda x, y: x.conjugate() * y, dtype, a, b)


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return as_numbers(a).flatten()[:, None] * as_numbers(b).flatten()


def _cross_of_vectors(a: Row, b: Row) -> Row:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@implements(np.cross)
def _cross(a: Any, b: Any) -> Any:
    a, b = fixed(as_numbers(a)), fixed(as_numbers(b))
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        hint = "in a plane, write `a[0] * b[1] - a[1] * b[0]`"
        refuse(f"`cross` needs vectors of 3 elements, not shapes {a.shape} and {b.shape}", hint)
    dtype = promoted(a.dtype, b.dtype)
    if a.ndim == b.ndim == 1:
        return result((3,), _cross_of_vectors(items(a, dtype), items(b, dtype)), dtype)
    left, right = [(v[..., 0], v[..., 1], v[..., 2]) for v in (a, b)]
    return np.stack(_cross_of_vectors(left, right), -1)


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _euclidean_norm(dtype: Any, x: Any) -> Any:
    return library_function("sqrt", sum_of(squared_magnitude, dtype, x).real)


def _vector_norm(dtype: Any, order: Any, x: Any) -> Any:
    cls, real = accumulator(dtype), type(dtype.type(0).real)
    if order in (np.inf, -np.inf):
        expect(order > 0 or x.size > 0, ValueError, "an empty array has no minimum")
        best = real(0 if order > 0 else np.inf)
        for one in each(x):
            best = (np.maximum if order > 0 else np.minimum)(best, real(abs(cls(one))))
        return best
    if order == 0:
        return np.count_nonzero(x)
    if order == 1:
        return sum_of(abs, dtype, x).real
    return sum_of(lambda one: abs(one) ** order, dtype, x).real ** (1 / order)


def _matrix_norm(dtype: Any, order: Any, summed: int, x: Any) -> Any:
    """The greatest or the least sum of magnitudes along the axis `summed`."""
    sums = reduced(partial(_vector_norm, dtype, 1), x, summed, False, dtype.type(0).real.dtype)
    return sums.max() if order > 0 else sums.min()


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x, order = as_numbers(x), constants(ord, "the order of a norm")
    dtype, axes = mean_dtype(x), axes_of(axis, x.ndim)
    if (order is None and axis is None) or (order, len(axes)) in _EUCLIDEAN:
        reduce = partial(_euclidean_norm, dtype)
    elif len(axes) == 1 and not isinstance(order, str):
        reduce = partial(_vector_norm, dtype, order)
    elif len(axes) == 2 and order in (1, -1, np.inf, -np.inf):
        reduce = partial(_matrix_norm, dtype, order, int((abs(order) == 1) == (axes[0] > axes[1])))
    else:
        hint = 'a matrix has "fro", 1, -1, inf and -inf, and a vector has any number'
        refuse(f"a kernel has no norm of order {order!r} over {len(axes)} axes", hint)
    return reduced(reduce, x, axis, keepdims, dtype.type(0).real.dtype)


def square(a: Any) -> Any:
    a = fixed(as_numbers(a))
    if a.ndim > 2:
        refuse("in a kernel, `np.linalg` takes one matrix at a time", "loop over the stack")
    if a.ndim < 2 or a.shape[0] != a.shape[1]:
        refuse(f"this needs a square matrix, not an array of shape {a.shape}")
    return a


def _solver_dtype(*arrays: Any) -> Any:
    dtypes = [mean_dtype(array) for array in arrays]
    if min([dtype.itemsize for dtype in dtypes]) < 4:
        refuse("`np.linalg` needs floats of at least 32 bits", "convert with `astype(ox.f32)`")
    return promoted(*dtypes)


@primitive
def _rows_of(cx: Context, dtype: Any, *matrices: Any) -> tuple[Row, ...]:
    """The rows of matrices that stand side by side. A vector is one column."""
    count, flat = matrices[0].shape[0], [cx.call(items, one, dtype) for one in matrices]
    return tuple(
        sum((one[at * len(one) // count :][: len(one) // count] for one in flat), ())
        for at in range(count)
    )


def _pivot_size(x: Any) -> Any:
    return abs(x.real) + abs(x.imag) if isinstance(x, np.complexfloating) else abs(x)


def _less_multiple(factor: Any, x: Any, y: Any) -> Any:
    return x - factor * y


def _cancelled(factor: Any, x: Any, y: Any) -> Any:
    """`x - factor * y`, or zero if only rounding error is left, which must not become a pivot."""
    rest, size = x - factor * y, _pivot_size(x)
    noise = size * (_NOISE_ULPS * np.finfo(type(size)).eps)
    return select(_pivot_size(rest) < noise, type(x)(0), rest)


def _eliminated(row: Row, pivot: Row, width: int) -> Any:
    """`row` less the multiple of `pivot` that clears its first column, and without that column.
    The columns from `width` on are right-hand sides."""
    factor = row[0] / pivot[0]
    matrix = each_of(partial(_cancelled, factor), row[1:width], pivot[1:width])
    return matrix + each_of(partial(_less_multiple, factor), row[width:], pivot[width:])


def _triangular(rows: tuple[Row, ...]) -> tuple[tuple[Row, ...], Any, Any]:
    """Gaussian elimination with partial pivoting, by selects, so that rows stay in registers.

    Returns each row from its diagonal on, whether the swaps were odd in number, and whether a pivot
    was zero. The rows after such a pivot are meaningless.
    """
    upper: tuple[Row, ...] = ()
    is_odd = is_singular = False
    for width in unroll(range(len(rows), 0, -1)):
        pivot = rows[0]
        others: tuple[Row, ...] = ()
        for row in rows[1:]:
            is_larger = _pivot_size(row[0]) > _pivot_size(pivot[0])
            pivot, row = select(is_larger, (row, pivot), (pivot, row))
            others, is_odd = (*others, row), is_odd ^ is_larger
        upper, is_singular = (*upper, pivot), is_singular | (pivot[0] == 0)
        rows = each_of(partial(_eliminated, pivot=pivot, width=width), others)
    return upper, is_odd, is_singular


def _solution(a: Any, b: Any, dtype: Any) -> Any:
    upper, _, is_singular = _triangular(_rows_of(dtype, a, b))
    expect(not is_singular, np.linalg.LinAlgError, "Singular matrix")
    solved: tuple[Row, ...] = ()
    for row in upper[::-1]:
        solved = (_substituted(row, solved), *solved)
    return result(b.shape, [x for row in solved for x in row], dtype)


def _substituted(row: Row, solved: tuple[Row, ...]) -> Any:
    """The unknowns of `row`, given those of the rows below it."""
    rest = row[len(solved) + 1 :]
    for at in unroll(range(len(solved))):
        rest = each_of(partial(_less_multiple, row[at + 1]), rest, solved[at])
    return each_of(lambda x: x / row[0], rest)


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = square(a), fixed(as_numbers(b))
    if b.ndim not in (1, 2) or len(b) != len(a):
        refuse(f"`solve` needs a vector or a matrix of {len(a)} rows, not shape {b.shape}")
    return _solution(a, b, _solver_dtype(a, b))


@implements(np.linalg.inv)
def _inv(a: Any) -> Any:
    a = square(a)
    dtype = _solver_dtype(a)
    return _solution(a, np.eye(len(a), dtype=dtype), dtype)


@implements(np.linalg.det)
def _det(a: Any) -> Any:
    a = square(a)
    dtype = _solver_dtype(a)
    upper, is_odd, is_singular = _triangular(_rows_of(dtype, a))
    product = dtype.type(1)
    for row in upper:
        product *= row[0]
    return select(is_singular, dtype.type(0), select(is_odd, -product, product))


@implements(np.linalg.cholesky)
def _cholesky(a: Any, /) -> Any:
    a = square(a)
    lower = np.zeros(a.shape, _solver_dtype(a))
    for column in unroll(range(len(a))):
        rest = a[column:, column] - lower[column:, :column] @ lower[column, :column].conj()
        expect(not rest[0].real <= 0, np.linalg.LinAlgError, "Matrix is not positive definite")
        lower[column, column] = diagonal = np.sqrt(rest[0].real)
        lower[column + 1 :, column] = rest[1:] / diagonal
    return lower
