"""Complex products as real ones, which get the tensor cores. Each has the usual four real products.

A complex matrix with contiguous rows is a real one with twice the columns. There are two ways to
use that, of which one can always read the larger operand where it lies:

- *Expanded.* A row-major A is viewed as M x 2K, and C as M x 2N. B is copied to 2K x 2N, with a
  2 x 2 block for each element.
- *Interleaved.* A column-major A is viewed as 2M x K, and a row-major B as K x 2N. Their product
  has the four real sums of each element of C, which a last kernel combines.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

import oxide.runtime as rt
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.dtypes import DType, part_dtype
from oxide.kernels.dispatch.indexing import count_subarrays, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.config import LINE_BYTES
from oxide.kernels.gemm.direct import reduce_splits
from oxide.kernels.gemm.layouts import Order, copy_matrices, nearest_order, oriented, transposed
from oxide.kernels.matmul.problem import Estimate, Gemm, GemmVariant, Problem
from oxide.kernels.matmul.variants import run_transposed

Ranker = Callable[[Problem], Mapping[str, GemmVariant]]
_Matrix = tuple[Order, int, int]
"""A real operand's order and shape."""

# In nanoseconds.
_PASS = 3000
"""For each elementwise kernel."""
_DRAM = 1 / 2600
"""For each byte that one reads or writes."""
_CACHED_BYTES = 2**24
"""So much of what one kernel writes, the next finds in L2."""


def estimates(
    problem: Problem, time_of: Callable[[Problem], float], rank: Ranker
) -> Iterator[Estimate]:
    """`time_of` and `rank` are for the real products."""
    dtype, (m, n, k) = problem.accumulator, problem.mnk
    if dtype.kind != "c":
        return
    part, in_c = part_dtype(dtype), problem.batch * m * n

    def time(each: Problem, a: _Matrix, b: _Matrix, *moved: int) -> float:
        def operand(matrices: int, order: Order, rows: int, cols: int) -> rt.ArrayView:
            batch = (matrices,) if each.batch > 1 else ()
            lines = rt.placeholder((*batch, *oriented(order, rows, cols)), part)
            return lines if order == "C" else transposed(lines)

        views = operand(each.a.matrices, *a), operand(each.b.matrices, *b)
        passes = sum(pass_time(elements * dtype.itemsize) for elements in moved if elements)
        return passes + time_of(Problem.of(each.device, *views, each.batch, part))

    def copied(each: Problem, order: Order) -> int:
        return 2 * each.elements[0] * (each.a.order != order or each.a.dtype != dtype)

    expanded = partial(run_expanded, rank)
    for name, each, variant, moved_c in (
        ("expanded", problem, expanded, 0),
        ("expanded-transposed", problem.transposed, partial(run_transposed, expanded), 2 * in_c),
    ):
        moved = copied(each, "C"), 3 * each.elements[1], moved_c
        total = time(
            each, ("C", each.mnk[0], 2 * k), (each.b.order, 2 * k, 2 * each.mnk[1]), *moved
        )
        yield Estimate(total, name, variant)
    combined = (2 if 2 * in_c * dtype.itemsize <= _CACHED_BYTES else 3) * in_c
    moved = copied(problem, "F"), copied(problem.transposed, "F"), combined
    total = time(problem, ("F", 2 * m, k), ("C", k, 2 * n), *moved)
    yield Estimate(total, "interleaved", partial(run_interleaved, rank))


def pass_time(nbytes: int) -> float:
    """Of an elementwise kernel that reads and writes so much in all."""
    return _PASS + _DRAM * nbytes


