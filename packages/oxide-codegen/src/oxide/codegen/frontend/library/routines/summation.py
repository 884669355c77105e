"""The one sum under `sum`, `mean`, `var`, `dot` and `norm`, for arrays of any length.

NumPy sums pairwise, which needs a stack. Here a long sum adds short blocks plainly, and adds their
sums by Kahan's compensated summation. That is as accurate, at about one addition for each element.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oxide.codegen.frontend.library.routines.operands import (
    each_of,
    is_integral,
    is_small,
    items,
    rows,
    select,
)
from oxide.codegen.frontend.markers import unroll

_BLOCK_BITS = 4
_ACCUMULATORS = 8


def accumulator(dtype: Any) -> Any:
    """The class in which a sum or a product of `dtype` is computed."""
    return np.float32 if dtype.itemsize < 4 and not is_integral(dtype) else dtype.type


def sum_of(term: Callable[..., Any], dtype: Any, *same_shape: Any) -> Any:
    """The sum of `term` over the arrays' elements, all as the `accumulator` of `dtype`."""
    cls = accumulator(dtype)
    add = operator.or_ if cls is np.bool_ else operator.add
    if is_small(same_shape[0]):
        columns = [items(array, np.dtype(cls)) for array in same_shape]
        return _short_sum(add, cls(0), each_of(term, *columns))
    total = lost = cls(0)
    for vectors in rows(*same_shape):
        length = len(vectors[0])
        if is_integral(dtype):
            total = _add_range(add, total, term, vectors, range(length))
        else:
            # Shifts and unit steps, since coarsening follows those through a loop's bounds.
            for block in range(length >> _BLOCK_BITS):
                start = block << _BLOCK_BITS
                part = _add_range(add, lost, term, vectors, range(1 << _BLOCK_BITS), start)
                total, lost = _compensated_add(total, part)
            rest = range(length >> _BLOCK_BITS << _BLOCK_BITS, length)
            total, lost = _compensated_add(total, _add_range(add, lost, term, vectors, rest))
    return total


def _add_range(
    add: Any, total: Any, term: Any, vectors: tuple[Any, ...], offsets: range, start: int = 0
) -> Any:
    cls = type(total)
    for offset in offsets:
        total = add(total, term(*[cls(vector[start + offset]) for vector in vectors]))
    return total


def _compensated_add(total: Any, block: Any) -> tuple[Any, Any]:
    """The sum, and what its rounding lost. That is NaN beside an infinity, and is then dropped."""
    rounded = total + block
    lost = block - (rounded - total)
    is_finite = np.isfinite(lost) if isinstance(lost, np.complexfloating) else abs(lost) < np.inf
    return rounded, select(is_finite, lost, type(lost)(0))


def _short_sum(add: Any, total: Any, terms: tuple[Any, ...]) -> Any:
    """In NumPy's order, whose independent partial sums also keep a GPU's pipeline full."""
    whole = len(terms) - len(terms) % _ACCUMULATORS
    if whole:
        sums = terms[:_ACCUMULATORS]
        for start in unroll(range(_ACCUMULATORS, whole, _ACCUMULATORS)):
            sums = each_of(add, sums, terms[start : start + _ACCUMULATORS])
        for _ in unroll(range(_ACCUMULATORS.bit_length() - 1)):
            sums = each_of(add, sums[::2], sums[1::2])
        total = add(total, sums[0])
    for term in terms[whole:]:
        total = add(total, term)
    return total
