"""Reductions over axes that no view can merge, and of matrices of odd widths."""

import operator

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective import heuristics
from oxide.kernels.collective.monoid import Total
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.dispatch.plan import Plan

from .reference import H100, assert_same, integers
from .test_reduce import SAME, compose, composed, maps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "view", "axis"),
    [
        ("sum", np.s_[0, ::2, ::3], None),
        ("sum", np.s_[:, :20, :4000], (0, 2)),
        ("max", np.s_[::-1, 1:, 1:], (1, 2)),
        ("argmax", np.s_[:, ::2, :-1], None),
        ("var", np.s_[:, 1:, 1:], None),
    ],
)
def test_every_variant(name, view, axis):
    host = integers((3, 41, 4400), ox.f32) - 5
    host[0, 30, 3003] = 9
    x, function = rt.asarray(host)[view], getattr(ok, name)
    expected = getattr(np, name)(host[view].astype(float), axis)
    variants = ok.variants(function, x, axis)
    assert ("lines" in variants) == (name != "argmax")
    for variant in variants:
        found = function(x, axis, variant=variant).to_numpy()
        np.testing.assert_allclose(found, expected, 2.0**-21 if name == "var" else 0)


@pytest.mark.parametrize("shape", [(300, 601), (2, 100_001)])
def test_lines_keep_the_order_and_have_no_race(shape):
    x = tuple(each[::-1, 1:] for each in maps(shape))
    with rt.Stream("cpu"), rt.check():
        found = ok.reduce(compose, x, SAME, variant="lines")
    assert_same(np.array(found), np.array(composed(*(each.ravel() for each in x), 0)))


@pytest.mark.parametrize("variant", ["lines", "packed_rows", "folded_columns"])
def test_a_variant_takes_strides_that_it_was_not_listed_for(variant):
    """As those of a host array's copy on a GPU."""
    shape, axes = (70_001, 1001), {"lines": (0, 1), "packed_rows": (1,)}.get(variant, (0,))
    views = rt.placeholder(shape, ox.f32), rt.placeholder((shape[0], 1002), ox.f32)[:, 1:]
    listed, given = views[::-1] if variant == "lines" else views
    result = rt.placeholder([n for axis, n in enumerate(shape) if axis not in axes], ox.f32)
    monoid, plan = Total(operator.add, result.dtype, (ox.f32(0),)), Plan(H100)
    heuristics.reduction_variants(monoid, [listed], axes)[variant](plan, given, result)
    assert plan.compile()


def test_a_large_view_goes_by_lines_and_a_small_one_is_one_launch():
    large, small = (rt.placeholder((n, 4096), ox.f32)[:, 1:] for n in (4096, 4))
    assert plan_call(H100, ok.variants, ok.sum, large)[1][0] == "lines"
    assert len(plan_call(H100, ok.sum, small)[0].launches) == 1


@pytest.mark.parametrize("width", [1025, 1031, 4100, 150_003])
@pytest.mark.parametrize(("name", "dtype"), [("sum", ox.i8), ("argmax", ox.f16)])
def test_packed_rows_that_start_anywhere_in_a_vector(name, dtype, width):
    host = integers((17, width), dtype)
    for row, column in enumerate([*range(8), *range(-9, 0)]):
        host[row, column] = 100
    x, function = rt.asarray(host), getattr(ok, name)
    assert ok.variants(function, x, 1)[0] == "packed_rows"
    assert_same(function(x, 1).to_numpy(), getattr(np, name)(host, 1))


@pytest.mark.parametrize("shape", [(5, 257), (3, 70_002)])
def test_packed_rows_keep_the_order_and_have_no_race(shape):
    x = tuple(each.copy() for each in maps(shape))
    with rt.Stream("cpu"), rt.check():
        found = ok.reduce(compose, x, SAME, axis=1, variant="packed_rows")
    assert_same(np.array(found), np.array(composed(*x, 1)))


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        *(("sum", ox.i8, shape) for shape in ((70_000, 3), (70_015, 37), (70_001, 2))),
        ("var", ox.f32, (10_243, 9)),
    ],
)
def test_folded_columns_with_and_without_a_remainder(name, dtype, shape, monkeypatch):
    monkeypatch.setattr(heuristics, "FOLDING_BYTES", 0)
    host = integers(shape, dtype)
    x, out = rt.asarray(host), rt.zeros(2 * shape[1], getattr(np, name)(host[:2], 0).dtype)[::-2]
    getattr(ok, name)(x, 0, out=out, variant="folded_columns")
    expected = getattr(np, name)(host.astype(float), 0)
    np.testing.assert_allclose(out.to_numpy(), expected, 2.0**-21 if name == "var" else 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("axis", "variant"), [(1, "packed_rows"), (0, "folded_columns")])
def test_an_odd_matrix_of_over_2_to_the_32_elements(axis, variant):
    x = rt.full((2**17 + 3, 2**15 + 1), 1, ox.u8)
    assert (ok.sum(x, axis, variant=variant).to_numpy() == x.shape[axis]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2**16, 2**16 + 3])
@pytest.mark.parametrize("variant", ["rows", "lines"])
def test_either_side_of_2_to_the_31_elements(rows, variant):
    x = rt.full((rows, 2**15), 1, ox.u8)[:, 1:]
    assert ok.sum(x, variant=variant).item() == rows * (2**15 - 1)
