"""Contractions, Kronecker products and matrix powers of small arrays."""

import itertools
import math
import operator
import string
from functools import partial, reduce
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import elementwise, small_arrays
from oxide.codegen.frontend.data.indices import integer
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.library.routines import implements
from oxide.codegen.frontend.library.routines.linalg import square
from oxide.codegen.frontend.library.routines.operands import (
    as_numbers,
    axes_of,
    constants,
    fixed,
    result,
)

_MOST_TERMS = 4096
"""As many as the product of two matrices of 16 x 16 has. Each is code of its own."""


def _labels(cx: Context, subscripts: Any, count: int) -> tuple[list[str], str]:
    """The labels of each operand's axes, and of the result's."""
    if not isinstance(subscripts, str) or "..." in subscripts:
        raise cx.error("in a kernel, `einsum` needs a string that has a letter for each axis")
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs, letters = given.split(","), given.replace(",", "")
    if not arrow:
        output = "".join(sorted(one for one in letters if letters.count(one) == 1))
    is_valid = set(output) <= set(letters) <= set(string.ascii_letters)
    if not is_valid or len(set(output)) < len(output) or len(inputs) != count:
        problem = f"{subscripts!r} are not valid subscripts for {count} operands"
        raise cx.python_error(ValueError, problem)
    if count == 1 and set(output) == set(letters):
        raise cx.error("in a kernel, `einsum` makes no view", "use `transpose` or `np.diagonal`")
    return inputs, output


def _lengths(cx: Context, inputs: list[str], shapes: list[tuple[int, ...]]) -> dict[str, int]:
    """That of each label. An axis of length 1 broadcasts against those of other operands."""
    lengths: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        own = dict(zip(labels, shape, strict=False))
        fits = len(labels) == len(shape) and tuple(own[one] for one in labels) == shape
        if not fits or any(n != 1 and lengths.get(one, n) not in (1, n) for one, n in own.items()):
            problem = f"the subscripts {','.join(inputs)!r} do not fit the shapes {shapes}"
            raise cx.python_error(ValueError, problem)
        lengths |= {one: n for one, n in own.items() if lengths.get(one, 1) == 1}
    return lengths


def _contracted(cx: Context, inputs: list[str], output: str, arrays: list[Any]) -> Any:
    dtype = small_arrays.common_dtype(cx, [array.dtype for array in arrays])
    factors = [small_arrays.read(cx, array, dtype).items for array in arrays]
    lengths = _lengths(cx, inputs, [items.shape for items in factors])
    shape = small_arrays.fixed_shape(cx, tuple(lengths[label] for label in output))
    if (count := math.prod(lengths.values())) > _MOST_TERMS:
        problem = f"a kernel contracts up to {_MOST_TERMS} terms at once, and this has {count}"
        raise cx.error(problem, "contract two operands at a time")
    summed = [label for label in lengths if label not in output]

    def element(index: tuple[int, ...]) -> Any:
        left, right = [], []
        for inner in itertools.product(*(range(lengths[label]) for label in summed)):
            at = dict(zip([*output, *summed], index + inner, strict=True))
            *others, last = (
                items[tuple(at[one] % n for one, n in zip(labels, items.shape, strict=True))]
                for labels, items in zip(inputs, factors, strict=True)
            )
            left.append(reduce(partial(cx.call, operator.mul), others or [dtype.type(1)]))
            right.append(last)
        return elementwise.inner_product(cx, left, right, dtype)

    return cx.call(result, shape, tuple(map(element, np.ndindex(shape))), dtype)


@implements(np.einsum)
@primitive
def _einsum(cx: Context, subscripts: Any, /, *operands: Any) -> Any:
    inputs, output = _labels(cx, cx.call(constants, subscripts, "`subscripts`"), len(operands))
    return _contracted(cx, inputs, output, [cx.call(as_numbers, one) for one in operands])


@implements(np.tensordot)
@primitive
def _tensordot(cx: Context, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = (cx.call(fixed, cx.call(as_numbers, one)) for one in (a, b))
    m, n, axes = len(a.shape), len(b.shape), cx.call(constants, axes, "`axes`")
    if type(axes) not in (tuple, list):
        count = integer(cx, axes, "`axes`")
        axes = tuple(range(-count, 0)), tuple(range(count))
    if len(axes) != 2:
        raise cx.python_error(ValueError, "`axes` must be a count, or a pair")
    ours, theirs = (
        cx.call(axes_of, tuple(np.atleast_1d(some).tolist()), ndim)
        for some, ndim in zip(axes, (m, n), strict=True)
    )
    if [a.shape[at] for at in ours] != [b.shape[at] for at in theirs]:
        raise cx.python_error(ValueError, f"cannot sum these axes of {a.shape} and {b.shape}")
    labels, shared = "".join(map(chr, range(m + n))), dict(zip(theirs, ours, strict=True))
    left, right = labels[:m], "".join(labels[shared.get(at, m + at)] for at in range(n))
    output = "".join(one for one in left + right if (one in left) != (one in right))
    return cx.call(as_numbers, _contracted(cx, [left, right], output, [a, b]))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = fixed(as_numbers(a)), fixed(as_numbers(b))
    if not a.ndim or not b.ndim:
        return a * b
    ndim = max(a.ndim, b.ndim)
    pairs = [*zip(*[(1,) * (ndim - one.ndim) + one.shape for one in (a, b)], strict=True)]
    outer = a.flatten().reshape([length for m, _ in pairs for length in (m, 1)])
    inner = b.flatten().reshape([length for _, n in pairs for length in (1, n)])
    return (outer * inner).reshape([m * n for m, n in pairs])


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    a, n = square(a), operator.index(constants(n, "the power of a matrix"))
    if n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n < 2:
        return a if n else np.eye(len(a), dtype=a.dtype)
    even = _matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even
