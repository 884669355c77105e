"""`reduce`, with the caller's operator."""

import functools
import math
import operator
from dataclasses import dataclass

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
from oxide.kernels.collective import heuristics
from oxide.kernels.collective.device_reduce import reduce_rows

from .reference import assert_same, integers

SPLIT = 2 * heuristics.ONE_LAUNCH_BYTES // 4
SAME = ox.u32(1), ox.u32(0)
"""The identity of `compose`, whose arithmetic wraps at 32 bits."""


def compose(first, second):
    """Two maps `v * scale + shift`, one after the other. Any change of order changes the result."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def maps(shape):
    scale, shift = np.random.default_rng(0).integers(0, 2**32, (2, *shape), np.uint32)
    return scale | np.uint32(1), shift.copy()


def composed(scale, shift, axis):
    scale, shift = (np.moveaxis(x, axis, 0) for x in (scale, shift))
    running = np.cumprod(scale[::-1], 0, np.uint32)[::-1]
    return running[0], (shift[:-1] * running[1:]).sum(0, np.uint32) + shift[-1]


def check_variants(x, axis):
    expected = composed(*x, axis)
    for variant in ok.variants(ok.reduce, compose, x, SAME, axis=axis):
        result = ok.reduce(compose, x, SAME, axis=axis, variant=variant)
        assert_same(result[0], expected[0])
        assert_same(result[1], expected[1])


@hypothesis.settings(max_examples=25, derandomize=True)
@hypothesis.given(st.integers(2, 300), st.sampled_from([4, 8, 36, 132, 1028]), st.integers(0, 1))
def test_every_variant_keeps_the_order(height, width, axis):
    check_variants(maps((height, width)), axis)


@pytest.mark.parametrize(
    ("shape", "axis"), [((SPLIT + 1, 4), 0), ((2, SPLIT + 4), 1), ((99, 7), 1)]
)
def test_splits_and_odd_lengths_keep_the_order(shape, axis):
    x = maps(shape)
    assert_same(ok.reduce(compose, x, SAME, axis=axis)[1], composed(*x, axis)[1])


def test_a_whole_array_is_taken_in_c_order_whatever_the_layout():
    scale, shift = maps((30, 50))
    for x in [(scale[::-1], np.asfortranarray(shift)), (scale.ravel()[:-1], shift.ravel()[:-1])]:
        expected = composed(*(array.reshape(-1, 1) for array in x), 0)[1][0]
        assert ok.reduce(compose, x, SAME, axis=tuple(range(x[0].ndim))[::-1])[1] == expected


def test_a_transform_of_arrays_of_different_dtypes():
    x, weights = integers((9, 70), ox.f16), integers((9, 70), ox.f32, seed=1)
    result = ok.reduce(operator.add, (x, weights), 0, axis=1, transform=lambda v: v[0] * v[1])
    assert_same(result, (x * weights).sum(1))


FLOATS, BYTES = np.float32([-0.5, -1.25, 2.5, 3.75]), np.uint8([1, 2, 3, 201])


@pytest.mark.parametrize(
    ("x", "transform", "operands"),
    [
        (FLOATS, lambda v: min(v, 0), np.minimum(FLOATS, 0)),
        (FLOATS, lambda v: v if 2 < v < 3 else 0, np.float32([0, 0, 2.5, 0])),
        (FLOATS, lambda v: 1 if v > 0 else 0, np.int64([0, 0, 1, 1])),
        (FLOATS, lambda v: 0.5 if v > 2 else 1, np.float32([1, 1, 0.5, 0.5])),
        (BYTES, lambda v: v / 2 if v > 2 else v, np.float64([1, 2, 1.5, 100.5])),
        (np.float32([2, 3, 9]), lambda v: math.log2(v - 1), np.float32([0, 1, 3])),
    ],
)
def test_a_weak_identity_takes_the_type_of_all_that_a_transform_gives(x, transform, operands):
    assert_same(ok.reduce(operator.add, x, 0, transform=transform), operands.sum())
    assert_same(ok.scan(operator.add, x, 0, transform=transform), operands.cumsum())


def test_a_transform_that_always_raises():
    def refuse(v):
        raise ValueError("no such element")

    with pytest.raises(ValueError, match="no such element"):
        ok.reduce(operator.add, FLOATS, 0, transform=refuse)


def test_new_captured_values_do_not_recompile():
    x, counts = integers(1000, ox.f32), []
    for limit in (0.5, 2.5):
        above = ok.reduce(operator.add, x, 0, transform=lambda v, limit=limit: v > limit)
        assert_same(above, (x > limit).sum())
        counts.append(len(reduce_rows.specializations))
    assert counts[0] == counts[1]


@dataclass(frozen=True)
class Summary:
    bounds: tuple
    has_zero: bool


def test_the_result_has_the_structure_of_the_identity():
    def widen(a, b):
        bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
        return Summary(bounds, a.has_zero or b.has_zero)

    x, nothing = integers((9, 12), ox.i8), Summary((127, -128), False)
    result = ok.reduce(widen, x, nothing, axis=0, transform=lambda v: Summary((v, v), v == 0))
    assert_same(result.bounds[0], x.min(0))
    assert_same(result.bounds[1], x.max(0))
    assert_same(result.has_zero, (x == 0).any(0))


def test_nothing_gives_the_identity():
    assert ok.reduce(compose, maps((0,)), SAME) == (1, 0)


def test_an_exception_in_the_operator_reaches_the_caller():
    def positive(v):
        assert v > 0, "not positive"
        return v

    with pytest.raises(AssertionError, match="not positive"):
        ok.reduce(operator.add, np.float32([1, 2, -3, 4] * 300), 0, transform=positive)


@pytest.mark.parametrize(
    ("args", "options", "error", "text"),
    [
        ((compose, (np.ones(3), np.ones(4)), (1, 0)), {}, ValueError, "differ in shape"),
        ((compose, (), (1, 0)), {}, ValueError, "at least one"),
        ((compose, np.ones(3), (1, 0)), {}, TypeError, "structure of `identity`"),
        ((max, np.ones(3), None), {}, TypeError, "`identity` must be"),
        (("max", np.ones(3), 0), {}, TypeError, "must be functions"),
        ((max, np.ones(3), 0), {"axis": 1}, np.exceptions.AxisError, "out of bounds"),
        ((lambda a, b: (a, b), np.ones(3), 0), {}, ox.CompileError, "structure of `identity`"),
    ],
)
def test_bad_input(args, options, error, text):
    with pytest.raises(error, match=text):
        ok.reduce(*args, **options)


@dataclass(frozen=True)
class Affine:
    scale: int
    shift: int

    def __mul__(self, later):
        return Affine(self.scale * later.scale, self.shift * later.scale + later.shift)


def test_an_operator_that_commutes_on_numbers_keeps_the_order_of_a_class():
    x = np.random.default_rng(0).integers(-3, 4, (2, 5000))
    x[0] = np.where(x[0] < 0, -1, 1)
    found = ok.reduce(operator.mul, tuple(x), Affine(1, 0), transform=lambda pair: Affine(*pair))
    assert found == functools.reduce(operator.mul, map(Affine, *x.tolist()))