def run_expanded(rank: Ranker, plan: Plan, gemm: Gemm) -> None:
    a, b, c, op, dtype, _ = gemm
    # B keeps its order, so that this pass needs no transposition.
    if nearest_order(b) == "C":
        blocks = _workspace(plan, (*b.shape[:-1], 2, b.shape[-1]), dtype)
        right = as_parts(blocks.reshape(*b.shape[:-2], 2 * b.shape[-2], b.shape[-1]))
        plan.map(partial(_block_rows, dtype.type), [b], [blocks[..., 0, :], blocks[..., 1, :]])
    else:
        blocks = _workspace(plan, (*b.shape[:-2], b.shape[-1], 2, b.shape[-2]), dtype)
        lines = blocks.reshape(*b.shape[:-2], 2 * b.shape[-1], b.shape[-2])
        right, columns = transposed(as_parts(lines)), [blocks[..., 0, :], blocks[..., 1, :]]
        plan.map(partial(_block_columns, dtype.type), [transposed(b)], columns)
    is_direct = op is None and has_parts(c, dtype)
    sums = c if is_direct else plan.workspace(c.shape, dtype)
    _multiply(rank, plan, as_parts(_row_major(plan, a, dtype)), right, as_parts(sums))
    if not is_direct:
        _store(plan, sums, gemm)


def run_interleaved(rank: Ranker, plan: Plan, gemm: Gemm) -> None:
    a, b, c, op, dtype, _ = gemm
    left, right = (as_parts(_row_major(plan, x, dtype)) for x in (transposed(a), b))
    pairs = _workspace(plan, (*c.shape[:-1], 2, c.shape[-1]), dtype)
    rows = pairs.reshape(*c.shape[:-2], 2 * c.shape[-2], c.shape[-1])
    _multiply(rank, plan, transposed(left), right, as_parts(rows))
    sums = c if op is None else plan.workspace(c.shape, dtype)
    plan.map(_combined, [pairs[..., 0, :], pairs[..., 1, :]], [sums])
    if op is not None:
        _store(plan, sums, gemm)


def has_parts(x: rt.ArrayView, dtype: DType) -> bool:
    """Whether `x` is of the complex `dtype`, and `as_parts` can view it."""
    try:
        return x.dtype == dtype and as_parts(x) is not None
    except ValueError:
        return False


def as_parts(x: rt.ArrayView) -> rt.ArrayView:
    """The real and imaginary parts in turn, along the last axis."""
    return x.view(part_dtype(x.dtype))


def _multiply(rank: Ranker, plan: Plan, a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView) -> None:
    """The real variant is chosen only now, since which are right depends on these sizes."""
    problem = Problem.of(plan.device, a, b, count_subarrays(c, -2), c.dtype)
    next(iter(rank(problem).values()))(plan, Gemm(a, b, c, None, c.dtype, False))


def _workspace(plan: Plan, shape: tuple[int, ...], dtype: DType) -> rt.ArrayView:
    """Long rows start at cache lines, so that the real kernel need not copy them again."""
    unit = LINE_BYTES // dtype.itemsize if shape[-1] >= LINE_BYTES else 2
    return plan.workspace((*shape[:-1], round_up(shape[-1], unit)), dtype)[..., : shape[-1]]


def _row_major(plan: Plan, x: rt.ArrayView, dtype: DType) -> rt.ArrayView:
    if has_parts(x, dtype):
        return x
    copy = _workspace(plan, x.shape, dtype)
    if x.size:
        copy_matrices(plan, x, copy)
    return copy


def _store(plan: Plan, sums: rt.ArrayView, gemm: Gemm) -> None:
    if gemm.op is None:
        plan.copy(sums, gemm.c)
    else:
        reduce_splits(plan, sums[None], gemm.c, gemm.op)


def _block_rows(kind: type[np.complexfloating], element: Number) -> tuple[Number, Number]:
    """What the real and the imaginary part of an element of A multiply."""
    z = kind(element)
    return z, kind(complex(-z.imag, z.real))


def _block_columns(kind: type[np.complexfloating], element: Number) -> tuple[Number, Number]:
    """What gives the real and the imaginary part of an element of C."""
    z = kind(element)
    return z.conjugate(), kind(complex(z.imag, z.real))


def _combined(by_real: Number, by_imaginary: Number) -> tuple[Number]:
    """Multiplying by `1j` would turn an infinity into a NaN."""
    return (complex(by_real.real - by_imaginary.imag, by_real.imag + by_imaginary.real),)
